"""SGLang's caches, described as a KVPool. One that is not known here is refused."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, compress, product, starmap
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from sglang.srt.disaggregation.base.conn import StateType
from sglang.srt.distributed.utils import get_pp_indices
from sglang.srt.mem_cache.memory_pool import (
    DSATokenToKVPool,
    HybridLinearKVPool,
    MHATokenToKVPool,
    MLATokenToKVPool,
)
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.runtime_context import get_parallel, process_model_config

from kvbus import Buffer, KVLayout, KVPool, Rank, UsageError

if TYPE_CHECKING:
    from kvbus.integrations.sglang.backend import Args

_PLAIN_CACHES = (MHATokenToKVPool, MLATokenToKVPool, DSATokenToKVPool)
_HYBRID_CACHES = (HybridLinearKVPool, SWAKVPool)
_STATES = (StateType.MAMBA, StateType.SWA, StateType.DSA)


def describe(args: Args) -> KVPool:
    """This rank's pool. It holds just the buffers that SGLang listed, or else this raises."""
    for state in args.state_types:
        if state not in _STATES:
            raise UsageError(f"kvbus does not support SGLang's {state.value!r} state")
    layout = _layout(args)
    rank = _rank(args, layout)
    buffers = _Buffers(args, layout, rank)
    kv = list(buffers)
    addresses = chain(args.kv_data_ptrs, *args.state_data_ptrs)
    sizes = chain(args.kv_data_lens, *args.state_data_lens)
    listed = set(compress(addresses, sizes))
    if unknown := listed ^ buffers.addresses:
        raise UsageError(
            f"kvbus and SGLang disagree on {len(unknown)} of the buffers of "
            f"{type(args.cache).__name__}, so kvbus can't transfer it"
        )
    aux = [
        Buffer.from_address(address, (size // row, row), "uint8", "aux", 0)
        for address, size, row in zip(
            args.aux_data_ptrs, args.aux_data_lens, args.aux_item_lens, strict=True
        )
    ]
    return KVPool.wrap(layout, rank, kv=kv, aux=aux)


def state_names(args: Args) -> list[str | None]:
    """The pool's name for each of SGLang's index lists; None where this stage has no buffer."""
    return [
        state.value if any(sizes) else None
        for state, sizes in zip(args.state_types, args.state_data_lens, strict=True)
    ]


def _layout(args: Args) -> KVLayout:
    config, cache = process_model_config(), _full_attention(args.cache)
    # A looped model has more caches than its config has layers.
    cached = max(_layer_ids(args.cache), default=0) + 1
    common = {
        "layers": max(config.num_hidden_layers, config.num_attention_layers, cached),
        "draft_layers": _full_attention(args.draft_cache).layer_num if args.draft_cache else 0,
        "dtype": cache.dtype,
        "page_size": args.page_size,
        "model": config.hf_text_config.model_type,
    }
    if isinstance(cache, MLATokenToKVPool):
        return KVLayout.mla(latent_dim=cache.kv_cache_dim, **common)
    heads = _total_heads(cache, config.get_total_num_kv_heads())
    return KVLayout.attention(kv_heads=heads, head_dim=cache.head_dim, **common)


def _rank(args: Args, layout: KVLayout) -> Rank:
    parallel = get_parallel()
    return Rank(
        tp=parallel.attn_tp_rank,
        tp_size=parallel.attn_tp_size,
        pp=args.pp_rank,
        pp_size=parallel.pp_size,
        dp=parallel.attn_dp_rank if parallel.attn_dp_size > 1 else args.system_dp_rank or 0,
        dp_size=parallel.num_dp_ranks,
        layers=range(*get_pp_indices(layout.layers, args.pp_rank, parallel.pp_size)),
    )


class _Place(NamedTuple):
    """A tensor, and the part that SGLang lists. The rest may have no memory behind it."""

    tensor: torch.Tensor
    address: int
    size: int
    page_bytes: int


class _Buffers:
    """Walks one rank's caches, and notes the address of each buffer that it yields."""

    def __init__(self, args: Args, layout: KVLayout, rank: Rank) -> None:
        self.addresses: set[int] = set()
        self._args = args
        self._layout = layout
        self._rank = rank

    def __iter__(self) -> Iterator[Buffer]:
        args, layout = self._args, self._layout
        full, layers = _full_attention(args.cache), _layer_ids(args.cache)
        drafts = range(layout.layers, layout.layers + layout.draft_layers)
        yield from self._attention(full, layers, layout.kv_heads)
        if args.draft_cache:
            yield from self._attention(_full_attention(args.draft_cache), drafts, None)
        if StateType.DSA in args.state_types:
            yield from self._sparse_index(full, layers)
            if type(args.cache) is type(args.draft_cache) is DSATokenToKVPool:
                yield from self._sparse_index(args.draft_cache, drafts)
        if StateType.SWA in args.state_types:
            window = _checked(args.cache.swa_kv_pool)
            heads = process_model_config().get_swa_num_kv_heads(1)
            yield from self._attention(window, _window_ids(args.cache), heads, StateType.SWA.value)
        if StateType.MAMBA in args.state_types:
            owner = args.cache if isinstance(args.cache, HybridLinearKVPool) else args.request_table
            yield from self._mamba(owner.mamba_pool)

    def _attention(
        self, cache: Any, layers: Sequence[int], model_heads: int | None, state: str | None = None
    ) -> Iterator[Buffer]:
        latent = isinstance(cache, MLATokenToKVPool)
        heads = 1 if latent else cache.head_num
        total_heads = 1 if latent else _total_heads(cache, model_heads)
        # Only "nhd" keeps a page's tokens apart. The others shuffle each head's part of a page.
        form = "nhd" if latent else cache.kv_cache_layout
        opaque = form != "nhd"
        inner = (heads,) if opaque else (cache.page_size, heads)
        labels = product(["latent"] if latent else ["k", "v"], layers)
        tensors = cache.kv_buffer if latent else [*cache.k_buffer, *cache.v_buffer]
        holds = {"state": state, "opaque": opaque, "total_heads": total_heads}
        places = zip(tensors, *cache.get_contiguous_buf_infos(), strict=True)
        for (kind, layer), place in zip(labels, starmap(_Place, places), strict=True):
            kind = f"{kind} as {form}" if opaque else kind
            yield self._paged(place, inner, cache.dtype, kind, layer, **holds)

    def _sparse_index(self, cache: Any, layers: Sequence[int]) -> Iterator[Buffer]:
        """Its pages are opaque, but calling them rows of tokens lets the two lists differ in
        where they start. Only whole pages move, and the kind refuses another page size."""
        kind, rows = f"index in pages of {cache.page_size}", (cache.page_size,)
        holds = {"state": StateType.DSA.value, "per_token": True}
        places = zip(cache.index_key_cache.buffer, *cache.get_state_buf_infos(), strict=True)
        for layer, place in zip(layers, starmap(_Place, places), strict=True):
            if place.size:  # a layer that reuses another's top-k has no index
                yield self._paged(place, rows, torch.uint8, kind, layer, **holds)

    def _mamba(self, states: Any) -> Iterator[Buffer]:
        tp, tp_size = self._rank.tp, self._rank.tp_size
        seen: Counter[tuple[str, int]] = Counter()
        for field, tensor, axis, layer in states._iter_transfer_state_entries():
            self.addresses.add(tensor.data_ptr())
            kind, slots = f"{field} {seen[field, layer]}", len(tensor)
            seen[field, layer] += 1
            holds: dict[str, Any] = {"state": StateType.MAMBA.value}
            if axis is None:  # the same on every rank
                yield Buffer(tensor.view(slots, 1, -1), kind, layer, **holds)
                continue
            split = tensor.shape[1 + axis]
            groups = states.conv_shard_groups if field == "conv" else [split * tp_size]
            if groups and sum(groups) == split * tp_size:
                view = tensor.view(slots, prod(tensor.shape[1 : 1 + axis]), split, -1)
                yield Buffer(view, kind, layer, total_heads=tuple(groups), **holds)
            else:  # SGLang does not say how its channels are sharded, so TP sizes must match
                holds |= {"opaque": True, "heads": range(tp, tp + 1), "total_heads": tp_size}
                yield Buffer(tensor.view(slots, -1), kind, layer, **holds)

    def _paged(
        self, place: _Place, inner: tuple[int, ...], dtype: Any, kind: str, layer: int, **holds: Any
    ) -> Buffer:
        """A buffer of shape [pages, *inner, item]."""
        tensor, address, size, page_bytes = place
        item, odd_bytes = divmod(page_bytes, prod(inner) * dtype.itemsize)
        if odd_bytes:
            raise UsageError(f"a page of {kind!r} has {page_bytes} bytes, which don't fit {inner}")
        self.addresses.add(address)
        shape = (size // page_bytes, *inner, item)
        return Buffer.from_address(
            address, shape, dtype, kind, layer, device=str(tensor.device), owner=tensor, **holds
        )


def _full_attention(cache: Any) -> Any:
    return _checked(cache.full_kv_pool if type(cache) in _HYBRID_CACHES else cache)


def _checked(cache: Any) -> Any:
    # A subclass may order its bytes in any way, so only these very classes will do.
    if type(cache) not in _PLAIN_CACHES:
        raise UsageError(f"kvbus does not support SGLang's {type(cache).__name__} cache")
    if getattr(cache, "k_scale_buffer", None) is not None:
        raise UsageError("kvbus does not support a --kv-cache-dtype with block scales")
    return cache


def _layer_ids(cache: Any) -> Sequence[int]:
    """The global ids of the full-attention layers."""
    if isinstance(cache, HybridLinearKVPool):
        return list(cache.full_attention_layer_id_mapping)
    if isinstance(cache, SWAKVPool):
        return [layer for layer, (_, windowed) in cache.layers_mapping.items() if not windowed]
    return range(cache.start_layer, cache.start_layer + cache.layer_num)


def _window_ids(cache: Any) -> Sequence[int]:
    return [layer for layer, (_, windowed) in cache.layers_mapping.items() if windowed]


def _total_heads(cache: Any, model_heads: int | None) -> int:
    """A rank's only head may be its neighbour's too. If that is not known, it counts as its own,
    which can make unequal TP sizes refuse each other, but never mixes heads up."""
    tp_size: int = get_parallel().attn_tp_size
    if cache.head_num == 1 and model_heads is not None:
        return min(model_heads, tp_size)
    return int(cache.head_num) * tp_size
