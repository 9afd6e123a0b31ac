"""A table of metrics in Prometheus's text format, written directly.

prometheus_client builds an object for each line, and sorts and escapes its labels afresh. A large
cluster has 100,000 lines, most of which share their labels, and this writes them several times
faster. Tests compare the two.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

from kvbus.messages.fleet import Series
from kvbus.observability.catalog import METRICS, Metric
from kvbus.observability.exposition import UPPER_BOUNDS, Table, known_series

_ESCAPES = str.maketrans({"\\": r"\\", "\n": r"\n", '"': r"\""})


def encode(table: Table) -> bytes:
    lines = {name: [heading(metric)] for name, metric in METRICS.items() if name in table.metrics}
    for label_values, members in table.rows:
        shared = _pairs(table.label_names, label_values)
        for series in known_series(members).values():
            name, labels = series.metric, shared
            if series.labels:
                labels = f"{shared},{_pairs(METRICS[name].labels, series.labels)}"
            if METRICS[name].kind == "histogram":
                lines[name].extend(_histogram(series, labels))
            else:
                lines[name].append(f"{name}{{{labels}}} {series.value}\n")
    return "".join(["".join(family) for family in lines.values()]).encode()


def heading(metric: Metric) -> str:
    return f"# HELP {metric.name} {metric.meaning}\n# TYPE {metric.name} {metric.kind}\n"


def _pairs(names: Sequence[str], values: Iterable[str]) -> str:
    pairs = zip(names, values, strict=True)
    return ",".join([f'{name}="{value.translate(_ESCAPES)}"' for name, value in pairs])


def _histogram(series: Series, labels: str) -> Iterator[str]:
    name = series.metric
    for bound, count in zip(UPPER_BOUNDS[name], accumulate(series.buckets), strict=True):
        yield f'{name}_bucket{{{labels},le="{bound}"}} {count}\n'
    yield f"{name}_count{{{labels}}} {sum(series.buckets)}\n"
    yield f"{name}_sum{{{labels}}} {series.value}\n"
