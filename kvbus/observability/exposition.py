"""Ranks' reports as Prometheus metrics."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from prometheus_client import CollectorRegistry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.metrics_core import Metric as Family
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from kvbus.messages.fleet import RankId, Report, Series
from kvbus.observability.catalog import METRICS, RANK_LABELS, Metric

Source = Callable[[], Iterable[Report]]
Key = tuple[str, tuple[str, ...]]  # a series' metric, and its own labels
Row = tuple[Sequence[str], Iterable[Series]]  # labels, and the series that share them

UPPER_BOUNDS = {
    name: [*map(floatToGoString, (*metric.bounds, float("inf")))]
    for name, metric in METRICS.items()
}


class Table(NamedTuple):
    """Metrics whose series all begin with the same label names. Its rows can be read once."""

    metrics: Container[str]  # the rows hold no others that the catalog knows
    label_names: Sequence[str]
    rows: Iterable[Row]


def by_rank(reports: Iterable[Report], metrics: Container[str] = METRICS) -> Table:
    rows = (
        (_labels(report.rank), [series for series in report.series if series.metric in metrics])
        for report in reports
    )
    return Table(metrics, RANK_LABELS, rows)


def families(table: Table) -> Iterator[Family]:
    """The table as a registry takes it."""
    names = [name for name in METRICS if name in table.metrics]
    found = {name: _family(METRICS[name], table.label_names) for name in names}
    for shared, members in table.rows:
        for series in known_series(members).values():
            family, labels = found[series.metric], [*shared, *series.labels]
            if isinstance(family, HistogramMetricFamily):
                family.add_metric(labels, _buckets(series), series.value)
            else:
                family.add_metric(labels, series.value)
    return iter(found.values())


def known_series(reported: Iterable[Series]) -> dict[Key, Series]:
    """A newer rank may report what this release does not know, and a broken one a twin."""
    return {(series.metric, series.labels): series for series in reported if _fits(series)}


class _Ranks(Collector):
    """All the ranks of this process that joined one registry, which takes each name only once."""

    def __init__(self) -> None:
        self.sources: set[Source] = set()

    def collect(self) -> Iterator[Family]:
        return families(by_rank(each for source in self.sources.copy() for each in source()))


_collectors: weakref.WeakKeyDictionary[CollectorRegistry, _Ranks] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def join(registry: CollectorRegistry, source: Source) -> None:
    with _lock:
        if registry not in _collectors:
            registry.register(ranks := _Ranks())
            _collectors[registry] = ranks
        _collectors[registry].sources.add(source)


def leave(source: Source) -> None:
    with _lock:
        for ranks in _collectors.values():
            ranks.sources.discard(source)


def _family(
    metric: Metric, shared_labels: Sequence[str]
) -> CounterMetricFamily | GaugeMetricFamily | HistogramMetricFamily:
    labels = [*shared_labels, *metric.labels]
    if metric.kind == "histogram":
        return HistogramMetricFamily(metric.name, metric.meaning, labels=labels)
    kind = CounterMetricFamily if metric.kind == "counter" else GaugeMetricFamily
    return kind(metric.name, metric.meaning, labels=labels)


def _labels(rank: RankId) -> tuple[str, ...]:
    place = f"dp{rank.position.dp}-pp{rank.position.pp}-tp{rank.position.tp}"
    return rank.role, rank.instance, place, f"{rank.incarnation:016x}"


def _fits(series: Series) -> bool:
    metric = METRICS.get(series.metric)
    if metric is None or len(series.labels) != len(metric.labels):
        return False
    return metric.kind != "histogram" or len(series.buckets) == len(metric.bounds) + 1


def _buckets(series: Series) -> list[tuple[str, float]]:
    return list(zip(UPPER_BOUNDS[series.metric], accumulate(series.buckets), strict=True))
