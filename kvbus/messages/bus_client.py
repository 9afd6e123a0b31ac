"""The bus for a program that is not a rank."""

from __future__ import annotations

import asyncio
import logging
import secrets

from kvbus.errors import BusError, printable
from kvbus.messages.access import Access
from kvbus.messages.bus import CONNECT_S, Bus
from kvbus.messages.subjects import Subjects

log = logging.getLogger("kvbus")


class BusClient:
    """Connected inside `async with`. `trouble` says why it can't be heard just now."""

    def __init__(self, access: Access, cluster: str, name: str) -> None:
        self.id = secrets.randbits(64)
        self.subjects = Subjects(cluster)
        self.bus = Bus(access, f"kvbus {name}", self.subjects.operator(self.id), CONNECT_S, self)
        self.trouble: str | None = None
        self.denial: str | None = None
        self._name = name

    async def __aenter__(self) -> BusClient:
        await self.bus.connect()
        self._carrier = asyncio.ensure_future(self.bus.run())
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

    def bus_message(self, data: bytes, reply_to: str) -> None:
        """Each of a bus_client's subscriptions has a listener of its own."""

    def bus_lost(self, reason: str) -> None:
        self.trouble = f"NATS is unreachable: {printable(reason)}"
        log.warning("%s: %s", self._name, self.trouble)

    def bus_back(self) -> None:
        self.trouble = self.denial = None
        log.warning("%s: NATS is back", self._name)

    def bus_denied(self, reason: str) -> None:
        self.trouble = self.denial = f"NATS refused {self._name}: {printable(reason)}"

    def bus_dropped(self) -> None:
        """All that stations send is repeated."""
