"""NVIDIA's NIXL, on UCX or any other of its backends that reaches a peer."""

from __future__ import annotations

import contextlib
import importlib
import logging
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kvbus.errors import KVBusError, describe
from kvbus.transport.contract import TransportContext
from kvbus.transport.engines.devices import rdma_devices
from kvbus.transport.engines.engine import Batch, Column, Engine, Region, Writer
from kvbus.transport.engines.transport import EngineTransport

log = logging.getLogger("kvbus")

# AMD's build comes first: where it is installed, a CUDA build beside it can't use the GPUs.
_PACKAGES = ("nixl_rocm", "nixl", "nixl_cu12", "nixl_cu13")
_UCX = "UCX"
# A descriptor is NIXL's own metadata. Unless the backend is UCX, this tag, the backend's name and
# a zero byte come before it.
_BACKEND_TAG = b"kvbus-nixl-backend:"
_IDLE_WAKE_US = 100_000  # traffic wakes the progress thread at once; this only bounds its sleep
_LONGEST_NAP_S = 0.005


@dataclass
class _Peer:
    """A remote agent. NIXL keeps one connection to it, which all of its writers share."""

    name: str
    writers: int = 0
    connection: int = 0  # its generation, so that an old one's failure can't break the next
    broken: bool = False


class NixlEngine(Engine):
    """The adapter for NIXL: one agent with one backend, and the rank's regions registered."""

    @classmethod
    def load(cls) -> Any:
        """Import NIXL's raw bindings. Its `nixl_agent` wrapper makes the progress thread spin."""
        # Unless this is set before it loads, UCX's registration cache can grow without a bound.
        os.environ.setdefault("UCX_RCACHE_MAX_UNRELEASED", "1024")
        reasons = []
        for package in _PACKAGES:
            try:
                agent = importlib.import_module(package).nixl_agent
                return importlib.import_module(agent.__module__).nixlBind
            except (ImportError, OSError, AttributeError) as error:
                if getattr(error, "name", None) != package:
                    reasons.append(f"{package}: {describe(error)}")
        reason = "; ".join(reasons) or "it is not installed"
        raise KVBusError(f"NIXL can't be imported ({reason}): install kvbus's [nixl] extra")

    def __init__(self, context: TransportContext, regions: Sequence[Region]) -> None:
        self.library = self.load()
        self.regions = _Table(regions)
        self.bind = context.devices.bind
        self._peers: dict[bytes, _Peer] = {}
        self._lock = threading.Lock()
        self._registered: list[Any] = []
        self._backend = context.engines.nixl_backend.upper()
        self.agent: Any = None
        try:
            self._start(context)
            self._register()
            self._metadata = self._describe_agent()
        except BaseException:
            self.close()
            raise

    def descriptor(self) -> bytes:
        if self._backend == _UCX:
            return self._metadata
        return _BACKEND_TAG + self._backend.encode() + b"\0" + self._metadata

    def dial(self, descriptor: bytes, regions: Sequence[Region]) -> Writer:
        backend = _UCX
        if descriptor.startswith(_BACKEND_TAG):
            named, _, descriptor = descriptor.removeprefix(_BACKEND_TAG).partition(b"\0")
            backend = named[:64].decode(errors="replace")
        if backend != self._backend:
            raise KVBusError(f"nixl_backend is {self._backend!r} on prefill, {backend!r} on decode")
        table = _Table(regions)
        with self._lock, _doing("reach the peer"):
            peer = self._peers.get(descriptor)
            if peer is None:
                name = self.agent.loadRemoteMD(descriptor)
                peer = self._peers[descriptor] = _Peer(name.decode())
            elif peer.broken:
                self._forget(peer)
                self.agent.loadRemoteMD(descriptor)
                peer.connection += 1
                peer.broken = False
            peer.writers += 1
        return _NixlWriter(self, descriptor, peer, table)

    def close(self) -> None:
        while self._registered:
            with contextlib.suppress(Exception):  # the destructor frees whatever is left
                self.agent.deregisterMem(self._registered.pop(), [])
        self.agent = None

    def hang_up(self, descriptor: bytes) -> None:
        with self._lock:
            peer = self._peers[descriptor]
            peer.writers -= 1
            if not peer.writers:
                self._forget(self._peers.pop(descriptor))

    def mark_broken(self, peer: _Peer, connection: int) -> None:
        """Have the next dial replace this connection, since UCX never revives a failed one."""
        with self._lock:
            peer.broken |= peer.connection == connection

    def memory_kind(self, on_gpu: bool) -> Any:
        return self.library.VRAM_SEG if on_gpu else self.library.DRAM_SEG

    def _start(self, context: TransportContext) -> None:
        options = self._backend_options(context.engines.rdma_devices)
        config = self.library.nixlAgentConfig()
        config.useProgThread = True
        if self._backend == _UCX:  # the others keep the thread and the delay that they default to
            # A receiver's thread answers connections, and lands the bytes where UCX has no RDMA.
            # A sender needs none: its writers drive UCX as they poll.
            config.useProgThread = context.receives
            config.pthrDelay = _IDLE_WAKE_US
        config.useListenThread = False
        config.syncMode = self.library.NIXL_THREAD_SYNC_STRICT
        with _doing("start"):
            # A fresh name, so that a restarted rank is never taken for its former self.
            self.agent = self.library.nixlAgent(f"kvbus-{secrets.token_hex(8)}", config)
            plugins = {name.upper(): name for name in self.agent.getAvailPlugins()}
        if self._backend not in plugins:
            raise KVBusError(
                f"nixl_backend is {context.engines.nixl_backend!r}, "
                f"and this NIXL has {', '.join(sorted(plugins)) or 'none'}"
            )
        try:
            self.agent.createBackend(plugins[self._backend], options)
        except Exception as error:
            # NIXL lists each plugin that it ships, whether or not that can be loaded.
            unloaded = isinstance(error, self.library.nixlNotFoundError)
            hint = "; a library that the plugin needs may be missing" if unloaded else ""
            raise KVBusError(
                f"NIXL could not start its {self._backend} backend: {describe(error)}{hint}"
            ) from None

    def _backend_options(self, nics: Sequence[str]) -> dict[str, str]:
        if not nics:
            return {}
        if self._backend != _UCX:
            log.warning("rdma_devices doesn't apply to NIXL's %s backend", self._backend)
            return {}
        # UCX would only warn, and carry on without them.
        if missing := [nic for nic in nics if not rdma_devices().get(nic)]:
            raise KVBusError(f"rdma_devices has {', '.join(missing)}: absent, or no port is active")
        return {"device_list": ", ".join(nics)}

    def _register(self) -> None:
        table = self.regions
        for on_gpu in np.unique(table.on_gpu).tolist():
            chosen = np.flatnonzero(table.on_gpu == on_gpu)
            sizes = table.size[chosen]
            with _doing(f"register {sizes.sum()} bytes of {'GPU' if on_gpu else 'host'} memory"):
                rows = table.rows(chosen, np.zeros_like(sizes), sizes)
                listed = self.library.nixlRegDList(self.memory_kind(on_gpu), rows)
                self.agent.registerMem(listed, [])
            self._registered.append(listed)

    def _describe_agent(self) -> bytes:
        """Fails for a backend that reaches only storage."""
        with _doing(f"reach peers over its {self._backend} backend"):
            return bytes(self.agent.getLocalMD())

    def _forget(self, peer: _Peer) -> None:
        with contextlib.suppress(Exception):  # NIXL forgets a peer by itself when that disconnects
            self.agent.invalidateRemoteMD(peer.name)


class _NixlWriter(Writer):
    """Posts one request at a time to a peer, and polls it."""

    def __init__(self, engine: NixlEngine, descriptor: bytes, peer: _Peer, remote: _Table) -> None:
        self._engine, self._descriptor, self._peer, self._remote = engine, descriptor, peer, remote
        self._request: int | None = None
        self._connection = peer.connection
        self._follower: threading.Thread | None = None
        self._closed = False

    def write(self, batch: Batch, overdue: Callable[[], bool]) -> None:
        # A request goes from one kind of memory to one kind.
        kinds = 2 * self._engine.regions.on_gpu[batch.local_region]
        kinds += self._remote.on_gpu[batch.remote_region]
        for kind in np.flatnonzero(np.bincount(kinds)):
            with _doing("write to the peer"):
                self._create(Batch(*(column[kinds == kind] for column in batch)))
                landed = self._advance(self._engine.agent.postXferReq, b"") or self._wait(overdue)
            if not landed:
                follower = threading.Thread(target=self._follow, name="kvbus-nixl", daemon=True)
                follower.start()
                self._follower = follower
                raise KVBusError("NIXL did not finish a write in time")

    def close(self) -> None:
        """Waits until a write that was given up on has landed, or its connection has failed."""
        if self._follower is not None:
            self._follower.join()
        if not self._closed:
            self._closed = True
            self._engine.hang_up(self._descriptor)

    def _follow(self) -> None:
        # Poll a timed-out write until it ends. Releasing the request would not stop it: it would
        # lie in UCX's queue, and land whenever some later write, to any peer, drove UCX again.
        with contextlib.suppress(Exception):  # the write must be followed even so
            self._engine.bind()
        with contextlib.suppress(Exception):
            self._wait(lambda: False)

    def _create(self, batch: Batch) -> None:
        engine = self._engine
        sides = (
            (engine.regions, batch.local_region, batch.local_offset),
            (self._remote, batch.remote_region, batch.remote_offset),
        )
        source, target = (
            engine.library.nixlXferDList(
                engine.memory_kind(table.on_gpu[region[0]]), table.rows(region, offset, batch.size)
            )
            for table, region, offset in sides
        )
        self._connection = self._peer.connection
        try:
            self._request = engine.agent.createXferReq(
                engine.library.NIXL_WRITE, source, target, self._peer.name, b"", []
            )
        except Exception:
            engine.mark_broken(self._peer, self._connection)
            raise

    def _wait(self, overdue: Callable[[], bool]) -> bool:
        started = time.monotonic()
        while not self._advance(self._engine.agent.getXferStatus):
            if overdue():
                return False
            # Short naps keep a healthy write moving, and longer ones keep a stalled one cheap.
            time.sleep(min((time.monotonic() - started) / 1000, _LONGEST_NAP_S))
        return True

    def _advance(self, step: Callable[..., Any], *args: Any) -> bool:
        """True if the request has landed. It is released once it has ended either way."""
        library = self._engine.library
        try:
            status = step(self._request, *args)
            if status == library.NIXL_IN_PROG:
                return False
            if status != library.NIXL_SUCCESS:
                raise KVBusError(str(status))
        except Exception:
            self._engine.mark_broken(self._peer, self._connection)
            self._release()
            raise
        self._release()
        return True

    def _release(self) -> None:
        request, self._request = self._request, None
        with contextlib.suppress(Exception):  # it complains again about one that has failed
            self._engine.agent.releaseXferReq(request)


class _Table:
    """Registered regions as NumPy columns, from which NIXL's descriptor lists are built."""

    def __init__(self, regions: Sequence[Region]) -> None:
        for region in regions:
            if region.device.partition(":")[0] not in ("cpu", "cuda"):
                raise KVBusError(f"NIXL takes host and GPU memory, not {region.device}")
        columns = [(r.address, r.size, max(r.device_id, 0), not r.on_host) for r in regions]
        self.address, self.size, self.device_id, self.on_gpu = np.array(columns, np.int64).T

    def rows(self, region: Column, offset: Column, size: Column) -> Any:
        """NIXL's N x 3 form: address, length, device."""
        rows = np.stack((self.address[region] + offset, size, self.device_id[region]), axis=1)
        return rows.view(np.uint64)


@contextlib.contextmanager
def _doing(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise KVBusError(f"NIXL could not {what}: {describe(error)}") from None


class NixlTransport(EngineTransport):
    """The `nixl` transport: one-sided writes by NIXL."""

    engine = NixlEngine
    memory = frozenset({"host", "emulated", "cuda", "rocm"})
