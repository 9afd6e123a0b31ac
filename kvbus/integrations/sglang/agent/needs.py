"""Every name of SGLang's that the agent relies on. The adapter's own list includes these."""

from __future__ import annotations

from kvbus.integrations.drift import Has, Mentions, Need, Passes, Takes

_MANAGERS = "sglang.srt.managers"
_REQUESTS = f"{_MANAGERS}.io_struct"
_FRONT = f"{_MANAGERS}.tokenizer_manager:TokenizerManager"
_SCHEDULER = f"{_MANAGERS}.scheduler:Scheduler"
_PARTS = f"{_MANAGERS}.scheduler_components"
_RUNNER = "sglang.srt.model_executor.model_runner_components"
_FLAGS = "sglang.srt.arg_groups.fields"
_OPENAI = "sglang.srt.entrypoints.openai"
_LABELS = "weight_version flush_cache"

_FIELDS = {
    "UpdateWeightFromDiskReqInput": f"model_path load_format {_LABELS}",
    "UpdateWeightsFromTensorReqInput": _LABELS,
    "UpdateWeightsFromDistributedReqInput": f"names dtypes shapes group_name {_LABELS}",
    "UpdateWeightsFromIPCReqInput": f"zmq_handles {_LABELS}",
    "BeginWeightUpdateReqInput": "",
    "EndWeightUpdateReqInput": "",
    "UpdateWeightVersionReqInput": "new_version",
    "InitWeightsUpdateGroupReqInput": (
        "master_address master_port rank_offset world_size group_name backend"
    ),
    "DestroyWeightsUpdateGroupReqInput": "group_name",
    "CheckWeightsReqInput": "action",
    "CheckWeightsReqOutput": "success message payload",
    "ChecksumInfo": "per_gpu_checksum",
    "GetWeightsByNameReqInput": "name truncate_size",
    "ReleaseMemoryOccupationReqInput": "tags",
    "ResumeMemoryOccupationReqInput": "tags",
    "FlushCacheReqInput": "timeout_s",
    "SlowDownReqInput": "forward_sleep_time",
    "SetInternalStateReq": "server_args",
    "ProfileReq": """profile_id output_dir start_step num_steps activities with_stack record_shapes
        profile_by_stage merge_profiles profile_prefix""",
    "LoadLoRAAdapterReqInput": "lora_name lora_path pinned",
    "UnloadLoRAAdapterReqInput": "lora_name",
    "LoRAUpdateOutput": "success error_message",
    "OpenSessionReqInput": "capacity_of_str_len session_id streaming timeout",
    "CloseSessionReqInput": "session_id",
    "DumperControlReqInput": "method body",
    "DumperControlReqOutput": "success response error",
    "GenerateReqInput": "bootstrap_room",
    "TokenizedGenerateReqInput": "extra_key input_ids sampling_params stream require_reasoning",
    "PdRoleSwitchReqInput": "new_role decode_cuda_graph_memory_gb",
    "PdRoleSwitchReqOutput": "success message safe_to_restore",
    "BatchTokenizedGenerateReqInput": "batch",
}

_STREAMS: list[Need] = [
    *(
        need
        for layer in (
            f"{_OPENAI}.serving_chat:OpenAIServingChat",
            f"{_OPENAI}.serving_completions:OpenAIServingCompletion",
        )
        for need in (
            Has(layer, "create_error_response"),
            Passes(f"{layer}.handle_request", "request raw_request"),
            Mentions(layer, "generate_request meta_info"),
        )
    ),
    Has(_FRONT, "tokenizer incremental_streaming_output max_req_input_len"),
    Passes(f"{_FRONT}.generate_request", "obj request"),
    Passes(f"{_FRONT}._tokenize_one_request", "obj"),
    Mentions(f"{_FRONT}.generate_request", "_tokenize_one_request"),
    Mentions(
        _FRONT,
        """meta_info text output_ids prompt_token_ids id finish_reason prompt_tokens
        completion_tokens reasoning_tokens cached_tokens""",
    ),
    Has("sglang.srt.sampling.sampling_params:SamplingParams", "max_new_tokens min_new_tokens"),
    Mentions(f"{_PARTS}.output_streamer", "check_match_stop_str_prefix"),
    Has("sglang.srt.configs.model_config:ModelConfig", "vocab_size think_end_ids"),
    Has(_SCHEDULER, "model_config"),
    Has(f"{_FLAGS}.serving:Serving", "reasoning_parser tool_call_parser enable_strict_thinking"),
]

NEEDS: list[Need] = [
    *_STREAMS,
    Passes(f"{_FRONT}.pd_role_switch", "obj request"),
    *(Has(f"{_REQUESTS}:{name}", fields) for name, fields in _FIELDS.items()),
    Has(_MANAGERS, "io_struct"),
    Has(_REQUESTS, "BaseReq hook_custom_types wrap_as_pickle"),
    Has(
        _FRONT,
        """_result_dispatcher _async_dispatch_to_scheduler auto_create_handle_loop rid_to_state
        load_snapshot_reader is_pause gracefully_exit server_status served_model_name model_config
        initial_weights_loaded lora_registry lora_ref_cache pending_lora_unloads get_loads
        get_internal_state set_internal_state abort_request slow_down start_profile stop_profile
        release_memory_occupation resume_memory_occupation update_weights_from_disk
        update_weights_from_tensor update_weights_from_distributed update_weights_from_ipc
        begin_weight_update end_weight_update update_weight_version init_weights_update_group
        destroy_weights_update_group check_weights get_weights_by_name load_lora_adapter
        load_lora_adapter_from_tensors unload_lora_adapter open_session close_session
        detach_hicache_storage start_expert_distribution_record
        stop_expert_distribution_record dump_expert_distribution_record dumper_control""",
    ),
    Takes(
        f"{_FRONT}.attach_hicache_storage",
        1,
        """hicache_storage_backend hicache_storage_backend_extra_config_json
        hicache_storage_prefetch_policy hicache_write_policy""",
    ),
    Mentions(f"{_FRONT}.flush_cache", "flush_cache_communicator"),
    Has(f"{_MANAGERS}.tokenizer_manager:ServerStatus", "Up Starting UnHealthy"),
    Has(f"{_MANAGERS}.load_snapshot:LoadSnapshot", "dp_rank num_waiting_reqs token_usage to_dict"),
    Has("sglang.srt.lora.lora_registry:LoRARegistry", "get_all_adapters"),
    Has("sglang.srt.constants", "HEALTH_CHECK_RID_PREFIX"),
    Has(
        _SCHEDULER,
        """_request_dispatcher weight_updater session_controller profiler_manager
        enable_hicache_storage enable_lmcache tree_cache record_weight_version_change""",
    ),
    Mentions(f"{_SCHEDULER}.clear_hicache_storage_wrapped", "clear_storage_backend"),
    Passes(f"{_SCHEDULER}.init_request_dispatcher", ""),
    Takes(f"{_SCHEDULER}.flush_cache", 1, "empty_cache"),
    Mentions(
        f"{_PARTS}.weight_updater:SchedulerWeightUpdaterManager",
        "record_weight_version_change check_weights",
    ),
    Has(
        f"{_PARTS}.profiler_manager:SchedulerProfilerManager",
        """profile_in_progress profile_id profile_by_stage profiler_start_forward_ct
        profiler_target_forward_ct""",
    ),
    Has(_RUNNER, "weight_updater"),
    Takes(f"{_RUNNER}.weight_updater:_unsupported_derived_weight_cache_error", 1),
    Takes(f"{_RUNNER}.weight_updater:WeightUpdater.begin_weight_update", 1),
    Takes(f"{_RUNNER}.weight_updater:WeightUpdater.end_weight_update", 1, "run_post_load"),
    Takes("sglang.srt.model_loader.loader:post_load_weights", 1),
    Takes("sglang.srt.model_loader.loader:PreshardedModelLoader._rebind_parameter_aliases", 1),
    Has("sglang.srt.configs.model_config:ModelConfig", "num_hidden_layers"),
    Has(
        "sglang.srt.layers.quantization.base_config:QuantizeMethodBase",
        "restore_weights_before_loading",
    ),
    Has("sglang.srt.runtime_context", "get_device get_lora get_model"),
    Has(f"{_FLAGS}.parallel:Parallel", "dp_size dp_rank tp_size moe_ep_size"),
    Has(f"{_FLAGS}.serving:Serving", "tokenizer_worker_num ssl_certfile"),
    Has(f"{_FLAGS}.model:Model", "weight_cache_mode"),
    Has(f"{_FLAGS}.exec_:ExecFeatures", "enable_weights_cpu_backup"),
    Has(
        f"{_FLAGS}.exec_:ExecMoe",
        """enable_eplb init_expert_location moe_runner_backend moe_a2a_backend
        expert_distribution_recorder_mode""",
    ),
    Has(
        "sglang.srt.environ:envs",
        """SGLANG_RUST_SERVER SGLANG_PROFILE_V2 SGLANG_TORCH_PROFILER_DIR
        SGLANG_EXPERT_DISTRIBUTION_RECORDER_DIR""",
    ),
]
