"""Every metric of a rank. Names, labels and bucket bounds never change once they are released."""

from __future__ import annotations

from typing import Literal, NamedTuple

# Each series has these too. A restarted rank has a new incarnation, so no counter ever falls.
RANK_LABELS = ("role", "name", "rank", "incarnation")


class Metric(NamedTuple):
    """One metric: its name, its type, and the labels that it has beside a rank's own."""

    name: str
    kind: Literal["counter", "gauge", "histogram"]
    meaning: str
    labels: tuple[str, ...] = ()
    bounds: tuple[float, ...] = ()


METRICS: dict[str, Metric] = {}


def _add(metric: Metric) -> str:
    METRICS[metric.name] = metric
    return metric.name


def _counter(name: str, meaning: str, *labels: str) -> str:
    return _add(Metric(f"kvbus_{name}_total", "counter", meaning, labels))


def _gauge(name: str, meaning: str, *labels: str) -> str:
    return _add(Metric(f"kvbus_{name}", "gauge", meaning, labels))


def _histogram(name: str, meaning: str, bounds: tuple[float, ...]) -> str:
    return _add(Metric(f"kvbus_{name}", "histogram", meaning, (), bounds))


_SECONDS = (1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0)
_BYTES = tuple(float(4**power) for power in range(7, 19))
_RATES = (1e6, 1e7, 1e8, 2.5e8, 5e8, 1e9, 2.5e9, 5e9, 1e10, 2.5e10, 5e10, 1e11, 2.5e11)

TRANSFERS = _counter(
    "transfers", "Hand-offs from prefill to decode that ended.", "outcome", "transport"
)
TIMEOUTS = _counter("timeouts", "Rooms that a timeout on either side ended.", "phase")
FAILURES = _counter("failures", "Rooms that failed or were aborted, by error code.", "code")
BYTES = _counter("transfer_bytes", "Bytes of the rooms that succeeded.", "transport")

REUSES = _counter(
    "reuses", "Returns, migrations and further claims that ended.", "kind", "direction", "outcome"
)
REUSED_BYTES = _counter("reused_bytes", "Bytes of those that succeeded.", "kind", "direction")
REUSED_TOKENS = _counter("reused_tokens", "The tokens whose KV they moved.", "kind", "direction")

BOOTSTRAP = _histogram("bootstrap_wait_seconds", "Time spent Bootstrapping.", _SECONDS)
QUEUE = _histogram("queue_wait_seconds", "Time after that with no byte moving.", _SECONDS)
WIRE = _histogram("wire_seconds", "Time in which a room's bytes were moving.", _SECONDS)
SIZE = _histogram("transfer_size_bytes", "A room's size.", _BYTES)
RATE = _histogram("transfer_rate_bytes_per_second", "A room's rate on the wire.", _RATES)

ROOMS = _gauge("rooms", "Open rooms.", "state")
OLDEST = _gauge("oldest_room_age_seconds", "The age of the oldest open room.")
FENCED_PAGES = _gauge("fenced_pages", "Pages of failed rooms that a write may still reach.")
PEERS = _gauge("peers", "Live pairings.", "transport")
PASSED_OVER = _gauge(
    "passed_over",
    "1 for each path that the rank or a live pairing had to pass over, and why.",
    "path",
    "reason",
)
READY = _gauge("rank_ready", "1 if the rank's health is ready.")
UP = _gauge("rank_up", "1 while the rank reports, and 0 if it fell silent without closing.")

# By their names in `Health.counters`.
HEALTH_COUNTERS = {
    name: _counter(name, meaning)
    for name, meaning in {
        "bus_reconnects": "Times that NATS was lost and came back.",
        "repeated_messages": "Messages sent again for want of an acknowledgement.",
        "rejected_messages": "Messages that were unreadable or out of turn.",
        "dropped_messages": "Messages dropped while NATS was away or the rank too slow.",
        "rejected_connections": "Strangers turned away from shm and tcp.",
        "transport_fallbacks": "Pairings that had to pass over a transport that failed.",
    }.items()
}
