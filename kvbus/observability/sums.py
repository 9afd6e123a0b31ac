"""Each instance's metrics, summed over its ranks, for fleets whose ranks are too many to scrape."""

from __future__ import annotations

import math
import operator
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence

from kvbus.messages.fleet import Report, Series
from kvbus.observability import catalog
from kvbus.observability.exposition import Key, Row, Table, by_rank, known_series

_LABELS = ("role", "name")
# Alerts name the rank by these, and count one rank's reconnections.
_PER_RANK = {catalog.UP, catalog.READY, catalog.HEALTH_COUNTERS["bus_reconnects"]}
_SUMMED = catalog.METRICS.keys() - _PER_RANK
_GAUGES = {name for name in _SUMMED if catalog.METRICS[name].kind == "gauge"}
_COUNTED = _SUMMED - _GAUGES
_LARGEST = {catalog.OLDEST, catalog.PASSED_OVER}  # gauges whose sum would mean nothing

_MOST_SERIES = 1024  # of one instance, whatever labels a broken rank invents
_MOST_DEPARTED = 1024  # instances whose counters go on where they were, should they return

Instance = tuple[str, str]


class InstanceSums:
    """Counters and histograms that add up each rank's increase from one report to the next.

    A sum of the ranks' own totals would fall when a rank leaves, and leap when an old rank is
    first heard, which Prometheus would take for traffic. So a rank's first report adds nothing.
    """

    def __init__(self) -> None:
        self._totals: OrderedDict[Instance, dict[Key, Series]] = OrderedDict()

    def add(self, before: Report | None, report: Report) -> None:
        """`before` is the same rank's last report that was added."""
        instance = _instance(report)
        totals = self._totals.setdefault(instance, {})
        self._totals.move_to_end(instance)
        earlier = _counted(before or report)
        for key, series in _counted(report).items():
            if key in totals and series == earlier.get(key):
                continue
            if known_series([series]) and (key in totals or len(totals) < _MOST_SERIES):
                totals[key] = _raised(totals.get(key), earlier.get(key), series)

    def forget_departed(self, reports: Iterable[Report]) -> None:
        """Bound what is kept of the instances that have none of these reports."""
        present = {_instance(report) for report in reports}
        departed = [instance for instance in self._totals if instance not in present]
        for instance in departed[:-_MOST_DEPARTED]:
            del self._totals[instance]

    def tables(self, reports: Sequence[Report]) -> list[Table]:
        """What to serve for these ranks and their instances. May run on any thread."""
        return [by_rank(reports, _PER_RANK), Table(_SUMMED, _LABELS, self._rows(reports))]

    def _rows(self, reports: Iterable[Report]) -> Iterator[Row]:
        gauges: dict[Instance, dict[Key, float]] = {}
        for report in reports:
            values = gauges.setdefault(_instance(report), {})
            own = known_series(series for series in report.series if series.metric in _GAUGES)
            for key, series in own.items():
                combine = max if series.metric in _LARGEST else operator.add
                values[key] = combine(values.get(key, 0.0), series.value)
        for instance, values in gauges.items():
            counted = self._totals.get(instance, {}).copy().values()
            yield instance, [*counted, *(Series(*key, value) for key, value in values.items())]


def _instance(report: Report) -> Instance:
    return report.rank.role, report.rank.instance


def _counted(report: Report) -> dict[Key, Series]:
    return {(s.metric, s.labels): s for s in report.series if s.metric in _COUNTED}


def _raised(total: Series | None, before: Series | None, after: Series) -> Series:
    """`total` plus the increase from `before` to `after`. Nothing that a rank says can lower it."""
    zero = Series(after.metric, after.labels, 0.0, (0,) * len(after.buckets))
    total = total or zero
    if before is None or len(before.buckets) != len(after.buckets):
        before = zero
    increase = after.value - before.value
    buckets = zip(total.buckets, before.buckets, after.buckets, strict=True)
    return Series(
        after.metric,
        after.labels,
        total.value + (increase if 0 < increase < math.inf else 0),
        tuple([count + (new - old if new > old else 0) for count, old, new in buckets]),
    )
