"""Each rank's timeline of a room, merged into one."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from kvbus.control import results
from kvbus.control.pending_command import PendingCommand
from kvbus.errors import printable
from kvbus.messages.wire import HANDOFF
from kvbus.observability.timeline import RankTimeline

State = Literal["unknown", "waiting", "failed", "succeeded"]


class Event(NamedTuple):
    """One step of a room on one rank, timed back from the moment of the merge."""

    seconds_ago: float
    rank: str
    what: str


@dataclass(frozen=True, kw_only=True)
class Timeline:
    """A room's events on all ranks, oldest first. `verdict` is the sentence to read first.

    Attributes:
        state: "unknown" if no rank that answered has heard of the room. If it had several claims,
            or a return or migration has its id, the verdict has each, and this is the hand-off's.
        code: The error's code, if it failed.
        silent: Ranks that did not answer or could not, of the instances that did.
    """

    room: int
    state: State
    verdict: str
    code: str | None
    events: tuple[Event, ...]
    silent: tuple[str, ...]


_Told = list[tuple[str, RankTimeline]]  # each with its rank


class _Verdict(NamedTuple):
    """How one claim or kind of a room stands."""

    state: State
    text: str
    code: str | None = None


def merge(room: int, pending: PendingCommand) -> Timeline:
    now = time.monotonic()
    events: list[Event] = []
    # An id may have been used before, so only each rank's latest use of each part counts.
    parts: dict[str, dict[tuple[str, bool], RankTimeline]] = {}
    for incarnation, answer in pending.answers.items():
        rank, since_s = results.name(answer.rank), now - pending.heard_at[incarnation]
        for seen in _timelines(answer.value):
            sends = answer.rank.role == "prefill" if seen.sends is None else seen.sends
            parts.setdefault(label := _label(seen), {})[rank, sends] = replace(seen, sends=sends)
            events += [
                Event(ago_s + since_s, rank, printable(label + what)) for ago_s, what in seen.events
            ]
    verdicts = {
        label: _verdict([(rank, seen) for (rank, _), seen in parts[label].items()])
        for label in sorted(parts)
    }
    unknown = f"none of the {len(pending.answers)} ranks that answered knows room {room}"
    main = _deciding(verdicts) if verdicts else _Verdict("unknown", unknown)
    verdict = ". ".join(label + each.text for label, each in verdicts.items()) or unknown
    answered = pending.result("")
    return Timeline(
        room=room,
        state=main.state,
        verdict=printable(verdict),
        code=main.code,
        events=tuple(sorted(events, key=lambda event: -event.seconds_ago)),
        silent=(*answered.silent, *(reply.rank for reply in answered.replies if not reply.ok)),
    )


def _timelines(value: object) -> list[RankTimeline]:
    try:
        return msgspec.convert(value, list[RankTimeline])
    except msgspec.ValidationError:  # a receipt, or a refusal
        return []


def _label(seen: RankTimeline) -> str:
    """What tells it from the plain hand-off of the same id."""
    words = [seen.kind] * (seen.kind != HANDOFF) + [f"claim {seen.claim}"] * bool(seen.claim)
    return "".join(f"{word}: " for word in words + ["between claims"] * (seen.claim is None))


def _verdict(latest: _Told) -> _Verdict:
    # A failure began at the rank that ended first.
    latest.sort(key=lambda told: (-told[1].events[-1][0] if told[1].events else 0, told[0]))
    failure = next((seen.failure.error() for _, seen in latest if seen.failure), None)
    waits = sorted(f"{rank} waits: {seen.waits_for}" for rank, seen in latest if seen.waits_for)
    if failure:
        text = "; ".join([f"failed ({failure.code}): {failure}", *waits])
        return _Verdict("failed", text, failure.code)
    if waits:
        return _Verdict("waiting", "; ".join(waits))
    nbytes = max(sum(s.nbytes for _, s in latest if s.sends == sends) for sends in (True, False))
    over = ", ".join(sorted({seen.transport for _, seen in latest if seen.transport}))
    return _Verdict("succeeded", f"succeeded: {nbytes:,} bytes over {over or 'the bus alone'}")


def _deciding(verdicts: dict[str, _Verdict]) -> _Verdict:
    """A failed return or migration costs a request only time, and one good claim serves it."""
    hand_offs = [each for label, each in verdicts.items() if label[:5] in ("", "claim")]
    waiting = [each for each in verdicts.values() if each.state == "waiting"]
    unmet = [each for label, each in verdicts.items() if label == "between claims: "]
    return min(
        waiting or unmet or hand_offs or verdicts.values(), key=lambda v: v.state == "failed"
    )
