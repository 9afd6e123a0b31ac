"""What a scrape of the metrics service costs in a large fleet."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from prometheus_client import CollectorRegistry, generate_latest

from benchmarks import markdown_table
from benchmarks.growth.reports import MadeUpRank
from kvbus.messages.wire import Role
from kvbus.observability.cluster import Cluster
from kvbus.services.serving import scrapes

RANKS = 760
INSTANCE_SIZE = 4
BASELINE = "By rank, through prometheus_client"
_ROLES: tuple[Role, ...] = ("prefill", "decode")
_GZIP = {"Accept-Encoding": "gzip"}  # as Prometheus asks


class Cost(NamedTuple):
    """Of one report from every rank, and then one scrape."""

    hearing_cpu_s: float
    scrape_cpu_s: float
    text_bytes: float
    sent_bytes: float


def paragraphs(repeats: int) -> Iterator[str]:
    costs, rows = measure(RANKS, INSTANCE_SIZE, repeats), []
    for way, cost in costs.items():
        _, cpu, text, sent = (own / base for own, base in zip(cost, costs[BASELINE], strict=True))
        rows.append(
            [
                way,
                f"{cost.scrape_cpu_s:.2f}: {cpu:.2f}x",
                f"{cost.text_bytes / 1e6:.2f}: {text:.2f}x",
                f"{cost.sent_bytes / 1e6:.2f}: {sent:.2f}x",
                f"{cost.hearing_cpu_s:.3f}",
            ]
        )
    columns = ["CPU, s", "Text, MB", "Sent, MB", "Hearing every rank once, CPU s"]
    yield markdown_table(["A scrape", *columns], rows)
    yield f"{RANKS} busy ranks in instances of {INSTANCE_SIZE}. Medians of {repeats} rounds."


def measure(ranks: int, instance_size: int, repeats: int) -> dict[str, Cost]:
    """The ways take turns, and hear the same reports."""
    fleet = [
        MadeUpRank(role := _ROLES[number % 2], f"{role}-{number}", tp)
        for number in range(ranks // instance_size)
        for tp in range(instance_size)
    ]
    ways = {
        BASELINE: (Cluster(60.0), _through_a_registry),
        "By rank": (Cluster(60.0), _as_served),
        "With sum_ranks": (Cluster(60.0, sum_ranks=True), _as_served),
    }
    rounds: dict[str, list[Cost]] = {way: [] for way in ways}
    for _ in range(1 + repeats):  # the first only sets the sums going
        for rank in fleet:
            rank.hand_off(random.randrange(1, 1000))  # equal values would flatter gzip
        reports = [rank.report() for rank in fleet]
        for way, (cluster, scrape) in ways.items():
            rounds[way].append(_round(cluster, scrape, reports))
    return {
        way: Cost(*map(statistics.median, zip(*costs[1:], strict=True)))
        for way, costs in rounds.items()
    }


def _round(cluster: Cluster, scrape: Callable[[Cluster], bytes], reports: list[bytes]) -> Cost:
    started = time.process_time()
    for report in reports:
        cluster.hear(report)
    heard = time.process_time()
    sent = scrape(cluster)
    cpu_s = time.process_time() - heard
    return Cost(heard - started, cpu_s, len(cluster.text()), len(sent))


def _through_a_registry(cluster: Cluster) -> bytes:
    registry = CollectorRegistry()
    registry.register(cluster)
    return generate_latest(registry)


def _as_served(cluster: Cluster) -> bytes:
    return scrapes.answer(lambda _: (cluster.text(), "text/plain"), _GZIP)[0]
