"""Five incidents at once, on real services. The shipped rules must name the server of each."""

import contextlib
import http.client
import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import yaml

from kvbus import control
from kvbus.services.serving.ports import reserve
from kvbus.tools.local.nats_server import NatsServer
from tests.deploy import files
from tests.deploy.waiting import eventually
from tests.support.host import until
from tests.support.served import Site, fetch
from tests.support.stand_ins import StandIns

PREFILLS, DECODES = ("p-sound", "p-slow", "p-full"), ("d-sound", "d-failing", "d-hung")
EXPECTED = {
    "KVBusPrefillSlow": {"p-slow"},
    "KVBusServerFailing": {"d-failing"},
    "KVBusPoolFull": {"p-full"},
    "KVBusHandOffMissing": {"p-astray"},
    "KVBusRequestsHung": {"d-hung", "p-full"},  # whose pool is full of a request that hangs
}


@contextlib.contextmanager
def prometheus(folder, **targets):
    """With the shipped configuration, but for the targets' addresses."""
    config = yaml.safe_load((files.DEPLOY / "prometheus/prometheus.yml").read_text())
    config["rule_files"] = [str(files.DEPLOY / "prometheus/alerts.yml")]
    for job in config["scrape_configs"]:
        (static,) = job["static_configs"]
        static["targets"] = [urlsplit(targets[static["targets"][0].partition(":")[0]]).netloc]
    (path := folder / "prometheus.yml").write_text(json.dumps(config))
    with reserve("127.0.0.1", 0, "Prometheus") as port:
        address = f"127.0.0.1:{port.getsockname()[1]}"
        flags = f"--config.file={path}", f"--web.listen-address={address}", "--log.level=warn"
        with subprocess.Popen(["prometheus", *flags, f"--storage.tsdb.path={folder}"]) as process:
            try:
                yield f"http://{address}"
            finally:
                process.kill()


def ask(site, model):
    body = json.dumps({"model": model, "prompt": "hello"}).encode()
    return fetch(f"{site.gateway.url}/v1/completions", body)


def hang_a_request(site, stack, prefill, held):
    """By way of the one prefill and decode that are not drained."""
    others = {*PREFILLS, *DECODES} - {prefill, "d-hung"}
    for name in others:
        site.control.send(name, control.Drain(), timeout=1)
    site.send(held, control.SlowDown(3600))
    before = site.load("d-hung", "requests")["running"]
    client = http.client.HTTPConnection(urlsplit(site.gateway.url).netloc)
    stack.callback(client.close)
    body = {"model": "synthetic", "prompt": "x" * 32, "stream": True}
    client.request("POST", "/v1/completions", json.dumps(body))
    until(lambda: site.load("d-hung", "requests")["running"] > before)
    for name in others:
        site.send(name, control.Resume())


def test_each_incident_raises_an_alert_that_names_its_server(tmp_path):
    done = threading.Event()

    def keep_asking(model):
        while not done.wait(0.2):
            ask(site, model)

    def raised():
        alerts = json.loads(fetch(f"{url}/api/v1/alerts")[1])["data"]["alerts"]
        firing = [alert for alert in alerts if alert["state"] == "firing"]
        named = {name: set() for name in EXPECTED}
        for alert in (alert for alert in firing if alert["labels"]["alertname"] in named):
            named[alert["labels"]["alertname"]].add(alert["labels"]["server"])
            assert alert["labels"]["server"] in alert["annotations"]["summary"]
        assert named == EXPECTED

    with (
        ThreadPoolExecutor(8) as threads,
        NatsServer("nats-server") as nats,
        Site(nats.url) as site,
        StandIns(site.options) as start,
        contextlib.ExitStack() as stack,
    ):
        stack.callback(done.set)
        metrics = site.serve("metrics")
        site.start(*PREFILLS[:2], *DECODES).add("p-full", pool_tokens=32)
        start("p-astray", "vllm").gives_tickets = False
        start("d-vllm", "vllm")
        url = stack.enter_context(
            prometheus(tmp_path, metrics=metrics.url, gateway=site.gateway.url)
        )

        hang_a_request(site, stack, "p-sound", held="d-hung")
        hang_a_request(site, stack, "p-full", held="p-full")
        site.control.send("d-hung", control.Drain(), timeout=1)  # or it would hang every client
        site.send("p-slow", control.SlowDown(1.5))
        site.send("d-failing", control.Set(failure_probability=0.5))
        for model in ("synthetic", "synthetic", "synthetic", "toy"):
            threads.submit(keep_asking, model)
        eventually(raised, pause_s=2, patience_s=240)
