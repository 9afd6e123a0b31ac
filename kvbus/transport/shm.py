"""shm: pages between processes on one host.

If the sender's pool is in shared memory, the receiver maps it and copies out of it. Otherwise the
bytes pass through a shared ring. Either way only a pool's owner writes to it. The memory has no
name and the socket is abstract, so a SIGKILL leaves nothing behind.
"""

from __future__ import annotations

import os
import socket
from collections.abc import Callable, Sequence
from functools import partial

import msgspec
import numpy as np

from kvbus import limits
from kvbus.errors import ErrorCode, KVBusError, TransferError, describe
from kvbus.layout.indices import all_within
from kvbus.layout.memory import Segment
from kvbus.layout.moves import Move, Sections, pages_for
from kvbus.transport import copy
from kvbus.transport.contract import Inlet, Link, Outlet, Piece, Transport, TransportContext
from kvbus.transport.copy.span import Ring, Span, Spans
from kvbus.transport.door import HANDSHAKE_S, Door, knock
from kvbus.transport.landings import Landings
from kvbus.transport.stream import StreamEnd

RING_SLOTS = 8
RING_SLOT_BYTES = 1 << 20
_COPY_TURN_BYTES = 64 << 20
_READ_AHEAD_BYTES = 64 << 10


class _Descriptor(msgspec.Struct):
    name: bytes
    invitation: bytes
    offsets: list[int] | None  # of each buffer in the shared pool; None where a ring is used


class ShmTransport(Transport):
    def __init__(self, context: TransportContext) -> None:
        super().__init__(context)
        pool = context.pool
        shared = pool.segment
        self._offsets = [at - shared.address for at in pool.addresses] if shared else None
        self._name = f"kvbus-{os.urandom(16).hex()}".encode()
        self._door: Door | None = None
        if context.sends:
            listener = socket.socket(socket.AF_UNIX)
            listener.bind(b"\0" + self._name)
            listener.listen(1024)
            self._door = Door(listener, "shm", context)

    def describe(self) -> bytes:
        if self._door is None:
            return b""
        return msgspec.msgpack.encode(_Descriptor(self._name, self._door.invite(), self._offsets))

    def connect(self, link: Link) -> Inlet:
        peer = msgspec.msgpack.decode(link.peer_descriptor, type=_Descriptor)
        sock = socket.socket(socket.AF_UNIX)
        try:
            sock.settimeout(HANDSHAKE_S)
            sock.connect(b"\0" + peer.name)
            knock(sock, peer.invitation)
        except (OSError, KVBusError) as error:
            sock.close()
            raise KVBusError(
                f"the peer is on another host or in another network namespace ({describe(error)})"
            ) from error
        if peer.offsets is None:
            return _RingInlet(sock)
        return _DirectInlet(sock, link.sections, peer.offsets)

    def accept(self, link: Link) -> Outlet:
        assert self._door is not None
        own = msgspec.msgpack.decode(link.own_descriptor, type=_Descriptor)
        shared_pool = self.context.pool.segment
        segment = shared_pool or Segment.create("kvbus-ring", RING_SLOTS * RING_SLOT_BYTES)
        sock = self._door.take(own.invitation)
        try:
            _send_segment(sock, segment)
        except OSError:
            sock.close()
            raise
        return _DirectOutlet(sock) if shared_pool else _RingOutlet(sock, segment)

    def close(self) -> None:
        if self._door is not None:
            self._door.close()


def _send_segment(sock: socket.socket, segment: Segment) -> None:
    read_only = os.open(f"/proc/self/fd/{segment.fd}", os.O_RDONLY | os.O_CLOEXEC)
    try:
        socket.send_fds(sock, [b"\0"], [read_only])
    finally:
        os.close(read_only)


def _receive_segment(sock: socket.socket) -> Segment:
    data, fds, _, _ = socket.recv_fds(sock, 1, 1)
    if not data:
        raise ConnectionAbortedError("the peer hung up before sharing its memory")
    if not fds:
        raise _violation("the peer shared no memory, or this process is out of descriptors")
    os.set_inheritable(fds[0], False)
    return Segment(fds[0], writable=False)


def _violation(message: str) -> TransferError:
    return TransferError(ErrorCode.PROTOCOL, message)


def _ring(segment: Segment) -> Ring:
    if segment.bytes.size != RING_SLOTS * RING_SLOT_BYTES:
        raise _violation(f"the peer's ring has {segment.bytes.size} bytes")
    return Ring(segment.bytes, RING_SLOT_BYTES, np.zeros(2, np.int64))


class _DirectOutlet(StreamEnd, Outlet):
    """Sends only the source's page list, and waits until the receiver has copied."""

    def write(self, piece: Piece, progress: Callable[[], None]) -> None:
        self.write_all([piece], lambda _: progress())

    def write_all(self, pieces: Sequence[Piece], progress: Callable[[int], None]) -> None:
        self._sock.sendall(b"".join(map(self._order, pieces)), socket.MSG_NOSIGNAL)
        self._receive(len(pieces))
        progress(pieces[-1].ticket)

    def _order(self, piece: Piece) -> bytes:
        move = piece.move._replace(source_row=piece.source.first_row)
        return self._header(piece.ticket, move) + piece.source.pages.tobytes()


class _DirectInlet(StreamEnd, Inlet):
    def __init__(self, sock: socket.socket, sections: Sections, offsets: list[int]) -> None:
        super().__init__(sock)
        self._sections = sections
        self._offsets = offsets
        self._unread = memoryview(b"")
        self._copied = 0  # pieces that the sender has yet to hear of
        buffers = sections.source.buffers
        self._page_counts = [
            min(buffers[route.source].pages for route in section.routes) for section in sections.all
        ]

    def serve(self, landings: Landings) -> None:
        segment = _receive_segment(self._sock)
        spans = self._map(segment)
        while True:
            ticket, move = self._receive_header()
            landings.size(move)
            self._source = self._receive_source(spans, move)
            landings.land(ticket, move, self._fill)
            self._copied += 1

    def _receive(self, nbytes: int) -> bytes:
        """Reads ahead, and acknowledges only when it has run out, so a batch costs two calls."""
        if len(self._unread) < nbytes:
            if self._copied:
                self._sock.sendall(bytes(self._copied), socket.MSG_NOSIGNAL)
                self._copied = 0
            data = bytes(self._unread) + self._sock.recv(_READ_AHEAD_BYTES)
            self._unread = memoryview(data + super()._receive(nbytes - len(data)))
        taken, self._unread = self._unread[:nbytes], self._unread[nbytes:]
        return bytes(taken)

    def _map(self, segment: Segment) -> Spans:
        buffers = self._sections.source.buffers
        if len(buffers) != len(self._offsets) or any(
            not 0 <= offset <= segment.bytes.size - buffer.extent
            for buffer, offset in zip(buffers, self._offsets, strict=True)
        ):
            raise _violation("the peer's buffers lie outside the memory that it shared")
        return Spans(self._sections, [segment.address + at for at in self._offsets], source=True)

    def _receive_source(self, spans: Spans, move: Move) -> Span:
        page_rows = self._sections.all[move.section].source_rows
        count = pages_for(move.source_row + move.rows, page_rows)
        if count > limits.TOKENS_PER_ROOM:
            raise _violation(f"the peer announced {count} pages in one piece")
        pages = np.frombuffer(self._receive(8 * count), np.int64)
        if not all_within(pages, self._page_counts[move.section]):
            raise _violation("the peer named a page outside its own pool")
        return spans.of(move, pages)

    def _fill(self, target: Span | None, start: int, stop: int) -> int:
        if target is not None:
            stop = min(stop, start + _COPY_TURN_BYTES)
            copy.copy(target, self._source, start, stop)
        return stop


class _RingOutlet(StreamEnd, Outlet):
    def __init__(self, sock: socket.socket, segment: Segment) -> None:
        super().__init__(sock)
        self._ring = _ring(segment)

    def write(self, piece: Piece, progress: Callable[[], None]) -> None:
        self._send_header(piece.ticket, piece.move)
        self._send_body(piece, partial(copy.ring_put, self._sock.fileno(), self._ring), progress)


class _RingInlet(StreamEnd, Inlet):
    def serve(self, landings: Landings) -> None:
        fd, ring = self._sock.fileno(), _ring(_receive_segment(self._sock))

        def fill(target: Span | None, start: int, stop: int) -> int:
            return copy.ring_take(fd, ring, target or Span.scrap(stop), start, stop)

        while True:
            landings.land(*self._receive_header(), fill)
