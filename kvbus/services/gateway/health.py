"""Notices a server that has stopped answering, and ends the waits for it.

An announcement is the usual sign of life. A server is probed over HTTP only while it sends none,
or after a call to it has failed. So NATS's absence cuts no running request, and a healthy fleet's
logs hold no probes.
"""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Iterable, Mapping

from kvbus.errors import printable
from kvbus.services.gateway.backend import Backend
from kvbus.services.gateway.members import Member, ServerRefusal, Wait
from kvbus.services.gateway.pool import Pool
from kvbus.services.serving.jobs import Refusal

log = logging.getLogger("kvbus")

_TICK_S = 0.05
_QUIET_S = 0.75  # three announcements
_REFUSING_S = 1.0  # between probes of a server that takes no requests
_UNREACHABLE_S = 0.5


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
                await asyncio.sleep(_TICK_S)
        finally:
            for probe in self._probes.values():
                probe.cancel()

    def _check(self, key: object, member: Member) -> None:
        now = time.monotonic()
        if (probe := self._probes.get(member)) and probe.done():
            self._probes.pop(member).result()
        unannounced_s = now - member.announced_at
        gone = member.leaving or unannounced_s > self._patience_s
        if gone and member.listed:
            member.announced &= unannounced_s <= _QUIET_S  # its probes take over
        elif gone and not (member.ours or member.waits):
            return self._forget(key, member)
        elif gone:
            member.refusal = member.refusal or "it has stopped announcing itself"

        if member.stalled_s > self._patience_s and self._has_stand_in(member):
            how = f"its engine has not answered for {member.stalled_s:.0f} s"
            refusal = ServerRefusal(member, 503, "server_lost", f"the gateway lost {member}: {how}")
            member.refusal = how
            _give_up(member, (wait for wait in member.waits if not wait.heard_at), refusal)

        unknown = member.cards is None and not member.refusal
        wanted = unknown or member.unreachable or unannounced_s > _QUIET_S
        if wanted and now >= member.probe_due_at and member not in self._probes:
            self._probes[member] = asyncio.ensure_future(self._ask(member))
        if self._said.get(member) != member.trouble:
            self._said[member] = member.trouble
            log.info("%s: %s", member, printable(member.trouble or "it takes requests"))
        return None

    async def _ask(self, member: Member) -> None:
        member.probed_since = began = time.monotonic()
        # If the gateway itself has stalled, the server still gets a moment.
        timeout_s = max(member.heard_at + self._patience_s - began, _UNREACHABLE_S)
        try:
            refusal = await asyncio.wait_for(self._backends[member.engine].probe(member), timeout_s)
        except (ServerRefusal, asyncio.TimeoutError) as error:
            if not isinstance(error, ServerRefusal):
                if member.heard_at > began:  # it is only slow
                    return
                error = member.lost(f"it has been silent for {self._patience_s:g} s")
            member.probe_due_at = time.monotonic() + _UNREACHABLE_S
            if time.monotonic() - member.heard_at >= self._patience_s:
                _give_up(member, member.waits, error)
        except Refusal:  # the gateway's own trouble says nothing of the server
            member.heard_at = time.monotonic()
            member.probe_due_at = member.heard_at + _UNREACHABLE_S
        else:
            member.unreachable = None
            if member.listed and began - member.announced_at > _QUIET_S:
                member.refusal, member.stalled_s = refusal, 0.0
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


def _give_up(member: Member, waits: Iterable[Wait], refusal: ServerRefusal) -> None:
    for wait in list(waits):
        member.waits.discard(wait)
        wait.give_up(refusal)
