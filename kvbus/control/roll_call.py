"""Finds out which roles run under an instance's name, even if their ranks are stalled.

A prefill and a decode instance may share a name, and then both hear its commands. Answers can't
show that a whole role has yet to speak. NATS can: every rank subscribes to the subject of its
seat, and the server says at once when a request has no subscriber.
"""

from __future__ import annotations

import asyncio
from collections.abc import Collection
from typing import get_args

from kvbus.config.settings import BusSettings
from kvbus.control.results import FIRST_RANK
from kvbus.errors import BusError
from kvbus.messages import codec, wire
from kvbus.messages.bus_client import BusClient

# Time for the receipt of a rank that no roll call shows, as when a draining rank and its
# successor hold the same seat.
_STRAGGLER_S = 0.05
# The same, for when NATS can't say who listens.
_BLIND_S = 0.25
_NO_ROLE = "nobody"


class OperatorClient(BusClient):
    """An operator's NATS client. Its login need not allow the roll call."""

    def __init__(self, settings: BusSettings) -> None:
        super().__init__(settings.access(), settings.cluster, "operator")
        self._may_ask = True
        self._seats = self._seat(_NO_ROLE, "x").rpartition(_NO_ROLE)[0].lower()

    def bus_denied(self, reason: str) -> None:
        if self._seats in reason.lower():
            self._may_ask = False  # the server logs each refusal, so ask no more
        else:
            super().bus_denied(reason)

    def bus_back(self) -> None:
        self._may_ask = True
        super().bus_back()

    async def roll_call(self, instance: str, timeout_s: float) -> set[str] | None:
        """The roles that are known to listen to `instance`, or None if NATS did not answer."""
        roles = (*get_args(wire.Role), _NO_ROLE)
        asked = {role: asyncio.ensure_future(self._listens(role, instance)) for role in roles}
        try:
            await asyncio.sleep(_STRAGGLER_S)
            # The server answers in order, so each "no subscriber" has come before the PONG.
            await asyncio.wait_for(self.bus.flush(2 * timeout_s), timeout_s)
            # A seat that no rank can hold must have no subscriber. If NATS does not say so, the
            # request was refused or a wildcard hears it, and silence proves nothing.
            silence_counts = asked[_NO_ROLE].done() and not asked[_NO_ROLE].result()
            if not silence_counts:
                await asyncio.sleep(_BLIND_S)
            if self.trouble:
                return None
            return {
                role
                for role in get_args(wire.Role)
                if (asked[role].result() if asked[role].done() else silence_counts)
            }
        except (asyncio.TimeoutError, TimeoutError, BusError):
            return None
        finally:
            for listens in asked.values():
                listens.cancel()
            await asyncio.gather(*asked.values(), return_exceptions=True)

    async def subscribed(self, subjects: Collection[str], timeout_s: float) -> set[str] | None:
        """Those of the agents' subjects that have a subscriber, or None if NATS can't say."""
        unused = self.subjects.agent(_NO_ROLE, _NO_ROLE)
        asked = {
            subject: asyncio.ensure_future(self.bus.request(subject, b"", 86400))
            for subject in (*subjects, unused)
        }
        try:
            await asyncio.sleep(0)
            await self.bus.flush(timeout_s)
            unheard = {s for s, answer in asked.items() if answer.done() and not answer.exception()}
            return set(subjects) - unheard if unused in unheard else None
        finally:
            for answer in asked.values():
                answer.cancel()
            await asyncio.gather(*asked.values(), return_exceptions=True)

    async def _listens(self, role: str, instance: str) -> bool:
        """Whether that role's first rank answers. It waits for as long as that is unknown."""
        if not self._may_ask:
            await asyncio.Event().wait()
        question = codec.encode_packet(self.id, wire.Claim())
        return await self.bus.request(self._seat(role, instance), question, 86400) is not None

    def _seat(self, role: str, instance: str) -> str:
        return self.subjects.seat(role, instance, FIRST_RANK)
