"""tcp: one long-lived connection a pairing, written from and read into the pools directly."""

from __future__ import annotations

import math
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
_MAX_PROBE_S = 60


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
            self._watch_path(listener)  # its connections inherit this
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
        self._watch_path(sock)
        return _TcpInlet(sock)

    def accept(self, link: Link) -> Outlet:
        assert self._door is not None
        own = msgspec.msgpack.decode(link.own_descriptor, type=_Descriptor)
        sock = self._door.take(own.invitation)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return _TcpOutlet(sock)

    def close(self) -> None:
        if self._door is not None:
            self._door.close()

    def _watch_path(self, sock: socket.socket) -> None:
        """Heartbeats go by the bus, so only the kernel can notice a path that swallows pages."""
        patience_s = math.ceil(max(2 * self.context.peer_timeout_s, _MIN_STALL_S))
        probe_s = min(patience_s // 5, _MAX_PROBE_S)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, probe_s)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, probe_s)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * patience_s)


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
