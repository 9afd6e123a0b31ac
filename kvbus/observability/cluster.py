"""The latest report of every rank in a cluster."""

from __future__ import annotations

import time
from collections import OrderedDict
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace
from prometheus_client.core import CounterMetricFamily
from prometheus_client.metrics_core import Metric as Family
from prometheus_client.registry import Collector

from kvbus import limits
from kvbus.messages import fleet
from kvbus.messages.codec import Malformed
from kvbus.messages.fleet import Report, Series
from kvbus.observability import catalog, text_format
from kvbus.observability.exposition import Table, by_rank, families
from kvbus.observability.sums import InstanceSums

# A rank that has missed so many reports is down.
MISSED_REPORTS = 3
_GAUGES = {name for name, metric in catalog.METRICS.items() if metric.kind == "gauge"}
_REJECTED = catalog.Metric(
    "kvbus_rejected_reports_total", "counter", "Reports that the metrics service could not read."
)


class _Heard(NamedTuple):
    """A rank's latest report, and when it came."""

    report: Report
    at: float

    @property
    def down_at(self) -> float:
        return self.at + (0 if self.report.last else MISSED_REPORTS * self.report.interval_s)


class Cluster(Collector):
    """Takes ranks' reports from the bus, and gives their metrics at each scrape.

    A departed rank's gauges go at once. Its counters stay for `expiry_s`, to be scraped. With
    `sum_ranks`, all but a few metrics have a series for each instance, not for each rank.
    """

    def __init__(self, expiry_s: float, *, sum_ranks: bool = False) -> None:
        self._sums = InstanceSums() if sum_ranks else None
        self._expiry_s = expiry_s
        self._ranks: OrderedDict[int, _Heard] = OrderedDict()
        self._rejected = 0

    def hear(self, data: bytes) -> None:
        try:
            report = fleet.decode(Report, data)
        except Malformed:
            self._rejected += 1
            return
        incarnation = report.rank.incarnation
        before = self._ranks[incarnation].report if incarnation in self._ranks else None
        if before and before.number >= report.number:
            return
        if self._sums:
            self._sums.add(before, report)
        self._ranks[incarnation] = _Heard(report, time.monotonic())
        self._ranks.move_to_end(incarnation)
        if len(self._ranks) > limits.REPORTING_RANKS:
            self._ranks.popitem(last=False)

    def forget_departed(self) -> None:
        since = time.monotonic() - self._expiry_s
        for incarnation in [key for key, heard in self._ranks.items() if heard.down_at < since]:
            del self._ranks[incarnation]
        if self._sums:
            self._sums.forget_departed(heard.report for heard in self._ranks.values())

    def text(self) -> bytes:
        """Every metric, in Prometheus's text format. May run on another thread than the rest."""
        own = f"{text_format.heading(_REJECTED)}{_REJECTED.name} {self._rejected}\n"
        return b"".join([*map(text_format.encode, self._tables()), own.encode()])

    def collect(self) -> Iterator[Family]:
        """The same for a registry, at several times the cost."""
        for table in self._tables():
            yield from families(table)
        yield CounterMetricFamily(_REJECTED.name, _REJECTED.meaning, self._rejected)

    def _tables(self) -> list[Table]:
        now = time.monotonic()
        reports = [_as_of(now, heard) for heard in list(self._ranks.values())]
        return self._sums.tables(reports) if self._sums else [by_rank(reports)]


def _as_of(now: float, heard: _Heard) -> Report:
    report = heard.report
    if now < heard.down_at:
        return report
    counted = [series for series in report.series if series.metric not in _GAUGES]
    down = [] if report.last else [Series(catalog.UP, (), 0)]
    return replace(report, series=(*counted, *down))
