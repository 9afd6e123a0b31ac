"""What the copier needs of a device."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvbus.errors import KVBusError
from kvbus.layout.memory import bytes_at
from kvbus.layout.regions import Region

# `enable_fp_fusion` is set only to silence a Triton warning: the kernels use no floats.
LAUNCH_OPTIONS = {"num_warps": 8, "enable_fp_fusion": False}


class Allocation(NamedTuple):
    """Contiguous bytes that kvbus owns: on a device, or in host memory that a device can reach."""

    address: int
    size: int
    # The tensor or array of bytes that it is part of, and where in that it starts. Memory that
    # the driver mapped has none, so only the kernel can address it.
    owner: Any = None
    offset: int = 0

    @classmethod
    def of(cls, array: NDArray[np.uint8]) -> Allocation:
        return cls(array.ctypes.data, array.size, array)

    def part(self, start: int, size: int) -> Allocation:
        assert 0 <= start <= self.size - size
        return Allocation(self.address + start, size, self.owner, self.offset + start)

    @property
    def array(self) -> Any:
        return self.owner[self.offset : self.offset + self.size]

    @property
    def host_bytes(self) -> NDArray[np.uint8]:
        """A NumPy view. Only for host memory."""
        return bytes_at(self.address, self.size, self.owner)


class SharedMemory(NamedTuple):
    """Device memory that other processes map by its descriptor. It lives until all have closed."""

    allocation: Allocation
    fd: int
    close: Callable[[], None]


class Work:
    """A handle on all that had been queued on kvbus's stream when it was made: a GPU event."""

    def __init__(self, event: Any = None) -> None:
        self._event = event

    def finish(self) -> None:
        """Block until it has run. This is the only place where kvbus waits for a device."""
        if (event := self._event) is not None:
            event.synchronize()
            self._event = None


class Device(ABC):
    """One device, and the stream on which kvbus queues its work there.

    That stream waits for no other, and no other waits for it. Call `bind` before anything else
    on each thread.
    """

    kind: str  # of memory, as `Transport.memory` names it
    multiprocessors: int
    # The fewest and the most words that a kernel may take in one step. Each size is a compilation.
    tile_words = (2048, 2048)

    def __init__(self, name: str) -> None:
        self.name = name

    @abstractmethod
    def bind(self) -> None:
        """Make this the calling thread's device, and kvbus's stream its stream."""

    @abstractmethod
    def allocate(self, nbytes: int) -> Allocation: ...

    @abstractmethod
    def allocate_pinned(self, nbytes: int) -> Allocation:
        """Host memory that the device can read and write."""

    @abstractmethod
    def view(self, region: Region, owner: object) -> Any:
        """A pool's memory as a flat array of bytes. Raises if it is not on this device."""

    @abstractmethod
    def copy(self, target: Any, source: Any) -> None:
        """Queue a copy between two arrays of one size, each pinned or on the device."""

    @abstractmethod
    def queued(self) -> Work:
        """What has been queued so far."""

    def load_kernels(self) -> ModuleType:
        """The `kernels` module, or raise why it can't run here."""
        raise KVBusError(f"there is none for {self.kind} memory")

    def launch(self, kernel: Any, programs: int, plan: int, tile_words: int) -> None:
        """Queue one of the kernels."""
        kernel[(programs,)](plan, TILE=tile_words, **LAUNCH_OPTIONS)

    def identity(self) -> str:
        """The same in every process of the host, which a device's number is not."""
        raise KVBusError(f"{self.kind} memory can't be shared this way")

    def share(self, nbytes: int) -> SharedMemory:
        raise KVBusError(f"{self.kind} memory can't be shared this way")

    def map_shared(self, fd: int, nbytes: int, identity: str) -> SharedMemory:
        """Map what the device with this identity has shared. It owns `fd`, even if it raises."""
        raise KVBusError(f"{self.kind} memory can't be shared this way")
