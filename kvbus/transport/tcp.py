"""tcp: one long-lived connection a pairing, written straight from the pool."""

from __future__ import annotations

import math
import socket
from collections.abc import Callable
from functools import partial

import msgspec

from kvbus import forks
from kvbus.errors import KVBusError, describe
from kvbus.transport import copy
from kvbus.transport.auth_listener import HANDSHAKE_S, AuthListener, authenticate
from kvbus.transport.contract import Inlet, Link, Outlet, Piece, Transport, TransportContext
from kvbus.transport.copy.span import Span
from kvbus.transport.landings import Landings
from kvbus.transport.stream import MORE, StreamEnd

_MIN_STALL_S = 10.0
_MAX_PROBE_S = 60


class ListenerAddress(msgspec.Struct):
    """Prefill's descriptor: where it listens, and the secret that decode must show there."""

    host: str
    port: int
    invitation: bytes


class TcpTransport(Transport):
    """Pages over TCP, between any two hosts. Prefill listens, and decode connects."""

    def __init__(self, context: TransportContext) -> None:
        super().__init__(context)
        self._listener: AuthListener | None = None
        if context.sends:
            listener = listen(context, context.port)
            self._port = listener.getsockname()[1]
            self._listener = AuthListener(listener, "tcp", context)

    def describe(self) -> bytes:
        if self._listener is None:
            return b""
        host = self.context.advertise_host
        return msgspec.msgpack.encode(ListenerAddress(host, self._port, self._listener.invite()))

    def connect(self, link: Link) -> Inlet:
        return _TcpInlet(dial(self.context, link.peer_descriptor))

    def accept(self, link: Link) -> Outlet:
        assert self._listener is not None
        own = msgspec.msgpack.decode(link.own_descriptor, type=ListenerAddress)
        return _TcpOutlet(self._listener.take(own.invitation))

    def close(self) -> None:
        if self._listener is not None:
            self._listener.close()


def listen(context: TransportContext, port: int) -> socket.socket:
    host = context.host
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(
            address, family=family, backlog=1024, dualstack_ipv6=host == "::"
        )
    except (OSError, UnicodeError) as error:
        raise KVBusError(f"can't listen on {host} port {port}: {describe(error)}") from error
    _tune(listener, context)  # its connections inherit this
    return listener


def dial(context: TransportContext, address: bytes) -> socket.socket:
    peer = msgspec.msgpack.decode(address, type=ListenerAddress)
    sock = None
    try:
        sock = forks.private(socket.create_connection((peer.host, peer.port), HANDSHAKE_S))
        authenticate(sock, peer.invitation)
        _tune(sock, context)
    except Exception as error:
        if sock is not None:
            sock.close()
        advice = "" if sock else " (see the prefill rank's `host` and `advertise_host`)"
        reason = f"can't connect to {peer.host} port {peer.port}: {describe(error)}{advice}"
        raise KVBusError(reason) from error
    return sock


def stall_s(context: TransportContext) -> float:
    """How long a data path may carry nothing before it counts as broken."""
    return max(2 * context.peer_timeout_s, _MIN_STALL_S)


def _tune(sock: socket.socket, context: TransportContext) -> None:
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Have the kernel time the connection out. Heartbeats go over NATS, so they would not reveal a
    # data path that silently drops packets.
    patience_s = math.ceil(stall_s(context))
    probe_s = min(patience_s // 5, _MAX_PROBE_S)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, probe_s)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, probe_s)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * patience_s)


class _TcpOutlet(StreamEnd, Outlet):
    """Prefill's end: sends each piece's header, and then its bytes gathered from the pages."""

    def write(self, piece: Piece, progress: Callable[[], None]) -> None:
        self._send_header(piece.ticket, piece.move, flags=MORE)
        self._send_body(piece, partial(copy.send, self._sock.fileno()), progress)


class _TcpInlet(StreamEnd, Inlet):
    """Decode's end: reads each piece from the socket, and scatters it into the room's pages."""

    def serve(self, landings: Landings) -> None:
        while True:
            landings.land(*self._receive_header(), self._fill)

    def _fill(self, target: Span | None, start: int, stop: int) -> int:
        return copy.receive(self._sock.fileno(), target or Span.scrap(stop), start, stop)
