"""NumPy arrays and torch tensors, as an offer reads them and as a receiver gets them."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvbus import limits
from kvbus.errors import KVBusError, UsageError
from kvbus.layout import dtypes
from kvbus.weights import boxes
from kvbus.weights.boxes import Box
from kvbus.weights.messages import Entry

_COMPLEX = ("complex64", "complex128")  # no KV cache has these, so `dtypes` does not
_PROBED_VALUES = 1024


@dataclass(frozen=True)
class TensorInfo:
    """A whole tensor's shape, and the name that torch gives its dtype, such as "bfloat16"."""

    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True, eq=False)
class Shard:
    """One rank's part of a tensor: `data` begins at the index `start` of a whole of `shape`."""

    data: Any
    shape: Sequence[int]
    start: Sequence[int]


class Offered:
    """A tensor or a shard that an offer holds. It is the caller's own memory, and not a copy."""

    def __init__(self, name: str, value: Any) -> None:
        limits.name("a tensor's name", name)
        try:
            shard = _as_shard(value)
            dtype = _dtype_name(shard.data.dtype)
            shape = tuple(limits.integer("its shape", size) for size in shard.shape)
            start = [limits.integer("its start", first) for first in shard.start]
            fits = len(start) == len(shape) == shard.data.ndim
            box = boxes.at(start, shard.data.shape) if fits else ()
            if not fits or boxes.common(box, boxes.whole(shape)) != box:
                raise UsageError(f"{tuple(shard.data.shape)} from {start} is not within {shape}")
            self._data = _readable(shard.data, dtype)
        except UsageError as error:
            raise UsageError(f"can't offer {name!r}: {error}") from None
        self.entry = Entry(name, dtype, shape, box)
        self.storage = storage(dtype)
        if self.gpu is not None:  # its queued kernels may yet write to it
            importlib.import_module("torch").get_device_module(self.gpu).synchronize(self.gpu)
        self._probed = self._probe()

    @property
    def gpu(self) -> Any:
        """Its torch device, or None in host memory."""
        return None if isinstance(self._data, np.ndarray) else self._data.device

    def pack(self, box: Box, first: int, target: NDArray[np.uint8]) -> None:
        """Fill `target` with the bytes of `box`, in C order, from its byte `first` on."""
        source = self._data[(*boxes.within(self.entry.box, box), ...)]
        self._read(source, first // self.storage.itemsize, target)
        if self._probe() != self._probed:
            raise KVBusError(f"{self.entry.name!r} was changed while it was on offer")

    def _probe(self) -> int:
        """A hash of some values from its middle, which an optimizer's step changes.

        torch's own count of writes misses fused optimizers, and most steps on a DTensor.
        """
        total = boxes.count(self.entry.box)
        if not (count := min(total, _PROBED_VALUES)):
            return 0
        values = np.empty(count * self.storage.itemsize, np.uint8)
        self._read(self._data, (total - count) // 2, values)
        return hash(values.tobytes())

    def _read(self, source: Any, first: int, target: NDArray[np.uint8]) -> None:
        elements: Any = target.view(self.storage)
        if self.gpu is not None:
            elements = importlib.import_module("torch").from_numpy(target).view(self._data.dtype)
        _copy_flat(elements, source, first)


@functools.cache
def storage(dtype: str) -> np.dtype[Any]:
    """The NumPy type that holds `dtype`: itself, or unsigned integers of its width."""
    return np.dtype(dtype) if dtype in _COMPLEX else dtypes.storage(dtypes.name_of(dtype))


def to_torch(array: NDArray[Any], dtype: str) -> Any:
    torch = importlib.import_module("torch")
    return torch.from_numpy(array).view(getattr(torch, dtype))


def _dtype_name(dtype: Any) -> str:
    name = str(dtype).removeprefix("torch.")
    return name if name in _COMPLEX else dtypes.name_of(name)


def _as_shard(value: Any) -> Shard:
    if hasattr(value, "to_local"):
        return _of_dtensor(value)
    data = value.data if isinstance(value, Shard) else value
    if not (isinstance(data, np.ndarray) or hasattr(data, "data_ptr")):
        raise UsageError(f"it is a {type(data).__name__}, not a NumPy array or a torch tensor")
    return value if isinstance(value, Shard) else Shard(data, data.shape, [0] * data.ndim)


def _of_dtensor(tensor: Any) -> Shard:
    """This rank's part of a torch DTensor, as FSDP makes them. Axes are cut as by `torch.chunk`."""
    mesh, start, sizes = tensor.device_mesh, [0] * tensor.ndim, list(tensor.shape)
    for axis, placement in enumerate(tensor.placements):
        if type(placement).__name__ == "Shard":
            chunk = -(-sizes[placement.dim] // mesh.size(axis))
            first = min(chunk * mesh.get_local_rank(axis), sizes[placement.dim])
            start[placement.dim] += first
            sizes[placement.dim] = min(chunk, sizes[placement.dim] - first)
        elif not placement.is_replicate():
            raise UsageError(f"it is placed as {placement!r}; redistribute it, or give a Shard")
    return Shard(tensor.detach().to_local(), tensor.shape, start)


def _readable(data: Any, dtype: str) -> Any:
    """A NumPy view of host memory, whose copies start no torch threads; or a GPU's own tensor."""
    if isinstance(data, np.ndarray):
        return data.view(storage(dtype))
    torch = importlib.import_module("torch")
    if data.is_meta or data.layout != torch.strided:
        raise UsageError("it is sparse, or on the meta device")
    bits = data.detach().resolve_conj().view(getattr(torch, storage(dtype).name))
    return bits.numpy() if bits.is_cpu else bits


def _copy_flat(target: Any, source: Any, first: int) -> None:
    """`target[:] = source.flatten()[first : first + len(target)]`, with no copy in between."""
    if source.ndim < 2:
        target[...] = source[first : first + len(target)] if source.ndim else source
        return
    row_length = math.prod(source.shape[1:])
    while len(target):
        row, offset = divmod(first, row_length)
        if rows := 0 if offset else len(target) // row_length:
            done = rows * row_length
            target[:done].reshape(rows, *source.shape[1:])[...] = source[row : row + rows]
        else:
            done = min(len(target), row_length - offset)
            _copy_flat(target[:done], source[row], offset)
        target, first = target[done:], first + done
