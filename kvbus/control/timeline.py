"""Each rank's timeline of a room, merged into one."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Literal, NamedTuple

import msgspec

from kvbus.control import results
from kvbus.control.pending_command import PendingCommand
from kvbus.errors import printable
from kvbus.observability.timeline import RankTimeline


class Event(NamedTuple):
    """One step of a room on one rank, timed back from the moment of the merge."""

    seconds_ago: float
    rank: str
    what: str


@dataclass(frozen=True, kw_only=True)
class Timeline:
    """A room's events on all ranks, oldest first. `verdict` is the sentence to read first.

    Attributes:
        state: "unknown" if no rank that answered has heard of the room.
        code: The error's code, if it failed.
        silent: Ranks that did not answer or could not, of the instances that did.
    """

    room: int
    state: Literal["unknown", "waiting", "failed", "succeeded"]
    verdict: str
    code: str | None
    events: tuple[Event, ...]
    silent: tuple[str, ...]


def merge(room: int, pending: PendingCommand) -> Timeline:
    now = time.monotonic()
    events: list[Event] = []
    latest: list[tuple[str, RankTimeline]] = []  # an id may have been used before
    for incarnation, answer in pending.answers.items():
        rank, since_s = results.name(answer.rank), now - pending.heard_at[incarnation]
        timelines = _timelines(answer.value)
        events += [
            Event(ago_s + since_s, rank, printable(what))
            for seen in timelines
            for ago_s, what in seen.events
        ]
        latest += [(rank, seen) for seen in timelines[-1:]]
    # A failure began at the rank that ended first.
    latest.sort(key=lambda told: (-told[1].events[-1][0] if told[1].events else 0, told[0]))
    failure = next((seen.failure.error() for _, seen in latest if seen.failure), None)
    waits = sorted(f"{rank} waits: {seen.waits_for}" for rank, seen in latest if seen.waits_for)

    state: Literal["unknown", "waiting", "failed", "succeeded"]
    if failure:
        state, verdict = "failed", "; ".join([f"failed ({failure.code}): {failure}", *waits])
    elif waits:
        state, verdict = "waiting", "; ".join(waits)
    elif latest:
        state, verdict = "succeeded", _success(latest)
    else:
        state = "unknown"
        verdict = f"none of the {len(pending.answers)} ranks that answered knows room {room}"
    answered = pending.result("")
    return Timeline(
        room=room,
        state=state,
        verdict=printable(verdict),
        code=failure.code if failure else None,
        events=tuple(sorted(events, key=lambda event: -event.seconds_ago)),
        silent=(*answered.silent, *(reply.rank for reply in answered.replies if not reply.ok)),
    )


def _timelines(value: object) -> list[RankTimeline]:
    try:
        return msgspec.convert(value, list[RankTimeline])
    except msgspec.ValidationError:  # a receipt, or a refusal
        return []


def _success(latest: list[tuple[str, RankTimeline]]) -> str:
    sides = [
        sum(seen.nbytes for rank, seen in latest if rank.startswith(role))
        for role in ("prefill", "decode")
    ]
    transports = sorted({seen.transport for _, seen in latest if seen.transport})
    return f"succeeded: {max(sides):,} bytes over {', '.join(transports) or 'the bus alone'}"
