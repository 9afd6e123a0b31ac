"""A room's timeline on one rank: its events in words, for the Why query and for traces."""

from __future__ import annotations

import msgspec

from kvbus.errors import TransferError
from kvbus.messages.wire import HANDOFF, Failure, Role
from kvbus.protocol.room import RoomStats
from kvbus.protocol.states import State

_STEPS: dict[Role, dict[State, str]] = {
    "prefill": {
        State.WAITING: "every receiver has given its pages",
        State.MOVING: "began to send",
        State.CONFIRMING: "queued the last chunk",
        State.KEPT: "is kept for another claim",
        State.SUCCEEDED: "Success",
        State.FAILED: "Failed",
    },
    "decode": {
        State.WAITING: "paired with its senders",
        State.MOVING: "gave its pages to its senders",
        State.FENCING: "failed, and holds its pages until no write can land",
        State.SUCCEEDED: "Success",
        State.FAILED: "Failed",
    },
}


class RankTimeline(msgspec.Struct, frozen=True, omit_defaults=True):
    """One rank's answer to Why, for one use of a room id.

    Events are (seconds ago, what), because two hosts' clocks can't be compared.
    """

    events: list[tuple[float, str]]
    nbytes: int = 0
    transport: str | None = None
    failure: Failure | None = None
    waits_for: str | None = None
    sends: bool | None = None  # older ranks leave it to their role
    kind: str = HANDOFF
    claim: int | None = 0  # None for a sender that is between claims


def events(stats: RoomStats) -> list[tuple[float, str]]:
    sends, receiver = stats.sends, "decode" if stats.kind == HANDOFF else "a receiver"
    steps = _STEPS["prefill" if sends else "decode"]
    moments = [
        (stats.asked_at, f"heard that {receiver} has opened the room"),
        (stats.opened_at, "opened the room"),
        (stats.input_at, "send() was first called" if sends else "init() was called"),
        *((at, steps.get(state)) for state, at in stats.steps.copy().items()),
        (stats.wire_from, None if sends else "the first bytes arrived"),
    ]
    return sorted(((at, what) for at, what in moments if at and what), key=lambda event: event[0])


def tell(
    stats: RoomStats, error: TransferError | None, waits_for: str | None, now: float
) -> RankTimeline:
    return RankTimeline(
        [(now - at, what) for at, what in events(stats)],
        stats.nbytes,
        stats.transport,
        Failure.of(error) if error else None,
        waits_for,
        stats.sends,
        stats.kind,
        stats.claim,
    )
