"""vLLM's own configuration for two tiny models that have no weights."""

import functools
import json
import tempfile
from pathlib import Path

from vllm import ModelRegistry
from vllm.config import (
    CacheConfig,
    KVTransferConfig,
    ModelConfig,
    ParallelConfig,
    SchedulerConfig,
    VllmConfig,
)
from vllm.model_executor.models.deepseek_v2 import DeepseekV2ForCausalLM
from vllm.model_executor.models.llama import LlamaForCausalLM

from tests.engines.vllm.deployment import KVBUS

LAYERS = 5
_COMMON = {"num_hidden_layers": LAYERS, "num_attention_heads": 8, "hidden_size": 256}
_MODELS = {
    "gqa": (LlamaForCausalLM, {"model_type": "llama", "num_key_value_heads": 4, "head_dim": 32}),
    "mla": (
        DeepseekV2ForCausalLM,
        {"model_type": "deepseek_v2", "kv_lora_rank": 64, "qk_rope_head_dim": 16},
    ),
}


def vllm_config(shape, kv_role, **transfer):
    config = VllmConfig(
        model_config=model_config(shape.model),
        parallel_config=ParallelConfig(
            tensor_parallel_size=shape.tp, pipeline_parallel_size=shape.pp
        ),
        scheduler_config=SchedulerConfig(
            max_model_len=256, is_encoder_decoder=False, max_num_seqs=8, async_scheduling=False
        ),
        cache_config=CacheConfig(),
        kv_transfer_config=KVTransferConfig(**{**KVBUS, "kv_role": kv_role, **transfer}),
    )
    # Set afterwards, because the CPU platform overrules what only a GPU can do.
    config.parallel_config.prefill_context_parallel_size = shape.cp
    config.scheduler_config.disable_hybrid_kv_cache_manager = not shape.hybrid_manager
    cache = config.cache_config
    cache.block_size, cache.kv_cache_layout = shape.block_size, shape.layout
    cache.num_gpu_blocks = cache.num_gpu_blocks_override = shape.blocks
    cache.enable_prefix_caching = shape.prefix_caching
    if shape.has_state and shape.prefix_caching:
        cache.mamba_cache_mode, cache.mamba_block_size = "align", shape.block_size
    return config


@functools.cache
def model_config(model):
    model_class, fields = _MODELS[model]
    # Given the class, vLLM starts no process to inspect it.
    ModelRegistry.register_model(model_class.__name__, model_class)
    with tempfile.TemporaryDirectory() as folder:
        fields = {"architectures": [model_class.__name__], **_COMMON, **fields}
        Path(folder, "config.json").write_text(json.dumps(fields))
        return ModelConfig(
            folder,
            served_model_name=model,
            dtype="float32",
            max_model_len=256,
            skip_tokenizer_init=True,
            enforce_eager=True,
        )
