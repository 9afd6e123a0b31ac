"""Every transition of rooms and pairings. docs/protocol.md's diagrams are drawn from these."""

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
    """A room's state inside the protocol. `POLL` says how each looks to the caller."""

    GATHERING = enum.auto()  # the other side's ranks are not all known yet
    WAITING = enum.auto()  # for the caller's pages
    MOVING = enum.auto()
    CONFIRMING = enum.auto()  # sender: the last chunk is out, and receivers have yet to say so
    SEALING = enum.auto()  # receiver: all is there, and the pages are being closed to writes
    FENCING = enum.auto()  # receiver: failed, and a write may still land
    KEPT = enum.auto()  # shared sender: its claims have ended, and another may come
    SUCCEEDED = enum.auto()
    FAILED = enum.auto()


class Event(enum.IntEnum):
    """What moves a room from one state to the next."""

    GATHERED = enum.auto()
    INPUT = enum.auto()
    LAST_CHUNK = enum.auto()
    IDLE = enum.auto()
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

SHARED: Table = {
    State.GATHERING: {Event.GATHERED: State.WAITING, Event.FAIL: State.FAILED},
    State.WAITING: {Event.INPUT: State.MOVING, Event.FAIL: State.FAILED},
    State.MOVING: {
        Event.IDLE: State.KEPT,
        Event.COMPLETE: State.SUCCEEDED,
        Event.FAIL: State.FAILED,
    },
    State.KEPT: {
        Event.INPUT: State.MOVING,
        Event.COMPLETE: State.SUCCEEDED,
        Event.FAIL: State.FAILED,
    },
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
    State.KEPT: KVPoll.Transferring,
    State.SUCCEEDED: KVPoll.Success,
    State.FAILED: KVPoll.Failed,
}


class PairingState(enum.IntEnum):
    """The state of one end of a pairing."""

    REGISTERING = enum.auto()  # the peer's Registration has yet to come
    PLANNING = enum.auto()  # decode works out the routes and probes the transports; prefill waits
    PAIRED = enum.auto()  # there is a Plan, which may be a refusal
    QUIET = enum.auto()  # paired and idle: it sends no heartbeats, and expects none
    BREAKING = enum.auto()  # the link broke, and the peer has a moment to say why over the bus
    FENCING = enum.auto()  # it has ended, and a one-sided write may still land
    CLOSED = enum.auto()


class PairingEvent(enum.IntEnum):
    """What moves a pairing from one state to the next."""

    REGISTERED = enum.auto()
    PLANNED = enum.auto()
    IDLE = enum.auto()
    NEEDED = enum.auto()
    LINK_BROKE = enum.auto()
    END = enum.auto()
    FENCED = enum.auto()


PAIRING: Mapping[PairingState, Mapping[PairingEvent, PairingState]] = {
    PairingState.REGISTERING: {
        PairingEvent.REGISTERED: PairingState.PLANNING,
        PairingEvent.END: PairingState.FENCING,
    },
    PairingState.PLANNING: {
        PairingEvent.PLANNED: PairingState.PAIRED,
        PairingEvent.LINK_BROKE: PairingState.BREAKING,
        PairingEvent.END: PairingState.FENCING,
    },
    PairingState.PAIRED: {
        PairingEvent.IDLE: PairingState.QUIET,
        PairingEvent.LINK_BROKE: PairingState.BREAKING,
        PairingEvent.END: PairingState.FENCING,
    },
    PairingState.QUIET: {
        PairingEvent.NEEDED: PairingState.PAIRED,
        PairingEvent.LINK_BROKE: PairingState.BREAKING,
        PairingEvent.END: PairingState.FENCING,
    },
    PairingState.BREAKING: {
        PairingEvent.PLANNED: PairingState.BREAKING,  # aux's link can break before the probe ends
        PairingEvent.END: PairingState.FENCING,
    },
    PairingState.FENCING: {PairingEvent.FENCED: PairingState.CLOSED},
}
