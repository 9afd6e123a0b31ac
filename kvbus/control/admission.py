"""Whether a server takes requests, and how many it is running."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator

from kvbus.errors import KVBusError

DRAINED = "was drained by an operator"


class Unavailable(KVBusError):
    """The server takes no requests just now. Answer 503, so that a router tries another."""


class Admission:
    """Refuses requests while any hold is on, and counts those that it has let in.

    Args:
        unfinished: The engine's own count of requests, of which some may have come another way.
        changed: Called when a hold is put on or lifted.
    """

    def __init__(
        self, name: str, unfinished: Callable[[], int], changed: Callable[[], None]
    ) -> None:
        self.running = 0
        self.holds: set[str] = set()  # each completes a sentence that starts with the name
        self._name = name
        self._unfinished = unfinished
        self._changed = changed

    @property
    def refusal(self) -> str | None:
        return f"{self._name} {' and '.join(sorted(self.holds))}" if self.holds else None

    def hold(self, reason: str) -> None:
        self.holds.add(reason)
        self._changed()

    def lift(self, *reasons: str) -> None:
        self.holds.difference_update(reasons)
        self._changed()

    @contextlib.contextmanager
    def admit(self) -> Iterator[None]:
        if refusal := self.refusal:
            raise Unavailable(refusal)
        self.running += 1
        try:
            yield
        finally:
            self.running -= 1

    async def wait_until_idle(self, deadline: float) -> None:
        while count := self.running or self._unfinished():
            if time.monotonic() > deadline:
                raise KVBusError(f"{count} requests are still running")
            await asyncio.sleep(0.01)
