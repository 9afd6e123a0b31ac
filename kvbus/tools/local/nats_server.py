"""An embedded nats-server on a loopback port, which never outlives this process."""

from __future__ import annotations

import os
import secrets
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from kvbus.errors import KVBusError
from kvbus.services.serving.ports import reserve
from kvbus.tools.local import die_with_parent

START_S = 20.0


class NatsServer:
    """By default only holders of a random token, which is part of `url`, may connect.

    `config` replaces that with the caller's own nats-server configuration.
    """

    def __init__(self, binary: Path, config: str | None = None, port: int = 0) -> None:
        login = ""
        if config is None:
            token = secrets.token_hex(16)
            config, login = f'authorization {{ token: "t{token}" }}', f"t{token}@"
        self._binary = binary
        self._config = config
        self._reservation = reserve("127.0.0.1", port, "the embedded NATS")
        self.port: int = self._reservation.getsockname()[1]
        self.start()
        self.url = f"nats://{login}127.0.0.1:{self.port}"

    def start(self) -> None:
        """Called again after `stop`, it comes back on the same port."""
        # Files without names, so that nothing is left however this process ends.
        with tempfile.TemporaryFile() as settings, tempfile.TemporaryFile() as log:
            settings.write(self._config.encode() + b"\n")
            settings.flush()
            config_path = f"/proc/{os.getpid()}/fd/{settings.fileno()}"
            flags = ["-a", "127.0.0.1", "-p", str(self.port), "-c", config_path]
            self._leash = subprocess.Popen(
                [sys.executable, "-I", "-S", die_with_parent.__file__, self._binary, *flags],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,  # Ctrl-C is for the owner, who stops things in order
            )
            try:
                self.pid = self._wait_until_ready(log.fileno())
            except BaseException:
                self.stop()
                raise

    def stop(self) -> None:
        assert self._leash.stdin is not None
        if not self._leash.stdin.closed:
            self._leash.communicate(b"stop")

    def __enter__(self) -> NatsServer:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._reservation.close()

    def _wait_until_ready(self, log_fd: int) -> int:
        assert self._leash.stdout is not None
        pid = self._leash.stdout.readline()
        deadline = time.monotonic() + START_S
        while True:
            running = self._leash.poll() is None
            said = os.pread(log_fd, 1 << 16, 0).decode(errors="replace")
            if running and "Listening for client" in said and "Server is ready" in said:
                return int(pid)
            if not running or time.monotonic() > deadline:
                last = said.strip().splitlines()[-1:] or ["it said nothing"]
                raise KVBusError(f"nats-server did not start: {last[0]}")
            time.sleep(0.01)
