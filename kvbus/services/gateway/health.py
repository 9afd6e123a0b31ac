"""Notices a server that has stopped answering, and ends the waits for it.

An announcement is the usual sign of life. A server is probed over HTTP only while it sends none,
after a call to it has failed, or when requests have long heard nothing from it. So NATS's absence
cuts no running request, and a healthy fleet's logs hold few probes.
"""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Mapping

from kvbus.errors import printable
from kvbus.services.gateway.backend import Backend
from kvbus.services.gateway.members import Member, ServerRefusal
from kvbus.services.gateway.pool import Pool
from kvbus.services.serving.jobs import Refusal

log = logging.getLogger("kvbus")

_TICK_S = 0.05
_QUIET_S = 0.75  # three announcements
_REFUSING_S = 1.0  # between probes of a server that takes no requests
_UNREACHABLE_S = 0.5
_STUCK_S = 300.0  # longer than any step, even one that compiles kernels


class Health:
    """Watches the pool's members. One that is silent for `patience_s` is lost."""

    def __init__(self, pool: Pool, backends: Mapping[str, Backend], patience_s: float) -> None:
        self._pool = pool
        self._backends = backends
        self._patience_s = max(patience_s, _QUIET_S + _UNREACHABLE_S)
        self._probes: dict[Member, asyncio.Task[None]] = {}
        self._said: dict[Member, str | None] = {}

    async def watch(self) -> None:
        try:
            while True:
                for key, member in list(self._pool.members.items()):
                    self._check(key, member)
                slept_at = time.monotonic()
                await asyncio.sleep(_TICK_S)
                if time.monotonic() - slept_at > _QUIET_S:  # first hear what came meanwhile
                    await asyncio.sleep(_QUIET_S)
        finally:
            for probe in self._probes.values():
                probe.cancel()

    def _check(self, key: object, member: Member) -> None:
        if (probe := self._probes.get(member)) and probe.done():
            self._probes.pop(member).result()
        unannounced_s = time.monotonic() - member.announced_at
        gone = member.leaving or unannounced_s > self._patience_s
        if gone and not (member.listed or member.ours or member.waits):
            self._forget(key, member)
            return
        if gone and not member.listed:
            member.refusal = member.refusal or "it has stopped announcing itself"
        elif gone and unannounced_s > _QUIET_S:  # its probes take over
            member.announced, member.others, member.stalled_s = False, 0, 0.0
        self._check_engine(member)
        if member not in self._probes and self._needs_probe(member):
            self._probes[member] = asyncio.ensure_future(self._ask(member))
        if self._said.get(member) != member.trouble:
            self._said[member] = member.trouble
            log.info("%s: %s", member, printable(member.trouble or "it takes requests"))

    def _check_engine(self, member: Member) -> None:
        how = "its engine does not answer"
        stalled = member.stalled_s > self._patience_s and self._has_stand_in(member)
        member.stall = how if stalled else None
        if member.stalled_s > max(_STUCK_S, self._patience_s):
            _give_up(member, ServerRefusal(member, 503, "server_lost", f"{member}: {how}"))
        elif stalled:
            refusal = ServerRefusal(member, 503, "stalled", f"{member}: {how}")
            for wait in [wait for wait in member.waits if wait.kind != "kv"]:
                wait.give_up(refusal)  # which it may decline

    def _needs_probe(self, member: Member) -> bool:
        now = time.monotonic()
        if now < member.probe_due_at:
            return False
        if member.unreachable or now - member.announced_at > _QUIET_S:
            return True
        unknown = member.cards is None and not member.refusal
        return unknown or now - member.silent_since > self._patience_s / 2

    async def _ask(self, member: Member) -> None:
        member.probed_since = began = time.monotonic()
        lost_at = max(member.silent_since + self._patience_s, began + _UNREACHABLE_S)
        try:
            probe = self._backends[member.engine].probe(member)
            refusal = await asyncio.wait_for(probe, lost_at - began)
        except (ServerRefusal, asyncio.TimeoutError) as error:
            if not isinstance(error, ServerRefusal):
                stalled_here = time.monotonic() > lost_at + _QUIET_S
                if member.heard_at > began or stalled_here:  # it may be only slow
                    return
                error = member.lost(f"it has been silent for {self._patience_s:g} s")
            member.probe_due_at = time.monotonic() + _UNREACHABLE_S
            if time.monotonic() - member.silent_since >= self._patience_s:
                _give_up(member, error)
        except Refusal:  # the gateway's own trouble says nothing of the server
            member.heard_at = time.monotonic()
            member.probe_due_at = member.heard_at + _UNREACHABLE_S
        else:
            member.unreachable = None
            if member.listed and began - member.announced_at > _QUIET_S:
                member.refusal = refusal
            pause_s = self._patience_s / 2
            member.probe_due_at = began + (min(_REFUSING_S, pause_s) if refusal else pause_s)
        finally:
            member.probed_since = None

    def _has_stand_in(self, member: Member) -> bool:
        """A long step looks like a stall, so with no other server it is better to wait."""
        others = (other for other in self._pool.of_role(member.role) if other is not member)
        return any(
            not other.trouble and not other.stalled_s and set(other.models) & set(member.models)
            for other in others
        )

    def _forget(self, key: object, member: Member) -> None:
        self._pool.remove(key)
        self._said.pop(member, None)
        if probe := self._probes.pop(member, None):
            probe.cancel()
        log.info("%s %s", member, "has left" if member.leaving else "has fallen silent")


def _give_up(member: Member, refusal: ServerRefusal) -> None:
    while member.waits:
        member.waits.pop().give_up(refusal)
