"""AMD's MoRI, over its RDMA backend.

The library answers many mistakes by aborting, exiting or looping for ever, so each is looked for
here before it is called.
"""

from __future__ import annotations

import collections
import contextlib
import hashlib
import importlib
import ipaddress
import itertools
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, cast

import msgspec
import numpy as np

from kvbus.errors import KVBusError, describe
from kvbus.transport.contract import Inlet, Link, TransportContext
from kvbus.transport.engines import mori_setup
from kvbus.transport.engines.devices import lockable_bytes, rdma_devices
from kvbus.transport.engines.engine import Batch, Engine, Region, Writer
from kvbus.transport.engines.transport import EngineTransport

# MoRI merges a call's adjacent segments, and refuses a result above the device's message size,
# which is 8 MiB at least. A call's segments all start within one stride, and none is longer.
_STRIDE = 4 << 20
_QUEUE_BYTES = 16 << 20  # locked memory to leave for queues
_WAIT_MS = 20

# MoRI never frees a queue pair, and each attempt after a failure costs both ends new ones.
_PROMPT_RETRIES = 4
_LONGEST_PAUSE_S = 300.0
_MOST_FAILURES = 256

_starting = threading.Lock()


class _Descriptor(msgspec.Struct):
    host: str
    engine: bytes
    memories: list[bytes]


class _Call(NamedTuple):
    local_region: int
    remote_region: int
    local_offsets: list[int]
    remote_offsets: list[int]
    sizes: list[int]


@dataclass
class _Peer:
    """MoRI keeps queue pairs by the peer's key, and never repairs one that has failed.

    Only this end looks that key up, so a peer gets new queue pairs by being given a new alias.
    """

    name: str
    failures: int = 0
    streak: int = 0
    not_before: float = 0.0

    @property
    def alias(self) -> str:
        return f"{self.name}-{self.failures}"

    def failed(self, alias: str) -> None:
        if alias == self.alias:
            self.failures += 1
            self.streak += 1
            if self.streak > _PROMPT_RETRIES:
                pause_s = min(2.0 ** (self.streak - _PROMPT_RETRIES), _LONGEST_PAUSE_S)
                self.not_before = time.monotonic() + pause_s

    def check_due(self) -> None:
        if self.failures >= _MOST_FAILURES:
            raise KVBusError(
                f"writes to this peer have failed {self.failures} times, and MoRI can't free "
                "their queue pairs; restart the peer"
            )
        if (left_s := self.not_before - time.monotonic()) > 0:
            raise KVBusError(
                f"MoRI failed {self.streak} times in a row; it is tried again in {left_s:.0f} s"
            )


class MoriEngine(Engine):
    _to_be_pinned: ClassVar[dict[str, int]] = {}  # by each open engine, when it is first used

    @classmethod
    def load(cls) -> Any:
        try:
            return importlib.import_module("mori.io")
        except Exception as error:
            raise KVBusError(
                f"MoRI can't be loaded ({describe(error)}); it needs ROCm, and kvbus's [mori] extra"
            ) from None

    def __init__(self, context: TransportContext, regions: Sequence[Region]) -> None:
        self._library = library = self.load()
        config = mori_setup.backend_config(library, context.engines)
        self._nics = mori_setup.usable_nics(context.engines.rdma_devices)
        host, self._host = (
            mori_setup.bindable(context.host),
            mori_setup.ipv4(context.advertise_host),
        )
        mori_setup.check_gpu_present()
        mori_setup.check_regions(regions)
        self._depth = mori_setup.queue_depth()
        self._regions = tuple(regions)
        self._key = f"kvbus-{secrets.token_hex(8)}"  # a key that comes back finds dead queues
        self._peers: dict[str, _Peer] = {}
        self._lock = threading.Lock()
        self._engine: Any = None  # before the statuses, so that it is collected first
        # MoRI's poller holds bare pointers to statuses. It still touches one just after success,
        # and may come back at any time to one that was given up on.
        self._succeeded: collections.deque[Any] = collections.deque(maxlen=1024)
        self._abandoned: list[Any] = []
        self._memories: list[Any] = []
        try:
            with _starting, _in_its_words("start"):
                self._reserve_locked_memory()
                self._engine = library.IOEngine(self._key, library.IOEngineConfig(host, 0))
                with mori_setup.only_nics(self._nics):
                    self._engine.create_backend(library.BackendType.RDMA, config)
                for region in regions:
                    self._register(region)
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
            peer = self._peers.get(name) or _Peer(name)
            peer.check_due()
            try:
                engine, memories = self._unpack(descriptor, regions, peer.alias)
            except Exception as error:
                raise KVBusError(
                    f"the peer's MoRI descriptor is garbled: {describe(error)}"
                ) from None
            # Never undone: that would free no queue pair, and other writers share the alias.
            with _in_its_words("register the peer"):
                self._engine.register_remote_engine(engine)
            self._peers[name] = peer
            return _MoriWriter(self, peer, memories, regions)

    def close(self) -> None:
        engine, self._engine = self._engine, None
        if engine is not None:
            with _in_its_words("stop"):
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

    def _reserve_locked_memory(self) -> None:
        """Each NIC pins host memory separately, and MoRI aborts if that fails."""
        on_host = sum(region.size for region in self._regions if region.device == "cpu")
        needed = _QUEUE_BYTES + len(self._nics) * on_host
        total, limit = needed + sum(self._to_be_pinned.values()), lockable_bytes()
        if limit is not None and total > limit:
            raise KVBusError(
                f"MoRI must lock {total >> 20} MiB of memory and the limit is {limit >> 20} MiB; "
                "raise it with `ulimit -l unlimited`, or give the container IPC_LOCK"
            )
        self._to_be_pinned[self._key] = needed

    def _location(self, region: Region) -> Any:
        kinds = self._library.MemoryLocationType
        return kinds.CPU if region.device == "cpu" else kinds.GPU

    def _register(self, region: Region) -> None:
        memory = self._engine.register_memory(
            region.address, region.size, region.device_id, self._location(region)
        )
        self._memories.append(memory)
        if region.device != "cpu" and not memory.device_bus_id:
            raise KVBusError(f"MoRI needs an AMD GPU, and ROCm doesn't know {region.device}")

    def _unpack(self, packed: bytes, regions: Sequence[Region], alias: str) -> tuple[Any, Any]:
        """The peer's engine and memories, under `alias`. MoRI packs each as a list, key first."""
        descriptor = msgspec.msgpack.decode(packed, type=_Descriptor)
        fields = msgspec.msgpack.decode(descriptor.engine, type=list)
        key, fields[0], fields[3] = fields[0], alias, str(ipaddress.IPv4Address(descriptor.host))
        engine = self._library.EngineDesc.unpack(msgspec.msgpack.encode(fields))
        if (engine.key, engine.host) != (alias, descriptor.host) or not 1 < engine.port < 1 << 16:
            raise KVBusError("it has no usable address")
        if len(descriptor.memories) != len(regions):
            raise KVBusError(f"it has {len(descriptor.memories)} regions, not {len(regions)}")
        memories = []
        for number, region in enumerate(regions):
            fields = msgspec.msgpack.decode(descriptor.memories[number], type=list)
            owner, fields[0] = fields[0], alias
            memory = self._library.MemoryDesc.unpack(msgspec.msgpack.encode(fields))
            found = (owner, memory.id, memory.data, memory.size, memory.device_id, memory.loc)
            if found != (key, number, *region[:2], region.device_id, self._location(region)):
                raise KVBusError(f"its region {number} is not the one that the peer announced")
            memories.append(memory)
        return engine, memories


class _MoriWriter(Writer):
    def __init__(
        self, owner: MoriEngine, peer: _Peer, memories: list[Any], regions: Sequence[Region]
    ) -> None:
        self._owner, self._peer, self._alias, self._memories = owner, peer, peer.alias, memories
        self._local_sizes = np.array([region.size for region in owner._regions], np.int64)
        self._remote_sizes = np.array([region.size for region in regions], np.int64)
        self._joined: set[tuple[int, int]] = set()
        self._flying: collections.deque[tuple[Any, int]] = collections.deque()

    def write(self, batch: Batch, overdue: Callable[[], bool]) -> None:
        _check_batch(batch, self._local_sizes, self._remote_sizes)
        owner, queued = self._owner, 0
        try:
            with _in_its_words("write"):
                for call in _calls(batch, max(1, owner._depth // 2)):
                    # With a full queue MoRI would block, out of reach of `overdue`, and then fail.
                    while queued + len(call.sizes) > owner._depth:
                        queued -= self._await_oldest(overdue)
                    _check_in_time(overdue)
                    self._post(call)
                    queued += len(call.sizes)
                while self._flying:
                    self._await_oldest(overdue)
        except BaseException:
            with owner._lock:
                owner._abandoned += [status for status, _ in self._flying]
                self._flying.clear()
                self._peer.failed(self._alias)
            raise
        self._peer.streak = 0

    def close(self) -> None:
        """The queue pairs stay with the engine, for the next writer to this peer."""

    def _post(self, call: _Call) -> None:
        local, remote = self._owner._memories[call.local_region], self._memories[call.remote_region]
        if call[:2] not in self._joined:  # MoRI may be about to make queue pairs
            self._owner.check_ports()
            self._joined.add((call.local_region, call.remote_region))
        # One pair of regions in a call. Were a second pair to raise, MoRI's wrapper would drop
        # the first one's status with its writes in flight.
        engine = self._owner._engine
        (status,) = engine.batch_write(
            [local],
            [call.local_offsets],
            [remote],
            [call.remote_offsets],
            [call.sizes],
            [engine.allocate_transfer_uid()],
        )
        self._flying.append((status, len(call.sizes)))
        _check_status(status)

    def _await_oldest(self, overdue: Callable[[], bool]) -> int:
        status, segments = self._flying[0]
        while status.WaitFor(_WAIT_MS) != self._owner._library.StatusCode.SUCCESS:
            _check_status(status)
            _check_in_time(overdue)
        self._owner._succeeded.append(status)
        self._flying.popleft()
        return segments


class MoriTransport(EngineTransport):
    engine = MoriEngine

    def connect(self, link: Link) -> Inlet:
        cast(MoriEngine, self._engine).check_ports()  # the probe makes queue pairs here too
        return super().connect(link)


# ---- Writes ----


def _check_batch(batch: Batch, local_sizes: Any, remote_sizes: Any) -> None:
    if {column.shape for column in batch} != {(batch.size.size,)} or not batch.size.size:
        raise KVBusError("a batch's columns must be equally long, and not empty")
    for region, offset, sizes in (
        (batch.local_region, batch.local_offset, local_sizes),
        (batch.remote_region, batch.remote_offset, remote_sizes),
    ):
        if not 0 <= region.min() <= region.max() < len(sizes):
            raise KVBusError("a segment names a region that isn't registered")
        if batch.size.min() < 1 or offset.min() < 0 or (batch.size > sizes[region] - offset).any():
            raise KVBusError("a segment is empty, or lies outside its region")


def _calls(batch: Batch, most_segments: int) -> Iterator[_Call]:
    _, local_region, local_offset, remote_region, remote_offset, size = batch
    if size.max() > _STRIDE:
        parts = -(-size // _STRIDE)
        row = np.repeat(np.arange(len(size)), parts)
        skipped = (np.arange(len(row)) - (np.cumsum(parts) - parts)[row]) * _STRIDE
        local_region, local_offset = local_region[row], local_offset[row] + skipped
        remote_region, remote_offset = remote_region[row], remote_offset[row] + skipped
        size = np.minimum(size[row] - skipped, _STRIDE)
    stride = (np.cumsum(size) - size) // _STRIDE
    changes = np.flatnonzero(np.diff(local_region) | np.diff(remote_region) | np.diff(stride)) + 1
    for start, stop in itertools.pairwise([0, *changes.tolist(), len(size)]):
        for first in range(start, stop, most_segments):
            rows = slice(first, min(first + most_segments, stop))
            columns = (column[rows].tolist() for column in (local_offset, remote_offset, size))
            yield _Call(int(local_region[first]), int(remote_region[first]), *columns)


def _check_status(status: Any) -> None:
    if status.Init():  # which it would stay for ever
        raise KVBusError("MoRI did not take the write")
    if status.Failed():
        raise KVBusError(f"MoRI could not write: {status.Message() or status.Code().name}")


def _check_in_time(overdue: Callable[[], bool]) -> None:
    if overdue():
        raise KVBusError("MoRI did not finish a write in time")


@contextlib.contextmanager
def _in_its_words(action: str) -> Iterator[None]:
    try:
        yield
    except KVBusError:
        raise
    except Exception as error:
        raise KVBusError(f"MoRI could not {action}: {error}") from None
