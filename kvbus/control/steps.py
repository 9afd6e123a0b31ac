"""Runs one command on one instance: in steps, between its server's agent and its ranks.

The agent does the engine's part and the ranks do kvbus's. An instance with no agent gets the
whole command at its ranks, whose `on_command` handlers then stand in for the agent.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Protocol, get_args

from msgspec.structs import replace

from kvbus.config.settings import Settings
from kvbus.control import results
from kvbus.control.courier import Courier
from kvbus.control.pending_command import Address, PendingCommand
from kvbus.control.results import Result
from kvbus.control.server import NEW_RANKS
from kvbus.errors import UsageError, hint
from kvbus.messages import arguments, commands, fleet
from kvbus.messages.commands import Command, name_of
from kvbus.messages.fleet import Answer, Order
from kvbus.messages.wire import Serves
from kvbus.protocol.pairing import instance_name

# Undoing a step gets this long, even after the command's own time has run out.
UNDO_S = 10.0
_RANK_SECTIONS = {"health", "rooms", "traffic", "reuse", "peers"}
_RANK_SETTINGS = set(Settings.__dataclass_fields__)


class _Named(Protocol):
    @property
    def role(self) -> Serves: ...
    @property
    def name(self) -> str: ...


@dataclass
class Outcome:
    """The answers to one command so far, and the names of those that gave none."""

    answers: list[Answer] = field(default_factory=list)
    silent: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return self.result("").ok

    def result(self, nobody: str) -> Result:
        return results.merge(self.answers, nobody, self.silent)

    def __add__(self, other: Outcome) -> Outcome:
        return Outcome(self.answers + other.answers, self.silent + other.silent)


async def run(courier: Courier, name: str, order: Order, deadline: float) -> Result:
    outcome = await on_instance(courier, name, None, order, deadline)
    return outcome.result(courier.nobody(name))


async def on_instance(
    courier: Courier, name: str, role: Serves | None, order: Order, deadline: float
) -> Outcome:
    """Run an order on whatever has this name: a server, ranks with no agent, or one of each."""
    # Half of the time, which leaves the rest for the ranks of a server whose front end is frozen.
    servers, silent = await courier.find(name, role, (time.monotonic() + deadline) / 2)
    jobs = [on_server(courier, server, order, deadline) for server in servers]
    kind = _KINDS.get(order.command)
    ranks_alone = kind is None or _PLANS[kind] in (_regardless, _gather)
    taken = {each.role for each in (*servers, *(() if ranks_alone else silent))}
    if not taken:
        agents = tuple(each.role for each in silent)
        jobs.append(_to_ranks(courier, name, role, replace(order, agents=agents), deadline))
    elif role is None and kind is not commands.SetRole:  # whose new seat would pass for a namesake
        jobs.append(_to_namesakes(courier, name, taken, order, deadline))
    unheard = [agent_name(each.role, each.name) for each in silent if kind]
    return sum(await asyncio.gather(*jobs), Outcome(silent=unheard))


async def on_server(
    courier: Courier, server: fleet.Worker, order: Order, deadline: float
) -> Outcome:
    steps = _Steps(courier, server, deadline)
    if (kind := _KINDS.get(order.command)) is None:
        return await steps.ranks(order)
    try:
        command = arguments.build(kind, order)
    except UsageError as error:
        return failure(server, str(error))
    return await _PLANS[kind](steps, command)


def agent_name(role: str, name: str) -> str:
    return f"the server of {instance_name(role, name)}"


def failure(of: _Named, message: str) -> Outcome:
    """A failure that the client has found by itself, as if that server had answered with it."""
    return Outcome([Answer(results.server_id(of.role, of.name, 0), False, message)])


class _Steps:
    """The two kinds of step, on one server."""

    def __init__(self, courier: Courier, server: fleet.Worker, deadline: float) -> None:
        self.courier = courier
        self.server = server
        self.deadline = deadline

    def undoing(self) -> _Steps:
        return _Steps(self.courier, self.server, time.monotonic() + UNDO_S)

    async def agent(self, command: Command) -> Outcome:
        role, name = self.server.role, self.server.name
        to, order = Address(name, role, agent=True), arguments.order_for(command)
        return _outcome(await self.courier.send(to, order, self.deadline), agent_name(role, name))

    async def ranks(self, what: Command | Order) -> Outcome:
        role = self.server.role
        order = what if isinstance(what, Order) else arguments.order_for(what)
        order = replace(order, role=role, agents=(role,))

        async def send(name: str) -> Outcome:
            pending = await self.courier.send(Address(name, role), order, self.deadline)
            return _outcome(pending, instance_name(role, name))

        return sum(await asyncio.gather(*map(send, self.server.instances)), Outcome())


async def _to_ranks(
    courier: Courier, name: str, role: Serves | None, order: Order, deadline: float
) -> Outcome:
    if order.command == name_of(commands.SetRole) and (
        clash := await _clash(courier, name, deadline)
    ):
        return clash
    pending = await courier.send(Address(name, role), replace(order, role=role), deadline)
    return _outcome(pending, instance_name(role, name) if role else None)


async def _clash(courier: Courier, name: str, deadline: float) -> Outcome | None:
    """Each rank checks only its own seat, so beside a smaller namesake some would switch."""
    pending = await courier.send(Address(name), arguments.order_for(commands.Glance()), deadline)
    roles = {answer.rank.role for answer in pending.answers.values()}
    if len(roles) < 2 or not pending.result("").ok:
        return None
    reason = "a prefill and a decode share this name, so neither can switch its role"
    return Outcome([Answer(results.server_id(role, name, 0), False, reason) for role in roles])


async def _to_namesakes(
    courier: Courier, name: str, taken: set[Serves], order: Order, deadline: float
) -> Outcome:
    """Ranks of the other role may share a server's name, and have no agent."""
    roles = await courier.other_roles(name, taken, deadline)
    return sum([await _to_ranks(courier, name, role, order, deadline) for role in roles], Outcome())


def _outcome(pending: PendingCommand, expected: str | None) -> Outcome:
    silent = pending.others()
    if expected and not pending.answers:
        silent = [expected]
    return Outcome(list(pending.answers.values()), silent)


def _fold(agent: Outcome, ranks: Outcome) -> Outcome:
    """Put the agent's answer into the first rank's, so a Result has one reply for each rank."""
    done = [answer for answer in ranks.answers if answer.ok is not None]
    if not (done and agent.answers and (said := agent.answers[0]).ok is not None):
        return agent + ranks
    first = min(done, key=lambda a: (a.value is None, a.rank.instance, a.rank.position.index))
    value = first.value if said.value is None else said.value
    if isinstance(said.value, dict) and isinstance(first.value, dict):
        value = {**said.value, **first.value}
    message = ", ".join(dict.fromkeys(filter(None, (first.message, said.message))))
    folded = Answer(first.rank, first.ok and said.ok, message, value)
    answers = [folded if answer is first else answer for answer in ranks.answers]
    return Outcome(answers, agent.silent + ranks.silent)


# ---- The plans ----


async def _agent_only(steps: _Steps, command: Command) -> Outcome:
    return await steps.agent(command)


async def _agent_first(steps: _Steps, command: Command) -> Outcome:
    """A drain refuses rooms last, because vLLM's prefill opens one only as a request ends."""
    agent = await steps.agent(command)
    return _fold(agent, await steps.ranks(command)) if agent.ok else agent


async def _ranks_first(steps: _Steps, command: Command) -> Outcome:
    ranks = await steps.ranks(command)
    # Even if a rank objects: memory that is still released must not leave the server drained too.
    return ranks if ranks.silent else _fold(await steps.agent(command), ranks)


async def _regardless(steps: _Steps, command: Command) -> Outcome:
    """For what must take effect wherever it can."""
    ranks = await steps.ranks(command)
    return _fold(await steps.agent(command), ranks)


async def _set_role(steps: _Steps, command: commands.SetRole) -> Outcome:
    """Ranks go first, because they know whether they can, and whether the name is free."""
    if NEW_RANKS in steps.server.features:
        return await steps.agent(command)
    # The order names no role, so that sending it again finishes a switch that was cut short.
    order = replace(arguments.order_for(command), agents=get_args(Serves))
    jobs = (
        _to_ranks(steps.courier, n, None, order, steps.deadline) for n in steps.server.instances
    )
    ranks = sum(await asyncio.gather(*jobs), Outcome())
    return _fold(await steps.agent(command), ranks) if ranks.ok else ranks


async def _gather(steps: _Steps, query: commands.Loads | commands.Get) -> Outcome:
    """Take the wanted sections or settings from the agent, and ask the ranks for the others."""
    if isinstance(query, commands.Loads):
        what, wanted, of_ranks = "section", query.sections, _RANK_SECTIONS
    else:
        what, wanted, of_ranks = "setting", query.names, _RANK_SETTINGS
    if not wanted:
        return _fold(*await asyncio.gather(steps.agent(query), steps.ranks(query)))
    if of_ranks.issuperset(wanted):
        return await steps.ranks(query)
    if isinstance(query, commands.Loads) and query.dp_rank is not None:
        ranks = await steps.ranks(replace(query, sections=("health",)))  # which know their number
        if not ranks.ok and len(steps.server.instances) == 1:
            return ranks
    if not (agent := await steps.agent(query)).ok:
        return agent
    known = of_ranks.union(agent.answers[0].value)
    for name in wanted:
        if name not in known:
            return failure(steps.server, f"there is no {what} {name!r}{hint(name, known)}")
    values = {name: value for name, value in agent.answers[0].value.items() if name in wanted}
    agent = Outcome([replace(agent.answers[0], value=values)])
    if not (rest := tuple(name for name in wanted if name not in values)):
        return agent
    return _fold(agent, await steps.ranks(replace(query, **{query.__struct_fields__[0]: rest})))


async def _release_memory(steps: _Steps, command: commands.ReleaseMemory) -> Outcome:
    """The engine frees its pool last, once no rank reads it and none has refused."""
    if not commands.covers_pool(command.tags):
        return await steps.agent(command)
    outcome = await steps.agent(commands.PrepareRelease())
    if outcome.ok and (outcome := await steps.ranks(command)).ok:
        agent = await steps.agent(command)
        if agent.ok or agent.result("").silent:  # a late engine may yet free it
            return _fold(agent, outcome)
        outcome = agent
    undo = steps.undoing()
    if (await undo.agent(commands.PrepareRelease(undo=True))).ok:
        await undo.ranks(commands.ResumeMemory())
    return outcome


async def _resume_memory(steps: _Steps, command: commands.ResumeMemory) -> Outcome:
    """Ranks have a part only in the pool, and an engine may have closed them while it has none."""
    plan = _agent_first if commands.covers_pool(command.tags) else _agent_only
    return await plan(steps, command)


async def _start_profile(steps: _Steps, command: commands.StartProfile) -> Outcome:
    if not (agent := await steps.agent(command)).ok:
        return agent
    ranks = await steps.ranks(command)
    if not ranks.ok and set(commands.given(command)) & set(commands.TORCH_PROFILER):
        await steps.undoing().agent(commands.StopProfile())
        return ranks
    return _fold(agent, ranks)


async def _send_weights(steps: _Steps, command: commands.SendWeights) -> Outcome:
    """This server offers its weights on the data plane, and the other one updates from there."""
    courier, server = steps.courier, steps.server
    targets, silent = await courier.find(command.to, None, steps.deadline)
    targets = [target for target in targets if target.id != server.id]
    if silent:
        return Outcome(silent=[agent_name(each.role, each.name) for each in silent])
    if not targets:
        return failure(server, f"there is no other server {command.to!r} to send weights to")
    if not (offered := await steps.agent(commands.OfferWeights())).ok:
        return offered
    offer = offered.answers[0].value
    take = commands.TakeWeights(offer["source"], offer["version"], command.abort_running)
    try:
        taken = [await _Steps(courier, to, steps.deadline).agent(take) for to in targets]
    finally:
        await steps.undoing().agent(commands.WithdrawWeights(offer["source"]))
    return sum(taken, Outcome())


_PLANS: dict[type[Command], Callable[[_Steps, Any], Awaitable[Outcome]]] = {
    **dict.fromkeys(commands.FOR_SERVERS, _agent_only),
    commands.Loads: _gather,
    commands.Get: _gather,
    commands.Set: _agent_first,
    commands.SetRole: _set_role,
    commands.Drain: _agent_first,
    commands.Resume: _ranks_first,
    commands.Abort: _regardless,
    commands.Flush: _agent_first,
    commands.SlowDown: _agent_first,
    commands.StartProfile: _start_profile,
    commands.StopProfile: _regardless,
    commands.ReleaseMemory: _release_memory,
    commands.ResumeMemory: _resume_memory,
    commands.SendWeights: _send_weights,
}
_KINDS = {name_of(kind): kind for kind in _PLANS}
