"""Polls the rooms that wait on a caller's event, at a cost that does not grow with their number."""

from __future__ import annotations

import itertools
from collections import OrderedDict

from kvbus.protocol.timers import Callback, Timers

POLL_S = 0.001
# Each tick asks the oldest rooms, whose kernels were queued first, and a few others in turn.
_OLDEST = 4
_IN_TURN = 12
# A tick takes the GIL from the scheduler. So while nothing changes they come less often, which
# adds this share to a long wait.
_SLACK = 0.02
_SLOWEST_POLL_S = 0.004


class ReadyPoller:
    """Calls each room's `retry` again and again, until the room calls `unwatch`.

    A room that goes on costs a tick nothing, so rooms that become ready together leave together.
    """

    def __init__(self, timers: Timers) -> None:
        self._timers = timers
        self._changed_at = timers.now
        self._by_age: OrderedDict[Callback, None] = OrderedDict()
        self._by_turn: OrderedDict[Callback, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._by_age)

    def watch(self, retry: Callback) -> None:
        if retry not in self._by_age:
            self._changed_at = self._timers.now
        self._by_age[retry] = self._by_turn[retry] = None
        self._timers.ensure(self._tick, POLL_S)

    def unwatch(self, retry: Callback) -> None:
        if retry in self._by_age:
            self._changed_at = self._timers.now
            del self._by_age[retry], self._by_turn[retry]

    def _tick(self) -> None:
        while self._poll(self._by_age, _OLDEST):
            pass
        while len(self) > _OLDEST and self._poll(self._by_turn, _IN_TURN):
            pass
        if self._by_age:
            slack_s = _SLACK * (self._timers.now - self._changed_at)
            least_s = POLL_S if len(self) <= _OLDEST else 2 * POLL_S  # such a tick asks more rooms
            self._timers.set(self._tick, min(max(slack_s, least_s), _SLOWEST_POLL_S))

    def _poll(self, order: OrderedDict[Callback, None], count: int) -> bool:
        """Retry the first few. True if any of them has stopped waiting."""
        before = len(self)
        for retry in list(itertools.islice(order, count)):
            if retry in self._by_turn:
                self._by_turn.move_to_end(retry)
                retry()
        return len(self) < before
