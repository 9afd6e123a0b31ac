"""Real devices, driven through torch."""

from __future__ import annotations

import functools
import importlib
import threading
from types import ModuleType
from typing import Any

from kvbus.errors import KVBusError
from kvbus.layout.regions import Region
from kvbus.transport.device import cuda_sharing
from kvbus.transport.device.base import Allocation, Device, SharedMemory, Work
from kvbus.transport.device.gpu_driver import GpuDriver

_thread = threading.local()  # `device` is the one that this thread was last bound to


@functools.cache
def open_accelerator(name: str) -> Accelerator:
    """The process's one object for this device. Its managers therefore share one stream."""
    torch = importlib.import_module("torch")
    return (Gpu if torch.device(name).type == "cuda" else Accelerator)(name, torch)


class Accelerator(Device):
    """Any device that torch has streams for, such as an NPU. It runs no kernel of kvbus's."""

    def __init__(self, name: str, torch: Any) -> None:
        super().__init__(name)
        self._torch = torch
        self._device = torch.device(name)
        self._module = torch.get_device_module(self._device)
        self.kind = self._device.type
        self._stream: Any = None
        self._starting = threading.Lock()

    def bind(self) -> None:
        if getattr(_thread, "device", None) is not self:
            self._enter()
            with self._starting:
                self._stream = self._stream or self._new_stream()
            self._module.set_stream(self._stream)
            _thread.device = self

    def allocate(self, nbytes: int) -> Allocation:
        # Safe to use at once: torch reuses freed memory only on the stream that allocated it, so no
        # kernel on another stream can still be touching this.
        return self._empty(nbytes, device=self._device)

    def allocate_pinned(self, nbytes: int) -> Allocation:
        return self._empty(nbytes, device="cpu", pin_memory=True)

    def view(self, region: Region, owner: Any) -> Any:
        torch = self._torch
        if isinstance(owner, torch.Tensor) and owner.device == self._device:
            storage = owner.untyped_storage()
            offset = region.address - storage.data_ptr()
            if 0 <= offset <= storage.nbytes() - region.size:
                whole = torch.empty(0, dtype=torch.uint8, device=owner.device).set_(storage)
                return whole[offset : offset + region.size]
        return self._view_pointer(region)

    def copy(self, target: Any, source: Any) -> None:
        target.copy_(source, non_blocking=True)

    def queued(self) -> Work:
        return Work(self._stream.record_event())

    def _enter(self) -> None:
        self._module.set_device(self._device)  # or this thread would make a context on device 0

    def _new_stream(self) -> Any:
        return self._module.Stream(self._device, priority=-1)

    def _view_pointer(self, region: Region) -> Any:
        raise KVBusError("give the tensor behind each raw pointer as its `owner`")

    def _empty(self, nbytes: int, **where: Any) -> Allocation:
        tensor = self._torch.empty(nbytes, dtype=self._torch.uint8, **where)
        return Allocation(tensor.data_ptr(), nbytes, tensor)


class Gpu(Accelerator):
    """An NVIDIA or AMD GPU. torch calls both "cuda"."""

    def __init__(self, name: str, torch: Any) -> None:
        super().__init__(name, torch)
        self.kind = "rocm" if torch.version.hip else "cuda"
        self.multiprocessors = self._module.get_device_properties(name).multi_processor_count
        self._number: int = self._device.index
        self._driver = GpuDriver(torch, self._number)

    def load_kernels(self) -> ModuleType:
        kernels = importlib.import_module("kvbus.transport.device.kernels")
        if kernels.INTERPRETED:  # it would follow the GPU's addresses in host memory
            raise KVBusError(
                f"TRITON_INTERPRET is set, and the interpreter can't reach {self.name}"
            )
        return kernels

    def identity(self) -> str:
        return cuda_sharing.identity(self._number)

    def share(self, nbytes: int) -> SharedMemory:
        return cuda_sharing.create(self._number, nbytes)

    def map_shared(self, fd: int, nbytes: int, identity: str) -> SharedMemory:
        return cuda_sharing.map_from(self._number, fd, nbytes, identity)

    def _enter(self) -> None:
        self._driver.enter()
        super()._enter()

    def _new_stream(self) -> Any:
        # Make the stream through the driver. torch hands out streams from a small pool, so one of
        # those could also be the inference engine's.
        return self._module.ExternalStream(self._driver.new_stream(), device=self._device)

    def _view_pointer(self, region: Region) -> Any:
        flat = self._torch.as_tensor(_CudaBytes(region), device=self._device)
        if flat.data_ptr() != region.address:  # it made a copy
            raise KVBusError(f"the pointer {region.address:#x} is on another device")
        return flat


class _CudaBytes:
    """A raw GPU pointer, in the form that torch takes without copying."""

    def __init__(self, region: Region) -> None:
        self.__cuda_array_interface__ = {
            "version": 2,
            "typestr": "|u1",
            "shape": (region.size,),
            "data": (region.address, False),
        }
