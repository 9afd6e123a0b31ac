"""ipc: pages between the GPUs of one host, over NVLink or PCIe, and never through host memory.

Prefill packs into staging on its own GPU. Decode maps that staging, and its kernel unpacks from it
into its own pool. Only the staging is shared, so it works with any allocator of the pool, and a
dead peer leaves none of its pool mapped.

Only a pool's owner writes to it, so a room is revoked at once. Prefill reuses a slot when decode
has acknowledged it, or when the link has broken. In that case decode may still read the slot, and
get another room's bytes. But then prefill never reports the room as sent, so it can't succeed.
"""

from __future__ import annotations

import os
import socket
import struct
from collections import deque
from collections.abc import Callable, Sequence

import msgspec

from kvbus.errors import ErrorCode, KVBusError, TransferError
from kvbus.layout.spec import Count, Name, Size
from kvbus.transport import local_socket
from kvbus.transport.auth_listener import HANDSHAKE_S, AuthListener
from kvbus.transport.contract import Inlet, Link, Outlet, Piece, Transport, TransportContext
from kvbus.transport.copy.span import Span
from kvbus.transport.device.base import SharedMemory
from kvbus.transport.device.copier import Copier
from kvbus.transport.device.kernel_copier import KernelCopier
from kvbus.transport.landings import Landings
from kvbus.transport.staging import PROBE_BYTES, HeldRuns, Staging
from kvbus.transport.stream import StreamEnd

# After a piece's header, for each block of it: its offset in the staging, and its size. Decode
# answers each with one byte when it has unpacked it.
_BLOCK = struct.Struct("<QQ")
_BLOCK_BYTES = 32 << 20
_TURN_S = 0.02


class _Descriptor(msgspec.Struct):
    """Prefill's descriptor: its socket, and its staging's GPU and size. Decode's is empty."""

    name: bytes
    invitation: bytes
    gpu: Name
    nbytes: Size
    cell: Count  # an offset in the staging that holds `nonce`, for the probe
    nonce: bytes


class IpcTransport(Transport):
    """GPU to GPU on one NVIDIA host, through prefill's staging, which decode maps.

    `connect` probes the path: it maps the staging and reads back random bytes that prefill's kernel
    wrote there.
    """

    memory = frozenset({"cuda", "emulated"})

    def __init__(self, context: TransportContext) -> None:
        super().__init__(context)
        devices = context.devices
        if devices.memory not in self.memory:
            raise KVBusError(f"it joins NVIDIA GPUs, and the pool is in {devices.memory} memory")
        if not isinstance(devices.pages, KernelCopier):
            raise KVBusError(f"it needs the copy kernel, and {devices.passed_over['kernel']}")
        self._copier = devices.pages
        self._copier.device.bind()
        self._gpu = self._copier.device.identity()
        self._listener: AuthListener | None = None
        if context.sends:
            self._offer_staging()

    def describe(self) -> bytes:
        if self._listener is None:
            return b""
        where = self._gpu, self._staging.region.size, self._cell, self._nonce
        return msgspec.msgpack.encode(_Descriptor(self._name, self._listener.invite(), *where))

    def connect(self, link: Link) -> Inlet:
        peer = msgspec.msgpack.decode(link.peer_descriptor, type=_Descriptor)
        sock = local_socket.dial(peer.name, peer.invitation)
        try:
            return _IpcInlet(sock, self._copier, self._map(sock, peer))
        except BaseException:
            sock.close()
            raise

    def accept(self, link: Link) -> Outlet:
        assert self._listener is not None
        own = msgspec.msgpack.decode(link.own_descriptor, type=_Descriptor)
        return _IpcOutlet(self._listener.take(own.invitation), self._staging)

    def close(self) -> None:
        if self._listener is not None:
            self._listener.close()
            self._staging.close()

    def _offer_staging(self) -> None:
        memory, fd, free = self._copier.device.share(self.context.device_staging_bytes)
        self._staging = Staging(memory, self._copier, free)
        try:
            self._cell, self._nonce = self._staging.new_cell(), os.urandom(PROBE_BYTES)
            self._staging.write_cell(self._cell, self._nonce)
            listener, self._name = local_socket.listen()
            self._listener = AuthListener(listener, "ipc", self.context, share=fd)
        except BaseException:
            self._staging.close()
            raise

    def _map(self, sock: socket.socket, peer: _Descriptor) -> SharedMemory:
        if peer.cell + PROBE_BYTES > peer.nbytes:
            raise _violation("a probe cell outside its staging")
        self._copier.device.bind()
        sock.settimeout(HANDSHAKE_S)
        (fd,) = local_socket.receive_fds(sock, 1)
        sock.settimeout(None)
        shared = self._copier.device.map_shared(fd, peer.nbytes, peer.gpu)
        try:
            if self._copier.read(shared.allocation.part(peer.cell, PROBE_BYTES)) != peer.nonce:
                raise KVBusError(f"the probe read wrong bytes from {peer.gpu}")
        except BaseException:
            shared.close()
            raise
        return shared


class _IpcOutlet(StreamEnd, Outlet):
    """Prefill's end: packs the next block into staging while decode unpacks the previous one."""

    def __init__(self, sock: socket.socket, staging: Staging) -> None:
        super().__init__(sock)
        self._staging = staging
        self._held = HeldRuns(staging)
        self._tickets: deque[int] = deque()  # of the blocks that decode has yet to acknowledge

    def write(self, piece: Piece, progress: Callable[[], None]) -> None:
        self.write_all([piece], lambda _: progress())

    def write_all(self, pieces: Sequence[Piece], progress: Callable[[int], None]) -> None:
        try:
            for piece in pieces:
                self._send(piece, progress)
            while self._tickets:
                self._await_oldest(progress)
        finally:
            self._held.release_all()

    def _send(self, piece: Piece, progress: Callable[[int], None]) -> None:
        header, pack, start = self._header(piece.ticket, piece.move), self._staging.packer(piece), 0
        while start < piece.nbytes:
            wanted = min(piece.nbytes - start, _BLOCK_BYTES)
            while (run := self._held.take(wanted, _TURN_S)) is None:
                if self._tickets:
                    self._await_oldest(progress)
                else:
                    self.check_open()
            offset, size = (slots * self._staging.slot_bytes for slots in (run.start, len(run)))
            stop = min(start + size, piece.nbytes)
            pack(start, stop, offset)
            self._sock.sendall(header + _BLOCK.pack(offset, stop - start), socket.MSG_NOSIGNAL)
            self._tickets.append(piece.ticket)
            header, start = b"", stop

    def _await_oldest(self, progress: Callable[[int], None]) -> None:
        self._receive(1)
        self._held.release_oldest()
        progress(self._tickets.popleft())


class _IpcInlet(StreamEnd, Inlet):
    """Decode's end: unpacks from prefill's staging, which stays mapped while the link lives."""

    def __init__(self, sock: socket.socket, copier: Copier, shared: SharedMemory) -> None:
        super().__init__(sock)
        self._copier = copier
        self._shared = shared

    def serve(self, landings: Landings) -> None:
        while True:
            landings.land(*self._receive_header(), self._unpack, in_place=True)

    def close(self) -> None:
        super().close()
        self._shared.close()

    def _unpack(self, target: Span | None, start: int, stop: int) -> int:
        if not self._is_readable(_TURN_S):
            return start
        offset, size = _BLOCK.unpack(self._receive(_BLOCK.size))
        staging = self._shared.allocation
        if not 0 < size <= min(stop - start, staging.size - offset):
            raise _violation("a block that lies outside its staging or its piece")
        if target is not None:
            self._copier.unpack(target, start, staging.part(offset, size)).finish()
        self._sock.sendall(b"\0", socket.MSG_NOSIGNAL)
        return int(start + size)


def _violation(what: str) -> TransferError:
    return TransferError(ErrorCode.PROTOCOL, f"the peer sent {what}")
