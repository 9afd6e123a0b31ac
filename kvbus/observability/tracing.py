"""A span for each room on each rank, if the program has set up OpenTelemetry.

Every rank derives the trace's id from the room's, so no context has to cross the wire, and ranks
that never speak to each other still meet in one trace.
"""

from __future__ import annotations

import hashlib
import sys
import time
from functools import partial
from typing import Any

from kvbus.errors import TransferError
from kvbus.messages.fleet import RankId
from kvbus.observability import timeline
from kvbus.observability.rank_metrics import outcome_of
from kvbus.protocol.room import RoomStats
from kvbus.serial_executor import SerialExecutor

_WAITING_SPANS = 4096


def current_span() -> Any:
    """The context of the caller's own span, for a room's span to link to."""
    api = _api()
    return api and api.get_current_span().get_span_context()


def _api() -> Any:
    """OpenTelemetry, if the program has set a provider. Another thread may be importing it."""
    api = sys.modules.get("opentelemetry.trace")
    if api is None or getattr(api.__spec__, "_initializing", False):
        return None
    return None if isinstance(api.get_tracer_provider(), api.ProxyTracerProvider) else api


class Tracer:
    """Emits a span for each room that has ended, on a background thread."""

    def __init__(self, cluster: str, rank: RankId) -> None:
        self._cluster = cluster
        self._rank = rank
        self._executor = SerialExecutor("traces", _WAITING_SPANS)  # an exporter may block

    def trace(self, room: int, stats: RoomStats, error: TransferError | None, caller: Any) -> None:
        if api := _api():
            self._executor.add(partial(self._emit, api, room, stats, error, caller))

    def finish(self, timeout_s: float) -> None:
        self._executor.finish(timeout_s)

    def _emit(
        self, api: Any, room: int, stats: RoomStats, error: TransferError | None, caller: Any
    ) -> None:
        now, now_ns = time.monotonic(), time.time_ns()

        def nanoseconds(at: float | None) -> int:
            return now_ns - int((now - (at or now)) * 1e9)

        rank = self._rank
        name = "kvbus send" if stats.sends else "kvbus receive"
        span = api.get_tracer("kvbus").start_span(
            name,
            api.set_span_in_context(api.NonRecordingSpan(self._root(api, room, name))),
            api.SpanKind.PRODUCER if stats.sends else api.SpanKind.CONSUMER,
            {
                "kvbus.room": str(room),
                "kvbus.instance": rank.instance,
                "kvbus.rank": (rank.position.dp, rank.position.pp, rank.position.tp),
                "kvbus.kind": stats.kind,
                "kvbus.claim": stats.claim or 0,
                "kvbus.outcome": outcome_of(error),
                "kvbus.transport": stats.transport or "",
                "kvbus.bytes": stats.nbytes,
            },
            [api.Link(caller)] if caller and caller.is_valid else [],
            nanoseconds(stats.opened_at),
        )
        for at, what in timeline.events(stats):
            span.add_event(what, timestamp=nanoseconds(at))
        if error:
            span.set_attribute("kvbus.code", error.code)
            span.set_status(api.StatusCode.ERROR, error.message)
        span.end(nanoseconds(stats.ended_at))

    def _root(self, api: Any, room: int, name: str) -> Any:
        digest = hashlib.blake2b(f"{room} {self._cluster}".encode(), digest_size=24).digest()
        trace_id, span_id = int.from_bytes(digest[:16], "big"), int.from_bytes(digest[16:], "big")
        # Ask the sampler as if for a root span. A ratio sampler then decides by the trace id alone,
        # and so decides alike on all ranks.
        sampler = getattr(api.get_tracer_provider(), "sampler", None)
        sampled = not sampler or sampler.should_sample(None, trace_id, name).decision.is_sampled()
        return api.SpanContext(trace_id, span_id, True, api.TraceFlags(int(sampled)))
