"""A prefill or decode process, with a scheduler that waits, sleeps or spins as it is told."""

from __future__ import annotations

import time
from collections import deque
from typing import Any, Literal

import numpy as np

import kvbus
from kvbus.tools.bench.pattern import PatternPool

STEP_S = 0.001
_FINAL = (kvbus.KVPoll.Success, kvbus.KVPoll.Failed)

Handle = kvbus.KVSender | kvbus.KVReceiver
Manner = Literal["wait", "sleep", "spin"]


class Side:
    """It has a manager for each set of options in `variants`, all on one pool."""

    def __init__(
        self,
        role: Literal["prefill", "decode"],
        layers: int,
        pages: int,
        variants: dict[str, dict[str, Any]],
    ) -> None:
        layout = kvbus.KVLayout.attention(
            layers=layers, kv_heads=8, head_dim=128, dtype="bfloat16", page_size=16
        )
        self._sends = role == "prefill"
        self._pattern = PatternPool(layout, kvbus.Rank(), pages, 256, wrapped=False)
        self._managers = {
            name: kvbus.KVManager(role, f"{role}-{name}", self._pattern.pool, **options)
            for name, options in variants.items()
        }
        self._random = np.random.default_rng()
        self._rooms: dict[int, tuple[Handle, Any, int]] = {}

    def close(self) -> None:
        for manager in self._managers.values():
            manager.close(0)

    def open(self, variant: str, rooms: list[tuple[int, int]]) -> None:
        """Each is (room, tokens). They get pages at random, and prefill fills them."""
        free = self._random.permutation(self._pattern.pool.pages)
        for slot, (room, tokens) in enumerate(rooms):
            pages, free = np.split(free, [kvbus.page_count(tokens, 16)])
            self._rooms[room] = self._open(variant, room), pages, slot
            if self._sends:
                self._pattern.fill(room, pages, slot, tokens)

    def give(self, room: int) -> float:
        """Call `send` or `init`, and return how long that took."""
        handle, pages, slot = self._rooms[room]
        return _give(handle, pages, slot)

    def run(self, room: int, manner: Manner, pause_s: float | None) -> dict[str, float]:
        """After the pause give the pages, unless it is None, and then see the room to its end."""
        handle = self._rooms[room][0]
        resume = time.perf_counter() + (pause_s or 0)
        while time.perf_counter() < resume:
            _step("sleep" if manner == "wait" else manner)
            handle.poll()
        started = time.perf_counter()
        inside_s = 0.0 if pause_s is None else self.give(room)
        state = handle.wait() if manner == "wait" else None
        while state not in _FINAL:
            _step(manner)
            before = time.perf_counter()
            state = handle.poll()
            inside_s += time.perf_counter() - before
        seconds = time.perf_counter() - started
        return {"seconds": seconds, "inside_s": inside_s, "wire_s": handle.stats.wire_s}

    def behind(self, large: int, small: int, pause_s: float) -> dict[str, float]:
        started = time.perf_counter()
        self.give(large)
        small_s = self.run(small, "wait", pause_s)["seconds"]
        if self._rooms[large][0].poll() in _FINAL:
            raise kvbus.KVBusError("the large room ended before the small one")
        self._rooms[large][0].wait()
        return {"small_s": small_s, "large_s": time.perf_counter() - started}

    def verify(self) -> None:
        while self._rooms:
            room, (handle, pages, slot) = self._rooms.popitem()
            _succeed(handle)
            if not (self._sends or self._pattern.holds(room, pages, slot, 16 * len(pages))):
                raise kvbus.KVBusError(f"room {room} arrived with wrong bytes")

    def flood(self, variant: str, first: int, count: int, in_flight: int) -> float:
        """Rooms a second, of one page each. Page and slot n carry pattern n in every room."""
        lists = np.arange(in_flight)[:, None]
        for slot, pages in enumerate(lists):
            self._pattern.fill(slot, pages, slot, 16) if self._sends else self._pattern.wipe(
                pages, slot
            )
        running: deque[Handle] = deque()
        started = time.perf_counter()
        for number in range(count):
            if len(running) == in_flight:
                _succeed(running.popleft())
            running.append(self._open(variant, first + number))
            _give(running[-1], lists[number % in_flight], number % in_flight)
        while running:
            _succeed(running.popleft())
        rate = count / (time.perf_counter() - started)
        if not all(self._pattern.holds(slot, pages, slot, 16) for slot, pages in enumerate(lists)):
            raise kvbus.KVBusError("a room arrived with wrong bytes")
        return rate

    def idle(self, seconds: float) -> float:
        """The share of a core that each manager takes meanwhile."""
        before = time.process_time()
        time.sleep(seconds)
        return (time.process_time() - before) / seconds / len(self._managers)

    def _open(self, variant: str, room: int) -> Handle:
        manager = self._managers[variant]
        return manager.sender(room) if self._sends else manager.receiver(f"prefill-{variant}", room)


def _give(handle: Handle, pages: Any, slot: int) -> float:
    if isinstance(handle, kvbus.KVSender):
        handle.init(16 * len(pages), slot)
        started = time.perf_counter()
        handle.send(pages)
    else:
        started = time.perf_counter()
        handle.init(pages, 16 * len(pages), slot)
    return time.perf_counter() - started


def _succeed(handle: Handle) -> None:
    if handle.wait() is not kvbus.KVPoll.Success:
        handle.failure_exception()
    handle.clear()


def _step(manner: Manner) -> None:
    if manner == "sleep":
        time.sleep(STEP_S)
        return
    until = time.perf_counter() + STEP_S
    while time.perf_counter() < until:  # pure Python, so it never lets go of the GIL
        pass
