"""`kvbus serve` processes for one test, with their logs and their HTTP ports."""

import contextlib
import json
import secrets
import tempfile
import urllib.error
import urllib.request
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from kvbus import control
from tests.support.command import Command
from tests.support.host import PATIENCE_S, until


def fetch(url, body=None, headers=()):
    """The status and the text, whatever the status."""
    request = urllib.request.Request(url, body, dict(headers))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(request, timeout=PATIENCE_S) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


class Samples:
    """One scrape. Calling it sums the series that have the given labels."""

    def __init__(self, text):
        self.all = [s for family in text_string_to_metric_families(text) for s in family.samples]

    def find(self, metric, **labels):
        return [s for s in self.all if s.name == metric and labels.items() <= s.labels.items()]

    def __call__(self, metric, **labels):
        return sum(sample.value for sample in self.find(metric, **labels))


class Served:
    def __init__(self, stack, arguments, env):
        self._log = stack.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115
        self.process = stack.enter_context(Command("serve", *arguments, env=env, stderr=self._log))

    @property
    def url(self):
        def serving():
            assert self.process.poll() is None, self.log_text()
            return self.logged("serving on ")

        lines = self.logged("serving on ") or until(serving, "the service to start")
        return lines[0]["message"].split()[-1]

    def log_text(self):
        return Path(self._log.name).read_text()

    def logged(self, words="", **fields):
        lines = [json.loads(line) for line in self.log_text().split("\n")[:-1]]
        return [x for x in lines if words in x["message"] and fields.items() <= x.items()]

    def get(self, path):
        return fetch(self.url + path)

    def scrape(self):
        return Samples(self.get("/metrics")[1])

    def wait_until_ready(self):
        until(lambda: self.get("/readyz")[0] == 200, "readiness")
        return self


class Site(contextlib.ExitStack):
    """Services in a cluster of their own."""

    def __init__(self, url, cluster=None, **login):
        super().__init__()
        self.options = {"nats": url, "cluster": cluster or secrets.token_hex(4)}
        self.env = {f"KVBUS_{name.upper()}": text for name, text in self.options.items()}
        self.control = self.enter_context(control.Client(**self.options, **login))

    def serve(self, service, **options):
        env = {f"KVBUS_{name.upper()}": str(value) for name, value in options.items()}
        defaults = {"KVBUS_HTTP_PORT": "0", "KVBUS_MODEL": "synthetic", "OMP_NUM_THREADS": "1"}
        return Served(self, [service], {**defaults, **self.env, **env})

    def start(self, *names, gateway=(), **options):
        """Workers with names like "p0" and "d1", and a gateway that knows them all."""
        self.gateway = self.serve("gateway", **dict(gateway))
        self.workers = {}
        self.add(*names, **options)
        self.gateway.wait_until_ready()
        return self

    def add(self, *names, **options):
        for name in names:
            role = "prefill" if name.startswith("p") else "decode"
            self.workers[name] = self.serve(role, name=name, **options)
        for name in names:
            self.workers[name].wait_until_ready()
            until(lambda name=name: self.gateway.logged(f"{name!r} has joined"), "the gateway")

    def client(self, api_key="none"):
        import openai

        url, limits = f"{self.gateway.url}/v1", {"max_retries": 0, "timeout": PATIENCE_S}
        return self.enter_context(openai.OpenAI(base_url=url, api_key=api_key, **limits))

    def send(self, name, command):
        result = self.control.send(name, command, PATIENCE_S)
        assert result.ok, result.message
        return result.replies[0].value

    def load(self, name, section):
        return self.send(name, control.Loads((section,)))[section]

    def open_room(self, name):
        return int(until(lambda: self.load(name, "rooms")["oldest"], f"a room on {name}"))

    def wait_until_idle(self, *names):
        for name in names:
            until(lambda name=name: not self.load(name, "requests")["running"], f"{name} to idle")
            until(lambda name=name: len(set(self.load(name, "memory").values())) == 1, "pages")
