"""A process whose scheduler runs pure Python, to show what idle rooms take from it."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import Literal

import numpy as np

import kvbus
from kvbus.tools.bench.pattern import PatternPool

_PAGES = 2  # of a room, so that a sender can stop halfway
_TOKENS = 16 * _PAGES
_STEP_LOOPS = 40_000  # about a millisecond
_STEPS = 200
_PATIENCE_S = 30.0


class Host:
    """One manager, and one batch of rooms at a time. Room n of a batch has aux slot n."""

    def __init__(self, role: Literal["prefill", "decode"], url: str, rooms: int) -> None:
        layout = kvbus.KVLayout.attention(
            layers=1, kv_heads=1, head_dim=128, dtype="bfloat16", page_size=16
        )
        self._sends = role == "prefill"
        self._pattern = PatternPool(layout, kvbus.Rank(), _PAGES * rooms, rooms, wrapped=False)
        self._manager = kvbus.KVManager(role, f"{role}-host", self._pattern.pool, nats=url)
        self._pages = np.arange(_PAGES * rooms).reshape(rooms, _PAGES)
        self._handles: list[kvbus.KVSender | kvbus.KVReceiver] = []
        self._events: list[threading.Event] = []
        self._given = 0  # pages of each room

    def close(self) -> None:
        self._manager.close(0)

    def open(self, first: int, count: int) -> None:
        self._given = 0
        for slot, room in enumerate(range(first, first + count)):
            if self._sends:
                self._pattern.fill(room, self._pages[slot], slot, _TOKENS)
                self._handles.append(sender := self._manager.sender(room))
                sender.init(_TOKENS, slot)
            else:
                self._handles.append(self._manager.receiver("prefill-host", room))

    def begin(self) -> None:
        """Receivers give their pages, and senders the first of theirs."""
        self._give_up_to(1 if self._sends else _PAGES, held=False)

    def give(self, held: bool) -> None:
        """If `held`, each room then waits on an event of its own until `finish`."""
        self._give_up_to(_PAGES, held)

    def reach(self, state: str) -> None:
        """Wait until every room has got at least this far."""
        deadline = time.monotonic() + _PATIENCE_S
        for handle in self._handles:
            while handle.poll() < kvbus.KVPoll[state]:
                if handle.error or time.monotonic() > deadline:
                    handle.failure_exception()
                time.sleep(0.001)

    def check_held(self) -> None:
        if any(handle.error or handle.poll() is kvbus.KVPoll.Success for handle in self._handles):
            raise kvbus.KVBusError("a room ended while it should have waited on `ready`")

    def finish(self) -> None:
        for event in self._events:
            event.set()
        self._give_up_to(_PAGES, held=False)
        for slot, handle in enumerate(self._handles):
            if handle.wait() is not kvbus.KVPoll.Success:
                handle.failure_exception()
            pages = self._pages[slot]
            if not (self._sends or self._pattern.holds(handle.room, pages, slot, _TOKENS)):
                raise kvbus.KVBusError(f"room {handle.room} arrived with wrong bytes")
            handle.clear()
        self._handles, self._events = [], []

    def step(self, polls: bool) -> tuple[float, float]:
        return _time_steps(self._manager.completed if polls else lambda: None)

    def step_beside_a_busy_thread(self, polls: bool) -> tuple[float, float]:
        def spin() -> None:
            while not done.is_set():
                _work()

        done, busy = threading.Event(), threading.Thread(target=spin)
        busy.start()
        try:
            return _time_steps(self._handles[0].poll if polls else lambda: None)
        finally:
            done.set()
            busy.join()

    def _give_up_to(self, end: int, held: bool) -> None:
        first, self._given = self._given, end
        for slot, handle in enumerate(self._handles if first < end else ()):
            ready = threading.Event() if held else None
            if ready:
                self._events.append(ready)
            if isinstance(handle, kvbus.KVSender):
                handle.send(self._pages[slot, first:end], ready=ready)
            else:
                handle.init(self._pages[slot], _TOKENS, slot, ready=ready)


def _time_steps(after_each: Callable[[], object]) -> tuple[float, float]:
    """A step's mean wall time, and the whole process's CPU time for each step.

    One thread at a time has the GIL, so the two agree on a quiet machine. On a busy one, the CPU
    time leaves out what other processes took.
    """
    started, cpu_started = time.perf_counter(), time.process_time()
    for _ in range(_STEPS):
        _work()
        after_each()
    return (time.perf_counter() - started) / _STEPS, (time.process_time() - cpu_started) / _STEPS


def _work() -> None:
    for _ in range(_STEP_LOOPS):
        pass
