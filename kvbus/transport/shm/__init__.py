"""shm: pages between processes on one host.

If the sender's pool is in shared memory, the receiver maps it and copies out of it. Otherwise the
bytes pass through shared rings. Either way only a pool's owner writes to it. The memory has no
name and the socket is abstract, so a SIGKILL leaves nothing behind.
"""

from __future__ import annotations

import os
from typing import Annotated

import msgspec

from kvbus.layout.segment import check_can_map
from kvbus.transport import copy, local_socket
from kvbus.transport.auth_listener import AuthListener
from kvbus.transport.contract import Inlet, Link, Outlet, Transport, TransportContext
from kvbus.transport.shm.direct import DirectInlet, DirectOutlet
from kvbus.transport.shm.rings import MOST_RING_BYTES, MOST_RINGS, RingInlet, RingOutlet


class _Descriptor(msgspec.Struct):
    """Prefill's descriptor: its socket's name and secret, and its shared pool's layout."""

    name: bytes
    invitation: bytes
    offsets: list[int] | None  # of each buffer in the shared pool; None where rings are used


class _DecodeDescriptor(msgspec.Struct):
    """Decode's descriptor, from which prefill sizes the rings. Empty means these defaults."""

    rings: Annotated[int, msgspec.Meta(ge=1)] = 1
    cores: list[int] = []  # the first few CPUs of its affinity mask


class ShmTransport(Transport):
    """Pages through shared memory: directly if prefill's pool is a segment, else by rings."""

    def __init__(self, context: TransportContext) -> None:
        super().__init__(context)
        pool = context.pool
        shared = pool.segment
        self._offsets = [at - shared.address for at in pool.addresses] if shared else None
        self._listener: AuthListener | None = None
        if context.sends:
            listener, self._name = local_socket.listen()
            self._listener = AuthListener(listener, "shm", context)

    def describe(self) -> bytes:
        if self._listener is None:
            cores = sorted(os.sched_getaffinity(0))[: 2 * MOST_RINGS]
            return msgspec.msgpack.encode(_DecodeDescriptor(copy.most_threads(), cores))
        return msgspec.msgpack.encode(
            _Descriptor(self._name, self._listener.invite(), self._offsets)
        )

    def connect(self, link: Link) -> Inlet:
        peer = msgspec.msgpack.decode(link.peer_descriptor, type=_Descriptor)
        sock = local_socket.dial(peer.name, peer.invitation)
        try:
            # The memory itself comes only after the plan, when it is too late to choose otherwise.
            check_can_map(_shared_bytes(peer, link))
        except BaseException:
            sock.close()
            raise
        if peer.offsets is None:
            return RingInlet(sock)
        return DirectInlet(sock, link.sections, peer.offsets)

    def accept(self, link: Link) -> Outlet:
        assert self._listener is not None
        own = msgspec.msgpack.decode(link.own_descriptor, type=_Descriptor)
        peer = link.peer_descriptor
        decode = (
            msgspec.msgpack.decode(peer, type=_DecodeDescriptor) if peer else _DecodeDescriptor()
        )
        rings = min(decode.rings, copy.most_threads())
        cores = len(os.sched_getaffinity(0).union(decode.cores))
        shared = self.context.pool.segment
        sock = self._listener.take(own.invitation)
        try:
            return DirectOutlet(sock, shared) if shared else RingOutlet(sock, rings, cores)
        except BaseException:
            sock.close()
            raise

    def close(self) -> None:
        if self._listener is not None:
            self._listener.close()


def _shared_bytes(peer: _Descriptor, link: Link) -> int:
    """How much of prefill's memory decode will have to map."""
    if peer.offsets is None:
        return MOST_RING_BYTES
    buffers = zip(peer.offsets, link.sections.source.buffers, strict=False)
    return max((offset + buffer.extent for offset, buffer in buffers), default=0)
