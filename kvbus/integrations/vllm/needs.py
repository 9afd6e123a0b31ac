"""All that the connector relies on in vLLM, and the check that this vLLM has it.

It imports nothing of vLLM's until `check` runs, so it can say why the other modules would fail.
needs_caches.py has the part that concerns the KV cache's form.
"""

from __future__ import annotations

import importlib
import logging
import re
from collections.abc import Iterator
from typing import NamedTuple

from kvbus.integrations import drift
from kvbus.integrations.drift import Calls, Defines, Has, Need, Passes, Takes
from kvbus.integrations.vllm import needs_caches

OLDEST, NEWEST = "0.32.0", "0.36.0"

_CONNECTORS = "vllm.distributed.kv_transfer.kv_connector"
_API = f"{_CONNECTORS}.v1.base"
_BASE = f"{_API}:KVConnectorBase_V1"
_FACTORY = f"{_CONNECTORS}.factory"
_METRICS = f"{_CONNECTORS}.v1.metrics"
_SCHEDULER = "vllm.v1.core.sched.scheduler"
_RUNNER = "vllm.v1.worker.gpu.kv_connector"
_WORKER = "vllm.v1.worker.gpu_worker"


class Hook(NamedTuple):
    """A method that the connector overrides, a module that calls it, and its parameters.

    vLLM has it from the release `since` on, and then calls it in place of the one it `replaces`.
    """

    name: str
    caller: str
    parameters: str | None  # None for a property
    since: str = OLDEST
    replaces: str | None = None


HOOKS = (
    Hook("get_required_kvcache_layout", f"{_CONNECTORS}.utils", "vllm_config"),
    Hook("kv_cache_access", _FACTORY, "kv_transfer_config", since="0.34.0"),
    Hook("build_kv_connector_stats", _METRICS, "data"),
    Hook(
        "build_prom_metrics", _METRICS, "vllm_config metric_types labelnames per_engine_labelvalues"
    ),
    Hook("shutdown", "vllm.distributed.kv_transfer.kv_transfer_state", ""),
    Hook("on_new_request", _SCHEDULER, "request"),
    Hook("get_num_new_matched_tokens", _SCHEDULER, "request num_computed_tokens"),
    # Without these two, the tail of a loaded block could hold NaN.
    Hook("get_loaded_kv_cache_group_ids", _SCHEDULER, "request"),
    Hook(
        "get_loaded_kv_cache_group_ids_for_prefix",
        _SCHEDULER,
        "request end_token",
        since="0.36.0",
        replaces="get_loaded_kv_cache_group_ids",
    ),
    Hook("supports_divergent_local_hybrid_hits", _SCHEDULER, None),
    Hook("update_state_after_alloc", _SCHEDULER, "request blocks num_external_tokens"),
    Hook("build_connector_meta", _SCHEDULER, "scheduler_output"),
    Hook("update_connector_output", _SCHEDULER, "connector_output"),
    Hook("request_finished", _SCHEDULER, "request block_ids"),
    Hook("request_finished_all_groups", _SCHEDULER, "request block_ids"),
    Hook("has_pending_push_work", _SCHEDULER, ""),
    Hook("register_kv_caches", _RUNNER, "kv_caches"),
    Hook("unregister_kv_caches", _WORKER, "", since="0.33.0"),
    Hook("restore_kv_caches", _WORKER, "", since="0.33.0"),
    Hook("bind_connector_metadata", _RUNNER, "connector_metadata"),
    Hook("supports_transfer_polling", _RUNNER, None, since="0.35.0"),
    Hook("get_transfer_results", _RUNNER, "finished_req_ids"),
    Hook("get_kv_connector_stats", _RUNNER, ""),
)
# The connector has these only because they are abstract. They take anything, and do nothing.
EMPTY_HOOKS = ("start_load_kv", "wait_for_layer_load", "save_kv_layer", "wait_for_save")

_NAMES: tuple[Need, ...] = (
    Passes(f"{_BASE}.__init__", "vllm_config role kv_cache_config"),
    Has(_BASE, "_cache_hit_source _vllm_config _kv_cache_config"),
    Has(_API, "KVConnectorMetadata SupportsHMA"),
    Has(f"{_API}:KVConnectorRole", "SCHEDULER"),
    Has(f"{_API}:KVConnectorTransferResults", "finished_sending finished_recving failed_recving"),
    Takes(f"{_FACTORY}:KVConnectorFactory.register_connector", 3),
    Has(f"{_METRICS}:KVConnectorStats", "data to_dict reset aggregate reduce is_empty"),
    Has(f"{_METRICS}:KVConnectorPromMetrics", "_counter_cls _histogram_cls per_engine_labelvalues"),
    Takes(f"{_METRICS}:KVConnectorPromMetrics.__init__", 5),
    Passes(f"{_METRICS}:KVConnectorPromMetrics.observe", "transfer_stats_data engine_idx"),
    Has(
        "vllm.config:VllmConfig",
        "cache_config compilation_config kv_transfer_config model_config parallel_config "
        "scheduler_config speculative_config __post_init__",
    ),
    Has("vllm.config:KVTransferConfig", "engine_id kv_role kv_connector_extra_config"),
    Has(
        "vllm.config:ModelConfig",
        "enable_sleep_mode use_mla model served_model_name hf_text_config "
        "get_total_num_kv_heads get_total_num_hidden_layers",
    ),
    Has("vllm.config:ParallelConfig", "worker_cls tensor_parallel_size pipeline_parallel_size"),
    Has("vllm.platforms", "current_platform"),
    Has("vllm.utils.import_utils", "resolve_obj_by_qualname"),
    Has(
        "vllm.v1.request:Request",
        "request_id status kv_transfer_params num_prompt_tokens prompt_token_ids prompt_embeds "
        "mm_features lora_request cache_salt",
    ),
    Has("vllm.v1.request:RequestStatus", "FINISHED_STOPPED FINISHED_LENGTH_CAPPED"),
    Has("vllm.lora.request:LoRARequest", "lora_name"),
    Has("vllm.multimodal.inputs:MultiModalFeatureSpec", "identifier mm_position"),
    Has("vllm.multimodal.inputs:PlaceholderRange", "offset"),
    Takes("vllm.v1.core.kv_cache_manager:KVCacheBlocks.get_block_ids", 1),
    Has("vllm.v1.core.sched.output:SchedulerOutput", "kv_connector_metadata"),
    Has("vllm.v1.kv_cache_interface:KVCacheConfig"),
    Has("vllm.v1.metrics.cache_hit_source:CacheHitSource", "P2P"),
    Has("vllm.v1.outputs:KVConnectorOutput", "finished_recving"),
)


class NoOtherAbstractMethod:
    """The connector implements each abstract method of its bases."""

    def missing(self) -> Iterator[str]:
        try:
            api = importlib.import_module(_API)
            abstract = api.KVConnectorBase_V1.__abstractmethods__
            abstract |= api.SupportsHMA.__abstractmethods__
        except (ImportError, AttributeError):
            return  # another need names it
        for name in sorted(abstract - {*EMPTY_HOOKS, *(hook.name for hook in HOOKS)}):
            yield f"a default for the new connector method {name}"


def needs_of(version: str) -> list[Need]:
    """A build from source may have any number, so the hooks that it has count too."""
    hooks = [h for h in HOOKS if _numbers(version) >= _numbers(h.since) or drift.has(_BASE, h.name)]
    replaced = {hook.replaces for hook in hooks}
    hooks = [hook for hook in hooks if hook.name not in replaced]
    callers = dict.fromkeys(hook.caller for hook in hooks)
    needs: list[Need] = [*map(_definition, hooks), NoOtherAbstractMethod(), *_NAMES]
    needs += [*needs_caches.NEEDS, Defines(f"{_WORKER}:Worker", "reload_weights")]
    needs += [Calls(c, tuple(hook.name for hook in hooks if hook.caller == c)) for c in callers]
    needs.append(Calls(_SCHEDULER, ("finished_sending", "finished_recving", "failed_recving")))
    if any(hook.name == "kv_cache_access" for hook in hooks):
        needs.append(Has("vllm.config.kv_transfer:KVCacheAccess", "IN_PROCESS REGISTERS"))
    return needs


def check() -> None:
    """Raises UsageError if the installed vLLM lacks something. It needs no server."""
    import vllm

    version, tested = vllm.__version__, f"{OLDEST} to {NEWEST}"
    in_range = _numbers(OLDEST) <= _numbers(version) <= _numbers(NEWEST)
    drift.check("vLLM", version, tested, needs_of(max(version, OLDEST, key=_numbers)))
    if not in_range:
        logging.getLogger("vllm.kvbus").warning(
            "kvbus was tested with vLLM %s, and this is %s; it has each name that kvbus uses",
            tested,
            version,
        )


def _definition(hook: Hook) -> Need:
    owner = f"{_API}:SupportsHMA" if hook.name == "request_finished_all_groups" else _BASE
    if hook.parameters is None:
        return Has(owner, hook.name)
    return Passes(f"{owner}.{hook.name}", hook.parameters)


def _numbers(version: str) -> tuple[int, ...]:
    """(0, 35, 0) for 0.35.0, 0.35.0rc1 and 0.35.0+cpu."""
    match = re.match(r"(\d+)\.(\d+)\.(\d+)", version)
    return tuple(map(int, match.groups())) if match else ()
