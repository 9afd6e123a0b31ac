"""One order on its way: repeated until every rank has answered, or its time is up."""

from __future__ import annotations

import asyncio
import contextlib
import time
from typing import NamedTuple

from msgspec.structs import replace

from kvbus.control import results
from kvbus.control.roll_call import OperatorClient
from kvbus.errors import BusError
from kvbus.messages import fleet, parts
from kvbus.messages.fleet import Answer, Part
from kvbus.messages.wire import Serves, sides

_REPEAT_S = 0.25
_REPEAT_BYTES_PER_S = 16 << 20
# Longer than a rank takes to come back after NATS restarts.
_NOBODY_S = 1.0
# A roll call gets this long even if the last answer came at the deadline.
_ROLL_CALL_S = 0.25


class Address(NamedTuple):
    """Whom an order is for: the ranks or the agent that have a name, or with no name all."""

    name: str | None
    role: Serves | None = None
    agent: bool = False


class PendingCommand:
    """An order that is being sent to an address, and the answers so far."""

    def __init__(self, bus_client: OperatorClient, number: int, to: Address) -> None:
        self.answers: dict[int, Answer] = {}  # by incarnation
        self.heard_at: dict[int, float] = {}
        self.unheard_of = False  # NATS says that nobody listens at the address
        self._bus_client = bus_client
        self._number = number
        self._to = to
        self._to_all = to.name is None
        self._senders: set[int] = set()  # incarnations that sent any part of an answer
        self._roles: set[str] = set()  # those that a roll call has found
        self._counted = False  # a roll call came after the last of the answers
        self._subject = _subject(bus_client, to)
        self._joiner = parts.Joiner()
        self._news = asyncio.Event()
        self._part_at = 0.0

    def hear(self, part: Part) -> None:
        """Take one part of a receipt or an answer. Raises Malformed."""
        self._senders.add(part.sender)
        if part.count > 1:
            self._part_at = time.monotonic()
        known = self.answers.get(part.sender)
        if (known is None or known.ok is None) and (whole := self._joiner.add(part)):
            self.answers[part.sender] = fleet.decode(Answer, whole)
            self.heard_at[part.sender] = time.monotonic()
            self._news.set()

    async def run(self, order: bytes, deadline: float) -> None:
        """Repeat the order until all have answered, or until `deadline`.

        An order for all ranks takes all of its time, because nobody knows how many there are.
        """
        started = time.monotonic()
        pause_s = _REPEAT_S + len(order) / _REPEAT_BYTES_PER_S
        while not self._counted and (left_s := deadline - time.monotonic()) > 0:
            if self._bus_client.denial:
                raise BusError(self._bus_client.denial)
            if time.monotonic() - started > _NOBODY_S and await self._nobody_listens():
                self.unheard_of = True
                return
            long_answer_coming = time.monotonic() - self._part_at <= _REPEAT_S
            if not (self._complete or long_answer_coming):
                self._send(order, deadline - time.monotonic())
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._completion(), min(pause_s, left_s))
            if self._complete:
                await self._call_the_roll(deadline)
        if not self.answers and self._bus_client.trouble:
            raise BusError(self._bus_client.trouble)

    def result(self, nobody: str) -> results.Result:
        """The merged answers. `nobody` is the message for when there are none."""
        return results.merge(self.answers.values(), nobody, self.others())

    def others(self) -> list[str]:
        """Silent ranks that the answers can't reveal."""
        if self._complete and not self._counted:
            return [f"any other rank named {self._to.name!r}"]
        return self._unheard()

    def _unheard(self) -> list[str]:
        """Those known to exist of whom no answer tells: whole roles, and senders of a fragment."""
        roles = self._roles - {side for a in self.answers.values() for side in sides(a.rank.role)}
        return [
            *(f"{role} {self._to.name!r}" for role in sorted(roles)),
            *(f"the rank of incarnation {n:016x}" for n in self._senders - self.answers.keys()),
        ]

    async def _call_the_roll(self, deadline: float) -> None:
        """All known ranks have answered. Find out whether others have heard the order too."""
        assert self._to.name is not None
        if self._to.role:  # no other role is meant
            self._counted = True
            return
        timeout_s = max(deadline - time.monotonic(), _ROLL_CALL_S)
        roles = await self._bus_client.roll_call(self._to.name, timeout_s)
        self._roles |= roles or set()
        self._counted = roles is not None and self._complete

    @property
    def _all_have_it(self) -> bool:
        ranks = [answer.rank for answer in self.answers.values()]
        return bool(ranks) and not (self._to_all or self._unheard() or results.missing(ranks))

    @property
    def _complete(self) -> bool:
        return all(answer.ok is not None for answer in self.answers.values()) and self._all_have_it

    async def _completion(self) -> None:
        while not self._complete:
            self._news.clear()
            await self._news.wait()

    def _send(self, order: bytes, left_s: float) -> None:
        bus = self._bus_client.bus
        if self._bus_client.trouble:
            return
        done = [rank for rank, answer in self.answers.items() if answer.ok is not None]
        answered = tuple(done[: bus.max_payload // 32])
        # Ranks get a little less time, so that their own reason for being late arrives.
        left_s = max(0.0, left_s - min(0.5, left_s / 5))
        for part in parts.cut(self._bus_client.id, self._number, order, bus.max_payload):
            part = replace(part, seconds_left=left_s, answered=answered)
            bus.publish(self._subject, fleet.encode(part))
            if self._all_have_it:  # one part is enough to ask for a lost answer
                break

    async def _nobody_listens(self) -> bool:
        """Whether NATS says that the instance's control subject has no subscriber."""
        if self.answers or self._to_all:
            return False
        try:
            return await self._bus_client.bus.request(self._subject, b"", _REPEAT_S) is None
        except (TimeoutError, BusError):
            return False


def _subject(bus_client: OperatorClient, to: Address) -> str:
    subjects = bus_client.subjects
    if not to.agent:
        return subjects.control(to.name)
    return subjects.agent(to.role, to.name) if to.role and to.name else subjects.agents()
