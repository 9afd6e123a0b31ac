"""What prefill keeps about the queue pairs that MoRI's RDMA backend has to each peer."""

from __future__ import annotations

import collections
import threading
import time
from collections.abc import Iterable
from typing import Any

from kvbus.errors import KVBusError

# MoRI never frees a queue pair, and each attempt after a failure costs both ends new ones.
_PROMPT_RETRIES = 4
_LONGEST_PAUSE_S = 300.0
_MOST_FAILURES = 256


class SendQueue:
    """Counts the fragments in flight on the queue pairs that all writers to one alias share.

    On a full queue MoRI would block, out of reach of any deadline, and then fail. So a writer
    reserves space before it posts. Writers are served in turn, so that a long write starves none.
    """

    def __init__(self, depth: int) -> None:
        self.depth = depth
        self._used = 0
        self._waiting: collections.deque[object] = collections.deque()
        self._abandoned: list[tuple[Any, int]] = []
        self._changed = threading.Condition()

    def reserve(self, writer: object, fragments: int, timeout_s: float) -> bool:
        """After False, `writer` keeps its turn until it succeeds or calls `abandon`."""
        with self._changed:
            if writer not in self._waiting:
                self._waiting.append(writer)
            if not self._changed.wait_for(lambda: self._admits(writer, fragments), timeout_s):
                return False
            self._waiting.popleft()
            self._used += fragments
            self._changed.notify_all()
            return True

    def release(self, fragments: int) -> None:
        with self._changed:
            self._used -= fragments
            self._changed.notify_all()

    def abandon(self, writer: object, flying: Iterable[tuple[Any, int]]) -> None:
        """Takes over a failed writer's statuses. Each holds its queue space until it ends."""
        with self._changed:
            if writer in self._waiting:
                self._waiting.remove(writer)
            self._abandoned += flying
            self._changed.notify_all()

    def _admits(self, writer: object, fragments: int) -> bool:
        for entry in [entry for entry in self._abandoned if not entry[0].InProgress()]:
            self._abandoned.remove(entry)
            self._used -= entry[1]
        return self._waiting[0] is writer and self._used + fragments <= self.depth


class Peer:
    """Prefill's record of a remote engine: its alias, its send queue, and its retry back-off.

    MoRI keeps queue pairs by the peer's key, and never repairs one that has failed. Only this end
    looks that key up, so registering the peer under a new alias gets it new queue pairs.
    """

    def __init__(self, name: str, depth: int) -> None:
        self.queue = SendQueue(depth)  # the present alias's
        self.streak = 0
        self._name = name
        self._failures = 0
        self._not_before = 0.0

    @property
    def alias(self) -> str:
        return f"{self._name}-{self._failures}"

    def failed(self, queue: SendQueue) -> None:
        """Counts once, however many of that queue's writers report it."""
        if queue is self.queue:
            self.queue = SendQueue(queue.depth)
            self._failures += 1
            self.streak += 1
            if self.streak > _PROMPT_RETRIES:
                pause_s = min(2.0 ** (self.streak - _PROMPT_RETRIES), _LONGEST_PAUSE_S)
                self._not_before = time.monotonic() + pause_s

    def check_due(self) -> None:
        if self._failures >= _MOST_FAILURES:
            raise KVBusError(
                f"writes to this peer have failed {self._failures} times, and MoRI can't free "
                "their queue pairs; restart the peer"
            )
        if (left_s := self._not_before - time.monotonic()) > 0:
            raise KVBusError(
                f"MoRI failed {self.streak} times in a row; it is tried again in {left_s:.0f} s"
            )
