"""shm for a pool that is not shared: prefill fills the slots of shared rings, decode empties them.

One ring would run at the pace of one core, and slower where its two ends share no cache. So a
large piece takes several, each with a socket of its own, and with a thread at each end. A second
slot lets both those threads run at once. Where they share a core, it would only crowd the cache.
"""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from kvbus import forks
from kvbus.layout.segment import Segment
from kvbus.transport import copy
from kvbus.transport.contract import Inlet, Outlet, Piece
from kvbus.transport.copy.span import Rings, Span
from kvbus.transport.device.lane import BLOCK_BYTES
from kvbus.transport.landings import Landings
from kvbus.transport.shm.sharing import receive_shared, share, violation
from kvbus.transport.stream import StreamEnd

SLOT_BYTES = 1 << 20
SPREAD_BYTES = 4 << 20  # a smaller piece keeps to the first ring, and starts no thread
SMALL_SLOTS = 4  # for those pieces alone, so that several can be on their way
MOST_RINGS = 8
MOST_SLOTS = 2  # in each ring
MOST_RING_BYTES = (SMALL_SLOTS + MOST_RINGS * MOST_SLOTS) * SLOT_BYTES

assert BLOCK_BYTES % SLOT_BYTES == 0, "a slot is copied whole, so it must lie in one device block"


class _RingEnd(StreamEnd):
    """The sockets and ring memory that both ends have.

    The link's own socket carries the headers and the first ring's signals. Each further ring has a
    socket of its own.
    """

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

    def _lay_out(self, memory: NDArray[np.uint8]) -> None:
        table = np.array([(sock.fileno(), 0, 0, 0) for sock in (self._sock, *self._more)], np.int64)
        small, spread = np.split(memory, [SMALL_SLOTS * SLOT_BYTES])
        slots, rest = divmod(spread.size, len(table) * SLOT_BYTES)
        if rest or not 1 <= slots <= MOST_SLOTS:
            raise violation(f"the peer's {len(table)} rings have {memory.size} bytes")
        # The rings for small and for large pieces share the first ring's socket and counters.
        self._small = Rings(small, SMALL_SLOTS, SLOT_BYTES, table[:1])
        self._spread = Rings(spread, slots, SLOT_BYTES, table)

    def _rings_for(self, nbytes: int) -> Rings:
        return (self._spread if nbytes >= SPREAD_BYTES else self._small).rewound()


class RingOutlet(_RingEnd, Outlet):
    """Prefill's end: creates the rings, shares them, and copies pieces into their slots."""

    def __init__(self, sock: socket.socket, rings: int, cores: int) -> None:
        """`cores` is how many the two ends have between them."""
        super().__init__(sock)
        slots = SMALL_SLOTS + rings * (MOST_SLOTS if cores >= 2 * rings else 1)
        with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:
            far_ends = []
            for _ in range(rings - 1):
                near, far = map(forks.private, socket.socketpair())
                self._more.append(ours.enter_context(near))
                far_ends.append(theirs.enter_context(far))
            segment = Segment.create("kvbus-rings", slots * SLOT_BYTES)
            self._lay_out(segment.bytes)
            share(sock, segment, far_ends)
            ours.pop_all()

    def write(self, piece: Piece, progress: Callable[[], None]) -> None:
        self._send_header(piece.ticket, piece.move)
        self._send_body(piece, partial(copy.ring_put, self._rings_for(piece.nbytes)), progress)


class RingInlet(_RingEnd, Inlet):
    """Decode's end: maps the rings, and copies pieces from their slots into the pool."""

    def serve(self, landings: Landings) -> None:
        segment, self._more = receive_shared(self._sock, MOST_RINGS - 1)
        self._lay_out(segment.bytes)
        while True:
            ticket, move = self._receive_header()
            landings.land(ticket, move, partial(_take, self._rings_for(landings.size(move))))


def _take(rings: Rings, target: Span | None, start: int, stop: int) -> int:
    return copy.ring_take(rings, target or Span.scrap(stop), start, stop)
