"""The receiver maps the sender's pool, and copies straight out of it."""

from __future__ import annotations

import socket
from collections.abc import Callable, Sequence

import numpy as np

from kvbus import limits
from kvbus.layout.indices import all_within
from kvbus.layout.moves import Move, Sections, pages_for
from kvbus.layout.segment import Segment
from kvbus.transport import copy
from kvbus.transport.contract import Inlet, Outlet, Piece
from kvbus.transport.copy.span import Span, Spans
from kvbus.transport.landings import Landings
from kvbus.transport.shm.sharing import receive_shared, share, violation
from kvbus.transport.stream import StreamEnd

_COPY_TURN_BYTES = 64 << 20
_READ_AHEAD_BYTES = 16 << 10


class DirectOutlet(StreamEnd, Outlet):
    """Prefill's end: sends only the source's page list, and waits until decode has copied."""

    def __init__(self, sock: socket.socket, pool: Segment) -> None:
        super().__init__(sock)
        share(sock, pool, [])

    def write(self, piece: Piece, progress: Callable[[], None]) -> None:
        self.write_all([piece], lambda _: progress())

    def write_all(self, pieces: Sequence[Piece], progress: Callable[[int], None]) -> None:
        self._sock.sendall(b"".join(map(self._encode, pieces)), socket.MSG_NOSIGNAL)
        self._receive(len(pieces))
        progress(pieces[-1].ticket)

    def _encode(self, piece: Piece) -> bytes:
        move = Move(*piece.move[:3], piece.source.first_row, *piece.move[4:])
        return self._header(piece.ticket, move) + piece.source.pages.tobytes()


class DirectInlet(StreamEnd, Inlet):
    """Decode's end: maps prefill's pool read-only, and copies each piece into its own."""

    def __init__(self, sock: socket.socket, sections: Sections, offsets: list[int]) -> None:
        super().__init__(sock)
        self._sections = sections
        self._offsets = offsets
        self._unread = memoryview(b"")
        self._copied = 0  # pieces copied and not yet acknowledged
        buffer = sections.source.buffer
        self._page_counts = [
            min(buffer(route.source).pages for route in section.routes) for section in sections.all
        ]

    def serve(self, landings: Landings) -> None:
        segment, _ = receive_shared(self._sock, 0)
        spans = self._map(segment)
        self._summed = landings.summed
        while True:
            ticket, move = self._receive_header()
            landings.size(move)
            self._source = self._receive_source(spans, move)
            landings.land(ticket, move, self._fill)
            self._copied += 1

    def _receive(self, nbytes: int) -> bytes:
        """A buffered read, which acknowledges the copied pieces whenever its buffer runs out.

        So a batch of small pieces costs one read and one write.
        """
        if len(self._unread) < nbytes:
            if self._copied:
                self._sock.sendall(bytes(self._copied), socket.MSG_NOSIGNAL)
                self._copied = 0
            data = bytes(self._unread) + copy.read(self._sock.fileno(), _READ_AHEAD_BYTES)
            self._unread = memoryview(data + super()._receive(nbytes - len(data)))
        taken, self._unread = self._unread[:nbytes], self._unread[nbytes:]
        return bytes(taken)

    def _map(self, segment: Segment) -> Spans:
        buffers = self._sections.source.buffers
        if len(buffers) != len(self._offsets) or any(
            not 0 <= offset <= segment.bytes.size - buffer.extent
            for buffer, offset in zip(buffers, self._offsets, strict=True)
        ):
            raise violation("the peer's buffers lie outside the memory that it shared")
        return Spans(self._sections, [segment.address + at for at in self._offsets], source=True)

    def _receive_source(self, spans: Spans, move: Move) -> Span:
        page_rows = self._sections.all[move.section].source_rows
        count = pages_for(move.source_row + move.rows, page_rows)
        if count > limits.TOKENS_PER_ROOM:
            raise violation(f"the peer announced {count} pages in one piece")
        pages = np.frombuffer(self._receive(8 * count), np.int64)
        if not all_within(pages, self._page_counts[move.section]):
            raise violation("the peer named a page outside its own pool")
        return spans.of(move, pages)

    def _fill(self, target: Span | None, start: int, stop: int) -> int:
        if target is not None:
            stop = min(stop, start + _COPY_TURN_BYTES)
            copy.copy(target, self._source, start, stop, cached=self._summed)
        return stop
