"""A dry run of vLLM's reload, which finds a bad update before anything has changed.

vLLM's reload first takes every layer's weights away, and a wrong name or shape leaves them so. It
rebuilds a layer from the update alone, so one with only q_proj loses its k_proj and v_proj.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.config import set_current_vllm_config
from vllm.distributed import get_pp_group, get_tp_group
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader.reload.layerwise import (
    _get_original_loader,
    get_layerwise_info,
)
from vllm.model_executor.model_loader.reload.meta import restore_layer_on_meta
from vllm.platforms import current_platform

from kvbus import UsageError
from kvbus.integrations import loading
from kvbus.integrations.vllm.agent import parameters

_WRITING = (torch.ops.aten.copy_, torch.ops.aten.fill_)


def rehearse(worker: Any, source: Any, *, whole: bool = False) -> loading.Update:
    """Raises UsageError unless `source.tensors` can be loaded. All TP ranks call it together.

    The result's `apply` is vLLM's reload.
    """
    model, config = worker.get_model(), worker.vllm_config
    if config.model_config.is_moe and current_platform.is_cpu():
        raise UsageError("on a CPU, vLLM's reload would leave the experts' weights unpacked")
    direct = hasattr(model, "_ckpt_param_names")
    if direct and current_platform.is_cpu() and (reason := parameters.why_out_of_reach(model)):
        raise UsageError(f"{reason}, so start vLLM with VLLM_RELOAD_MODE=layerwise to update them")
    whole |= direct  # 0.35's direct reload takes nothing less
    distinct = dict(model.named_parameters())
    tied = {name for name, _ in model.named_parameters(remove_duplicate=False)} - distinct.keys()
    writes, dry, followed = _Writes(), True, False

    def load(tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        nonlocal followed
        if not dry:
            worker.reload_weights(tensors)
            return
        with writes:
            model.load_weights(tensors)
        followed = True

    def gather(own: Any) -> list[Any]:
        """DP ranks that share experts can't meet here, so what they read goes unchecked."""
        return [(own[0], {})] if config.parallel_config.data_parallel_size > 1 else _gather(own)

    with set_current_vllm_config(config), _as_in_a_checkpoint(model):
        update = loading.Update(
            source,
            model,
            load=load,
            gather=gather,
            may_skip=lambda name: True,  # vLLM's loader raises for those that it does not know
        )
        if followed:
            _check_layers(model, writes, tied, whole, bool(config.model_config.quantization))
    dry = False
    return update


class _Writes(TorchDispatchMode):
    """Counts the values that a loader writes to each tensor's memory."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._counts: Counter[int] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket in _WRITING:
            self._counts[args[0].untyped_storage()._cdata] += args[0].numel()
        return func(*args, **(kwargs or {}))

    def to(self, tensor: torch.Tensor) -> int:
        return self._counts[tensor.untyped_storage()._cdata]


def _check_layers(
    model: Any, writes: _Writes, tied: set[str], whole: bool, quantized: bool
) -> None:
    """A layer must get all of its weights or none, though a quantized one may lack its scales."""
    needed: dict[str, tuple[Any, torch.Tensor]] = {
        name: (layer, parameter)
        for prefix, layer in model.named_modules()
        for name, parameter in layer.named_parameters(prefix, recurse=False)
        if name not in tied and parameter.numel() > 1 and (not quantized or name.endswith("weight"))
    }
    touched = {layer for layer, parameter in needed.values() if writes.to(parameter)}
    untouched = {layer for layer, _ in needed.values()} - touched
    for name, (layer, parameter) in needed.items():
        name, count = name.replace(".base_layer.", "."), writes.to(parameter)
        if not count and (whole or layer in touched):
            needs = "every weight" if whole else "all of each layer that it touches"
            raise UsageError(f"the update has nothing for {name!r}, and vLLM needs {needs}")
        # Other layers may be padded. That can't be told from a gap, which only a part may have.
        exact = untouched or (isinstance(layer, LinearBase) and not quantized)
        if exact and 0 < count < parameter.numel():
            raise UsageError(f"the update has only a part of {name!r}, which vLLM loads as one")
    if not touched and get_pp_group().world_size == 1:
        raise UsageError("the model takes none of these tensors")


@contextlib.contextmanager
def _as_in_a_checkpoint(model: Any) -> Iterator[None]:
    """Gives each layer the parameters that it had before vLLM repacked them, with no memory."""
    tables = [
        (table, table.copy())
        for layer in model.modules()
        for table in (
            layer._parameters,
            layer._buffers,
            layer._non_persistent_buffers_set,
            vars(layer),
        )
    ]
    try:
        for layer in model.modules():
            restore_layer_on_meta(layer, get_layerwise_info(layer))
            # An earlier reload has left its own loaders there, which now drop what they get.
            for tensor in (*layer.parameters(recurse=False), *layer.buffers(recurse=False)):
                if hasattr(tensor, "weight_loader"):
                    tensor.weight_loader = _get_original_loader(tensor)
        yield
    finally:
        for table, before in tables:
            table.clear()
            table.update(before)


def _gather(own: Any) -> list[Any]:
    group = get_tp_group()
    gathered = [own] * group.world_size
    if group.world_size > 1:
        torch.distributed.all_gather_object(gathered, own, group=group.cpu_group)
    return gathered
