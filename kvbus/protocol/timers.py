"""Timers on a clock that the driver advances. A callback is its own key."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Callable

Callback = Callable[[], None]


class Timers:
    """A heap of deadlines. A cancelled one stays in it until it is reached or swept out."""

    def __init__(self, now: float) -> None:
        self.now = now
        self._heap: list[tuple[float, int]] = []
        self._callbacks: dict[int, Callback] = {}
        self._serials: dict[Callback, int] = {}
        self._counter = itertools.count()

    def __len__(self) -> int:
        return len(self._serials)

    def set(self, callback: Callback, delay_s: float) -> None:
        """Call `callback` after `delay_s`, and not at any time that was set for it before."""
        self.cancel(callback)
        serial = self._serials[callback] = next(self._counter)
        self._callbacks[serial] = callback
        heapq.heappush(self._heap, (self.now + delay_s, serial))

    def ensure(self, callback: Callback, delay_s: float) -> None:
        """Like `set`, but a time that is already set stands."""
        if callback not in self._serials:
            self.set(callback, delay_s)

    def cancel(self, callback: Callback) -> None:
        serial = self._serials.pop(callback, None)
        if serial is None:
            return
        del self._callbacks[serial]
        if len(self._heap) > 2 * len(self._serials) + 64:  # or long timeouts would pile up
            self._heap = [entry for entry in self._heap if entry[1] in self._callbacks]
            heapq.heapify(self._heap)

    def next_deadline(self) -> float:
        while self._heap and self._heap[0][1] not in self._callbacks:
            heapq.heappop(self._heap)
        return self._heap[0][0] if self._heap else math.inf

    def fire(self) -> None:
        """Run every callback that is due."""
        while self.next_deadline() <= self.now:
            callback = self._callbacks.pop(heapq.heappop(self._heap)[1])
            del self._serials[callback]
            callback()
