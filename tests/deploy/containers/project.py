"""A compose project of its own, on free ports, under the engine that tests/deploy/compose chose."""

import contextlib
import os
import secrets
import subprocess

from tests.deploy.files import ROOT, compose_services, output_of

DOCKER = os.environ["CONTAINER_ENGINE"] == "docker"
KEY, PASSWORD = "a-key", "operators"
_PORTS = {"gateway": 8000, "metrics": 9400, "nats": 4222, "prometheus": 9090, "grafana": 3000}


class Project:
    def __init__(self, *overrides, **variables):
        self._name = f"kvbus-test-{secrets.token_hex(3)}"
        files = [f"--file={ROOT / name}" for name in ("docker-compose.yml", *overrides)]
        program = ["docker", "compose"] if DOCKER else ["docker-compose"]
        self._command = [*program, f"--project-name={self._name}", "--env-file=/dev/null", *files]
        ports = {f"{name.upper()}_PORT": "0" for name in _PORTS}
        logins = {"KVBUS_API_KEY": KEY, "KVBUS_OPERATOR_PASSWORD": PASSWORD}
        self._environment = os.environ | ports | logins | variables

    def __call__(self, *arguments):
        return output_of(*self._command, *arguments, env=self._environment, timeout=1200)

    @contextlib.contextmanager
    def up(self, *services):
        if not DOCKER:  # which has built the image already
            for name, service in compose_services().items():
                if "build" in service:
                    output_of("podman", "tag", "kvbus", f"{self._name}-{name}")
        images = ["--build"] if DOCKER else ["--no-build", "--pull=never"]
        try:
            self("up", "--detach", "--wait", *images, *services)
            yield self
        finally:
            subprocess.run(
                [*self._command, "logs", "--tail=15"], env=self._environment, check=False
            )
            self("--profile=*", "down", "--volumes", "--timeout=1", *["--rmi=local"] * DOCKER)

    def endpoints(self, *names):
        """For the suite, by its names for them."""
        found = {name: f"http://{self('port', name, str(_PORTS[name])).strip()}" for name in names}
        found["nats"] = found["nats"].replace("http://", f"nats://operator:{PASSWORD}@")
        return {**found, "api_key": KEY}
