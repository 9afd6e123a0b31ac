"""Spans in GPU or NPU memory, passed through pinned host blocks by torch on a side stream.

There are two blocks, so that one is gathered or scattered while the other is on the wire.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import math
from bisect import bisect_right
from collections.abc import Iterator
from typing import Any

from kvbus.errors import KVBusError, describe
from kvbus.layout.memory import bytes_at
from kvbus.layout.pool import KVPool
from kvbus.layout.regions import Region, regions_of
from kvbus.layout.spec import AUX
from kvbus.transport.copy.span import Block, Fill, Span, Stretch

BLOCK_BYTES = 4 << 20


class Lanes:
    """One link's lanes, each made on first use by the one thread that moves that kind of data."""

    def __init__(self, pool: KVPool) -> None:
        self._pool = pool
        self._devices = {part.spec.index: part.memory.device for part in pool.placed}
        self._lanes: dict[tuple[str, bool], Lane] = {}

    def of(self, index: str) -> Lane | None:
        """None for an index list whose buffers are in host memory."""
        if (device := self._devices[index]) == "cpu":
            return None
        key = device, index == AUX
        if key not in self._lanes:
            self._lanes[key] = Lane(_DeviceMemory(self._pool, device))
        return self._lanes[key]


def check_reachable(pool: KVPool) -> None:
    """Raise now if torch will not be able to address the pool's device memory."""
    for device in {part.memory.device for part in pool.placed} - {"cpu"}:
        _DeviceMemory(pool, device)


class _DeviceMemory:
    def __init__(self, pool: KVPool, device: str) -> None:
        parts = [part for part in pool.placed if part.memory.device == device]
        regions, numbers = regions_of(parts)
        owners = {number: part.memory.owner for part, number in zip(parts, numbers, strict=True)}
        try:
            self.torch: Any = importlib.import_module("torch")
            self.device = self.torch.device(device)
            self._flat = [self._bytes(region, owners[n]) for n, region in enumerate(regions)]
        except Exception as error:
            raise KVBusError(
                f"torch can't address memory on {device}: {describe(error)}"
            ) from error
        self._starts = [region.address for region in regions]

    def view(self, stretch: Stretch) -> Any:
        """A route's array, in the widest words that fit, because torch indexes by element."""
        number = bisect_right(self._starts, stretch.address) - 1
        flat = self._flat[number][stretch.address - self._starts[number] :][: stretch.extent]
        (*axes, item), strides = stretch.shape, stretch.strides[:3]
        width = math.gcd(8, flat.storage_offset(), stretch.address, item, *strides)
        words = flat.view(getattr(self.torch, f"int{8 * width}"))
        return words.as_strided((*axes, item // width), (*(s // width for s in strides), 1))

    def _bytes(self, region: Region, owner: Any) -> Any:
        torch = self.torch
        if isinstance(owner, torch.Tensor):
            storage = owner.untyped_storage()
            offset = region.address - storage.data_ptr()
            if 0 <= offset <= storage.nbytes() - region.size:
                whole = torch.empty(0, dtype=torch.uint8, device=owner.device).set_(storage)
                return whole[offset : offset + region.size]
        if self.device.type == "cpu":
            return torch.from_numpy(bytes_at(region.address, region.size))
        if self.device.type != "cuda":
            raise KVBusError("give the tensor behind each raw pointer as its `owner`")
        flat = torch.as_tensor(_CudaBytes(region), device=self.device)
        if flat.data_ptr() != region.address:  # it made a copy
            raise KVBusError(f"the pointer {region.address:#x} is on another device")
        return flat


class _CudaBytes:
    def __init__(self, region: Region) -> None:
        self.__cuda_array_interface__ = {
            "version": 2,
            "typestr": "|u1",
            "shape": (region.size,),
            "data": (region.address, False),
        }


class Lane:
    def __init__(self, memory: _DeviceMemory) -> None:
        self._memory = memory
        self._torch = torch = memory.torch
        self._backend = torch.get_device_module(memory.device)
        pinned = memory.device.type != "cpu"
        self._backend.set_device(memory.device)  # or this thread would make a context on GPU 0
        self._stream = _side_stream(self._backend, memory.device)
        self._blocks = [
            torch.empty(BLOCK_BYTES, dtype=torch.uint8, pin_memory=pinned) for _ in "ab"
        ]
        self._done = [self._backend.Event() for _ in self._blocks]

    def read(self, span: Span, nbytes: int) -> Iterator[Block]:
        """Each block is valid until the next is asked for."""
        self._start(span, 0, nbytes, gather=True)
        for first in range(0, nbytes, BLOCK_BYTES):
            self._start(span, first + BLOCK_BYTES, nbytes, gather=True)
            self._done[_turn(first)].synchronize()
            yield self._window(first), first, min(first + BLOCK_BYTES, nbytes)

    @contextlib.contextmanager
    def writing(self, fill: Fill) -> Iterator[Fill]:
        """Let `fill` work on host memory. On leaving, all that it brought is on the device."""

        def fill_by_blocks(target: Span | None, start: int, stop: int) -> int:
            assert target is not None
            first = start - start % BLOCK_BYTES
            end = min(first + BLOCK_BYTES, stop)
            self._done[_turn(first)].synchronize()
            if (reached := fill(self._window(first), start, end)) == end:
                self._start(target, first, stop, gather=False)
            return reached

        try:
            yield fill_by_blocks
        finally:
            for done in self._done:
                done.synchronize()

    def _bytes(self, block: Any) -> Any:
        return block.reshape(-1).view(self._torch.uint8)

    def _window(self, first: int) -> Span:
        return Span.window(self._blocks[_turn(first)].numpy(), first)

    def _start(self, span: Span, first: int, nbytes: int, *, gather: bool) -> None:
        if (end := min(first + BLOCK_BYTES, nbytes)) <= first:
            return
        host = self._blocks[_turn(first)][: end - first]
        with self._backend.stream(self._stream), self._torch.inference_mode():
            try:
                if gather:
                    walk = self._walk(span, first, end)
                    parts = [self._bytes(view[rows])[cut] for view, rows, cut in walk]
                    host.copy_(self._torch.cat(parts), non_blocking=True)
                else:
                    self._scatter(span, first, host.to(self._memory.device, non_blocking=True))
            finally:  # kernels that were queued before an error must be waited for too
                self._done[_turn(first)].record(self._stream)

    def _scatter(self, span: Span, first: int, data: Any) -> None:
        for view, rows, cut in self._walk(span, first, first + len(data)):
            size, shape = cut.stop - cut.start, (len(rows[0]), *view.shape[2:])
            whole = size == math.prod(shape) * view.element_size()
            block = view.new_empty(shape) if whole else view[rows].contiguous()
            self._bytes(block)[cut] = data[:size]
            view[rows] = block
            data = data[size:]

    def _walk(self, span: Span, start: int, stop: int) -> Iterator[tuple[Any, Any, slice]]:
        uploaded: dict[range, Any] = {}  # most routes touch the same rows
        for stretch in span.stretches(start, stop):
            if stretch.rows not in uploaded:
                lists = (self._torch.from_numpy(part) for part in span.locate(stretch.rows))
                uploaded[stretch.rows] = tuple(part.to(self._memory.device) for part in lists)
            yield self._memory.view(stretch), uploaded[stretch.rows], stretch.cut


@functools.cache
def _side_stream(backend: Any, device: Any) -> Any:
    """One for each device. torch deals streams from a small pool, which the model shares."""
    return backend.Stream() if device.type == "cpu" else backend.Stream(device, priority=-1)


def _turn(first: int) -> int:
    return first // BLOCK_BYTES % 2
