"""One worker's KV cache as a kvbus pool."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

from kvbus import Buffer, KVLayout, KVPool, Rank, page_count
from kvbus.integrations.vllm import formats
from kvbus.integrations.vllm.config import unsupported
from kvbus.integrations.vllm.groups import Keeps, groups_of


class Cache:
    """Wraps a vLLM worker's KV tensors as a `KVPool`, and maps vLLM's block ids to its pages."""

    def __init__(
        self, config: VllmConfig, plan: KVCacheConfig, tensors: Mapping[str, torch.Tensor]
    ) -> None:
        # `tensors` also lists the layers that only read another layer's cache.
        names = _names_by_layer([name for part in plan.kv_cache_tensors for name in part.layers])
        group, *others = groups_of(config, plan)
        if others or group.keeps is not Keeps.ALL:
            raise unsupported("models with several kinds of cache")
        rank = _rank(config)
        buffers: list[Buffer] = []
        for layer, name in names.items():
            spec = group.specs[name]
            attention = config.compilation_config.static_forward_context[name]
            heads = _total_heads(config, spec.num_kv_heads)
            buffers += formats.describe(tensors[name], attention, spec, layer, heads)

        # A kernel with a smaller block size than the scheduler's has its blocks cut up.
        first = tensors[names[min(names)]]
        self._pages_per_block = len(first) // plan.num_blocks
        layout = _layout(config, group.block_size // self._pages_per_block, max(names))
        self.pool = KVPool.wrap(layout, rank, kv=buffers)
        self.device = first.device

    def pages(self, blocks: tuple[list[int], ...], num_tokens: int) -> NDArray[np.int64]:
        """The pool's pages that hold the first `num_tokens` of the scheduler's `blocks`."""
        first_pages = np.array(blocks[0], np.int64) * self._pages_per_block
        pages: NDArray[np.int64] = np.add.outer(first_pages, np.arange(self._pages_per_block))
        return pages.ravel()[: page_count(num_tokens, self.pool.layout.page_size)]


def _names_by_layer(names: list[str]) -> dict[int, str]:
    by_layer: dict[int, str] = {}
    for name in names:
        numbers = [int(part) for part in name.split(".") if part.isdecimal()]
        if len(numbers) != 1:
            raise unsupported(f"the layer {name}, whose name does not hold one layer number")
        if (other := by_layer.setdefault(numbers[0], name)) != name:
            raise unsupported(f"two caches with one layer number: {other} and {name}")
    return by_layer


def _rank(config: VllmConfig) -> Rank:
    parallel = config.parallel_config
    tp_size, pp_size = parallel.tensor_parallel_size, parallel.pipeline_parallel_size
    return Rank(
        tp=parallel.rank % tp_size,
        tp_size=tp_size,
        pp=parallel.rank // tp_size % pp_size,
        pp_size=pp_size,
        layers=range(*config.model_config.get_layers_start_end_indices(parallel)),
    )


def _total_heads(config: VllmConfig, local_heads: int) -> int:
    """A layer's heads across all TP ranks. A draft layer's may differ from the model's."""
    if config.model_config.use_mla:
        return 1
    tp_size: int = config.parallel_config.tensor_parallel_size
    if local_heads > 1:
        return local_heads * tp_size
    return min(tp_size, int(config.model_config.get_total_num_kv_heads()))


def _layout(config: VllmConfig, page_size: int, last_layer: int) -> KVLayout:
    model = config.model_config
    layers = model.get_total_num_hidden_layers()
    common = {
        "layers": layers,
        "draft_layers": max(0, last_layer + 1 - layers),  # EAGLE and MTP number theirs on
        "dtype": model.dtype,
        "page_size": page_size,
        "model": model.served_model_name[-64:],  # a long path would pass the limit for a name
    }
    if model.use_mla:
        return KVLayout.mla(latent_dim=model.get_head_size(), **common)
    heads = model.get_total_num_kv_heads()
    return KVLayout.attention(kv_heads=heads, head_dim=model.get_head_size(), **common)
