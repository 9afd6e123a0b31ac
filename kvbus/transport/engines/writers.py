"""A link's writes to its peer, two at a time."""

from __future__ import annotations

import contextlib
import itertools
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

from kvbus.transport.engines.engine import Batch, Writer

IN_FLIGHT = 2

_Job = tuple[Batch, Callable[[], None], Future[None]]


class Writers:
    """A link's two engine writers, each on a thread of its own, which take batches in turn.

    An engine's write blocks until it has landed. With two, one is on the wire while the other is
    being finished, or the next is being packed.

    Attributes:
        unaccounted: Whether a write has failed. Its bytes may still be on their way.
    """

    def __init__(
        self,
        dial: Callable[[], Writer],
        bind: Callable[[], None],
        stall_s: float,
        closing: threading.Event,
    ) -> None:
        self.unaccounted = False
        self._bind, self._stall_s, self._closing = bind, stall_s, closing
        self._jobs = [queue.SimpleQueue[_Job | None]() for _ in range(IN_FLIGHT)]
        self._turns = itertools.cycle(self._jobs)
        with contextlib.ExitStack() as undo:
            for jobs in self._jobs:
                undo.callback((writer := dial()).close)
                thread = threading.Thread(
                    target=self._run, args=(writer, jobs), name="kvbus-write", daemon=True
                )
                thread.start()
                undo.callback(thread.join)
                undo.callback(jobs.put, None)
            self._undo = undo.pop_all()

    def start(self, batch: Batch, await_lease: Callable[[], None] = lambda: None) -> Future[None]:
        done = Future[None]()
        next(self._turns).put((batch, await_lease, done))
        return done

    def close(self) -> None:
        """Waits for the writes that were started."""
        self._undo.close()

    def _run(self, writer: Writer, jobs: queue.SimpleQueue[_Job | None]) -> None:
        for batch, await_lease, done in iter(jobs.get, None):
            try:
                self._bind()
                await_lease()
                self._write(writer, batch)
            except BaseException as error:
                done.set_exception(error)
            else:
                done.set_result(None)

    def _write(self, writer: Writer, batch: Batch) -> None:
        deadline = time.monotonic() + self._stall_s
        try:
            writer.write(batch, lambda: time.monotonic() > deadline or self._closing.is_set())
        except BaseException:
            self.unaccounted = True
            raise
