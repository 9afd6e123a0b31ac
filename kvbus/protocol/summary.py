"""A node's state at one moment, in values that never change, for other threads to read."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

from kvbus.errors import TransferError
from kvbus.messages.wire import Plan
from kvbus.protocol.states import State


class PairingSummary(NamedTuple):
    """A live pairing. `plan` is None until its transport has been chosen."""

    peer: str
    plan: Plan | None
    aux_path: str | None


class FencingRoom(NamedTuple):
    """A failed receiver that holds its pages, because a write may still land."""

    since: float
    pages: int


class NodeSummary(NamedTuple):
    """It costs the same to take however many rooms are open."""

    rooms: Mapping[State, int]  # those that the caller has opened, and that are not final
    oldest_room: tuple[int, float] | None  # its id, and when it was opened
    fencing: tuple[FencingRoom, ...]
    pairings: tuple[PairingSummary, ...]
    counters: Mapping[str, int]
    refusal: TransferError | None  # why the caller may open no room
    holds: frozenset[str]
    hears_itself: bool


def merged(summaries: Collection[NodeSummary]) -> NodeSummary:
    """The nodes of one rank, as one."""
    return functools.reduce(_merge, summaries)


def _merge(one: NodeSummary, other: NodeSummary) -> NodeSummary:
    oldest = filter(None, (one.oldest_room, other.oldest_room))
    return NodeSummary(
        Counter(one.rooms) + Counter(other.rooms),
        min(oldest, key=lambda room: room[1], default=None),
        one.fencing + other.fencing,
        one.pairings + other.pairings,
        Counter(one.counters) + Counter(other.counters),
        one.refusal or other.refusal,
        one.holds | other.holds,
        one.hears_itself and other.hears_itself,
    )
