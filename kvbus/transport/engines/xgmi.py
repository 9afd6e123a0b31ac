"""xgmi: MoRI's XGMI backend, between AMD GPUs of one host. It needs no NIC.

Decode exports its staging by a HIP IPC handle. Prefill maps that, and copies into it.
"""

from __future__ import annotations

import dataclasses
import hashlib
import os
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec

from kvbus.errors import KVBusError
from kvbus.transport import tcp
from kvbus.transport.contract import Inlet, Link, OutOfReach, TransportContext
from kvbus.transport.engines import mori_calls
from kvbus.transport.engines.engine import Batch, Engine, Region, Writer
from kvbus.transport.engines.transport import EngineTransport

_LOOPBACK = "127.0.0.1"
_STREAMS = 2  # for each peer: one for each of a link's writers. MoRI's default is 64
_EVENTS = 8  # MoRI makes more when it runs out
_CALL_FRAGMENTS = 1024
_CALL_BYTES = 1 << 30
_LONGEST_NAP_S = 0.005

_nonce = secrets.token_hex(8)


class _Descriptor(msgspec.Struct):
    """Decode's engine and memories, as MoRI packs them."""

    process: str
    engine: bytes
    memories: list[bytes]


class _ListenerAddress(tcp.ListenerAddress):
    """Prefill's descriptor. Its address is on loopback, so `host_id` says of which host."""

    host_id: bytes


class _Instance:
    """One IOEngine of MoRI's with the XGMI backend, which opens no port and starts no thread."""

    def __init__(self, library: Any, regions: Sequence[Region], *, exports: bool) -> None:
        self.writers = 0
        self.remote: list[Any] = []
        with mori_calls.doing("start its XGMI backend"):
            self.engine = library.IOEngine(mori_calls.new_key(), library.IOEngineConfig("", 0))
            # A backend exports the memory that is registered after it starts, and no other.
            if exports:
                self._start_backend(library)
            self.local = [mori_calls.register(library, self.engine, region) for region in regions]
            if not exports:
                self._start_backend(library)

    def close(self, library: Any) -> None:
        engine, self.engine = self.engine, None
        if engine is not None:
            with mori_calls.doing("stop"):
                engine.remove_backend(library.BackendType.XGMI)

    def _start_backend(self, library: Any) -> None:
        # Not `create_backend`, which also runs hipcc for a kernel that large copies never use.
        config = library.XgmiBackendConfig(_STREAMS, _EVENTS)
        self.engine._engine.CreateBackend(library.BackendType.XGMI, config)


class XgmiEngine(Engine):
    """The adapter for MoRI's XGMI backend, which registers only the rank's staging.

    MoRI unmaps a peer's memory only when the backend that mapped it ends. So prefill runs an
    instance for each peer, and ends it with that peer's last writer.
    """

    @classmethod
    def load(cls) -> Any:
        return mori_calls.load()

    def __init__(self, context: TransportContext, regions: Sequence[Region]) -> None:
        self._library = self.load()
        for region in regions:
            if region.device.partition(":")[0] != "cuda":
                raise KVBusError(f"xgmi moves AMD GPU memory, not that of {region.device}")
        self._regions = tuple(regions)
        self._peers: dict[bytes, _Instance] = {}
        self._lock = threading.Lock()
        # On prefill this one maps nothing. It shows at start that the backend can run.
        self._own = _Instance(self._library, regions, exports=context.receives)
        # MoRI only logs a failed export.
        if context.receives and not all(any(memory.ipc_handle) for memory in self._own.local):
            self.close()
            raise KVBusError(
                f"ROCm can't export memory of {regions[0].device} to another process; "
                "MoRI's log has the reason"
            )

    def descriptor(self) -> bytes:
        engine = self._own.engine.get_engine_desc().pack()
        memories = [memory.pack() for memory in self._own.local]
        return msgspec.msgpack.encode(_Descriptor(_process_id(), engine, memories))

    def dial(self, descriptor: bytes, regions: Sequence[Region]) -> Writer:
        with self._lock:
            instance = self._peers.get(descriptor) or self._instance_for(descriptor, regions)
            self._peers[descriptor] = instance
            instance.writers += 1
        return _XgmiWriter(instance, self._regions, regions, lambda: self._hang_up(descriptor))

    def close(self) -> None:
        self._own.close(self._library)

    def _instance_for(self, packed: bytes, regions: Sequence[Region]) -> _Instance:
        with mori_calls.unpacking():
            descriptor = msgspec.msgpack.decode(packed, type=_Descriptor)
            peer, memories = mori_calls.unpack_peer(
                self._library,
                descriptor.engine,
                descriptor.memories,
                regions,
                # The peer came over loopback, so it is on this host, whatever its host name.
                node_id=self._own.engine.get_engine_desc().node_id,
                # If a handle won't open and the pids are equal, MoRI writes to the peer's address
                # in this process. Pids repeat between containers.
                pid=os.getpid() if descriptor.process == _process_id() else 0,
            )
        instance = _Instance(self._library, self._regions, exports=False)
        instance.remote = memories
        with mori_calls.doing("register the peer"):
            instance.engine.register_remote_engine(peer)
        return instance

    def _hang_up(self, descriptor: bytes) -> None:
        # Under the lock, so that a new instance never opens a handle that is still open here.
        with self._lock:
            instance = self._peers[descriptor]
            instance.writers -= 1
            if not instance.writers:
                self._peers.pop(descriptor).close(self._library)


class _XgmiWriter(Writer):
    """Queues copies into one peer's memory, and polls for their end."""

    def __init__(
        self,
        instance: _Instance,
        local: Sequence[Region],
        remote: Sequence[Region],
        hang_up: Callable[[], None],
    ) -> None:
        self._instance = instance
        self._sizes = mori_calls.sizes_of(local), mori_calls.sizes_of(remote)
        self._hang_up: Callable[[], None] | None = hang_up
        self._flying: list[Any] = []

    def write(self, batch: Batch, overdue: Callable[[], bool]) -> None:
        mori_calls.check_batch(batch, *self._sizes)
        instance = self._instance
        with mori_calls.doing("write"):
            for call in mori_calls.cut(batch, _CALL_FRAGMENTS, _CALL_BYTES):
                status = mori_calls.post(instance.engine, instance.local, instance.remote, call)
                self._flying.append(status)
                if status.Failed() and "No available backend" in status.Message():
                    raise KVBusError(
                        "MoRI finds no path between the two GPUs: they have no peer access, "
                        "or the peer's is hidden from this process and not in the same XGMI hive"
                    )
                mori_calls.check_status(status)
            self._await_copies(overdue)
            for status in self._flying:
                mori_calls.check_status(status)
        self._flying.clear()

    def close(self) -> None:
        """Waits for copies that were given up on. One that outlived its mapping would fault."""
        self._await_copies(lambda: False)
        self._flying.clear()
        hang_up, self._hang_up = self._hang_up, None
        if hang_up is not None:
            hang_up()

    def _await_copies(self, overdue: Callable[[], bool]) -> None:
        # Not `WaitFor`: on this backend nothing wakes it, so it would sleep out its time-out.
        started = time.monotonic()
        for status in self._flying:
            while status.InProgress():
                mori_calls.check_in_time(overdue)
                time.sleep(min((time.monotonic() - started) / 8, _LONGEST_NAP_S))


class XgmiTransport(EngineTransport):
    """Staging to staging between AMD GPUs of one host. Its side channel is on loopback."""

    engine = XgmiEngine
    memory = frozenset({"rocm"})
    in_place = False

    def __init__(self, context: TransportContext) -> None:
        self._host_id = _host_id()
        super().__init__(dataclasses.replace(context, host=_LOOPBACK, advertise_host=_LOOPBACK))

    def describe(self) -> bytes:
        described = super().describe()
        if not self.context.sends:
            return described
        address = msgspec.msgpack.decode(described)
        return msgspec.msgpack.encode({**address, "host_id": self._host_id})

    def connect(self, link: Link) -> Inlet:
        if (
            msgspec.msgpack.decode(link.peer_descriptor, type=_ListenerAddress).host_id
            != self._host_id
        ):
            raise OutOfReach("the peer is on another host or in another network namespace")
        return super().connect(link)


def _host_id() -> bytes:
    """The same for processes that share a loopback interface, and for no others."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        namespace = os.stat("/proc/self/ns/net").st_ino
    except OSError as error:
        raise KVBusError(f"xgmi can't tell which host this is: {error}") from None
    return hashlib.sha256(f"{boot} {namespace}".encode()).digest()[:16]


def _process_id() -> str:
    return f"{_nonce}-{os.getpid()}"  # a forked child has the same nonce
