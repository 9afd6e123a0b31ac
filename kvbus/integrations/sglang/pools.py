"""SGLang's caches, described as a KVPool. One that is not known here is refused."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import product, starmap
from math import prod
from typing import Any, NamedTuple

import torch
from sglang.srt.disaggregation.base.conn import StateType
from sglang.srt.distributed.utils import get_pp_indices
from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool
from sglang.srt.mem_cache.index_key_cache import IndexKeyCache
from sglang.srt.mem_cache.memory_pool import (
    DSATokenToKVPool,
    HybridLinearKVPool,
    MHATokenToKVPool,
    MHATokenToKVPoolMXFP8,
    MLATokenToKVPool,
    MLATokenToKVPoolFP4,
)
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.runtime_context import get_parallel, process_model_config

from kvbus import Buffer, KVLayout, KVPool, Rank, UsageError
from kvbus.integrations.sglang import deepseek_v4

_PLAIN_CACHES = (
    MHATokenToKVPool,
    MHATokenToKVPoolMXFP8,
    MLATokenToKVPool,
    MLATokenToKVPoolFP4,
    DSATokenToKVPool,
    DeepSeekV4TokenToKVPool,
)
_HYBRID_CACHES = (HybridLinearKVPool, SWAKVPool)
_STATES = (StateType.MAMBA, StateType.SWA, StateType.DSA)
_V4_STATES = (StateType.SWA_RING, StateType.DSV4_REQUEST_STATE, StateType.REQUEST_ROW)
# Scales lie at the pages of the KV that they scale, so they need no index list of their own.
_SCALE_STATES = (StateType.BLOCK_SCALE, StateType.BLOCK_SCALE_SWA)
_SCALES = ("k_scale", "v_scale", "kv_scale", "native_k_scale", "native_v_scale")


class Caches(NamedTuple):
    """A scheduler's KV caches, and its table of requests, which may own Mamba state."""

    target: Any
    draft: Any
    requests: Any


def describe(args: Any, caches: Caches, aux: Sequence[Buffer]) -> KVPool:
    """This rank's pool. It holds the buffers that SGLang listed in `args`, or else this raises.

    It also holds any block scales, which SGLang lists for only some caches.
    """
    known = _STATES + _SCALE_STATES + (_V4_STATES if _is_v4(caches.target) else ())
    for state in args.state_types:
        if state not in known:
            raise UsageError(f"kvbus does not support SGLang's {state.value!r} state")
    layout = _layout(args, caches)
    rank = _rank(args, layout)
    buffers = _Buffers(args, caches, layout, rank)
    kv = list(buffers)
    listed = {region.address for region in _regions(args)}
    if unknown := (listed - buffers.scale_addresses) ^ buffers.addresses:
        raise UsageError(
            f"kvbus and SGLang disagree on {len(unknown)} of the buffers of "
            f"{type(caches.target).__name__}, so kvbus can't transfer it"
        )
    return KVPool.wrap(layout, rank, kv=kv, aux=aux)


def state_names(args: Any) -> list[str | None]:
    """The pool's name for each of SGLang's index lists; None where this stage needs no list."""
    return [
        state.value if any(sizes) and state not in _SCALE_STATES else None
        for state, sizes in zip(args.state_types, args.state_data_lens, strict=True)
    ]


def _regions(args: Any) -> Iterator[deepseek_v4.Region]:
    kv = None, args.kv_data_ptrs, args.kv_data_lens, args.kv_item_lens
    columns = args.state_data_ptrs, args.state_data_lens, args.state_item_lens
    for state, *listed in (kv, *zip(state_names(args), *columns, strict=True)):
        for address, size, page_bytes in zip(*listed, strict=True):
            if size:
                yield deepseek_v4.Region(state, address, size, page_bytes)


def _layout(args: Any, caches: Caches) -> KVLayout:
    config, cache = process_model_config(), _full_attention(caches.target)
    # A looped model has more caches than its config has layers.
    cached = max(_layer_ids(caches.target), default=0) + 1
    common = {
        "layers": max(config.num_hidden_layers, config.num_attention_layers, cached),
        "draft_layers": _full_attention(caches.draft).layer_num if caches.draft else 0,
        "dtype": cache.dtype,
        "page_size": args.page_size,
        "model": config.hf_text_config.model_type,
    }
    if _is_v4(cache):
        return KVLayout.mla(latent_dim=cache.qk_nope_head_dim + cache.qk_rope_head_dim, **common)
    if isinstance(cache, MLATokenToKVPool):
        return KVLayout.mla(latent_dim=cache.kv_cache_dim, **common)
    _, heads = _heads(cache, config.get_total_num_kv_heads())
    return KVLayout.attention(kv_heads=heads, head_dim=cache.head_dim, **common)


def _rank(args: Any, layout: KVLayout) -> Rank:
    """Context-parallel ranks each hold the whole KV, so they count as TP ranks that share heads."""
    parallel = get_parallel()
    return Rank(
        tp=parallel.attn_tp_rank * parallel.attn_cp_size + parallel.attn_cp_rank,
        tp_size=parallel.attn_tp_size * parallel.attn_cp_size,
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

    def __init__(self, args: Any, caches: Caches, layout: KVLayout, rank: Rank) -> None:
        self.addresses: set[int] = set()
        self.scale_addresses: set[int] = set()
        self._args = args
        self._caches = caches
        self._layout = layout
        self._rank = rank

    def __iter__(self) -> Iterator[Buffer]:
        (target, draft, requests), layout = self._caches, self._layout
        states = self._args.state_types
        full, layers = _full_attention(target), _layer_ids(target)
        drafts = range(layout.layers, layout.layers + layout.draft_layers)
        if _is_v4(target):
            yield from self._deepseek_v4(target, 0)
        else:
            yield from self._attention(full, layers, layout.kv_heads)
        if _is_v4(draft):
            yield from self._deepseek_v4(draft, drafts.start)
        elif draft:
            yield from self._attention(_full_attention(draft), drafts, None)
        if StateType.DSA in states:
            yield from self._sparse_index(full, layers)
            if type(draft) is DSATokenToKVPool and self._is_listed(draft.index_key_cache.buffer):
                yield from self._sparse_index(draft, drafts)
        if isinstance(target, SWAKVPool):
            window = _checked(target.swa_kv_pool)
            heads = process_model_config().get_swa_num_kv_heads(1)
            yield from self._attention(window, _window_ids(target), heads, StateType.SWA.value)
        if StateType.MAMBA in states:
            yield from self._mamba(
                (target if isinstance(target, HybridLinearKVPool) else requests).mamba_pool
            )

    def _is_listed(self, tensors: Sequence[torch.Tensor]) -> bool:
        listed = {region.address for region in _regions(self._args)}
        return any(tensor.data_ptr() in listed for tensor in tensors)

    def _deepseek_v4(self, cache: Any, first_layer: int) -> Iterator[Buffer]:
        for address, buffer in deepseek_v4.buffers(cache, first_layer, [*_regions(self._args)]):
            self.addresses.add(address)
            yield buffer

    def _attention(
        self, cache: Any, layers: Sequence[int], model_heads: int | None, state: str | None = None
    ) -> Iterator[Buffer]:
        latent = isinstance(cache, MLATokenToKVPool)
        heads, total_heads = (range(1), 1) if latent else _heads(cache, model_heads)
        holds = {"state": state, "heads": heads, "total_heads": total_heads}
        # Only "nhd" keeps a page's tokens apart. The others shuffle each head's part of a page.
        form = "nhd" if latent else cache.kv_cache_layout
        opaque = form != "nhd"
        inner = (len(heads),) if opaque else (cache.page_size, len(heads))
        labels = product(["latent"] if latent else ["k", "v"], layers)
        tensors = cache.kv_buffer if latent else [*cache.k_buffer, *cache.v_buffer]
        places = zip(tensors, *cache.get_contiguous_buf_infos(), strict=True)
        for (kind, layer), place in zip(labels, starmap(_Place, places), strict=True):
            if not place.size:  # a layer that reuses another's KV
                continue
            if isinstance(cache, MLATokenToKVPoolFP4):  # SGLang 1.0 lists twice its size
                place = _whole(place.tensor, cache.page_size)
            self.addresses.add(place.address)
            kind = f"{kind} as {form}" if opaque else kind
            yield _paged(place, inner, cache.dtype, kind, layer, opaque=opaque, **holds)
        yield from self._scales(cache, layers, holds)

    def _scales(self, cache: Any, layers: Sequence[int], holds: dict[str, Any]) -> Iterator[Buffer]:
        """An FP4 or MXFP8 cache's block scales. Their kind names the recipe, since two recipes
        may have one size."""
        quantized = getattr(cache, "is_quantized_kv_cache", False)
        recipe = cache.quant_method.name if quantized else type(cache).__name__
        heads = len(holds["heads"])
        for name in _SCALES:
            if (tensors := getattr(cache, f"{name}_buffer", None)) is None:
                continue
            for layer, tensor in zip(layers, tensors, strict=True):
                # [tokens, ...], or [pages, heads, ...] in the order that a kernel reads them.
                opaque = tensor.dim() > 3
                place = _whole(tensor, 1 if opaque else cache.page_size)
                inner = (heads,) if opaque else (cache.page_size, heads)
                self.scale_addresses.add(place.address)
                kind = f"{name} of {recipe}"
                yield _paged(place, inner, torch.uint8, kind, layer, opaque=opaque, **holds)

    def _sparse_index(self, cache: Any, layers: Sequence[int]) -> Iterator[Buffer]:
        """Its pages are opaque, but calling them rows of tokens lets the two lists differ in
        where they start. Only whole pages move, and the kind refuses another page size."""
        if (index := type(cache.index_key_cache)) is not IndexKeyCache:
            raise UsageError(f"kvbus does not support SGLang's {index.__name__} cache")
        kind, rows = f"index in pages of {cache.page_size}", (cache.page_size,)
        holds = {"state": StateType.DSA.value, "per_token": True}
        places = zip(cache.index_key_cache.buffer, *cache.get_state_buf_infos(), strict=True)
        for layer, place in zip(layers, starmap(_Place, places), strict=True):
            if place.size:  # a layer that reuses another's top-k has no index
                self.addresses.add(place.address)
                yield _paged(place, rows, torch.uint8, kind, layer, **holds)

    def _mamba(self, states: Any) -> Iterator[Buffer]:
        tp, tp_size, parallel = self._rank.tp, self._rank.tp_size, get_parallel()
        if parallel.attn_cp_size > 1 and not parallel.enable_cp_tp_group_sharing:
            raise UsageError("kvbus does not support Mamba state with this context parallelism")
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


def _whole(tensor: torch.Tensor, rows_per_page: int) -> _Place:
    return _Place(tensor, tensor.data_ptr(), tensor.nbytes, tensor[0].nbytes * rows_per_page)


def _paged(
    place: _Place, inner: tuple[int, ...], dtype: Any, kind: str, layer: int, **holds: Any
) -> Buffer:
    """A buffer of shape [pages, *inner, item]."""
    tensor, address, size, page_bytes = place
    item, odd_bytes = divmod(page_bytes, prod(inner) * dtype.itemsize)
    if odd_bytes:
        raise UsageError(f"a page of {kind!r} has {page_bytes} bytes, which don't fit {inner}")
    shape = (size // page_bytes, *inner, item)
    return Buffer.from_address(
        address, shape, dtype, kind, layer, device=str(tensor.device), owner=tensor, **holds
    )


def _is_v4(cache: Any) -> bool:
    return isinstance(cache, DeepSeekV4TokenToKVPool)


def _full_attention(cache: Any) -> Any:
    return _checked(cache.full_kv_pool if type(cache) in _HYBRID_CACHES else cache)


def _checked(cache: Any) -> Any:
    # A subclass may order its bytes in any way, so only these very classes will do.
    if type(cache) not in _PLAIN_CACHES:
        raise UsageError(f"kvbus does not support SGLang's {type(cache).__name__} cache")
    return cache


def _layer_ids(cache: Any) -> Sequence[int]:
    """The global ids of the full-attention layers."""
    if isinstance(cache, HybridLinearKVPool):
        return list(cache.full_attention_layer_id_mapping)
    if isinstance(cache, SWAKVPool):
        return [layer for layer, (_, windowed) in cache.layers_mapping.items() if not windowed]
    if _is_v4(cache):
        return range(cache._stage_start, cache._stage_end)
    return range(cache.start_layer, cache.start_layer + cache.layer_num)


def _window_ids(cache: Any) -> Sequence[int]:
    return [layer for layer, (_, windowed) in cache.layers_mapping.items() if windowed]


def _heads(cache: Any, model_heads: int | None) -> tuple[range, int]:
    """The heads that this rank holds, and how many there are in all.

    A rank's only head may be its neighbour's too. If that is not known, it counts as its own,
    which can make unequal TP sizes refuse each other, but never mixes heads up.
    """
    tp, tp_size = get_parallel().attn_tp_rank, get_parallel().attn_tp_size
    total = cache.head_num * tp_size
    if cache.head_num == 1 and model_heads is not None:
        total = min(model_heads, tp_size)
    first = tp * total // tp_size
    return range(first, first + cache.head_num), total
