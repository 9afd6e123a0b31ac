"""Ranks whose pools are torch tensors on TEST_DEVICE, which may be a real GPU."""

from dataclasses import replace

import numpy as np
import torch

import kvbus
from tests.support.host import Host
from tests.support.oracle import DEVICE, Bank


class MirroredBank(Bank):
    """The oracle works on NumPy arrays, which are copied to and from the tensors."""

    def __init__(self, shape):
        self._mirrors = {}  # by the address of each array that owns its memory
        super().__init__(shape)

    def _on_device(self, entry, number):
        if not isinstance(entry, kvbus.Buffer):
            entry = kvbus.Buffer(entry, *self._labels[number])
        array = entry.data
        base = array if array.base is None else array.base
        if base.ctypes.data not in self._mirrors:
            host = torch.from_numpy(base.reshape(-1).view(np.uint8))
            self._mirrors[base.ctypes.data] = host, host.to(DEVICE, copy=True)
        _, tensor = self._mirrors[base.ctypes.data]
        address = tensor.data_ptr() + array.ctypes.data - base.ctypes.data
        where = {"strides": array.strides, "device": DEVICE, "owner": tensor}
        raw = kvbus.Buffer.from_address(address, array.shape, array.dtype, "", 0, **where)
        parts = [self._on_device(part, number) for part in entry.parts]
        return replace(entry, data=raw.data, parts=parts)

    def wipe(self, *byte):
        super().wipe(*byte)
        self._upload()

    def fill(self, *args):
        super().fill(*args)
        self._upload()

    def wrong(self):
        for host, tensor in self._mirrors.values():
            host.copy_(tensor)
        return super().wrong()

    def _upload(self):
        for host, tensor in self._mirrors.values():
            tensor.copy_(host)
        if DEVICE.startswith("cuda"):
            torch.cuda.current_stream(DEVICE).synchronize()


class MirroredHost(Host):
    BANK = MirroredBank

    def allocations(self):
        """How many torch has made on the GPU so far."""
        return torch.cuda.memory_stats(DEVICE)["allocation.all.allocated"]

    def begin_capture(self):
        """In the strictest mode, in which most calls on any other thread would break it."""
        self._counter = torch.zeros(1, device=DEVICE).add_(0)
        self._graph = torch.cuda.CUDAGraph()
        self._capture = torch.cuda.graph(self._graph, capture_error_mode="global")
        self._capture.__enter__()
        self._counter.add_(1)

    def end_capture(self):
        self._capture.__exit__(None, None, None)
        self._graph.replay()
        return self._counter.item()
