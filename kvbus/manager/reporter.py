"""Gets a rank's metrics out: over the bus, on a port of its own, or into its host's registries."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, start_http_server

from kvbus.errors import KVBusError, describe
from kvbus.messages import fleet
from kvbus.messages.bus import Bus
from kvbus.observability import exposition

if TYPE_CHECKING:
    from kvbus.manager.actor import Actor


class Reporter:
    """Lives on the actor's thread."""

    def __init__(self, actor: Actor, bus: Bus, host: str) -> None:
        self._actor = actor
        self._bus = bus
        self._timer: asyncio.TimerHandle | None = None
        self._server = None
        if (port := actor.settings.rank_metrics_port) is not None:
            port += actor.rank.position.index
            registry = CollectorRegistry()
            try:
                self._server, _ = start_http_server(port, host, registry)
            except (OSError, OverflowError) as error:
                raise KVBusError(f"can't serve metrics on port {port}: {describe(error)}") from None
            exposition.join(registry, actor.vitals.report)

    def report(self, *, last: bool = False) -> None:
        """Publish now, and then at each interval."""
        actor = self._actor
        if self._timer:
            self._timer.cancel()
        if interval_s := actor.settings.metrics_interval:
            subject = actor.node.subjects.metrics(actor.rank.incarnation)
            self._bus.publish(subject, fleet.encode(actor.vitals.report(last=last)))
            if not last:
                self._timer = asyncio.get_running_loop().call_later(interval_s, self.report)

    def close(self) -> None:
        exposition.leave(self._actor.vitals.report)
        if self._server:
            self._server.shutdown()
            self._server.server_close()
