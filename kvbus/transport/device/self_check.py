"""Proves a copier on its real device before it may touch a pool. This also compiles the kernels."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvbus.errors import KVBusError
from kvbus.transport import copy
from kvbus.transport.copy.span import Span
from kvbus.transport.device.base import Allocation, Device
from kvbus.transport.device.copier import Copier
from kvbus.transport.device.kernel_copier import KernelCopier

WORD_SIZES = (16, 8, 4, 2, 1)
# A route has 37 x 3 x 19 words: a little over one tile. It starts and ends inside a page.
_ROWS, _HEADS, _ITEM_WORDS, _PAGE_ROWS, _FIRST_ROW = 37, 3, 19, 8, 5
_PAGES = np.array([4, 0, 6, 2, 1, 5], np.int64)
_CUT = 160  # so that a block starts inside a route, and inside a row
_POOL_PAGES, _POOL_HEADS = 7, 4


class SelfCheck:
    """Tests a copier on a small scratch pool, against plain indexing, when a rank starts.

    The pool has one scattered route for each word size that the kernel handles.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        items = _ITEM_WORDS * np.array(WORD_SIZES)
        strides = [_PAGE_ROWS * _POOL_HEADS * items, _POOL_HEADS * items, items]
        sizes = _POOL_PAGES * strides[0]
        starts = np.cumsum(sizes) - sizes
        self.pool = device.allocate(int(sizes.sum()))
        self._host = device.allocate_pinned(self.pool.size)
        table = np.stack((self.pool.address + starts, *strides, 0 * items + _HEADS, items), axis=1)
        self._span = Span(table, _PAGES, _PAGE_ROWS, _FIRST_ROW, _ROWS)

        page, row = np.divmod(np.arange(_ROWS) + _FIRST_ROW, _PAGE_ROWS)
        offsets = [
            np.arange(start, start + size).reshape(_POOL_PAGES, _PAGE_ROWS, _POOL_HEADS, -1)
            for start, size in zip(starts, sizes, strict=True)
        ]
        picked = [route[_PAGES[page], row, :_HEADS].ravel() for route in offsets]
        self._offsets = np.concatenate(picked)  # in the pool, of each byte of the span
        self._route_bytes = np.array([route.size for route in picked])

    def run(self, copier: Copier) -> None:
        """Raises unless it packs, unpacks and sums right, on the device and to host memory."""
        if not isinstance(copier, KernelCopier):
            self._check_copies(copier)
            return
        # Use at most three programs, so that each takes several tiles, as it does in a large block.
        programs, copier.programs = copier.programs, min(copier.programs, 3)
        packed = self._check_copies(copier)
        starts = np.arange(len(WORD_SIZES)) << 40
        places = np.stack((self._route_bytes, starts), axis=1)
        on_host = copy.checksum(Span.flat(packed), places, 0, packed.size)
        if copier.checksum(self._span, starts, packed.size) != on_host:
            raise KVBusError("its checksum differs from the host's")
        copier.programs = programs

    def _check_copies(self, copier: Copier) -> NDArray[np.uint8]:
        """Returns the bytes that it leaves in the span."""
        device, nbytes = self._device, self._offsets.size
        random = np.random.default_rng(0)
        places = {
            "device memory": device.allocate(nbytes),
            "pinned host memory": device.allocate_pinned(nbytes),
        }
        for where, packed in places.items():
            self._upload(self.pool, random.integers(256, size=self.pool.size, dtype=np.uint8))
            expected = self._download(self.pool.array[self._offsets])
            copier.pack(self._span, 0, packed.part(0, _CUT))
            copier.pack(self._span, _CUT, packed.part(_CUT, nbytes - _CUT))
            self._compare(f"packing into {where}", self._download(packed.array), expected)

            before = random.integers(256, size=self.pool.size, dtype=np.uint8)
            self._upload(self.pool, before)
            copier.unpack(self._span, 0, packed)
            after = self._download(self.pool.array)
            self._compare(f"unpacking from {where}", after[self._offsets], expected)
            if np.delete(before != after, self._offsets).any():
                raise KVBusError(f"unpacking from {where} changed bytes outside its pages")
        return expected

    def _compare(self, doing: str, found: NDArray[np.uint8], expected: NDArray[np.uint8]) -> None:
        if (wrong := np.flatnonzero(found != expected)).size:
            word = WORD_SIZES[np.searchsorted(np.cumsum(self._route_bytes), wrong[0], "right")]
            raise KVBusError(f"{doing} gave wrong bytes for words of {word} bytes")

    def _upload(self, target: Allocation, data: NDArray[np.uint8]) -> None:
        self._host.host_bytes[:] = data
        self._transfer(target.array, self._host.array)

    def _download(self, array: Any) -> NDArray[np.uint8]:
        host = self._host.part(0, len(array))
        self._device.queued().finish()  # a copy between two host arrays would not join the stream
        self._transfer(host.array, array)
        return host.host_bytes.copy()

    def _transfer(self, target: Any, source: Any) -> None:
        self._device.copy(target, source)
        self._device.queued().finish()
