"""Runs one command on every instance of a cluster, or of a role."""

from __future__ import annotations

import asyncio
import dataclasses
import secrets
from collections.abc import Awaitable, Callable
from typing import Any

from msgspec.structs import replace

from kvbus.control import census, results, rollout, steps
from kvbus.control.census import Target
from kvbus.control.courier import Courier
from kvbus.control.results import Result
from kvbus.control.steps import Outcome
from kvbus.errors import UsageError
from kvbus.messages import arguments, commands
from kvbus.messages.commands import Command, name_of
from kvbus.messages.fleet import Order
from kvbus.messages.wire import Serves

_FOR_ONE_INSTANCE = {
    "init-weights-group": "each needs its own rank_offset",
    "send-weights": "it has one source",
}


async def run(courier: Courier, role: Serves | None, order: Order, timeout_s: float) -> Result:
    if why := _FOR_ONE_INSTANCE.get(order.command):
        raise UsageError(f"{order.command} goes to one instance at a time, because {why}")
    kind = _KINDS.get(order.command)
    command = kind and arguments.build(kind, order)
    targets = await census.take(courier, role, timeout_s)
    if not targets:
        return results.merge([], courier.nobody(None, role))
    if kind is None:
        return (await _at_once(courier, targets, order, timeout_s)).result("")
    if silent := [steps.agent_name(each.role, each.name) for each in targets if each.silent]:
        return _noted(Outcome(silent=silent), "nothing was changed")
    return _noted(*await _PLANS[kind](courier, targets, command, timeout_s))


async def _each(
    courier: Courier, targets: list[Target], what: Command | Order, timeout_s: float
) -> dict[Target, Outcome]:
    outcomes = await asyncio.gather(*(target.run(courier, what, timeout_s) for target in targets))
    return dict(zip(targets, outcomes, strict=True))


async def _at_once(
    courier: Courier, targets: list[Target], what: Command | Order, timeout_s: float
) -> Outcome:
    return sum((await _each(courier, targets, what, timeout_s)).values(), Outcome())


async def _undo(courier: Courier, outcomes: dict[Target, Outcome], undo: Command) -> str:
    """Undo a command wherever it has succeeded, or may yet: this queues behind a late one."""
    took = [
        target
        for target, outcome in outcomes.items()
        if outcome.result("").silent or any(answer.ok for answer in outcome.answers)
    ]
    undone = await _each(courier, took, undo, steps.UNDO_S)
    if unsure := ", ".join(str(target) for target in took if not undone[target].ok):
        return f"it was undone, but perhaps not on {unsure}"
    return "it was undone" if took else ""


def _noted(outcome: Outcome, note: str) -> Result:
    result = outcome.result("")
    return dataclasses.replace(result, message="; ".join(filter(None, (result.message, note))))


# ---- Commands that must end the same everywhere. Each gives its outcome, and a last word. ----


async def _load_lora(
    courier: Courier, targets: list[Target], command: commands.LoadLora, timeout_s: float
) -> tuple[Outcome, str]:
    """If any server fails, or their folders differ, unload it from those that did not have it."""
    outcomes = await _each(courier, targets, command, timeout_s)
    if (total := sum(outcomes.values(), Outcome())).ok:
        now = await asyncio.gather(*(target.again(courier, steps.UNDO_S) for target in targets))
        digests = {t: t.server.loras.get(command.name) for t in now if t.server}
        if len(set(digests.values())) <= 1:
            return total, ""
        differing = [steps.failure(t, f"its copy's digest is {d}") for t, d in digests.items()]
        total = sum(differing, Outcome())
    new = {t: outcomes[t] for t in targets if not (t.server and command.name in t.server.loras)}
    return total, await _undo(courier, new, commands.UnloadLora(command.name))


async def _unload_lora(
    courier: Courier, targets: list[Target], command: commands.UnloadLora, timeout_s: float
) -> tuple[Outcome, str]:
    having = [t for t in targets if not t.server or command.name in t.server.loras]
    return await _at_once(courier, having or targets, command, timeout_s), ""


async def _open_session(
    courier: Courier, targets: list[Target], command: commands.OpenSession, timeout_s: float
) -> tuple[Outcome, str]:
    session = command.id or secrets.token_hex(16)
    outcomes = await _each(courier, targets, replace(command, id=session), timeout_s)
    total = sum(outcomes.values(), Outcome())
    return total, "" if total.ok else await _undo(courier, outcomes, commands.CloseSession(session))


async def _update_at_once(
    courier: Courier, targets: list[Target], command: Any, timeout_s: float
) -> tuple[Outcome, str]:
    """A trainer broadcasts to its whole group together, so these updates can't roll."""
    states, refusal = await rollout.survey(courier, targets, command.version, timeout_s)
    if refusal:
        return refusal, "nothing was changed"
    command = replace(command, version=rollout.version_for(states, command.version))
    return await _at_once(courier, targets, command, timeout_s), ""


_PLANS: dict[
    type[Command], Callable[[Courier, list[Target], Any, float], Awaitable[tuple[Outcome, str]]]
] = {
    commands.LoadLora: _load_lora,
    commands.UnloadLora: _unload_lora,
    commands.OpenSession: _open_session,
    commands.UpdateWeights: rollout.roll,
    commands.UpdateWeightsFromGroup: _update_at_once,
    commands.UpdateWeightsFromIpc: _update_at_once,
}
_KINDS = {name_of(kind): kind for kind in _PLANS}
