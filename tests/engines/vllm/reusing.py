"""A gateway with `kv_both` servers behind it, and clients that are watched as they read."""

import contextlib
import http.client
import itertools
import json
import threading
import time
from concurrent.futures import Future

from kvbus import control
from tests.engines.fronted import name_of, series, service
from tests.engines.servers import running, wait_until
from tests.engines.vllm.deployment import NO_WORKER_PROCESS, with_kvbus

ZEROED_ROOM = 0xBAD
FLAGS = ("--enable-prompt-tokens-details", "--enable-scale-out", "--max-num-seqs", 16)
_ids = itertools.count()


def both(name, nats, *flags, serves=None, env=NO_WORKER_PROCESS, **options):
    extra = {"kv_connector_extra_config": {"serves": serves}} if serves else {}
    env = {**env, "TORCHDYNAMO_DISABLE": "1"}  # vLLM would compile its log-probs
    return with_kvbus(f"both-{name}", "kv_both", nats, *FLAGS, *flags, env=env, **extra, **options)


class Answer:
    """A request, and each event of its answer as it comes. A whole answer is one event."""

    def __init__(self, server, path, body):
        self.id = f"answer-{next(_ids)}"
        self.events, self.times, self.room = [], [], None
        self._ended = Future()
        self._connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
        headers = {"Content-Type": "application/json", "X-Request-Id": self.id}
        self.sent_at = time.perf_counter()
        self._connection.request("POST", path, json.dumps({"model": "smol", **body}), headers)
        self._socket = self._connection.sock
        threading.Thread(target=self._read, daemon=True).start()

    def whole(self):
        self._ended.result(300)
        return self

    def hang_up(self):
        self._socket.shutdown(2)

    @property
    def content(self):
        """Its text, tokens and tool calls, and how it ended, from any of the routes."""
        found = dict.fromkeys(("text", "content", "name", "arguments"), "")
        found |= {"token_ids": [], "role": "", "finish_reason": "", "stop_reason": ""}

        def gather(part):
            for name, value in part.items() if isinstance(part, dict) else enumerate(part):
                if type(value) is type(found.get(name)) and value is not None:
                    found[name] += value
                elif isinstance(value, dict | list):
                    gather(value)

        gather(self.whole().events)
        return found

    @property
    def usage(self):
        return [event["usage"] for event in self.whole().events if event.get("usage")][-1]

    @property
    def counts(self):
        names = "prompt_tokens", "completion_tokens", "total_tokens", "output_tokens"
        return [self.usage.get(name) for name in names]

    @property
    def cached_tokens(self):
        return self.usage["prompt_tokens_details"]["cached_tokens"]

    def _read(self):
        try:
            with contextlib.closing(self._connection):
                response = self._connection.getresponse()
                assert response.status == 200, f"status {response.status}: {response.read()}"
                self.room = response.getheader("X-KVBus-Room")
                for line in response:
                    assert not line.startswith(b":"), line
                    if (data := line.removeprefix(b"data: ")).startswith(b"{"):
                        self.times.append(time.perf_counter())
                        self.events.append(json.loads(data))
                        assert "error" not in self.events[-1], line
            self._ended.set_result(None)
        except Exception as error:
            self._ended.set_exception(error)


class Fleet:
    """The gateway on a NATS, and an operator."""

    def __init__(self, gateway, client):
        self.gateway, self.client = gateway, client

    def ask(self, path, body):
        return Answer(self.gateway, path, body)

    def ok(self, server, command):
        result = self.client.send(name_of(server), command, timeout=120)
        assert result.ok, result.message

    def serve(self, prefills, decodes):
        """Resumes them at full speed in these roles, and waits until they are the only ones."""
        wanted = {("prefill", name_of(s)) for s in prefills}
        wanted |= {("decode", name_of(s)) for s in decodes}
        for server in {*prefills, *decodes}:
            wait_until(lambda s=server: self.client.send(name_of(s), control.Resume()).ok, "it")
            roles = [role for role, name in wanted if name == name_of(server)]
            self.ok(server, control.SetRole(roles[0] if len(roles) == 1 else "both"))
            self.ok(server, control.SlowDown(0))

        def are_ready():
            each = (series(self.gateway, "server_ready", 1, role=r, server=s) for r, s in wanted)
            return all(each) and len(series(self.gateway, "server_ready", 1)) == len(wanted)

        wait_until(are_ready, "the gateway to see the roles")

    def serve_too(self, prefill):
        """Makes it a decode as well."""
        self.ok(prefill, control.SetRole("both"))
        labels = {"role": "decode", "server": name_of(prefill)}
        wait_until(lambda: series(self.gateway, "server_ready", 1, **labels), "the new decode")

    def reuses(self, kind, outcome="ok"):
        return sum(series(self.gateway, "reuses_total", kind=kind, outcome=outcome))

    def start_slowly(self, decode, requests, tokens=5):
        """Returns once `decode`, at ten steps a second, has given each of them so many tokens."""
        self.ok(decode, control.SlowDown(0.1))
        answers = [self.ask(*request) for request in requests]
        wait_until(lambda: decode.metric("num_requests_running") >= len(answers), "all to run")
        enough = decode.metric("generation_tokens_total") + tokens * len(answers)
        wait_until(lambda: decode.metric("generation_tokens_total") >= enough, "their tokens")
        return answers


@contextlib.contextmanager
def fleet_of(nats, *servers):
    gateway = service("gateway-reusing", [], {"KVBUS_NATS": nats.url})
    with running(*servers, gateway), control.Client(nats=nats.url) as client:
        yield Fleet(gateway, client)


def computed(server):
    """The prompt tokens that it has run through its model."""
    return server.metric("prompt_tokens_by_source_total", 'source="local_compute"')


def wait_until_no_blocks_are_held(*servers):
    def held():
        return any(server.metric("kv_cache_usage_perc") for server in servers)

    wait_until(lambda: not held(), "every block to be free", timeout=8)  # before any timeout
