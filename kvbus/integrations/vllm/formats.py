"""How each attention backend arranges a layer's cache.

Every cache is a tensor of [blocks, heads, tokens, content], with strides for its layout, such as
NHD or HND. Some kernels use that shape only to count bytes, so the tensor alone can't be trusted.
"""

from __future__ import annotations

from typing import Any

import torch
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import AttentionSpec, KVQuantMode

from kvbus import Buffer
from kvbus.integrations.vllm.config import unsupported

# Backends go by class name. Most can't be imported without their hardware, and `get_name` gives
# FLASH_ATTN for two of them.
_K_THEN_V_IN_EACH_ROW = {
    "AiterFlashAttentionBackend",
    "FlashAttentionBackend",
    "FlashAttentionDiffKVBackend",
    "FlashInferBackend",
    "FlexAttentionBackend",
    "RocmAiterUnifiedAttentionBackend",
    "TritonAttentionBackend",
    "TritonAttentionDiffKVBackend",
}


def describe(
    cache: torch.Tensor, attention: Any, spec: AttentionSpec, layer: int, total_heads: int
) -> list[Buffer]:
    """The buffers of one layer. `attention` is vLLM's module for it."""
    backend = attention.get_attn_backend()
    name, encoding = backend.__name__, _encoding(attention, spec)
    if cache.ndim != 4 or spec.tokens_per_state != 1:
        raise unsupported(f"{name}'s cache of shape {tuple(cache.shape)}")

    def buffer(data: torch.Tensor, kind: str, *, opaque: bool = False) -> Buffer:
        return Buffer(data, kind + encoding, layer, total_heads=total_heads, opaque=opaque)

    def by_head(blocks: torch.Tensor) -> torch.Tensor:
        return blocks.view(len(blocks), spec.num_kv_heads, -1)

    if spec.num_head_slots is None and spec.state_content_bytes is None:
        if name in _K_THEN_V_IN_EACH_ROW:
            return [buffer(cache.transpose(1, 2), "kv")]
        if any(base.__name__ == "MLACommonBackend" for base in backend.__mro__):
            return [buffer(cache.transpose(1, 2), "latent")]
        if name == "CPUAttentionBackend":  # each instruction set tiles a head in its own way
            return [buffer(by_head(cache), f"cpu-{attention.isa}", opaque=True)]
    elif spec.num_head_slots == 2:  # K and V lie apart, each tiled for ROCm's kernels
        k, v = cache.unbind(1)
        if name == "RocmAttentionBackend":
            return [
                buffer(by_head(k), "rocm-k", opaque=True),
                buffer(by_head(v), "rocm-v", opaque=True),
            ]
        if name == "AiterFlashAttentionBackend":
            return [
                buffer(k.view(len(k), -1), "aiter-shuffled-k", opaque=True),
                buffer(v.view(len(v), -1), "aiter-shuffled-v", opaque=True),
            ]
    raise unsupported(f"the cache format of {name} with kv_cache_dtype={attention.kv_cache_dtype}")


def _encoding(attention: Any, spec: AttentionSpec) -> str:
    """vLLM stores every FP8 as uint8. The kind tells them apart, so that a mix is refused."""
    if spec.kv_quant_mode == KVQuantMode.NONE:
        return ""
    if attention.kv_cache_dtype == "fp8_e5m2":
        return "-float8_e5m2"
    if attention.kv_cache_dtype in ("fp8", "fp8_e4m3"):
        return "-" + str(current_platform.fp8_dtype()).removeprefix("torch.")
    raise unsupported(f"kv_cache_dtype={attention.kv_cache_dtype}")
