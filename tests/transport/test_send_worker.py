"""The order in which rooms get a link."""

import queue
import threading
from unittest.mock import Mock

import pytest

import kvbus
from kvbus.transport import Piece
from kvbus.transport.send_worker import BATCH_BYTES, SendWorker
from tests.support.host import PATIENCE_S, until


class Link:
    """A worker whose batches wait until the test takes them."""

    def __init__(self):
        self._batches, self._go, self._writing = queue.SimpleQueue(), threading.Semaphore(0), False
        self.events = Mock()
        outlet = Mock(write_all=self._write, interrupt=self._go.release)
        self.worker = SendWorker(lambda: outlet, self.events, leased=False, checksums=None)
        self.thread = threading.Thread(target=self.worker.run, daemon=True)

    def submit(self, ticket, sizes, priority=0):
        self.worker.submit(ticket, (Piece(ticket, None, n, None, None) for n in sizes), priority)

    def next(self):
        """Finish the batch under way, and return the tickets of the next."""
        self._go.release() if self._writing else self.thread.start()
        self._writing = True
        return self._batches.get(timeout=PATIENCE_S)

    def _write(self, pieces, progress):
        self._batches.put([piece.ticket for piece in pieces])
        self._go.acquire()


@pytest.fixture
def link():
    yield (link := Link())
    link.worker.close()


def test_small_rooms_go_together_after_one_piece_of_a_large_one(link):
    link.submit(1, [BATCH_BYTES] * 3)
    assert link.next() == [1]
    link.submit(2, [10, 1])
    link.submit(3, [10])
    assert [link.next() for _ in range(3)] == [[2, 2, 3], [1], [1]]
    assert [call.args[:2] for call in link.events.sent.mock_calls[1:3]] == [(2, 11), (3, 10)]


def test_a_rooms_small_last_piece_rides_behind_its_large_one(link):
    link.submit(1, [2 * BATCH_BYTES, 2 * BATCH_BYTES, 10])
    assert [link.next() for _ in range(2)] == [[1], [1, 1]]


def test_a_higher_priority_goes_first_and_equals_take_turns(link):
    for ticket, priority in ((1, -1), (2, 0), (3, 0), (4, 5)):
        link.submit(ticket, [BATCH_BYTES] * 2, priority)
    assert [ticket for _ in range(8) for ticket in link.next()] == [4, 4, 2, 3, 2, 3, 1, 1]


def test_a_room_cancelled_in_a_batch_drains_and_its_neighbours_count(link):
    for ticket in (1, 2):
        link.submit(ticket, [10])
    link.submit(3, [BATCH_BYTES])
    assert link.next() == [1, 2]
    assert (link.worker.cancel(1), link.worker.cancel(3)) == (False, True)
    link.submit(2, [20])
    assert link.next() == [2]
    link.events.cancelled.assert_called_once_with(1)
    assert [call.args[:2] for call in link.events.sent.mock_calls] == [(2, 10)]


def test_a_senders_priority_reaches_the_link(fleet, valve):
    layout = kvbus.KVLayout.mla(layers=1, latent_dim=1 << 18, dtype="float32", page_size=1)
    source, target = (kvbus.KVPool.allocate(layout, pages=72, aux_slots=0) for _ in range(2))
    prefill = fleet.manager("prefill", "p0", source, **valve.prefill_options)
    decode = fleet.manager("decode", "d0", target)
    rooms = {1: (range(64), 0), 2: (range(64, 68), 0), 3: (range(68, 72), 1)}
    receivers = [decode.receiver("p0", room) for room in rooms]
    until(lambda: all(each.poll() is kvbus.KVPoll.WaitingForInput for each in receivers))
    valve.allow(0)
    senders = []
    for receiver, (room, (pages, priority)) in zip(receivers, rooms.items(), strict=True):
        receiver.init(pages)
        senders.append(sender := prefill.sender(room, priority=priority))
        sender.init()
        sender.send(pages)
        until(lambda: senders[-1].poll() is kvbus.KVPoll.Transferring)
    prefill._actor.ask(id)  # it has queued the last room
    valve.open()
    assert all(receiver.wait(PATIENCE_S) is kvbus.KVPoll.Success for receiver in receivers)
    began = {receiver.room: receiver._status.stats.wire_from for receiver in receivers}
    assert began[3] < began[2]
    with pytest.raises(kvbus.UsageError, match="priority must be an integer"):
        prefill.sender(4, priority="high")
