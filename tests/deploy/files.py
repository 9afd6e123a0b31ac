"""The deployment files, as the programs that use them read them."""

import json
import os
import re
import subprocess
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
RDMA = ("docker-compose.yml", "docker-compose.rdma.yml")


def output_of(*command, timeout=300, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    assert done.returncode == 0, f"{command} failed:\n{done.stdout}{done.stderr}"
    return done.stdout


def compose_services(files=RDMA[:1], **variables):
    flags = [f"--file={ROOT / name}" for name in files] + ["--env-file=/dev/null", "--profile=*"]
    environment = {"PATH": os.environ["PATH"], **variables}
    text = output_of("docker-compose", *flags, "config", "--format=json", env=environment)
    return json.loads(text.replace("$$", "$"))["services"]


def kubernetes_objects():
    """By kind, then by name."""
    objects = {}
    for found in yaml.safe_load_all(output_of("kubectl", "kustomize", DEPLOY)):
        objects.setdefault(found["kind"], {})[found["metadata"]["name"]] = found
    return objects


def dockerfile(instruction):
    """The arguments of each use of an instruction."""
    return re.findall(rf"^{instruction} (.*)", (ROOT / "Dockerfile").read_text(), re.MULTILINE)


def dashboard():
    return json.loads((DEPLOY / "grafana/dashboards/kvbus.json").read_text())


def dashboard_queries():
    """Each panel's title and query, with variables filled in as Grafana does for "All"."""
    for panel in dashboard()["panels"]:
        for target in panel.get("targets", ()):
            query = target["expr"].replace("$__rate_interval", "5m").replace("$server", ".*")
            yield panel["title"], query


def alert_rules():
    groups = yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())["groups"]
    return {rule["alert"]: rule for group in groups for rule in group["rules"] if "alert" in rule}


def seconds(duration):
    """Of a Go duration, such as 1m30s."""
    units = {"h": 3600, "m": 60, "s": 1}
    return sum(int(count) * units[unit] for count, unit in re.findall(r"(\d+)([hms])", duration))
