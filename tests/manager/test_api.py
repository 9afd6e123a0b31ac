"""The public calls, as the README and the docs promise them."""

import asyncio
import gc
import itertools
import re
import subprocess
import sys
import threading
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import pytest

import kvbus
from kvbus import KVPoll, limits
from tests.support.fleet import BRISK, fails, grid, hand_off, succeeds
from tests.support.host import until

LAYOUT = kvbus.KVLayout.attention(layers=2, kv_heads=2, head_dim=4, dtype="float32", page_size=4)


@pytest.fixture
def sides(fleet):
    """A prefill manager whose pool holds 1, 2, 3..., and a decode manager whose pool is zero."""
    source, target = (kvbus.KVPool.allocate(LAYOUT, pages=16) for _ in range(2))
    for array in source.kv:
        array[...] = np.arange(1, array.size + 1).reshape(array.shape)
    return fleet.manager("prefill", "p0", source), fleet.manager("decode", "d0", target)


@pytest.fixture
def room(sides):
    return sides[0].sender(1), sides[1].receiver("p0", 1)


def reaches(handle, state):
    until(lambda: handle.poll() is state, state.name)


def both_succeed(*handles):
    assert [(handle.wait(60), handle.error) for handle in handles] == [(KVPoll.Success, None)] * 2


def tokens(manager, layer=0):
    return manager.pool.kv[layer].reshape(-1, 8)


def test_the_readme_example_runs(nats):
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    (code,) = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    assert len([line for line in code.splitlines() if line]) <= 15
    run = subprocess.run(
        [sys.executable, "-c", code], env={"KVBUS_NATS": nats.url}, capture_output=True, text=True
    )
    assert (run.stdout, run.stderr) == ("Success True\n", "")


def test_importing_kvbus_loads_no_torch_and_no_cli():
    code = "import kvbus, sys; print({'torch', 'typer', 'rich'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_states_have_sglangs_numbers():
    names = ["Failed", "Bootstrapping", "WaitingForInput", "Transferring", "Success"]
    assert [KVPoll[name] for name in names] == [0, 1, 2, 3, 4]


def test_neither_side_goes_on_before_its_own_input(room):
    sender, receiver = room
    sender.init(4)
    reaches(receiver, KVPoll.WaitingForInput)
    assert (sender.wait(0.05), sender.prefix_tokens) == (KVPoll.Bootstrapping, None)
    receiver.init([0], 4, prefix_tokens=4)
    reaches(sender, KVPoll.WaitingForInput)
    assert (sender.wait(0.05), sender.prefix_tokens) == (KVPoll.WaitingForInput, 4)
    assert receiver.poll() is KVPoll.Transferring
    sender.send([])
    both_succeed(*room)
    assert receiver.stats.bytes == 0


def test_on_a_full_prefix_hit_aux_is_read_with_the_last_chunk(sides, room):
    sender, receiver = room
    receiver.init([0, 1], 8, 5, prefix_tokens=8)
    sender.init(8, 2)
    sender.send([0])
    assert receiver.wait(0.1) is not KVPoll.Success
    sides[0].pool.aux[0][2] = 77
    sender.send([1])
    both_succeed(*room)
    assert (sides[1].pool.aux[0][5] == 77).all()


def test_an_idle_rank_may_send_nothing(fleet):
    prefill = fleet.start("prefill", "p0", grid(tp=2, heads=0))
    decode = fleet.start("decode", "d0", grid(heads=0))
    prefill.open(1)
    decode.open(1, "p0")
    decode.init(1, 8)
    bank, idle = prefill.rooms[1].pop()
    prefill.send(1, 8)
    idle.init(8)
    idle.send([])
    prefill.rooms[1].append((bank, idle))
    succeeds(prefill, decode, 1)


def test_a_chunk_may_start_at_the_prefix_inside_a_page(sides, room):
    sender, receiver = room
    receiver.init([0, 1, 2], 10, prefix_tokens=6)
    sender.init(10)
    sender.send([1, 2], start=6)
    both_succeed(*room)
    assert np.array_equal(tokens(sides[1])[6:10], tokens(sides[0])[6:10])
    assert np.count_nonzero(tokens(sides[1])) == 4 * 8


def test_skipping_more_than_the_prefix_fails(room):
    sender, receiver = room
    receiver.init([0, 1, 2], 12, prefix_tokens=4)
    sender.init(12)
    sender.send([2], start=8)
    assert receiver.wait(60) is KVPoll.Failed
    assert "tokens 4 to 8" in str(receiver.error)


def test_layers_may_be_sent_as_they_are_computed(sides, room):
    sender, receiver = room
    receiver.init([0, 1], 8)
    sender.init(8)
    sender.send([0, 1], layers=range(1, 2))
    sender.send([0], layers=range(1))
    until(lambda: receiver.stats.bytes == 12 * 2 * 32)
    assert receiver.poll() is KVPoll.Transferring
    sender.send([1], layers=range(1))
    both_succeed(*room)
    assert all(np.array_equal(tokens(sides[1], n)[:8], tokens(sides[0], n)[:8]) for n in range(4))


@pytest.mark.parametrize(("sent", "wanted", "moved"), [(None, None, 8), (None, 6, 6), (7, None, 7)])
def test_none_means_whole_pages(sides, room, sent, wanted, moved):
    sender, receiver = room
    receiver.init([0, 1], wanted)
    sender.init(sent)
    sender.send([0])
    sender.send([1])
    both_succeed(*room)
    assert np.count_nonzero(tokens(sides[1])) == moved * 8


def test_whole_pages_of_different_sizes_end_with_last(fleet):
    prefill = fleet.start("prefill", "p0", grid(page_size=4))
    decode = fleet.start("decode", "d0", grid(page_size=16))
    sender, receiver = prefill.managers[0].sender(1), decode.managers[0].receiver("p0", 1)
    prefill.banks[0].fill(1, {"kv": range(5)}, 20)
    decode.banks[0].expect(1, {"kv": [0, 1]}, 20)
    receiver.init([0, 1])
    sender.init()
    sender.send(range(5), last=True)
    both_succeed(sender, receiver)
    assert decode.wrong() == []


def test_a_window_is_whole_even_when_only_pages_are_counted(fleet):
    prefill, decode = fleet.pair(grid(form="wrapped", extras=["window"], layers=1))
    sender, receiver = prefill.managers[0].sender(1), decode.managers[0].receiver("p0", 1)
    prefill.wipe(1)
    state = {"window": [0, 1, 2, 3]}  # tokens 24 to 40; with 37 tokens the window starts at 27
    receiver.init(range(10), state=state)
    sender.init()
    sender.send(range(10), state=state)
    both_succeed(sender, receiver)
    window = decode.banks[0].tracked[-1].view[:4].reshape(16, -1)
    assert (window[27 - 24 :] == 1).all()


def test_last_false_keeps_a_complete_room_open(room):
    sender, receiver = room
    receiver.init([0], 4)
    sender.init(4)
    sender.send([0], last=False)
    until(lambda: receiver.stats.bytes)
    assert receiver.wait(0.05) is KVPoll.Transferring
    sender.send([])
    both_succeed(*room)


def test_page_lists_are_copied_at_the_call(sides, room):
    sender, receiver = room
    pages = np.array([3], np.int32)
    receiver.init(pages, 4)
    pages[0] = 5
    sender.init(np.int64(4))
    sender.send(pages)
    pages[0] = 9
    both_succeed(*room)
    assert np.array_equal(sides[1].pool.kv[0][3], sides[0].pool.kv[0][5])


def test_a_handle_can_be_awaited(room):
    sender, receiver = room

    async def main():
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(receiver, 0.01)  # giving up on the wait doesn't abort the room
        receiver.init([0], 4)
        sender.init(4)
        sender.send([0])
        return [*await asyncio.gather(sender, receiver), await receiver]

    assert asyncio.run(main()) == [KVPoll.Success] * 3


def test_failure_exception_aborts_a_live_room_and_later_calls_do_nothing(room):
    sender, receiver = room
    with pytest.raises(kvbus.TransferError, match="prefill 'p0' aborted room 1") as raised:
        sender.failure_exception()
    assert (raised.value.code, sender.poll()) == (kvbus.ErrorCode.ABORTED, KVPoll.Failed)
    assert receiver.wait(60) is KVPoll.Failed
    assert (sender.init(-1), sender.send([999]), receiver.init([999])) == (None, None, None)


def test_clearing_or_dropping_a_live_handle_aborts_it(sides):
    prefill, decode = sides
    senders = [prefill.sender(room) for room in (1, 2)]
    cleared = decode.receiver("p0", 1)
    cleared.clear()
    decode.receiver("p0", 2)
    gc.collect()
    assert [handle.wait(60) for handle in (cleared, *senders)] == [KVPoll.Failed] * 3
    assert ["cleared" in str(senders[0].error), "dropped" in str(senders[1].error)] == [True, True]
    assert decode.completed() == [cleared]
    assert decode.receiver("p0", 2).error is None


def test_completed_returns_each_handle_once(sides):
    senders = [sides[0].sender(room) for room in range(4)]
    for sender in senders[:3]:
        sender.abort()
    senders[1].clear()
    assert sides[0].completed() == [senders[0], senders[2]]
    assert sides[0].completed() == []


@pytest.mark.parametrize("kind", ["query", "future", "function"])
def test_anything_that_can_be_queried_is_a_readiness_event(room, kind):
    sender, receiver = room
    future = Future()
    cuda_like = type("Event", (), {"query": lambda self: future.done()})()
    receiver.init([0], 4)
    sender.init(4)
    sender.send([0], ready={"query": cuda_like, "future": future, "function": future.done}[kind])
    reaches(sender, KVPoll.Transferring)
    assert (receiver.wait(0.05), receiver.stats.bytes) == (KVPoll.Transferring, 0)
    future.set_result(None)
    both_succeed(*room)


def test_a_failed_computation_is_not_sent(room):
    sender, receiver = room
    future = Future()
    future.set_exception(MemoryError("no space on the device"))
    receiver.init([0], 4)
    sender.init(4)
    sender.send([0], ready=future)
    assert receiver.wait(60) is KVPoll.Failed
    assert (receiver.error.code, receiver.stats.bytes) == ("ready_failed", 0)
    assert "no space on the device" in str(receiver.error)


@pytest.mark.parametrize("outcome", ["fires", "raises", "aborted"])
def test_nothing_lands_before_the_receivers_ready(room, outcome):
    sender, receiver = room
    receiver.init([0], 4, ready=(future := Future()))
    sender.init(4)
    sender.send([0])
    reaches(receiver, KVPoll.WaitingForInput)
    assert (receiver.wait(0.05), sender.poll()) == (KVPoll.WaitingForInput, KVPoll.Bootstrapping)
    if outcome == "fires":
        future.set_result(None)
        both_succeed(*room)
        return
    receiver.abort() if outcome == "aborted" else future.set_exception(MemoryError())
    assert (receiver.wait(60), sender.wait(60)) == (KVPoll.Failed, KVPoll.Failed)
    code = "aborted" if outcome == "aborted" else "ready_failed"
    assert (receiver.error.code, sender.error.code, receiver.stats.bytes) == (code, code, 0)


async def _never():
    return False


MISTAKES = {
    "page 16 is out of range": lambda s, r: r.init([16], 4),
    "page -1 is out of range": lambda s, r: s.send([-1]),
    "page 3 is listed twice": lambda s, r: r.init([3, 3], 8),
    "fill 1 pages of 4, but 2 were given": lambda s, r: r.init([0, 1], 4),
    "fill 2 pages of 4, but 1 were given": lambda s, r: r.init([0], 5),
    "too many pages": lambda s, r: s.send([0, 1]),
    "integers, not float64": lambda s, r: s.send([0.5]),
    "flat sequence": lambda s, r: r.init([[0]], 4),
    "num_tokens must be an integer": lambda s, r: r.init([0], 4.0),
    "aux_index 64 is out of range": lambda s, r: r.init([0], 4, 64),
    "prefix_tokens is 5": lambda s, r: r.init([0], 4, prefix_tokens=5),
    "no state 'ssm'": lambda s, r: s.send([0], state={"ssm": [0]}),
    "this rank holds range": lambda s, r: s.send([0], layers=range(1, 3)),
    "ready must have": lambda s, r: s.send([0], ready=True),
    "plain function": lambda s, r: s.send([0], ready=_never),
    "already called": lambda s, r: s.init(4),
    "over the limit of 16777216": lambda s, r: r.init([0], 1 << 30),
}


@pytest.mark.parametrize("words", MISTAKES)
def test_a_mistake_raises_at_the_call_and_changes_nothing(room, words):
    sender, receiver = room
    sender.init(4)
    with pytest.raises(kvbus.KVBusError, match=words) as raised:
        MISTAKES[words](sender, receiver)
    assert isinstance(raised.value, ValueError)
    receiver.init([0], 4)
    sender.send([0])
    both_succeed(*room)


def test_mistakes_in_opening_and_ordering(sides, room):
    (prefill, decode), (sender, _) = sides, room
    mistakes = {
        "room 1 is already open": lambda: prefill.sender(1),
        "room must be at least 0": lambda: prefill.sender(-1),
        "over the limit of 18446744073709551615": lambda: prefill.sender(1 << 64),
        "belongs to a decode manager": lambda: prefill.receiver("p0", 2),
        "timeout must be a positive number": lambda: decode.receiver("p0", 2, timeout=float("nan")),
        "over the limit of 256": lambda: decode.receiver("p" * 257, 2),
        r"call init\(\) before send": lambda: sender.send([0]),
    }
    for words, mistake in mistakes.items():
        with pytest.raises(kvbus.UsageError, match=words):
            mistake()
    sender.init(8)
    sender.send([0])
    with pytest.raises(kvbus.UsageError, match="tokens up to 4 were already sent"):
        sender.send([0], start=0)
    sender.send([1])
    with pytest.raises(kvbus.UsageError, match="last chunk has already been sent"):
        sender.send([])


@pytest.mark.parametrize("field", ["tag", "weights_version"])
def test_tag_and_weights_version_are_compared_for_each_room(fleet, field):
    prefill, decode = fleet.pair(weights_version=1)
    hand_off(prefill, decode)
    if field == "weights_version":
        prefill.managers[0].weights_version, decode.managers[0].weights_version = "a", "b"
    prefill.open(1, None, {"tag": "a" if field == "tag" else None})
    decode.open(1, "p0", {"tag": "b" if field == "tag" else None})
    fails(1, "mismatch", [field, "'a'", "'b'"], prefill, decode)


def test_the_keys_of_origin_that_both_sides_give_are_compared(fleet):
    prefill, decode = fleet.pair()
    origins = [{"model": "base", "adapter": "sql"}, {"model": "base", "prompt": "7"}, None]
    for room, (ours, theirs) in enumerate(itertools.permutations(origins, 2)):
        decode.wipe()
        prefill.open(room, None, {"origin": ours})
        decode.open(room, "p0", {"origin": theirs})
        decode.init(room, 9)
        prefill.send(room, 9)
        succeeds(prefill, decode, room)
    prefill.open(9, None, {"origin": origins[0]})
    decode.open(9, "p0", {"origin": {"model": "base", "adapter": "none"}})
    fails(9, "mismatch", ["adapter differs", "'sql'", "'none'"], prefill, decode)
    for bad, words in [("base", "must map names"), ({"model": 7}, r"origin\['model'\] must be")]:
        with pytest.raises(kvbus.UsageError, match=words):
            prefill.managers[0].sender(10, origin=bad)


@pytest.mark.parametrize("optional_on", ["prefill", "decode"])
def test_an_optional_aux_row_is_left_out_if_its_size_differs(fleet, optional_on):
    layout = kvbus.KVLayout.mla(layers=1, latent_dim=2, dtype="float16", page_size=4)

    def start(role, sizes, byte):
        rows = [np.full((1, size), byte, np.uint8) for size in sizes]
        aux = [kvbus.Buffer(row, "aux", 0, optional=role == optional_on) for row in rows]
        pool = kvbus.KVPool.wrap(layout, kv=[np.zeros((1, 4, 2), np.float16)], aux=aux)
        return fleet.manager(role, role, pool), rows

    (prefill, _), (decode, rows) = start("prefill", (4, 8, 4), 7), start("decode", (4, 32, 4), 0)
    with prefill.sender(1) as sender, decode.receiver("prefill", 1) as receiver:
        receiver.init([0], 4, aux_index=0)
        sender.init(4, aux_index=0)
        sender.send([0])
        assert receiver.wait(60) is KVPoll.Success
    assert [set(row.flat) for row in rows] == [{7}, {0}, {7}]


def test_aux_that_is_wanted_must_be_given(room):
    sender, receiver = room
    receiver.init([0], 4, aux_index=0)
    sender.init(4)
    assert (sender.wait(60), receiver.wait(60)) == (KVPoll.Failed, KVPoll.Failed)
    assert "aux_index" in str(receiver.error)


def test_a_timeout_says_what_was_awaited(fleet):
    prefill = fleet.start("prefill", "p0", grid(tp=3)[:1], bootstrap_timeout=1.5)
    decode = fleet.start("decode", "d0", bootstrap_timeout=1.5)
    prefill.open(1)
    decode.open(1, "p0")
    decode.open(2, "nobody", {"timeout": 0.01})
    fails(1, "bootstrap_timeout", ["no decode rank opened it"], prefill)
    fails(1, "bootstrap_timeout", ["tp1, tp2 did not answer"], decode)
    fails(2, "bootstrap_timeout", ["no prefill instance answers to 'nobody'"], decode)


def test_the_waiting_timeout_reaches_the_other_side(fleet):
    prefill = fleet.start("prefill", "p0", waiting_timeout=1.5)
    decode = fleet.start("decode", "d0")
    prefill.open(1)
    prefill.send(1, 40, 2, 1)
    decode.open(1, "p0")
    decode.init(1, 40)
    fails(1, "waiting_timeout", ["only 8 of 40 tokens"], prefill, decode)


@pytest.mark.parametrize("side", ["prefill", "decode"])
def test_failures_can_be_injected(fleet, side):
    chances = {"prefill": 0, "decode": 0, side: 1}
    prefill = fleet.start("prefill", "p0", failure_probability=chances["prefill"])
    decode = fleet.start("decode", "d0", failure_probability=chances["decode"])
    prefill.open(1)
    decode.open(1, "p0")
    decode.init(1, 8)
    prefill.send(1, 8)
    fails(1, "injected", [side], prefill, decode)


def test_lookup_tells_what_is_known_so_far(fleet):
    decode = fleet.start("decode", "d0", **BRISK).managers[0]
    assert decode.lookup("p0") is None
    remote = fleet.start("prefill", "p0", grid(tp=2, dp=2, page_size=8), on=fleet.remote())
    until(lambda: (info := decode.lookup("p0")) and info.complete)
    info = decode.lookup("p0")
    assert (info.role, info.dp_size, info.tp_size, info.page_size) == ("prefill", 2, 2, 8)
    remote.signal(9)
    until(lambda: decode.lookup("p0") is None)


@pytest.mark.parametrize(
    "name", ["10.0.0.5:8998", "*", ">", "a b\r\nPUB x 0", "名前%2E", "p" * 256]
)
def test_any_text_is_a_name_or_an_alias(fleet, name):
    prefill, decode = fleet.start("prefill", name), fleet.start("decode", name)
    bystander = fleet.start("prefill", "p0")
    hand_off(prefill, decode, name=name)
    bystander.managers[0].add_alias(name[1:] + ".")
    hand_off(bystander, decode, name=name[1:] + ".")


def test_clusters_do_not_see_each_other(fleet):
    prefill, decode = fleet.pair()
    hand_off(prefill, decode)
    stranger = fleet.start("decode", "d0", cluster="*")
    stranger.open(1, "p0", {"timeout": 0.5})
    fails(1, "bootstrap_timeout", ["no prefill instance", "cluster '*'"], stranger)


def test_ends_with_no_transport_in_common_say_so(fleet):
    prefill = fleet.start("prefill", "p0", transports=["shm"])
    decode = fleet.start("decode", "d0", transports="tcp")
    prefill.open(1)
    decode.open(1, "p0")
    fails(1, "transport", ["prefill has ['shm'], decode has ['tcp']"], prefill, decode)


def test_the_order_of_preference_is_followed(fleet):
    prefill = fleet.start("prefill", "p0", transports=["tcp", "shm"])
    for name, named, chosen in (("d0", None, "tcp"), ("d1", ["shm", "tcp"], "shm")):
        _, (received,) = hand_off(prefill, fleet.start("decode", name, transports=named))
        assert received["transport"] == chosen


@pytest.mark.long
def test_a_rank_holds_65536_rooms_and_names_its_limit(sides, monkeypatch):
    prefill, decode = sides
    senders = [prefill.sender(room) for room in range(65536)]
    receivers = [decode.receiver("p0", room) for room in range(65536)]
    reaches(receivers[-1], KVPoll.WaitingForInput)
    receivers[-1].init([0], 4)
    senders[-1].init(4)
    senders[-1].send([0])
    both_succeed(senders[-1], receivers[-1])
    assert limits.OPEN_ROOMS > 65536
    monkeypatch.setattr(limits, "OPEN_ROOMS", 65536)
    with pytest.raises(kvbus.UsageError, match="limit of 65536 open rooms"):
        prefill.sender(1 << 20)


def test_unclaimed_failures_are_capped_and_expire(fleet, monkeypatch):
    monkeypatch.setattr(limits, "UNCLAIMED_FAILURES", 10)
    for name, timeout, left in (("p0", 300, 10), ("p1", 0.2, 0)):
        manager = fleet.start("prefill", name, bootstrap_timeout=timeout).managers[0]
        for room in range(100):
            manager.sender(room).clear()
        done = threading.Event()
        manager._actor.mailbox.post(done.set)
        assert done.wait(60)
        until(lambda: len(manager._actor.viewer.rooms) == left)  # noqa: B023


def test_a_rank_at_its_limit_of_peers_says_so(fleet, monkeypatch):
    monkeypatch.setattr(limits, "PEERS", 1)
    prefill, decode = fleet.pair()
    hand_off(prefill, decode)
    extra = fleet.start("decode", "d1")
    extra.open(1, "p0")
    fails(1, "limit", ["limit of 1 peers"], extra)


def test_offsets_beyond_4_gib(fleet, transport):
    layout = kvbus.KVLayout.mla(layers=1, latent_dim=1 << 19, dtype="uint8", page_size=2)
    source, target = (kvbus.KVPool.allocate(layout, pages=5000) for _ in range(2))  # mostly holes
    source.kv[0][4999], source.aux[0][0] = 7, 9
    prefill = fleet.manager("prefill", "p0", source, transports=[transport])
    sender, receiver = prefill.sender(1), fleet.manager("decode", "d0", target).receiver("p0", 1)
    receiver.init([4500], aux_index=1)
    sender.init(aux_index=0)
    sender.send([4999])
    both_succeed(sender, receiver)
    assert (target.kv[0][4500] == 7).all()
    assert (target.aux[0][1] == 9).all()
    assert not target.kv[0][4500 - 4096].any()
