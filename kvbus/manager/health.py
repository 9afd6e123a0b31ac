"""A rank's health, load and metrics, each worked out from one snapshot."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from kvbus.errors import printable
from kvbus.manager.base_manager import Health, LinkInfo
from kvbus.manager.snapshot import Snapshot
from kvbus.manager.transports import clipped
from kvbus.messages.fleet import Series
from kvbus.messages.wire import Role
from kvbus.observability import catalog
from kvbus.observability.rank_metrics import NO_TRANSPORT
from kvbus.protocol.states import State

_MOST_REASONS = 8  # so that a report always fits in one message
_STATES = {
    State.GATHERING: "bootstrapping",
    State.WAITING: "waiting_for_input",
    State.MOVING: "transferring",
    State.CONFIRMING: "transferring",
    State.KEPT: "kept",
    State.SEALING: "transferring",
    State.FENCING: "fencing",
}


def health(snapshot: Snapshot, open_rooms: int) -> Health:
    return Health(
        reason=_why_not_ready(snapshot),
        open_rooms=open_rooms,
        alive=not (snapshot.end_error or _stall(snapshot)),
        fencing_rooms=len(snapshot.node.fencing),
        peers=len(snapshot.node.pairings),
        links=_links(snapshot),
        counters=_counters(snapshot),
    )


def loads(snapshot: Snapshot, traffic: dict[str, int], reuse: dict[str, Any]) -> dict[str, Any]:
    """The answer to an operator's `loads`."""
    reason = _why_not_ready(snapshot)
    return {
        "health": {"ready": reason is None, "reason": reason, **_counters(snapshot)},
        "rooms": _rooms(snapshot),
        "traffic": traffic,
        "reuse": reuse,
        "peers": [asdict(link) for link in _links(snapshot)],
    }


def counters(snapshot: Snapshot) -> Iterator[Series]:
    for counter, count in _counters(snapshot).items():
        yield Series(catalog.HEALTH_COUNTERS[counter], (), count)


def gauges(snapshot: Snapshot, side: Role) -> Iterator[Series]:
    """Of one role that the rank serves. If it serves only that, they cover all of its rooms."""
    ready = _why_not_ready(snapshot) is None
    if snapshot.rank.id.role == "both":
        snapshot = snapshot._replace(sides={side: snapshot.sides[side]})
    rooms = _rooms(snapshot)
    peers = Counter(dict.fromkeys(snapshot.rank.transports, 0))
    peers.update((p.plan and p.plan.transport) or NO_TRANSPORT for p in snapshot.node.pairings)
    for state in dict.fromkeys(_STATES.values()):
        yield Series(catalog.ROOMS, (state,), rooms[state])
    for transport, count in peers.items():
        yield Series(catalog.PEERS, (transport,), count)
    for labels in _passed_over(snapshot)[:_MOST_REASONS]:
        yield Series(catalog.PASSED_OVER, labels, 1)
    yield Series(catalog.OLDEST, (), rooms["oldest_age_s"])
    yield Series(catalog.FENCED_PAGES, (), rooms["fenced_pages"])
    yield Series(catalog.READY, (), int(ready))
    yield Series(catalog.UP, (), 1)


def _rooms(snapshot: Snapshot) -> dict[str, Any]:
    node, states = snapshot.node, dict.fromkeys(_STATES.values(), 0)
    for state, count in node.rooms.items():
        states[_STATES[state]] += count
    return {
        "open": sum(states.values()),
        **states,
        "oldest": str(node.oldest_room[0]) if node.oldest_room else None,
        "oldest_age_s": time.monotonic() - node.oldest_room[1] if node.oldest_room else 0.0,
        "fenced_pages": sum(room.pages for room in node.fencing),
    }


def _links(snapshot: Snapshot) -> tuple[LinkInfo, ...]:
    return tuple(
        LinkInfo(
            peer=peer,
            transport=plan.transport,
            aux_path=aux_path,
            passed_over=printable(plan.passed_over),
        )
        for peer, plan, aux_path in snapshot.node.pairings
        if plan and plan.transport
    )


def _passed_over(snapshot: Snapshot) -> list[tuple[str, str]]:
    rank = snapshot.rank
    own = clipped({path: f"on {rank.id.role}, {why}" for path, why in rank.unusable.items()})
    plans = [pairing.plan.reasons for pairing in snapshot.node.pairings if pairing.plan]
    return list(dict.fromkeys(item for reasons in (own, *plans) for item in reasons.items()))


def _counters(snapshot: Snapshot) -> dict[str, int]:
    tables = snapshot.counters, snapshot.node.counters
    return {name: sum(table.get(name, 0) for table in tables) for name in catalog.HEALTH_COUNTERS}


def _stall(snapshot: Snapshot) -> str | None:
    """A running actor takes several turns in each `peer_timeout`, to send its Pulse."""
    age_s = time.monotonic() - snapshot.taken_at
    if snapshot.end_error or age_s <= snapshot.settings.peer_timeout:
        return None
    causes = "a `ready` function blocks, or the process was stopped or starved of the GIL"
    return f"kvbus's thread has not run for {age_s:.1f} s: {causes}"


def _why_not_ready(snapshot: Snapshot) -> str | None:
    node, recently = snapshot.node, time.monotonic() - snapshot.settings.peer_timeout
    if stall := _stall(snapshot):
        return stall
    if error := snapshot.end_error or node.refusal:
        return error.message
    if stuck := sum(room.since < recently for room in node.fencing):
        return f"the pages of {stuck} failed rooms are held, because writes may still land"
    if snapshot.complaint and snapshot.complaint.at > recently:
        return snapshot.complaint.reason
    if snapshot.bus_outage or not node.hears_itself:
        return snapshot.bus_outage or "NATS does not return this rank's own messages"
    return None
