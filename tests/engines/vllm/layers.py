"""Stand-ins for a model's layers, with vLLM's own specs, backends and cache views.

Each writes numbers that depend on the tokens so far, the layer and the global head. Like the real
layer, it first reads what earlier tokens left, and it raises if any of that is wrong.
"""

import torch
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.mamba.mamba_utils import (
    MambaStateShapeCalculator,
    is_conv_state_dim_first,
)
from vllm.utils.torch_utils import nvfp4_split_data_scale
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.attention.backends.mla.indexer import DeepseekV32IndexerBackend
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum
from vllm.v1.attention.ops.paged_attn import PagedAttention
from vllm.v1.core import single_type_kv_cache_manager as managers

from kvbus.integrations.vllm.versions import HAS_MANAGER_CONFIGS

WINDOW, CHUNK = 33, 32
_PACKED_LATENTS = {"fp8_ds_mla": 656, "nvfp4_ds_mla": 352}


class WrongKV(AssertionError):
    pass


def declare(manager, spec_class, fields, **settings):
    """What a layer tells vLLM's planner. Before 0.35, its spec's class chose the manager."""
    if not HAS_MANAGER_CONFIGS:
        return getattr(specs, spec_class)(**fields, **settings)
    kept = spec_class if spec_class in ("MLAAttentionSpec", "MambaSpec") else "AttentionSpec"
    return getattr(managers, manager).layer_config(getattr(specs, kept)(**fields), **settings)


def _numbers(history, layer, heads, view_number, like):
    """For each token and head, an item shaped like those of `like`."""
    values = history[:, None] + 31 * layer + 7 * heads + 101 * view_number
    values = values[..., None] + torch.arange(like[0, 0, 0].numel())
    return (values % 251).to(like.dtype).view(len(history), *like.shape[2:])


class Attention:
    """`letter` is F for full attention, W for a sliding window and C for chunks."""

    def __init__(self, letter, number, model, shape, tp_rank, backend):
        self.letter, self.number, self.shape, self.backend = letter, number, shape, backend
        self.kv_cache_dtype, self.isa = shape.cache_dtype, shape.isa
        total = 1 if model.use_mla else model.get_total_num_kv_heads()
        self.heads = tp_rank * total // shape.tp + torch.arange(max(1, total // shape.tp))
        self.size, self.is_mla = model.get_head_size(), model.use_mla

    def get_attn_backend(self):
        return self.backend

    def declared(self):
        fields = {
            "block_size": self.shape.block_size,
            "num_kv_heads": len(self.heads),
            "head_size": self.size,
            "dtype": torch.float32 if self.kv_cache_dtype == "auto" else torch.uint8,
            "kv_quant_mode": specs.get_kv_quant_mode(self.kv_cache_dtype),
        }
        if self.is_mla:
            packed = _PACKED_LATENTS.get(self.kv_cache_dtype)
            fields |= {"max_tp_shards": 1, "state_content_bytes": packed}
        base = specs.MLAAttentionSpec if self.is_mla else specs.AttentionSpec
        custom = self.backend.customize_spec(base(**fields))
        fields |= {
            name: getattr(custom, name) for name in ("num_head_slots", "state_content_bytes")
        }
        self.page_bytes = custom.page_size_bytes
        if self.letter == "W":
            return declare(
                "SlidingWindowManager", "SlidingWindowSpec", fields, sliding_window=WINDOW
            )
        if self.letter == "C":
            names = "ChunkedLocalAttentionManager", "ChunkedLocalAttentionSpec"
            return declare(*names, fields, attention_chunk_size=CHUNK)
        spec_class = "MLAAttentionSpec" if self.is_mla else "FullAttentionSpec"
        return declare("FullAttentionManager", spec_class, fields)

    def bind_kv_cache(self, cache):
        self.cache = cache

    def run(self, blocks, history, computed):
        block_size, page_size = self.shape.block_size, self.cache.shape[2]
        position = torch.arange(-(-len(history) // block_size) * block_size)
        block = torch.tensor(blocks)[position // block_size]
        slot = block * block_size + position % block_size
        first = {"F": 0, "W": max(0, computed - WINDOW + 1), "C": computed // CHUNK * CHUNK}
        if not block[first[self.letter] :].all():
            raise WrongKV(f"layer {self.number} needs a block that vLLM has let go of")
        # All that is held, and not just what is attended to, since the prefix cache may serve it.
        read = (position < computed) & (block > 0)
        written, tail = slice(computed, len(history)), slice(len(history), None)
        for number, view in enumerate(self._views()):
            values = _numbers(history, self.number, self.heads, number, view)
            found = view[slot // page_size, slot % page_size]
            if not torch.equal(found[read], values[read[: len(history)]]):
                raise WrongKV(f"in layer {self.number}, heads {self.heads.tolist()}")
            if self.shape.has_state and found[tail].any():
                raise WrongKV(f"the last block of layer {self.number} has old bytes in its tail")
            view[slot[written] // page_size, slot[written] % page_size] = values[written]

    def _views(self):
        """What the backend's kernels find in the cache, each [page, row, head, ...]."""
        cache, heads, size = self.cache, len(self.heads), self.size
        if self.kv_cache_dtype == "nvfp4":
            sides = (nvfp4_split_data_scale(side) for side in cache.split(heads, dim=1))
            return [each.view(torch.uint8).transpose(1, 2) for side in sides for each in side]
        if "rocm" in self.backend.__module__ and cache.shape[3] == heads * size:
            k, v = PagedAttention.split_kv_cache(cache.transpose(0, 1), heads, size)
            return k.permute(0, 3, 1, 2, 4), v.permute(0, 3, 1, 2)
        if self.backend.get_name() == "CPU_ATTN":
            k, v = cache.view(len(cache), heads, 2, -1).unbind(2)
            tiled_k = k.unflatten(2, (size, -1)).permute(0, 3, 1, 2)
            return tiled_k, v.unflatten(2, (-1, size)).transpose(1, 2)
        return cache.transpose(1, 2).chunk(1 if self.is_mla else 2, dim=-1)


class Index:
    """DeepSeek-V3.2's index: in each block, 128 bytes of key for each token, then the scales."""

    letter, heads = "F", torch.arange(1)
    bind_kv_cache, run = Attention.bind_kv_cache, Attention.run

    def __init__(self, number, shape):
        self.number, self.shape = number, shape

    def get_attn_backend(self):
        return DeepseekV32IndexerBackend

    def declared(self):
        fields = {"num_kv_heads": 1, "max_tp_shards": 1, "head_size": 132, "dtype": torch.uint8}
        fields |= {"block_size": self.shape.block_size, "cache_role": specs.SparseCacheRole.INDEXER}
        return declare("FullAttentionManager", "MLAAttentionSpec", fields)

    def _views(self):
        rows = self.cache.shape[2]
        sides = self.cache.view(len(self.cache), -1).split([128 * rows, 4 * rows], dim=1)
        return [side.unflatten(1, (rows, 1, -1)) for side in sides]


class Recurrent(MambaBase):
    """`letter` is G for the gated delta rule, M for Mamba-2 and L for linear attention."""

    conv_kernel_size = 4

    def __init__(self, letter, number, shape, tp_rank, page_bytes):
        self.letter, self.number, self.shape, self.tp_rank = letter, number, shape, tp_rank
        self.page_bytes = page_bytes
        self.block_size = shape.block_size if shape.prefix_caching else 256

    @property
    def mamba_type(self):
        return MambaAttentionBackendEnum[
            {"G": "GDN_ATTN", "M": "MAMBA2", "L": "LINEAR"}[self.letter]
        ]

    def get_state_shape(self):
        tp, drafts, shapes = self.shape.tp, self.shape.draft_tokens, MambaStateShapeCalculator
        if self.letter == "G":
            return shapes.gated_delta_net_state_shape(tp, 4, 8, 6, 8, 4, drafts)
        if self.letter == "M":
            return shapes.mamba2_state_shape(tp, 64, 4, 8, 8, 6, 4, drafts)
        return shapes.linear_attention_state_shape(8, tp, 8)

    def get_state_dtype(self):
        return (torch.bfloat16, torch.float32)[-len(self.get_state_shape()) :]

    def declared(self):
        fields = {
            "block_size": self.block_size,
            "shapes": tuple(self.get_state_shape()),
            "dtypes": self.get_state_dtype(),
            "page_size_padded": self.page_bytes,
            "mamba_type": self.mamba_type,
        }
        caching = self.shape.prefix_caching
        settings = {"enable_prefix_caching": caching}
        if not HAS_MANAGER_CONFIGS:
            settings = {"mamba_cache_mode": "align" if caching else "none"}
        settings["num_speculative_blocks"] = self.shape.draft_tokens
        return declare("MambaManager", "MambaSpec", fields, **settings)

    def run(self, blocks, history, computed):
        before, after = (blocks[(n - 1) // self.block_size] for n in (computed, len(history)))
        for number, view in enumerate(self._views()):
            count = view.shape[2]
            heads = self.tp_rank * count + torch.arange(count)
            old, new = _numbers(history[[computed - 1, -1]], self.number, heads, number, view)
            if computed and not torch.equal(view[before, 0], old):
                raise WrongKV(f"in the state of layer {self.number}")
            view[after, 0] = new

    def _views(self):
        """Each [block, 1, head or channel, ...]. A rank has a share of each run of channels."""
        *conv, ssm = self.kv_cache
        if not conv:
            return [ssm[:, None]]
        channels = conv[0] if is_conv_state_dim_first() else conv[0].transpose(1, 2)
        runs = (24, 24, 64) if self.letter == "G" else (64, 24, 24)
        shares = channels[:, None, :, :3].split([run // self.shape.tp for run in runs], dim=2)
        return [ssm[:, None], *shares]
