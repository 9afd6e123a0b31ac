"""Regions: the contiguous ranges of memory behind a pool's buffers, which may share storage."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from kvbus.layout.buffer import Placed
from kvbus.layout.memory import in_host_memory


class Region(NamedTuple):
    """A contiguous range of memory, which an RDMA engine registers as one.

    `device` is "cpu", or such as "cuda:0" or "npu:3".
    """

    address: int
    size: int
    device: str

    @property
    def on_host(self) -> bool:
        return in_host_memory(self.device)

    @property
    def device_id(self) -> int:
        """-1 for host memory."""
        return -1 if self.on_host else int(self.device.partition(":")[2] or 0)


def regions_of(parts: Sequence[Placed]) -> tuple[list[Region], list[int]]:
    """The regions, and the number of each part's own.

    Parts that overlap share one. Those that merely touch may be separate allocations, and don't.
    """
    regions: list[Region] = []
    numbers = [0] * len(parts)
    for index in sorted(
        range(len(parts)), key=lambda i: (parts[i].memory.device, parts[i].address)
    ):
        part = parts[index]
        start, end, device = part.address, part.address + part.spec.extent, part.memory.device
        last = regions[-1] if regions else None
        if last and last.device == device and start < last.address + last.size:
            regions[-1] = last._replace(size=max(last.size, end - last.address))
        else:
            regions.append(Region(start, end - start, device))
        numbers[index] = len(regions) - 1
    return regions, numbers
