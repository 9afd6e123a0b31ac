"""The device "cpu:0": host memory, with the kernels in Triton's interpreter."""

from __future__ import annotations

import importlib
import os
import threading
from types import ModuleType
from typing import Any

import numpy as np

from kvbus.errors import KVBusError
from kvbus.layout.memory import bytes_at
from kvbus.layout.regions import Region
from kvbus.layout.segment import Segment
from kvbus.transport.device.base import Allocation, Device, SharedMemory, Work

_interpreter = threading.Lock()  # it patches Triton's globals, so only one thread may be inside


class EmulatedDevice(Device):
    """A stand-in for a GPU. Work runs synchronously, and memory is shared as a sealed memfd."""

    kind = "emulated"
    multiprocessors = 8
    tile_words = (16, 1 << 15)  # the interpreter compiles nothing, and pays for each step

    def bind(self) -> None:
        pass

    def allocate(self, nbytes: int) -> Allocation:
        return Allocation.of(np.zeros(nbytes, np.uint8))

    def allocate_pinned(self, nbytes: int) -> Allocation:
        return self.allocate(nbytes)

    def view(self, region: Region, owner: object) -> Any:
        return bytes_at(region.address, region.size)

    def copy(self, target: Any, source: Any) -> None:
        target[...] = source

    def queued(self) -> Work:
        return Work()

    def load_kernels(self) -> ModuleType:
        # Triton reads the variable as it is imported, so it is not imported without it.
        if os.environ.get("TRITON_INTERPRET", "0") != "0":
            kernels = importlib.import_module("kvbus.transport.device.kernels")
            if kernels.INTERPRETED:
                return kernels
        raise KVBusError(f"on {self.name} it needs TRITON_INTERPRET=1")

    def launch(self, kernel: Any, programs: int, plan: int, tile_words: int) -> None:
        with _interpreter:
            super().launch(kernel, programs, plan, tile_words)

    def identity(self) -> str:
        return self.kind

    def share(self, nbytes: int) -> SharedMemory:
        return _shared(Segment.create("kvbus-ipc", nbytes))

    def map_shared(self, fd: int, nbytes: int, identity: str) -> SharedMemory:
        segment = Segment(fd, writable=False)
        if (identity, segment.bytes.size) != (self.kind, nbytes):
            raise KVBusError(f"the peer's memory on {identity} can't be mapped on {self.name}")
        return _shared(segment)


def _shared(segment: Segment) -> SharedMemory:
    """A segment goes with its last reference, so closing drops the only one."""
    held = [segment]
    return SharedMemory(Allocation(segment.address, segment.bytes.size), segment.fd, held.clear)
