"""kvbus's own gateway and fleet commands, with an engine's real servers behind them."""

import json
import sys

import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvbus import control
from tests.engines import prompts
from tests.engines.servers import RequestFailed, Server, free_port, running, wait_until


def service(name, flags, env=None):
    port = free_port()
    command = [sys.executable, "-m", "kvbus", "serve", name, "--http-port", port, *flags]
    return Server(name, command, port, env, health="/readyz")


class FrontedCases:
    engine: str

    @pytest.fixture
    def gateway(self, pair):
        urls = ["--prefill-urls", pair.prefill.url, "--decode-urls", pair.decode.url]
        with running(server := service("gateway", ["--engine", self.engine, *urls])):
            yield server

    @pytest.fixture
    def body(self, gateway):
        model = json.loads(gateway.get("/v1/models"))["data"][0]["id"]
        return {"model": model, "max_tokens": 8, "temperature": 0}

    @pytest.mark.short
    def test_the_gateway_serves_it_and_its_ranks_show_up(self, pair, gateway, body, nats):
        prompt = prompts.SHORT[0]
        with running(metrics := service("metrics", [], {"KVBUS_NATS": nats.url})):
            answer = gateway.post("/v1/completions", {**body, "prompt": prompt}).json()
            assert answer["choices"][0]["text"] == pair.complete(prompt, 8)
            wait_until(lambda: roles_with_successes(metrics) == {"prefill", "decode"}, "metrics")
        room = int(next(x["room"] for x in log_lines(gateway) if x.get("status") == 200))
        with control.Client(nats=nats.url) as fleet:
            wait_until(lambda: len(successes(fleet.why(room))) == 2, "both sides of the room")

    def test_the_gateway_streams_a_chat(self, gateway, body):
        body["messages"] = [{"role": "user", "content": "What is the capital of France?"}]
        whole = gateway.post("/v1/chat/completions", body).json()["choices"][0]["message"]
        stream = gateway.post("/v1/chat/completions", {**body, "stream": True}).text()
        *events, done = (event.removeprefix("data: ") for event in stream.strip().split("\n\n"))
        deltas = [json.loads(event)["choices"][0]["delta"].get("content") for event in events]
        assert ("".join(filter(None, deltas)), done) == (whole["content"], "[DONE]")
        assert "Paris" in whole["content"]

    @pytest.mark.parametrize("stream", [False, True])
    def test_the_engines_refusal_passes_through(self, pair, gateway, body, stream):
        call = gateway.post("/v1/completions", {**body, "prompt": "a " * 5000, "stream": stream})
        with pytest.raises(RequestFailed, match=r"status 400.*(length|long)"):
            call.text()
        pair.wait_until_no_pages_are_held()

    def test_a_hang_up_at_the_gateway_frees_the_engines_pages(self, pair, gateway, body):
        endless = {"prompt": prompts.story(30), "max_tokens": 500, "ignore_eos": True}
        call = gateway.post("/v1/completions", {**body, **endless})
        wait_until(lambda: pair.pages_in_use()[1], "decode to take the request")
        call.hang_up()
        wait_until(lambda: any(x.get("status") == 499 for x in log_lines(gateway)), "the hang-up")
        pair.wait_until_no_pages_are_held()


def log_lines(server):
    return [json.loads(line) for line in server.log().split("\n")[:-1]]


def successes(timeline):
    return {event.rank for event in timeline.events if event.what == "Success"}


def roles_with_successes(metrics):
    return {
        sample.labels["role"]
        for family in text_string_to_metric_families(metrics.get("/metrics"))
        for sample in family.samples
        if sample.labels.get("outcome") == "success" and sample.value
    }
