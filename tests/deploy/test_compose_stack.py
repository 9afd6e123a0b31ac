"""The compose files' services as sandboxed local processes, all but Grafana."""

import json
import urllib.request

import pytest

from kvbus import control
from tests.deploy import files
from tests.deploy.launch import WITHOUT_MONITORING, run_suite
from tests.deploy.standin.compose import Compose
from tests.deploy.standin.network import Network
from tests.deploy.waiting import eventually

KEY = "a-key"
GATEWAY, METRICS = "http://127.0.0.1:8000", "http://127.0.0.1:9400"
ENDPOINTS = {
    "gateway": GATEWAY,
    "metrics": METRICS,
    "prometheus": "http://127.0.0.1:9090",
    "nats": "nats://operator:local-operator@127.0.0.1:4222",
    "api_key": KEY,
}


@pytest.fixture(scope="module")
def compose(tmp_path_factory):
    services = files.compose_services(KVBUS_API_KEY=KEY)
    del services["grafana"]
    with Network(1) as network:
        compose = Compose(services, network, tmp_path_factory.mktemp("compose"))
        compose.up()
        yield compose


def ask(prompt, **options):
    body = {"model": "synthetic", "prompt": prompt, "max_tokens": 100, **options}
    headers = {"Authorization": f"Bearer {KEY}"}
    request = urllib.request.Request(
        f"{GATEWAY}/v1/completions", json.dumps(body).encode(), headers
    )
    return urllib.request.urlopen(request, timeout=90)


def operator(compose, *arguments):
    done = compose.run("operator", *arguments, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_suite_passes(compose):
    run_suite([*WITHOUT_MONITORING, "prometheus"], **ENDPOINTS, paths="shm/shm,tcp/status")


@pytest.mark.parametrize("service", [GATEWAY, METRICS], ids=["gateway", "metrics"])
def test_promtool_accepts_what_is_scraped(compose, service):
    with urllib.request.urlopen(f"{service}/metrics", timeout=30) as response:
        text = response.read().decode()
    assert "\nkvbus_" in text
    files.output_of("promtool", "check", "metrics", input=text)


def test_no_service_complains_of_its_settings_or_its_login(compose):
    for name, container in compose.containers.items():
        assert "is no option" not in container.log(), name
        assert "violation" not in container.log().lower(), name


def test_a_killed_worker_of_the_pair_comes_back_over_shm(compose):
    def paired_again():
        ask("again").close()
        links = client.send("prefill-0", control.Loads()).replies[0].value["peers"]
        assert ("decode 'decode-0'", "shm") in [(link["peer"], link["transport"]) for link in links]

    compose.containers["prefill-0"].kill()
    assert compose.health_check("prefill-0").returncode != 0
    for _ in range(2):  # one of them would have gone to the dead worker
        with ask("meanwhile") as response:
            assert json.load(response)["choices"][0]["text"] == "meanwhile"
    compose.containers["prefill-0"].start()
    compose.wait_until_healthy("prefill-0")
    with control.Client(nats=ENDPOINTS["nats"]) as client:
        eventually(paired_again)


def test_stopping_lets_a_running_request_finish(compose):
    for name in ("decode-0", "decode-1"):
        operator(compose, "ctl", name, "slow-down", "seconds=0.1")
    prompt = "the last request here"
    with ask(prompt, stream=True) as response:
        compose.containers["gateway"].terminate()
        events = [line[6:] for line in response if line.startswith(b"data: {")]
    assert "".join(json.loads(event)["choices"][0]["text"] for event in events) == prompt

    for stage in (["gateway"], [*compose.services["gateway"]["depends_on"]], ["metrics"]):
        for name in set(stage) - {"gateway"}:
            compose.containers[name].terminate()
        for name in stage:
            limit_s = files.seconds(compose.services[name]["stop_grace_period"])
            assert compose.containers[name].wait(limit_s) == 0, name
