"""Keeps a LoRA from the cached prefixes of an earlier one of its name.

vLLM hashes a LoRA's blocks by its name and path, and neither changes when a trainer writes a new
step to the same folder. So from a name's second load on, the hashes also say which load it was.
"""

from __future__ import annotations

import functools
from typing import Any

from vllm.v1.core import kv_cache_utils

# By name: the id of the latest load, and how many came before it.
_loads: dict[str, tuple[int, int]] = {}


def count_load(request: Any) -> bool:
    """Whether it replaces an earlier LoRA of its name."""
    name, lora_id = request.lora_name, request.lora_int_id
    if name not in _loads:
        _loads[name] = lora_id, 0
    elif lora_id != _loads[name][0] or request.load_inplace:  # else it is loaded, or was evicted
        _loads[name] = lora_id, _loads[name][1] + 1
        _hash_each_load_apart()
        return True
    return False


@functools.cache
def _hash_each_load_apart() -> None:
    keys_of = kv_cache_utils._gen_lora_extra_hash_keys

    @functools.wraps(keys_of)
    def keys_with_load(request: Any) -> Any:
        keys, lora = keys_of(request), request.lora_request
        if lora and (earlier := _loads.get(lora.lora_name, (0, 0))[1]):
            return [(*key, lora.lora_int_id, earlier) for key in keys]
        return keys

    kv_cache_utils._gen_lora_extra_hash_keys = keys_with_load
