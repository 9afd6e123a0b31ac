"""Lays the wanted boxes out in one block of memory, and cuts that block into rooms."""

from __future__ import annotations

import contextlib
import itertools
import mmap
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from kvbus.errors import ErrorCode, KVBusError, TransferError, describe
from kvbus.weights import boxes
from kvbus.weights.boxes import Box
from kvbus.weights.messages import PAGE_BYTES, REQUEST_BYTES, ROOM_BYTES, Entry, Run
from kvbus.weights.tensors import TensorInfo, storage

_ALIGNMENT = 64  # as torch's own tensors have


class Holder(NamedTuple):
    """A rank of the offer, and the number of one of its entries."""

    rank: int
    entry: int


class Catalog:
    """The tensors of all of an offer's ranks, and who holds each shard of them."""

    def __init__(self, entries: Mapping[int, Sequence[Entry]]) -> None:
        self.tensors: dict[str, TensorInfo] = {}
        self.shards: dict[str, dict[Box, list[Holder]]] = {}
        for rank, listed in entries.items():
            for number, entry in enumerate(listed):
                info = TensorInfo(entry.shape, entry.dtype)
                if (known := self.tensors.setdefault(entry.name, info)) != info:
                    reason = f"their ranks give {entry.name!r} as {known} and as {info}"
                    raise TransferError(ErrorCode.INCOMPATIBLE, reason)
                shards = self.shards.setdefault(entry.name, {})
                if boxes.count(entry.box):
                    shards.setdefault(entry.box, []).append(Holder(rank, number))
        for name, info in self.tensors.items():
            if all(info.shape) and not boxes.tile(info.shape, self.shards[name]):
                reason = f"the shards of {name!r} overlap, or leave a part of it out"
                raise TransferError(ErrorCode.INCOMPATIBLE, reason)


@dataclass
class Room:
    """Runs from one rank, which land from page `page` of the block on."""

    rank: int
    page: int
    runs: list[Run] = field(default_factory=list)
    request_bytes: int = 0


@dataclass
class _Part:
    """What one rank sends of one wanted box, and where in the block it lies."""

    holder: Holder
    box: Box
    nbytes: int
    at: int = 0


class Plan:
    """One fetch. Each rank's parts lie back to back, so a room is one range of the block.

    A box that one rank sends whole is returned where it landed. Others are copied together.

    Attributes:
        block: Fresh memory, as [pages, 1, PAGE_BYTES], for the rooms to land in.
        rooms: In an order that keeps all ranks busy.
    """

    def __init__(self, catalog: Catalog, wanted: Iterable[tuple[str, Box]]) -> None:
        self._wanted: list[tuple[np.dtype[Any], Box, list[_Part]]] = []
        by_rank: dict[int, list[_Part]] = {}
        turn = secrets.randbits(32)  # receivers spread over the ranks that hold the same shard
        for name, box in wanted:
            dtype, parts = storage(catalog.tensors[name].dtype), []
            for shard, holders in catalog.shards[name].items():
                if count := boxes.count(common := boxes.common(box, shard)):
                    part = _Part(holders[turn % len(holders)], common, count * dtype.itemsize)
                    by_rank.setdefault(part.holder.rank, []).append(part)
                    parts.append(part)
            self._wanted.append((dtype, box, parts))
        self._end = 0
        # Cutting a fetch that can never fit would take minutes, so the system is asked first.
        _allocate(sum(part.nbytes for parts in by_rank.values() for part in parts)).close()
        turns = itertools.zip_longest(*[self._cut(*item) for item in by_rank.items()])
        self.rooms = [room for rooms in turns for room in rooms if room]
        self._memory = _allocate(_round_up(self._end, PAGE_BYTES))
        self.block = np.frombuffer(self._memory, np.uint8).reshape(-1, 1, PAGE_BYTES)

    def arrays(self) -> list[NDArray[Any]]:
        """The wanted boxes, once every room has landed."""
        return [self._assemble(*wanted) for wanted in self._wanted]

    def _cut(self, rank: int, parts: list[_Part]) -> list[Room]:
        rooms: list[Room] = []
        for part in parts:
            longest = Run(part.holder.entry, part.box, part.nbytes, part.nbytes, ROOM_BYTES)
            size = len(msgspec.msgpack.encode(longest))
            if not rooms or rooms[-1].request_bytes + size > REQUEST_BYTES:
                self._end = _round_up(self._end, PAGE_BYTES)
                rooms.append(Room(rank, self._end // PAGE_BYTES))
            part.at = self._end = _round_up(self._end, _ALIGNMENT)
            while (first := self._end - part.at) < part.nbytes:
                if self._end - rooms[-1].page * PAGE_BYTES == ROOM_BYTES:
                    rooms.append(Room(rank, self._end // PAGE_BYTES))
                at = self._end - rooms[-1].page * PAGE_BYTES
                nbytes = min(part.nbytes - first, ROOM_BYTES - at)
                rooms[-1].runs.append(Run(part.holder.entry, part.box, first, nbytes, at))
                rooms[-1].request_bytes += size
                self._end += nbytes
        return rooms

    def _assemble(self, dtype: np.dtype[Any], box: Box, parts: list[_Part]) -> NDArray[Any]:
        landed = [np.ndarray(boxes.shape_of(p.box), dtype, self.block, p.at) for p in parts]
        if len(parts) == 1:
            return landed[0]
        joined = np.empty(boxes.shape_of(box), dtype)
        for part, array in zip(parts, landed, strict=True):
            joined[boxes.within(box, part.box)] = array
            # Give its pages back, so that the bytes are not held twice.
            start = _round_up(part.at, mmap.PAGESIZE)
            if (pages := (part.at + part.nbytes - start) // mmap.PAGESIZE) > 0:
                self._memory.madvise(mmap.MADV_DONTNEED, start, pages * mmap.PAGESIZE)
        return joined


def _allocate(nbytes: int) -> mmap.mmap:
    """In huge pages where there are any: faults in small ones take longer than the transfer."""
    try:
        memory = mmap.mmap(-1, nbytes or PAGE_BYTES, mmap.MAP_PRIVATE)
    except OSError as error:
        raise KVBusError(
            f"can't allocate {nbytes} bytes of host memory: {describe(error)}"
        ) from None
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def _round_up(number: int, step: int) -> int:
    return -(-number // step) * step
