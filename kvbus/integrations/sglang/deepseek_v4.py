"""DeepSeek-V4's caches: a window, compressed KV with its index, and the compressors' state.

Every rank holds all of each, in pages that only SGLang's kernels can read. SGLang lists them by
position. Here each gets its layer, so that PP stages pair, and a kind that spells out its format,
so that two formats of one size refuse each other.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

from kvbus import Buffer


class Region(NamedTuple):
    """Memory that SGLang lists for transfer. `state` names its index list, or is None for KV."""

    state: str | None
    address: int
    size: int
    page_bytes: int


def buffers(
    cache: Any, first_layer: int, regions: Sequence[Region]
) -> Iterator[tuple[int, Buffer]]:
    """Each of `regions` that lies in this cache, with its address."""
    for kind, layer, tensor in _tensors(cache):
        for state, address, size, page_bytes in regions:
            if 0 <= address - tensor.data_ptr() < tensor.nbytes:
                shape = (size // page_bytes, page_bytes)
                where = {"device": str(tensor.device), "owner": tensor}
                holds: dict[str, Any] = {"state": state, "opaque": True, "total_heads": 1, **where}
                layer_id = first_layer + layer
                yield address, Buffer.from_address(address, shape, "uint8", kind, layer_id, **holds)


def _tensors(cache: Any) -> Iterator[tuple[str, int, Any]]:
    """The kind and layer of each tensor."""
    stage, form = range(cache._stage_start, cache._stage_end), cache.pd_kv_layout()
    if unified := cache.unified_kv_pool:  # on ROCm, one tensor holds window and compressed rows
        for part, tensors in (("rows", unified.kv_buffer), ("rope", unified.kv_buffer_rope)):
            for layer, tensor in zip(stage, tensors, strict=True):
                if tensor is not None:
                    yield f"unified {part} of {tensor.dtype}", layer, tensor
    if window := cache.request_window.state if cache.request_window else cache.swa_kv_pool:
        for layer, tensor in zip(stage, window.kv_buffer, strict=True):
            yield f"window as {form} in pages of {window.page_size}", layer, tensor

    for ratio, compressed in cache.kv_pools.items():
        # At the lowest ratios, a few source layers hold the KV that the layers after them share.
        own = [layer for layer in stage if cache.compression_ratios[layer] == ratio]
        layers = cache.sources_by_ratio[ratio] if ratio <= 2 else own
        if compressed:
            for layer, tensor in zip(layers, compressed.kv_buffer, strict=True):
                yield f"c{ratio} KV as {form}", layer, tensor
        if index := cache.index_pools.get(ratio):
            yield from _index(index, layers)

    for what, states in (
        ("compressor", cache.compress_state_pools),
        ("index compressor", cache.indexer_compress_state_pools),
    ):
        for layer, state in enumerate(states):
            if state:
                tensor = state.kv_score_buffer.kv_score
                # Of a c128 ring only the pending block moves, so there the rings may differ.
                ring = "" if state.ratio == 128 else f" in rings of {state.ring_size}"
                yield f"{what} of {tensor.dtype}{ring}", layer, tensor
    if cache.swa_valid_from is not None:
        yield "window start", stage.start, cache.swa_valid_from


def _index(index: Any, layers: Sequence[int]) -> Iterator[tuple[str, int, Any]]:
    parts = ["index keys", "index scales"] if index.uses_aiter_fp4_layout else ["index"]
    form = f"{'FP4' if index.use_fp4_indexer else 'FP8'}{' by 8' if index.index_k_page8 else ''}"
    tensors = index.contiguous_page_row_buffers()
    for (part, layer), tensor in zip(product(parts, layers), tensors, strict=True):
        yield f"{part} as {form}", layer, tensor
