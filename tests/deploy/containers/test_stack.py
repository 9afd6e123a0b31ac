"""docker-compose.yml on real containers. Only Docker has an image of Grafana."""

import json
import urllib.request

import pytest

from kvbus import control
from tests.deploy import files
from tests.deploy.containers.project import DOCKER, KEY, Project
from tests.deploy.launch import WITHOUT_MONITORING, run_suite
from tests.deploy.waiting import eventually

pytestmark = pytest.mark.timeout(1800)

MONITORING = ["prometheus", "grafana"] if DOCKER else ["prometheus"]
WORKERS = ("prefill-0", "prefill-1", "decode-0", "decode-1")


@pytest.fixture(scope="module")
def compose():
    with Project().up("gateway", "metrics", *MONITORING) as project:
        yield project


@pytest.fixture(scope="module")
def endpoints(compose):
    return compose.endpoints("gateway", "metrics", "nats", *MONITORING)


def ask(endpoints, prompt, **options):
    body = {"model": "synthetic", "prompt": prompt, "max_tokens": 100, **options}
    url, headers = f"{endpoints['gateway']}/v1/completions", {"Authorization": f"Bearer {KEY}"}
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    return urllib.request.urlopen(request, timeout=90)


def test_the_suite_passes(endpoints):
    run_suite([*WITHOUT_MONITORING, *MONITORING], **endpoints, paths="shm/shm,tcp/status")


@pytest.mark.skipif(DOCKER, reason="promtool comes with podman's tools")
@pytest.mark.parametrize("service", ["gateway", "metrics"])
def test_promtool_accepts_what_is_scraped(endpoints, service):
    with urllib.request.urlopen(f"{endpoints[service]}/metrics", timeout=30) as response:
        text = response.read().decode()
    assert "\nkvbus_" in text
    files.output_of("promtool", "check", "metrics", input=text)


def test_the_operators_container_lists_every_server(compose):
    def listed():
        listing = json.loads(compose("run", "--rm", "--no-TTY", "operator", "ps", "--json"))
        assert sorted(server["name"] for server in listing["servers"]) == sorted(WORKERS)

    eventually(listed)


def test_no_service_complains_of_its_settings_or_its_login(compose):
    logs = compose("logs")
    assert "serving on" in logs
    assert "is no option" not in logs
    assert "violation" not in logs.lower()


def test_a_killed_worker_of_the_pair_comes_back_over_shm(compose, endpoints):
    def paired_again():
        ask(endpoints, "again").close()
        replies = client.send("prefill-0", control.Loads()).replies
        links = [(link["peer"], link["transport"]) for r in replies for link in r.value["peers"]]
        assert ("decode 'decode-0'", "shm") in links

    compose("stop", "--timeout=0", "prefill-0")
    for _ in range(2):  # one of them would have gone to the dead worker
        with ask(endpoints, "meanwhile") as response:
            assert json.load(response)["choices"][0]["text"] == "meanwhile"
    compose("start", "prefill-0")
    with control.Client(nats=endpoints["nats"]) as client:
        eventually(paired_again)


def test_stopping_lets_a_running_request_finish(compose, endpoints):
    with control.Client(nats=endpoints["nats"]) as client:
        assert client.send_all(control.SlowDown(0.2), role="decode").ok
    prompt = "the last request here"
    with ask(endpoints, prompt, stream=True) as response:
        compose("stop")
        events = [line[6:] for line in response if line.startswith(b"data: {")]
    assert "".join(json.loads(event)["choices"][0]["text"] for event in events) == prompt
    ours = ("gateway", "metrics", *WORKERS)
    ended = compose("ps", "--all", "--format={{.Service}} {{.ExitCode}}", *ours).splitlines()
    assert sorted(ended) == sorted(f"{name} 0" for name in ours)
