"""One process of a bare engine's run: its pools, and where each fragment of a room lies in them."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import kvbus
from benchmarks.peers.meter import Sample, metered
from kvbus.layout.spec import KV
from kvbus.services import devices
from kvbus.tools.bench.pattern import PatternPool
from kvbus.tools.bench.speed import HEAD_DIM, Case

POOL_OVER_ROOM = 2

Settings = dict[str, Any]
Numbers = NDArray[np.int64]


class Grid(NamedTuple):
    """A pool as rows of fragments, one row for each buffer of each prefill rank."""

    starts: list[int]
    stride: int
    fragments: int  # in each row


def layout_of(case: Case) -> dict[str, Any]:
    shape = {"layers": case.layers, "kv_heads": case.kv_heads, "page_size": case.page_size}
    return {**shape, "head_dim": HEAD_DIM, "dtype": "bfloat16"}


def pool_pages(case: Case) -> int:
    return POOL_OVER_ROOM * kvbus.page_count(case.tokens, case.page_size)


class EngineSide(ABC):
    """Decode has one rank. `settings["threads"]` share the rows, and work at the same time."""

    def __init__(self, case: dict[str, Any], sends: bool, settings: Settings) -> None:
        os.environ.update(settings["environment"])
        self.case, self.sends, self.settings = Case(**case), sends, settings
        layout = kvbus.KVLayout.attention(**layout_of(self.case))
        tp = self.case.prefill_tp if sends else 1
        ranks = [kvbus.Rank(tp=index, tp_size=tp) for index in range(tp)]
        pages = pool_pages(self.case)
        self.device = devices.find(self.case.prefill_device if sends else self.case.decode_device)
        self._pools = [
            PatternPool(layout, rank, pages, 1, wrapped=True, device=self.device) for rank in ranks
        ]
        self.buffers = [
            (part.address, part.memory.shape[0] * part.memory.strides[0])
            for each in self._pools
            for part in each.pool.placed
            if part.spec.index == KV
        ]
        # Where the sides hold unequal heads, only one token's share is contiguous on both.
        self._fragments_in_page = self.case.page_size if self.case.prefill_tp > 1 else 1
        self.grid = self._grid(pages * self._fragments_in_page)
        self.shares = np.array_split(np.arange(len(self.grid.starts)), settings["threads"])
        self._threads = ThreadPoolExecutor(len(self.shares), initializer=self.device.bind)
        self._random = np.random.default_rng()

    @abstractmethod
    def describe(self) -> Any:
        """What the other side's `connect` takes, beside this side's grid."""

    @abstractmethod
    def connect(self, descriptor: Any, grid: Grid) -> None:
        """All that a server would do once for each peer. It is not timed."""

    @abstractmethod
    def move(self, share: int, own: Numbers, theirs: Numbers) -> None:
        """Move one share. Each array has fragment numbers for each of its rows."""

    def introduction(self) -> tuple[Any, Grid]:
        return self.describe(), self.grid

    def meet(self, descriptor: Any, grid: list[Any]) -> None:
        self.connect(descriptor, Grid(*grid))

    def draw_pages(self, room: int) -> bytes:
        pages = pool_pages(self.case)
        lists = [self._random.permutation(pages)[: pages // POOL_OVER_ROOM] for _ in self._pools]
        self._pages = np.stack(lists)
        if self.sends:
            for pool, chosen in zip(self._pools, lists, strict=True):
                pool.fill(room, chosen, 0, self.case.tokens)
        return self._pages.tobytes()

    def transfer(self, their_pages: bytes, pids: list[int]) -> Sample:
        theirs = np.frombuffer(their_pages, np.int64).reshape(-1, self._pages.shape[1])

        def move_share(share: int) -> None:
            rows = self.shares[share]
            self.move(share, self._fragments(self._pages, rows), self._fragments(theirs, rows))

        def move_all() -> None:
            others = [self._threads.submit(move_share, n) for n in range(1, len(self.shares))]
            move_share(0)
            for other in others:
                other.result()

        return metered(pids, move_all)

    def check(self, room: int) -> None:
        (pool,), (pages,) = self._pools, self._pages
        pool.pool.aux[0].view(np.uint64)[0] = room  # an engine is not asked to carry aux
        intact = pool.holds(room, pages, 0, self.case.tokens)
        pool.wipe(pages, 0)
        if not (intact and pool.is_clean()):
            raise kvbus.KVBusError("the room arrived with wrong bytes")

    def close(self) -> None:  # noqa: B027
        """The process's exit frees everything."""

    def _grid(self, fragments: int) -> Grid:
        size, tp = self.case.fragment_bytes, self.case.prefill_tp
        addresses = [address for address, _ in self.buffers]
        if self.sends:
            return Grid(addresses, size, fragments)
        return Grid(
            [at + rank * size for rank in range(tp) for at in addresses], tp * size, fragments
        )

    def _fragments(self, pages: Numbers, rows: Numbers) -> Numbers:
        fragments = pages[:, :, None] * self._fragments_in_page + np.arange(self._fragments_in_page)
        ranks = rows * len(pages) // len(self.grid.starts)
        return fragments.reshape(len(pages), -1).astype(np.int32)[ranks]


def addresses(grid: Grid, rows: Numbers, fragments: Numbers) -> Numbers:
    return (np.array(grid.starts)[rows, None] + fragments * np.int64(grid.stride)).ravel()
