"""Ranks' reports as Prometheus metrics."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.metrics_core import Metric as Family
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from kvbus.messages.fleet import RankId, Report, Series
from kvbus.observability.catalog import METRICS, RANK_LABELS, Metric

Source = Callable[[], Report]


def families(reports: Iterable[Report]) -> Iterator[Family]:
    found = {name: _family(metric) for name, metric in METRICS.items()}
    for report in reports:
        rank = _labels(report.rank)
        # A newer rank may report what this release does not know, and a broken one a twin.
        for series in {(s.metric, s.labels): s for s in report.series if _fits(s)}.values():
            family, labels = found[series.metric], [*rank, *series.labels]
            if isinstance(family, HistogramMetricFamily):
                family.add_metric(labels, _buckets(series), series.value)
            else:
                family.add_metric(labels, series.value)
    return iter(found.values())


class _Ranks(Collector):
    """All the ranks of this process that joined one registry, which takes each name only once."""

    def __init__(self) -> None:
        self.sources: set[Source] = set()

    def collect(self) -> Iterator[Family]:
        return families(source() for source in self.sources.copy())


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


def _family(metric: Metric) -> CounterMetricFamily | GaugeMetricFamily | HistogramMetricFamily:
    labels = [*RANK_LABELS, *metric.labels]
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
    bounds = map(floatToGoString, (*METRICS[series.metric].bounds, float("inf")))
    return list(zip(bounds, accumulate(series.buckets), strict=True))
