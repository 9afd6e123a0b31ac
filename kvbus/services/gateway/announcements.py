"""Keeps a gateway's pool in step with what the servers' agents announce on the bus."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Container

from kvbus.errors import printable
from kvbus.messages import fleet
from kvbus.messages.bus_client import BusClient
from kvbus.messages.codec import Malformed
from kvbus.services.gateway.pool import Member, Pool
from kvbus.services.serving.service import Service
from kvbus.services.serving.settings import GatewaySettings

log = logging.getLogger("kvbus")

_SWEEP_S = 0.5


class Announcements:
    """Adds the servers of these engines to the pool, or follows only those that it lists."""

    def __init__(self, pool: Pool, settings: GatewaySettings, engines: Container[str]) -> None:
        self.bus_client = BusClient(settings.access(), settings.cluster, "gateway")
        self._pool = pool
        self._listed = list(pool.members.values())
        self._engines = engines
        self._engine_key = settings.engine_api_key
        self._patience_s = max(settings.worker_timeout, 2 * _SWEEP_S)

    async def start(self, service: Service) -> None:
        bus_client = await service.stack.enter_async_context(self.bus_client)
        bus_client.bus.subscribe(bus_client.subjects.workers(), self._hear)
        await bus_client.settle()
        service.background(self._forget_the_silent())

    def _hear(self, data: bytes) -> None:
        try:
            server = fleet.decode(fleet.Worker, data)
        except Malformed:
            return
        if server.engine not in self._engines:
            return
        if self._listed:
            for listed in self._listed:
                if listed.is_at(server):
                    listed.follow(server)
        elif server.leaving:
            self._forget(server.id, "has left")
        else:
            if (member := self._pool.members.get(server.id)) is None:
                key = server.secret or self._engine_key
                member = Member(server.role, server.name, server.url, key=key)
                self._pool.members[server.id] = member
                log.info("%s has joined, with model %r", member, server.model)
            if member.announced and server.weights_version != member.weights_version:
                log.info(
                    "%s has weights version %s", member, printable(str(server.weights_version))
                )
            member.follow(server)

    async def _forget_the_silent(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_S)
            since = time.monotonic() - self._patience_s
            for key, member in list(self._pool.members.items()):
                if member.heard_at < since and self._listed:
                    member.announced = False  # its probes take over
                elif member.heard_at < since:
                    self._forget(key, "has fallen silent")

    def _forget(self, key: object, why: str) -> None:
        if member := self._pool.members.pop(key, None):
            log.info("%s %s", member, why)
