"""Every name and signature of SGLang's that the adapter relies on, and the check of them.

It imports none of the adapter's modules that use them, so it runs with any release of SGLang.
"""

from __future__ import annotations

import ast
import functools
import importlib
import inspect
from collections.abc import Iterator
from dataclasses import dataclass

import sglang

from kvbus.integrations import drift
from kvbus.integrations.drift import Has, Mentions, Need, Passes, Takes
from kvbus.integrations.sglang.agent import needs as agent_needs
from kvbus.integrations.sglang.versions import (
    MEDIA_IDS,
    REQUESTS,
    SALT,
    SHARDING,
    SINCE_1_0,
    SUPPORTED,
    WAIT_EVENT,
)

_BASE = "sglang.srt.disaggregation.base.conn"
_COMMON = "sglang.srt.disaggregation.common.conn"
_UTILS = "sglang.srt.disaggregation.utils"
_PREFILL = "sglang.srt.disaggregation.prefill"
_DECODE = "sglang.srt.disaggregation.decode"
_ROLES = "sglang.srt.disaggregation.role_switch"
_SCHEDULER = "sglang.srt.managers.scheduler"
_PP = "sglang.srt.managers.scheduler_pp_mixin"
_UPDATER = "sglang.srt.managers.scheduler_components.weight_updater:SchedulerWeightUpdaterManager"
_LORAS = "sglang.srt.lora.lora_manager:LoRAManager"
_CONTEXT = "sglang.srt.runtime_context"
_FLAGS = "sglang.srt.arg_groups.fields"
_CACHES = "sglang.srt.mem_cache.memory_pool"
_V4 = "sglang.srt.mem_cache.deepseek_v4_memory_pool"


def check() -> None:
    """Raise UsageError, in one sentence, if the installed SGLang lacks anything listed here."""
    drift.check("SGLang", sglang.__version__, SUPPORTED, NEEDS)


def check_plugin() -> None:
    """Check only what it takes to offer kvbus as a backend. That imports little of SGLang."""
    drift.check("SGLang", sglang.__version__, SUPPORTED, PLUGIN)


@dataclass(frozen=True)
class UsesOnly:
    """Of the adapter's object that it calls `holder`, `module` uses no attribute but these.

    The interface is far wider than SGLang's base classes say. A new attribute that SGLang reads
    would end a scheduler in mid-service, and one that it sets would go unheeded.
    """

    module: str
    holder: str
    attributes: str

    def missing(self) -> Iterator[str]:
        yield from Has(self.module).missing()
        known = self.attributes.split()
        source = inspect.getsource(importlib.import_module(self.module))
        for owner, attribute in _accesses(source):
            if owner.endswith(self.holder) and attribute not in known:
                yield f"a {self.holder} without the new attribute {attribute}"


@functools.cache
def _accesses(source: str) -> list[tuple[str, str]]:
    """Each `owner.attribute` in a module's code."""
    nodes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute)]
    pairs = ((getattr(n.value, "attr", None) or getattr(n.value, "id", ""), n.attr) for n in nodes)
    return list(dict.fromkeys(pairs))


PLUGIN: list[Need] = [
    Has("sglang.srt.plugins.hook_registry:HookType", "AROUND"),
    Takes("sglang.srt.plugins.hook_registry:HookRegistry.register", 3),
    Takes("sglang.srt.server_args:add_disagg_transfer_backend_choices", 1),
    Has(f"{_UTILS}:TransferBackend"),
    Passes(f"{_UTILS}:get_kv_class", "transfer_backend class_type"),
]

# What the schedulers use of the adapter's objects.
SENDER = f"""
    abort bootstrap_room clear failure_exception get_max_transfer_tokens get_transfer_metric init
    kv_mgr poll pop_decode_prefix_len send should_send_kv_chunk {WAIT_EVENT}
"""
RECEIVER = """
    abort abort_notified bootstrap_infos clear ensure_abort_notified failure_exception init kv_mgr
    poll require_staging send_metadata
"""
MANAGER = """
    clear_deferred_abort_state deferred_bootstrap enable_all_cp_ranks_for_transfer
    enable_deferred_decode_kv_release is_abort_release_safe is_hybrid_mla_backend kv_args
    kv_shard_size prefill_info_table should_verify_kv_checksum submit_prefill_recompute
    supports_deferred_decode_kv_release supports_host_destination
"""
# What they use only behind a `hasattr`, for their own backends, or for a feature that is refused.
_UNREACHED = """
    _ensure_prefill_recompute_executor _staging_handler conclude_state decode_pulls_last_pp_stage
    deregister_buffer_to_engine has_parallel_info is_abort_release_safe mark_prefill_complete
    register_buffer_to_engine send_counts set_draft_kv_tensors set_kv_buffer_tensors
    supports_host_destination transfer_infos try_ensure_parallel_info
"""
_SEND = "kv_indices state_indices num_kv_tokens indices_event send_aux"

_INTERFACE: list[Need] = [
    Has(f"{_UTILS}:KVClassType", "KVARGS MANAGER SENDER RECEIVER BOOTSTRAP_SERVER"),
    Has(f"{_BASE}:KVPoll", "Failed Bootstrapping WaitingForInput Transferring Success"),
    Takes(f"{_BASE}:KVTransferMetric", 0, "transfer_latency_s transfer_total_bytes"),
    Takes(f"{_COMMON}:KVTransferError.__init__", 3, "is_from_another_rank"),
    Has(
        f"{_BASE}:KVArgs",
        """kv_data_ptrs kv_data_lens kv_item_lens state_types state_data_ptrs state_data_lens
        state_item_lens page_size pp_rank system_dp_rank ib_device gpu_id is_hybrid_mla_backend""",
    ),
    Has(
        f"{_BASE}:StateType",
        "MAMBA SWA DSA SWA_RING DSV4_REQUEST_STATE REQUEST_ROW BLOCK_SCALE BLOCK_SCALE_SWA",
    ),
    Passes(f"{_BASE}:BaseKVBootstrapServer.__init__", "host port"),
    Passes(
        f"{_BASE}:BaseKVManager.__init__", "args disaggregation_mode server_args is_mla_backend"
    ),
    Passes(f"{_COMMON}:CommonKVManager.is_abort_release_safe", "bootstrap_room required_acks"),
    Passes(f"{_COMMON}:CommonKVManager.clear_deferred_abort_state", "bootstrap_room"),
    Passes(f"{_COMMON}:CommonKVManager.submit_prefill_recompute", "kv_receiver payload"),
    Passes(
        f"{_BASE}:BaseKVSender.__init__",
        "mgr bootstrap_addr bootstrap_room req_has_disagg_prefill_dp_rank",
    ),
    Passes(f"{_BASE}:BaseKVSender.init", "num_kv_indices aux_index"),
    Passes(f"{_BASE}:BaseKVSender.send", _SEND),
    # The base class leaves out keywords that the scheduler passes, and Mooncake's has them all.
    Passes("sglang.srt.disaggregation.mooncake.conn:MooncakeKVSender.send", _SEND),
    Passes(f"{_BASE}:BaseKVReceiver.__init__", "mgr bootstrap_addr bootstrap_room"),
    Passes(f"{_BASE}:BaseKVReceiver.init", "prefill_dp_rank"),
    Passes(
        f"{_BASE}:BaseKVReceiver.send_metadata",  # `destination` is for a refused feature
        "kv_indices aux_index state_indices decode_prefix_len destination",
    ),
    Passes(f"{_COMMON}:CommonKVReceiver.ensure_abort_notified", "force_arm"),
    Mentions(_PREFILL, f"{WAIT_EVENT} supports_host_tensor_indices indices_event"),
    Mentions(_DECODE, "decode_prefix_len is_abort_release_safe dp_size"),
    Mentions(_UTILS, "poll_pp_consensus"),
    Mentions(_ROLES, "supports_role_switch teardown init_disaggregation"),
    *(
        [Mentions(_UTILS, "poll_pp_release failed_by_requested_abort"), Mentions(_PP, WAIT_EVENT)]
        if SINCE_1_0
        else [Mentions(_PREFILL, "should_send_kv_chunk")]
    ),
    *(UsesOnly(module, "sender", SENDER + _UNREACHED) for module in (_PREFILL, _PP)),
    UsesOnly(_SCHEDULER, "kv_sender", SENDER + _UNREACHED),
    UsesOnly(_ROLES, "km", "supports_role_switch teardown"),
    UsesOnly(_DECODE, "receiver", RECEIVER + _UNREACHED),
    *(
        UsesOnly(module, holder, MANAGER + _UNREACHED)
        for module in (_PREFILL, _DECODE, _PP)
        for holder in ("kv_manager", "kv_mgr")
    ),
]

_QUEUE = "scheduler metadata_buffers token_to_kv_pool draft_token_to_kv_pool"
_HOOKS: list[Need] = [
    Has(f"{_PREFILL}:PrefillBootstrapQueue", _QUEUE),
    Passes(f"{_PREFILL}:PrefillBootstrapQueue._init_kv_manager", ""),
    Passes(f"{_PREFILL}:PrefillBootstrapQueue.create_sender", "req num_kv_heads"),
    Mentions(f"{_PREFILL}:PrefillBootstrapQueue", "_init_kv_manager create_sender"),
    Has(f"{_DECODE}:DecodePreallocQueue", _QUEUE),
    Has(f"{_DECODE}:DecodeRequest", "kv_receiver req"),
    Passes(f"{_DECODE}:DecodePreallocQueue._init_kv_manager", ""),
    Passes(f"{_DECODE}:DecodePreallocQueue._create_receiver_and_enqueue", "req is_rebootstrap"),
    Takes(f"{_DECODE}:DecodePreallocQueue._pre_alloc", 2),
    Has(f"{_DECODE}:DecodeTransferQueue"),
    Passes(f"{_DECODE}:DecodeTransferQueue._commit_transfer_to_req", "decode_req"),
    Mentions(f"{_DECODE}:DecodeTransferQueue", "_commit_transfer_to_req already_computed"),
    Mentions(
        f"{_DECODE}:DecodePreallocQueue", "_init_kv_manager _create_receiver_and_enqueue _pre_alloc"
    ),
    Has(f"{_SCHEDULER}:Scheduler", "tp_worker req_to_token_pool forward_stream device_module"),
    Mentions(f"{_SCHEDULER}:Scheduler.init_disaggregation", "TransferBackend"),
    Has(
        f"{REQUESTS}:Req",
        f"""origin_input_ids lora_id multimodal_inputs input_embeds {SALT} bootstrap_room
        rid disagg_kv_sender already_computed""",
    ),
    Mentions(f"{REQUESTS}:Req.build_rebootstrap_payload", "input_ids rid bootstrap_host"),
    Has(MEDIA_IDS, "MM_PAD_SHIFT_VALUE"),
    Has(f"{_UTILS}:MetadataBuffers", "get_buf_infos output_hidden_states bootstrap_room"),
    Has(
        "sglang.srt.model_executor.model_runner:ModelRunner",
        "lora_manager model_config weight_updater",
    ),
    Has(_LORAS, "lora_refs"),
    Passes(f"{_LORAS}.load_lora_adapter", "lora_ref"),
    Passes(
        f"{_LORAS}.load_lora_adapter_from_tensors",
        "lora_ref tensors config_dict added_tokens_config",
    ),
    Has("sglang.srt.lora.lora_registry:LoRARef", "lora_id lora_name lora_path"),
    Has("sglang.srt.managers.io_struct:LoRAUpdateOutput", "success"),
    Mentions(_UPDATER, "weight_updater update_weights_from_disk"),
    Passes(
        "sglang.srt.model_executor.model_runner_components.weight_updater:"
        "WeightUpdater.update_weights_from_disk",
        "model_path load_format weight_name_filter recapture_cuda_graph",
    ),
]

_SETTINGS: list[Need] = [
    Has(_CONTEXT, "get_disagg get_exec get_memory get_parallel get_serving process_model_config"),
    Has(
        f"{_FLAGS}.parallel:Parallel",
        f"""attn_tp_rank attn_tp_size attn_cp_rank attn_cp_size attn_dp_rank attn_dp_size
        attn_dcp_size num_dp_ranks pp_size nnodes world_group enable_cp_tp_group_sharing
        {" ".join(SHARDING)}""",
    ),
    Has(
        f"{_FLAGS}.disagg:Disagg",
        """disaggregation_bootstrap_port disaggregation_decode_host_receive_threshold
        enable_pd_role_switch language_only disaggregation_decode_enable_radix_cache""",
    ),
    Has(f"{_FLAGS}.serving:Serving", "host port served_model_name"),
    Has(f"{_FLAGS}.memory:Memory", "enable_hisparse disable_radix_cache"),
    Has(f"{_FLAGS}.exec_:ExecFeatures", "enable_memory_saver"),
    Has(
        "sglang.srt.environ:envs",
        """SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT SGLANG_DISAGGREGATION_WAITING_TIMEOUT
        SGLANG_DISAGGREGATION_HEARTBEAT_INTERVAL SGLANG_DISAGGREGATION_HEARTBEAT_MAX_FAILURE
        SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE
        SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE_TIMEOUT
        SGLANG_MORI_QP_PER_TRANSFER SGLANG_MORI_POST_BATCH_SIZE SGLANG_MORI_NUM_WORKERS
        SGLANG_MORI_SEND_AUX_RDMA SGLANG_MORI_TRANSFER_SHARDS SGLANG_MORI_WAIT_POLL_MS
        SGLANG_MORI_TRANSFER_TIMEOUT_MS SGLANG_MOONCAKE_CUSTOM_MEM_POOL
        SGLANG_MM_SKIP_COMPUTE_HASH""",
    ),
    Has(
        "sglang.srt.configs.model_config:ModelConfig",
        """model_path num_hidden_layers num_attention_layers hf_text_config get_total_num_kv_heads
        get_swa_num_kv_heads""",
    ),
    Has("sglang.srt.utils.network:NetworkAddress", "to_host_port_str to_url"),
    Takes("sglang.srt.distributed.utils:get_pp_indices", 3),
    Takes(
        "sglang.srt.distributed.device_communicators.mooncake_transfer_engine:"
        "get_ib_devices_for_gpu",
        2,
    ),
]

_CACHE = "dtype device page_size layer_num start_layer get_contiguous_buf_infos"
_POOLS: list[Need] = [
    Has(
        f"{_CACHES}:MHATokenToKVPool",
        f"""{_CACHE} head_num head_dim kv_cache_layout k_buffer v_buffer k_scale_buffer
        v_scale_buffer native_k_scale_buffer native_v_scale_buffer is_quantized_kv_cache
        quant_method""",
    ),
    Mentions(f"{_CACHES}:MHATokenToKVPoolMXFP8", "k_scale_buffer v_scale_buffer"),
    Has("sglang.srt.layers.quantization.fp4_kv_cache_quant_method:KVCacheQuantMethodBase", "name"),
    Has(f"{_CACHES}:MLATokenToKVPool", f"{_CACHE} kv_buffer kv_cache_dim"),
    Mentions(f"{_CACHES}:MLATokenToKVPoolFP4", "kv_scale_buffer"),
    Has(f"{_CACHES}:DSATokenToKVPool", "index_key_cache get_state_buf_infos"),
    Has("sglang.srt.mem_cache.index_key_cache:IndexKeyCache", "buffer"),
    Has(f"{_CACHES}:HybridLinearKVPool", "full_kv_pool full_attention_layer_id_mapping mamba_pool"),
    Has(f"{_CACHES}:MambaPool", "_iter_transfer_state_entries conv_shard_groups"),
    Has(
        "sglang.srt.mem_cache.swa_memory_pool:SWAKVPool", "full_kv_pool swa_kv_pool layers_mapping"
    ),
    Has(
        f"{_V4}:DeepSeekV4TokenToKVPool",
        """_stage_start _stage_end compression_ratios sources_by_ratio pd_kv_layout kv_pools
        index_pools unified_kv_pool request_window swa_kv_pool swa_valid_from compress_state_pools
        indexer_compress_state_pools qk_nope_head_dim qk_rope_head_dim""",
    ),
    Has(f"{_V4}:DeepSeekV4UnifiedKVPool", "kv_buffer kv_buffer_rope"),
    Has(f"{_V4}:DeepSeekV4SingleKVPool", "kv_buffer"),
    Has(
        f"{_V4}:DeepSeekV4IndexerPool",
        "contiguous_page_row_buffers use_fp4_indexer uses_aiter_fp4_layout index_k_page8",
    ),
    Mentions(
        f"{_V4}:DeepSeekV4TokenToKVPool.get_state_buf_infos", "state kv_score_buffer kv_score"
    ),
    Has("sglang.srt.mem_cache.deepseek_v4_compress_state:CompressStatePool", "ratio ring_size"),
]

NEEDS = [*PLUGIN, *_INTERFACE, *_HOOKS, *_SETTINGS, *_POOLS, *agent_needs.NEEDS]
