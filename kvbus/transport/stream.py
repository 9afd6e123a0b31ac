"""Pieces over a stream socket, each behind a fixed header. tcp and shm differ only in the body."""

from __future__ import annotations

import contextlib
import errno
import os
import select
import socket
import struct
from collections.abc import Callable

from kvbus.errors import ErrorCode, TransferError
from kvbus.layout.moves import Move
from kvbus.transport import copy
from kvbus.transport.contract import LinkEnd, Piece
from kvbus.transport.copy.span import Span

# Magic, ticket, then a Move: section, first and end route, source row, target row, rows.
HEADER = struct.Struct("<4sQIIIQQQ")
MAGIC = b"KVB1"

_NO_SIGNAL, MORE = int(socket.MSG_NOSIGNAL), int(socket.MSG_MORE)  # flags are slow to combine

# More than a socket's buffers swallow, so writing this much proves that the peer is reading.
_BEYOND_BUFFERS_BYTES = 16 << 20


def receive_exactly(sock: socket.socket, nbytes: int) -> bytes:
    """Read `nbytes`. Unlike `StreamEnd._receive`, it heeds the socket's timeout."""
    data = b""
    while len(data) < nbytes:
        more = sock.recv(nbytes - len(data), socket.MSG_WAITALL)
        if not more:
            raise OSError(errno.ECONNRESET, os.strerror(errno.ECONNRESET))
        data += more
    return data


class StreamEnd(LinkEnd):
    """A link end on a stream socket, with the framing that the built-in transports share."""

    def __init__(self, sock: socket.socket) -> None:
        self._sock = sock

    def interrupt(self) -> None:
        with contextlib.suppress(OSError):
            self._sock.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._sock.close()

    def _header(self, ticket: int, move: Move) -> bytes:
        return HEADER.pack(MAGIC, ticket, *move)

    def _send_header(self, ticket: int, move: Move, body: bytes = b"", flags: int = 0) -> None:
        self._sock.sendall(self._header(ticket, move) + body, flags | _NO_SIGNAL)

    def _send_body(
        self, piece: Piece, turn: Callable[[Span, int, int], int], progress: Callable[[], None]
    ) -> None:
        """Call `turn`, which sends for a bounded time, until the whole piece is out.

        The first turn may only fill buffers, so only later turns count as progress.
        """
        for source, start, stop in piece.host_blocks():
            done = turn(source, start, stop)
            while done < stop:
                before, done = done, turn(source, done, stop)
                if done > before:
                    progress()
        if piece.nbytes >= _BEYOND_BUFFERS_BYTES:
            progress()

    def _is_readable(self, timeout_s: float) -> bool:
        """Whether bytes have come, or the link has ended."""
        poller = select.poll()
        poller.register(self._sock, select.POLLIN)
        return bool(poller.poll(timeout_s * 1000))

    def check_open(self) -> None:
        """Raise if either end has shut the socket down. For loops that wait on something else."""
        poller = select.poll()
        poller.register(self._sock, select.POLLRDHUP)
        if poller.poll(0):
            raise OSError(errno.ECONNRESET, os.strerror(errno.ECONNRESET))

    def _receive_header(self) -> tuple[int, Move]:
        magic, ticket, *move = HEADER.unpack(self._receive(HEADER.size))
        if magic != MAGIC:
            raise TransferError(ErrorCode.PROTOCOL, "the peer sent bytes that are not a header")
        return ticket, Move(*move)

    def _receive(self, nbytes: int) -> bytes:
        data = b""
        while len(data) < nbytes:
            data += copy.read(self._sock.fileno(), nbytes - len(data))
        return data
