"""One process of a growth run: one-rank instances of one role, and a round of rooms on each."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

import numpy as np

import kvbus
from benchmarks.growth import footprint
from kvbus.layout.moves import Pages
from kvbus.tools.bench.pattern import PatternPool

_WAIT_S = 120.0


class _Room(NamedTuple):
    id: int
    instance: int
    prefill: int
    pages: Pages
    slot: int


class Side:
    def __init__(
        self,
        role: Literal["prefill", "decode"],
        instances: int,
        layout: dict[str, Any],
        pages: int,
        slots: int,
        wrapped: bool,
        options: dict[str, Any],
    ) -> None:
        shape = kvbus.KVLayout.attention(**layout)
        self._role, self._options, self._page_size = role, options, shape.page_size
        self._pools = [
            PatternPool(shape, kvbus.Rank(), pages, slots, wrapped=wrapped)
            for _ in range(instances)
        ]
        self._managers: list[kvbus.KVManager] = []
        self._random = np.random.default_rng()

    def join(self, instances: int) -> None:
        for number in range(len(self._managers), instances):
            name, pool = f"{self._role}-{number}", self._pools[number].pool
            self._managers.append(kvbus.KVManager(self._role, name, pool, **self._options))

    def prepare(self, routes: list[tuple[int, int, int]], tokens: int) -> None:
        """Each route is a room, its prefill instance and its decode instance."""
        count, self._tokens = kvbus.page_count(tokens, self._page_size), tokens
        free = [self._random.permutation(each.pool.pages) for each in self._pools]
        taken = [0] * len(self._pools)
        self._rooms = []
        for room, prefill, decode in routes:
            own = prefill if self._role == "prefill" else decode
            slot = taken[own]
            taken[own] += 1
            pages = free[own][slot * count : (slot + 1) * count]
            self._rooms.append(_Room(room, own, prefill, pages, slot))
            if self._role == "prefill":
                self._pools[own].fill(room, pages, slot, tokens)

    def settle(self) -> int:
        return footprint.settle()

    def open(self) -> None:
        self._handles = [self._open(room) for room in self._rooms]

    def wait(self) -> None:
        for handle in self._handles:
            if handle.wait(_WAIT_S) is not kvbus.KVPoll.Success:
                handle.failure_exception()

    def finish(self) -> int:
        """Check the round, and return its peak of private memory."""
        peak = footprint.peak()
        while self._handles:
            self._handles.pop().clear()
        if self._role == "decode":
            for room in self._rooms:
                pool = self._pools[room.instance]
                if not pool.holds(room.id, room.pages, room.slot, self._tokens):
                    raise kvbus.KVBusError(f"room {room.id} arrived with wrong bytes")
        return peak

    def close(self) -> None:
        while self._managers:
            self._managers.pop().close(0)

    def _open(self, room: _Room) -> kvbus.KVSender | kvbus.KVReceiver:
        manager = self._managers[room.instance]
        if self._role == "decode":
            receiver = manager.receiver(f"prefill-{room.prefill}", room.id)
            receiver.init(room.pages, self._tokens, aux_index=room.slot)
            return receiver
        sender = manager.sender(room.id)
        sender.init(self._tokens, aux_index=room.slot)
        sender.send(room.pages)
        return sender
