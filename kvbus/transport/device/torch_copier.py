"""The copier for devices that can't run the kernel: torch indexing, route by route.

It makes several torch calls for each buffer, and allocates temporary tensors on the device.
"""

from __future__ import annotations

import importlib
import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from typing import Any

from kvbus.transport.copy.span import Span, Stretch
from kvbus.transport.device.base import Allocation, Device, Work
from kvbus.transport.device.copier import Copier

_STEP_BYTES = 4 << 20  # bounds the temporary tensors


class TorchCopier(Copier):
    """The fallback copier, which gathers and scatters by torch indexing.

    It can address only `arrays`: flat arrays of bytes, keyed by the address at which each starts.
    """

    def __init__(self, device: Device, arrays: Mapping[int, Any]) -> None:
        super().__init__(device)
        self._torch: Any = importlib.import_module("torch")
        self._starts = sorted(arrays)
        self._flat = [self._torch.as_tensor(arrays[start]) for start in self._starts]

    def _pack(self, span: Span, start: int, packed: Allocation) -> Work:
        with self._torch.inference_mode():
            for first, block in self._steps(start, packed):
                walk = self._walk(span, first, first + len(block))
                parts = [self._bytes(view[rows])[cut] for view, rows, cut in walk]
                block.copy_(self._torch.cat(parts), non_blocking=True)
        return self.device.queued()

    def _unpack(self, span: Span, start: int, packed: Allocation) -> Work:
        with self._torch.inference_mode():
            for first, block in self._steps(start, packed):
                self._scatter(span, first, block.to(self._flat[0].device, non_blocking=True))
        return self.device.queued()

    def _move(self, target: Allocation, source: Allocation) -> Work:
        self.device.copy(target.array, source.array)
        return self.device.queued()

    def _steps(self, start: int, packed: Allocation) -> Iterator[tuple[int, Any]]:
        blocks = self._torch.as_tensor(packed.array).split(_STEP_BYTES)
        return zip(range(start, start + packed.size, _STEP_BYTES), blocks, strict=True)

    def _scatter(self, span: Span, first: int, data: Any) -> None:
        for view, rows, cut in self._walk(span, first, first + len(data)):
            size, shape = cut.stop - cut.start, (len(rows[0]), *view.shape[2:])
            whole = size == math.prod(shape) * view.element_size()
            block = view.new_empty(shape) if whole else view[rows].contiguous()
            self._bytes(block)[cut] = data[:size]
            view[rows] = block
            data = data[size:]

    def _walk(self, span: Span, start: int, stop: int) -> Iterator[tuple[Any, Any, slice]]:
        """For each route in the range: its array, the rows touched, and the cut of those rows."""
        uploaded: dict[range, Any] = {}  # most routes touch the same rows
        for stretch in span.stretches(start, stop):
            if stretch.rows not in uploaded:
                lists = (self._torch.from_numpy(part) for part in span.locate(stretch.rows))
                uploaded[stretch.rows] = tuple(part.to(self._flat[0].device) for part in lists)
            yield self._view(stretch), uploaded[stretch.rows], stretch.cut

    def _view(self, stretch: Stretch) -> Any:
        """A route's array, in the widest words that fit, because torch indexes by element."""
        number = bisect_right(self._starts, stretch.address) - 1
        flat = self._flat[number][stretch.address - self._starts[number] :][: stretch.extent]
        (*axes, item), strides = stretch.shape, stretch.strides[:3]
        width = math.gcd(8, flat.storage_offset(), stretch.address, item, *strides)
        words = flat.view(getattr(self._torch, f"int{8 * width}"))
        return words.as_strided((*axes, item // width), (*(s // width for s in strides), 1))

    def _bytes(self, block: Any) -> Any:
        return block.reshape(-1).view(self._torch.uint8)
