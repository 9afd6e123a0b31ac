"""Carries an operator's orders to ranks and agents, and finds out which servers have a name."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import time
from collections.abc import Collection
from typing import NamedTuple, get_args

import msgspec

from kvbus.config.settings import BusSettings
from kvbus.control.pending_command import Address, PendingCommand
from kvbus.control.roll_call import OperatorClient
from kvbus.errors import BusError
from kvbus.messages import arguments, fleet
from kvbus.messages.codec import Malformed
from kvbus.messages.commands import Describe
from kvbus.messages.fleet import Description, Order, Part, ServerName
from kvbus.messages.wire import Serves, sides

DESCRIBE = arguments.order_for(Describe())
# How long an agent gets to answer when NATS can't say whether there is one.
_BLIND_S = 0.3


class Found(NamedTuple):
    """The servers whose agents answered to a name, and those that listen and did not answer."""

    servers: list[fleet.Worker]
    silent: list[ServerName]


class Courier:
    """An operator's NATS connection, and the orders that are on their way over it."""

    def __init__(self, settings: BusSettings) -> None:
        self._cluster = settings.cluster
        self._bus_client = OperatorClient(settings)
        self._numbers = itertools.count()
        self._pending: dict[int, PendingCommand] = {}

    async def connect(self, stack: contextlib.AsyncExitStack) -> None:
        bus_client = await stack.enter_async_context(self._bus_client)
        bus_client.bus.subscribe(bus_client.subjects.operator(bus_client.id), self._hear)
        await bus_client.settle()

    def nobody(self, instance: str | None, role: Serves | None = None) -> str:
        if instance is None:
            return f"no {f'{role} rank' if role else 'rank'} of cluster {self._cluster!r} answered"
        return f"no rank of an instance {instance!r} answered in cluster {self._cluster!r}"

    async def send(self, to: Address, order: Order, deadline: float) -> PendingCommand:
        number = next(self._numbers)
        pending = self._pending[number] = PendingCommand(self._bus_client, number, to)
        try:
            await pending.run(fleet.encode(order), deadline)
        finally:
            del self._pending[number]
        return pending

    async def find(self, name: str, role: Serves | None, deadline: float) -> Found:
        """The servers that have this name, or ranks of it. There is at most one of each role."""
        names = [ServerName(role, name) for role in ((role,) if role else get_args(Serves))]
        listening = await self.listening(names, deadline)
        if listening is None:
            deadline = min(deadline, time.monotonic() + _BLIND_S)
        names = names if listening is None else listening
        asked = await asyncio.gather(
            *(self.send(Address(name, each.role, agent=True), DESCRIBE, deadline) for each in names)
        )
        found = Found([], [])
        for each, pending in zip(names, asked, strict=True):
            if described := descriptions(pending):
                found.servers.append(described[0].server)
            elif pending.answers or not (listening is None or pending.unheard_of):
                found.silent.append(each)
        return found

    async def listening(self, names: list[ServerName], deadline: float) -> list[ServerName] | None:
        """Those whose agent is connected to NATS, even if frozen. None if NATS can't say."""
        bus_client = self._bus_client
        while bus_client.trouble:
            if bus_client.denial or time.monotonic() > deadline:
                raise BusError(bus_client.trouble)
            await asyncio.sleep(0.05)
        subjects = {bus_client.subjects.agent(each.role, each.name): each for each in names}
        heard = await bus_client.subscribed(subjects, max(deadline - time.monotonic(), _BLIND_S))
        return None if heard is None else [subjects[s] for s in subjects if s in heard]

    async def other_roles(
        self, name: str, known: Collection[Serves], deadline: float
    ) -> list[Serves]:
        """The roles besides `known` that have ranks of this name."""
        roles = await self._bus_client.roll_call(name, max(deadline - time.monotonic(), _BLIND_S))
        taken = {side for role in known for side in sides(role)}
        return [role for role in sides("both") if role in (roles or ()) and role not in taken]

    def _hear(self, data: bytes) -> None:
        # The sender of a malformed answer is already noted, and counts as silent.
        with contextlib.suppress(Malformed):
            part = fleet.decode(Part, data)
            if pending := self._pending.get(part.flight):
                pending.hear(part)


def descriptions(pending: PendingCommand) -> list[Description]:
    found = []
    for answer in pending.answers.values():
        with contextlib.suppress(msgspec.ValidationError):  # a receipt, or a failure
            found.append(msgspec.convert(answer.value, Description))
    return found
