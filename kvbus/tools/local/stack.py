"""The life of `kvbus up`'s processes: start them, restart those that die, stop them in order."""

from __future__ import annotations

import logging
import signal
import sys
import time
from collections.abc import Callable, Sequence

from kvbus.errors import KVBusError, describe
from kvbus.tools.local.nats_server import NatsServer
from kvbus.tools.local.supervised import Supervised

log = logging.getLogger("kvbus")

_RESTART_S = 1.0  # the least time between two restarts of one process
_EXIT_S = 5.0  # after its grace period, for a service to fail what is left, and exit
_POLL_S = 0.05


class Stack:
    """Runs services, and keeps their embedded bus running, until a signal comes.

    `stages` are stopped one after another. The caller closes the services and the bus, which
    kills whatever still runs.
    """

    def __init__(self, stages: Sequence[Sequence[Supervised]], bus: NatsServer | None) -> None:
        self._stages = stages
        self._services = [service for stage in stages for service in stage]
        self._buses = [bus] if bus else []
        self._restart_after: dict[Supervised | NatsServer, float] = {}
        self._signals: list[int] = []

    def run(self, on_ready: Callable[[], None]) -> None:
        """Raises if a service dies before it was ever ready, or has to be killed at the end."""
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, self._note_signal)
        if self._start():
            on_ready()
        while not self._signals:
            self._revive([*self._buses, *self._services])
            time.sleep(_POLL_S)
        self._stop()

    def _note_signal(self, number: int, _: object) -> None:
        """Only take note: an exception could land between any two steps of a start or a stop."""
        # A terminal that closes may send SIGHUP twice, which is no call to hurry.
        if number != signal.SIGHUP or not self._signals:
            self._signals.append(number)

    def _start(self) -> bool:
        """Whether every service became ready before a signal came."""
        for service in self._services:
            if self._signals:
                return False
            try:
                service.start()
            except OSError as error:
                raise KVBusError(f"can't start {service.name}: {describe(error)}") from None
        started: list[Supervised] = []
        while starting := [service for service in self._services if service not in started]:
            # Those that wait may be waiting for one that has died since it was ready.
            self._revive([*self._buses, *started])
            for service in starting:
                if self._signals:
                    return False
                if not service.running:
                    raise KVBusError(
                        f"{service.name} stopped while it was starting; it said why above"
                    )
                if service.ready:
                    started.append(service)
            time.sleep(_POLL_S)
        return True

    def _revive(self, processes: Sequence[Supervised | NatsServer]) -> None:
        for process in processes:
            if process.running or time.monotonic() < self._restart_after.get(process, 0):
                continue
            log.warning("%s has stopped, and is started again", process.name)
            try:
                process.start()
            except (OSError, KVBusError) as error:
                log.error("can't start %s, and will try again: %s", process.name, describe(error))
            self._restart_after[process] = time.monotonic() + _RESTART_S

    def _stop(self) -> None:
        signalled_at = time.monotonic()
        killed = [name for stage in self._stages for name in self._drain(stage, signalled_at)]
        if killed:
            raise KVBusError(f"killed {', '.join(killed)}, still running after the grace period")

    def _drain(self, stage: Sequence[Supervised], signalled_at: float) -> list[str]:
        """Returns the names of those that had to be killed.

        Grace periods all count from the signal, since the stages wait for the same requests.
        """
        asked_at, killed = time.monotonic(), []
        for service in stage:
            service.ask_to_stop()
        while running := [service for service in stage if service.running]:
            if len(self._signals) > 1:
                sys.exit(128 + self._signals[1])
            self._revive(self._buses)  # running requests still need it
            for service in running:
                if time.monotonic() > max(signalled_at + service.grace_s, asked_at) + _EXIT_S:
                    service.kill()
                    killed.append(service.name)
            time.sleep(_POLL_S)
        return killed
