"""Two small transports, written from the public names alone, under the conformance suite."""

import ast
import contextlib
import json
import secrets
import socket
import struct
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pytest

import kvbus
from kvbus.transport import (
    Block,
    Fill,
    Inlet,
    Landings,
    Link,
    Move,
    Outlet,
    Piece,
    Span,
    Spans,
    Transport,
    TransportContext,
    copy_span,
)
from kvbus.transport.conformance import TransportConformance

HEADER = struct.Struct("<7Q")  # a ticket and a Move
STEP_BYTES = 1 << 20
TOKEN_BYTES = 16


class UnixTransport(Transport):
    """Sends pages through a Unix socket. Prefill listens, and knows a decode rank by its token."""

    def __init__(self, context: TransportContext) -> None:
        super().__init__(context)
        self._name = secrets.token_hex(16)
        self._listener = socket.socket(socket.AF_UNIX)
        self._connected: dict[bytes, socket.socket] = {}
        self._lock = threading.Lock()  # each link calls `accept` on a thread of its own
        if context.sends:
            self._listener.bind(f"\0{self._name}")
            self._listener.listen()
            self._listener.settimeout(context.peer_timeout_s)

    def describe(self) -> bytes:
        return self._name.encode() if self.context.sends else secrets.token_bytes(TOKEN_BYTES)

    def connect(self, link: Link) -> Inlet:
        return UnixInlet(self._dial(link))

    def accept(self, link: Link) -> Outlet:
        return UnixOutlet(self._take(link))

    def close(self) -> None:
        for sock in (self._listener, *self._connected.values()):
            sock.close()

    def _dial(self, link: Link) -> socket.socket:
        with socket.socket(socket.AF_UNIX) as sock:
            sock.connect(b"\0" + link.peer_descriptor)
            sock.sendall(link.own_descriptor)
            return sock.dup()

    def _take(self, link: Link) -> socket.socket:
        with self._lock:
            while link.peer_descriptor not in self._connected:
                sock, _ = self._listener.accept()
                self._connected[receive(sock, TOKEN_BYTES)] = sock
            return self._connected.pop(link.peer_descriptor)


class SocketEnd:
    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock

    def interrupt(self) -> None:
        with contextlib.suppress(OSError):
            self.sock.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.sock.close()


class UnixOutlet(SocketEnd, Outlet):
    def write(self, piece: Piece, progress: Callable[[], None]) -> None:
        self.sock.sendall(HEADER.pack(piece.ticket, *piece.move))
        for block in piece.host_blocks():
            for data in packed(block):
                self.sock.sendall(data)
                progress()


class UnixInlet(SocketEnd, Inlet):
    def serve(self, landings: Landings) -> None:
        fill = fill_from(self.sock)
        while True:
            ticket, *move = HEADER.unpack(receive(self.sock, HEADER.size))
            landings.land(ticket, Move(*move), fill)


def packed(block: Block) -> Iterator[memoryview]:
    source, start, stop = block
    for at in range(start, stop, STEP_BYTES):
        data = np.empty(min(STEP_BYTES, stop - at), np.uint8)
        copy_span(Span.window(data, at), source, at, at + data.size)
        yield data.data


def fill_from(sock: socket.socket) -> Fill:
    """A fill must return promptly even if nothing comes, so that its room can be revoked."""
    buffer = np.empty(STEP_BYTES, np.uint8)

    def fill(target: Span | None, start: int, stop: int) -> int:
        sock.settimeout(0.02)
        try:
            size = sock.recv_into(buffer.data, min(STEP_BYTES, stop - start))
        except TimeoutError:
            return start
        finally:
            sock.settimeout(None)
        if not size:
            raise kvbus.KVBusError("the peer hung up")
        if target is not None:
            copy_span(target, Span.window(buffer[:size], start), start, start + size)
        return start + size

    return fill


def receive(sock: socket.socket, nbytes: int) -> bytes:
    data = sock.recv(nbytes, socket.MSG_WAITALL)
    if len(data) < nbytes:
        raise kvbus.KVBusError("the peer hung up")
    return data


class InProcessTransport(UnixTransport):
    """One-sided, within one process: prefill writes decode's pool, and then says that it has."""

    one_sided = True

    def connect(self, link: Link) -> Inlet:
        sock = self._dial(link)
        addresses = json.dumps(list(self.context.pool.addresses)).encode()
        sock.sendall(len(addresses).to_bytes(4, "little") + addresses)
        return InPlaceInlet(sock)

    def accept(self, link: Link) -> Outlet:
        sock = self._take(link)
        addresses = json.loads(receive(sock, int.from_bytes(receive(sock, 4), "little")))
        return InPlaceOutlet(sock, Spans(link.sections, addresses, source=False))


class InPlaceOutlet(SocketEnd, Outlet):
    def __init__(self, sock: socket.socket, targets: Spans) -> None:
        super().__init__(sock)
        self._targets = targets

    def write(self, piece: Piece, progress: Callable[[], None]) -> None:
        assert piece.target_pages is not None
        target = self._targets.of(piece.move, piece.target_pages)
        if len(target.pages) * target.page_rows < target.first_row + target.rows:
            raise kvbus.KVBusError("the piece lies outside the receiver's pages")
        piece.await_lease()
        copy_span(target, piece.source, 0, piece.nbytes)
        self.sock.sendall(HEADER.pack(piece.ticket, *piece.move))
        progress()


class InPlaceInlet(SocketEnd, Inlet):
    def serve(self, landings: Landings) -> None:
        while True:
            ticket, *move = HEADER.unpack(receive(self.sock, HEADER.size))
            landings.land(ticket, Move(*move), lambda target, start, stop: stop, in_place=True)


class TestTheReceiverWrites(TransportConformance):
    transport = UnixTransport


@pytest.mark.long
class TestTheReceiverWritesOnADevice(TestTheReceiverWrites):
    large_tokens = 9000  # more than one host block

    def pool(self, layout: kvbus.KVLayout, rank: kvbus.Rank, pages: int) -> kvbus.KVPool:
        return kvbus.KVPool.allocate(layout, rank, pages=pages, aux_slots=0, device="cpu:0")


class TestTheSenderWrites(TransportConformance):
    transport = InProcessTransport


def test_this_file_imports_only_what_is_exported() -> None:
    imported = {
        f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
        for node in ast.walk(ast.parse(Path(__file__).read_text()))
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    }
    exported = {f"kvbus.transport.{name}" for name in kvbus.transport.__all__}
    exported |= {"kvbus", "kvbus.transport.conformance.TransportConformance"}
    assert {name for name in imported if name.startswith("kvbus")} <= exported
