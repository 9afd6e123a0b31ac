"""Caches that the small model doesn't have, allocated by vLLM and moved through the connector."""

import subprocess
import sys
from dataclasses import replace

import pytest
from vllm._aiter_ops import rocm_aiter_ops
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend
from vllm.v1.attention.backends.flex_attention import FlexAttentionBackend
from vllm.v1.attention.backends.mla.cpu_mla import CPUMLABackend
from vllm.v1.attention.backends.mla.flashmla import FlashMLABackend
from vllm.v1.attention.backends.mla.triton_mla import TritonMLABackend
from vllm.v1.attention.backends.rocm_aiter_fa import AiterFlashAttentionBackend
from vllm.v1.attention.backends.rocm_attn import RocmAttentionBackend
from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend

from kvbus import UsageError
from kvbus.integrations.vllm import KVBusConnector
from tests.engines.vllm.backends import RocmAiterUnifiedAttentionBackend
from tests.engines.vllm.engine import Shape
from tests.engines.vllm.layers import WrongKV

PROMPT = range(100, 183)
NHD, HND = Shape(layout="LBNHC"), Shape(layout="LBHNC")
CPU = Shape(backend=CPUAttentionBackend, layout="LBHNC", block_size=32)
ROCM = Shape(backend=RocmAttentionBackend, layout="LHBNC")
AITER = Shape(backend=AiterFlashAttentionBackend, layout="LBHNC")
MLA = Shape(model="mla", backend=FlashMLABackend, block_size=64)
FP8 = Shape(cache_dtype="fp8")
EAGLE = "model.layers.5.self_attn.attn"
MIXED = Shape(layers="WFWFF", hybrid_manager=False)

CONVERTED = {
    "NHD to HND": (NHD, HND),
    "HND to NHD": (HND, NHD),
    "blocks outermost": (Shape(layout="BLHNC"), Shape(layout="BLNHC")),
    "heads outside blocks": (Shape(layout="LHBNC"), Shape(layout="BHLNC")),
    "TP4 to TP2": (replace(HND, tp=4), replace(NHD, tp=2)),
    "TP1 to TP8, which replicates heads": (NHD, replace(HND, tp=8)),
    "PP2 x TP2 to PP3": (Shape(pp=2, tp=2), Shape(pp=3)),
    "unequal block sizes": (Shape(block_size=64), HND),
    "kernel blocks": (replace(HND, block_size=64, kernel_block_size=16), Shape(block_size=32)),
    "kernel blocks on decode": (NHD, replace(HND, block_size=64, kernel_block_size=32)),
    "Triton to Flex": (Shape(backend=TritonAttentionBackend), Shape(backend=FlexAttentionBackend)),
    "AITER to AITER unified": (AITER, replace(AITER, backend=RocmAiterUnifiedAttentionBackend)),
    "FP8": (FP8, replace(FP8, cache_dtype="fp8_e4m3", tp=2)),
    "draft layers": (Shape(draft=EAGLE, pp=2), Shape(draft=EAGLE)),
    "draft layers on prefill only": (Shape(draft=EAGLE), NHD),
    "sliding and full layers in one group": (MIXED, replace(MIXED, pp=2, block_size=32)),
    "an MLA target with a Llama draft": (
        replace(MLA, draft=EAGLE, tp=2),
        replace(MLA, draft=EAGLE, tp=8),
    ),
    "a draft that numbers its layers from 0": (
        Shape(draft="mtp.layers.0.attn"),
        Shape(draft=EAGLE),
    ),
    "context-parallel prefill": (Shape(cp=2, tp=2), Shape(tp=4)),
    "context parallelism on both sides": (Shape(cp=3, pp=2), Shape(cp=2, tp=2)),
    "CPU to a GPU's rows": (CPU, HND),
    "CPU, unequal block sizes": (CPU, replace(CPU, block_size=64)),
    "CPU, TP2 to TP4": (replace(CPU, tp=2), replace(CPU, tp=4)),
    "ROCm, TP4 to TP1": (replace(ROCM, tp=4), replace(ROCM, layout="LBHNC")),
    "MLA, TP2 to TP4": (replace(MLA, tp=2), replace(MLA, backend=TritonMLABackend, tp=4)),
    "MLA, PP2 to the CPU": (replace(MLA, pp=2), replace(MLA, backend=CPUMLABackend, block_size=16)),
}


@pytest.mark.parametrize(("prefill", "decode"), CONVERTED.values(), ids=CONVERTED)
def test_decode_finds_what_prefill_computed(engines, prefill, decode):
    pair = engines(prefill, decode)
    assert pair.hand_off(PROMPT) == ("length", 1)
    assert pair.hand_off([*PROMPT, *range(40)]) == ("length", 1)  # after a cached prefix


def test_aiters_shuffled_cache_moves_whole(engines, monkeypatch, log):
    monkeypatch.setattr(rocm_aiter_ops, "is_shuffle_kv_cache_enabled", lambda: True)
    assert engines(AITER, AITER).hand_off(PROMPT) == ("length", 1)
    assert engines(replace(AITER, tp=2), AITER).hand_off(PROMPT) == ("error", 0)
    assert "aiter-shuffled" in log.text


def test_the_stand_in_notices_one_wrong_number(engines):
    pair = engines()
    ticket = pair.ticket(PROMPT)
    [held] = pair.prefill.scheduler.requests
    block = pair.prefill.scheduler.kv_cache_manager.get_block_ids(held)[0][2]
    next(iter(pair.prefill.workers[0].caches.values()))[block, 3, 5, 40] += 1
    with pytest.raises(WrongKV):
        pair.finish(pair.decode.add(PROMPT, ticket))


@pytest.mark.parametrize(
    ("prefill", "decode", "named"),
    [
        (replace(CPU, isa="amx"), replace(HND, block_size=32), "cpu-amx"),
        (CPU, replace(CPU, isa="amx"), "cpu-"),
        (
            replace(CPU, isa="amx"),
            replace(CPU, isa="amx", block_size=64),
            "prefill has 32, decode has 64",
        ),
        (FP8, replace(FP8, cache_dtype="fp8_e5m2"), "float8_e"),
        (FP8, NHD, "kv"),
        (MLA, NHD, "prefill has 'mla', decode has 'gqa'"),
    ],
)
def test_what_cannot_be_converted_fails_the_request(engines, log, prefill, decode, named):
    assert engines(prefill, decode).hand_off(PROMPT) == ("error", 0)
    assert "(incompatible)" in log.text
    assert named in log.text.partition("(incompatible)")[2]


@pytest.mark.parametrize(
    ("part", "option", "value", "named"),
    [
        ("parallel_config", "decode_context_parallel_size", 2, "decode context parallelism"),
        ("cache_config", "use_replayssm", True, "--use-replayssm"),
    ],
)
def test_an_unsupported_option_is_refused(engines, monkeypatch, part, option, value, named):
    engine = engines().decode
    monkeypatch.setattr(getattr(engine.config, part), option, value)
    with pytest.raises(UsageError, match=named):
        KVBusConnector(engine.config, KVConnectorRole.SCHEDULER, engine.plan)


def test_a_misspelt_option_is_refused(engines):
    with pytest.raises(UsageError, match="did you mean 'peer_timeout'"):
        engines(peer_timout=3)


def test_importing_kvbus_does_not_import_vllm():
    code = "import sys, kvbus, kvbus.integrations; sys.exit('vllm' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
