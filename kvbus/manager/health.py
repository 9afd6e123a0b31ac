"""A rank's condition, read from any thread: its health, its load and its metrics."""

from __future__ import annotations

import itertools
import time
from collections import Counter
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from kvbus.errors import printable
from kvbus.manager.base_manager import Health, LinkInfo
from kvbus.manager.transports import clipped
from kvbus.messages.fleet import Report, Series
from kvbus.observability import catalog
from kvbus.observability.rank_metrics import NO_TRANSPORT
from kvbus.protocol.decode import DecodeNode
from kvbus.protocol.receiver import ReceiverRoom
from kvbus.protocol.states import State

if TYPE_CHECKING:
    from kvbus.manager.actor import Actor

_MOST_REASONS = 32
_STATES = {
    State.GATHERING: "bootstrapping",
    State.WAITING: "waiting_for_input",
    State.MOVING: "transferring",
    State.CONFIRMING: "transferring",
    State.SEALING: "transferring",
    State.FENCING: "fencing",
}


class Vitals:
    """The actor may change a table meanwhile, so each is copied in one step before it is read."""

    def __init__(self, actor: Actor) -> None:
        self._actor = actor
        self._numbers = itertools.count()

    def health(self, open_rooms: int) -> Health:
        fencing_since = list(self._fencing().values())
        return Health(
            reason=self._why_not_ready(fencing_since),
            open_rooms=open_rooms,
            alive=self._actor.end_error is None,
            fencing_rooms=len(fencing_since),
            peers=len(self._actor.node.pairings),
            links=self._links(),
            counters=self._counters(),
        )

    def loads(self) -> dict[str, Any]:
        reason = self._why_not_ready(list(self._fencing().values()))
        return {
            "health": {"ready": reason is None, "reason": reason, **self._counters()},
            "rooms": self._rooms(),
            "traffic": self._actor.recorder.totals(),
            "peers": [asdict(link) for link in self._links()],
        }

    def report(self, *, last: bool = False) -> Report:
        actor, rooms = self._actor, self._rooms()
        peers = Counter(dict.fromkeys(actor.driver.transports.names, 0))
        peers.update(p.transport or NO_TRANSPORT for p in list(actor.node.pairings.values()))
        ready = self._why_not_ready(list(self._fencing().values())) is None
        series = (
            *actor.recorder.series(),
            *(Series(catalog.ROOMS, (s,), rooms[s]) for s in dict.fromkeys(_STATES.values())),
            *(Series(catalog.PEERS, (name,), count) for name, count in peers.items()),
            *(Series(catalog.HEALTH_COUNTERS[k], (), n) for k, n in self._counters().items()),
            *(Series(catalog.PASSED_OVER, labels, 1) for labels in self._passed_over()),
            Series(catalog.OLDEST, (), rooms["oldest_age_s"]),
            Series(catalog.FENCED_PAGES, (), rooms["fenced_pages"]),
            Series(catalog.READY, (), int(ready)),
            Series(catalog.UP, (), 1),
        )
        interval_s = actor.settings.metrics_interval
        return Report(actor.rank, next(self._numbers), interval_s, series, last)

    def _rooms(self) -> dict[str, Any]:
        rooms, now = list(self._actor.node.open_rooms), time.monotonic()
        states = Counter(_STATES.get(room.state) for room in rooms)
        return {
            "open": len(rooms),
            **{name: states[name] for name in _STATES.values()},
            "oldest": str(rooms[0].id) if rooms else None,
            "oldest_age_s": now - (rooms[0].stats.opened_at or now) if rooms else 0.0,
            "fenced_pages": sum(room.pages for room in self._fencing()),
        }

    def _fencing(self) -> dict[ReceiverRoom, float]:
        node = self._actor.node
        return node.fencing_rooms.copy() if isinstance(node, DecodeNode) else {}

    def _links(self) -> tuple[LinkInfo, ...]:
        return tuple(
            LinkInfo(
                peer=p.name,
                transport=plan.transport,
                aux_path=p.aux_path,
                passed_over=printable(plan.passed_over),
            )
            for p in list(self._actor.node.pairings.values())
            if (plan := p.plan) and plan.transport
        )

    def _passed_over(self) -> list[tuple[str, str]]:
        """Reasons can name a peer, so only so many are reported."""
        actor = self._actor
        own = {
            n: f"on {actor.rank.role}, {why}" for n, why in actor.driver.transports.unusable.items()
        }
        plans = [p.plan.reasons for p in list(actor.node.pairings.values()) if p.plan]
        found = dict.fromkeys(item for each in (clipped(own), *plans) for item in each.items())
        return list(found)[:_MOST_REASONS]

    def _counters(self) -> dict[str, int]:
        actor = self._actor
        counted = {n: actor.node.counters[n] + actor.counters[n] for n in catalog.HEALTH_COUNTERS}
        return {**counted, "transport_fallbacks": actor.driver.fallbacks}

    def _why_not_ready(self, fencing_since: list[float]) -> str | None:
        actor, node = self._actor, self._actor.node
        recently = time.monotonic() - actor.settings.peer_timeout
        if error := actor.end_error or node.refusal or node.hold:
            return error.message
        if stuck := sum(since < recently for since in fencing_since):
            return f"the pages of {stuck} failed rooms are held, because writes may still land"
        if actor.complaint and actor.complaint[1] > recently:
            return actor.complaint[0]
        if actor.bus_trouble or not node.hears_itself:
            return actor.bus_trouble or "NATS does not return this rank's own messages"
        return None
