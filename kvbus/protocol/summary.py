"""A node's state at one moment, in values that never change, for other threads to read."""

from __future__ import annotations

from collections.abc import Mapping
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
