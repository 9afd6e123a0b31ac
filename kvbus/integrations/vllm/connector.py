"""vLLM's connector interface. vLLM makes one in its scheduler, and one in each worker."""

from __future__ import annotations

from typing import Any

import torch
from vllm.config import KVTransferConfig, VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from kvbus.control import refuse_without_agent
from kvbus.integrations.vllm import config, sleep
from kvbus.integrations.vllm.agent import core
from kvbus.integrations.vllm.cache import Cache
from kvbus.integrations.vllm.orders import Orders
from kvbus.integrations.vllm.origins import Origins
from kvbus.integrations.vllm.scheduler import SchedulerSide
from kvbus.integrations.vllm.stats import Metrics, Stats
from kvbus.integrations.vllm.worker import WorkerSide


class KVBusConnector(KVConnectorBase_V1, SupportsHMA):
    """Hands a prompt's KV cache from a `kv_producer` to a `kv_consumer`. A `kv_both` is either."""

    _cache_hit_source = CacheHitSource.P2P
    _scheduler: SchedulerSide
    _rank: sleep.Rank

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        config.serves_of(vllm_config)
        self._stats = Stats()
        if role is KVConnectorRole.SCHEDULER:
            self._scheduler = SchedulerSide(vllm_config, kv_cache_config)
            core.install(self, vllm_config, self._scheduler)

    def shutdown(self) -> None:
        if hasattr(self, "_rank"):
            self._rank.close()

    # Asked of the class

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: VllmConfig) -> str | None:
        # HND keeps a head's tokens together, so unequal TP sizes move a block's heads in one
        # piece. MLA has one head. vLLM passes over a layout that its backend can't use.
        model = vllm_config.model_config
        return None if model is None or model.use_mla else "LBHNC"

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: KVTransferConfig) -> Any:
        from vllm.config.kv_transfer import KVCacheAccess  # as new as this method

        registers = config.may_register_cache(kv_transfer_config)
        return KVCacheAccess.REGISTERS if registers else KVCacheAccess.IN_PROCESS

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats.copy_of(data)

    @classmethod
    def build_prom_metrics(
        cls,
        vllm_config: VllmConfig,
        metric_types: dict[type, type],
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[object]],
    ) -> Metrics:
        return Metrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)

    # In the scheduler

    def on_new_request(self, request: Request) -> None:
        self._scheduler.admit(request)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._scheduler.tokens_to_load(request, num_computed_tokens)
        return tokens, bool(tokens)  # every load is asynchronous

    @property
    def supports_divergent_local_hybrid_hits(self) -> bool:
        return self._scheduler.loads_fill_any_gap

    def get_loaded_kv_cache_group_ids(self, request: Request) -> tuple[int, ...]:
        # vLLM zeroes a hybrid model's new blocks, unless they are named here. A load leaves the
        # tail of its last block as it was, where old state could read as NaN. The zeroing is
        # queued before `bind_connector_metadata`, so the load waits for it.
        return ()

    def get_loaded_kv_cache_group_ids_for_prefix(
        self, request: Request, end_token: int
    ) -> tuple[int, ...]:
        return self.get_loaded_kv_cache_group_ids(request)

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        self._scheduler.allocated(request, blocks.get_block_ids(), num_external_tokens)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Orders:
        self._scheduler.review_loans(scheduler_output)
        return self._scheduler.take_orders()

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        self._scheduler.loads_ended(connector_output.finished_recving or ())
        if loans := self._scheduler.loans:
            loans.settle(connector_output.finished_sending or set())

    def request_finished(
        self, request: Request, block_ids: list[int]
    ) -> tuple[bool, dict[str, Any] | None]:
        return self.request_finished_all_groups(request, (block_ids,))

    def request_finished_all_groups(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        params = self._scheduler.finished(request, block_ids)
        return params is not None, params

    def has_pending_push_work(self) -> bool:
        return self._scheduler.has_orders() or bool(self._scheduler.loans)

    # In a worker

    @property
    def _worker(self) -> WorkerSide | None:
        return self._rank.awake

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        from kvbus.integrations.vllm.agent import worker  # which imports a worker's code

        config.share_vllms_log()
        cache = Cache(self._vllm_config, self._kv_cache_config, kv_caches)
        origins = Origins(self._vllm_config)  # once: the folder may change while vLLM sleeps

        def start(serves: config.Role) -> WorkerSide:
            side = WorkerSide(self._vllm_config, cache, origins, serves)
            side.on_room_end = self._stats.add
            refuse_without_agent(side.manager)
            return side

        self._rank = sleep.Rank(start, config.serves_of(self._vllm_config))
        sleep.add_missing_hooks(self._vllm_config, self._rank)
        worker.install(self, self._vllm_config, self._rank, origins)

    def unregister_kv_caches(self) -> None:
        self._rank.sleep()

    def restore_kv_caches(self) -> None:
        self._rank.wake()

    def bind_connector_metadata(self, connector_metadata: Orders) -> None:
        # Here and not in `start_load_kv`, which comes after this step's forward pass.
        super().bind_connector_metadata(connector_metadata)
        self._rank.carry_out(connector_metadata)

    @property
    def supports_transfer_polling(self) -> bool:
        return True  # so a load that ends during a forward pass is reported with that step

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        return self._rank.results()

    def get_kv_connector_stats(self) -> Stats | None:
        if self._stats.is_empty():
            return None
        taken = Stats(self._stats.data)
        self._stats.reset()
        return taken

    # Whole prompts move between steps, so the hooks inside a forward pass have nothing to do.

    def start_load_kv(self, *args: Any, **kwargs: Any) -> None:
        pass

    def wait_for_layer_load(self, *args: Any, **kwargs: Any) -> None:
        pass

    def save_kv_layer(self, *args: Any, **kwargs: Any) -> None:
        pass

    def wait_for_save(self) -> None:
        pass
