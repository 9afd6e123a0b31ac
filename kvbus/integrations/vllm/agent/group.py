"""A worker's place in a trainer's gloo group. vLLM's own weight transfer has only NCCL."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import torch
from torch._C._distributed_c10d import BroadcastOptions, PrefixStore, ProcessGroupGloo, TCPStore


class GlooGroup:
    """It meets the trainer as SGLang does, so one trainer's code serves both engines.

    It is no group of `torch.distributed`'s, whose global state is vLLM's. Its calls block.
    """

    def __init__(
        self, name: str, address: str, port: int, rank: int, size: int, wait_s: float
    ) -> None:
        timeout = timedelta(seconds=wait_s)
        store = TCPStore(address.strip("[]"), port, size, is_master=False, timeout=timeout)
        # The trainer adds the first prefix, and torch the others as it makes the trainer's group.
        keys = PrefixStore("cpu/", PrefixStore(f"{name}/", PrefixStore(name, store)))
        self._group: Any = ProcessGroupGloo(keys, rank, size, timeout)

    def receive(self, shape: tuple[int, ...], dtype: str, wait_s: float) -> torch.Tensor:
        """The next tensor that rank 0 broadcasts."""
        tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
        options = BroadcastOptions()
        options.rootRank, options.timeout = 0, timedelta(seconds=wait_s)
        self._group.broadcast([tensor], options).wait()
        return tensor
