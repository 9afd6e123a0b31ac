"""Every transition of a room. The diagrams in docs/protocol.md are drawn from these tables."""

from __future__ import annotations

import enum
from collections.abc import Mapping


class KVPoll(enum.IntEnum):
    """A room's state, as callers see it."""

    Failed = 0
    Bootstrapping = 1
    WaitingForInput = 2
    Transferring = 3
    Success = 4


FINAL = frozenset({KVPoll.Failed, KVPoll.Success})


class State(enum.IntEnum):
    GATHERING = enum.auto()  # the other side's ranks are not all known yet
    WAITING = enum.auto()  # for the caller's pages
    MOVING = enum.auto()
    CONFIRMING = enum.auto()  # sender: the last chunk is out, and receivers have yet to say so
    SEALING = enum.auto()  # receiver: all is there, and the pages are being closed to writes
    FENCING = enum.auto()  # receiver: failed, and a write may still land
    SUCCEEDED = enum.auto()
    FAILED = enum.auto()


class Event(enum.IntEnum):
    GATHERED = enum.auto()
    INPUT = enum.auto()
    LAST_CHUNK = enum.auto()
    COMPLETE = enum.auto()
    FAIL = enum.auto()
    FENCED = enum.auto()


Table = Mapping[State, Mapping[Event, State]]

SENDER: Table = {
    State.GATHERING: {Event.GATHERED: State.WAITING, Event.FAIL: State.FAILED},
    State.WAITING: {Event.INPUT: State.MOVING, Event.FAIL: State.FAILED},
    State.MOVING: {Event.LAST_CHUNK: State.CONFIRMING, Event.FAIL: State.FAILED},
    State.CONFIRMING: {Event.COMPLETE: State.SUCCEEDED, Event.FAIL: State.FAILED},
}

RECEIVER: Table = {
    State.GATHERING: {Event.GATHERED: State.WAITING, Event.FAIL: State.FAILED},
    State.WAITING: {Event.INPUT: State.MOVING, Event.FAIL: State.FAILED},
    State.MOVING: {Event.COMPLETE: State.SEALING, Event.FAIL: State.FENCING},
    State.SEALING: {Event.FENCED: State.SUCCEEDED, Event.FAIL: State.FENCING},
    State.FENCING: {Event.FENCED: State.FAILED},
}

POLL: Mapping[State, KVPoll] = {
    State.GATHERING: KVPoll.Bootstrapping,
    State.WAITING: KVPoll.WaitingForInput,
    State.MOVING: KVPoll.Transferring,
    State.CONFIRMING: KVPoll.Transferring,
    State.SEALING: KVPoll.Transferring,
    State.FENCING: KVPoll.Transferring,
    State.SUCCEEDED: KVPoll.Success,
    State.FAILED: KVPoll.Failed,
}
