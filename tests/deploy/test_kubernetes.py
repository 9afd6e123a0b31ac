"""The Kubernetes example's containers as sandboxed local processes, a network namespace a pod."""

import re
import socket

import pytest

from tests.deploy import files
from tests.deploy.launch import run_suite
from tests.deploy.standin.kubernetes import Kubernetes
from tests.deploy.standin.network import Network


@pytest.fixture(scope="module")
def objects():
    return files.kubernetes_objects()


def documented_secret():
    manual = (files.ROOT / "docs/deploy.md").read_text()
    (name,) = re.findall(r"kubectl create secret generic (\S+)", manual)
    return {name: {key: key.lower() for key in re.findall(r"--from-literal=(\w+)=", manual)}}


def test_every_probe_passes_and_the_pods_serve(objects, tmp_path):
    with Network(3) as network:
        cluster = Kubernetes(objects, documented_secret(), network, tmp_path)
        cluster.apply({"kvbus-nats-0"})
        cluster.apply(cluster.pods.keys() - {"kvbus-nats-0"})
        at = {name: f"{address}:{port}" for name, (address, port) in cluster.services.items()}
        run_suite(
            ["serving"],
            gateway=f"http://{at['kvbus-gateway']}",
            nats=f"nats://operator:kvbus_operator_password@{at['kvbus-nats']}",
            api_key="kvbus_api_key",
            paths="shm/shm,tcp/status",
        )
        for (pod, _), (spec, container) in cluster.containers.items():
            assert "is no option" not in container.log()
            for port in spec["ports"]:
                socket.create_connection((network.addresses[pod], port["containerPort"]), 9).close()


def test_pods_are_confined_and_have_time_to_drain(objects):
    (settings,) = (m["data"] for name, m in objects["ConfigMap"].items() if "settings" in name)
    for name, deployment in objects["Deployment"].items():
        pod = deployment["spec"]["template"]["spec"]
        assert pod["enableServiceLinks"] is False
        assert pod["securityContext"]["runAsNonRoot"]
        for container in pod["containers"]:
            assert re.search(r":\d+\.\d+\.\d+", container["image"])
            assert container["securityContext"]["readOnlyRootFilesystem"]
            if name != "kvbus-nats":
                hook = container.get("lifecycle", {}).get("preStop")
                delay_s = int(hook["exec"]["command"][-1]) if hook else 0
                needed_s = delay_s + float(settings["KVBUS_GRACE_PERIOD"])
                assert pod["terminationGracePeriodSeconds"] > needed_s


def test_ranks_are_scraped_through_one_metrics_service_only(objects):
    deployments = {name: found["spec"] for name, found in objects["Deployment"].items()}
    scraped = {
        name: int(spec["template"]["metadata"]["annotations"]["prometheus.io/port"])
        for name, spec in deployments.items()
        if "annotations" in spec["template"]["metadata"]
    }
    assert scraped == {
        name: objects["Service"][name]["spec"]["ports"][0]["port"]
        for name in ("kvbus-gateway", "kvbus-metrics")
    }
    assert deployments["kvbus-metrics"]["replicas"] == 1
