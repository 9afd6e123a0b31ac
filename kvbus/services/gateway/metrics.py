"""A gateway's own metrics: what its clients see, and how each server treats their requests."""

from __future__ import annotations

import itertools
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Literal, get_args

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from kvbus.services.gateway.members import Member
from kvbus.services.gateway.output import Response
from kvbus.services.gateway.pool import Pool

Reuse = Literal["turn", "migration", "resume", "claim"]

HUNG_UP = 499
OUTCOMES = ("ok", "failed", "full", "no_hand_off")
_SERVER = ("role", "server")
_SECONDS = (0.001, 0.003, 0.01, 0.02, 0.03, 0.05, 0.1, 0.2, 0.3, 0.5, 1, 2, 3, 5, 10, 30, 100, 300)
_SERVER_GAUGES = {
    "up": "1 while the server answers the gateway, and 0 for two minutes after it is lost.",
    "ready": "1 while the gateway gives the server requests.",
    "requests": "The gateway's requests on the server.",
    "oldest_request_age_seconds": "The age of the oldest of those.",
    "silence_seconds": "The longest that a request has now waited for the server's next token.",
}


class Metrics(Collector):
    """Counts as requests end, and reads the gauges off `pool` and `running` at each scrape."""

    def __init__(self, registry: CollectorRegistry, pool: Pool, running: set[Response]) -> None:
        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"kvbus_gateway_{name}", meaning, labels, registry=registry)

        def seconds(name: str, meaning: str, *labels: str) -> Histogram:
            name = f"kvbus_gateway_{name}_seconds"
            return Histogram(name, meaning, labels, registry=registry, buckets=_SECONDS)

        self._pool = pool
        self._running = running
        self._servers: set[tuple[str, str]] = set()  # those that have counters
        registry.register(self)  # first, as it adds and removes the others' series
        self.requests = counter("requests", "Completions, by status.", "status")
        self.retries = counter("retries", "Hand-offs that were tried again.")
        self.skipped = counter("skipped_prefills", "Calls that went straight to decode.")
        self._reuses = counter("reuses", "Tries to reuse KV or tokens.", "kind", "outcome")
        self._attempts = counter(
            "server_attempts", "Tries of a call on the server, by outcome.", *_SERVER, "outcome"
        )
        self._first_token = seconds("first_token", "Time from a request to its stream's start.")
        self._next_token = seconds("inter_token", "Time between two writes of a stream.")
        self._prefill = seconds("server_prefill", "Time that a prefill took to answer.", *_SERVER)
        for status in (200, 400, 429, HUNG_UP, 500, 503):
            self.requests.labels(status)
        for labels in itertools.product(get_args(Reuse), ("ok", "failed")):
            self._reuses.labels(*labels)

    def reused(self, kind: Reuse, ok: bool) -> None:
        self._reuses.labels(kind, "ok" if ok else "failed").inc()

    def streamed(self, seconds: float, first: bool) -> None:
        (self._first_token if first else self._next_token).observe(seconds)

    def attempted(self, member: Member, outcome: str) -> None:
        self._attempts.labels(*self._labels(member.role, member.name), outcome).inc()

    def prefilled(self, member: Member, seconds: float) -> None:
        self._prefill.labels(*self._labels(member.role, member.name)).observe(seconds)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """It runs on a scrape's thread, and so reads copies."""
        now, running = time.monotonic(), list(self._running)
        age = max((now - response.began_at for response in running), default=0)
        yield GaugeMetricFamily("kvbus_gateway_requests_in_flight", "Open requests.", len(running))
        yield GaugeMetricFamily(
            "kvbus_gateway_oldest_request_age_seconds", "The age of the oldest open request.", age
        )

        servers: dict[tuple[str, str], list[Member]] = defaultdict(list)
        servers |= {name: [] for name in self._pool.lately_lost()}
        for member in list(self._pool.members.values()):  # a successor may have the same name
            servers[self._labels(member.role, member.name)].append(member)
        values = {labels: _gauges(members, now) for labels, members in servers.items()}
        for name, meaning in _SERVER_GAUGES.items():
            family = GaugeMetricFamily(f"kvbus_gateway_server_{name}", meaning, labels=_SERVER)
            for labels in values:
                family.add_metric(labels, values[labels][name])
            yield family
        for labels in self._servers - servers.keys():
            self._remove(labels)

    def _labels(self, role: str, name: str) -> tuple[str, str]:
        """Its counters start at 0, or Prometheus would miss their first increase."""
        if (role, name) not in self._servers:
            for outcome in OUTCOMES:
                self._attempts.labels(role, name, outcome)
            if role == "prefill":
                self._prefill.labels(role, name)
            self._servers.add((role, name))
        return role, name

    def _remove(self, labels: tuple[str, str]) -> None:
        self._servers.discard(labels)
        for outcome in OUTCOMES:
            self._attempts.remove(*labels, outcome)
        if labels[0] == "prefill":
            self._prefill.remove(*labels)


def _gauges(members: list[Member], now: float) -> dict[str, float]:
    waits = [wait for member in members for wait in list(member.waits) if wait.kind != "kv"]
    silences = (now - (wait.heard_at or wait.began_at) for wait in waits if wait.kind == "token")
    return {
        "up": any(not member.unreachable for member in members),
        "ready": any(not member.trouble for member in members),
        "requests": len(waits),
        "oldest_request_age_seconds": max((now - wait.began_at for wait in waits), default=0),
        "silence_seconds": max(silences, default=0),
    }
