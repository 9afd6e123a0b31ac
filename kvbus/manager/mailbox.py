"""How other threads hand work to the actor's event loop."""

from __future__ import annotations

import asyncio
import contextlib
import socket
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from kvbus import forks
from kvbus.transport import copy

if TYPE_CHECKING:
    from typing_extensions import TypeVarTuple, Unpack

    Arguments = TypeVarTuple("Arguments")

# A turn runs at most so many calls, so that a burst of them can't hold up heartbeats.
TURN_CALLS = 1024


class Mailbox:
    """A queue of calls, and a socket that wakes the loop to run `turn`.

    Callers and link threads share the one queue, so the actor sees their calls in the order in
    which they were made. `post` takes no lock, so a finalizer may use it at any point.
    No wake-up is lost: a poster appends before it reads `_woken`, and `run` clears that before it
    reads the queue.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop, turn: Callable[[], None]) -> None:
        self._loop = loop
        self._turn = turn
        self._calls: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._woken = True  # until the first turn
        self._writer, self._reader = map(forks.private, socket.socketpair())
        loop.add_reader(self._reader, self._on_readable)

    def __len__(self) -> int:
        return len(self._calls)

    def post(self, call: Callable[[Unpack[Arguments]], object], *args: Unpack[Arguments]) -> None:
        """From any thread: run `call` on the actor."""
        self._calls.append((call, args))
        if not self._woken:
            self._woken = True
            with contextlib.suppress(OSError, ValueError):  # the loop has closed
                copy.nudge(self._writer)
        elif self._loop.is_closed():
            self._calls.clear()

    def wake(self) -> None:
        """On the loop: take a turn soon."""
        if not self._woken:
            self._woken = True
            self._loop.call_soon(self._turn)

    def run(self) -> None:
        """On the loop: make this turn's calls."""
        self._woken = False
        for _ in range(min(len(self._calls), TURN_CALLS)):
            call, args = self._calls.popleft()
            call(*args)

    def close(self) -> None:
        self._woken = True
        self._loop.remove_reader(self._reader)
        self._writer.close()
        self._reader.close()
        self._calls.clear()

    def _on_readable(self) -> None:
        self._reader.recv(64)
        self._turn()
