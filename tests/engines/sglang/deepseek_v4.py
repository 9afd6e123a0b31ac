"""SGLang's own DeepSeek-V4 cache at a small size, tracked as in caches.py."""

from unittest import mock

import torch
from sglang.srt.mem_cache import deepseek_v4_memory_pool

from tests.engines.sglang.caches import FEWEST_PAGES

PAGE_SIZE = 256
RATIOS = (0, 4, 128, 4, 128, 4)


def cache(part, contents, ratios=RATIOS, name="", **more):
    tokens, layers = FEWEST_PAGES * PAGE_SIZE, range(len(ratios)) if name else part.layers
    settings = {
        "max_num_reqs": 4,
        "swa_size": tokens,
        "c4_size": tokens // 4,
        "c128_size": tokens // 128,
        "c4_state_pool_size": 16 * FEWEST_PAGES,
        "c128_state_pool_size": 0,
        "page_size": PAGE_SIZE,
        "swa_page_size": PAGE_SIZE,
        "dtype": torch.float8_e4m3fn,
        "c4_state_dtype": torch.float32,
        "c128_state_dtype": torch.float32,
        "qk_nope_head_dim": 448,
        "qk_rope_head_dim": 64,
        "indexer_head_dim": 128,
        "layer_num": len(layers),
        "device": "cpu",
        "enable_memory_saver": False,
        "compression_ratios": list(ratios),
        "start_layer": layers.start,
        "end_layer": layers.stop,
        "full_size": tokens,
    }
    pool = deepseek_v4_memory_pool.DeepSeekV4TokenToKVPool(**settings | more)
    windows = pool.unified_kv_pool or pool.swa_kv_pool or pool.request_window.state
    for layer, window in zip(layers, windows.kv_buffer, strict=True):
        if pool.unified_kv_pool:
            contents.track_whole(f"ring {layer}", window[: windows.swa_pages], "swa_ring")
        else:
            contents.track_whole(f"{name}window {layer}", window, "swa")
        if ratios[layer] and (ratios[layer] > 2 or layer in pool.kv_source_layers):
            _track_compressed(contents, pool, layer)
    return pool


def _track_compressed(contents, pool, layer):
    """Finds a layer's tensors as the model does."""
    ratio, number, compressed = pool.layer_mapping[layer]
    if unified := pool.unified_kv_pool:
        rows = unified.kv_buffer[layer - pool.start_layer][unified.swa_pages :]
        contents.track_whole(f"compressed {layer}", rows, rows=PAGE_SIZE // ratio)
    else:
        contents.track_whole(f"compressed {layer}", compressed.kv_buffer[number])
    if index := pool.index_pools.get(ratio):
        rows = PAGE_SIZE // ratio // index.page_size
        contents.track_whole(f"index {layer}", index.index_k_with_scale_buffer[number], rows=rows)
    for what, states in enumerate([pool.compress_state_pools, pool.indexer_compress_state_pools]):
        if state := states[layer]:
            # A state that belongs to the request is found by one index, as Mamba's is.
            index = "mamba" if state.request_scoped else "swa"
            tensor = state.kv_score_buffer.kv_score
            contents.track_whole(f"state {what} {layer}", tensor, index, state.ring_size)


def low_ratios(part, contents):
    """V4.1's ratios of 1 and 2, where layers share the KV of a source layer."""
    return cache(part, contents, (0, 2, 2, 2, 1, 1), kv_source_layers=(1, 3, 4))


def unified(part, contents):
    """ROCm's form, where a layer's window and compressed rows share a tensor."""
    with mock.patch("sglang.srt.layers.attention.dsv4.unified_kv_gate.is_unified_kv_triton"):
        pool = cache(part, contents)
    assert pool.unified_kv_pool
    return pool


def request_window(part, contents):
    """With encoder replay, each request has a window of its own."""
    with mock.patch.object(deepseek_v4_memory_pool, "get_exec") as flags:
        flags().features.enable_encoder_swa_bounded_replay = True
        flags().kernel.enable_deepseek_v4_fp4_indexer = True
        flags().graph.cuda_graph_config = None
        pool = low_ratios(part, contents)
    assert pool.request_window
    return pool


def half_precision_state(part, contents):
    return cache(part, contents, c4_state_dtype=torch.bfloat16)


def draft(part, contents):
    return cache(part, contents, (0,), "draft ")
