"""An embedded nats-server on a loopback port, which never outlives this process."""

from __future__ import annotations

import os
import secrets
import subprocess
import tempfile
import time
from pathlib import Path

from kvbus.errors import KVBusError
from kvbus.services.serving.ports import reserve
from kvbus.tools.local.process import OwnedProcess

START_S = 20.0


class NatsServer:
    """A nats-server that runs from its construction to the end of its `with` block.

    By default only holders of a random token, which is part of `url`, may connect. `config`
    replaces that with the caller's own nats-server configuration.
    """

    name = "the embedded NATS"

    def __init__(self, binary: Path, config: str | None = None, port: int = 0) -> None:
        login = ""
        if config is None:
            token = secrets.token_hex(16)
            config, login = f'authorization {{ token: "t{token}" }}', f"t{token}@"
        self._binary = binary
        self._config = config
        self._reservation = reserve("127.0.0.1", port, self.name)
        self.port: int = self._reservation.getsockname()[1]
        self._process: OwnedProcess | None = None
        try:
            self.start()
        except BaseException:
            self._reservation.close()
            raise
        self.url = f"nats://{login}127.0.0.1:{self.port}"

    def start(self) -> None:
        """Called again after `stop` or a crash, it comes back on the same port."""
        self.stop()
        # Files without names, so that nothing is left however this process ends.
        with tempfile.TemporaryFile() as settings, tempfile.TemporaryFile() as log:
            settings.write(self._config.encode() + b"\n")
            settings.flush()
            config_path = f"/proc/{os.getpid()}/fd/{settings.fileno()}"
            flags = ["-a", "127.0.0.1", "-p", str(self.port), "-c", config_path]
            self._process = OwnedProcess(
                [self._binary, *flags], stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
            self.pid = self._process.pid
            try:
                self._wait_until_ready(log.fileno())
            except BaseException:
                self.stop()
                raise

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.running

    def stop(self) -> None:
        if self._process:
            self._process.close()

    def __enter__(self) -> NatsServer:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._reservation.close()

    def _wait_until_ready(self, log_fd: int) -> None:
        deadline = time.monotonic() + START_S
        while True:
            running = self.running
            said = os.pread(log_fd, 1 << 16, 0).decode(errors="replace")
            if running and "Listening for client" in said and "Server is ready" in said:
                return
            if not running or time.monotonic() > deadline:
                last = said.strip().splitlines()[-1:] or ["it said nothing"]
                raise KVBusError(f"nats-server did not start: {last[0]}")
            time.sleep(0.01)
