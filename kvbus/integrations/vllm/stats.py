"""Ended rooms, as figures in vLLM's own log line and `/metrics`.

Each worker collects its rooms. vLLM merges the workers' lists, and sends them to its API server.
So a request counts once for each worker.
"""

from __future__ import annotations

import statistics
from typing import Any, NamedTuple

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

from kvbus import ErrorCode, KVReceiver, KVSender

_SUCCESS = "success"
_BUCKETS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_MIB = 1 << 20


class _Room(NamedTuple):
    outcome: str
    transport: str
    bytes: int
    wire_s: float
    total_s: float


class Stats(KVConnectorStats):
    """The rooms that ended in some interval. `data` is plain lists, so that vLLM can encode it."""

    data: dict[str, Any]

    def add(self, handle: KVSender | KVReceiver) -> None:
        stats, outcome = handle.stats, handle.error.code if handle.error else _SUCCESS
        room = _Room(outcome, stats.transport or "none", stats.bytes, stats.wire_s, stats.total_s)
        self.data.setdefault("rooms", []).append(list(room))

    def rooms(self) -> list[_Room]:
        return [_Room(*fields) for fields in self.data.get("rooms", ())]

    def is_empty(self) -> bool:
        return not self.data

    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: Stats) -> Stats:
        if other.data:
            self.data.setdefault("rooms", []).extend(other.data["rooms"])
        return self

    def reduce(self) -> dict[str, int | float]:
        rooms = self.rooms()
        good = [room for room in rooms if room.outcome == _SUCCESS]
        mib, wire_s = sum(r.bytes for r in good) / _MIB, sum(r.wire_s for r in good)
        wire_ms = [room.wire_s * 1e3 for room in good] or [0.0]
        return {
            "succeeded": len(good),
            "failed": len(rooms) - len(good),
            "MiB": round(mib, 1),
            "MiB/s on the wire": round(mib / wire_s) if wire_s else 0,
            "median wire ms": round(statistics.median(wire_ms), 1),
            "longest wire ms": round(max(wire_ms), 1),
        }

    @classmethod
    def copy_of(cls, data: dict[str, Any] | None) -> Stats:
        """vLLM gives one payload to its log and to Prometheus, so the log must not add to it."""
        return cls({key: list(rooms) for key, rooms in (data or {}).items()})


class Metrics(KVConnectorPromMetrics):
    """The series in vLLM's API server. Each has vLLM's labels for the model and the engine."""

    def __init__(
        self,
        config: VllmConfig,
        metric_types: dict[type, type],
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[object]],
    ) -> None:
        super().__init__(config, metric_types, labelnames, per_engine_labelvalues)

        def counter(name: str, meaning: str, label: str) -> Any:
            return self._counter_cls(
                name=f"vllm:kvbus_{name}", documentation=meaning, labelnames=[*labelnames, label]
            )

        def histogram(name: str, meaning: str) -> Any:
            return self._histogram_cls(
                name=f"vllm:kvbus_{name}",
                documentation=meaning,
                labelnames=labelnames,
                buckets=_BUCKETS_S,
            )

        self._rooms = counter("rooms", "Rooms that ended, once for each worker.", "outcome")
        self._bytes = counter("bytes", "Bytes that this server's rooms moved.", "transport")
        self._wire = histogram("wire_seconds", "Time in which a successful room's bytes moved.")
        self._total = histogram("room_seconds", "Time from a successful room's opening to its end.")
        # Series that start at 0, so that an alert on a rate sees the first failure.
        for labels in per_engine_labelvalues.values():
            for outcome in (_SUCCESS, *(code.value for code in ErrorCode)):
                self._rooms.labels(*labels, outcome)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        labels = self.per_engine_labelvalues[engine_idx]
        for room in Stats(transfer_stats_data).rooms():
            self._rooms.labels(*labels, room.outcome).inc()
            if room.bytes:
                self._bytes.labels(*labels, room.transport).inc(room.bytes)
            if room.outcome == _SUCCESS:
                self._wire.labels(*labels).observe(room.wire_s)
                self._total.labels(*labels).observe(room.total_s)
