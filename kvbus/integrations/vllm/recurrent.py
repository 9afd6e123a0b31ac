"""How a recurrent layer's state is arranged: Mamba, the gated delta rule, and their kin.

A block holds one request's state after some token. For Mamba-2 and gated delta layers that is the
last few inputs of a convolution, and a matrix for each head. Both can be cut up between TP ranks.
"""

from __future__ import annotations

from itertools import accumulate

import torch
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.platforms import current_platform

from kvbus import Buffer
from kvbus.integrations.vllm.formats import Layer, opaque

# The convolution's channels are three runs, and each is sharded by itself. This says which run
# has a channel for each row of each head's matrix. The other two are of one size.
_VALUES_RUN = {"MAMBA2": 0, "GDN_ATTN": 2}


def describe(layer: Layer) -> list[Buffer]:
    """The buffers of a recurrent layer. Each is opaque by head, with one state in a block."""
    spec, family = layer.spec, layer.spec.mamba_type.name
    known = family in _VALUES_RUN and hasattr(layer.module, "conv_kernel_size")
    if not known or len(spec.shapes) != 2 or spec.tp_replicated:
        dtypes = (str(dtype).removeprefix("torch.") for dtype in spec.dtypes)
        return [opaque(layer, f"{family} {spec.shapes} {' '.join(dtypes)}")]

    def by_head(data: torch.Tensor, kind: str) -> Buffer:
        # A CPU's kernels need not keep a matrix the same way round as a GPU's.
        kind, total = f"{kind} on {current_platform.device_type}", data.shape[1] * layer.shards
        return layer.buffer(data, kind, opaque=True, total_heads=total)

    conv, ssm = layer.module.kv_cache
    inputs = layer.module.conv_kernel_size - 1  # any more are for draft tokens
    if is_conv_state_dim_first():
        views = {"conv": conv[..., :inputs]}
    else:
        views = {f"conv input {n}": conv[:, n, :, None] for n in range(inputs)}
    buffers = [by_head(ssm.flatten(2), "ssm")]
    for kind, view in views.items():
        values = ssm.shape[1] * ssm.shape[2]
        sizes = [(view.shape[1] - values) // 2] * 2
        sizes.insert(_VALUES_RUN[family], values)
        runs = view.tensor_split(list(accumulate(sizes[:-1])), dim=1)
        buffers += [by_head(run, f"{kind}, run {n}") for n, run in enumerate(runs)]
    return buffers
