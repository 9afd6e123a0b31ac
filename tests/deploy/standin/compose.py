"""Runs the services of a compose file: their own command lines, variables, mounts and checks."""

import functools
import graphlib

from tests.deploy.standin.container import KVBUS_ENTRYPOINT, KVBUS_USER, Container
from tests.deploy.waiting import eventually


class Compose:
    def __init__(self, services, network, folder):
        self.services, self._network, self._folder = services, network, folder
        for name, service in services.items():
            if "network_mode" not in service:
                network.add(name)
            for port in service.get("ports", ()):
                network.publish((port["host_ip"], int(port["published"])), name, port["target"])
        self.containers = {name: self._container(name) for name in services}

    def up(self):
        needs = {
            name: service.get("depends_on", {})
            for name, service in self.services.items()
            if "profiles" not in service
        }
        wait_once = functools.cache(self.wait_until_healthy)
        for name in graphlib.TopologicalSorter(needs).static_order():
            for other, need in needs[name].items():
                if need["condition"] == "service_healthy":
                    wait_once(other)
            self.containers[name].start()
        for name in needs:
            wait_once(name)

    def run(self, name, *arguments):
        return self.containers[name].execute([*self._entrypoint(name), *arguments])

    def health_check(self, name):
        kind, *command = self.services[name]["healthcheck"]["test"]
        shell = {"CMD": [], "CMD-SHELL": ["/bin/sh", "-c"]}[kind]
        return self.containers[name].execute([*shell, *command])

    def wait_until_healthy(self, name):
        def healthy():
            self.containers[name].check_running()
            if "healthcheck" in self.services[name]:
                check = self.health_check(name)
                assert check.returncode == 0, f"{name}: {check.stderr}"

        eventually(healthy, pause_s=0.5)

    def _entrypoint(self, name):
        service = self.services[name]
        return service["entrypoint"] or ("build" in service and KVBUS_ENTRYPOINT)

    def _container(self, name):
        service = self.services[name]
        mode = service.get("network_mode", name)
        on_host = mode == "host"
        container = Container(
            name,
            [*self._entrypoint(name), *(service["command"] or ())],
            environment=service.get("environment", {}),
            user=service.get("user", KVBUS_USER),
            mounts=[*self._mounts(service)],
            hosts={} if on_host else self._network.addresses,
            enter=[] if on_host else self._network.enter(mode.removeprefix("service:")),
            folder=self._folder,
        )
        self._network.callback(container.remove)
        return container

    def _mounts(self, service):
        for path in service.get("tmpfs", ()):
            yield from ("--tmpfs", path)
        for volume in service.get("volumes", ()):
            source = volume["source"]
            if volume["type"] == "volume":
                (source := self._folder / source).mkdir(exist_ok=True)
            yield from ("--ro-bind" if volume.get("read_only") else "--bind", source)
            yield volume["target"]
