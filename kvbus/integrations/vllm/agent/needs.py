"""All that the agent relies on in vLLM, beyond what the connector does.

Every process checks the whole list. So the API server's and the worker's modules, which are slow to
import or may open a GPU, are only read.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator

from kvbus.integrations import drift
from kvbus.integrations.drift import Calls, Defines, Has, Mentions, Need, Passes, Takes
from kvbus.integrations.vllm.needs import NEWEST, OLDEST

_CORE = "vllm.v1.engine.core"
_WORKER = "vllm.v1.worker.gpu_worker"
_LOADER = "vllm.model_executor.model_loader"
_LAUNCHERS = "vllm.entrypoints.launchers"


class _AttachesPlugins:
    """The agent joins vLLM's app at this call. It is checked in the process that builds the app."""

    def missing(self) -> Iterator[str]:
        if (builder := f"{_LAUNCHERS}.app") in sys.modules:
            yield from Mentions(f"{builder}:build_app", "attach_endpoint_plugins").missing()


_IN_THE_API_SERVER: list[Need] = [
    _AttachesPlugins(),
    Calls(f"{_LAUNCHERS}.app", ("args",)),
    Calls(f"{_LAUNCHERS}.launcher", ("server", "engine_client")),
    Calls("vllm.entrypoints.openai.models.serving", ("base_model_paths", "lora_requests")),
    Defines(
        "vllm.v1.engine.async_llm:AsyncLLM",
        """errored get_num_unfinished_requests pause_generation resume_generation sleep wake_up
        release_kv_cache_memory shutdown_weight_transfer_engine""",
    ),
    Calls(
        "vllm.v1.engine.async_llm",
        ("engine_core", "vllm_config", "max_num_queued_reqs", "max_num_queued_tokens"),
    ),
    Defines("vllm.v1.engine.core_client:AsyncMPClient", "call_utility_all_async"),
]

_IN_A_CORE: list[Need] = [
    Has(
        f"{_CORE}:EngineCore",
        """scheduler model_executor vllm_config step_fn collective_rpc is_scheduler_paused
        reset_prefix_cache reset_encoder_cache""",
    ),
    Passes(f"{_CORE}:EngineCore.set_weight_version", "weight_version"),
    Passes(f"{_CORE}:EngineCore.add_lora", "lora_request"),
    Takes(f"{_CORE}:EngineCoreProc._send_finish_outputs_to_client", 4),
    Mentions(f"{_CORE}:EngineCoreProc", "step_fn"),
    Has("vllm.v1.executor.abstract:Executor", "collective_rpc sleeping_tags"),
    Has(
        "vllm.v1.core.sched.scheduler:Scheduler",
        """connector requests vllm_config kv_cache_manager finish_requests get_request_counts
        get_kv_cache_usage reset_connector_cache""",
    ),
    Takes("vllm.v1.core.sched.scheduler:Scheduler.reset_prefix_cache", 1, "reset_running_requests"),
    Has("vllm.v1.core.kv_cache_manager:KVCacheManager", "block_pool evict_blocks"),
    Has("vllm.v1.core.block_pool:BlockPool", "num_gpu_blocks get_num_free_blocks"),
    Has("vllm.v1.core", "kv_cache_utils"),
    Passes("vllm.v1.core.kv_cache_utils:_gen_lora_extra_hash_keys", "request"),
    Mentions(
        "vllm.v1.core.kv_cache_utils:generate_block_hash_extra_keys", "_gen_lora_extra_hash_keys"
    ),
    Has("vllm.v1.request:Request", "client_index get_finished_reason"),
    Has(
        "vllm.v1.request:RequestStatus",
        "WAITING WAITING_FOR_REMOTE_KVS WAITING_FOR_STREAMING_REQ FINISHED_ABORTED FINISHED_ERROR",
    ),
    Has("vllm.lora.request:LoRARequest", "load_inplace"),
    Has("vllm.distributed.kv_transfer.kv_connector.v1.base:KVConnectorBase_V1", "reset_cache"),
    Defines(
        "vllm.distributed.kv_transfer.kv_connector.v1.multi_connector:MultiConnector",
        "sub_connectors",
    ),
]

_IN_A_WORKER: list[Need] = [
    Has("vllm.v1.worker.worker_base:WorkerBase", "vllm_config load_config parallel_config"),
    Defines(
        f"{_WORKER}:Worker",
        """get_model add_lora remove_lora profile compute_weight_checksums reset_weights
        init_weight_transfer_engine start_weight_update start_draft_weight_update update_weights
        finish_weight_update sleep discard wake_up""",
    ),
    Calls(_WORKER, ("profiler", "profiler_config", "weight_transfer_engine")),
    Calls("vllm.profiler.wrapper", ("_active",)),
    Defines("vllm.profiler.wrapper:WorkerProfiler", "is_running"),
    Defines("vllm.distributed.weight_transfer.base:WeightTransferEngine", "parse_update_info"),
    Takes(
        f"{_LOADER}.reload.inplace:reload_weights",
        2,
        "weights_iterator weights_path is_checkpoint_format",
    ),
    Takes(f"{_LOADER}.reload.layerwise:get_layerwise_info", 1),
    Takes(f"{_LOADER}.reload.layerwise:_get_original_loader", 1),
    Has(f"{_LOADER}.reload.types:LayerReloadingInfo", "restore_metadata"),
    Takes(f"{_LOADER}.reload.meta:restore_layer_on_meta", 2),
    Takes(f"{_LOADER}.weight_utils:filter_duplicate_safetensors_files", 3),
    Has("vllm.model_executor.layers.linear", "LinearBase"),
    Has("vllm.distributed", "get_pp_group get_tp_group"),
    Has("vllm.distributed.kv_transfer", "get_kv_transfer_group"),
]

_SETTINGS: list[Need] = [
    Has("vllm.config", "set_current_vllm_config"),
    Has("vllm.config:VllmConfig", "lora_config profiler_config weight_transfer_config"),
    Has("vllm.config:CacheConfig", "cache_dtype"),
    Has("vllm.config:LoadConfig", "load_format"),
    Has("vllm.config:LoRAConfig", "max_cpu_loras"),
    Has("vllm.config:ModelConfig", "is_moe quantization"),
    Has(
        "vllm.config:ParallelConfig",
        """_api_process_count _api_process_rank data_parallel_index data_parallel_rank
        data_parallel_size enable_eplb enable_expert_parallel world_size""",
    ),
    Has(
        "vllm.config:ProfilerConfig",
        """profiler torch_profiler_dir torch_profiler_activities torch_profiler_with_stack
        torch_profiler_record_shapes delay_iterations max_iterations""",
    ),
]

NEEDS = [*_IN_THE_API_SERVER, *_IN_A_CORE, *_IN_A_WORKER, *_SETTINGS]


def check() -> None:
    """Raises UsageError if the installed vLLM lacks something. It needs no server."""
    import vllm

    drift.check("vLLM", vllm.__version__, f"{OLDEST} to {NEWEST}", NEEDS)
