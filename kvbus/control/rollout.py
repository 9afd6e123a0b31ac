"""Rolls new weights through a fleet that is serving, one instance at a time.

A gateway pairs only equal versions. So the order must always leave a prefill and a decode of one
version, and a version's last decode must outlast its prefills, whose requests it has to finish.
One that serves is drained first, which also waits for the rooms that its ended requests still have.
"""

from __future__ import annotations

import asyncio
import re
from collections.abc import Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from kvbus import limits
from kvbus.control import census, steps
from kvbus.control.admission import DRAINED
from kvbus.control.census import Target
from kvbus.control.courier import Courier
from kvbus.control.steps import Outcome
from kvbus.control.weights_update import DAMAGED, next_version
from kvbus.messages import commands
from kvbus.messages.wire import sides


@dataclass(eq=False)
class State:
    """An instance as a rollout finds it."""

    target: Target
    version: str | None
    serving: bool
    drained: bool = False
    damaged: bool = False  # so the update will make it serve again


async def roll(
    courier: Courier, targets: list[Target], command: commands.UpdateWeights, timeout_s: float
) -> tuple[Outcome, str]:
    """Each step on each instance has `timeout_s`. It stops at the first failure."""
    states, refusal = await survey(courier, targets, command.version, timeout_s)
    if refusal:
        return refusal, "nothing was changed"
    version = version_for(states, command.version, command)
    command, total, waiting = replace(command, version=version), Outcome(), list(states)
    for state in order(states, version):
        outcome, note = await _update(courier, state, command, timeout_s)
        total += outcome
        waiting.remove(state)
        if not outcome.ok:
            untouched = f", and did not reach {', '.join(str(s.target) for s in waiting)}"
            return total, f"the update stopped at {state.target}{note}{untouched * bool(waiting)}"
    if strays := await _strays(courier, targets, version, timeout_s):
        return strays, f"the others have version {version!r}"
    drained = ", ".join(str(state.target) for state in states if state.drained)
    return total, drained and f"still drained: {drained}"


async def survey(
    courier: Courier, targets: list[Target], version: str | None, timeout_s: float
) -> tuple[list[State], Outcome | None]:
    """Each instance's state, and the reasons why the update must not begin, if there are any."""

    async def look(target: Target) -> State | Outcome:
        if server := target.server:
            damaged = DAMAGED in (server.reason or "")
            return State(target, server.weights_version, server.accepting, server.drained, damaged)
        asked = commands.Get(("weights_version",)), commands.Loads(("health",))
        got, loads = [await target.run(courier, query, timeout_s) for query in asked]
        if not (got.ok and loads.ok):
            return loads if got.ok else got
        reason = loads.answers[0].value["health"]["reason"] or ""
        return State(target, got.answers[0].value["weights_version"], not reason, DRAINED in reason)

    found = await asyncio.gather(*map(look, targets))
    states = [each for each in found if isinstance(each, State)]
    reasons = [each for each in found if isinstance(each, Outcome)]
    # Nothing shows that they got the same weights under that version, so they are not passed over.
    taken = f"the weights version is {version!r} already; new weights need another"
    reasons += [steps.failure(s.target, taken) for s in states if version and s.version == version]
    return states, sum(reasons, Outcome()) if reasons else None


def version_for(
    states: list[State], asked: str | None, command: commands.Command | None = None
) -> str:
    """The one that was asked for, or the one after the highest."""
    if asked is not None:
        return limits.name("version", asked)

    def natural(version: str) -> list[int | str]:
        parts = re.split(r"([0-9]+)", version)
        return [int(part) if index % 2 else part for index, part in enumerate(parts)]

    return next_version(max((state.version or "" for state in states), key=natural), command)


def order(states: list[State], version: str) -> Iterator[State]:
    """Both roles advance at the same pace, except where that would stop the fleet from serving."""

    def progress(state: State) -> tuple[bool, float, bool]:
        peers = [each for each in states if each.target.role == state.target.role]
        share = peers.index(state) / (len(peers) - 1) if len(peers) > 1 else 0.5
        return state.serving, share, state.target.role != "prefill"

    def can_go(state: State) -> bool:
        serving = (each for each in states if each.serving and each is not state)
        others = {(role, each.version) for each in serving for role in sides(each.target.role)}
        paired = any(("decode", v) in others for role, v in others if role == "prefill")
        last_decode = state.target.role != "prefill" and ("decode", state.version) not in others
        strands = last_decode and ("prefill", state.version) in others
        return not state.serving or (paired and not strands)

    waiting = sorted(states, key=progress)
    while waiting:
        waiting.remove(state := next(filter(can_go, waiting), waiting[0]))
        yield state
        state.version = version
        state.serving |= state.damaged and not state.drained


async def _update(
    courier: Courier, state: State, command: commands.UpdateWeights, timeout_s: float
) -> tuple[Outcome, str]:
    target = state.target
    if command.abort_running or not state.serving:
        return await target.run(courier, command, timeout_s), ""
    if (outcome := await target.run(courier, commands.Drain(), timeout_s)).ok:
        outcome = await target.run(courier, command, timeout_s)
    # Also after a failure: a late step runs first, and damaged weights make a server refuse this.
    resumed = await target.run(
        courier, commands.Resume(), timeout_s if outcome.ok else steps.UNDO_S
    )
    if resumed.ok:
        return outcome, ""
    return resumed if outcome.ok else outcome, ", which could not be resumed"


async def _strays(
    courier: Courier, updated: list[Target], version: str, timeout_s: float
) -> Outcome | None:
    """A failure for each instance that has started or restarted meanwhile, with other weights."""
    roles = {target.role for target in updated}
    targets = [each for each in await census.take(courier, None, timeout_s) if each.role in roles]
    states, unknown = await survey(courier, targets, None, timeout_s)
    strays = [
        steps.failure(s.target, f"its weights version is {s.version!r}, and not {version!r}")
        for s in states
        if s.version != version
    ]
    return sum(strays, unknown or Outcome()) if strays else unknown
