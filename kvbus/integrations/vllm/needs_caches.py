"""The names in vLLM that the connector relies on to find a request's KV, and to name it."""

from __future__ import annotations

from collections.abc import Iterator

from kvbus.integrations.drift import Calls, Defines, Has, Mentions, Need, Passes, Takes, has

_CACHES = "vllm.v1.kv_cache_interface"
_LAYERS = "vllm.model_executor.layers.attention"
_MANAGERS = "vllm.v1.core.single_type_kv_cache_manager"
_GROUP = "host_resident enable_kv_transfer"

_IN_EVERY_RELEASE: list[Need] = [
    Has(f"{_CACHES}:KVCacheConfig", "kv_cache_groups kv_cache_tensors hash_block_size"),
    Has(f"{_CACHES}:KVCacheTensor", "layers"),
    Has(
        f"{_CACHES}:AttentionSpec",
        "num_kv_heads head_size head_size_v num_head_slots state_content_bytes num_states "
        "tokens_per_state max_tp_shards kv_quant_mode",
    ),
    Has(f"{_CACHES}:MambaSpec", "shapes dtypes mamba_type tp_replicated"),
    Has(f"{_CACHES}:KVQuantMode", "NONE is_per_token_head"),
    Has("vllm.config:CacheConfig", "use_replayssm"),
    Has("vllm.config:CompilationConfig", "static_forward_context"),
    Has("vllm.config:ModelConfig", "is_hybrid attention_chunk_size get_sliding_window use_mla"),
    Has(
        "vllm.config:ParallelConfig",
        "rank decode_context_parallel_size prefill_context_parallel_size",
    ),
    Has("vllm.config:SchedulerConfig", "disable_hybrid_kv_cache_manager"),
    Has("vllm.config:SpeculativeConfig", "draft_model_config"),
    Has("vllm.lora.request:LoRARequest", "lora_name lora_int_id lora_path"),
    Defines(f"{_LAYERS}.attention:Attention", "get_attn_backend"),
    Defines(f"{_LAYERS}.mla_attention:MLAAttention", "get_attn_backend"),
    # Without these, two kinds of FP8 would look alike.
    Calls(f"{_LAYERS}.attention", ("kv_cache_dtype",)),
    Calls(f"{_LAYERS}.mla_attention", ("kv_cache_dtype",)),
    Has("vllm.platforms.interface:Platform", "device_name device_type fp8_dtype is_rocm"),
    Has("vllm.model_executor.layers.mamba.abstract:MambaBase", "kv_cache"),
    Has(
        "vllm.v1.request:Request",
        "prompt_token_ids prompt_embeds prompt_is_token_ids _all_token_ids num_prompt_tokens "
        "num_computed_tokens max_tokens mm_features cache_salt lora_request",
    ),
    Takes("vllm.distributed.utils:get_pp_indices", 3),
    Takes("vllm.model_executor.layers.mamba.mamba_utils:is_conv_state_dim_first", 0),
    # Without these, a room would go on naming weights that have been replaced.
    Passes("vllm.lora.worker_manager:WorkerLoRAManager._load_adapter", "lora_request"),
    Mentions("vllm.lora.worker_manager:LRUCacheWorkerLoRAManager.add_adapter", "_load_adapter"),
    Mentions("vllm.model_executor.model_loader.reload.inplace:reload_weights", "model"),
]
_WITH_MANAGER_CONFIGS: list[Need] = [
    Has(
        f"{_CACHES}:KVCacheGroup",
        f"{_GROUP} kv_cache_specs block_size manager_cls manager_config prefix_cacheable",
    ),
    Has(f"{_MANAGERS}:SlidingWindowManager.Params", "sliding_window extra_retained_tokens"),
    Has(f"{_MANAGERS}:ChunkedLocalAttentionManager.Params", "attention_chunk_size"),
    Has("vllm.config:VllmConfig", "num_hash_lookahead_tokens"),
    Has("vllm.v1.request:Request", "skip_reading_external_kv"),
    Takes("vllm.v1.request:Request.truncate_block_hashes", 3),
]
_WITHOUT_THEM: list[Need] = [
    Has(f"{_CACHES}:KVCacheGroupSpec", f"{_GROUP} layer_names kv_cache_spec"),
    Has(f"{_CACHES}:SlidingWindowSpec", "sliding_window extra_retained_tokens prefix_cacheable"),
    Has(f"{_CACHES}:ChunkedLocalAttentionSpec", "attention_chunk_size"),
    Has("vllm.v1.request:Request", "skip_reading_prefix_cache"),
    Takes(f"{_CACHES}:iter_layer_specs", 1),
]


class _OfThisRelease:
    """vLLM is imported only when the check runs, so that its absence is reported like the rest."""

    def missing(self) -> Iterator[str]:
        for need in _WITH_MANAGER_CONFIGS if has(_CACHES, "ManagerConfig") else _WITHOUT_THEM:
            yield from need.missing()


NEEDS: list[Need] = [*_IN_EVERY_RELEASE, _OfThisRelease()]
