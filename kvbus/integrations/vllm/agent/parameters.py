"""A worker's parameters as its kernels hold them: fused, sharded, and perhaps repacked."""

from __future__ import annotations

from typing import Any

import torch
import vllm
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.platforms import current_platform

from kvbus import KVBusError, UsageError, control

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CHUNK = 1 << 22  # values at a time, because a GPU has little memory to spare for wider copies
_MOST_VALUES = 1 << 20  # of one worker, in an answer


def named(model: Any) -> dict[str, torch.Tensor]:
    """By the names that they have without --enable-lora. Raises unless they hold all weights."""
    if reason := why_out_of_reach(model):
        raise UsageError(reason)
    return _by_name(model)


def sums(model: Any) -> dict[str, int] | None:
    """The sum of each parameter's bit patterns, at the speed of its memory."""
    if why_out_of_reach(model):
        return None
    return {name: _sum_of_bits(tensor) for name, tensor in _by_name(model).items()}


def check_finite(model: Any) -> None:
    for name, tensor in named(model).items():
        chunks = _chunks(tensor) if tensor.dtype.is_floating_point else ()
        if not all(chunk.float().isfinite().all() for chunk in chunks):
            raise KVBusError(f"weight {name!r} holds a NaN or an infinity")


def read(model: Any, name: str, limit: int | None) -> control.Tensor | None:
    """None if this worker does not have it. Floating-point numbers come as float32."""
    if (tensor := _by_name(model).get(name)) is None:
        return None
    if tensor.is_meta or not tensor.numel():
        raise UsageError(why_out_of_reach(model) or f"{name!r} is empty")
    values = tensor if limit is None else tensor.flatten()[:limit]
    if values.numel() > _MOST_VALUES:
        raise UsageError(f"{name!r} is too large for an answer; give a limit of {_MOST_VALUES}")
    return control.Tensor.of(values.cpu().float() if values.is_floating_point() else values.cpu())


def form_and_rank(worker: Any) -> tuple[str, int, int]:
    """All that decides how parameters are held, this worker's rank among them, and their number.

    vLLM gives a model without experts a DP size of 1, since its DP ranks are copies.
    """
    config = worker.vllm_config
    parallel, quantization = config.parallel_config, config.model_config.quantization
    if quantization and config.cache_config.cache_dtype != "auto":
        raise UsageError("the scales of its KV cache are no parameters, and can't go with them")
    if parallel.enable_eplb:
        raise UsageError("its experts move between ranks, so their weights can't go rank to rank")
    form = (
        f"vllm {vllm.__version__} {quantization or 'unquantized'} "
        f"tp{parallel.tensor_parallel_size} pp{parallel.pipeline_parallel_size} "
        f"dp{parallel.data_parallel_size} ep={parallel.enable_expert_parallel} "
        f"{current_platform.device_type} {current_platform.get_device_capability()}"
    )
    size = parallel.world_size
    rank = parallel.data_parallel_rank * size + parallel.rank
    return form, rank, parallel.data_parallel_size * size


def _by_name(model: Any) -> dict[str, torch.Tensor]:
    return {name.replace(".base_layer.", "."): each.data for name, each in model.named_parameters()}


def why_out_of_reach(model: Any) -> str | None:
    for layer in model.modules():
        as_loaded, _ = get_layerwise_info(layer).restore_metadata
        for name, parameter in layer.named_parameters(recurse=False):
            if parameter.is_meta:
                return "vLLM is in the middle of a reload"
            emptied = not parameter.numel() and name in as_loaded and as_loaded[name].numel()
            if emptied and parameter.is_cpu:
                return "vLLM's CPU kernels hold its linear layers' weights where none can read them"
    return None


def _chunks(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """In the order of its memory, so that a transposed one is not copied."""
    axes = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return torch.split(tensor.permute(axes).reshape(-1), _CHUNK)


def _sum_of_bits(tensor: torch.Tensor) -> int:
    integers = _INTEGERS[tensor.element_size()]
    return int(sum(chunk.view(integers).sum() for chunk in _chunks(tensor)))
