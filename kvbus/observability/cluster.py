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
from kvbus.observability import catalog
from kvbus.observability.exposition import families

# A rank that has missed so many reports is down.
MISSED_REPORTS = 3
_GAUGES = {name for name, metric in catalog.METRICS.items() if metric.kind == "gauge"}


class _Heard(NamedTuple):
    report: Report
    at: float

    @property
    def down_at(self) -> float:
        return self.at + (0 if self.report.last else MISSED_REPORTS * self.report.interval_s)


class Cluster(Collector):
    """A departed rank's gauges go at once. Its counters stay for `expiry_s`, to be scraped."""

    def __init__(self, expiry_s: float) -> None:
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
        if incarnation in self._ranks and self._ranks[incarnation].report.number >= report.number:
            return
        self._ranks[incarnation] = _Heard(report, time.monotonic())
        self._ranks.move_to_end(incarnation)
        if len(self._ranks) > limits.REPORTING_RANKS:
            self._ranks.popitem(last=False)

    def forget_departed(self) -> None:
        since = time.monotonic() - self._expiry_s
        for incarnation in [key for key, heard in self._ranks.items() if heard.down_at < since]:
            del self._ranks[incarnation]

    def collect(self) -> Iterator[Family]:
        """May run on another thread than the rest."""
        now = time.monotonic()
        yield from families(_as_of(now, heard) for heard in list(self._ranks.values()))
        meaning = "Reports that the metrics service could not read."
        yield CounterMetricFamily("kvbus_rejected_reports_total", meaning, self._rejected)


def _as_of(now: float, heard: _Heard) -> Report:
    report = heard.report
    if now < heard.down_at:
        return report
    counted = [series for series in report.series if series.metric not in _GAUGES]
    down = [] if report.last else [Series(catalog.UP, (), 0)]
    return replace(report, series=(*counted, *down))
