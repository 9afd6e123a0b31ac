"""The metrics reports of a made-up rank, with the series that a real one has."""

from __future__ import annotations

import itertools
import secrets

from kvbus.layout.spec import Position
from kvbus.messages import fleet
from kvbus.messages.fleet import RankId, Report, Series
from kvbus.messages.wire import Role
from kvbus.observability import catalog
from kvbus.observability.rank_metrics import RankMetrics, ReuseMetrics

_TRANSPORTS = ("shm", "tcp")
_STATES = ("bootstrapping", "waiting_for_input", "transferring", "kept", "fencing")
_IDLE = (
    *RankMetrics(_TRANSPORTS).series(),
    *ReuseMetrics(["sent"]).series(),
    *(Series(name, (), 0.0) for name in catalog.HEALTH_COUNTERS.values()),
    *(Series(catalog.ROOMS, (state,), 0.0) for state in _STATES),
    *(Series(catalog.PEERS, (name,), 0.0) for name in _TRANSPORTS),
    *(Series(name, (), 0.0) for name in (catalog.OLDEST, catalog.FENCED_PAGES)),
    *(Series(name, (), 1.0) for name in (catalog.READY, catalog.UP)),
)


class MadeUpRank:
    """Change its series with `add`, and give each `report` to a Cluster."""

    def __init__(self, role: Role, instance: str, tp: int, interval_s: float = 3600.0) -> None:
        position = Position(tp=tp, tp_size=tp + 1, pp=0, pp_size=1, dp=0, dp_size=1)
        self._id = RankId(role, instance, position, secrets.randbits(63))
        self._interval_s = interval_s
        self._numbers = itertools.count()
        self._series = {(series.metric, series.labels): series for series in _IDLE}

    def add(self, metric: str, amount: float, *labels: str) -> None:
        """A histogram takes the amount as one observation, in its first bucket."""
        old = self._series.get((metric, labels), Series(metric, labels, 0.0))
        buckets = old.buckets and (old.buckets[0] + 1, *old.buckets[1:])
        self._series[metric, labels] = Series(metric, labels, old.value + amount, buckets)

    def hand_off(self, rooms: int = 1) -> None:
        self.add(catalog.TRANSFERS, rooms, "success", "tcp")
        self.add(catalog.BYTES, rooms << 20, "tcp")
        for name in (catalog.BOOTSTRAP, catalog.QUEUE, catalog.WIRE, catalog.SIZE, catalog.RATE):
            self.add(name, rooms / 7)

    def report(self, *, last: bool = False) -> bytes:
        series = tuple(self._series.values())
        return fleet.encode(Report(self._id, next(self._numbers), self._interval_s, series, last))
