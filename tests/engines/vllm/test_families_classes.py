"""Each family's caches, on vLLM's own specs, managers and backend classes, byte for byte."""

from dataclasses import replace

import pytest
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.model_executor.layers.attention import chunked_local_attention
from vllm.model_executor.layers.mamba import mamba_utils
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend
from vllm.v1.attention.backends.flash_attn import FlashAttentionBackend
from vllm.v1.attention.backends.mla.flashattn_mla_sparse import FlashAttnMLASparseBackend
from vllm.v1.attention.backends.mla.flashmla_sparse import FlashMLASparseBackend
from vllm.v1.attention.backends.rocm_attn import RocmAttentionBackend
from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend
from vllm.v1.attention.backends.triton_flash_attn import TritonFlashAttentionBackend

from kvbus import KVReceiver, UsageError
from kvbus.integrations import drift
from kvbus.integrations.vllm import KVBusConnector, last_token, needs_caches
from tests.engines.vllm import layers
from tests.engines.vllm.backends import FlashInferBackend, TritonFlashInferBackend
from tests.engines.vllm.engine import Shape
from tests.engines.vllm.layers import WrongKV

ChunkedBackend = chunked_local_attention.create_chunked_local_attention_backend(
    FlashAttentionBackend, layers.CHUNK
)


class NewBackend(TritonAttentionBackend):
    """It may store its cache in any way."""


PROMPT = range(100, 183)
HND = {"layout": "LBHNC"}
GDN, MAMBA = Shape(layers="GGFGF", blocks=100), Shape(layers="MFMMM", blocks=100)
WINDOWS, CHUNKS = Shape(layers="WWFWW", blocks=100), Shape(layers="CCFCF", blocks=100)
LINEAR = Shape(layers="LLFLF", blocks=100)
CPU = {"backend": CPUAttentionBackend, "block_size": 32, **HND}
ROCM = {"backend": RocmAttentionBackend, **HND}
V32 = Shape(model="mla", backend=FlashMLASparseBackend, block_size=64, index=True)
BLACKWELL = Shape(backend=FlashInferBackend, block_size=16, **HND)
NVFP4 = replace(BLACKWELL, cache_dtype="nvfp4")
SCALED = Shape(backend=TritonAttentionBackend, cache_dtype="fp8_per_token_head")
NEW = Shape(backend=NewBackend)
MTP = {"draft": "mtp.layers.0.self_attn.attn", "draft_tokens": 2}


def between(shape, prefill=(), decode=(), **both):
    return tuple(replace(shape, **{**both, **dict(own)}) for own in (prefill, decode))


CONVERTED = {
    "gated delta, TP4 to TP2": between(GDN, {"tp": 4}, {"tp": 2, **HND}),
    "gated delta, PP2 to TP2": between(GDN, {"pp": 2}, {"tp": 2}),
    "gated delta, unequal blocks": between(GDN, {"block_size": 64, "kernel_block_size": 16}),
    "gated delta, kernel blocks on decode": between(
        GDN, (), {"block_size": 48, "kernel_block_size": 16}
    ),
    "gated delta, no prefix cache on prefill": between(GDN, {"prefix_caching": False}),
    "gated delta, no prefix cache on decode": between(GDN, (), {"prefix_caching": False}),
    "gated delta, MTP on decode": between(GDN, (), {"draft_tokens": 2}),
    "gated delta, MTP on prefill": between(GDN, MTP, layers="FGFGF"),
    "gated delta, MTP on both": between(GDN, {"tp": 2}, **MTP),
    "gated delta, context-parallel": between(GDN, {"cp": 2, "tp": 2}),
    "gated delta, CPU": between(GDN, {"tp": 2}, {"block_size": 64}, **CPU),
    "Mamba-2, TP1 to TP4": between(MAMBA, (), {"tp": 4}),
    "Mamba-2 alone": between(MAMBA, {"tp": 2}, {"pp": 2}, layers="MMMMM"),
    "another recurrent layer, equal TP": between(LINEAR, (), {"pp": 2}, tp=2),
    "windows, TP2 to PP3": between(WINDOWS, {"tp": 2, **HND}, {"pp": 3}),
    "windows, kernel blocks": between(WINDOWS, {"kernel_block_size": 16}, block_size=32),
    "windows alone": between(WINDOWS, (), {"tp": 2}, layers="WWWWW"),
    "windows among many full layers": between(WINDOWS, layers="FFWFF"),
    "windows, CPU": between(WINDOWS, {"tp": 2}, **CPU),
    "windows, ROCm": between(WINDOWS, (), {"tp": 2}, **ROCM),
    "windows and gated delta": between(GDN, {"tp": 2}, layers="GWFGW"),
    "chunks": between(CHUNKS, {"tp": 2}, HND, backend=ChunkedBackend),
    "chunks in one group": between(CHUNKS, {"backend": ChunkedBackend}, hybrid_manager=False),
    "multimodal Gemma, Hopper to Blackwell": between(
        WINDOWS,
        {"backend": TritonFlashAttentionBackend},
        {"backend": TritonFlashInferBackend, **HND},
    ),
    "FlashInfer to FlashAttention": (BLACKWELL, Shape(tp=2, block_size=32)),
    "sparse MLA, TP2 to TP4": between(
        V32, {"tp": 2}, {"tp": 4, "backend": FlashAttnMLASparseBackend}
    ),
    "sparse MLA in FP8": between(V32, {"pp": 2}, {"tp": 2}, cache_dtype="fp8_ds_mla"),
    "sparse MLA in FP4": between(V32, {"cp": 2}, {"tp": 2}, cache_dtype="nvfp4_ds_mla"),
    "NVFP4 with block scales": between(NVFP4, {"pp": 2}, tp=2),
    "NVFP4 in windows": between(NVFP4, layers="WFWFW", blocks=100, tp=2),
    "a scale for each token and head": between(SCALED, {"tp": 2, **HND}, {"block_size": 32}),
    "an unknown backend, equal settings": between(NEW, (), {"pp": 2}, tp=2),
}


@pytest.mark.parametrize(("prefill", "decode"), CONVERTED.values(), ids=CONVERTED)
def test_decode_finds_what_prefill_computed(engines, prefill, decode):
    pair = engines(prefill, decode)
    assert pair.hand_off(PROMPT) == ("length", 1)
    assert pair.hand_off([*PROMPT, *range(46)]) == ("length", 1)  # after a cached prefix
    assert pair.hand_off([*PROMPT, *range(46), *range(40)]) == ("length", 1)
    # What was loaded is now in decode's prefix cache, and must be right for other requests too.
    branches = [pair.decode.add([*PROMPT[:end], 1, 2], None, max_tokens=3) for end in (64, 81)]
    assert pair.finish(*branches) == ["length"] * 2


@pytest.fixture
def channels_first(monkeypatch):
    monkeypatch.setattr(mamba_utils, "get_conv_state_layout", lambda: "DS")


@pytest.mark.parametrize("shape", [GDN, MAMBA], ids=["gated delta", "Mamba-2"])
def test_a_conv_state_with_its_channels_first(engines, channels_first, shape):
    pair = engines(*between(shape, {"tp": 2}, {"tp": 4, "draft_tokens": 2}))
    assert pair.hand_off(PROMPT) == ("length", 1)


REFUSED = {
    "an unknown backend and a known one": (NEW, Shape(), "NewBackend"),
    "an unknown backend, unequal TP": (*between(NEW, {"tp": 2}), "NewBackend"),
    "an unknown backend, one head each": (*between(NEW, {"tp": 4}, {"tp": 8}), "total_heads"),
    "an unknown backend, unequal layouts": (*between(NEW, HND), "H4 N16 C64"),
    "NVFP4, unequal TP": (*between(NVFP4, {"tp": 2}), "nvfp4"),
    "FP8 and INT8 with scales": (SCALED, replace(SCALED, cache_dtype="int8_per_token_head"), "fp8"),
    "another recurrent layer, unequal TP": (*between(LINEAR, {"tp": 2}), "LINEAR"),
    "windows, unequal blocks": (*between(WINDOWS, {"block_size": 32}), "in blocks of 32"),
    "windows on one side": (*between(WINDOWS, {"hybrid_manager": False}), "buffers differ"),
    "sparse MLA, unequal blocks": (*between(V32, {"block_size": 128}), "opaque buffer 'index'"),
    "a draft that makes vLLM group layers otherwise": (*between(GDN, MTP), "state, group"),
    "an index on one side": (*between(V32, {"index": False}), "'index'"),
}


@pytest.mark.parametrize(("prefill", "decode", "named"), REFUSED.values(), ids=REFUSED)
def test_what_cannot_be_converted_fails_the_request(engines, log, prefill, decode, named):
    assert engines(prefill, decode).hand_off(PROMPT) == ("error", 0)
    assert named in log.text.partition("(incompatible)")[2]


def test_an_unknown_backend_must_keep_a_block_together(engines):
    with pytest.raises(UsageError, match=r"NewBackend.*VLLM_KV_CACHE_LAYOUT"):
        engines(replace(NEW, layout="LHBNC"))


def test_a_cache_that_lets_go_of_other_blocks_is_refused(engines, monkeypatch):
    def declare(manager, spec_class, fields, declare=layers.declare):
        return declare("RSWAManager", "RSWASpec", fields, rswa_window=32)

    monkeypatch.setattr(layers, "declare", declare)
    with pytest.raises(UsageError, match="RSWA"):
        engines()


def test_a_group_that_vllm_keeps_from_connectors_is_refused(engines):
    engine = engines().decode
    engine.plan.kv_cache_groups[0].enable_kv_transfer = False
    with pytest.raises(UsageError, match="from connectors"):
        KVBusConnector(engine.config, KVConnectorRole.SCHEDULER, engine.plan)


KINDS = pytest.mark.parametrize("shape", [GDN, WINDOWS, CHUNKS], ids=["state", "window", "chunk"])


@KINDS
def test_prompts_around_every_boundary(engines, log, shape):
    pair = engines(shape, shape)
    for length in (1, 2, 15, 16, 17, 18, 32, 33, 34, 48, 49, 50, 64, 65, 66, 255):
        for _ in range(2):  # the second time, all that can be is in both prefix caches
            assert pair.hand_off(range(length, 2 * length)) == ("length", 1), length
    assert "failed" not in log.text


@pytest.mark.parametrize("shape", [WINDOWS, CHUNKS], ids=["window", "chunk"])
def test_a_plain_last_token_would_need_a_block_that_is_gone(engines, monkeypatch, shape):
    pair = engines(shape, shape)
    for engine in (pair.prefill, pair.decode):
        engine.scheduler.connector._scheduler._leaves_last_token = False
    with pytest.raises(WrongKV, match="let go of"):
        pair.hand_off(range(64))


def test_only_the_window_is_held_and_moved(engines):
    def held(shape):
        pair = engines(shape, shape)
        pair.ticket(range(250))
        return pair.prefill.blocks_in_use

    alone = replace(WINDOWS, layers="WWWWW")
    assert (held(alone), held(Shape())) == (3, 16)


@KINDS
def test_a_cached_prefix_is_not_written_to(engines, shape):
    pair = engines(shape, shape)
    pair.hand_off(range(81))
    ticket = pair.ticket(range(90))
    [held] = pair.prefill.scheduler.requests
    lists = pair.prefill.scheduler.kv_cache_manager.get_block_ids(held)
    for cache in pair.prefill.workers[0].caches.values():
        cache[[block for blocks in lists for block in blocks[:5]]] = -1
    assert pair.finish(pair.decode.add(range(90), ticket)) == ["length"]
    assert pair.decode.computed_tokens == 2


@pytest.mark.parametrize("failing", [False, True])
def test_cached_attention_is_not_sent_again_for_want_of_its_state(engines, monkeypatch, failing):
    shape = Shape(layers="GGFGG", blocks=100)
    pair = engines(shape, shape, "recompute")
    pair.hand_off(range(90))  # decode now has attention up to token 80, and no state there
    pages_asked_for, init = [], KVReceiver.init

    def spy(receiver, *args, state, **more):
        pages_asked_for.append(len(state["full, group 1"]))
        return receiver.abort() if failing else init(receiver, *args, state=state, **more)

    monkeypatch.setattr(KVReceiver, "init", spy)
    assert pair.hand_off(range(120)) == ("length", 120 if failing else 1)
    assert pages_asked_for == [3]


def test_warm_servers_whose_blocks_descend(engines):
    pair = engines(replace(BLACKWELL, blocks=17), replace(BLACKWELL, blocks=17))
    pair.hand_off(range(250))
    ticket = pair.ticket(range(1, 251))
    request = pair.decode.add(range(1, 251), ticket)
    pair.decode.step()
    for engine in (pair.prefill, pair.decode):
        [held] = engine.scheduler.requests
        [blocks] = engine.scheduler.kv_cache_manager.get_block_ids(held)
        assert blocks[1:] == sorted(blocks[1:], reverse=True)
    assert pair.finish(request) == ["length"]


@pytest.mark.parametrize("layer", [0, 3])
def test_the_stand_in_notices_one_wrong_number_in_a_state(engines, layer):
    pair = engines(GDN, GDN)
    ticket = pair.ticket(PROMPT)
    pair.prefill.workers[0].layers[f"model.layers.{layer}.mixer"].kv_cache[0][:, 2, 50] += 1
    with pytest.raises(WrongKV):
        pair.finish(pair.decode.add(PROMPT, ticket))


def test_the_tail_of_a_loaded_block_needs_vllms_zeroing(engines, monkeypatch):
    monkeypatch.delattr(KVBusConnector, "get_loaded_kv_cache_group_ids")
    with pytest.raises(WrongKV, match="tail"):
        engines(GDN, GDN).hand_off(PROMPT)


@KINDS
def test_prefill_stops_at_its_first_output(engines, shape):
    pair = engines(shape, shape)
    request = pair.decode.add(PROMPT, pair.ticket(PROMPT, max_tokens=40), max_tokens=40)
    assert pair.finish(request) == ["length"]
    assert (pair.prefill.computed_tokens, pair.decode.computed_tokens) == (len(PROMPT) - 1, 40)


LOGPROBS = {"sampling": {"prompt_logprobs": 1}}


@KINDS
def test_prompt_logprobs_are_computed_on_each_side(engines, log, shape):
    pair = engines(shape, shape)
    request = pair.decode.add(PROMPT, pair.ticket(PROMPT, **LOGPROBS), **LOGPROBS)
    assert pair.finish(request) == ["length"]
    assert pair.prefill.computed_tokens == pair.decode.computed_tokens == len(PROMPT)
    assert "failed" not in log.text


@KINDS
def test_a_state_that_has_moved_on_is_not_loaded(engines, log, shape):
    pair = engines(shape, shape, "recompute")
    assert pair.finish(pair.decode.add(PROMPT, pair.ticket(PROMPT, **LOGPROBS))) == ["length"]
    assert pair.decode.computed_tokens == len(PROMPT)
    assert "(mismatch)" in log.text


@pytest.mark.parametrize(("length", "can"), [(2, True), (3, False)])
def test_an_image_is_never_cut(engines, length, can):
    request = engines().decode.add(range(4), None)
    request.mm_features = [MultiModalFeatureSpec(None, "image", "cat", PlaceholderRange(1, length))]
    assert last_token.can_leave(request) is can


def test_prompts_that_differ_in_the_last_token_do_not_pair(engines, log):
    pair = engines(GDN, GDN)
    assert pair.finish(pair.decode.add([*PROMPT, 1], pair.ticket([*PROMPT, 2]))) == ["error"]
    assert "(mismatch)" in log.text


@KINDS
def test_many_requests_with_failures_aborts_and_preemptions(engines, shape):
    prefill, decode = between(shape, {"tp": 2, "blocks": 400}, {"pp": 2, "blocks": 90})
    pair = engines(prefill, decode, "recompute", failure_probability=0.1)
    requests = []
    for n in range(20):
        prompt = range(n % 3, 20 + 4 * n)
        requests.append(pair.decode.add(prompt, pair.ticket(prompt), max_tokens=20))
        for _ in range(n % 4):
            pair.decode.step()
        if n % 3 == 2:
            pair.decode.abort(requests[-1])
    assert set(pair.finish(*requests)) == {"length", "abort"}


def test_this_release_has_every_name_that_the_caches_need():
    drift.check("vLLM", "under test", "itself", needs_caches.NEEDS)
