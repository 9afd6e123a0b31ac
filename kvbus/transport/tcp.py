"""tcp: one long-lived connection a pairing, written from and read into the pools directly."""

from __future__ import annotations

import socket
from collections.abc import Callable

import msgspec

from kvbus.errors import KVBusError, describe
from kvbus.transport import copy
from kvbus.transport.contract import Inlet, Link, Outlet, Piece, Transport, TransportContext
from kvbus.transport.copy.span import Span
from kvbus.transport.door import HANDSHAKE_S, Door, knock
from kvbus.transport.landings import Landings
from kvbus.transport.stream import StreamEnd, require_host_memory

_MIN_STALL_S = 10.0
_KEEPALIVE_S = 60  # so that a firewall doesn't forget an idle link


class _Descriptor(msgspec.Struct):
    host: str
    port: int
    invitation: bytes


class TcpTransport(Transport):
    """Prefill listens, and decode connects."""

    def __init__(self, context: TransportContext) -> None:
        super().__init__(context)
        require_host_memory(context.pool)
        self._door: Door | None = None
        if context.sends:
            listener = _listen(context.host, context.port)
            self._port = listener.getsockname()[1]
            self._door = Door(listener, "tcp", context)

    def describe(self) -> bytes:
        if self._door is None:
            return b""
        host = self.context.advertise_host
        return msgspec.msgpack.encode(_Descriptor(host, self._port, self._door.invite()))

    def connect(self, link: Link) -> Inlet:
        peer = msgspec.msgpack.decode(link.peer_descriptor, type=_Descriptor)
        sock = None
        try:
            sock = socket.create_connection((peer.host, peer.port), HANDSHAKE_S)
            knock(sock, peer.invitation)
        except (OSError, KVBusError) as error:
            if sock is not None:
                sock.close()
            raise KVBusError(
                f"can't connect to {peer.host} port {peer.port}: {describe(error)} "
                "(see the prefill rank's `host` and `advertise_host`)"
            ) from error
        return _TcpInlet(sock)

    def accept(self, link: Link) -> Outlet:
        assert self._door is not None
        own = msgspec.msgpack.decode(link.own_descriptor, type=_Descriptor)
        sock = self._door.take(own.invitation)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # Heartbeats go by the bus, so only this notices a path that swallows the pages alone.
        patience_ms = int(max(2 * self.context.peer_timeout_s, _MIN_STALL_S) * 1000)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, patience_ms)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_S)
        return _TcpOutlet(sock)

    def close(self) -> None:
        if self._door is not None:
            self._door.close()


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(
            address, family=family, backlog=1024, dualstack_ipv6=host == "::"
        )
    except (OSError, UnicodeError) as error:
        raise KVBusError(f"can't listen on {host} port {port}: {describe(error)}") from error


class _TcpOutlet(StreamEnd, Outlet):
    def write(self, piece: Piece, progress: Callable[[], None]) -> None:
        fd = self._sock.fileno()
        self._send_header(piece.ticket, piece.move, flags=socket.MSG_MORE)
        self._send_body(piece, lambda at: copy.send(fd, piece.source, at, piece.nbytes), progress)


class _TcpInlet(StreamEnd, Inlet):
    def serve(self, landings: Landings) -> None:
        while True:
            landings.land(*self._receive_header(), self._fill)

    def _fill(self, target: Span | None, start: int, stop: int) -> int:
        return copy.receive(self._sock.fileno(), target or Span.scrap(stop), start, stop)
