"""Runs the Deployments of some manifests: their own arguments, variables, mounts and probes."""

import re
import urllib.request

from tests.deploy.standin.container import KVBUS_ENTRYPOINT, Container
from tests.deploy.waiting import eventually

PROBES = ("startupProbe", "livenessProbe", "readinessProbe")


class Kubernetes:
    """A Service leads to the first pod that it selects."""

    def __init__(self, objects, secrets, network, folder):
        self._network, self._folder = network, folder
        self._data = {name: found["data"] for name, found in objects["ConfigMap"].items()} | secrets
        self.pods = {
            f"{name}-{number}": deployment["spec"]["template"]
            for name, deployment in objects["Deployment"].items()
            for number in range(deployment["spec"]["replicas"])
        }
        for pod in self.pods:
            network.add(pod)
        self.services = {name: self._route(s["spec"]) for name, s in objects["Service"].items()}
        self.containers = {
            (pod, spec["name"]): (spec, self._container(pod, spec))
            for pod, template in self.pods.items()
            for spec in template["spec"]["containers"]
        }

    def apply(self, pods):
        chosen = [(pod, *pair) for (pod, _), pair in self.containers.items() if pod in pods]
        for _, _, container in chosen:
            container.start()
        for found in chosen:
            eventually(lambda found=found: self._probe(*found))

    def _probe(self, pod, spec, container):
        container.check_running()
        for probe in PROBES:
            get = spec[probe]["httpGet"]
            address = f"{self._network.addresses[pod]}:{_ports([spec])[get['port']]}"
            urllib.request.urlopen(f"http://{address}{get['path']}", timeout=10).close()

    def _route(self, service):
        pod, template = next(
            (pod, template)
            for pod, template in self.pods.items()
            if service["selector"].items() <= template["metadata"]["labels"].items()
        )
        (port,) = service["ports"]
        target = _ports(template["spec"]["containers"])[port["targetPort"]]
        assert port["port"] == target, "this stand-in translates no ports"
        return self._network.addresses[pod], target

    def _container(self, pod, spec):
        environment = self._environment(pod, spec)
        command = spec.get("command", KVBUS_ENTRYPOINT) + spec["args"]
        container = Container(
            f"{pod}-{spec['name']}",
            [re.sub(r"\$\((\w+)\)", lambda name: environment[name[1]], word) for word in command],
            environment=environment,
            user=self.pods[pod]["spec"]["securityContext"]["runAsUser"],
            mounts=[*self._mounts(pod, spec)],
            hosts={name: address for name, (address, _) in self.services.items()},
            enter=self._network.enter(pod),
            folder=self._folder,
        )
        self._network.callback(container.remove)
        return container

    def _environment(self, pod, spec):
        environment = {}
        for source in spec.get("envFrom", ()):
            (reference,) = source.values()
            environment |= self._data[reference["name"]]
        for variable in spec.get("env", ()):
            match variable:
                case {"valueFrom": {"secretKeyRef": {"name": secret, "key": key}}}:
                    value = self._data[secret][key]
                case {"valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}:
                    value = pod
                case _:
                    value = variable["value"]
            environment[variable["name"]] = value
        return environment

    def _mounts(self, pod, spec):
        volumes = {volume["name"]: volume for volume in self.pods[pod]["spec"].get("volumes", ())}
        for mount in spec.get("volumeMounts", ()):
            (source := self._folder / f"{pod}-{mount['name']}").mkdir(exist_ok=True)
            if config := volumes[mount["name"]].get("configMap"):
                for name, text in self._data[config["name"]].items():
                    (source / name).write_text(text)
            yield from ("--ro-bind" if mount.get("readOnly") else "--bind", source)
            yield mount["mountPath"]


def _ports(containers):
    return {port["name"]: port["containerPort"] for spec in containers for port in spec["ports"]}
