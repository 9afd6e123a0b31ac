"""Work that may block, done in order and away from the thread that asks for it."""

from __future__ import annotations

import logging
import threading
from collections import deque
from collections.abc import Callable

log = logging.getLogger("kvbus")


class SerialExecutor:
    """Runs jobs one at a time, in order, on a background thread, with a bounded queue.

    The thread exists only while there is work, and never holds up the interpreter's exit.
    """

    def __init__(self, name: str, limit: int) -> None:
        self._name = name
        self._limit = limit
        self._queue: deque[Callable[[], object]] = deque()
        self._changed = threading.Condition()

    def add(self, job: Callable[[], object]) -> bool:
        """Queue a job. False if the queue is full, or the process can start no more threads."""
        with self._changed:
            if len(self._queue) >= self._limit:
                return False
            if not self._queue:
                thread = threading.Thread(target=self._run, name=f"kvbus-{self._name}", daemon=True)
                try:
                    thread.start()
                except RuntimeError:
                    return False
            self._queue.append(job)
            return True

    def finish(self, timeout_s: float) -> None:
        """Wait up to `timeout_s` for the queued jobs to end."""
        with self._changed:
            self._changed.wait_for(lambda: not self._queue, timeout_s)

    def _run(self) -> None:
        with self._changed:
            job = self._queue[0]
        while True:
            try:
                job()
            except BaseException:  # or the rest would wait for ever
                log.exception("a job of %s failed", self._name)
            with self._changed:
                self._queue.popleft()
                if not self._queue:
                    self._changed.notify_all()
                    return
                job = self._queue[0]
