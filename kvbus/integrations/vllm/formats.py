"""How an attention layer's cache is arranged.

vLLM declares every cache as a tensor of [blocks, heads, tokens, content], with strides for its
layout, such as NHD or HND. It promises only that a block's bytes lie there: some kernels tile
them in a way of their own. So a cache is opaque, and pairs only with its like, unless its backend
is known here.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import vllm
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import KVQuantMode

from kvbus import Buffer
from kvbus.integrations.vllm.config import unsupported

# Backends go by class name. Most can't be imported without their hardware, and `get_name` gives
# FLASH_ATTN for two of them.
_K_THEN_V_IN_EACH_ROW = {
    "AiterFlashAttentionBackend",
    "FlashAttentionBackend",
    "FlashAttentionDiffKVBackend",
    "FlashInferBackend",
    "FlexAttentionBackend",
    "RocmAiterUnifiedAttentionBackend",
    "TritonAttentionBackend",
    "TritonAttentionDiffKVBackend",
}
_SPARSE_WITH_A_LATENT_IN_EACH_ROW = {
    "FlashAttnMLASparseBackend",
    "FlashInferMLASparseSM90Backend",
    "FlashInferMLASparseTRTLLMBackend",
    "FlashMLASparseBackend",
}
_ISAS_THAT_ONLY_TRANSPOSE_K = ("vec", "vec16")


class Layer(NamedTuple):
    """One cache of one layer, as vLLM declares it.

    `module` is vLLM's module for it. `total_heads` counts the heads of all TP ranks, and `shards`
    is how many of those ranks may hold different bytes.
    """

    number: int
    cache: torch.Tensor
    module: Any
    spec: Any
    total_heads: int
    shards: int

    def buffer(self, data: torch.Tensor, kind: str, **holds: Any) -> Buffer:
        return Buffer(data, kind, self.number, **{"total_heads": self.total_heads, **holds})


def describe(layer: Layer) -> list[Buffer]:
    """The buffers of an attention layer's cache."""
    backend = _storing(layer.module.get_attn_backend())
    if layer.cache.ndim != 4:
        raise unsupported(f"{backend.__name__}'s cache of shape {tuple(layer.cache.shape)}")
    known = layer.spec.tokens_per_state == 1 and _known_form(layer, backend)
    dtype = getattr(layer.module, "kv_cache_dtype", layer.cache.dtype)
    return known or [opaque(layer, f"{backend.__name__} {dtype}")]


def opaque(layer: Layer, name: str) -> Buffer:
    """Whole blocks, under a kind that names all that the order of their bytes may depend on."""
    cache = layer.cache
    axes = sorted((1, 2, 3), key=lambda axis: (cache.shape[axis] > 1, -cache.stride()[axis]))
    blocks = cache.permute(0, *axes)
    if not blocks[0].is_contiguous():
        raise unsupported(
            f"the cache of {name} in a layout that scatters a block's bytes; "
            "set VLLM_KV_CACHE_LAYOUT=LBHNC"
        )
    shape = " ".join(f"{'BHNC'[axis]}{cache.shape[axis]}" for axis in axes)
    hardware = current_platform.device_name
    if capability := current_platform.get_device_capability():
        hardware += f" {capability.major}.{capability.minor}"
    kind = f"{name[-128:]}, {shape}, on {hardware}, vLLM {vllm.__version__.partition('+')[0]}"
    return layer.buffer(blocks.view(len(cache), -1), kind, opaque=True, total_heads=layer.shards)


def _storing(backend: Any) -> Any:
    """The backend that decides the format, inside those that vLLM builds at run time.

    A composite's two backends share one cache. Chunked local attention is a subclass that only
    builds other metadata.
    """
    if hasattr(backend, "general_backend_cls"):
        return _storing(backend.general_backend_cls)
    if {name for name in vars(backend) if not name.startswith("_")} == {"get_builder_cls"}:
        return _storing(backend.__base__)
    return backend


def _known_form(layer: Layer, backend: Any) -> list[Buffer] | None:
    name, spec, rows = backend.__name__, layer.spec, layer.cache.transpose(1, 2)
    if name == "DeepseekV32IndexerBackend" and not current_platform.is_rocm():
        # Sparse MLA's index. A block has the FP8 keys of all its tokens, and then their scales.
        return [layer.buffer(_by_head(layer, layer.cache), "index", opaque=True)]
    if name == "TritonAttentionBackend" and spec.kv_quant_mode.is_per_token_head:
        return [layer.buffer(rows, f"kv-{layer.module.kv_cache_dtype}")]  # scales are in the row
    if name == "FlashMLASparseBackend" and layer.module.kv_cache_dtype == "fp8_ds_mla":
        return [layer.buffer(rows, "latent-fp8_ds_mla")]  # and so are these
    if (encoding := _encoding(layer)) is None:
        return None
    if spec.num_head_slots is None and spec.state_content_bytes is None:
        return _dense_form(layer, backend, encoding)
    return _rocm_form(layer, name, encoding) if spec.num_head_slots == 2 else None


def _dense_form(layer: Layer, backend: Any, encoding: str) -> list[Buffer] | None:
    """For a cache with one plain K and V, or one latent, for each token and head."""
    name, rows, size = backend.__name__, layer.cache.transpose(1, 2), layer.spec.head_size
    if name in _K_THEN_V_IN_EACH_ROW:
        parts = [] if encoding else _k_and_v(layer, rows[..., :size], rows[..., size:])
        return [layer.buffer(rows, "kv" + encoding, parts=parts)]
    bases = {base.__name__ for base in backend.__mro__}
    if "MLACommonBackend" in bases or name in _SPARSE_WITH_A_LATENT_IN_EACH_ROW:
        return [layer.buffer(rows, "latent" + encoding)]
    if name == "CPUAttentionBackend":  # each instruction set tiles a head in its own way
        heads, isa, parts = _by_head(layer, layer.cache), layer.module.isa, []
        if isa in _ISAS_THAT_ONLY_TRANSPOSE_K and not encoding and size == layer.spec.head_size_v:
            k, v = heads.chunk(2, dim=2)
            k, v = torch.unflatten(k, 2, (size, -1)), torch.unflatten(v, 2, (-1, size))
            parts = _k_and_v(layer, k.permute(0, 3, 1, 2), v.transpose(1, 2))
        return [layer.buffer(heads, f"cpu-{isa}{encoding}", opaque=True, parts=parts)]
    return None


def _rocm_form(layer: Layer, backend: str, encoding: str) -> list[Buffer] | None:
    """K and V lie apart, each tiled for ROCm's kernels."""
    k, v = layer.cache.unbind(1)
    if backend == "RocmAttentionBackend":
        sides = {"rocm-k": _by_head(layer, k), "rocm-v": _by_head(layer, v)}
    elif backend == "AiterFlashAttentionBackend":
        sides = {"aiter-shuffled-k": k.view(len(k), -1), "aiter-shuffled-v": v.view(len(v), -1)}
    else:
        return None
    return [layer.buffer(data, kind + encoding, opaque=True) for kind, data in sides.items()]


def _k_and_v(layer: Layer, k: torch.Tensor, v: torch.Tensor) -> list[Buffer]:
    """For a peer that keeps the two in another form, as SGLang does."""
    return [layer.buffer(k, "k"), layer.buffer(v, "v")]


def _by_head(layer: Layer, blocks: torch.Tensor) -> torch.Tensor:
    return blocks.view(len(blocks), layer.spec.num_kv_heads, -1)


def _encoding(layer: Layer) -> str | None:
    """vLLM stores every FP8 as uint8, so the kind tells them apart. None for anything else."""
    if layer.spec.kv_quant_mode == KVQuantMode.NONE:
        return ""
    dtype = getattr(layer.module, "kv_cache_dtype", None)
    if dtype == "fp8_e5m2":
        return "-float8_e5m2"
    if dtype in ("fp8", "fp8_e4m3"):
        return "-" + str(current_platform.fp8_dtype()).removeprefix("torch.")
    return None
