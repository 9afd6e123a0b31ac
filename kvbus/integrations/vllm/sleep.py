"""A worker's rank across vLLM's sleep, which unmaps the KV cache and later maps new memory there.

vLLM sleeps only when no request holds a block, so no room is using one. But an open rank still
answers a new peer's probe from its staging, which vLLM unmaps too, and an RDMA registration would
go on naming the old memory. So the rank closes before a sleep, and a new one starts after it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorTransferResults,
)
from vllm.utils.import_utils import resolve_obj_by_qualname

from kvbus import KVBusError
from kvbus.integrations.vllm.config import Role
from kvbus.integrations.vllm.orders import Orders
from kvbus.integrations.vllm.worker import WorkerSide


class Rank:
    """A `WorkerSide` that can sleep. `start` makes one, at first and at each waking."""

    def __init__(self, start: Callable[[Role], WorkerSide], serves: Role) -> None:
        self._start = start
        self._serves = serves
        self.awake: WorkerSide | None = start(serves)
        # A sleeping vLLM still takes requests into its queue, and lets them go again.
        self._deferred: list[Orders] = []
        self._unreported: KVConnectorTransferResults | None = None
        self._weights_version: str | None = None

    @property
    def weights_version(self) -> str | None:
        return self.awake.manager.weights_version if self.awake else self._weights_version

    @weights_version.setter
    def weights_version(self, version: str | None) -> None:
        self._weights_version = version
        if self.awake:
            self.awake.manager.weights_version = version

    def carry_out(self, orders: Orders) -> None:
        if self.awake:
            self.awake.carry_out(orders)
        elif orders != Orders():
            self._deferred.append(orders)

    def results(self) -> KVConnectorTransferResults:
        if self._unreported:
            results, self._unreported = self._unreported, None
            return results
        return self.awake.results() if self.awake else KVConnectorTransferResults()

    def sleep(self) -> None:
        if not self.awake:
            return
        manager = self.awake.manager
        # A room that is open belongs to a queued request, unless the caller went round vLLM's
        # scheduler. It would wait in vain, so it fails now.
        if rooms := manager.close(0):
            raise KVBusError(f"vLLM can't unmap its KV cache: a peer may write to rooms {rooms}")
        self._unreported = self._unreported or self.awake.results()
        self.awake, self._weights_version = None, manager.weights_version
        self._serves = manager.serves

    def wake(self) -> None:
        if self.awake:
            return
        self.awake = self._start(self._serves)
        self.awake.manager.weights_version = self._weights_version
        deferred, self._deferred = self._deferred, []
        for orders in deferred:
            self.awake.carry_out(orders)

    def close(self) -> None:
        if self.awake:
            self.awake.close()


def add_missing_hooks(config: VllmConfig, rank: Rank) -> None:
    """vLLM 0.32 tells a connector nothing of sleep, so there its worker's methods are wrapped."""
    if hasattr(KVConnectorBase_V1, "unregister_kv_caches"):
        return
    if not config.model_config.enable_sleep_mode:
        return
    cls = resolve_obj_by_qualname(config.parallel_config.worker_cls)
    sleep, discard, wake_up = cls.sleep, cls.discard, cls.wake_up

    @functools.wraps(sleep)
    def close_and_sleep(self: Any, level: int = 1) -> None:
        rank.sleep()
        sleep(self, level)

    @functools.wraps(discard)
    def close_and_discard(self: Any, tags: Iterable[str]) -> None:
        if "kv_cache" in tags:
            rank.sleep()
        discard(self, tags)

    @functools.wraps(wake_up)
    def wake_up_and_start(self: Any, tags: list[str] | None = None) -> None:
        wake_up(self, tags)
        if tags is None or "kv_cache" in tags:
            rank.wake()

    cls.sleep, cls.discard, cls.wake_up = close_and_sleep, close_and_discard, wake_up_and_start
