"""vLLM's backend classes whose modules import kernels that a CPU build lacks, or can't load."""

import importlib
import sys
from unittest import mock

from vllm.utils.flashinfer import has_flashinfer

_FLASHINFER = ["flashinfer", "flashinfer.decode", "flashinfer.prefill", "flashinfer.utils"]


def _backend(module, name, without):
    absent = [each for each in without if each not in sys.modules]
    sys.modules.update({each: mock.MagicMock() for each in absent})
    try:
        return getattr(importlib.import_module(f"vllm.v1.attention.backends.{module}"), name)
    finally:
        for each in absent:
            del sys.modules[each]


has_flashinfer()  # vLLM remembers the answer, so it must not see the stand-ins
FlashInferBackend = _backend("flashinfer", "FlashInferBackend", _FLASHINFER)
TritonFlashInferBackend = _backend("triton_flashinfer", "TritonFlashInferBackend", _FLASHINFER)
RocmAiterUnifiedAttentionBackend = _backend(
    "rocm_aiter_unified_attn", "RocmAiterUnifiedAttentionBackend", ["vllm.platforms.rocm"]
)
