"""The metrics of a cluster's servers, from what their agents announce."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import get_args

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from kvbus import limits
from kvbus.messages import fleet
from kvbus.messages.addresses import public_name
from kvbus.messages.codec import Malformed
from kvbus.messages.wire import Role, sides
from kvbus.observability.catalog import Metric

SERVER_LABELS = ("role", "server")
_LOST_S = 5.0  # an agent reports each second

_METRICS = [
    Metric(f"kvbus_server_{name}", "gauge", meaning, labels)
    for name, meaning, labels in [
        ("up", "1 while its agent reports, and 0 if it fell silent without leaving.", ()),
        (
            "info",
            "1, with what the server is and where.",
            ("public_name", "engine", "host", "url", "model", "weights_version"),
        ),
        ("instance", "1 for the `name` of each instance of its ranks.", ("name",)),
        ("ready", "1 if it takes requests.", ()),
        ("requests", "Its requests, `running` and `queued`.", ("state",)),
        ("kv_usage_ratio", "The share of its KV pool that is in use.", ()),
    ]
]
METRICS = {metric.name.removeprefix("kvbus_server_"): metric for metric in _METRICS}


class Servers(Collector):
    """Keeps each server's latest report. One that has gone is forgotten after `expiry_s`."""

    def __init__(self, expiry_s: float) -> None:
        self._expiry_s = expiry_s
        self._heard: dict[tuple[str, str], tuple[fleet.Worker, float]] = {}

    def hear(self, data: bytes) -> None:
        try:
            server = fleet.decode(fleet.Worker, data)
        except Malformed:
            return
        for role in get_args(Role):  # a server of role "both" has the series of each
            known, _ = self._heard.get(key := (role, server.name), (None, 0))
            if role in sides(server.role):
                self._keep(key, server)
            elif known and known.id == server.id:  # it has switched roles
                del self._heard[key]

    def _keep(self, key: tuple[str, str], server: fleet.Worker) -> None:
        now = time.monotonic()
        known, at = self._heard.get(key, (None, now))
        replaced = known and known.id != server.id and not known.leaving and now - at < _LOST_S
        if not (replaced and server.leaving) and (
            known or len(self._heard) < limits.REPORTING_RANKS
        ):
            self._heard[key] = server, now

    def forget_departed(self) -> None:
        since = time.monotonic() - _LOST_S - self._expiry_s
        self._heard = {key: heard for key, heard in self._heard.items() if heard[1] > since}

    def collect(self) -> Iterator[GaugeMetricFamily]:
        families = {
            name: GaugeMetricFamily(m.name, m.meaning, labels=(*SERVER_LABELS, *m.labels))
            for name, m in METRICS.items()
        }
        now = time.monotonic()
        for key, (server, at) in list(self._heard.items()):
            for name, labels, value in _series(server, silent=now - at > _LOST_S):
                families[name].add_metric((*key, *labels), value)
        yield from families.values()


def _series(server: fleet.Worker, *, silent: bool) -> Iterator[tuple[str, tuple[str, ...], float]]:
    for name in server.instances:  # for as long as their counters stay
        yield "instance", (name,), 1
    if silent and server.leaving:
        return
    place = public_name(server.name), server.engine, server.host, server.url
    yield "info", (*place, server.model, server.weights_version or ""), 1
    yield "up", (), not silent
    yield "ready", (), server.accepting and not (silent or server.leaving)
    if not silent:
        yield "requests", ("running",), server.running
        yield "requests", ("queued",), server.queued
        if server.kv_usage is not None:
            yield "kv_usage_ratio", (), server.kv_usage
