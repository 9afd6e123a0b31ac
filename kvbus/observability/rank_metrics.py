"""A rank's counters and histograms."""

from __future__ import annotations

import itertools
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from kvbus.errors import ErrorCode, TransferError
from kvbus.messages.fleet import Series
from kvbus.messages.wire import HANDOFF
from kvbus.observability import catalog
from kvbus.protocol.room import RoomStats

OUTCOMES = ("success", "failed", "aborted")
DIRECTIONS = ("sent", "received")
NO_TRANSPORT = "none"

_CODES = {code.value for code in ErrorCode}
_PHASES = {
    ErrorCode.BOOTSTRAP_TIMEOUT.value: "bootstrap",
    ErrorCode.WAITING_TIMEOUT.value: "waiting",
}


def outcome_of(error: TransferError | None) -> str:
    return "success" if error is None else "aborted" if error.code == "aborted" else "failed"


class _Histogram:
    """One unlabelled histogram, with the bucket bounds that the catalog gives its metric."""

    def __init__(self, metric: str) -> None:
        self._metric = metric
        self._bounds = catalog.METRICS[metric].bounds
        self._counts = [0] * (len(self._bounds) + 1)
        self._sum = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value

    def series(self) -> Series:
        return Series(self._metric, (), self._sum, tuple(self._counts))


class RankMetrics:
    """One side's counters and histograms of ended hand-offs. `count` is called once for each.

    Every counter exists from the start, at 0, because Prometheus can't see the increase that
    creates a series.
    """

    def __init__(self, transports: Iterable[str]) -> None:
        self._transfers = Counter(
            {(outcome, name): 0 for name in (*transports, NO_TRANSPORT) for outcome in OUTCOMES}
        )
        self._bytes = Counter(dict.fromkeys(transports, 0))
        self._failures = Counter(dict.fromkeys(sorted(_CODES), 0))
        self._bootstrap = _Histogram(catalog.BOOTSTRAP)
        self._queue = _Histogram(catalog.QUEUE)
        self._wire = _Histogram(catalog.WIRE)
        self._size = _Histogram(catalog.SIZE)
        self._rate = _Histogram(catalog.RATE)

    def count(self, stats: RoomStats, error: TransferError | None, now: float) -> None:
        transport = stats.transport or NO_TRANSPORT
        self._transfers[outcome_of(error), transport] += 1
        if error:
            self._failures[error.code if error.code in _CODES else "other"] += 1
            return
        self._bytes[transport] += stats.nbytes
        bootstrap_s, waiting_s = stats.waits(now)
        self._bootstrap.observe(bootstrap_s)
        self._queue.observe(waiting_s)
        self._wire.observe(stats.wire_s)
        self._size.observe(stats.nbytes)
        if stats.wire_s:
            self._rate.observe(stats.nbytes / stats.wire_s)

    def totals(self) -> dict[str, int]:
        totals = dict.fromkeys(OUTCOMES, 0)
        for (outcome, _), count in self._transfers.items():
            totals[outcome] += count
        return {**totals, "bytes": sum(self._bytes.values())}

    def series(self) -> Iterator[Series]:
        for labels, count in self._transfers.items():
            yield Series(catalog.TRANSFERS, labels, count)
        for transport, count in self._bytes.items():
            yield Series(catalog.BYTES, (transport,), count)
        for code, count in self._failures.items():
            yield Series(catalog.FAILURES, (code,), count)
        for code, phase in _PHASES.items():
            yield Series(catalog.TIMEOUTS, (phase,), self._failures[code])
        for histogram in (self._bootstrap, self._queue, self._wire, self._size, self._rate):
            yield histogram.series()


class ReuseMetrics:
    """A rank's counters of the rooms that saved computing KV again.

    A further claim is also a hand-off, and so counts in `RankMetrics` too.
    """

    def __init__(self, directions: Sequence[str]) -> None:
        kinds = ("return", "migration", "claim") if len(directions) > 1 else ("claim",)
        known = list(itertools.product(kinds, directions))
        self._rooms = Counter({(*key, outcome): 0 for key in known for outcome in OUTCOMES})
        self._bytes = Counter(dict.fromkeys(known, 0))
        self._tokens = self._bytes.copy()

    def count(self, stats: RoomStats, error: TransferError | None) -> None:
        if stats.kind != HANDOFF or stats.claim:
            key = "claim" if stats.kind == HANDOFF else stats.kind, DIRECTIONS[not stats.sends]
            self._rooms[(*key, outcome_of(error))] += 1
            if error is None:
                self._bytes[key] += stats.nbytes
                self._tokens[key] += max(0, (stats.num_tokens or 0) - (stats.prefix_tokens or 0))

    def totals(self) -> dict[str, dict[str, int]]:
        """For each kind that it has had: its rooms by outcome, and their tokens."""
        totals: dict[str, dict[str, int]] = {}
        for (kind, direction, outcome), count in (+self._rooms).items():
            empty = {**dict.fromkeys(OUTCOMES, 0), "tokens": self._tokens[kind, direction]}
            totals.setdefault(f"{kind} {direction}", empty)[outcome] = count
        return totals

    def series(self) -> Iterator[Series]:
        yield from (Series(catalog.REUSES, *item) for item in self._rooms.items())
        yield from (Series(catalog.REUSED_BYTES, *item) for item in self._bytes.items())
        yield from (Series(catalog.REUSED_TOKENS, *item) for item in self._tokens.items())
