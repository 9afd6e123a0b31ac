"""SGLang's own cache classes at a small size, and what each of their elements should hold.

An element derives from its buffer, its global head, its token and its place in the head. Nothing
here goes through the adapter's description of a cache.
"""

import zlib
from dataclasses import dataclass

import numpy as np
import torch
from sglang.srt.configs.mamba_utils import (
    KimiLinearCacheParams,
    KimiLinearStateShape,
    Mamba2CacheParams,
    Mamba2StateShape,
)
from sglang.srt.layers.quantization import fp4_kv_cache_quant_method as recipes
from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool

LAYERS, HEADS, HEAD_DIM, TOKENS, WINDOW_PAGES = 6, 4, 16, 512, 2
FULL_LAYERS = (1, 5)  # in a hybrid model. Of three PP stages, the second has none.
FEWEST_PAGES = 4
CANARY = 0xA5


@dataclass(frozen=True)
class Part:
    """A rank's share of the model."""

    tp: int
    tp_size: int
    layers: range
    page_size: int

    def heads(self, total=HEADS):
        first = self.tp * total // self.tp_size
        return np.arange(first, first + max(1, total // self.tp_size))

    def common(self, **more):
        return {
            "size": max(TOKENS, FEWEST_PAGES * self.page_size),
            "page_size": self.page_size,
            "dtype": torch.float16,
            "device": "cpu",
            "enable_memory_saver": False,
        } | more

    @property
    def full_layers(self):
        return [layer for layer in self.layers if layer in FULL_LAYERS]

    @property
    def other_layers(self):
        return [layer for layer in self.layers if layer not in FULL_LAYERS]


class Contents:
    """A rank's buffers, each viewed as bytes in [pages, rows, heads, item]."""

    def __init__(self, part):
        self.part = part
        self._buffers = []
        self._unsent = None  # a word in the names of buffers that prefill does not have

    def track(self, name, tensor, heads, index="kv", rows=None, head_major=False):
        rows, data = rows or self.part.page_size, tensor.view(torch.uint8).numpy()
        pages = len(data) if head_major or index in ("mamba", "dsa") else len(data) // rows
        view = data.reshape(pages, rows, len(heads), -1)
        if head_major:
            view = data.reshape(pages, len(heads), rows, -1).swapaxes(1, 2)
        view[...] = CANARY
        self._buffers.append((name, view, heads, index))

    def track_whole(self, name, tensor, index="kv", rows=1):
        """A buffer that every rank holds, whose entries of so many rows are moved whole."""
        data = tensor.view(torch.uint8).numpy()
        view = data[: len(data) // rows * rows].reshape(len(data) // rows, 1, 1, -1)
        view[...] = CANARY
        self._buffers.append((name, view, [0], index))

    def expect_no_draft(self):
        self._unsent = "draft"

    def compute(self, pages, mamba_slot):
        for name, view, heads, index in self._buffers:
            where = [mamba_slot] if index == "mamba" else pages
            view[where] = _values(name, view, heads, len(where))

    def check(self, pages, tokens, cached, mamba_slot):
        """All that was due has landed, and nothing else was touched. Leaves the buffers fresh."""
        for name, view, heads, index in self._buffers:
            where = [mamba_slot] if index == "mamba" else pages
            first = {"mamba": 0, "swa": len(pages) - WINDOW_PAGES}.get(
                index, cached // self.part.page_size
            )
            expected = np.full_like(view, CANARY)
            if self._unsent not in name.split():
                expected[where[first:]] = _values(name, view, heads, len(where))[first:]
            if view.shape[1] > 1 and index != "mamba" and (used := tokens % self.part.page_size):
                expected[pages[-1], used:] = view[pages[-1], used:]  # past the prompt's end
            np.testing.assert_array_equal(view, expected, err_msg=name)
            view[...] = CANARY


def _values(name, view, heads, pages):
    _, rows, _, item = view.shape
    token, head, byte = np.ix_(np.arange(pages * rows), heads, np.arange(item))
    mixed = (zlib.crc32(name.encode()) + token * 7919 + head * 104729 + byte * 31) * 2654435761
    return (mixed >> 13).astype(np.uint8).reshape(pages, *view.shape[1:])


def _track_kv(contents, cache, layers, heads, **how):
    for kind, buffers in (("k", cache.k_buffer), ("v", cache.v_buffer)):
        for layer, buffer in zip(layers, buffers, strict=True):
            contents.track(f"{kind} {layer}", buffer, heads, **how)


def _track_latents(contents, cache, layers):
    for layer, buffer in zip(layers, cache.kv_buffer, strict=True):
        contents.track(f"latent {layer}", buffer, [0])


def _stage(part):
    return {"layer_num": len(part.layers), "start_layer": part.layers.start}


def _heads(part, total=HEADS):
    return {"head_num": len(part.heads(total)), "head_dim": HEAD_DIM}


def attention(part, contents, kind=memory_pool.MHATokenToKVPool, **more):
    cache = kind(**part.common(**_stage(part), **_heads(part), **more))
    _track_kv(contents, cache, part.layers, part.heads())
    return cache


def fp8(part, contents):
    return attention(part, contents, dtype=torch.float8_e4m3fn)


def narrow_values(part, contents):
    return attention(part, contents, v_head_dim=HEAD_DIM // 2)


def shuffled(part, contents):
    """ROCm's AITER layout. SGLang picks it only where that library is, hence the subclass."""

    class Aiter(memory_pool.MHATokenToKVPool):
        _kv_vector_x = 8

    cache = Aiter(**part.common(**_stage(part), **_heads(part), kv_cache_layout="vectorized_5d"))
    cache.__class__ = memory_pool.MHATokenToKVPool
    _track_kv(contents, cache, part.layers, part.heads(), head_major=True)
    return cache


def _track_scales(contents, cache, layers, **how):
    heads = contents.part.heads()
    for name in ("k_scale", "v_scale", "native_k_scale", "native_v_scale"):
        for layer, scales in zip(
            layers, getattr(cache, f"{name}_buffer", None) or (), strict=False
        ):
            contents.track(f"{name} {layer}", scales, heads, head_major=scales.dim() > 3, **how)


def _block_scaled(part, contents, kind=memory_pool.MHATokenToKVPool, **more):
    cache = kind(**part.common(**_stage(part), **_heads(part) | {"head_dim": 64}, **more))
    _track_kv(contents, cache, part.layers, part.heads())
    _track_scales(contents, cache, part.layers)
    assert any(getattr(cache, name, None) for name in ("k_scale_buffer", "native_k_scale_buffer"))
    return cache


def mxfp8(part, contents):
    """With pages of 128 tokens, its scales are interleaved."""
    return _block_scaled(
        part, contents, memory_pool.MHATokenToKVPoolMXFP8, dtype=torch.float8_e4m3fn
    )


def mxfp4(part, contents):
    recipe = recipes.FP4MXBlock16KVCacheMethod()
    return _block_scaled(part, contents, dtype=torch.float4_e2m1fn_x2, quant_method=recipe)


def nvfp4(part, contents, native=False):
    recipe = recipes.NVFP4KVCacheMethod(LAYERS, "cpu", part.page_size, native_scale_layout=native)
    return _block_scaled(part, contents, dtype=torch.float4_e2m1fn_x2, quant_method=recipe)


def native_nvfp4(part, contents):
    """As on Blackwell, where the scales are also kept in the order that TensorRT's kernels read."""
    cache = nvfp4(part, contents, native=True)
    assert cache.native_k_scale_buffer
    return cache


def mla_fp4(part, contents):
    shape = {"kv_lora_rank": 48, "qk_rope_head_dim": 16, "dtype": torch.float4_e2m1fn_x2}
    cache = memory_pool.MLATokenToKVPoolFP4(**part.common(**_stage(part), **shape))
    _track_latents(contents, cache, part.layers)
    for layer, scales in zip(part.layers, cache.kv_scale_buffer, strict=True):
        contents.track(f"scales {layer}", scales, [0])
    return cache


def draft(part, contents):
    cache = memory_pool.MHATokenToKVPool(**part.common(layer_num=2, **_heads(part, 8)))
    _track_kv(contents, cache, ["draft 0", "draft 1"], part.heads(8))
    return cache


def mla(part, contents):
    shape = {"kv_lora_rank": 24, "qk_rope_head_dim": 8}
    cache = memory_pool.MLATokenToKVPool(**part.common(**_stage(part), **shape))
    _track_latents(contents, cache, part.layers)
    return cache


def sparse(part, contents, layers=None, **more):
    """DeepSeek's sparse attention: MLA and an index, which layer 2 borrows from another."""
    stage = {"layer_num": len(layers)} if layers else _stage(part)
    layers = layers or part.layers
    shape = {"kv_lora_rank": 24, "qk_rope_head_dim": 8, "kv_cache_dim": 32, "index_head_dim": 128}
    skips = [layer == 2 for layer in layers]
    cache = memory_pool.DSATokenToKVPool(
        **part.common(**stage, **shape, skip_topk_layers=skips, **more)
    )
    _track_latents(contents, cache, layers)
    for layer, buffer in zip(layers, cache.index_key_cache.buffer, strict=True):
        if len(buffer) and not more:
            contents.track(f"index {layer}", buffer, [0], "dsa")
    return cache


def sparse_draft(part, contents):
    return sparse(part, contents, layers=["draft 0"])


def sliding_window(part, contents, **more):
    cache = SWAKVPool(
        **part.common(size_swa=TOKENS, **_heads(part) | more),
        full_attention_layer_ids=part.full_layers,
        swa_attention_layer_ids=part.other_layers,
    )
    _track_kv(contents, cache.full_kv_pool, part.full_layers, part.heads())
    _track_kv(contents, cache.swa_kv_pool, part.other_layers, part.heads(), index="swa")
    _track_scales(contents, cache.full_kv_pool, part.full_layers)
    _track_scales(contents, cache.swa_kv_pool, part.other_layers, index="swa")
    return cache


def mxfp8_window(part, contents):
    kind, dtype = memory_pool.MHATokenToKVPoolMXFP8, torch.float8_e4m3fn
    return sliding_window(part, contents, token_to_kv_pool_class=kind, dtype=dtype, head_dim=64)


def gated_delta(part, contents, groups=(32, 32, 64)):
    """Qwen3-Next's state. Its conv channels are queries, keys and values, each sharded apart."""
    shape = Mamba2StateShape.create(
        tp_world_size=part.tp_size,
        intermediate_size=64,
        n_groups=4,
        num_heads=8,
        head_dim=8,
        state_size=8,
        conv_kernel=4,
        conv_shard_groups=groups and list(groups),
    )
    params = Mamba2CacheParams(shape=shape, layers=part.other_layers)
    cache = _hybrid(part, contents, params, (32, 32, 64), conv_rows=1)
    _track_kv(contents, cache.full_kv_pool, part.full_layers, part.heads())
    return cache


def mamba2(part, contents):
    return gated_delta(part, contents, groups=None)


def kimi(part, contents):
    """MLA beside a conv state whose channels are its second axis."""
    shape = KimiLinearStateShape.create(tp_world_size=part.tp_size, num_heads=8, head_dim=8)
    params = KimiLinearCacheParams(shape=shape, layers=part.other_layers)
    latent = {"use_mla": True, "kv_lora_rank": 24, "qk_rope_head_dim": 8}
    cache = _hybrid(part, contents, params, (64, 64, 64), conv_rows=3, **latent)
    _track_latents(contents, cache.full_kv_pool, part.full_layers)
    return cache


def _hybrid(part, contents, params, groups, conv_rows, **more):
    layers = part.other_layers
    states = memory_pool.MambaPool(
        size=4, spec_state_size=4, cache_params=params, mamba_layer_ids=layers, device="cpu"
    )
    channels = np.concatenate([1000 * n + part.heads(group) for n, group in enumerate(groups)])
    (convs,), temporals = states.mamba_cache.conv, states.mamba_cache.temporal
    for layer, conv, temporal in zip(layers, convs, temporals, strict=True):
        contents.track(f"conv {layer}", conv, channels, "mamba", rows=conv_rows)
        contents.track(f"temporal {layer}", temporal, part.heads(8), "mamba", rows=1)
    return memory_pool.HybridLinearKVPool(
        **part.common(**_heads(part), **more),
        full_attention_layer_ids=part.full_layers,
        mamba_pool=states,
        start_layer=part.layers.start,
    )
