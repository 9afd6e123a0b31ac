"""Gets a rank's metrics out: over the bus, on a port of its own, or into its host's registries."""

from __future__ import annotations

import asyncio
import itertools
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec.structs import replace

from kvbus import forks
from kvbus.errors import KVBusError, describe
from kvbus.manager import health
from kvbus.manager.recorder import Recorder
from kvbus.manager.snapshot import Snapshot
from kvbus.messages import fleet
from kvbus.messages.bus import Bus
from kvbus.messages.subjects import Subjects
from kvbus.messages.wire import Role, sides

# prometheus_client is imported only when it is used. It reads its multiprocess folder as it is
# imported, and a host such as SGLang sets that after it has loaded its plugins.
if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry


class Reporter:
    """Makes a rank's metrics reports. Only `reports` and `join` may be called off the actor."""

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
        self._earlier: dict[Role, list[fleet.Series]] = {}  # the counters at its last switch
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

    def reports(self, *, last: bool = False) -> list[fleet.Report]:
        """One for each role that the rank serves or has served.

        So `role` on a hand-off's series says which way it went, whatever the rank is now. Gauges go
        with the roles that it serves, and other counters rise under the first of those.
        """
        snapshot, (series, reuses) = self._snapshot(), self._recorder.series()
        rank, interval_s = snapshot.rank, snapshot.settings.metrics_interval
        for side, counters in self._by_role(snapshot, reuses).items():
            series[side] += counters
        for side in sides(rank.id.role):
            series[side] += health.gauges(snapshot, side)
        ids = {
            side: replace(rank.id, role=side, incarnation=rank.incarnations[side])
            for side in series
        }
        number = next(self._numbers)
        return [fleet.Report(ids[side], number, interval_s, (*series[side],), last) for side in ids]

    def leave_role(self) -> None:
        """Call it before the rank takes another."""
        self._earlier = self._by_role(self._snapshot(), self._recorder.series()[1])

    def join(self, registry: CollectorRegistry | None) -> None:
        from prometheus_client import REGISTRY

        from kvbus.observability import exposition

        exposition.join(registry or REGISTRY, self.reports)
        self._leave = lambda: exposition.leave(self.reports)

    def publish(self, *, last: bool = False) -> None:
        """Put the reports on the bus now, and then at each interval."""
        if self._timer:
            self._timer.cancel()
        settings = self._snapshot().settings
        if interval_s := settings.metrics_interval:
            for report in self.reports(last=last):
                subject = Subjects(settings.cluster).metrics(report.rank.incarnation)
                self._bus.publish(subject, fleet.encode(report))
            if not last:
                self._timer = asyncio.get_running_loop().call_later(interval_s, self.publish)

    def close(self) -> None:
        self._leave()
        if self._server:
            self._server.shutdown()
            self._server.server_close()

    def _by_role(
        self, snapshot: Snapshot, reuses: list[fleet.Series]
    ) -> dict[Role, list[fleet.Series]]:
        """Each role keeps what was counted while the rank served it, so that no series falls."""
        now = sides(snapshot.rank.id.role)[0]
        others = {side: counters for side, counters in self._earlier.items() if side != now}
        elsewhere: defaultdict[object, float] = defaultdict(float)
        for each in itertools.chain(*others.values()):
            elsewhere[each.metric, each.labels] += each.value
        totals = (*reuses, *health.counters(snapshot))
        ours = [replace(s, value=s.value - elsewhere[s.metric, s.labels]) for s in totals]
        return {**others, now: ours}
