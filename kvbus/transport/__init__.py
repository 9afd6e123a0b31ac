"""The data plane. A third-party transport needs only these names, and those of `kvbus` itself.

Subclass `Transport`, `Outlet` (prefill's end of a link) and `Inlet` (decode's). The outlet sends
each `Piece` as its ticket, its `Move` and the bytes of its `Block`s. The inlet hands the ticket and
the move to `Landings.land`, with a `Fill` that takes the bytes.

`copy_span(target, source, start, stop)` copies that range of bytes between two `Span`s in host
memory. With `Span.window` on either side, it packs pages into a plain array or unpacks them from
one. Spans hold bare addresses: keep their memory alive, and the range inside both.
"""

from kvbus.layout.moves import Move
from kvbus.transport.contract import (
    Inlet,
    Link,
    Outlet,
    OutOfReach,
    Piece,
    StillWriting,
    Transport,
    TransportContext,
)
from kvbus.transport.copy import copy as copy_span
from kvbus.transport.copy.span import Block, Fill, Span, Spans
from kvbus.transport.landings import Landings

__all__ = [
    "Block",
    "Fill",
    "Inlet",
    "Landings",
    "Link",
    "Move",
    "OutOfReach",
    "Outlet",
    "Piece",
    "Span",
    "Spans",
    "StillWriting",
    "Transport",
    "TransportContext",
    "copy_span",
]
