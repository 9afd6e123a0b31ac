"""Promises 1 and 2: what Success means, and when pages may be reused."""

import random
import signal
import threading

import pytest

from kvbus import KVPoll
from tests.support.fleet import BRISK, begin, fails, grid, hand_off, succeeds
from tests.support.host import until
from tests.support.oracle import AUX_BYTES

NEW_OWNER = 0x3C
BIG = {"layers": 4, "dim": 128, "page_size": 16, "pages": 130}  # 8 KiB a token
TOKENS = 2048


@pytest.fixture
def paused(fleet, valve):
    """A room over tcp, held in the middle of a piece."""

    def start(**options):
        prefill = fleet.start("prefill", "p0", grid(**BIG), **valve.prefill_options)
        decode = fleet.start("decode", "d0", grid(**BIG), **options)
        hand_off(prefill, decode, 1)
        valve.allow(100_000)
        room = begin(prefill, decode, TOKENS, chunk_pages=128)
        decode.reach_bytes(room)
        return prefill, decode, room

    return start


def assert_new_owner_intact(prefill, decode):
    """One more room, which follows all that was left on the link, changes only its own bytes."""
    prefill.open(1)
    decode.open(1, "p0")
    decode.init(1, 5)
    prefill.send(1, 5)
    succeeds(prefill, decode, 1)


@pytest.mark.parametrize("ending", ["receiver aborts", "sender aborts", "times out"])
def test_pages_reused_under_a_paused_tcp_write(paused, valve, ending):
    prefill, decode, room = paused(waiting_timeout=3 if ending == "times out" else 300)
    if ending != "times out":
        (decode if ending == "receiver aborts" else prefill).abort(room)
    fails(room, "waiting_timeout" if ending == "times out" else "aborted", [], decode, prefill)
    decode.wipe(NEW_OWNER)
    valve.open()
    assert_new_owner_intact(prefill, decode)


@pytest.mark.parametrize("form", ["allocated", "wrapped"])
def test_pages_reused_while_a_shm_sender_is_frozen(fleet, form):
    options = {"peer_timeout": 60, "transports": ["shm"]}
    prefill = fleet.start("prefill", "p0", grid(form=form, **BIG), on=fleet.remote(), **options)
    decode = fleet.start("decode", "d0", grid(**BIG), **options)
    prefill.open(7)
    prefill.send(7, TOKENS, 127, 1)  # all but the last page, so that it can't finish
    decode.open(7, "p0")
    decode.init(7, TOKENS)
    decode.reach_bytes(7)
    prefill.signal(signal.SIGSTOP)
    decode.abort(7)
    fails(7, "aborted", [], decode)
    decode.wipe(NEW_OWNER)
    prefill.signal(signal.SIGCONT)
    fails(7, "aborted", ["decode 'd0'"], prefill)
    assert_new_owner_intact(prefill, decode)


@pytest.fixture
def held(fleet):
    """A room whose one-sided write has passed its lease check, and has yet to land."""

    def start(**options):
        options = {"transports": ["direct"], **BRISK, **options}
        prefill = fleet.start("prefill", "p0", grid(**BIG), on=fleet.remote(), **options)
        decode = fleet.start("decode", "d0", grid(**BIG), **options)
        hand_off(prefill, decode)
        prefill.hold_writes(True)
        room = begin(prefill, decode, 96)  # in pages large enough to be written in place
        prefill.await_held_write()
        return prefill, decode, room

    return start


@pytest.mark.parametrize("aborter", ["sender", "receiver"])
def test_a_one_sided_write_holds_the_pages_until_it_has_landed(held, aborter):
    prefill, decode, room = held()
    (prefill if aborter == "sender" else decode).abort(room, "no longer wanted")
    fails(room, "aborted", ["no longer wanted"], prefill)
    assert "no longer wanted" in decode.await_error(room)[0]["error"]
    until(lambda: "writes may still land" in (decode.health().reason or ""))
    assert decode.outcomes(room)[0]["state"] == "Transferring"
    assert decode.health().fencing_rooms == 1

    prefill.hold_writes(False)
    fails(room, "aborted", [], decode)
    decode.wipe(NEW_OWNER)
    assert_new_owner_intact(prefill, decode)
    until(lambda: decode.health().ready)


def test_a_dead_one_sided_sender_is_fenced_by_the_timer(held):
    prefill, decode, room = held(fence_timeout=3)
    prefill.signal(signal.SIGKILL)
    fails(room, "peer_lost", ["prefill 'p0'"], decode)
    assert decode.rooms[room][0][1].stats.waiting_s >= 3


@pytest.mark.parametrize("fence_timeout", [None, 2])
@pytest.mark.long
def test_a_thawed_sender_that_is_still_writing_keeps_the_pages_held(held, fence_timeout):
    prefill, decode, room = held(fence_timeout=fence_timeout)
    prefill.signal(signal.SIGSTOP)
    assert decode.await_error(room)[0]["code"] == "peer_lost"
    prefill.signal(signal.SIGCONT)
    fails(room, "peer_lost", [], prefill)
    assert decode.rooms[room][0][1].wait(3) is KVPoll.Transferring
    prefill.hold_writes(False)
    fails(room, "peer_lost", [], decode)
    decode.wipe(NEW_OWNER)
    assert_new_owner_intact(prefill, decode)


def test_close_reports_a_room_that_it_could_not_fence(held):
    prefill, decode, room = held()
    assert decode.managers[0].close(0) == [room]
    (result,) = decode.outcomes(room)
    assert (result["state"], result["code"]) == ("Transferring", "closed")
    prefill.hold_writes(False)


def test_a_source_reused_under_a_tcp_read_is_never_a_success(paused, valve):
    prefill, decode, room = paused()
    prefill.abort(room)
    prefill.wipe(NEW_OWNER)
    valve.open()
    fails(room, "aborted", ["prefill 'p0'"], decode)


def test_a_source_reused_under_a_shm_read_is_never_a_success(fleet):
    options = {"peer_timeout": 60, "transports": ["shm"]}
    prefill = fleet.start("prefill", "p0", **options)
    decode = fleet.start("decode", "d0", on=fleet.remote(), **options)
    prefill.open(7)
    decode.open(7, "p0")
    decode.init(7, 40)
    prefill.reach(7, "WaitingForInput")
    decode.signal(signal.SIGSTOP)
    prefill.send(7, 40)
    prefill.reach(7, "Transferring")
    prefill.abort(7)
    prefill.wipe(NEW_OWNER)
    decode.signal(signal.SIGCONT)
    fails(7, "aborted", ["prefill 'p0'"], decode)


def test_success_waits_for_bytes_that_are_slower_than_the_status(fleet, valve):
    prefill = fleet.start("prefill", "p0", **valve.prefill_options)
    decode = fleet.start("decode", "d0")
    hand_off(prefill, decode)
    valve.allow(1000)
    room = begin(prefill, decode)
    decode.reach(room, "Transferring")
    (source,) = decode.rooms[room][0][1]._status.room._sources.values()
    until(lambda: source.promised_bytes, "the sender's Status")
    assert [host.outcomes(room)[0]["state"] for host in (prefill, decode)] == ["Transferring"] * 2
    valve.open()
    succeeds(prefill, decode, room)


@pytest.mark.parametrize("declared", [True, False])
def test_a_short_transfer_fails_with_both_counts(fleet, declared):
    prefill, decode = fleet.pair(grid(page_size=16, pages=100))
    prefill.open(1)
    decode.open(1, "p0")
    decode.init(1, 1600)
    sender = prefill.rooms[1][0][1]
    sender.init(16 if declared else None, 0)
    sender.send([0], last=True)
    fails(1, "mismatch", ["16,", "1600"], decode, prefill)


def test_omitted_state_is_never_a_success(fleet):
    prefill, decode = fleet.pair(grid(form="wrapped", extras=["mamba"]))
    for room in (1, 2, 3):
        prefill.open(room)
        decode.open(room, "p0")
    with pytest.raises(ValueError, match="state 'mamba'"):
        decode.rooms[1][0][1].init([0], 4)
    for room in (1, 2, 3):
        decode.init(room, 4)
    senders = [prefill.rooms[room][0][1] for room in (1, 2, 3)]
    senders[0].init(4, 0)
    with pytest.raises(ValueError, match="state 'mamba'"):
        senders[0].send([0])
    senders[1].init(None, 0)  # so that only the receiver's count tells that the chunk is the last
    senders[1].send([0])
    fails(2, "mismatch", ["no indices for state 'mamba'"], decode, prefill)
    senders[2].init(4, 0)
    senders[2].send([0], state={"mamba": []})
    fails(3, "mismatch", ["has 0 entries", "expects 1"], decode, prefill)


def test_pages_are_read_only_after_ready_fires_and_other_rooms_go_on(fleet, transport):
    prefill, decode = fleet.pair(transports=[transport])
    bank, ready = prefill.banks[0], threading.Event()
    prefill.open(1)
    decode.open(1, "p0")
    decode.init(1, 20)
    lists = bank.lists_for(20, 1)
    sender = prefill.rooms[1][0][1]
    sender.init(20, 1)
    sender.send(lists["kv"], ready=ready)
    prefill.reach(1, "Transferring")

    other = prefill.managers[0].sender(2), decode.managers[0].receiver("p0", 2)
    other[0].init(4)
    other[0].send([0])
    other[1].init([0], 4, prefix_tokens=4)
    assert [handle.wait(60) for handle in other] == [KVPoll.Success] * 2
    assert decode.outcomes(1)[0]["bytes"] == 0

    bank.fill(1, lists, 20, 1)
    ready.set()
    succeeds(prefill, decode, 1)


@pytest.mark.long
def test_one_aux_slot_and_four_stages_in_any_order(fleet):
    shape = {"layers": 4, "aux_slots": 1, "pages": 2}
    prefill = fleet.start("prefill", "p0", grid(pp=4, **shape))
    decode = fleet.start("decode", "d0", grid(**shape))
    order = random.Random(0)
    for room in range(1000):
        prefill.open(room)
        order.shuffle(prefill.rooms[room])
        decode.open(room, "p0")
        decode.init(room, 2)
        prefill.send(room, 2)
        succeeds(prefill, decode, room)


def test_bytes_are_exact_and_waiting_is_shown_apart_from_the_rate(fleet, valve):
    prefill = fleet.start("prefill", "p0", grid(**BIG), **valve.prefill_options)
    decode = fleet.start("decode", "d0", grid(**BIG))
    valve.bytes_per_s = 4e6
    prefill.open(1)
    decode.open(1, "p0")
    decode.init(1, 256)
    bank, sender = prefill.rooms[1][0]
    receiver, lists = decode.rooms[1][0][1], bank.lists_for(256, 1)
    bank.fill(1, lists, 256, 1)
    sender.init(256, 1)
    gaps_s = 0.0
    for chunk in range(4):
        sender.send(lists["kv"][4 * chunk : 4 * chunk + 4])
        if chunk < 3:
            until(lambda: receiver.stats.bytes == (chunk + 1) * 64 * 8192)  # noqa: B023
            gaps_s += 0.3
            assert receiver.wait(0.3) is KVPoll.Transferring
    succeeds(prefill, decode, 1)
    for stats in (sender.stats, receiver.stats):
        assert stats.bytes == 256 * 8192 + AUX_BYTES
        assert stats.waiting_s >= gaps_s
        # Against the time that the valve really took, so that a slow machine changes nothing.
        assert 0.5 < stats.wire_s / valve.throttled_s < 2
