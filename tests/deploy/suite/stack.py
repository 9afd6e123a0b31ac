"""A running stack of the synthetic model, known only by the STACK_* variables (docs/deploy.md)."""

import contextlib
import json
import os
import subprocess
import sys
import urllib.parse
import urllib.request
from collections import Counter

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

import kvbus
from kvbus import control
from tests.deploy.waiting import PATIENCE_S, eventually

MODEL = "synthetic"
WORKERS = {"prefill": 2, "decode": 2}
STALL_S = 280  # outlasts a few commands on a busy machine, but not waiting_timeout


def endpoint(name):
    if not (value := os.environ.get(f"STACK_{name}")):
        raise LookupError(f"set STACK_{name}; see docs/deploy.md")
    return value


def fetch(url, **query):
    with urllib.request.urlopen(f"{url}?{urllib.parse.urlencode(query)}", timeout=30) as response:
        return response.read().decode()


def room_bytes(tokens):
    """K and V of 4 layers, with 2 heads of 16 float32 each; and the first token, in aux."""
    return tokens * 2 * 4 * 2 * 16 * 4 + kvbus.FirstToken.nbytes()


class Stack:
    def __init__(self, operator):
        self._operator = operator
        self.openai = openai.OpenAI(
            base_url=f"{endpoint('GATEWAY')}/v1",
            api_key=endpoint("API_KEY"),
            max_retries=0,
            timeout=STALL_S,
        )
        self.paths = set(endpoint("PATHS").split(","))
        self.names = eventually(self._find_workers)
        self.everyone = self.names["prefill"] + self.names["decode"]

    def complete(self, prompt, max_tokens=8, **options):
        return self.openai.completions.create(
            model=MODEL, prompt=prompt, max_tokens=max_tokens, **options
        )

    def failure_of(self, prompt):
        with pytest.raises(openai.InternalServerError) as raised:
            self.complete(prompt)
        return raised.value

    def time_out_a_request(self):
        with self.changed("decode", waiting_timeout=0.2), self.stalled_prefill():
            assert self.failure_of("times out").code == "waiting_timeout"

    def kvbus(self, *arguments):
        return subprocess.run(
            [sys.executable, "-m", "kvbus", *arguments],
            env={**os.environ, "KVBUS_NATS": endpoint("NATS")},
            capture_output=True,
            text=True,
            timeout=PATIENCE_S,
        )

    def kvbus_json(self, *arguments):
        done = self.kvbus(*arguments, "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def send(self, name, command):
        result = self._operator.send(name, command)
        assert result.ok, result.message
        return result.replies[0].value

    def loads(self):
        return {name: self.send(name, control.Loads()) for name in self.everyone}

    @contextlib.contextmanager
    def changed(self, role, **settings):
        with contextlib.ExitStack() as undo:
            for name in self.names[role]:
                before = self.send(name, control.Get(names=tuple(settings)))
                undo.callback(self.send, name, control.Set(**before))
                self.send(name, control.Set(**settings))
            yield

    @contextlib.contextmanager
    def stalled_prefill(self):
        with contextlib.ExitStack() as undo:
            for name in self.names["prefill"]:
                undo.callback(self.send, name, control.SlowDown(seconds=0))
                self.send(name, control.SlowDown(seconds=STALL_S))
            yield

    @contextlib.contextmanager
    def drained(self, names):
        with contextlib.ExitStack() as undo:
            for name in names:
                undo.callback(self.send, name, control.Resume())
                self.send(name, control.Drain())
            yield

    def settled_metrics(self):
        """Once no room is open, and the metrics service has heard of every one that ended."""

        def settled():
            loads, metrics = self.loads(), Metrics.read()
            for name, load in loads.items():
                assert (load["rooms"]["open"], load["requests"]["running"]) == (0, 0)
                ended = sum(load["traffic"][key] for key in ("success", "failed", "aborted"))
                assert metrics.sum("rank_up", name=name) == 1
                assert metrics.sum("transfers_total", name=name) == ended
            return metrics

        return eventually(settled, pause_s=0.25)

    def _find_workers(self):
        replies = self._operator.survey(control.Loads(), 0.3).replies
        assert Counter(reply.role for reply in replies) == WORKERS
        fetch(f"{endpoint('GATEWAY')}/readyz")
        return {role: [r.instance for r in replies if r.role == role] for role in WORKERS}


class Metrics(dict):
    """Every sample of the metrics service and the gateway, by name and labels."""

    @classmethod
    def read(cls):
        return cls(
            ((sample.name, frozenset(sample.labels.items())), sample.value)
            for service in ("METRICS", "GATEWAY")
            for family in text_string_to_metric_families(fetch(f"{endpoint(service)}/metrics"))
            for sample in family.samples
        )

    def __sub__(self, earlier):
        return Metrics((key, value - earlier.get(key, 0)) for key, value in self.items())

    def sum(self, metric, **labels):
        values = [
            value
            for (name, has), value in self.items()
            if name == f"kvbus_{metric}" and has >= labels.items()
        ]
        assert values, f"there is no series of {metric} with {labels}"
        return sum(values)
