"""What differs between the vLLM releases that the connector supports.

Up to 0.32, the class of a layer's spec says which of a request's blocks vLLM keeps. In 0.35 a
spec only describes bytes, and the group's manager says that.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from vllm.v1 import kv_cache_interface
from vllm.v1.request import Request

HAS_MANAGER_CONFIGS = hasattr(kv_cache_interface, "ManagerConfig")


class Policy(NamedTuple):
    """How vLLM allocates a group's blocks: the name of the class that decides, and its settings."""

    name: str
    settings: Any


def specs_of(group: Any) -> dict[str, Any]:
    """The spec of each of a KV cache group's layers on this PP stage, by name."""
    if HAS_MANAGER_CONFIGS:
        return dict(group.kv_cache_specs)
    own = getattr(group.kv_cache_spec, "kv_cache_specs", {})
    return {name: own.get(name, group.kv_cache_spec) for name in group.layer_names}


def block_size_of(group: Any) -> int:
    return int((group if HAS_MANAGER_CONFIGS else group.kv_cache_spec).block_size)


def policies_of(group: Any) -> list[Policy]:
    if HAS_MANAGER_CONFIGS:
        return [Policy(group.manager_cls.__name__, group.manager_config.params)]
    specs = kv_cache_interface.iter_layer_specs(group.kv_cache_spec)
    return [Policy(type(spec).__name__, spec) for spec in specs]


def is_prefix_cacheable(group: Any) -> bool:
    return bool((group if HAS_MANAGER_CONFIGS else group.kv_cache_spec).prefix_cacheable)


def reads_cached_kv(request: Request) -> bool:
    """False for a request that needs its whole prompt computed, as for prompt log-probs."""
    if HAS_MANAGER_CONFIGS:
        return not request.skip_reading_external_kv
    return not request.skip_reading_prefix_cache


def forget_stale_hashes(request: Request, config: Any, plan: Any) -> None:
    """After a prompt was shortened. 0.32 never reads a hash of tokens that it did not compute."""
    if HAS_MANAGER_CONFIGS:
        request.truncate_block_hashes(plan.hash_block_size, config.num_hash_lookahead_tokens)
