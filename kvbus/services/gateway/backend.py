"""What a gateway needs from a kind of server."""

from __future__ import annotations

from abc import ABC, abstractmethod

from kvbus.services.gateway.attempt import Attempt
from kvbus.services.gateway.members import Member
from kvbus.services.gateway.pool import Pair


class Backend(ABC):
    """One kind of prefill and decode server. Each method that fails raises a Refusal."""

    def needs_prefill(self, attempt: Attempt, decode: Member) -> bool:
        return True

    @abstractmethod
    async def serve(self, attempt: Attempt, pair: Pair) -> None:
        """Answer through the attempt's output, and tell it when prefill has answered."""

    @abstractmethod
    async def pass_on(self, attempt: Attempt, member: Member) -> None:
        """Have one server answer, with no hand-off."""

    @abstractmethod
    async def probe(self, member: Member) -> str | None:
        """Why a server that answers takes no requests, or None if it does."""
