"""Mooncake's Transfer Engine, over RDMA or TCP, with no metadata server."""

from __future__ import annotations

import importlib
import json
import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import msgspec

from kvbus.errors import KVBusError, describe
from kvbus.transport.contract import TransportContext
from kvbus.transport.engines import addresses
from kvbus.transport.engines.engine import Engine, Region, Writer
from kvbus.transport.engines.transport import EngineTransport

# Over TCP, Mooncake refuses a batch that overflows its queues for the peer, which hold 2,048
# segments. Half of that leaves room for a second link to the same peer.
_BATCH_LIMITS = {"tcp": 1024, "rdma": 16384}

# Mooncake takes no notice of the protocol that it is given: it uses RDMA if it finds a NIC, and
# TCP if it finds none. So TCP is chosen by naming a NIC that can't exist.
_NO_NIC = "no/nic"

# With one of these set, Mooncake may use the other protocol whatever NICs it finds.
_OVERRIDES = {
    "rdma": ("MC_FORCE_TCP", "MC_USE_TENT"),
    "tcp": ("MC_FORCE_HCA", "MC_CUSTOM_TOPO_JSON", "MC_USE_TENT"),
}


class _Descriptor(msgspec.Struct):
    endpoint: str
    protocol: str


class MooncakeEngine(Engine):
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
        for name in _OVERRIDES[protocol]:
            if name in os.environ:
                raise KVBusError(f"{name} would override mooncake_protocol={protocol!r}: unset it")
        library = self.load()
        devices = sorted({region.device for region in regions} - {"cpu"})
        if devices and protocol == "tcp" and not (library.SUPPORT_CUDA or library.SUPPORT_HIP):
            # It would treat the addresses as host memory.
            raise KVBusError(f"this build of Mooncake can't reach {devices[0]} memory over TCP")
        self._regions = regions
        self._engine = library.TransferEngine()
        try:
            nics = self._nics(context.engines.rdma_devices) if protocol == "rdma" else _NO_NIC
            host = context.advertise_host
            # It picks its own ports. The one here only lets it tell where an IPv6 address ends.
            name = addresses.endpoint(host, 1)
            if code := self._engine.initialize(name, "P2PHANDSHAKE", protocol, nics):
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
        return addresses.AddressWriter(send, self._regions, regions, label="Mooncake", limit=limit)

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
        # Not the asynchronous call: `transfer_check_status` looks only at a batch's first segment.
        if code := self._engine.batch_transfer_sync_write(peer, *lists):
            raise KVBusError(
                f"Mooncake could not write to {peer} over {self._protocol} (code {code}); "
                "its log on stderr has the reason"
            )


class MooncakeTransport(EngineTransport):
    engine = MooncakeEngine
