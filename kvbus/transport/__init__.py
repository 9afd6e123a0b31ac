"""The data plane. A third-party transport needs only the names exported here."""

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
from kvbus.transport.copy.span import Span, Spans
from kvbus.transport.landings import Landings

__all__ = [
    "Inlet",
    "Landings",
    "Link",
    "OutOfReach",
    "Outlet",
    "Piece",
    "Span",
    "Spans",
    "StillWriting",
    "Transport",
    "TransportContext",
]
