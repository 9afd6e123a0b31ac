"""Registered host memory that small pieces are packed into, shared by all of a rank's links."""

from __future__ import annotations

import mmap
import threading

import numpy as np
from numpy.typing import NDArray

from kvbus.transport.engines.engine import Region

SLOTS = 32
PROBE_BYTES = 16
_PROBE_CELLS = 4096


class Staging:
    """Slots, and after them cells for probe writes, so that a late probe harms nothing."""

    def __init__(self, nbytes: int) -> None:
        self.slot_bytes = nbytes // SLOTS // mmap.PAGESIZE * mmap.PAGESIZE
        self._probes_at = SLOTS * self.slot_bytes
        size = self._probes_at + _PROBE_CELLS * PROBE_BYTES
        self.memory = np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), np.uint8)
        self.region = Region(self.memory.ctypes.data, size, "cpu")
        self._free = list(range(SLOTS))
        self._probes = 0
        self._changed = threading.Condition()

    def slot(self, number: int) -> NDArray[np.uint8]:
        return self.memory[number * self.slot_bytes :][: self.slot_bytes]

    def acquire(self, timeout_s: float) -> int | None:
        with self._changed:
            return self._free.pop() if self._changed.wait_for(self._has_free, timeout_s) else None

    def release(self, number: int) -> None:
        with self._changed:
            self._free.append(number)
            self._changed.notify()

    @property
    def free(self) -> int:
        return len(self._free)

    def probe_cell(self) -> int:
        """The offset of a cell that no recent probe has used."""
        with self._changed:
            self._probes += 1
            return self._probes_at + self._probes % _PROBE_CELLS * PROBE_BYTES

    def _has_free(self) -> bool:
        return bool(self._free)
