"""One transport for every RDMA engine.

The engine carries the bytes. A small TCP side channel carries each piece's header, grants of
staging slots, and word that a write has landed. The probe is a real write, checked on arrival.
"""

from __future__ import annotations

import contextlib
import os
import select
import socket
import threading
import time
from functools import partial
from typing import ClassVar, NamedTuple

import msgspec
import numpy as np

from kvbus.errors import KVBusError, describe
from kvbus.layout.pool import KVPool
from kvbus.layout.regions import regions_of
from kvbus.layout.spec import AUX
from kvbus.transport import tcp
from kvbus.transport.contract import Inlet, Link, Outlet, Transport, TransportContext
from kvbus.transport.door import Door
from kvbus.transport.engines import peer
from kvbus.transport.engines.engine import Engine, Region
from kvbus.transport.engines.inlet import EngineInlet
from kvbus.transport.engines.outlet import EngineOutlet, Home, Wire
from kvbus.transport.engines.staging import PROBE_BYTES, SLOTS, Staging

_CLOSE_S = 1.0
_PARKED_POLL_MS = 100

# Engines and memory that a write may still be using. Freeing them could crash the process.
_abandoned: list[object] = []


class _Parked(NamedTuple):
    sock: socket.socket
    wire: Wire
    descriptor: bytes


class EngineTransport(Transport):
    engine: ClassVar[type[Engine]]
    one_sided = True

    def __init__(self, context: TransportContext) -> None:
        super().__init__(context)
        self.engine.load()
        staging = Staging(context.engines.staging_bytes)
        regions, places = _regions(context.pool)
        regions.append(staging.region)
        stall_s, fence_s = tcp.stall_s(context), context.fence_timeout_s
        self._home = Home(regions, places, staging, stall_s, threading.Event())
        self._parked: dict[bytes, _Parked] = {}
        self._users = 0  # threads that may be inside the engine
        self._lock = threading.Lock()
        self._engine = self.engine(context, regions)
        self._door: Door | None = None
        try:
            if context.sends:
                listener = tcp.listen(context, 0)
                self._port = listener.getsockname()[1]
                self._door = Door(listener, "engine", context, self._on_guest)
            else:
                engine, slot_bytes = self._engine.descriptor(), staging.slot_bytes
                destination = peer.Destination(engine, [*regions], places, slot_bytes, fence_s)
                self._destination = msgspec.msgpack.encode(destination)
        except BaseException:
            self._engine.close()
            raise

    def describe(self) -> bytes:
        if self._door is None:
            return self._destination
        doorway = tcp.Doorway(self.context.advertise_host, self._port, self._door.invite())
        return msgspec.msgpack.encode(doorway)

    def connect(self, link: Link) -> Inlet:
        home, context = self._home, self.context
        sock = tcp.dial(context, link.peer_descriptor)
        try:
            self._ask_for_probe(sock, link.own_descriptor)
        except BaseException:
            sock.close()
            raise
        return EngineInlet(sock, home.staging, home.stall_s)

    def accept(self, link: Link) -> Outlet:
        invitation = msgspec.msgpack.decode(link.own_descriptor, type=tcp.Doorway).invitation
        with self._lock:
            parked = self._parked.pop(invitation, None)
        if parked is None:
            raise ConnectionAbortedError("the peer's connection is gone")
        try:
            if parked.descriptor != link.peer_descriptor:
                raise peer.violation("one descriptor in its probe, and another over the bus")
            hang_up = partial(self._hang_up, parked.wire)
            return EngineOutlet(parked.sock, parked.wire, link.sections, hang_up)
        except BaseException:
            parked.sock.close()
            self._hang_up(parked.wire)
            raise

    def close(self) -> None:
        if self._door is not None:
            self._door.close()
        self._home.closing.set()
        deadline = time.monotonic() + _CLOSE_S
        while self._users and time.monotonic() < deadline:
            time.sleep(0.005)
        if self._users:
            _abandoned.append(self)
            return
        self._engine.close()
        if self._home.staging.free < SLOTS:
            _abandoned.append(self._home.staging)

    # ---- The probe ----

    def _ask_for_probe(self, sock: socket.socket, descriptor: bytes) -> None:
        staging, nonce = self._home.staging, os.urandom(PROBE_BYTES)
        offset, patience_s = staging.probe_cell(), 1.5 * self._home.stall_s
        sock.settimeout(patience_s)
        try:
            peer.send_note(sock, msgspec.msgpack.encode(peer.Probe(descriptor, offset, nonce)))
            trouble = peer.receive_note(sock).decode(errors="replace")
        except TimeoutError:
            trouble = f"no answer in {patience_s:g} s"
        sock.settimeout(None)
        if trouble or staging.memory[offset : offset + PROBE_BYTES].tobytes() != nonce:
            raise KVBusError(f"the probe write failed: {trouble or 'its bytes did not arrive'}")

    def _on_guest(self, invitation: bytes, sock: socket.socket) -> None:
        with self._lock:
            self._users += 1
        threading.Thread(
            target=self._answer_probe, args=(invitation, sock), name="kvbus-probe", daemon=True
        ).start()

    def _answer_probe(self, invitation: bytes, sock: socket.socket) -> None:
        wire, parked = None, None
        try:
            sock.settimeout(self._home.stall_s)
            probe = msgspec.msgpack.decode(peer.receive_note(sock), type=peer.Probe)
            sock.settimeout(None)
            destination = msgspec.msgpack.decode(probe.destination, type=peer.Destination)
            regions = [Region(*region) for region in destination.regions]
            wire = Wire(self._home, self._engine.dial(destination.engine, regions), destination)
            staging, cell = self._home.staging, self._home.staging.probe_cell()
            staging.memory[cell : cell + PROBE_BYTES] = np.frombuffer(probe.nonce, np.uint8)
            wire.write_staging(cell, probe.offset, PROBE_BYTES)
            parked = _Parked(sock, wire, probe.destination)
        except Exception as error:
            with contextlib.suppress(OSError):
                peer.send_note(sock, describe(error).encode(errors="replace"))
        if parked is None or not self._park(invitation, parked):
            sock.close()
            self._hang_up(wire)

    def _park(self, invitation: bytes, parked: _Parked) -> bool:
        """Wait for `accept` to take the link. False if either end leaves first."""
        left = select.poll()
        left.register(parked.sock, select.POLLRDHUP)
        with self._lock:
            if self._parked.setdefault(invitation, parked) is not parked:
                return False
        with contextlib.suppress(OSError):
            peer.send_note(parked.sock, b"")
        while self._parked.get(invitation) is parked and not self._home.closing.is_set():
            if left.poll(_PARKED_POLL_MS):
                break
        with self._lock:
            taken = self._parked.get(invitation) is not parked
            if not taken:
                del self._parked[invitation]
        return taken

    def _hang_up(self, wire: Wire | None) -> None:
        try:
            if wire is not None:
                wire.writer.close()
        finally:
            with self._lock:
                self._users -= 1


def _regions(pool: KVPool) -> tuple[list[Region], list[tuple[int, int] | None]]:
    """What to register, and each buffer's region and offset. Aux never goes by an engine."""
    parts = [part for part in pool.placed if part.spec.index != AUX]
    if pool.segment:
        regions = [Region(pool.segment.address, pool.segment.bytes.size, "cpu")]
        numbers = [0] * len(parts)
    else:
        regions, numbers = regions_of(parts)
    places: list[tuple[int, int] | None] = [
        (number, part.address - regions[number].address)
        for part, number in zip(parts, numbers, strict=True)
    ]
    return regions, places + [None] * (len(pool.placed) - len(parts))
