"""One `kvbus serve` process, on a port that stays its own across restarts."""

from __future__ import annotations

import contextlib
import http.client
import os
import subprocess
import sys
from collections.abc import Mapping

from kvbus.config.options import variable
from kvbus.services.serving.ports import http_url, reserve
from kvbus.tools.local.process import OwnedProcess

# Not "-m kvbus", which would let anything in the working folder shadow an installed module.
_BOOT = "import sys; sys.path[:] = {path!r}; from kvbus.cli.main import main; main()"
_PROBE_S = 1.0
_STDERR = 2


class Supervised:
    """A service that a `Stack` starts, probes and stops.

    Its options go by variable, since any may hold a secret.
    """

    def __init__(
        self, service: str, options: Mapping[str, str], host: str, port: int, grace_s: float
    ) -> None:
        self.service = service
        self.name = options.get("name", service)
        self.grace_s = grace_s
        self._reservation = reserve(host, port, f"the {service} service")
        self._host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        self._port = self._reservation.getsockname()[1]
        self.url = http_url(self._host, self._port)
        self._options = {**options, "http_host": host, "http_port": str(self._port)}
        self._process: OwnedProcess | None = None

    def start(self) -> None:
        self.kill()
        self._process = OwnedProcess(
            [sys.executable, "-c", _BOOT.format(path=sys.path), "serve", self.service],
            env=os.environ | {variable(name): text for name, text in self._options.items()},
            stdin=subprocess.DEVNULL,
            stdout=_STDERR,  # a library's prints belong in the log
        )

    @property
    def pid(self) -> int | None:
        """To show, not to signal."""
        return self._process.pid if self._process else None

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.running

    @property
    def ready(self) -> bool:
        connection = http.client.HTTPConnection(self._host, self._port, timeout=_PROBE_S)
        with (
            contextlib.closing(connection),
            contextlib.suppress(OSError, http.client.HTTPException),
        ):
            connection.request("GET", "/readyz")
            return connection.getresponse().status == 200
        return False

    def ask_to_stop(self) -> None:
        if self._process:
            self._process.terminate()

    def kill(self) -> None:
        if self._process:
            self._process.close()

    def close(self) -> None:
        self.kill()
        self._reservation.close()
