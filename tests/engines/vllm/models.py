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


def vllm_config(model, kv_role, *, tp, pp, block_size, layout, **transfer):
    config = VllmConfig(
        model_config=_model_config(model),
        parallel_config=ParallelConfig(tensor_parallel_size=tp, pipeline_parallel_size=pp),
        scheduler_config=SchedulerConfig(
            max_model_len=256, is_encoder_decoder=False, max_num_seqs=8, async_scheduling=False
        ),
        cache_config=CacheConfig(),
        kv_transfer_config=KVTransferConfig(**KVBUS, kv_role=kv_role, **transfer),
    )
    # Set afterwards, because the CPU platform overrules what only a GPU can do.
    config.cache_config.block_size = block_size
    config.cache_config.kv_cache_layout = layout
    config.cache_config.enable_prefix_caching = True
    return config


@functools.cache
def _model_config(model):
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
