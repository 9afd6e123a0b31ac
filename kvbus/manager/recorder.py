"""Accounts for each room that ends: in the metrics, the history, the log and a trace."""

from __future__ import annotations

import logging
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from kvbus import limits
from kvbus.errors import TransferError
from kvbus.manager.room_status import RoomStatus
from kvbus.messages.fleet import RankId, Series
from kvbus.messages.wire import HANDOFF, Role, Serves, sides
from kvbus.observability.rank_metrics import DIRECTIONS, RankMetrics, ReuseMetrics, outcome_of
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

    def __init__(self, cluster: str, role: Serves, rank: RankId, transports: Sequence[str]) -> None:
        self._history: deque[Ended] = deque(maxlen=limits.REMEMBERED_ROOMS)
        self.tracer = Tracer(cluster, rank)
        # For each side that it has served or has had a hand-off on.
        self._hand_offs: dict[Role, RankMetrics] = defaultdict(partial(RankMetrics, transports))
        self._reuses = ReuseMetrics([DIRECTIONS[side == "decode"] for side in sides(role)])
        self._unsettled: deque[RoomStatus[Any]] = deque()
        self._lock = threading.Lock()
        self.ended = self._unsettled.append  # from any thread
        self.serve_as(rank)

    def serve_as(self, rank: RankId) -> None:
        with self._lock:
            self._name = rank_name(rank.role, rank.instance, rank.position)
            self._hand_offs |= {side: self._hand_offs[side] for side in sides(rank.role)}

    def settle(self) -> None:
        if not self._unsettled:
            return
        with self._lock:
            now = time.monotonic()
            while self._unsettled:
                self._record(self._unsettled.popleft(), now)

    def series(self) -> tuple[dict[Role, list[Series]], list[Series]]:
        """Those of each side's hand-offs, and those of the other rooms."""
        self.settle()
        with self._lock:
            hand_offs = {side: list(each.series()) for side, each in self._hand_offs.items()}
            return hand_offs, list(self._reuses.series())

    def ended_uses(self, room: int) -> list[Ended]:
        self.settle()
        with self._lock:
            return [ended for ended in self._history if ended.room == room]

    def forget(self) -> None:
        """The history, and not the counts."""
        self.settle()
        with self._lock:
            self._history.clear()

    def totals(self) -> tuple[dict[str, int], dict[str, dict[str, int]]]:
        """Those of all hand-offs, and those of each other kind of room."""
        self.settle()
        hand_offs: Counter[str] = Counter()
        with self._lock:
            for each in self._hand_offs.values():
                hand_offs.update(each.totals())
            return dict(hand_offs), self._reuses.totals()

    def _record(self, status: RoomStatus[Any], now: float) -> None:
        room, stats = status.room_id, status.stats
        error = status.error if status.poll is KVPoll.Failed else None
        if not stats.counted:  # each of its claims has been recorded
            return
        if stats.kind == HANDOFF:
            self._hand_offs["prefill" if stats.sends else "decode"].count(stats, error, now)
        self._reuses.count(stats, error)
        self._history.append(Ended(room, stats, error))
        self.tracer.trace(room, stats, error, status.caller_span)
        if log.isEnabledFor(level := logging.INFO if error else logging.DEBUG):
            facts = {
                "room": room,
                "rank": self._name,
                "kind": stats.kind,
                "claim": stats.claim,
                "outcome": outcome_of(error),
                "code": error and error.code,
                "transport": stats.transport,
                "bytes": stats.nbytes,
                "seconds": round(now - (stats.opened_at or now), 6),
            }
            log.log(level, "room %d ended: %s", room, error or "Success", extra=facts)
