"""AMD's MoRI, over its RDMA backend.

The library answers many mistakes by aborting, exiting or looping for ever, so each is looked for
here before it is called.
"""

from __future__ import annotations

import collections
import hashlib
import ipaddress
import threading
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, cast

import msgspec

from kvbus.errors import KVBusError
from kvbus.transport.contract import Inlet, Link, TransportContext
from kvbus.transport.engines import mori_calls, mori_setup
from kvbus.transport.engines.devices import lockable_bytes, rdma_devices
from kvbus.transport.engines.engine import Batch, Engine, Region, Writer
from kvbus.transport.engines.mori_peer import Peer
from kvbus.transport.engines.transport import EngineTransport

# MoRI merges a call's adjacent fragments, and refuses a result above the device's message size,
# which is 8 MiB at least. A call's fragments all start within one stride, and none is longer.
_STRIDE = 4 << 20
_QUEUE_BYTES = 16 << 20  # locked memory to leave for queues
_WAIT_MS = 20

_starting = threading.Lock()


class _Descriptor(msgspec.Struct):
    """Decode's address, and its engine and memories as MoRI packs them."""

    host: str
    engine: bytes
    memories: list[bytes]


class MoriEngine(Engine):
    """The adapter for MoRI's RDMA backend: one IOEngine, with the rank's regions registered."""

    _to_be_pinned: ClassVar[
        dict[str, int]
    ] = {}  # bytes that each open engine will pin at first use

    @classmethod
    def load(cls) -> Any:
        return mori_calls.load()

    def __init__(self, context: TransportContext, regions: Sequence[Region]) -> None:
        self._library = library = self.load()
        config = mori_setup.backend_config(library, context.engines)
        nics, named = mori_setup.usable_nics(context.engines.rdma_devices)
        host, self._host = (
            mori_setup.bindable(context.host),
            mori_setup.ipv4(context.advertise_host),
        )
        mori_setup.check_gpu_present()
        mori_setup.check_regions(regions)
        self._depth = mori_setup.queue_depth()
        self._regions = tuple(regions)
        self._key = mori_calls.new_key()
        self._peers: dict[str, Peer] = {}
        self._lock = threading.Lock()
        self._engine: Any = None  # before the statuses, so that it is collected first
        # MoRI's poller holds bare pointers to statuses. It still touches one just after success,
        # and may come back at any time to one that was given up on.
        self._succeeded: collections.deque[Any] = collections.deque(maxlen=1024)
        self._abandoned: list[Any] = []
        self._memories: list[Any] = []
        try:
            with _starting, mori_calls.doing("start"):
                self._reserve_locked_memory(len(nics))
                self._nics = mori_setup.nics_that_register(library, nics, regions, named=named)
                if context.receives:
                    mori_setup.keep_to_rails(self._nics, regions)
                self._engine = library.IOEngine(self._key, library.IOEngineConfig(host, 0))
                with mori_setup.only_nics(self._nics):
                    self._engine.create_backend(library.BackendType.RDMA, config)
                for region in regions:
                    self._memories.append(mori_calls.register(library, self._engine, region))
        except BaseException:
            self.close()
            raise

    def descriptor(self) -> bytes:
        memories = [memory.pack() for memory in self._memories]
        engine = self._engine.get_engine_desc().pack()
        return msgspec.msgpack.encode(_Descriptor(self._host, engine, memories))

    def dial(self, descriptor: bytes, regions: Sequence[Region]) -> Writer:
        self.check_ports()
        name = hashlib.sha256(descriptor).hexdigest()[:24]
        with self._lock:
            peer = self._peers.get(name) or Peer(name, self._depth)
            peer.check_due()
            with mori_calls.unpacking():
                engine, memories = self._unpack(descriptor, regions, peer.alias)
            # Never undone: that would free no queue pair, and other writers share the alias.
            with mori_calls.doing("register the peer"):
                self._engine.register_remote_engine(engine)
            self._peers[name] = peer
            return _MoriWriter(self, peer, memories, regions)

    def close(self) -> None:
        engine, self._engine = self._engine, None
        if engine is not None:
            with mori_calls.doing("stop"):
                while self._memories:
                    engine.deregister_memory(self._memories.pop())
                engine.remove_backend(self._library.BackendType.RDMA)
        self._abandoned.clear()  # only now that the poller has ended
        self._to_be_pinned.pop(self._key, None)

    def check_ports(self) -> None:
        """MoRI ends the process if it makes a queue pair on a port that has lost its address."""
        active = rdma_devices()
        if down := [nic for nic in self._nics if not (active.get(nic) and mori_setup.has_gid(nic))]:
            raise KVBusError(f"the RDMA device {down[0]} has no active port with an address")

    def _reserve_locked_memory(self, nics: int) -> None:
        """Each NIC pins host memory separately, and MoRI aborts if that fails."""
        on_host = sum(region.size for region in self._regions if region.on_host)
        needed = _QUEUE_BYTES + nics * on_host
        total, limit = needed + sum(self._to_be_pinned.values()), lockable_bytes()
        if limit is not None and total > limit:
            raise KVBusError(
                f"MoRI must lock {total >> 20} MiB of memory and the limit is {limit >> 20} MiB; "
                "raise it with `ulimit -l unlimited`, or give the container IPC_LOCK"
            )
        self._to_be_pinned[self._key] = needed

    def _unpack(self, packed: bytes, regions: Sequence[Region], alias: str) -> tuple[Any, Any]:
        """The peer's engine and memories, under `alias`."""
        peer = msgspec.msgpack.decode(packed, type=_Descriptor)
        host = str(ipaddress.IPv4Address(peer.host))
        engine, memories = mori_calls.unpack_peer(
            self._library, peer.engine, peer.memories, regions, key=alias, host=host
        )
        if not 1 < engine.port < 1 << 16:
            raise KVBusError("it has no usable address")
        return engine, memories


class _MoriWriter(Writer):
    """Posts writes to one peer's queue pairs, which it shares with that peer's other writers."""

    def __init__(
        self, owner: MoriEngine, peer: Peer, memories: list[Any], regions: Sequence[Region]
    ) -> None:
        self._owner, self._peer, self._queue, self._memories = owner, peer, peer.queue, memories
        self._sizes = mori_calls.sizes_of(owner._regions), mori_calls.sizes_of(regions)
        self._joined: set[tuple[int, int]] = set()
        self._flying: collections.deque[tuple[Any, int]] = collections.deque()

    def write(self, batch: Batch, overdue: Callable[[], bool]) -> None:
        mori_calls.check_batch(batch, *self._sizes)
        try:
            with mori_calls.doing("write"):
                for call in mori_calls.cut(batch, max(1, self._queue.depth // 2), _STRIDE):
                    mori_calls.check_in_time(overdue)
                    self._reserve(len(call.sizes), overdue)
                    self._post(call)
                while self._flying:
                    self._await_oldest(overdue)
        except BaseException:
            with self._owner._lock:
                self._owner._abandoned += [status for status, _ in self._flying]
                self._queue.abandon(self, self._flying)
                self._flying.clear()
                self._peer.failed(self._queue)
            raise
        self._peer.streak = 0

    def close(self) -> None:
        """The queue pairs stay with the engine, for the next writer to this peer."""

    def _reserve(self, fragments: int, overdue: Callable[[], bool]) -> None:
        # While the send queue is full, a writer with writes in flight waits for its own, and never
        # for another writer's. So two writers can't deadlock.
        while not self._queue.reserve(self, fragments, 0 if self._flying else _WAIT_MS / 1000):
            if self._flying:
                self._await_oldest(overdue)
            else:
                mori_calls.check_in_time(overdue)

    def _post(self, call: mori_calls.Call) -> None:
        owner = self._owner
        try:
            if call[:2] not in self._joined:  # MoRI may be about to make queue pairs
                owner.check_ports()
                self._joined.add((call.local_region, call.remote_region))
            status = mori_calls.post(owner._engine, owner._memories, self._memories, call)
        except BaseException:
            self._queue.release(len(call.sizes))
            raise
        self._flying.append((status, len(call.sizes)))
        mori_calls.check_status(status)

    def _await_oldest(self, overdue: Callable[[], bool]) -> None:
        status, fragments = self._flying[0]
        while status.WaitFor(_WAIT_MS) != self._owner._library.StatusCode.SUCCESS:
            mori_calls.check_status(status)
            mori_calls.check_in_time(overdue)
        self._owner._succeeded.append(status)
        self._flying.popleft()
        self._queue.release(fragments)


class MoriTransport(EngineTransport):
    """The `mori` transport: one-sided RDMA writes by MoRI."""

    engine = MoriEngine
    memory = frozenset({"host", "emulated", "rocm"})

    def connect(self, link: Link) -> Inlet:
        cast(MoriEngine, self._engine).check_ports()  # the probe makes queue pairs here too
        return super().connect(link)
