"""The thread that feeds one outlet, taking turns among rooms."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Protocol

from kvbus.transport.contract import Outlet, Piece, StillWriting


class FeederEvents(Protocol):
    """Called on the feeder's thread."""

    def progressed(self, ticket: int) -> None: ...
    def sent(self, ticket: int, nbytes: int, started: float, ended: float) -> None: ...
    def drained(self, ticket: int) -> None: ...
    def link_broken(self, error: BaseException) -> None: ...
    def link_closed(self) -> None: ...


class Feeder:
    """Writes one piece of each waiting room in turn, so a small room never waits out a large one.

    With `leased`, a write starts only before the time last given to `extend_lease`.
    """

    def __init__(self, accept: Callable[[], Outlet], events: FeederEvents, *, leased: bool) -> None:
        self._accept = accept
        self._events = events
        self._lease_end = -math.inf if leased else math.inf
        self._queues: OrderedDict[int, deque[Iterator[Piece]]] = OrderedDict()
        self._writing: int | None = None
        self._cancelled_while_writing = False
        self._closing = False
        self._outlet: Outlet | None = None
        self._changed = threading.Condition()

    def feed(self, ticket: int, pieces: Iterator[Piece]) -> None:
        with self._changed:
            self._queues.setdefault(ticket, deque()).append(pieces)
            self._changed.notify()

    def cancel(self, ticket: int) -> bool:
        """Start no more of a room. False means that a piece is out, and `drained` will follow."""
        with self._changed:
            self._queues.pop(ticket, None)
            if self._writing != ticket:
                return True
            self._cancelled_while_writing = True
            return False

    def extend_lease(self, until: float) -> None:
        with self._changed:
            self._lease_end = max(self._lease_end, until)
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closing = True
            self._queues.clear()
            self._changed.notify()
            if self._outlet is not None:
                self._outlet.interrupt()

    def run(self) -> None:
        """The body of its thread."""
        try:
            self._outlet = outlet = self._accept()
            while (piece := self._next()) is not None:
                started = time.monotonic()
                outlet.write(piece, partial(self._events.progressed, piece.ticket))
                self._finish(piece, started)
        except BaseException as error:
            if not self._closing:
                self._events.link_broken(error)
        with self._changed:
            finished, self._outlet = self._outlet, None
        with contextlib.suppress(StillWriting):  # then the peer must go on holding its pages
            if finished is not None:
                finished.close()
            self._events.link_closed()

    def await_lease(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._closing or time.monotonic() < self._lease_end)
            if self._closing:
                raise ConnectionAbortedError("the link is closing")

    def _next(self) -> Piece | None:
        with self._changed:
            while not self._closing:
                if not self._queues or time.monotonic() >= self._lease_end:
                    self._changed.wait()
                    continue
                ticket, queue = next(iter(self._queues.items()))
                if (piece := next(queue[0], None)) is not None:
                    self._writing = ticket
                    return piece
                queue.popleft()
                if not queue:
                    del self._queues[ticket]
        return None

    def _finish(self, piece: Piece, started: float) -> None:
        with self._changed:
            cancelled, self._cancelled_while_writing = self._cancelled_while_writing, False
            self._writing = None
            if piece.ticket in self._queues:
                self._queues.move_to_end(piece.ticket)
        if cancelled:
            self._events.drained(piece.ticket)
        else:
            self._events.sent(piece.ticket, piece.nbytes, started, time.monotonic())
