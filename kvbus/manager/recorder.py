"""Accounts for each room that ends: in the metrics, the history, the log and a trace."""

from __future__ import annotations

import logging
import threading
import time
from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

from kvbus import limits
from kvbus.errors import TransferError
from kvbus.manager.room_status import RoomStatus
from kvbus.messages.fleet import RankId, Series
from kvbus.observability.rank_metrics import RankMetrics, outcome_of
from kvbus.observability.tracing import Tracer
from kvbus.protocol.pairing import rank_name
from kvbus.protocol.room import RoomStats
from kvbus.protocol.states import KVPoll

log = logging.getLogger("kvbus.rooms")


class Ended(NamedTuple):
    """An ended room, as `kvbus why` remembers it."""

    room: int
    stats: RoomStats
    error: TransferError | None


class Recorder:
    """Keeps the figures of ended rooms. Any thread may use it, since a caller's abort ends one too.

    It goes by what the caller was told, which is an abort even if the bytes had just arrived.
    `ended` only queues a room, and `settle` does the work, after the caller has been woken.
    """

    def __init__(self, cluster: str, rank: RankId, transports: Iterable[str]) -> None:
        self._history: deque[Ended] = deque(maxlen=limits.REMEMBERED_ROOMS)
        self.tracer = Tracer(cluster, rank)
        self._name = rank_name(rank.role, rank.instance, rank.position)
        self._metrics = RankMetrics(list(transports))
        self._unsettled: deque[RoomStatus[Any]] = deque()
        self._lock = threading.Lock()
        self.ended = self._unsettled.append  # from any thread

    def settle(self) -> None:
        if not self._unsettled:
            return
        with self._lock:
            now = time.monotonic()
            while self._unsettled:
                self._record(self._unsettled.popleft(), now)

    def series(self) -> list[Series]:
        self.settle()
        with self._lock:
            return list(self._metrics.series())

    def ended_uses(self, room: int) -> list[Ended]:
        self.settle()
        with self._lock:
            return [ended for ended in self._history if ended.room == room]

    def forget(self) -> None:
        """The history, and not the counts."""
        self.settle()
        with self._lock:
            self._history.clear()

    def totals(self) -> dict[str, int]:
        self.settle()
        with self._lock:
            return self._metrics.totals()

    def _record(self, status: RoomStatus[Any], now: float) -> None:
        room, stats = status.room_id, status.stats
        error = status.error if status.poll is KVPoll.Failed else None
        self._metrics.count(stats, error, now)
        self._history.append(Ended(room, stats, error))
        self.tracer.trace(room, stats, error, status.caller_span)
        if log.isEnabledFor(level := logging.INFO if error else logging.DEBUG):
            facts = {
                "room": room,
                "rank": self._name,
                "outcome": outcome_of(error),
                "code": error and error.code,
                "transport": stats.transport,
                "bytes": stats.nbytes,
                "seconds": round(now - (stats.opened_at or now), 6),
            }
            log.log(level, "room %d ended: %s", room, error or "Success", extra=facts)
