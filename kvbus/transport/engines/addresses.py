"""What Mooncake and Ascend share: blocking calls that take lists of addresses and return a code."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any, NamedTuple

import numpy as np

from kvbus.errors import KVBusError
from kvbus.transport.engines.engine import Batch, Column, Region, Writer

_LOOK_UP_S = 0.05  # how often a wait stops to ask whether it is overdue


class Lists(NamedTuple):
    """The last three arguments of `batch_transfer_sync_write`."""

    sources: list[int]
    targets: list[int]
    sizes: list[int]


def register(engine: Any, regions: Sequence[Region], label: str) -> None:
    """Register all regions in one call, so the engine can pin them in parallel."""
    sizes = [region.size for region in regions]
    if code := engine.batch_register_memory([region.address for region in regions], sizes):
        devices = ", ".join(sorted({region.device for region in regions}))
        raise KVBusError(
            f"{label} could not register {sum(sizes)} bytes on {devices} (code {code}); "
            "its log on stderr has the reason"
        )


def endpoint(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class AddressWriter(Writer):
    """The writer for Mooncake and MemFabric, whose write call blocks and can't be cancelled.

    The calls run on `lanes` helper threads, so that `write` can time out. One lane writes all
    buffers together, `limit` fragments a call. More lanes write each buffer by itself. After an
    error no further call starts, and those under way are waited for.
    """

    def __init__(
        self,
        send: Callable[[Lists], None],
        local: Sequence[Region],
        remote: Sequence[Region],
        *,
        label: str,
        limit: int,
        lanes: int = 1,
        bind: Callable[[], None] = lambda: None,
    ) -> None:
        self._send: Callable[[Lists], None] | None = send
        self._local, self._remote = _bases(local), _bases(remote)
        self._label, self._limit, self._lanes = label, limit, lanes
        self._bind = bind
        self._stopped = threading.Event()
        self._threads = futures.ThreadPoolExecutor(lanes, f"kvbus-{label.lower()}-write")

    def write(self, batch: Batch, overdue: Callable[[], bool]) -> None:
        sources = self._local[batch.local_region] + batch.local_offset
        targets = self._remote[batch.remote_region] + batch.remote_offset
        calls = [
            self._threads.submit(self._call, sources[rows], targets[rows], batch.size[rows])
            for rows in self._cut(batch.buffer)
        ]
        while futures.wait(calls, _LOOK_UP_S).not_done:
            if overdue():
                self._stopped.set()
                raise KVBusError(f"{self._label} did not finish a write in time")
        for call in calls:
            call.result()

    def close(self) -> None:
        """Waits for a call that `write` gave up on: until it returns, its bytes are on the way."""
        self._stopped.set()
        self._threads.shutdown()
        self._send = None  # it holds the engine, which lives until its last reference goes

    def _cut(self, buffer: Column) -> list[slice]:
        inner = (np.flatnonzero(np.diff(buffer)) + 1).tolist() if self._lanes > 1 else []
        return [
            slice(first, min(first + self._limit, stop))
            for start, stop in zip([0, *inner], [*inner, len(buffer)], strict=True)
            for first in range(start, stop, self._limit)
        ]

    def _call(self, sources: Column, targets: Column, sizes: Column) -> None:
        if self._stopped.is_set() or self._send is None:
            return
        try:
            self._bind()  # here and not as the thread starts, so that its error is the write's
            self._send(Lists(sources.tolist(), targets.tolist(), sizes.tolist()))
        except BaseException:
            self._stopped.set()
            raise


def _bases(regions: Sequence[Region]) -> Column:
    return np.array([region.address for region in regions], np.int64)
