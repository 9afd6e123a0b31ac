"""Copies between a pool and the `DynamicCache` of a transformers model."""

from __future__ import annotations

from typing import Any

from kvbus import limits
from kvbus.errors import UsageError
from kvbus.layout.indices import as_indices, check_within
from kvbus.layout.model import KVLayout
from kvbus.layout.moves import Pages, pages_for
from kvbus.layout.pool import KVPool


class DynamicCacheCopier:
    """For one sequence of a model that keeps a plain K and V for each layer, on one rank.

    `pages` is always the sequence's from token 0. On a GPU the copies are only queued, so give
    kvbus an event as `ready` after `store`, and wait for one before you free what `load` reads.
    """

    def __init__(self, pool: KVPool) -> None:
        self._pool = pool
        self._paged = pool.tensors()  # the K layers, then the V layers
        layout = pool.layout
        shapes = {tuple(paged.shape[1:]) for paged in self._paged}
        whole = {(layout.page_size, layout.kv_heads, layout.head_dim)}
        if layout.kinds != ("k", "v") or len(self._paged) != 2 * layout.layers or shapes != whole:
            raise UsageError(f"a DynamicCache needs a pool with all of K and V, not {pool!r}")

    @staticmethod
    def layout_of(cache: Any, page_size: int, model: str | None = None) -> KVLayout:
        """Read off a cache that has had a step. Some models cache more heads than they have."""
        try:
            tensors = [each for layer in cache.layers for each in (layer.keys, layer.values)]
            (((_, heads, _, head_dim), dtype),) = {(each.shape, each.dtype) for each in tensors}
        except (AttributeError, TypeError, ValueError):
            raise UsageError("the cache has more than a plain K and V for each layer") from None
        sizes = {"layers": len(cache.layers), "kv_heads": heads, "head_dim": head_dim}
        return KVLayout.attention(**sizes, dtype=dtype, page_size=page_size, model=model)

    def store(self, cache: Any, pages: Any, *, start: int = 0, layers: range | None = None) -> None:
        """Copy the cache's tokens from `start` on into the pool: these layers, or all."""
        size, count = self._pool.layout.page_size, self._pool.layout.layers
        if layers is None and len(cache.layers) != count:
            raise UsageError(f"the cache has {len(cache.layers)} layers, and the pool {count}")
        for number in range(count) if layers is None else layers:
            layer = cache.layers[number]
            batch, heads, end, head_dim = layer.keys.shape
            if (heads, head_dim) != (ours := tuple(self._paged[0].shape[2:])):
                raise UsageError(f"(heads, head_dim) is {heads, head_dim} in the cache, not {ours}")
            if batch != 1 or layer.get_seq_length() != end:
                raise UsageError("the cache must hold one sequence, whole: no batch and no window")
            tokens = as_indices("tokens", range(limits.integer("start", start, 0, end), end))
            where = self._index(self._pages(pages, end)[tokens // size]), self._index(tokens % size)
            for paged, new in zip(
                self._paged[number::count], (layer.keys, layer.values), strict=True
            ):
                paged[where] = new[0, :, start:].transpose(0, 1).detach().to(paged)

    def load(self, cache: Any, pages: Any, num_tokens: int) -> None:
        """Copy the first `num_tokens` out of the pool into an empty cache."""
        if cache.get_seq_length():
            raise UsageError(f"the cache must be empty, and has {cache.get_seq_length()} tokens")
        index, count = self._index(self._pages(pages, num_tokens)), self._pool.layout.layers
        for number in range(count if num_tokens else 0):
            picked = (paged.index_select(0, index) for paged in self._paged[number::count])
            cache.update(
                *(p.flatten(0, 1)[:num_tokens].transpose(0, 1)[None] for p in picked), number
            )

    def _pages(self, pages: Any, num_tokens: int) -> Pages:
        needed = pages_for(limits.integer("num_tokens", num_tokens), self._pool.layout.page_size)
        if len(listed := as_indices("pages", pages)) < needed:
            raise UsageError(
                f"{num_tokens} tokens fill {needed} pages, but {len(listed)} were given"
            )
        check_within("page", listed[:needed], self._pool.pages)
        return listed[:needed]

    def _index(self, numbers: Pages) -> Any:
        """A blocking copy would wait for every queued kernel, once for each layer."""
        import torch

        return torch.as_tensor(numbers).to(self._paged[0].device, non_blocking=True)
