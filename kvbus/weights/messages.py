"""What a receiver asks of one rank of an offer, by NATS requests. They evolve by wire.py's rules.

Each request stands alone and may be repeated, so an offer keeps nothing for a receiver.
"""

from __future__ import annotations

import msgspec

from kvbus.layout.spec import Count, Name, Size
from kvbus.messages.wire import Id

PAGE_BYTES = 64 << 10
ROOM_BYTES = 16 << 20
# A request must fit in the least `max_payload` that kvbus allows.
REQUEST_BYTES = 15 << 10

WireBox = tuple[tuple[Count, Count], ...]


class Entry(msgspec.Struct, frozen=True, array_like=True):
    """A tensor, and the box of it that this rank holds."""

    name: Name
    dtype: Name
    shape: tuple[Count, ...]
    box: WireBox


class Run(msgspec.Struct, frozen=True, array_like=True):
    """`nbytes` of a box of the rank's entry number `entry`, from the box's byte `first` on.

    They go to byte `at` of the room.
    """

    entry: Count
    box: WireBox
    first: Count
    nbytes: Count
    at: Count


class List(msgspec.Struct, frozen=True, tag=True):
    """Asks for the entries from number `first` on: as many as fit in one answer."""

    first: Count


class Send(msgspec.Struct, frozen=True, tag=True):
    """Asks for a room that holds these runs, in order. `offer` is the id in the rank's answers."""

    offer: Id
    room: Id
    runs: tuple[Run, ...]


class Answer(msgspec.Struct, frozen=True, omit_defaults=True):
    """The answer to either. `offer` is drawn anew each time that a name is offered."""

    offer: Id
    ranks: Size
    total: Count  # of the rank's entries
    format: Name | None = None
    entries: tuple[Entry, ...] = ()
    refusal: str | None = None


def pages_of(runs: tuple[Run, ...]) -> int:
    return -(-(runs[-1].at + runs[-1].nbytes) // PAGE_BYTES)
