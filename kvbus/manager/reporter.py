"""Gets a rank's metrics out: over the bus, on a port of its own, or into its host's registries."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING

from kvbus import forks
from kvbus.errors import KVBusError, describe
from kvbus.manager import health
from kvbus.manager.recorder import Recorder
from kvbus.manager.snapshot import Snapshot
from kvbus.messages import fleet
from kvbus.messages.bus import Bus
from kvbus.messages.subjects import Subjects

# prometheus_client is imported only when it is used. It reads its multiprocess folder as it is
# imported, and a host such as SGLang sets that after it has loaded its plugins.
if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry


class Reporter:
    """Makes a rank's metrics reports. Only `report` and `join` may be called off the actor."""

    def __init__(
        self, snapshot: Callable[[], Snapshot], recorder: Recorder, bus: Bus, host: str
    ) -> None:
        self._snapshot = snapshot
        self._recorder = recorder
        self._bus = bus
        self._numbers = itertools.count()
        self._timer: asyncio.TimerHandle | None = None
        self._leave: Callable[[], None] = lambda: None
        self._server = None
        if (port := snapshot().settings.rank_metrics_port) is not None:
            from prometheus_client import CollectorRegistry, start_http_server

            port += snapshot().rank.id.position.index
            registry = CollectorRegistry()
            try:
                self._server, _ = start_http_server(port, host, registry)
            except (OSError, OverflowError) as error:
                raise KVBusError(f"can't serve metrics on port {port}: {describe(error)}") from None
            forks.private(self._server)
            self.join(registry)

    def report(self, *, last: bool = False) -> fleet.Report:
        snapshot = self._snapshot()
        series = (*self._recorder.series(), *health.series(snapshot))
        interval_s = snapshot.settings.metrics_interval
        return fleet.Report(snapshot.rank.id, next(self._numbers), interval_s, series, last)

    def join(self, registry: CollectorRegistry | None) -> None:
        from prometheus_client import REGISTRY

        from kvbus.observability import exposition

        exposition.join(registry or REGISTRY, self.report)
        self._leave = lambda: exposition.leave(self.report)

    def publish(self, *, last: bool = False) -> None:
        """Put a report on the bus now, and then at each interval."""
        if self._timer:
            self._timer.cancel()
        settings = self._snapshot().settings
        if interval_s := settings.metrics_interval:
            report = self.report(last=last)
            subject = Subjects(settings.cluster).metrics(report.rank.incarnation)
            self._bus.publish(subject, fleet.encode(report))
            if not last:
                self._timer = asyncio.get_running_loop().call_later(interval_s, self.publish)

    def close(self) -> None:
        self._leave()
        if self._server:
            self._server.shutdown()
            self._server.server_close()
