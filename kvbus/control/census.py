"""Finds every instance of a cluster, for a command to all of them."""

from __future__ import annotations

import asyncio
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from kvbus.control import steps
from kvbus.control.courier import DESCRIBE, Courier, descriptions
from kvbus.control.pending_command import Address
from kvbus.control.steps import Outcome
from kvbus.messages import arguments, commands, fleet
from kvbus.messages.commands import Command
from kvbus.messages.fleet import Order, ServerName
from kvbus.messages.wire import Serves
from kvbus.protocol.pairing import instance_name

_SURVEY_S = 1.0
_GLANCE = arguments.order_for(commands.Glance())


@dataclass(frozen=True)
class Target:
    """A server, or ranks that have no agent, or a server whose agent is connected but `silent`."""

    role: Serves
    name: str
    server: fleet.Worker | None = field(default=None, compare=False)
    silent: bool = False

    def __str__(self) -> str:
        return instance_name(self.role, self.name)

    async def run(self, courier: Courier, what: Command | Order, timeout_s: float) -> Outcome:
        order = what if isinstance(what, Order) else arguments.order_for(what)
        deadline = time.monotonic() + timeout_s
        if self.server:
            return await steps.on_server(courier, self.server, order, deadline)
        return await steps.on_instance(courier, self.name, self.role, order, deadline)

    async def again(self, courier: Courier, timeout_s: float) -> Target:
        """As it is now."""
        servers, silent = await courier.find(self.name, self.role, time.monotonic() + timeout_s)
        return Target(self.role, self.name, servers[0] if servers else None, bool(silent))


async def take(courier: Courier, role: Serves | None, timeout_s: float) -> list[Target]:
    """Prefill first, and then by name."""
    surveyed = time.monotonic() + min(_SURVEY_S, timeout_s)
    agents, ranks = await asyncio.gather(
        courier.send(Address(None, agent=True), DESCRIBE, surveyed),
        courier.send(Address(None), _GLANCE, surveyed),
    )
    described = descriptions(agents)
    servers = {ServerName(d.server.role, d.server.name): d.server for d in described}
    instances = {ServerName(a.rank.role, a.rank.instance) for a in ranks.answers.values()}
    heard_of = instances | {name for each in described for name in each.others}
    heard_of -= _names(*servers.values())

    # Each of these has gone, or has no agent, or has one that is slow or frozen.
    deadline = time.monotonic() + timeout_s / 2
    unsure = [name for name in heard_of if _plays(name.role, role)]
    silent: list[ServerName] = []
    for found in await asyncio.gather(*(courier.find(n.name, n.role, deadline) for n in unsure)):
        servers |= {ServerName(server.role, server.name): server for server in found.servers}
        silent += found.silent

    targets = [Target(name.role, name.name, server) for name, server in servers.items()]
    targets += [Target(name.role, name.name, silent=True) for name in silent]
    targets += [Target(n.role, n.name) for n in instances - _names(*servers.values()) - {*silent}]
    return sorted(
        (target for target in targets if _plays(target.role, role)),
        key=lambda target: (target.role != "prefill", target.name),
    )


class Servers(NamedTuple):
    """A cluster's servers, by how they took a survey.

    Attributes:
        silent: They are connected to NATS, and did not answer.
        lost: They have gone in the last ten minutes, without saying so.
    """

    answering: list[fleet.Worker]
    silent: list[ServerName]
    lost: list[ServerName]


async def servers(courier: Courier, timeout_s: float) -> Servers:
    deadline = time.monotonic() + timeout_s
    described = descriptions(await courier.send(Address(None, agent=True), DESCRIBE, deadline))
    found = [each.server for each in described]
    unheard = {name for each in described for name in each.others} - _names(*found)
    silent = await courier.listening(list(unheard), deadline) or []
    return Servers(found, silent, [name for name in unheard if name not in silent])


def _plays(role: Serves, wanted: Serves | None) -> bool:
    """One that serves both is a prefill and a decode."""
    return wanted in (None, role) or role == "both"


def _names(*servers: fleet.Worker) -> set[ServerName]:
    return {ServerName(s.role, name) for s in servers for name in (s.name, *s.instances)}
