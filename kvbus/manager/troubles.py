"""What has gone wrong around a rank, outside the protocol."""

from __future__ import annotations

import logging
import time
from collections import Counter, deque
from typing import NamedTuple

from kvbus.errors import printable
from kvbus.manager.mailbox import Mailbox

log = logging.getLogger("kvbus")


class Complaint(NamedTuple):
    """A passing trouble, which keeps the rank from being ready for `peer_timeout`."""

    reason: str
    at: float


class Troubles:
    """Counts and remembers the troubles that health reports. It lives on the actor's thread."""

    def __init__(self) -> None:
        self.counters: Counter[str] = Counter()
        self.bus_outage: str | None = None
        self.complaint: Complaint | None = None

    def count(self, counter: str) -> None:
        self.counters[counter] += 1

    def complain(self, reason: str) -> None:
        self.complaint = Complaint(reason, time.monotonic())


class BusListener:
    """Hears from a rank's bus. Each event wakes the actor, which then publishes what changed."""

    def __init__(self, name: str, mailbox: Mailbox, troubles: Troubles) -> None:
        # Messages have a queue of their own, so that they never wait behind a burst of calls.
        self.arrivals: deque[tuple[str, bytes, str]] = deque()
        self.reconnected = False  # since the last turn
        self.started = False  # until then, a refusal is raised and not logged
        self._name = name
        self._mailbox = mailbox
        self._troubles = troubles

    def bus_message(self, subject: str, data: bytes, reply_to: str) -> None:
        self.arrivals.append((subject, data, reply_to))
        self._mailbox.wake()

    def bus_lost(self, reason: str) -> None:
        self._troubles.bus_outage = outage = f"NATS is unreachable: {printable(reason)}"
        log.warning("%s: %s", self._name, outage)
        self._mailbox.wake()

    def bus_back(self) -> None:
        self._troubles.bus_outage, self.reconnected = None, True
        log.warning("%s: NATS is back", self._name)
        self._mailbox.wake()

    def bus_denied(self, reason: str) -> None:
        refusal, before = (
            f"NATS refused {self._name}: {printable(reason)}",
            self._troubles.complaint,
        )
        if self.started and not (before and before.reason == refusal):
            log.error("%s", refusal)
        self._troubles.complain(refusal)
        self._mailbox.wake()

    def bus_dropped(self) -> None:
        self._troubles.count("dropped_messages")
