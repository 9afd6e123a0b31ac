"""vLLM's KV cache groups: which blocks each keeps for a request, and which of them move.

The layers of a group share one list of blocks. A plain model has one group. vLLM's hybrid manager
makes several, so that a layer with a window or a recurrent state can let go of earlier blocks.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

from kvbus import UsageError, page_count
from kvbus.integrations.vllm import versions
from kvbus.integrations.vllm.config import unsupported

NULL_BLOCK = 0  # stands in a request's list for each block that vLLM has let go of


class Keeps(Enum):
    """What of a prompt a group holds."""

    ALL = "full"
    WINDOW = "window"
    CHUNK = "chunk"
    STATE = "state"


# Exact classes, since a subclass may drop other blocks, or hold something else in them.
_KEEPS = {
    "FullAttentionManager": Keeps.ALL,
    "FullAttentionSpec": Keeps.ALL,
    "MLAAttentionSpec": Keeps.ALL,
    "SlidingWindowManager": Keeps.WINDOW,
    "SlidingWindowSpec": Keeps.WINDOW,
    "ChunkedLocalAttentionManager": Keeps.CHUNK,
    "ChunkedLocalAttentionSpec": Keeps.CHUNK,
    "MambaManager": Keeps.STATE,
    "MambaSpec": Keeps.STATE,
}


@dataclass(frozen=True)
class Group:
    """One KV cache group. `span` is the tokens in its window or chunk."""

    keeps: Keeps
    span: int
    block_size: int
    specs: dict[str, Any]

    def moving(self, blocks: list[int], num_tokens: int, cached_tokens: int) -> list[int]:
        """The blocks of a request's list that lie past its cached prefix, and that vLLM keeps."""
        end = page_count(num_tokens, self.block_size)
        if not blocks or cached_tokens >= num_tokens:
            return []
        if self.keeps is Keeps.STATE:  # any later blocks are scratch space for draft tokens
            if len(blocks) < end or blocks[end - 1] == NULL_BLOCK:
                raise UsageError(f"no block holds the state after token {num_tokens}")
            return [blocks[end - 1]]
        first = end
        while first > cached_tokens // self.block_size and blocks[first - 1] != NULL_BLOCK:
            first -= 1
        return blocks[first:end]


def groups_of(config: VllmConfig, plan: KVCacheConfig) -> list[Group]:
    """Raises UsageError for a cache that can't be handed off."""
    if (size := config.parallel_config.decode_context_parallel_size) > 1:
        raise unsupported(
            f"decode context parallelism (decode_context_parallel_size={size}), "
            "which shards a prompt's tokens across ranks"
        )
    if config.cache_config.use_replayssm:
        raise unsupported("--use-replayssm, which keeps a part of the state outside the cache")
    if not plan.kv_cache_groups:
        raise unsupported("a model with no KV cache")
    return [_group(group) for group in plan.kv_cache_groups]


def is_plain(groups: list[Group]) -> bool:
    """Whether one list of blocks holds every token of every layer."""
    return len(groups) == 1 and groups[0].keeps is Keeps.ALL


def loads_fill_any_gap(groups: list[Group]) -> bool:
    """Whether a cached prefix of full attention is of use, though the other groups lack it.

    A load brings the recurrent state in any case. It brings no attention from within the prefix.
    """
    return [group.keeps for group in groups if group.keeps is not Keeps.STATE] == [Keeps.ALL]


def _group(group: Any) -> Group:
    policies = versions.policies_of(group)
    if others := sorted({policy.name for policy in policies} - _KEEPS.keys()):
        raise unsupported(f"models whose cache has {' and '.join(others)} layers")
    name, settings = policies[0]
    if group.host_resident or not group.enable_kv_transfer:
        raise unsupported(f"a {name} cache that vLLM keeps on the host, or from connectors")
    keeps, span = _KEEPS[name], 0
    if keeps is not Keeps.STATE and not versions.is_prefix_cacheable(group):
        raise unsupported(f"a {name} cache that vLLM rebuilds by replaying tokens")
    if keeps is Keeps.WINDOW:
        span = settings.sliding_window + settings.extra_retained_tokens
    elif keeps is Keeps.CHUNK:
        span = settings.attention_chunk_size
    return Group(keeps, span, versions.block_size_of(group), versions.specs_of(group))
