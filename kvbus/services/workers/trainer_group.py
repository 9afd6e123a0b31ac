"""A trainer's torch.distributed group, joined as SGLang joins it, so the same trainers work."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from kvbus.control import InitWeightsGroup
from kvbus.errors import KVBusError, UsageError
from kvbus.layout.memory import in_host_memory


class TrainerGroup:
    """One rank of a group whose rank 0, the trainer, broadcasts weights. Its calls block."""

    def __init__(self, command: InitWeightsGroup, device: str, timeout_s: float) -> None:
        name, backend = command.group_name, command.backend
        rank, size = command.rank_offset, command.world_size
        if not 0 < rank < size:
            raise UsageError(f"rank_offset must be from 1 to {size - 1}: the trainer is rank 0")
        if backend not in ("gloo", "nccl"):
            raise UsageError(f"the backend must be gloo or nccl, not {backend!r}")
        if backend == "nccl" and in_host_memory(device):
            raise UsageError(f"nccl needs a GPU, and this worker is on {device}; use backend=gloo")
        self._name = name
        self._device = device if backend == "nccl" else "cpu"
        timeout = timedelta(seconds=timeout_s)
        with self._naming("join"):
            master = command.master_address.strip("[]"), command.master_port
            stores: Any = dist  # its stubs don't export them
            store = stores.PrefixStore(name, stores.TCPStore(*master, size, False, timeout))
            # torch has no public call for a group that is not cut from the default one.
            c10d: Any = dist.distributed_c10d
            self._group, _ = c10d._new_process_group_helper(
                size, rank, [], dist.Backend(backend), store, group_name=name, timeout=timeout
            )
        c10d._world.pg_group_ranks[self._group] = {each: each for each in range(size)}

    def receive(
        self, dtypes: Sequence[str], shapes: Sequence[Sequence[int]], timeout_s: float
    ) -> list[torch.Tensor]:
        """One broadcast for each tensor, in order. They are kept in host memory."""
        tensors, kinds = [], [_dtype(name) for name in dtypes]
        options = dist.BroadcastOptions()
        options.rootRank, options.timeout = 0, timedelta(seconds=timeout_s)
        with self._naming("receive from"):
            for dtype, shape in zip(kinds, shapes, strict=True):
                tensor = torch.empty(tuple(shape), dtype=dtype, device=self._device)
                self._group.broadcast([tensor], options).wait()
                tensors.append(tensor.cpu())
        return tensors

    def leave(self) -> None:
        dist.destroy_process_group(self._group)

    @contextlib.contextmanager
    def _naming(self, verb: str) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            raise KVBusError(f"can't {verb} the weights group {self._name!r}: {cause}") from None


def _dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := getattr(torch, name.removeprefix("torch."), None), torch.dtype):
        raise UsageError(f"torch has no dtype {name!r}")
    return dtype
