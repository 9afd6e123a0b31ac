"""Adds servers to a gateway's pool, and follows them, by what their agents announce on the bus."""

from __future__ import annotations

import asyncio
import itertools
import logging
from collections.abc import Container

from kvbus.errors import BusError, printable
from kvbus.messages import fleet
from kvbus.messages.bus_client import BusClient
from kvbus.messages.codec import Malformed
from kvbus.messages.wire import Role, sides
from kvbus.services.gateway.members import Member
from kvbus.services.gateway.pool import Pool
from kvbus.services.serving.service import Service
from kvbus.services.serving.settings import GatewaySettings

log = logging.getLogger("kvbus")

_REDIAL_S = 5.0


class Announcements:
    """Adds the servers of these engines to the pool, or follows only those that it lists."""

    def __init__(self, pool: Pool, settings: GatewaySettings, engines: Container[str]) -> None:
        self._bus_client = BusClient(settings.access(), settings.cluster, "gateway")
        self._pool = pool
        self._listed = list(pool.members.values())
        self._engines = engines
        self._engine_key = settings.engine_api_key
        self._joined = False

    @property
    def trouble(self) -> str | None:
        """Listed servers can be served with no bus, so it counts only once it has been reached."""
        return self._bus_client.trouble if self._joined else None

    async def start(self, service: Service) -> None:
        if self._listed:
            service.background(self._join_when_possible(service))
        else:
            await self._join(service)

    async def _join(self, service: Service) -> None:
        bus_client = await service.stack.enter_async_context(self._bus_client)
        bus_client.bus.subscribe(bus_client.subjects.workers(), self._hear)
        await bus_client.settle()
        self._joined = True

    async def _join_when_possible(self, service: Service) -> None:
        for attempt in itertools.count():
            try:
                await self._join(service)
                return
            except BusError as error:
                if attempt == 0:
                    log.warning("loads and weights versions are not followed for now: %s", error)
                if self._bus_client.denial:
                    return
            await asyncio.sleep(_REDIAL_S)

    def _hear(self, data: bytes) -> None:
        try:
            server = fleet.decode(fleet.Worker, data)
        except Malformed:
            return
        if server.engine not in self._engines:
            return
        for listed in self._listed:
            if listed.is_at(server):
                listed.follow(server)
        for role in () if self._listed else sides("both"):
            member, serves = self._pool.members.get((server.id, role)), role in sides(server.role)
            if serves and (member or not server.leaving):
                self._follow(member or self._add(server, role), server)
            elif member:  # it is forgotten once its requests have ended
                member.leaving, member.refusal = True, f"it now serves as {server.role}"

    def _follow(self, member: Member, server: fleet.Worker) -> None:
        if member.announced and server.weights_version != member.weights_version:
            log.info("%s has weights version %s", member, printable(str(server.weights_version)))
        member.follow(server)

    def _add(self, server: fleet.Worker, role: Role) -> Member:
        for earlier in self._pool.of_role(role):
            if earlier.url == server.url:  # whose probes would now reach its successor
                earlier.leaving, earlier.refusal = True, "it has restarted"
        key = server.secret or self._engine_key
        member = Member(role, server.name, server.url, key, server.engine)
        # Or it would draw every request until it had caught up.
        member.share = min((m.share for m in self._pool.of_role(role)), default=0.0)
        self._pool.members[server.id, role] = member
        log.info("%s has joined, with model %r", member, server.model)
        return member
