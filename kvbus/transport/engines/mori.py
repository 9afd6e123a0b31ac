"""AMD's MoRI, over its RDMA backend.

The library answers many mistakes by aborting, exiting or looping for ever, so each is looked for
here before it is called.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import hashlib
import importlib
import ipaddress
import itertools
import os
import re
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, cast

import msgspec
import numpy as np

from kvbus.errors import KVBusError, describe
from kvbus.transport.contract import EngineSettings, Inlet, Link, TransportContext
from kvbus.transport.engines.devices import lockable_bytes, rdma_devices
from kvbus.transport.engines.engine import Batch, Engine, Region, Writer
from kvbus.transport.engines.transport import EngineTransport

# MoRI merges a call's adjacent segments, and refuses a result above the device's message size,
# which is 8 MiB at least. A call's segments all start within one stride, and none is longer.
_STRIDE = 4 << 20
_QUEUE_DEPTH = 4096  # segments in flight to one peer
_QUEUE_BYTES = 16 << 20  # locked memory to leave for queues
_WAIT_MS = 20

# MoRI never frees a queue pair, and each attempt after a failure costs both ends new ones.
_PROMPT_RETRIES = 4
_LONGEST_PAUSE_S = 300.0
_MOST_FAILURES = 256

_SYSFS = Path("/sys/class/infiniband")
_NICS = "MORI_RDMA_DEVICES"
_SMI_LIBRARIES = ("librocm_smi64.so.1", "librocm_smi64.so", "/opt/rocm/lib/librocm_smi64.so.1")
_PCI_ADDRESS = re.compile(r"[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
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
                f"MoRI can't be loaded ({describe(error)}); it needs ROCm, and "
                "`pip install 'kvbus[mori]'`"
            ) from None

    def __init__(self, context: TransportContext, regions: Sequence[Region]) -> None:
        self._library = library = self.load()
        config = _config(library, context.engines)
        self._nics = _usable_nics(context.engines.rdma_devices)
        host, self._host = _bindable(context.host), _ipv4(context.advertise_host)
        _check_gpu_present()
        _check_regions(regions)
        self._depth = _queue_depth()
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
                with _only_nics(self._nics):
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
        if down := [nic for nic in self._nics if not (active.get(nic) and _has_gid(nic))]:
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


# ---- What must hold before an engine starts ----


def _config(library: Any, settings: EngineSettings) -> Any:
    modes = {"polling": library.PollCqMode.POLLING, "event": library.PollCqMode.EVENT}
    if settings.mori_poll_mode not in modes:
        raise KVBusError(f"mori_poll_mode must be one of: {', '.join(modes)}")
    for name in ("mori_qp_per_transfer", "mori_workers"):
        if not 1 <= getattr(settings, name) <= 256:
            raise KVBusError(f"{name} must be from 1 to 256")
    if settings.mori_post_batch_size != -1 and not 0 < settings.mori_post_batch_size < 1 << 31:
        raise KVBusError("mori_post_batch_size must be positive, or -1 to leave it to MoRI")
    return library.RdmaBackendConfig(
        qp_per_transfer=settings.mori_qp_per_transfer,
        post_batch_size=settings.mori_post_batch_size,
        num_worker_threads=settings.mori_workers,
        poll_cq_mode=modes[settings.mori_poll_mode],
        enable_notification=False,  # the receiver would keep an entry for each write, for ever
    )


def _queue_depth() -> int:
    setting = os.environ.get("MORI_IO_QP_MAX_SEND_WR", "")
    return min(int(setting), _QUEUE_DEPTH) if re.fullmatch("[1-9][0-9]*", setting) else _QUEUE_DEPTH


def _usable_nics(named: Sequence[str]) -> list[str]:
    """All that are named, here or in MoRI's own variable, or else those that are fit."""
    present = rdma_devices()
    if not present:
        raise KVBusError("MoRI needs an RDMA device, and this host has none")
    offered = list(present)
    if not named:
        setting = os.environ.get(_NICS, "")
        named = setting.removeprefix("^").replace(",", " ").split()
        if setting.startswith("^"):
            offered, named = [nic for nic in present if nic not in named], []
    flaws = {nic: _flaw(nic, present) for nic in named or offered}
    usable = [nic for nic, flaw in flaws.items() if flaw is None]
    if not usable or (named and len(usable) < len(flaws)):
        why = "; ".join(f"{nic!r} {flaw}" for nic, flaw in flaws.items() if flaw)
        raise KVBusError(f"MoRI can't use this RDMA device: {why or f'{_NICS} excludes them all'}")
    return usable


def _flaw(nic: str, present: dict[str, bool]) -> str | None:
    if nic not in present:
        return f"is not on this host, which has {', '.join(present)}"
    if not present[nic]:
        return "has no active port"
    # MoRI climbs this path until it meets a PCI address, and doesn't stop at the root.
    if not any(map(_PCI_ADDRESS.fullmatch, (_SYSFS / nic).resolve().parts)):
        return "is not a PCI device"
    for owner in Path("/sys/class/infiniband_verbs").glob("*/ibdev"):
        node = f"/dev/infiniband/{owner.parent.name}"
        if owner.read_text().strip() == nic and os.access(node, os.R_OK | os.W_OK):
            return None
    return "has no file in /dev/infiniband that this process may open"


def _has_gid(nic: str) -> bool:
    """A port turns active a moment before its addresses come back."""
    chosen = os.environ.get("MORI_IB_GID_INDEX", "")
    for index in [chosen] if chosen.isdigit() else map(str, itertools.count()):
        entries = [port / "gids" / index for port in (_SYSFS / nic).glob("ports/*")]
        if not any(entry.exists() for entry in entries):
            break
        for entry in entries:
            with contextlib.suppress(OSError):
                if entry.read_text().strip("0:\n"):
                    return True
    return False


@contextlib.contextmanager
def _only_nics(nics: list[str]) -> Iterator[None]:
    """A variable is the only way to tell MoRI, which reads it while a backend is made."""
    before = os.environ.get(_NICS)
    if before is None and nics == list(rdma_devices()):
        yield
        return
    os.environ[_NICS] = ",".join(nics)
    try:
        yield
    finally:
        if before is None:
            del os.environ[_NICS]
        else:
            os.environ[_NICS] = before


def _ipv4(host: str) -> str:
    with contextlib.suppress(OSError, ValueError, TypeError):
        if ":" not in host:
            return socket.gethostbyname(host)
    raise KVBusError(f"MoRI needs an IPv4 address, and {host!r} is not one and has none")


def _bindable(host: str) -> str:
    address = _ipv4(host)
    try:
        with socket.socket() as trial:
            trial.bind((address, 0))
    except OSError as error:
        raise KVBusError(f"MoRI can't listen on {host}: {describe(error)}") from None
    return address


def _check_gpu_present() -> None:
    """MoRI exits unless this library reports a GPU, even when all of the memory is the host's."""
    for name in filter(None, (os.environ.get("MORI_ROCM_SMI_PATH"), *_SMI_LIBRARIES)):
        with contextlib.suppress(OSError):
            smi = ctypes.CDLL(name)
            break
    else:
        raise KVBusError("MoRI needs ROCm's librocm_smi64; name it in MORI_ROCM_SMI_PATH")
    count = ctypes.c_uint32()
    with contextlib.suppress(AttributeError):
        if smi.rsmi_init(ctypes.c_uint64(0)) == 0:
            smi.rsmi_num_monitor_devices(ctypes.byref(count))
            smi.rsmi_shut_down()
    if not count.value:
        raise KVBusError(f"MoRI needs an AMD GPU, and {name} reports none")


def _check_regions(regions: Sequence[Region]) -> None:
    """MoRI pins a region for writing at its first use, and aborts if it can't."""
    writable: list[list[int]] = []
    maps = Path("/proc/self/maps").read_bytes()
    for first, last in re.findall(rb"(?m)^(\w+)-(\w+) rw", maps):
        if writable and writable[-1][1] == int(first, 16):
            writable[-1][1] = int(last, 16)
        else:
            writable.append([int(first, 16), int(last, 16)])
    for address, size, device in regions:
        if device.partition(":")[0] not in ("cpu", "cuda"):
            raise KVBusError(f"MoRI moves host and AMD GPU memory, not that of {device}")
        mapped = any(start <= address and address + size <= stop for start, stop in writable)
        if size < 1 or (device == "cpu" and not mapped):
            raise KVBusError(f"MoRI needs writable memory, and {size} bytes at {address:#x} aren't")
