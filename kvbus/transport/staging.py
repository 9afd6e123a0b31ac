"""Memory that scattered pages are packed into, shared by all of a transport's links."""

from __future__ import annotations

import mmap
import re
import threading
from collections import deque
from collections.abc import Callable

import numpy as np

from kvbus.layout.moves import pages_for
from kvbus.layout.regions import Region
from kvbus.transport import copy
from kvbus.transport.contract import Piece
from kvbus.transport.copy.span import Span
from kvbus.transport.device.base import Allocation
from kvbus.transport.device.copier import Copier

SLOTS = 32
PROBE_BYTES = 16
_PROBE_CELLS = 4096
_CELLS_BYTES = _PROBE_CELLS * PROBE_BYTES
_LONGEST_RUN = 8
_SINGLE_SLOTS = 12
_RUNS_PER_LINK = 2  # one on the wire and one being packed or unpacked


class Staging:
    """A transport's staging buffer: equal slots, followed by small cells for probes.

    It lies on the device of `copier`, or in host memory if there is none. A link's thread takes a
    run of adjacent slots, which one kernel launch fills or empties. When few slots are free, a run
    is a single slot, so it takes many stuck peers to hold them all. Probes have their own cells so
    that a late probe write can't corrupt a slot.
    """

    def __init__(
        self, memory: Allocation, copier: Copier | None, free: Callable[[], None] = lambda: None
    ) -> None:
        self.copier = copier
        self.region = Region(memory.address, memory.size, copier.device.name if copier else "cpu")
        self.slot_bytes = (memory.size - _CELLS_BYTES) // SLOTS // mmap.PAGESIZE * mmap.PAGESIZE
        self._memory = memory
        self._free_memory = free
        self._taken = bytearray(SLOTS)
        self._probes = 0
        self._closed = False
        self._changed = threading.Condition()

    @classmethod
    def in_host_memory(cls, nbytes: int) -> Staging:
        memory = mmap.mmap(-1, nbytes + _CELLS_BYTES, mmap.MAP_PRIVATE)
        return cls(Allocation.of(np.frombuffer(memory, np.uint8)), None)

    @property
    def free_slots(self) -> int:
        return self._taken.count(0)

    def acquire(self, nbytes: int, timeout_s: float, spared: int = 0) -> range | None:
        """Take a run for some or all of `nbytes`, or return None after `timeout_s`.

        It leaves `spared` slots free. In host memory a run is always one slot, so that it stays in
        the CPU's cache.
        """
        with self._changed:
            wait_for = self._changed.wait_for
            if not wait_for(lambda: self._closed or self.free_slots > spared, timeout_s):
                return None
            if self._closed:
                raise ConnectionAbortedError("the transport has closed")
            spare = min(self.free_slots - _SINGLE_SLOTS, _LONGEST_RUN) if self.copier else 1
            wanted = max(1, min(pages_for(nbytes, self.slot_bytes), spare))
            gaps = (range(*gap.span())[:wanted] for gap in re.finditer(b"\0+", self._taken))
            run = max(gaps, key=len)
            self._taken[run.start : run.stop] = b"\1" * len(run)
            return run

    def release(self, run: range) -> None:
        with self._changed:
            self._taken[run.start : run.stop] = bytes(len(run))
            self._changed.notify_all()
            self._free_if_unused()

    def close(self) -> None:
        """Free the memory once no slot is taken. Until then a kernel or a peer may be using it."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            self._free_if_unused()

    def packer(self, piece: Piece) -> Callable[[int, int, int], None]:
        """`pack(start, stop, offset)` puts the piece's next bytes at that offset of the staging."""
        copier, blocks = self.copier, piece.host_blocks()
        source, readable = piece.source, 0

        def pack(start: int, stop: int, offset: int) -> None:
            nonlocal source, readable
            packed = self._memory.part(offset, stop - start)
            if copier:
                copier.pack(piece.source, start, packed).finish()
                return
            window = Span.window(packed.host_bytes, start)
            while start < stop:
                if start == readable:
                    source, _, readable = next(blocks)
                copy.copy(window, source, start, start := min(stop, readable))

        return pack

    def unpack(self, target: Span, start: int, stop: int, offset: int) -> None:
        """Scatter the bytes at `offset` into `target`, which must be on the staging's device."""
        packed = self._memory.part(offset, stop - start)
        if self.copier:
            self.copier.unpack(target, start, packed).finish()
        else:
            copy.copy(target, Span.window(packed.host_bytes, start), start, stop)

    def new_cell(self) -> int:
        """The offset of a cell that no recent probe has used."""
        with self._changed:
            self._probes += 1
            return SLOTS * self.slot_bytes + self._probes % _PROBE_CELLS * PROBE_BYTES

    def read_cell(self, offset: int) -> bytes:
        cell = self._memory.part(offset, PROBE_BYTES)
        return self.copier.read(cell) if self.copier else cell.host_bytes.tobytes()

    def write_cell(self, offset: int, data: bytes) -> None:
        cell = self._memory.part(offset, PROBE_BYTES)
        if self.copier:
            self.copier.write(cell, data)
        else:
            cell.host_bytes.data[:] = data

    def _free_if_unused(self) -> None:
        if self._closed and self._memory.size and self.free_slots == SLOTS:
            self._memory = Allocation(0, 0)
            self._free_memory()


class HeldRuns:
    """The runs of slots that one link holds, oldest first."""

    def __init__(self, staging: Staging, spared: int = 0) -> None:
        self._staging = staging
        self._spared = spared
        self.runs: deque[range] = deque()

    def take(self, nbytes: int, timeout_s: float) -> range | None:
        """Take another run, or return None.

        It waits only if the link holds none. A second run is given only while most slots are free.
        """
        if self.runs and (
            len(self.runs) == _RUNS_PER_LINK or self._staging.free_slots <= SLOTS // 2
        ):
            return None
        if run := self._staging.acquire(nbytes, 0.0 if self.runs else timeout_s, self._spared):
            self.runs.append(run)
        return run

    def release_oldest(self) -> None:
        self._staging.release(self.runs.popleft())

    def release_all(self) -> None:
        while self.runs:
            self.release_oldest()
