"""Mooncake's Transfer Engine, over RDMA or TCP, with no metadata server."""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

import msgspec

from kvbus.errors import KVBusError, describe
from kvbus.transport.contract import TransportContext
from kvbus.transport.engines import addresses, environment
from kvbus.transport.engines.engine import Engine, Region, Writer
from kvbus.transport.engines.transport import EngineTransport

# Over TCP, Mooncake refuses a batch that overflows its queues for the peer, which hold 2,048
# fragments. A quarter of that leaves room for two links to the same peer, with two writers each.
_BATCH_LIMITS = {"tcp": 512, "rdma": 16384}

# Mooncake takes no notice of the protocol that it is given. It uses RDMA if it finds a NIC, and
# otherwise TCP, or NVLink in a build for multi-node NVLink. So TCP is chosen by a variable, and by
# naming a NIC that can't exist.
_FORCE_TCP = "MC_FORCE_TCP"
_NO_NIC = "no/nic"

# With one of these set, Mooncake may use another protocol whatever NICs it finds.
_OVERRIDES = {
    "rdma": (_FORCE_TCP, "MC_USE_TENT", "MC_USE_TEV1"),
    "tcp": ("MC_FORCE_HCA", "MC_CUSTOM_TOPO_JSON", "MC_USE_TENT", "MC_USE_TEV1"),
}
# These replace RDMA with NVLink in a build that has it, even when they are set to 0.
_NVLINK_OVERRIDES = ("MC_FORCE_MNNVL", "MC_INTRANODE_NVLINK")
_NVLINK_BUILDS = ("SUPPORT_MNNVL", "SUPPORT_INTRA_NVLINK")

_starting = threading.Lock()  # so that one engine never sees the variable that another has set


class _Descriptor(msgspec.Struct):
    """Where decode's engine listens, and what it speaks."""

    endpoint: str
    protocol: str


class MooncakeEngine(Engine):
    """The adapter for Mooncake: one TransferEngine, with the rank's regions registered."""

    @classmethod
    def load(cls) -> Any:
        try:
            return importlib.import_module("mooncake.engine")
        except (ImportError, OSError) as error:
            raise KVBusError(
                f"Mooncake can't be imported ({describe(error)}): install kvbus's [mooncake] "
                "extra, or mooncake-transfer-engine-non-cuda on a host without CUDA"
            ) from None

    def __init__(self, context: TransportContext, regions: Sequence[Region]) -> None:
        self._protocol = protocol = context.engines.mooncake_protocol
        library = self.load()
        _check_overrides(library, protocol)
        devices = sorted({region.device for region in regions if not region.on_host})
        if devices and protocol == "tcp" and not (library.SUPPORT_CUDA or library.SUPPORT_HIP):
            # It would treat the addresses as host memory.
            raise KVBusError(f"this build of Mooncake can't reach {devices[0]} memory over TCP")
        self._regions, self._bind = regions, context.devices.bind
        self._engine = library.TransferEngine()
        try:
            nics = self._nics(context.engines.rdma_devices) if protocol == "rdma" else _NO_NIC
            host = context.advertise_host
            # It picks its own ports. The one here only lets it tell where an IPv6 address ends.
            name = addresses.endpoint(host, 1)
            with _starting, _forcing(protocol):
                code = self._engine.initialize(name, "P2PHANDSHAKE", protocol, nics)
            if code:
                raise KVBusError(
                    f"Mooncake could not start on {host} over {protocol} (code {code}); "
                    "its log on stderr has the reason"
                )
            addresses.register(self._engine, regions, "Mooncake")
            self._endpoint = addresses.endpoint(host, self._engine.get_rpc_port())
        except BaseException:
            self._engine = None  # or the traceback would keep its ports open
            raise

    def descriptor(self) -> bytes:
        return msgspec.msgpack.encode(_Descriptor(self._endpoint, self._protocol))

    def dial(self, descriptor: bytes, regions: Sequence[Region]) -> Writer:
        try:
            peer = msgspec.msgpack.decode(descriptor, type=_Descriptor)
        except msgspec.DecodeError as error:
            raise KVBusError(f"the peer's Mooncake descriptor is malformed: {error}") from None
        if peer.protocol != self._protocol:
            raise KVBusError(
                f"mooncake_protocol is {self._protocol!r} on prefill, {peer.protocol!r} on decode"
            )
        # Mooncake connects at the first write, and again at the next after a failure.
        send, limit = partial(self._send, peer.endpoint), _BATCH_LIMITS[self._protocol]
        return addresses.AddressWriter(
            send, self._regions, regions, label="Mooncake", limit=limit, bind=self._bind
        )

    def close(self) -> None:
        # It has no shutdown call. Its destructor closes the ports and deregisters the memory.
        self._engine = None

    def _nics(self, wanted: Sequence[str]) -> str:
        """Those of `wanted`, or of all, that Mooncake can use. Raises rather than leave it none."""
        # For each place in memory, the NICs that are near it and those that are not.
        topology = json.loads(self._engine.get_local_topology(",".join(wanted)) or "null") or {}
        found = {nic for groups in topology.values() for group in groups for nic in group}
        if missing := [nic for nic in wanted if nic not in found]:
            raise KVBusError(f"Mooncake can't use {', '.join(missing)} of rdma_devices")
        if not found:
            raise KVBusError(
                "Mooncake found no usable RDMA device; mooncake_protocol='tcp' runs it without one"
            )
        return ",".join(sorted(found))

    def _send(self, peer: str, lists: addresses.Lists) -> None:
        # Not the asynchronous call: `transfer_check_status` looks only at a batch's first fragment.
        if code := self._engine.batch_transfer_sync_write(peer, *lists):
            raise KVBusError(
                f"Mooncake could not write to {peer} over {self._protocol} (code {code}); "
                "its log on stderr has the reason"
            )


def _check_overrides(library: Any, protocol: str) -> None:
    names = list(_OVERRIDES[protocol])
    if protocol == "rdma" and any(getattr(library, flag, False) for flag in _NVLINK_BUILDS):
        names += _NVLINK_OVERRIDES
    with _starting:
        for name in names:
            if name in os.environ:
                raise KVBusError(f"{name} would override mooncake_protocol={protocol!r}: unset it")


def _forcing(protocol: str) -> contextlib.AbstractContextManager[None]:
    if protocol == "tcp" and _FORCE_TCP not in os.environ:
        return environment.variable(_FORCE_TCP, "1")
    return contextlib.nullcontext()


class MooncakeTransport(EngineTransport):
    """The `mooncake` transport: one-sided writes by Mooncake's Transfer Engine."""

    engine = MooncakeEngine
    memory = frozenset({"host", "emulated", "cuda", "rocm"})
