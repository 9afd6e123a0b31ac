"""What an adapter for a one-sided engine must do. `EngineTransport` builds the rest on it.

An adapter imports its library only in `load`, so that kvbus works without any of them. It raises
KVBusError, with the engine's own words where there are any.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvbus.layout.regions import Region as Region
from kvbus.transport.contract import TransportContext

Column = NDArray[np.int64]


class Batch(NamedTuple):
    """Fragments to write, one for each row of these equally long, non-empty columns.

    Every fragment lies inside its two regions, and has from 1 byte to 1 GiB. Rows with the same
    `buffer` (one layer's K, say) are adjacent, and share their two regions.
    """

    buffer: Column
    local_region: Column
    local_offset: Column
    remote_region: Column
    remote_offset: Column
    size: Column


class Writer(ABC):
    """A connection to one peer, used by one thread at a time. A link writes on two at once."""

    @abstractmethod
    def write(self, batch: Batch, overdue: Callable[[], bool]) -> None:
        """Return only when every byte has landed. Raise on failure, or once `overdue()` is true.

        After it raises, it is not used again, and kvbus assumes that bytes may go on landing.
        """

    @abstractmethod
    def close(self) -> None:
        """Wait for a write that was given up on, where the engine can tell when it has ended.

        Other writers to the same peer, now or later, must go on working.
        """


class Engine(ABC):
    """One rank's instance of a library, with `regions` registered for as long as it lives."""

    @classmethod
    @abstractmethod
    def load(cls) -> Any:
        """Import the library, or raise and say how to get it. Opens no device and no socket."""

    @abstractmethod
    def __init__(self, context: TransportContext, regions: Sequence[Region]) -> None: ...

    @abstractmethod
    def descriptor(self) -> bytes:
        """What a peer needs to write to these regions. Called once."""

    @abstractmethod
    def dial(self, descriptor: bytes, regions: Sequence[Region]) -> Writer:
        """On prefill: reach the peer that has this descriptor and these regions.

        It may block for seconds. One peer may be dialled many times, also after a failed write,
        and that must work again once the network has healed.
        """

    @abstractmethod
    def close(self) -> None:
        """Called after every writer's `close`."""
