"""One description of a strided array, for NumPy arrays, torch tensors and raw pointers."""

from __future__ import annotations

import importlib
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvbus import limits
from kvbus.errors import KVBusError, UsageError, describe
from kvbus.layout import dtypes


def in_host_memory(device: str) -> bool:
    """True for "cpu", and for "cpu:0" and its like: host memory that is treated as a device's."""
    return device.partition(":")[0] == "cpu"


@dataclass(frozen=True)
class Memory:
    """A strided array on any device: its address, shape, strides in bytes, and owner."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    device: str = "cpu"
    writable: bool = True
    owner: object = None  # held so that the bytes outlive every transfer

    @classmethod
    def of(cls, data: Any) -> Memory:
        if isinstance(data, Memory):
            return data
        if isinstance(data, np.ndarray):
            dtype, writable = dtypes.name_of(data.dtype), data.flags.writeable
            return cls(data.ctypes.data, data.shape, data.strides, dtype, "cpu", writable, data)
        if hasattr(data, "data_ptr"):
            strides = tuple(stride * data.element_size() for stride in data.stride())
            dtype = dtypes.name_of(data.dtype)
            # A detached alias keeps the storage even if the caller points `data` elsewhere.
            owner = data.detach()
            return cls(
                data.data_ptr(), tuple(data.shape), strides, dtype, str(data.device), True, owner
            )
        raise UsageError(f"expected a NumPy array or a torch tensor, not {type(data).__name__}")

    @classmethod
    def at(
        cls,
        address: int,
        shape: Sequence[int],
        dtype: Any,
        strides: Sequence[int] | None,
        device: str,
        owner: object,
    ) -> Memory:
        name, device = dtypes.name_of(dtype), str(device)
        if not re.fullmatch(r"cpu|\w+:\d+", device):
            raise UsageError(
                f"device must be 'cpu' or have a number, like 'cuda:0', not {device!r}"
            )
        shape = tuple(limits.integer("a dimension", size) for size in shape)
        if strides is None:
            strides = [dtypes.width(name) * math.prod(shape[i + 1 :]) for i in range(len(shape))]
        if len(strides) != len(shape):
            raise UsageError(f"shape {shape} needs {len(shape)} strides, not {len(strides)}")
        strides = tuple(limits.integer("a stride", stride) for stride in strides)
        return cls(limits.integer("address", address, 1), shape, strides, name, device, True, owner)

    @classmethod
    def zeros(cls, shape: Sequence[int], dtype: str, device: str) -> Memory:
        """New memory on `device`, with no kernel still queued on it."""
        storage = dtypes.storage(dtype)
        if in_host_memory(device):
            array = np.zeros(shape, storage)
            return cls.at(array.ctypes.data, shape, array.dtype, None, device, array)
        try:
            torch = importlib.import_module("torch")
            tensor = torch.zeros(shape, dtype=getattr(torch, storage.name), device=device)
            torch.get_device_module(tensor.device).synchronize(tensor.device)
        except Exception as error:
            reason = describe(error).partition("\n")[0]
            raise KVBusError(f"can't allocate a pool on {device!r}: {reason}") from error
        return cls.of(tensor)

    @property
    def is_tensor(self) -> bool:
        """Whether the owner is a torch tensor that starts here, with elements of this type."""
        owner: Any = self.owner
        starts_here = hasattr(owner, "data_ptr") and owner.data_ptr() == self.address
        return starts_here and owner.element_size() == dtypes.width(self.dtype)

    def view(self) -> NDArray[Any]:
        """A NumPy view of host memory, which keeps the owner alive."""
        if not in_host_memory(self.device):
            raise UsageError(f"memory on {self.device} has no NumPy view")
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        raw = bytes_at(self.address, last + dtypes.width(self.dtype), self.owner)
        view = np.ndarray(self.shape, dtypes.storage(self.dtype), raw, strides=self.strides)
        view.flags.writeable = self.writable
        return view


def bytes_at(address: int, size: int, owner: object = None) -> NDArray[np.uint8]:
    return np.asarray(_RawBytes(address, size, owner))


class _RawBytes:
    """A raw host pointer in the form that NumPy takes without copying. It keeps `owner` alive."""

    def __init__(self, address: int, size: int, owner: object) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (size,),
            "data": (address, False),
        }
