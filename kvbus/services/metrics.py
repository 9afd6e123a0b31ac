"""`kvbus serve metrics`: one /metrics for a whole cluster."""

from __future__ import annotations

import asyncio

from prometheus_client import Gauge
from prometheus_client.exposition import choose_encoder

from kvbus.messages.bus_client import BusClient
from kvbus.observability.cluster import Cluster
from kvbus.observability.servers import Servers
from kvbus.services.serving.service import Service
from kvbus.services.serving.settings import MetricsSettings


class MetricsService(Service):
    """Hears every rank's and every server's reports on the bus, and serves them to Prometheus."""

    def __init__(self, settings: MetricsSettings) -> None:
        super().__init__(settings)
        self._bus_client = BusClient(settings.access(), settings.cluster, "metrics")
        self._cluster = Cluster(settings.series_expiry, sum_ranks=settings.sum_ranks)
        self._servers = Servers(settings.series_expiry)
        self.registry.register(self._cluster)
        self.registry.register(self._servers)
        meaning = "1 while the metrics service can hear NATS."
        self._connected = Gauge("kvbus_metrics_bus_up", meaning, registry=self.registry)
        self._connected.set_function(lambda: self._bus_client.trouble is None)

    async def start(self) -> None:
        bus_client = await self.stack.enter_async_context(self._bus_client)
        bus_client.bus.subscribe(bus_client.subjects.metrics(), self._cluster.hear)
        bus_client.bus.subscribe(bus_client.subjects.server_reports(), self._servers.hear)
        await bus_client.settle()
        self.background(self._forget_departed())

    def trouble(self) -> str | None:
        return self._bus_client.trouble

    def render_metrics(self, accept: str) -> tuple[bytes, str]:
        """What the registry holds, by the cluster's faster writer, and so always as plain text."""
        encode, content_type = choose_encoder("text/plain")
        return self._cluster.text() + encode(self._servers) + encode(self._connected), content_type

    async def _forget_departed(self) -> None:
        while True:
            await asyncio.sleep(0.5)
            self._cluster.forget_departed()
            self._servers.forget_departed()
