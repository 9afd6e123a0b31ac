"""One worker's KV cache as a kvbus pool.

A plain model's one list of blocks is the room's pages. With several groups, or one that lets go of
blocks, each group is a kvbus state with a list of its own. See docs/layouts.md.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from vllm.config import VllmConfig
from vllm.distributed.utils import get_pp_indices
from vllm.v1.kv_cache_interface import KVCacheConfig

from kvbus import Buffer, KVLayout, KVPool, Rank, page_count
from kvbus.integrations.vllm import formats, recurrent
from kvbus.integrations.vllm.config import unsupported
from kvbus.integrations.vllm.groups import Group, Keeps, groups_of, is_plain

Pages = NDArray[np.int64]


class Place(NamedTuple):
    """Where a prompt lies in the pool, as a sender or a receiver takes it."""

    pages: Pages | range
    prefix_tokens: int
    state: dict[str, Pages]


class _List(NamedTuple):
    """A group with layers on this rank. A kernel with smaller blocks cuts each into pages."""

    number: int
    group: Group
    state: str
    pages_per_block: int

    @property
    def page_size(self) -> int:
        return self.group.block_size // self.pages_per_block

    def pages(self, blocks: Sequence[int], num_tokens: int) -> Pages:
        """The pages of `blocks`, whose last is the one that holds the last token."""
        per_block = self.pages_per_block
        pages = np.add.outer(np.array(blocks, np.int64) * per_block, np.arange(per_block)).ravel()
        unused = -page_count(num_tokens, self.page_size) % per_block
        used: Pages = pages[: len(pages) - unused]
        return used


class Cache:
    """Wraps a vLLM worker's KV tensors as a `KVPool`, and maps vLLM's block ids to its pages."""

    def __init__(
        self, config: VllmConfig, plan: KVCacheConfig, tensors: Mapping[str, torch.Tensor]
    ) -> None:
        groups = groups_of(config, plan)
        self._plain, tp_size = is_plain(groups), config.parallel_config.tensor_parallel_size
        # Groups and `tensors` also list the layers that only read another layer's cache.
        numbers = _layer_numbers(config, {n for part in plan.kv_cache_tensors for n in part.layers})
        self._lists: list[_List] = []
        buffers: list[Buffer] = []
        for number, (group, state) in enumerate(zip(groups, _state_names(groups), strict=True)):
            layers = [
                _layer(config, name, numbers[name], tensors[name], spec)
                for name, spec in group.specs.items()
                if name in numbers
            ]
            if not layers:
                continue
            self._lists.append(_List(number, group, state, _pages_per_block(layers)))
            describe = recurrent.describe if group.keeps is Keeps.STATE else formats.describe
            found = [buffer for layer in layers for buffer in describe(layer)]
            buffers += found if self._plain else [_as_state(b, state, tp_size) for b in found]

        layout = _layout(config, self._lists[0].page_size, max(numbers.values()))
        buffers = [_with_heads(buffer, config.parallel_config) for buffer in buffers]
        self.pool = KVPool.wrap(layout, _rank(config), kv=buffers)
        self.device = tensors[next(iter(numbers))].device

    def place(self, blocks: Sequence[list[int]], num_tokens: int, cached_tokens: int) -> Place:
        """`blocks` has the scheduler's list for each group."""
        if self._plain:
            [only] = self._lists
            used = blocks[0][: page_count(num_tokens, only.group.block_size)]
            return Place(only.pages(used, num_tokens), cached_tokens, {})
        state = {
            each.state: each.pages(
                each.group.moving(blocks[each.number], num_tokens, cached_tokens), num_tokens
            )
            for each in self._lists
        }
        return self.nowhere(num_tokens)._replace(state=state)

    def nowhere(self, num_tokens: int) -> Place:
        """The whole prompt as a cached prefix, whose pages are never touched.

        Of a state, kvbus then moves just the pages that the receiver lists, and fails the room if
        the sender lacks any. That is what vLLM needs, since it caches each block that it loads.
        """
        pages = range(page_count(num_tokens, self.pool.layout.page_size))
        states = () if self._plain else self._lists
        return Place(pages, num_tokens, {each.state: np.zeros(0, np.int64) for each in states})


def _state_names(groups: list[Group]) -> list[str]:
    """Buffers pair only under one name. Which blocks a window keeps depends on their size."""
    names, seen = [], Counter[str]()
    for group in groups:
        name = group.keeps.value
        if group.span:
            name += f" of {group.span} in blocks of {group.block_size}"
        seen[name] += 1
        names.append(f"{name}, group {seen[name]}")
    return names


def _as_state(buffer: Buffer, state: str, tp_size: int) -> Buffer:
    """Only rows of tokens can be picked by the receiver's list, so an opaque page is one row."""
    parts = [_as_state(part, state, tp_size) for part in buffer.parts]
    data, total = buffer.data, buffer.total_heads
    if buffer.opaque and data.ndim == 2:  # and a rank's share of it is one head
        data, total = data[:, None], 1 if total == 1 else tp_size
    if buffer.opaque:
        data = data[:, None]
    return replace(
        buffer, data=data, state=state, per_token=True, opaque=False, total_heads=total, parts=parts
    )


def _with_heads(buffer: Buffer, parallel: Any) -> Buffer:
    """kvbus can't tell them from the rank, since context-parallel ranks hold the same heads."""
    assert isinstance(buffer.total_heads, int)
    total, size = buffer.total_heads, parallel.tensor_parallel_size
    first, end = ((parallel.rank % size + step) * total // size for step in (0, 1))
    parts = [_with_heads(part, parallel) for part in buffer.parts]
    return replace(buffer, heads=range(first, max(end, first + 1)), parts=parts)


def _rank(config: VllmConfig) -> Rank:
    """Ranks that share a prefill's computing each hold all of its KV, and count as TP ranks."""
    parallel = config.parallel_config
    tp_size, cp_size = parallel.tensor_parallel_size, parallel.prefill_context_parallel_size
    pp_size = parallel.pipeline_parallel_size
    pp = parallel.rank // (tp_size * cp_size) % pp_size
    return Rank(
        tp=parallel.rank % tp_size * cp_size + parallel.rank // tp_size % cp_size,
        tp_size=tp_size * cp_size,
        pp=pp,
        pp_size=pp_size,
        layers=range(
            *get_pp_indices(config.model_config.get_total_num_hidden_layers(), pp, pp_size)
        ),
    )


def _layer_numbers(config: VllmConfig, names: set[str]) -> dict[str, int]:
    """kvbus numbers a draft's layers on from the model's. Some drafts start again from 0."""
    layers = config.model_config.get_total_num_hidden_layers()
    numbers: dict[str, int] = {}
    models_prefix = None
    for name in config.compilation_config.static_forward_context:  # the model's own come first
        if name not in names:
            continue
        words = name.split(".")
        places = [place for place, word in enumerate(words) if word.isdecimal()]
        if len(places) != 1:
            raise unsupported(f"the layer {name}, whose name does not hold one layer number")
        number, prefix = int(words[places[0]]), words[: places[0]]
        models_prefix = models_prefix or prefix
        starts_again = config.speculative_config and prefix != models_prefix and number < layers
        numbers[name] = layers + number if starts_again else number
    if unknown := sorted(names - numbers.keys()):
        raise unsupported(f"the cache {unknown[0]}, which belongs to no layer")
    return numbers


def _layer(
    config: VllmConfig, name: str, number: int, cache: torch.Tensor, spec: Any
) -> formats.Layer:
    model, tp_size = config.model_config, config.parallel_config.tensor_parallel_size
    if number >= model.get_total_num_hidden_layers() and config.speculative_config:
        model = config.speculative_config.draft_model_config
    module = config.compilation_config.static_forward_context[name]
    replicated = getattr(spec, "max_tp_shards", None) == 1 or getattr(spec, "tp_replicated", False)
    shards = 1 if replicated else tp_size
    heads = getattr(spec, "num_kv_heads", 1)
    if heads > 1:
        total_heads = heads * shards
    else:  # there may be more ranks than heads
        total_heads = 1 if model.use_mla else min(shards, model.get_total_num_kv_heads())
    return formats.Layer(number, cache, module, spec, total_heads, shards)


def _pages_per_block(layers: list[formats.Layer]) -> int:
    found = {layer.spec.num_states // layer.cache.shape[2] for layer in layers}
    if len(found) != 1:
        raise unsupported("a KV cache group whose layers have kernel blocks of several sizes")
    return int(found.pop())


def _layout(config: VllmConfig, page_size: int, last_layer: int) -> KVLayout:
    model = config.model_config
    layers = model.get_total_num_hidden_layers()
    common = {
        "layers": layers,
        "draft_layers": max(0, last_layer + 1 - layers),
        "dtype": model.dtype,
        "page_size": page_size,
        "model": model.served_model_name[-64:],  # a long path would pass the limit for a name
        "architecture": model.hf_text_config.model_type,  # which is SGLang's name for it
    }
    head_dim = max(1, model.get_head_size())  # a model with no attention has none
    if model.use_mla:
        return KVLayout.mla(latent_dim=head_dim, **common)
    heads = max(1, model.get_total_num_kv_heads())
    return KVLayout.attention(kv_heads=heads, head_dim=head_dim, **common)
