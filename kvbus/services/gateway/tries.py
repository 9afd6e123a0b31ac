"""All the attempts at one call: how many are left, and what one leaves to the next."""

from __future__ import annotations

import copy
import logging
from collections.abc import Iterable
from typing import Any

from kvbus.services.gateway.calls import Call
from kvbus.services.gateway.members import Member, ServerRefusal
from kvbus.services.gateway.metrics import Metrics
from kvbus.services.gateway.output import Output
from kvbus.services.gateway.pool import Search
from kvbus.services.serving.jobs import MOVED

log = logging.getLogger("kvbus")


class Tries:
    """Decides after each failure whether the call is tried again, and on which servers not.

    Attributes:
        progress: The answer so far, in its backend's own form, if another server can go on with it.
    """

    def __init__(
        self, call: Call, search: Search, output: Output, metrics: Metrics, retries: int
    ) -> None:
        self.call = call
        self.search = search
        self.output = output
        self.metrics = metrics
        self.left = retries
        self.progress: Any = None
        self._paused: set[Member] = set()

    def make_resumable(self, progress: object, decode: Member) -> None:
        """From now on a failure is retried even in mid-stream, on the same engine and weights."""
        self.progress = progress
        self.search.like = self.search.like or copy.copy(decode)

    def start_over(self) -> bool:
        """No server can resume it. True if its client has seen nothing, so that any will do."""
        if self.progress is None or self.output.started:
            return False
        self.progress = self.search.like = None
        return True

    def count_failure(self, refusal: ServerRefusal) -> None:
        if refusal.status == 429:
            self.metrics.attempted(refusal.member, "full")
        elif refusal.status >= 500 and refusal.code not in ("unavailable", "aborted", MOVED):
            self.metrics.attempted(refusal.member, "failed")

    def allow_another(self, refusal: ServerRefusal, servers: Iterable[Member]) -> bool:
        """After a failure on these servers."""
        cut_off = self.output.started and self.progress is None
        if cut_off or self.output.finished or refusal.code == "aborted":
            return False
        # In these two cases it never began, so they cost no retry.
        if refusal.code == "unavailable" and refusal.member not in self._paused:
            self._paused.add(refusal.member)  # it may be back soon, as from a weights update
            return True
        if refusal.never_began:
            self.search.full.add(refusal.member)
            return True
        if refusal.status < 500 or not self.left:
            return False
        self.left -= 1
        # A lost server's partner has done no wrong, and may have the prompt in its cache.
        self.search.tried.update([refusal.member] if refusal.code == "server_lost" else servers)
        self.metrics.retries.inc()
        facts = {"room": self.output.room, "code": refusal.code, "request_id": self.call.request_id}
        log.warning("trying another pair: %s", refusal, extra=facts)
        return True
