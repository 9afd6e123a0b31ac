"""Any layout to any layout, between two processes, on both transports."""

import itertools

import pytest

from tests.support.fleet import begin, fails, grid, hand_off, succeeds
from tests.support.layouts import PAIRS
from tests.support.oracle import AUX_BYTES


@pytest.mark.parametrize("pair", PAIRS)
def test_every_byte_arrives_and_nothing_else_changes(across, transport, pair):
    prefill, decode = across(*PAIRS[pair], transports=[transport])
    for num_tokens, prefix in ((37, 0), (1, 0), (48, 20), (12, 12)):
        _, received = hand_off(prefill, decode, num_tokens, prefix=prefix)
        assert {result["transport"] for result in received} == {transport}


def test_a_prefix_may_end_inside_a_page_and_only_the_rest_moves(across, transport):
    prefill, decode = across(grid(page_size=16), grid(page_size=4), transports=[transport])
    (sent,), _ = hand_off(prefill, decode, 50, prefix=21)
    assert sent["bytes"] == (50 - 21) * 2 * 3 * 4 * 8 * 2 + AUX_BYTES


@pytest.mark.parametrize(
    "heads", [2, *(pytest.param(n, marks=pytest.mark.long) for n in (1, 4, 8))]
)
def test_replicated_heads_are_sent_once_and_idle_ranks_finish(across, transport, heads):
    for prefill_tp, decode_tp in itertools.product([1, 2, 4, 8], repeat=2):
        shapes = (grid(tp=tp, heads=heads, layers=1) for tp in (prefill_tp, decode_tp))
        sent, _ = hand_off(*across(*shapes, transports=[transport]), 9)
        needed = 9 * 2 * max(heads, decode_tp) * 8 * 2 + decode_tp * AUX_BYTES
        assert sum(result["bytes"] for result in sent) == needed
        busy = [result["bytes"] for result in sent if result["bytes"]]
        assert len(busy) == min(prefill_tp, max(heads, decode_tp))
        assert max(busy) - min(busy) <= AUX_BYTES


def test_layers_pair_by_id_and_a_draft_layer_is_untouched(across, transport):
    stages = grid(pp=2, layers=15, stages=[[0, 7], [7, 15]])
    prefill, decode = across(stages, grid(layers=15, draft_layers=1), transports=[transport])
    hand_off(prefill, decode, below_layer=15)


@pytest.mark.parametrize("aux_over_shm", [True, False])
def test_aux_goes_over_shared_memory_on_one_host_even_beside_tcp(across, aux_over_shm):
    _, (received,) = hand_off(*across(transports=["tcp"], aux_over_shm=aux_over_shm))
    assert received["aux_path"] == ("shm" if aux_over_shm else "status")


def test_tcp_works_over_ipv6(across):
    hand_off(*across(transports=["tcp"], host="::1"))


@pytest.mark.parametrize("how", ["named", "by room", "by prefill's choice"])
def test_each_room_finds_its_prefill_dp_rank(across, transport, how):
    options = {"transports": [transport], "dp_follows_room": how != "by prefill's choice"}
    prefill, decode = across(grid(dp=3, tp=2), grid(dp=2, tp=2), **options)
    for room in range(6):
        dp = room % 3 if how == "by room" else (room + 1) % 3
        decode.wipe()
        if room < 3:  # either side may come first
            prefill.open(room, None, None, dp)
        decode.open(room, "p0", {"dp_rank": dp} if how == "named" else None, room % 2)
        decode.init(room, 20)
        if room >= 3:
            prefill.open(room, None, None, dp)
        prefill.send(room, 20)
        succeeds(prefill, decode, room)


def test_a_dp_rank_that_does_not_exist_is_named(across):
    _, decode = across(grid(dp=2))
    decode.open(1, "p0", {"dp_rank": 2})
    fails(1, "mismatch", ["DP rank 2", "dp_size 2"], decode)


STATE = {"form": "wrapped", "extras": ["mamba"]}
MISMATCHES = {
    "model": (grid(model="llama"), grid(model="qwen"), ["model", "'llama'", "'qwen'"]),
    "dtype": (grid(dtype="bfloat16"), grid(), ["dtype", "'bfloat16'", "'float16'"]),
    "head size": (grid(dim=16), grid(), ["head_dim", "16", "8"]),
    "head count": (grid(heads=2), grid(tp=2), ["kv_heads", "2", "4"]),
    "layer count": (grid(layers=5), grid(), ["layers", "5", "3"]),
    "MLA and GQA": (grid(heads=0), grid(), ["kinds", "latent", "'k'"]),
    "aux": (grid(aux_bytes=32), grid(), ["aux_bytes", "32", "24"]),
    "a gap on prefill": (grid(pp=2, stages=[[0, 1], [2, 3]]), grid(), ["prefill", "lacks 1"]),
    "a gap on decode": (grid(), grid(pp=2, stages=[[0, 1], [2, 3]]), ["decode", "lacks 1"]),
    "an overlap": (grid(pp=2, stages=[[0, 2], [1, 3]]), grid(), ["overlap", "hold 1"]),
    "state on prefill only": (grid(**STATE), grid(tp=2), ["'conv[0]'", "decode has none"]),
    "state on decode only": (grid(tp=2), grid(**STATE), ["'conv[0]'", "prefill has none"]),
    "opaque and plain": (grid(form="opaque"), grid(), ["opaque", "rows of tokens"]),
    "opaque across TP": (grid(form="opaque"), grid(form="opaque", tp=2), ["range(0, 4)", "head"]),
    "opaque across page sizes": (
        grid(form="opaque"),
        grid(form="opaque", page_size=8),
        ["page_size", "4", "8"],
    ),
}


@pytest.mark.parametrize("field", MISMATCHES)
def test_a_mismatch_is_refused_on_both_sides_before_any_byte(across, field):
    *shapes, words = MISMATCHES[field]
    prefill, decode = across(*shapes)
    for _ in range(2):
        room = begin(prefill, decode, below_layer=0)
        fails(room, "incompatible", words, decode, prefill)
    assert set(decode.wrong()) <= {"aux"}  # it expected aux, and no layer
    assert {result["bytes"] for result in decode.outcomes(room)} == {0}


def test_one_bad_decode_rank_fails_the_room_for_its_siblings(across):
    good, bad = grid(tp=2)[0], grid(tp=2, dtype="bfloat16")[1]
    prefill, decode = across(grid(tp=2), [good, bad])
    room = begin(prefill, decode)
    fails(room, "incompatible", ["dtype"], decode, prefill)
    assert {result["bytes"] for result in decode.outcomes(room)} == {0}
