"""A link's send queue, and the loop that writes its pieces to the outlet."""

from __future__ import annotations

import contextlib
import heapq
import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Protocol

from kvbus.transport.checksums import Checksums
from kvbus.transport.contract import Outlet, Piece, StillWriting, interrupt

# Small pieces go out together, so that they share the waits. The count keeps the
# acknowledgements of one batch within a socket's buffer.
BATCH_BYTES = 4 << 20
_BATCH_PIECES = 128
_IDLE_CHECK_S = 10.0


class SendWorkerEvents(Protocol):
    """What a `SendWorker` reports. Called on its thread."""

    def progressed(self, ticket: int) -> None:
        """The peer is taking a room's bytes."""

    def sent(self, ticket: int, nbytes: int, started: float, ended: float) -> None:
        """`nbytes` of a room have been written, and their source is no longer read."""

    def summed(self, ticket: int, checksum: int) -> None:
        """A piece's share of the room's checksum. It comes before that piece's `sent`."""

    def cancelled(self, ticket: int) -> None:
        """The write has ended for which `cancel` returned False."""

    def link_broken(self, error: BaseException) -> None:
        """Accepting the link or writing to it raised. The worker stops."""

    def link_closed(self) -> None:
        """The outlet has closed, and none of its writes can still land."""


class _Queue:
    """One room's unsent chunks. Their pieces are made lazily, one at a time."""

    def __init__(self, priority: int) -> None:
        self.priority = priority
        self.chunks: deque[Iterator[Piece]] = deque()
        self.head: Piece | None = None

    def peek(self) -> Piece | None:
        while self.head is None and self.chunks:
            if (piece := next(self.chunks[0], None)) is None:
                self.chunks.popleft()
            self.head = piece
        return self.head


class SendWorker:
    """Queues the rooms' pieces for one link, and writes them to its outlet in `run`.

    `run` has a thread of its own; the actor calls `submit`, `cancel`, `extend_lease` and `close`.
    The rooms of the highest priority take turns, so a small one never waits out a large one. With
    `leased` (for one-sided transports), a write starts only before the time last given to
    `extend_lease`.
    """

    def __init__(
        self,
        accept: Callable[[], Outlet],
        events: SendWorkerEvents,
        *,
        leased: bool,
        checksums: Checksums | None,
    ) -> None:
        self._accept = accept
        self._events = events
        self._lease_end = -math.inf if leased else math.inf
        self._batch_pieces = 1 if leased else _BATCH_PIECES  # each piece needs a lease check
        self._checksums = checksums
        self._queues: dict[int, _Queue] = {}
        self._turns: list[tuple[int, int, int]] = []  # a heap of (-priority, arrival, ticket)
        self._arrivals = itertools.count()
        self._writing: dict[int, bool] = {}  # for each ticket being written: cancelled since?
        self._closing = False
        self._outlet: Outlet | None = None
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)

    def submit(self, ticket: int, pieces: Iterator[Piece], priority: int) -> None:
        with self._lock:
            if (queue := self._queues.get(ticket)) is None:
                queue = self._queues[ticket] = _Queue(priority)
                self._enqueue(ticket, queue)
            queue.chunks.append(pieces)
            self._changed.notify_all()

    def cancel(self, ticket: int) -> bool:
        """Drop a room's queued pieces. False means one is being written: `cancelled` follows."""
        with self._lock:
            self._queues.pop(ticket, None)
            if ticket not in self._writing:
                return True
            self._writing[ticket] = True
            return False

    def extend_lease(self, until: float) -> None:
        with self._lock:
            self._lease_end = max(self._lease_end, until)
            self._changed.notify_all()

    def close(self) -> None:
        with self._lock:
            self._closing = True
            self._queues.clear()
            self._changed.notify_all()
            if self._outlet is not None:
                interrupt(self._outlet)

    def run(self) -> None:
        """Accept the link, and write batches until it closes or breaks."""
        try:
            self._outlet = outlet = self._accept()
            while batch := self._next_batch():
                started = time.monotonic()
                shares = self._sum(batch)
                outlet.write_all(batch, self._events.progressed)
                for ticket, checksum in shares:  # after the write, so the actor wakes once
                    self._events.summed(ticket, checksum)
                self._finish(batch, started)
        except BaseException as error:
            if not self._closing:
                self._events.link_broken(error)
        with self._lock:
            finished, self._outlet = self._outlet, None
        with contextlib.suppress(StillWriting):  # then the peer must go on holding its pages
            if finished is not None:
                finished.close()
            self._events.link_closed()

    def await_lease(self) -> None:
        with self._lock:
            self._changed.wait_for(lambda: self._closing or time.monotonic() < self._lease_end)
            if self._closing:
                raise ConnectionAbortedError("the link is closing")

    def _sum(self, batch: list[Piece]) -> list[tuple[int, int]]:
        if (checksums := self._checksums) is None:
            return []
        return [(p.ticket, checksums.of(p.move, p.source, p.lane)) for p in batch]

    def _next_batch(self) -> list[Piece]:
        with self._lock:
            while not self._closing:
                if not self._turns or time.monotonic() >= self._lease_end:
                    # A quiet pairing has no heartbeats, so only this shows that its peer has died.
                    if not self._changed.wait(_IDLE_CHECK_S) and self._outlet:
                        self._outlet.check_open()
                elif batch := self._take():
                    return batch
        return []

    def _take(self) -> list[Piece]:
        batch: list[Piece] = []
        space = BATCH_BYTES
        while self._turns and len(batch) < self._batch_pieces:
            ticket = self._turns[0][2]
            queue = self._queues.get(ticket)
            if queue is None or (piece := queue.peek()) is None:
                heapq.heappop(self._turns)
                if ticket not in self._writing:
                    self._queues.pop(ticket, None)
            elif batch and piece.nbytes > space:
                break
            else:
                if batch or piece.nbytes <= space:  # an oversized first piece is not charged
                    space -= piece.nbytes
                batch.append(piece)
                queue.head, self._writing[ticket] = None, False
        if self._turns and self._turns[0][2] in self._writing:
            heapq.heappop(self._turns)  # `_finish` requeues it, behind rooms that came meanwhile
        return batch

    def _finish(self, batch: list[Piece], started: float) -> None:
        sizes: dict[int, int] = {}
        for piece in batch:
            sizes[piece.ticket] = sizes.get(piece.ticket, 0) + piece.nbytes
        with self._lock:
            cancelled, self._writing = self._writing, {}
            for ticket in sizes:
                if (queue := self._queues.get(ticket)) and queue.peek():
                    self._enqueue(ticket, queue)
                else:
                    self._queues.pop(ticket, None)
        ended = time.monotonic()
        for ticket, nbytes in sizes.items():
            if cancelled[ticket]:
                self._events.cancelled(ticket)
            else:
                self._events.sent(ticket, nbytes, started, ended)

    def _enqueue(self, ticket: int, queue: _Queue) -> None:
        heapq.heappush(self._turns, (-queue.priority, next(self._arrivals), ticket))
