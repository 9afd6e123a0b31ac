"""Private memory passes through shared rings, whose slots the sender fills.

One ring would run at the pace of one core, and slower where its two ends share no cache. So a
large piece takes several, each with a socket of its own, and with a thread at each end.
"""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Callable
from functools import partial

import numpy as np

from kvbus.layout.memory import Segment
from kvbus.transport import copy
from kvbus.transport.contract import Inlet, Outlet, Piece
from kvbus.transport.copy.device import BLOCK_BYTES
from kvbus.transport.copy.span import Rings, Span
from kvbus.transport.landings import Landings
from kvbus.transport.shm.sharing import receive_shared, share, violation
from kvbus.transport.stream import StreamEnd

SLOTS = 8  # of all rings together
SLOT_BYTES = 1 << 20
SPREAD_BYTES = 4 << 20  # a smaller piece keeps to the first ring, and starts no thread

assert BLOCK_BYTES % SLOT_BYTES == 0, "a slot is copied whole, so it must lie in one device block"


class _RingEnd(StreamEnd):
    """The link's own socket carries the headers, and serves the first ring."""

    def __init__(self, sock: socket.socket) -> None:
        super().__init__(sock)
        self._more: list[socket.socket] = []

    def interrupt(self) -> None:
        for sock in (self._sock, *self._more):
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        for sock in (self._sock, *self._more):
            sock.close()

    def _lay_out(self, segment: Segment) -> None:
        if segment.bytes.size != SLOTS * SLOT_BYTES:
            raise violation(f"the peer's rings have {segment.bytes.size} bytes")
        table = np.array([(sock.fileno(), 0, 0, 0) for sock in (self._sock, *self._more)], np.int64)
        self._rings = Rings(segment.bytes, SLOTS // len(table), SLOT_BYTES, table)

    def _rings_for(self, nbytes: int) -> Rings:
        return self._rings.starting(len(self._rings.table) if nbytes >= SPREAD_BYTES else 1)


class RingOutlet(_RingEnd, Outlet):
    def __init__(self, sock: socket.socket, rings: int) -> None:
        super().__init__(sock)
        with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:
            far_ends = []
            for _ in range(rings - 1):
                near, far = socket.socketpair()
                self._more.append(ours.enter_context(near))
                far_ends.append(theirs.enter_context(far))
            self._lay_out(segment := Segment.create("kvbus-rings", SLOTS * SLOT_BYTES))
            share(sock, segment, far_ends)
            ours.pop_all()

    def write(self, piece: Piece, progress: Callable[[], None]) -> None:
        self._send_header(piece.ticket, piece.move)
        self._send_body(piece, partial(copy.ring_put, self._rings_for(piece.nbytes)), progress)


class RingInlet(_RingEnd, Inlet):
    def serve(self, landings: Landings) -> None:
        segment, self._more = receive_shared(self._sock, SLOTS - 1)
        self._lay_out(segment)
        while True:
            ticket, move = self._receive_header()
            landings.land(ticket, move, partial(_take, self._rings_for(landings.size(move))))


def _take(rings: Rings, target: Span | None, start: int, stop: int) -> int:
    return copy.ring_take(rings, target or Span.scrap(stop), start, stop)
