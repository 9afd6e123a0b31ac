"""A gateway, a metrics service and some workers, each a `kvbus serve` that is kept running."""

from __future__ import annotations

import contextlib
import http.client
import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping

from kvbus.config.options import variable
from kvbus.errors import KVBusError
from kvbus.services.serving.ports import http_url, reserve
from kvbus.tools.local import die_with_parent

log = logging.getLogger("kvbus")

# Not "-m kvbus", which would let anything in the working folder shadow an installed module.
_BOOT = "import sys; sys.path[:] = {path!r}; from kvbus.cli.main import main; main()"
_RESTART_S = 1.0


class Supervised:
    """Its options go by variable, since any may hold a secret. It never outlives this process."""

    def __init__(self, service: str, options: Mapping[str, str], host: str, port: int) -> None:
        self.service = service
        self.name = options.get("name", service)
        self._reservation = reserve(host, port, f"the {service} service")
        self._host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        self._port = self._reservation.getsockname()[1]
        self.url = http_url(self._host, self._port)
        self._options = {**options, "http_host": host, "http_port": str(self._port)}
        self._leash: subprocess.Popen[bytes] | None = None
        self.pid = 0
        self.started_at = 0.0

    def start(self) -> None:
        self._release()
        command = [sys.executable, "-c", _BOOT.format(path=sys.path), "serve", self.service]
        self._leash = subprocess.Popen(
            [sys.executable, "-I", "-S", die_with_parent.__file__, *command],
            env=os.environ | {variable(name): text for name, text in self._options.items()},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for the owner, who stops things in order
        )
        assert self._leash.stdout is not None
        self.pid = int(self._leash.stdout.readline())
        self.started_at = time.monotonic()

    @property
    def running(self) -> bool:
        return self._leash is not None and self._leash.poll() is None

    @property
    def ready(self) -> bool:
        connection = http.client.HTTPConnection(self._host, self._port, timeout=5)
        with (
            contextlib.closing(connection),
            contextlib.suppress(OSError, http.client.HTTPException),
        ):
            connection.request("GET", "/readyz")
            return connection.getresponse().status == 200
        return False

    def ask_to_stop(self) -> None:
        if self.running:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGTERM)

    def close(self) -> None:
        self._release()
        self._reservation.close()

    def _release(self) -> None:
        if self._leash is not None:
            self._leash.communicate(b"stop")
            self._leash = None


def wait_until_ready(services: Iterable[Supervised]) -> None:
    starting = list(services)
    while starting := [service for service in starting if not service.ready]:
        for service in starting:
            if not service.running:
                raise KVBusError(f"{service.name} stopped while it was starting; it said why above")
        time.sleep(0.05)


def keep_running(services: Iterable[Supervised]) -> None:
    while True:
        for service in services:
            if not service.running and time.monotonic() - service.started_at > _RESTART_S:
                log.warning("%s has stopped, and is started again", service.name)
                service.start()
        time.sleep(0.1)


def drain(services: list[Supervised]) -> None:
    """Each ends within its own grace period."""
    for service in services:
        service.ask_to_stop()
    while any(service.running for service in services):
        time.sleep(0.02)
