"""The bus for a program that is not a rank."""

from __future__ import annotations

import asyncio
import logging
import secrets
import time

from kvbus.errors import BusError, describe, printable
from kvbus.messages.access import Access
from kvbus.messages.bus import CONNECT_S, Bus
from kvbus.messages.subjects import Subjects

log = logging.getLogger("kvbus")

# How long `complaint` remembers that a listener raised.
_COMPLAINT_S = 5.0


class BusClient:
    """The NATS client of a service or an operator. It is connected inside `async with`.

    Attributes:
        trouble: Why it can't use NATS just now, or None.
        denial: What the server's permissions refused on this connection, or None.
    """

    def __init__(self, access: Access, cluster: str, name: str) -> None:
        self.id = secrets.randbits(64)
        self.subjects = Subjects(cluster)
        replies = self.subjects.operator(self.id)
        self.bus = Bus(access, f"kvbus {name}", replies, CONNECT_S, self, self._complain)
        self.trouble: str | None = None
        self.denial: str | None = None
        self._name = name
        self._settled = False
        self._complaint: tuple[str, float] | None = None

    @property
    def complaint(self) -> str | None:
        """What a listener raised in the last few seconds. Other messages still flow."""
        if self._complaint and time.monotonic() - self._complaint[1] < _COMPLAINT_S:
            return self._complaint[0]
        return None

    async def __aenter__(self) -> BusClient:
        await self.bus.connect()
        self._carrier = asyncio.ensure_future(self.bus.run())
        self._carrier.add_done_callback(self._carrier_done)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.bus.flush(1.0)
        self._carrier.cancel()
        await self.bus.close()

    async def settle(self) -> None:
        """Wait until the server has seen what was done so far. Raises if it refused any of it."""
        await self.bus.flush(CONNECT_S)
        if self.denial:
            raise BusError(self.denial)
        self._settled = True

    def bus_message(self, subject: str, data: bytes, reply_to: str) -> None:
        """Never called: each subscription here has a listener of its own."""

    def bus_lost(self, reason: str) -> None:
        self.trouble = f"NATS is unreachable: {printable(reason)}"
        log.warning("%s: %s", self._name, self.trouble)

    def bus_back(self) -> None:
        self.trouble = self.denial = None
        log.warning("%s: NATS is back", self._name)

    def bus_denied(self, reason: str) -> None:
        denial = f"NATS refused {self._name}: {printable(reason)}"
        if self._settled and self.denial is None:  # before that, `settle` raises it
            log.error("%s", denial)
        self.trouble = self.denial = denial

    def bus_dropped(self) -> None:
        """Nothing to do: orders and announcements are repeated."""

    def _complain(self, trouble: str) -> None:
        self._complaint = trouble, time.monotonic()

    def _carrier_done(self, carrier: asyncio.Future[None]) -> None:
        if not carrier.cancelled() and (error := carrier.exception()):
            self.trouble = f"its NATS client stopped on {printable(describe(error))}"
            log.critical("%s: %s", self._name, self.trouble, exc_info=error)
