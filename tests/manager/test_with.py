"""Handles as context managers: a block is left only when the room's pages may be reused."""

import asyncio
import signal
import threading

import pytest

import kvbus
from kvbus import KVPoll
from tests.support.fleet import BRISK, begin, fails, grid, hand_off
from tests.support.host import until

LARGE_PAGES = {"page_size": 32, "dim": 128}  # which are written in place


@pytest.fixture
def writing(fleet):
    """Prefill, decode, and a receiver for which a one-sided write is about to land."""
    options = {"transports": ["direct"], **BRISK}
    prefill = fleet.start("prefill", "p0", grid(**LARGE_PAGES), on=fleet.remote(), **options)
    decode = fleet.start("decode", "d0", grid(**LARGE_PAGES), **options)
    hand_off(prefill, decode)
    prefill.hold_writes(True)
    room = begin(prefill, decode, 96)
    prefill.await_held_write()
    return prefill, decode, decode.rooms[room][0][1]


def test_leaving_a_live_room_fails_it_on_both_sides_and_frees_its_id(fleet):
    prefill, decode = fleet.pair()
    for _ in range(2):
        prefill.open(1)
        with pytest.raises(KeyError), decode.managers[0].receiver("p0", 1) as receiver:
            raise KeyError
        assert receiver.poll() is KVPoll.Failed
        fails(1, "aborted", ["`with` block was left"], prefill)
        prefill.clear(1)


def test_leaving_a_room_that_succeeded_leaves_it_so(fleet):
    prefill, decode = fleet.pair()
    room = begin(prefill, decode)
    with prefill.rooms[room][0][1] as sender, decode.rooms[room][0][1] as receiver:
        assert sender.wait(60) is receiver.wait(60) is KVPoll.Success
    assert (receiver.poll(), receiver.error, decode.wrong()) == (KVPoll.Success, None, [])
    assert decode.health().open_rooms == prefill.health().open_rooms == 0


@pytest.mark.parametrize("kind", [KeyboardInterrupt, TimeoutError])
def test_an_interrupt_is_raised_only_once_the_write_has_landed(writing, threads, kind):
    prefill, decode, receiver = writing
    interrupted = threading.Event()

    def interrupt(*_):
        interrupted.set()
        raise kind

    def interrupt_then_let_it_land():
        until(lambda: decode.health().fencing_rooms)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        assert interrupted.wait(60)
        assert receiver.wait(0.2) is KVPoll.Transferring
        prefill.hold_writes(False)

    previous = signal.signal(signal.SIGUSR1, interrupt)
    try:
        beside = threads.submit(interrupt_then_let_it_land)
        with pytest.raises(kind), receiver:
            pass
        assert receiver.poll() is KVPoll.Failed
        beside.result(60)
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_a_task_that_is_cancelled_again_and_again_ends_only_once_the_write_has_landed(writing):
    prefill, _, receiver = writing

    async def serve():
        async with receiver:
            await receiver

    async def cancel():
        task = asyncio.create_task(serve())
        for _ in range(4):
            done, _ = await asyncio.wait([task], timeout=0.05)
            assert not done
            task.cancel()
        prefill.hold_writes(False)
        await asyncio.wait([task], timeout=60)
        assert task.cancelled()
        assert receiver.poll() is KVPoll.Failed

    asyncio.run(cancel())


def test_a_room_that_can_never_be_fenced_raises(writing):
    _, decode, receiver = writing
    with pytest.raises(kvbus.KVBusError, match="never reuse its pages"), receiver:
        decode.managers[0].close(0)
