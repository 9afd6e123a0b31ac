"""The copier for GPUs: one kernel launch for a byte range, whatever its layers and pages."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np

from kvbus.transport.copy.span import Span
from kvbus.transport.device import plans
from kvbus.transport.device.base import Allocation, Device, Work
from kvbus.transport.device.copier import Copier
from kvbus.transport.device.plans import PLAN_BYTES, Header, Numbers, Plan

_PINNED_PLANS = 4


class _PinnedPlan:
    """Host memory that a plan is uploaded from. It is in use until `work` has run."""

    def __init__(self, device: Device, on_device: Allocation) -> None:
        pinned = device.allocate_pinned(PLAN_BYTES)
        self.words = pinned.host_bytes.view(np.int64)
        self.work = Work()
        # For each power of two, that many bytes on both sides. Slicing a tensor is a torch call.
        self.uploads = [
            (on_device.part(0, 1 << bits).array, pinned.part(0, 1 << bits).array)
            for bits in range(PLAN_BYTES.bit_length())
        ]


class KernelCopier(Copier):
    """The copier that runs the Triton kernels.

    A launch costs four calls: upload the plan, launch, record an event, and wait for it. All
    launches go on one stream, in the order in which they take the lock, so one buffer on the device
    serves every plan. A launch has at most `share` times as many programs as the GPU has
    multiprocessors, which leaves the rest to the model.
    """

    def __init__(self, device: Device, share: float) -> None:
        self._kernels = device.load_kernels()
        super().__init__(device)
        self.programs = max(1, int(share * device.multiprocessors))
        self._plan = device.allocate(PLAN_BYTES)
        self._pinned = deque(_PinnedPlan(device, self._plan) for _ in range(_PINNED_PLANS))
        self._lock = threading.Lock()

    def checksum(self, span: Span, places: Numbers, nbytes: int) -> tuple[int, int]:
        """`copy.checksum` of the whole span. `places` has the place of each route's first byte."""
        total = np.zeros(2, np.uint64)
        with self._mailbox_lock, self._queuing():
            shares = self._mailbox.host_bytes.view(np.uint64)[: 2 * self.programs].reshape(-1, 2)
            for plan in plans.for_sum(span, places, nbytes):
                shares[...] = 0  # a small plan starts fewer programs
                self._launch(self._kernels.sum_span, [plan]).finish()
                total += shares.sum(axis=0)
        return int(total[0]), int(total[1])

    def _pack(self, span: Span, start: int, packed: Allocation) -> Work:
        return self._copy(span.packed_at(packed.address - start), span, start, packed.size)

    def _unpack(self, span: Span, start: int, packed: Allocation) -> Work:
        return self._copy(span, span.packed_at(packed.address - start), start, packed.size)

    def _move(self, target: Allocation, source: Allocation) -> Work:
        return self._pack(Span.at(source.address, source.size), 0, target)

    def _copy(self, target: Span, source: Span, start: int, nbytes: int) -> Work:
        planned = plans.for_copy(target, source, start, start + nbytes)
        return self._launch(self._kernels.copy_span, planned)

    def _launch(self, kernel: Any, planned: Iterable[Plan]) -> Work:
        device, (least, most) = self.device, self.device.tile_words
        for parts, routes, longest in planned:
            tile = min(max(1 << (longest - 1).bit_length(), least), most)
            tiles, size = -(-longest // tile), sum(map(len, parts))
            parts[0][Header.TILES], parts[0][Header.SUMS] = tiles, self._mailbox.address
            with self._lock:
                self._pinned.rotate()
                pinned = self._pinned[0]
                pinned.work.finish()
                np.concatenate(parts, out=pinned.words[:size])
                device.copy(*pinned.uploads[(8 * size - 1).bit_length()])
                device.launch(kernel, min(routes * tiles, self.programs), self._plan.address, tile)
                pinned.work = work = device.queued()
        return work
