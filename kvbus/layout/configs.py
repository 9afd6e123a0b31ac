"""Reads the shape of a model's KV cache off its Hugging Face configuration."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kvbus import limits
from kvbus.errors import UsageError, describe

# Words in the fields that give a model more than one K and V, or one latent, of equal size a layer.
_OTHER_CACHES = re.compile(
    "mamba|ssm_|state_size|linear_(attn|num|conv)|conv_|lru_|cca_|layer_group_size"
    "|kv_shared|index_head_dim|global_head_dim|is_encoder_decoder|cross_attention|per_layer_config"
)
_LAYER_LISTS = ("layer_types", "block_types", "layers_block_type")
_PLAIN_LAYERS = ("attention", "full_attention", "sliding_attention", "chunked_attention")


def sizes_of(config: Any, dtype: Any) -> dict[str, Any]:
    """The arguments of `KVLayout.attention`, or with `latent_dim` those of `KVLayout.mla`."""
    outer = _fields(config)
    fields = {name: value for name, value in outer.items() if value is not None}
    for part in ("text_config", "attn_config"):
        fields |= {n: v for n, v in (outer.get(part) or {}).items() if v is not None}

    def size(*names: str) -> int:
        if (name := next((name for name in names if name in fields), None)) is None:
            raise UsageError(f"the model's config has no {' or '.join(names)}")
        return limits.integer(f"the config's {name}", fields[name], 1)

    others = [name for name in fields if fields[name] and _OTHER_CACHES.search(name)]
    others += [t for name in _LAYER_LISTS for t in fields.get(name, ()) if t not in _PLAIN_LAYERS]
    if others:
        raise UsageError(f"a model with `{others[0]}` has no plain KV cache; use Buffers for it")
    if not (dtype := dtype or fields.get("dtype") or fields.get("torch_dtype")):
        raise UsageError("the model's config has no dtype, so give one")
    sizes = {
        "layers": size("num_hidden_layers", "n_layer", "n_layers", "num_layers"),
        "dtype": dtype,
    }
    if "kv_lora_rank" in fields:
        return sizes | {"latent_dim": size("kv_lora_rank") + size("qk_rope_head_dim")}
    heads = size("num_attention_heads", "n_head", "n_heads")
    saved_part = "text_config" in outer and not hasattr(config, "to_dict")
    if saved_part and not fields.keys() >= {"head_dim", "num_key_value_heads"}:
        # transformers saves such a part without the values that are its class's defaults.
        raise UsageError("the text_config lacks its heads' sizes; give transformers' own config")
    fields.setdefault("head_dim", size("hidden_size", "n_embd", "d_model") // heads)
    if fields.get("v_head_dim", fields["head_dim"]) != fields["head_dim"]:
        raise UsageError("a model whose K and V differ in size needs Buffers to describe it")
    if fields.get("multi_query") and not fields.get("new_decoder_architecture"):
        fields["num_key_value_heads"] = 1
    fields["heads"] = heads
    kv_heads = size(
        "num_key_value_heads", "num_kv_heads", "kv_n_heads", "multi_query_group_num", "heads"
    )
    return sizes | {"kv_heads": kv_heads, "head_dim": size("kv_channels", "head_dim")}


def _fields(config: Any) -> Mapping[str, Any]:
    if isinstance(config, str | os.PathLike):
        path = Path(config, "config.json") if Path(config).is_dir() else Path(config)
        try:
            config = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise UsageError(f"can't read a model's config at {path}: {describe(error)}") from None
    fields = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(fields, Mapping):
        raise UsageError(f"config must be a model's config, a dict or a path, not {config!r:.80}")
    return fields
