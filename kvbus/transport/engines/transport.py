"""One transport for every RDMA engine.

The engine carries the bytes. A small TCP side channel carries each piece's header, grants of
staging slots, and word that a write has landed. The probe is a real write from one staging to the
other, checked on arrival. Staging lies where the pool does, so device pages stay off the host.
"""

from __future__ import annotations

import contextlib
import copy
import os
import select
import socket
import threading
import time
from dataclasses import replace
from functools import partial
from typing import ClassVar, NamedTuple

import msgspec
import numpy as np

from kvbus.errors import KVBusError, describe
from kvbus.layout.pool import KVPool
from kvbus.layout.regions import regions_of
from kvbus.layout.spec import AUX
from kvbus.transport import tcp
from kvbus.transport.auth_listener import AuthListener
from kvbus.transport.contract import Inlet, Link, Outlet, Transport, TransportContext
from kvbus.transport.engines import peer
from kvbus.transport.engines.engine import Engine, Region
from kvbus.transport.engines.inlet import EngineInlet
from kvbus.transport.engines.outlet import EngineOutlet, EngineState
from kvbus.transport.engines.writers import Writers
from kvbus.transport.staging import PROBE_BYTES, SLOTS, Staging

_CLOSE_S = 1.0
_ACCEPT_POLL_MS = 100
# Receivers leave so many slots free. Two ranks that had granted each other all of theirs would
# have none to pack into, and would wait for each other.
_SLOTS_TO_SEND = 4

# Engines and memory that a write may still be using. Freeing them could crash the process.
_abandoned: list[object] = []


class _ProbedLink(NamedTuple):
    """A link that has passed its probe, and waits for `accept`."""

    sock: socket.socket
    writers: Writers
    destination: peer.Destination
    descriptor: bytes


class EngineTransport(Transport):
    """The base of every one-sided transport. A subclass sets `engine` to its adapter.

    It registers the pool and a staging buffer with the engine. On prefill, each new connection's
    probe is answered on a thread of its own, which then holds the link until `accept` takes it.
    """

    engine: ClassVar[type[Engine]]
    in_place: ClassVar[bool] = True  # if false, the pool is not registered, and all is packed
    one_sided = True

    def __init__(self, context: TransportContext) -> None:
        super().__init__(context)
        self.engine.load()
        context.devices.bind()
        if (copier := context.devices.pages) and context.devices.memory in self.memory:
            staging = Staging(copier.device.allocate(context.device_staging_bytes), copier)
        else:
            staging = Staging.in_host_memory(context.engines.staging_bytes)
        regions, places = _regions(context.pool) if self.in_place else ([], [])
        regions.append(staging.region)
        stall_s, fence_s = tcp.stall_s(context), context.fence_timeout_s
        self._state = EngineState(regions, places, staging, stall_s, threading.Event())
        self._probed: dict[bytes, _ProbedLink] = {}
        self._users = 0  # threads that may be inside the engine
        self._lock = threading.Lock()
        self._engine = self.engine(context, regions)
        self._listener: AuthListener | None = None
        try:
            if context.receives:
                engine, slot_bytes = self._engine.descriptor(), staging.slot_bytes
                destination = peer.Destination(engine, [*regions], places, slot_bytes, fence_s)
                self._destination = msgspec.msgpack.encode(destination)
            if context.sends:
                listener = tcp.listen(context, 0)
                self._port = listener.getsockname()[1]
                self._listener = AuthListener(listener, "engine", context, self._on_peer)
        except BaseException:
            self._engine.close()
            raise

    def reversed(self) -> Transport:
        """Both directions share the engine, the pool's registration and the staging."""
        receiving = copy.copy(self)
        receiving.context, receiving._listener = replace(self.context, sends=False), None
        return receiving

    def describe(self) -> bytes:
        if self._listener is None:
            return self._destination
        address = tcp.ListenerAddress(
            self.context.advertise_host, self._port, self._listener.invite()
        )
        return msgspec.msgpack.encode(address)

    def connect(self, link: Link) -> Inlet:
        sock = tcp.dial(self.context, link.peer_descriptor)
        try:
            self._ask_for_probe(sock, link.own_descriptor)
        except BaseException:
            sock.close()
            raise
        spared = _SLOTS_TO_SEND if self.context.both_ways else 0
        return EngineInlet(sock, self._state.staging, self._state.stall_s, spared)

    def accept(self, link: Link) -> Outlet:
        invitation = msgspec.msgpack.decode(
            link.own_descriptor, type=tcp.ListenerAddress
        ).invitation
        with self._lock:
            probed = self._probed.pop(invitation, None)
        if probed is None:
            raise ConnectionAbortedError("the peer's connection is gone")
        try:
            if probed.descriptor != link.peer_descriptor:
                raise peer.violation("one descriptor in its probe, and another over the bus")
            hang_up = partial(self._hang_up, probed.writers)
            return EngineOutlet(
                probed.sock, self._state, probed.writers, probed.destination, link.sections, hang_up
            )
        except BaseException:
            probed.sock.close()
            self._hang_up(probed.writers)
            raise

    def close(self) -> None:
        if self.context.both_ways and not self.context.sends:
            return  # the sending transport owns it all
        if self._listener is not None:
            self._listener.close()
        self._state.closing.set()
        deadline = time.monotonic() + _CLOSE_S
        while self._users and time.monotonic() < deadline:
            time.sleep(0.005)
        if self._users:
            _abandoned.append(self)
            return
        self._engine.close()
        if self._state.staging.free_slots < SLOTS:
            _abandoned.append(self._state.staging)
        self._state.staging.close()

    # ---- The probe ----

    def _ask_for_probe(self, sock: socket.socket, descriptor: bytes) -> None:
        staging, nonce = self._state.staging, os.urandom(PROBE_BYTES)
        offset, patience_s = staging.new_cell(), 1.5 * self._state.stall_s
        sock.settimeout(patience_s)
        try:
            with contextlib.suppress(ConnectionError):  # it may have said why not, and hung up
                peer.send_note(sock, msgspec.msgpack.encode(peer.Probe(descriptor, offset, nonce)))
            trouble = peer.receive_note(sock).decode(errors="replace")
        except TimeoutError:
            trouble = f"no answer in {patience_s:g} s"
        sock.settimeout(None)
        if trouble or staging.read_cell(offset) != nonce:
            raise KVBusError(f"the probe write failed: {trouble or 'its bytes did not arrive'}")

    def _on_peer(self, invitation: bytes, sock: socket.socket) -> None:
        with self._lock:
            self._users += 1
        try:
            threading.Thread(
                target=self._answer_probe, args=(invitation, sock), name="kvbus-probe", daemon=True
            ).start()
        except (RuntimeError, MemoryError) as error:
            with sock, contextlib.suppress(OSError):
                peer.send_note(sock, describe(error).encode())
            self._hang_up(None)

    def _answer_probe(self, invitation: bytes, sock: socket.socket) -> None:
        state, bind, writers, probed = self._state, self.context.devices.bind, None, None
        try:
            bind()
            sock.settimeout(self._state.stall_s)
            probe = msgspec.msgpack.decode(peer.receive_note(sock), type=peer.Probe)
            sock.settimeout(None)
            destination = msgspec.msgpack.decode(probe.destination, type=peer.Destination)
            regions = [Region(*region) for region in destination.regions]
            dial = partial(self._engine.dial, destination.engine, regions)
            writers = Writers(dial, bind, state.stall_s, state.closing)
            state.staging.write_cell(cell := state.staging.new_cell(), probe.nonce)
            where = np.array([[cell], [probe.offset], [PROBE_BYTES]], np.int64)
            writers.start(state.between_stagings(destination, *where)).result()
            probed = _ProbedLink(sock, writers, destination, probe.destination)
        except Exception as error:
            with contextlib.suppress(OSError):
                peer.send_note(sock, describe(error).encode(errors="replace"))
        if probed is None or not self._await_accept(invitation, probed):
            sock.close()
            self._hang_up(writers)

    def _await_accept(self, invitation: bytes, probed: _ProbedLink) -> bool:
        """Wait for `accept` to take the link. False if either end leaves first."""
        left = select.poll()
        left.register(probed.sock, select.POLLRDHUP)
        with self._lock:
            if self._probed.setdefault(invitation, probed) is not probed:
                return False
        with contextlib.suppress(OSError):
            peer.send_note(probed.sock, b"")
        while self._probed.get(invitation) is probed and not self._state.closing.is_set():
            if left.poll(_ACCEPT_POLL_MS):
                break
        with self._lock:
            taken = self._probed.get(invitation) is not probed
            if not taken:
                del self._probed[invitation]
        return taken

    def _hang_up(self, writers: Writers | None) -> None:
        try:
            if writers is not None:
                writers.close()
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
