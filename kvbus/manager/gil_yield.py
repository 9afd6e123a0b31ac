"""Lends the GIL to kvbus's threads when the scheduler that calls in is hogging it.

CPython takes the GIL from a busy thread only after 5 ms, and a hand-off needs it a dozen times.
"""

from __future__ import annotations

import select
import selectors
import sys
import time

from kvbus.transport import copy

_NAP_S = 20e-6
_LONGEST_LOAN_S = 900e-6
_BETWEEN_LOANS_S = 900e-6  # of polls; an input may borrow once in each gap
_BETWEEN_LOOKS_S = 5e-3  # at a thread that was not busy
# A thread that has run for less of the time since its last call leaves gaps enough.
_HOGGING = 0.25
_PAUSE_OVER_LOSS = 30
_CLOCK_SLACK_NS = 100_000  # beyond this, the last look was from another thread


class Selector(selectors.DefaultSelector):
    """For the actor's loop. It shows other threads whether the loop has anything to do."""

    asleep = False
    wakings = 0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        self.asleep = timeout != 0
        try:
            return super().select(timeout)
        finally:
            self.asleep = False
            self.wakings += 1

    def has_work(self) -> bool:
        if not self.asleep:
            return True
        poller = select.poll()
        try:
            poller.register(self.fileno(), select.POLLIN)
        except ValueError:  # the loop has just closed
            return False
        return bool(poller.poll(0))


class GilYield:
    """Called from `poll`, `init` and `send`. It naps only if the caller was busy for two steps.

    A *loan* is a run of short naps, in which kvbus's threads can take the GIL at once.

    If the program has another busy thread, that one takes the GIL instead, and keeps it for a whole
    switch interval. So after two such loans in a row there are none for many times as long.
    """

    def __init__(self, selector: Selector) -> None:
        self._selector = selector
        self._at = self._cpu_at = 0.0
        self._busy_steps = 0  # in a row; one alone may be a scheduler that is about to sleep
        self._lost_s: list[float] = []  # in the last loans, if each outlasted a switch interval
        self._paused_until = 0.0
        self._input_may_borrow = False
        self._others_ns = 0  # the CPU time of all other threads, at most, before the last loan

    def on_poll(self) -> None:
        since_s = time.monotonic() - self._at
        if since_s < (_BETWEEN_LOANS_S if self._busy_steps else _BETWEEN_LOOKS_S):
            return
        busy = time.thread_time() - self._cpu_at > _HOGGING * since_s
        self._busy_steps = self._busy_steps + 1 if busy else 0
        hogging = self._busy_steps > 1 and time.monotonic() > self._paused_until
        if hogging and (self._another_thread_ran() or copy.claimants()):
            self._lend()
        self._input_may_borrow = hogging
        self._at, self._cpu_at = time.monotonic(), time.thread_time()

    def on_input(self) -> None:
        """Once a step, so that the pages go out now and not at the next poll."""
        if self._input_may_borrow:
            self._input_may_borrow = False
            started = time.monotonic()
            self._lend()
            self._at += time.monotonic() - started  # a loan is no part of the gap before the next

    def _another_thread_ran(self) -> bool:
        """A thread that waits for the GIL has had to wake first, which shows on the CPU clocks."""
        before, total, after = time.thread_time_ns(), time.process_time_ns(), time.thread_time_ns()
        least, most = total - after, total - before
        if least <= self._others_ns <= most + _CLOCK_SLACK_NS:
            return False
        self._others_ns = most
        return True

    def _lend(self) -> None:
        """Naps until one passes in which none of kvbus's threads is known to want the GIL."""
        selector, started = self._selector, time.monotonic()
        while time.monotonic() < started + _LONGEST_LOAN_S:
            before = selector.wakings, copy.claimants()
            time.sleep(_NAP_S)
            if before == (selector.wakings, 0) and not (copy.claimants() or selector.has_work()):
                break
        took_s = time.monotonic() - started
        self._lost_s = [*self._lost_s[-1:], took_s] if took_s >= sys.getswitchinterval() else []
        if len(self._lost_s) > 1:
            self._paused_until = started + _PAUSE_OVER_LOSS * min(self._lost_s)
