"""Each kind of cache, between grids of ranks that the small model can't fill."""

import pytest
import torch
from sglang.srt.disaggregation.common.conn import KVTransferError
from sglang.srt.mem_cache import memory_pool

from kvbus import KVPoll, UsageError
from tests.engines.sglang import caches, deepseek_v4
from tests.engines.sglang.ranks import Request, Side, reach

CP2 = "--attn-cp-size 2"
HAND_OFFS = {
    "equal TP": (Side(tp=2), Side(tp=2)),
    "TP4 to TP1": (Side(tp=4), Side()),
    "TP1 to TP4": (Side(), Side(tp=4)),
    "from replicated heads": (Side(tp=8), Side(tp=2)),
    "to replicated heads": (Side(tp=2), Side(tp=8)),
    "PP4 to PP1": (Side(pp=4), Side(tp=2)),
    "PP3 to PP2": (Side(pp=3, tp=2), Side(pp=2)),
    "small pages to large": (Side(page_size=1), Side(page_size=16)),
    "large pages to small": (Side(page_size=64), Side(page_size=4)),
    "fp8": (Side(caches.fp8, tp=2), Side(caches.fp8)),
    "values narrower than keys": (Side(caches.narrow_values), Side(caches.narrow_values, tp=2)),
    "shuffled pages": (Side(caches.shuffled, 2, page_size=8), Side(caches.shuffled, page_size=8)),
    "a draft model": (Side(tp=2, pp=2, draft=caches.draft), Side(tp=4, draft=caches.draft)),
    "MXFP8": (Side(caches.mxfp8, tp=2, pp=2), Side(caches.mxfp8, page_size=16)),
    "MXFP8 beside a window": (Side(caches.mxfp8_window), Side(caches.mxfp8_window, tp=2)),
    "FP4 in MX blocks": (Side(caches.mxfp4, tp=2), Side(caches.mxfp4, tp=4, page_size=16)),
    "NVFP4": (Side(caches.nvfp4, pp=2), Side(caches.nvfp4, tp=2, page_size=16)),
    "NVFP4 with native scales": (Side(caches.native_nvfp4, tp=2), Side(caches.native_nvfp4)),
    "MLA in FP4": (Side(caches.mla_fp4, pp=2), Side(caches.mla_fp4, tp=2, page_size=16)),
    "CP2 and TP2 to TP1": (Side(tp=4, flags=CP2), Side()),
    "CP2 to TP4": (Side(tp=2, flags=CP2), Side(tp=4)),
    "TP2 to CP2": (Side(tp=2), Side(tp=2, flags=CP2)),
    "MLA from CP2": (Side(caches.mla, tp=2, flags=CP2), Side(caches.mla, tp=2)),
    "MLA": (Side(caches.mla, tp=2, pp=2), Side(caches.mla, tp=4, page_size=16)),
    "a sparse index": (
        Side(caches.sparse, pp=2, page_size=64, draft=caches.sparse_draft),
        Side(caches.sparse, tp=2, page_size=64, draft=caches.sparse_draft),
    ),
    "a sliding window": (Side(caches.sliding_window, 2, pp=2), Side(caches.sliding_window, tp=4)),
    "gated delta, gathered": (Side(caches.gated_delta, tp=4), Side(caches.gated_delta, tp=2)),
    "gated delta, scattered": (Side(caches.gated_delta, pp=3), Side(caches.gated_delta, tp=2)),
    "Kimi's state beside MLA": (Side(caches.kimi, tp=2), Side(caches.kimi, 4, page_size=8)),
    "Mamba2": (Side(caches.mamba2, tp=2, pp=2), Side(caches.mamba2, tp=2, page_size=1)),
}


@pytest.mark.parametrize(("prefill", "decode"), HAND_OFFS.values(), ids=HAND_OFFS)
def test_every_byte_lands_in_its_place(lab, prefill, decode):
    senders, receivers = lab.start("prefill", prefill), lab.start("decode", decode)
    Request(senders, receivers, tokens=197).run()
    Request(senders, receivers, tokens=197, cached=64 + decode.page_size).run()
    Request(senders, receivers, tokens=128, cached=128).run()


def v4(cache=deepseek_v4.cache, **shape):
    return Side(cache, page_size=deepseek_v4.PAGE_SIZE, **shape)


LARGE_PAGES = {
    "interleaved MXFP8": (Side(caches.mxfp8, 2, page_size=128), Side(caches.mxfp8, page_size=128)),
    "DeepSeek-V4": (v4(tp=2), v4()),
    "DeepSeek-V4 from PP2": (v4(pp=2), v4(tp=2)),
    "DeepSeek-V4 from CP2": (v4(tp=2, flags=CP2), v4()),
    "DeepSeek-V4 with its draft": (v4(draft=deepseek_v4.draft), v4(draft=deepseek_v4.draft)),
    "DeepSeek-V4, unified": (v4(deepseek_v4.unified, pp=2), v4(deepseek_v4.unified)),
    "DeepSeek-V4.1 with replay": (v4(deepseek_v4.request_window), v4(deepseek_v4.request_window)),
    "DeepSeek-V4.1": (v4(deepseek_v4.low_ratios), v4(deepseek_v4.low_ratios, tp=2)),
}


@pytest.mark.parametrize(("prefill", "decode"), LARGE_PAGES.values(), ids=LARGE_PAGES)
def test_every_byte_of_large_pages_lands_in_its_place(lab, prefill, decode):
    senders, receivers = lab.start("prefill", prefill), lab.start("decode", decode)
    size = decode.page_size
    Request(senders, receivers, tokens=3 * size + 7).run()
    Request(senders, receivers, tokens=3 * size + 7, cached=size).run()


def test_deepseek_v4_has_no_pending_state_at_the_end_of_a_block(lab, monkeypatch):
    request = Request(lab.start("prefill", v4()), lab.start("decode", v4()), tokens=512)
    for rank in [*request.senders, *request.receivers]:
        pending = rank.cache.request_state_transfer_indices(1, 512)
        assert not len(pending)
        window = request.pages(rank, seed=1 + rank.prefills)
        monkeypatch.setattr(rank, "state_indices", lambda *_, lists=(window, pending), **__: lists)
    request.give_pages()
    request.send()
    reach(KVPoll.Success, *request.handles)
    (decode,) = request.receivers
    state = decode.cache.compress_state_pools[2].kv_score_buffer.kv_score
    assert (state[:512].view(torch.uint8) == caches.CANARY).all()


@pytest.mark.parametrize(("prefill_width", "expected"), [(16, 0), (128, 5)])
def test_a_draft_starts_from_prefills_hidden_state_or_from_zeros(lab, prefill_width, expected):
    (prefill,) = lab.start("prefill", Side(hidden_size=prefill_width))
    (decode,) = lab.start("decode", Side(draft=caches.draft, hidden_size=128))
    decode.contents.expect_no_draft()
    prefill.aux.output_hidden_states[1] = 5
    decode.aux.output_hidden_states[2] = decode.aux.output_topk_index[2] = 9  # an earlier request's
    Request([prefill], [decode]).run()
    assert decode.aux.output_hidden_states[2].tolist() == [expected] * 128
    assert not decode.aux.output_topk_index[2].any()


def test_it_works_over_tcp_too(lab, monkeypatch):
    monkeypatch.setenv("KVBUS_TRANSPORTS", "tcp")
    decode = lab.start("decode", Side(caches.gated_delta))
    Request(lab.start("prefill", Side(caches.gated_delta, tp=2)), decode).run()
    assert {link.transport for link in decode[0].manager.bus.health().links} == {"tcp"}


@pytest.mark.parametrize(
    "side", [Side(dp=2), Side(tp=4, flags="--attn-dp-size 2")], ids=["replicas", "attention"]
)
def test_decode_finds_a_room_on_any_dp_rank(lab, side):
    prefill, decode = lab.start("prefill", side), lab.start("decode", side)
    for room, (source, target) in enumerate([(0, 0), (0, 1), (1, 1), (1, 0)], start=1):
        senders = [rank for rank in prefill if rank.dp == source]
        Request(senders, [rank for rank in decode if rank.dp == target], room=room).run()


@pytest.mark.parametrize("cache", [caches.attention, caches.sparse], ids=["attention", "sparse"])
def test_a_pp_stage_may_send_before_it_hears_of_decodes_prefix(lab, cache):
    prefill = lab.start("prefill", Side(cache, pp=2, page_size=64))
    request = Request(prefill, lab.start("decode", Side(cache, page_size=64)), 197, cached=128)
    request.send(wait=False)
    assert {sender.poll().name for sender in request.senders.values()} == {"WaitingForInput"}
    request.give_pages()
    request.check()


MISMATCHES = {
    "dtype differs: prefill has 'float16', decode has 'float8_e4m3fn'": (Side(), Side(caches.fp8)),
    "k as vectorized_5d": (Side(caches.shuffled, page_size=8), Side(page_size=8)),
    "conv 0.* prefill has 2, decode has 1": (Side(caches.mamba2, tp=2), Side(caches.mamba2)),
    "k_scale of": (Side(caches.nvfp4), Side(caches.mxfp4)),
    "compressor of torch": (v4(), v4(deepseek_v4.half_precision_state)),
    "row count": (Side(caches.sliding_window), Side(caches.sliding_window, page_size=8)),
}


@pytest.mark.parametrize(("reason", "sides"), MISMATCHES.items(), ids=list(MISMATCHES))
def test_what_cannot_be_converted_fails_by_name(lab, reason, sides):
    request = Request(lab.start("prefill", sides[0]), lab.start("decode", sides[1]))
    with pytest.raises(KVTransferError, match=reason):
        request.run()


def test_an_unknown_cache_is_refused_at_start_up(lab):
    class Rearranged(memory_pool.MHATokenToKVPool):
        pass

    with pytest.raises(UsageError, match="SGLang's Rearranged cache"):
        lab.start("decode", Side(lambda *given: caches.attention(*given, kind=Rearranged)))


def test_mamba_state_under_context_parallelism_is_refused_at_start_up(lab):
    with pytest.raises(UsageError, match="Mamba state with this context parallelism"):
        lab.start("prefill", Side(caches.gated_delta, tp=2, flags=CP2))


def test_an_unknown_state_is_refused_at_start_up(lab):
    def compressed(*given):
        more = {"index_kpool": 4, "index_kpool_compress": True, "max_running_requests": 4}
        return caches.sparse(*given, **more)

    with pytest.raises(UsageError, match="'dsa_tail' state"):
        lab.start("prefill", Side(compressed, page_size=256))


def test_a_buffer_that_kvbus_would_leave_behind_is_refused_at_start_up(lab):
    def with_a_stray(*given):
        cache = caches.sliding_window(*given)
        listed = cache.get_state_buf_infos()
        cache.get_state_buf_infos = lambda: [[*column, 4096] for column in listed]
        return cache

    with pytest.raises(UsageError, match="disagree on 1 of the buffers of SWAKVPool"):
        lab.start("prefill", Side(with_a_stray))
