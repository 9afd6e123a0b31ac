"""All that later turns, migration and resuming rely on in vLLM, beyond a hand-off.

Only a `kv_both` server checks it. If something is missing, it serves without these features.
"""

from __future__ import annotations

from kvbus import UsageError
from kvbus.integrations import drift
from kvbus.integrations.drift import Calls, Defines, Has, Mentions, Need, Takes
from kvbus.integrations.vllm.needs import NEWEST, OLDEST

_SCHEDULER = "vllm.v1.core.sched.scheduler:Scheduler"
_MANAGER = "vllm.v1.core.kv_cache_manager:KVCacheManager"
_POOL = "vllm.v1.core.block_pool:BlockPool"
_OUTPUTS = "vllm.v1.engine.output_processor"
_ENGINE = "vllm.v1.engine.async_llm"

_IN_A_CORE: list[Need] = [
    Has("vllm.v1.engine.core:EngineCore", "request_block_hasher"),
    Has("vllm.config:CacheConfig", "enable_prefix_caching"),
    Has("vllm.config:VllmConfig", "aux_output_config watermark_config"),
    Has("vllm.config.aux_output:AuxOutputConfig", "enable_return_routed_experts"),
    Has("vllm.config:ModelConfig", "return_sampling_mask"),
    Has(_SCHEDULER, "kv_cache_manager recompute_kv_load_failures"),
    Takes(f"{_SCHEDULER}._handle_failed_recving", 2),
    Mentions(f"{_SCHEDULER}._handle_failed_recving", "recompute_kv_load_failures"),
    Mentions(f"{_SCHEDULER}.update_from_output", "_handle_failed_recving"),
    Mentions(f"{_SCHEDULER}._update_from_kv_xfer_finished", "update_connector_output"),
    Takes(f"{_MANAGER}.get_computed_blocks", 2),
    Takes(f"{_MANAGER}.get_blocks", 2),
    Has("vllm.v1.core.kv_cache_manager:KVCacheBlocks", "blocks"),
    Has("vllm.v1.core.kv_cache_utils:KVCacheBlock", "block_id"),
    Takes(f"{_POOL}.touch", 2),
    Takes(f"{_POOL}.free_blocks", 2),
    Has("vllm.v1.core.sched.output:SchedulerOutput", "num_scheduled_tokens"),
    Has("vllm.v1.outputs:KVConnectorOutput", "finished_sending"),
    Takes("vllm.v1.request:Request.__init__", 5, "lora_request cache_salt block_hasher"),
    Has(
        "vllm.v1.request:Request",
        "all_token_ids num_tokens num_output_tokens num_computed_tokens num_in_flight_tokens",
    ),
    Has("vllm.v1.request:RequestStatus", "RUNNING"),
]

_IN_THE_API_SERVER: list[Need] = [
    Defines(f"{_ENGINE}:AsyncLLM", "generate shutdown check_admission"),
    Calls(_ENGINE, ("output_processor", "add_request")),
    Calls("vllm.entrypoints.launchers.launcher", ("run_in_executor", "shutdown")),
    Has("vllm.exceptions", "VLLMValidationError GenerationError"),
    Has("vllm.inputs.engine:TokensInput", "type prompt_token_ids cache_salt"),
    Has("vllm.sampling_params:RequestOutputKind", "CUMULATIVE DELTA"),
    Has(
        "vllm.sampling_params:SamplingParams",
        "__struct_fields__ extra_args max_tokens min_tokens output_kind seed temperature",
    ),
    Has("vllm.v1.engine:EngineCoreRequest", "request_id prompt_token_ids sampling_params"),
    Has(f"{_OUTPUTS}:OutputProcessor", "add_request request_states"),
    Has(f"{_OUTPUTS}:RequestState", "detokenizer output_kind stream_interval sent_tokens_offset"),
    Has(f"{_OUTPUTS}:RequestState", "remote_prefill_cached_tokens"),
    Takes(f"{_OUTPUTS}:RequestState.make_request_output", 5),
    Takes("vllm.v1.engine.detokenizer:IncrementalDetokenizer.update", 3),
    Takes("vllm.outputs:RequestOutput.__init__", 7, "num_cached_tokens kv_transfer_params"),
    Has(
        "vllm.outputs:RequestOutput", "outputs finished num_cached_tokens num_cache_creation_tokens"
    ),
    Takes("vllm.outputs:CompletionOutput.__init__", 6, "finish_reason"),
    Has("vllm.outputs:CompletionOutput", "token_ids"),
]

NEEDS = [*_IN_A_CORE, *_IN_THE_API_SERVER]


def lacking() -> str | None:
    """What the installed vLLM lacks, as a sentence's end, or None."""
    import vllm

    try:
        drift.check("vLLM", vllm.__version__, f"{OLDEST} to {NEWEST}", NEEDS)
    except UsageError as error:
        return str(error).removeprefix("kvbus can't run in ")
    return None
