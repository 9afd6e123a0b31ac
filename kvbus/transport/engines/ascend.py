"""Huawei's MemFabric transfer engine, for pools on Ascend NPUs."""

from __future__ import annotations

import importlib
import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

from kvbus.errors import KVBusError, describe
from kvbus.transport.contract import TransportContext
from kvbus.transport.engines import addresses
from kvbus.transport.engines.engine import Engine, Region, Writer
from kvbus.transport.engines.transport import EngineTransport

_BATCH_LIMIT = 1 << 16
_LANES = 8  # with ascend_parallel_layers, for each link

# `unInitialize`, which an engine's destructor also calls, shuts the library down for the whole
# process. So closed engines wait here until none is open.
_lock = threading.Lock()
_open: list[Any] = []
_closed: list[Any] = []


class AscendEngine(Engine):
    """The adapter for MemFabric: one TransferEngine, with the rank's regions registered."""

    @classmethod
    def load(cls) -> Any:
        try:
            return importlib.import_module("memfabric_hybrid")
        except (ImportError, OSError) as error:
            raise KVBusError(
                f"MemFabric can't be imported ({describe(error)}): install kvbus's [ascend] extra"
            ) from None

    def __init__(self, context: TransportContext, regions: Sequence[Region]) -> None:
        self._library = self.load()
        self._regions, self._bind = regions, context.devices.bind
        self._lanes = _LANES if context.engines.ascend_parallel_layers else 1
        device_id, op_type = _device_id(regions), self._op_type(context.engines.ascend_op_type)
        self._engine = self._library.TransferEngine()
        with _lock:
            _open.append(self._engine)
        try:
            self._start(context, device_id, op_type)
            addresses.register(self._engine, regions, "MemFabric")
        except BaseException:
            self.close()
            raise

    def descriptor(self) -> bytes:
        return self._session.encode()

    def dial(self, descriptor: bytes, regions: Sequence[Region]) -> Writer:
        session = descriptor.decode("ascii", "replace")
        if not (session.isascii() and session.isprintable() and ":" in session):
            raise KVBusError("the peer's MemFabric descriptor is malformed")
        return addresses.AddressWriter(
            partial(self._send, session),
            self._regions,
            regions,
            label="MemFabric",
            limit=_BATCH_LIMIT,
            lanes=self._lanes,
            bind=self._bind,
        )

    def close(self) -> None:
        with _lock:
            if self._engine is None:
                return
            self._engine.destroy()
            _open.remove(self._engine)
            _closed.append(self._engine)
            self._engine = None
            while _closed and not _open:
                _closed.pop().unInitialize()

    def _op_type(self, name: str) -> Any:
        known = self._library.TransDataOpType.__members__
        if name.upper() not in known:
            choices = ", ".join(sorted(known)).lower()
            raise KVBusError(f"ascend_op_type is {name!r}, and this MemFabric has {choices}")
        return known[name.upper()]

    def _start(self, context: TransportContext, device_id: int, op_type: Any) -> None:
        if context.both_ways:
            raise KVBusError("MemFabric starts as Prefill or as Decode, so it can't serve 'both'")
        host = context.advertise_host
        # Each decode rank runs a store of its own, at its session's address, so there is none to
        # create or share. Of the store's URL, MemFabric 1.3 reads only the scheme.
        code = self._engine.initialize(
            store_url=context.engines.ascend_store_url or f"tcp://{addresses.endpoint(host, 0)}",
            session_id=addresses.endpoint(host, 0),  # it picks the port
            role="Prefill" if context.sends else "Decode",
            device_id=device_id,
            data_op_type=op_type,
        )
        if code:
            raise KVBusError(
                f"MemFabric could not start on NPU {device_id} ({self._reason(code)}). "
                "It needs an Ascend NPU and its driver, with every ascend_op_type"
            )
        port = self._engine.get_rpc_port()
        if not port and not context.sends:
            raise KVBusError("MemFabric started, but has no port for peers to reach it at")
        self._session = addresses.endpoint(host, port)

    def _send(self, session: str, lists: addresses.Lists) -> None:
        if code := self._engine.batch_transfer_sync_write(session, *lists):
            raise KVBusError(f"MemFabric could not write to {session} ({self._reason(code)})")

    def _reason(self, code: int) -> str:
        words = self._library.get_and_clear_last_err_msg().strip()
        return f"code {code}: {words or 'its log has the reason'}"


def _device_id(regions: Sequence[Region]) -> int:
    """The NPU that holds the pool. The library needs one even for a pool in host memory."""
    devices = {region.device: region.device_id for region in regions if not region.on_host}
    if len(set(devices.values())) > 1 or any(not name.startswith("npu") for name in devices):
        raise KVBusError(f"ascend needs a pool on one NPU, not on {', '.join(sorted(devices))}")
    return next(iter(devices.values()), 0)


class AscendTransport(EngineTransport):
    """Pages between Ascend NPUs, by MemFabric."""

    engine = AscendEngine
    memory = frozenset({"host", "emulated", "npu"})
