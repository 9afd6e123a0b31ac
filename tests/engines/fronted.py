"""kvbus's own gateway and fleet commands, with an engine's real servers behind them."""

import itertools
import json
import random
import re
import subprocess
import sys

import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvbus import control
from kvbus.messages.addresses import public_name
from tests.engines import prompts
from tests.engines.servers import RequestFailed, Server, free_port, running, traffic, wait_until


def service(name, flags, env=None):
    port = free_port()
    kind = name.partition("-")[0]  # the rest tells two logs apart
    command = [sys.executable, "-m", "kvbus", "serve", kind, "--http-port", port, *flags]
    return Server(name, command, port, env, health="/readyz")


class FrontedCases:
    engine: str

    @pytest.fixture
    def gateway(self, pair, nats):
        urls = ["--prefill-urls", pair.prefill.url, "--decode-urls", pair.decode.url]
        flags = ["--engine", self.engine, *urls]
        with running(server := service("gateway", flags, {"KVBUS_NATS": nats.url})):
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
        assert wait_until(lambda: room_by_id(nats, answer["id"]), "kvbus why") == room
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

    def test_several_prompts_and_samples_leave_nothing_held(self, pair, gateway, body):
        texts = [pair.complete(prompt, 8) for prompt in prompts.SHORT[:2]]
        asked = {**body, "prompt": prompts.SHORT[:2]}
        answer = gateway.post("/v1/completions", asked).json()
        assert [choice["text"] for choice in answer["choices"]] == texts
        one = gateway.post("/v1/completions", {**body, "prompt": prompts.SHORT[:1]}).json()
        assert one["choices"][0]["text"] == texts[0]

        asked |= {"n": 4, "temperature": 1, "ignore_eos": True}
        sampled = gateway.post("/v1/completions", asked).json()
        assert [choice["index"] for choice in sampled["choices"]] == [*range(8)]
        assert sampled["usage"]["completion_tokens"] == 8 * 8
        usage = {"stream": True, "stream_options": {"include_usage": True}}
        *chunks, last = events_of(gateway.post("/v1/completions", asked | usage))
        ended = [c["index"] for each in chunks for c in each["choices"] if c["finish_reason"]]
        assert sorted(ended) == [*range(8)]
        assert last["usage"]["prompt_tokens"] == answer["usage"]["prompt_tokens"]
        assert last["usage"]["completion_tokens"] == 8 * 8
        # Sooner than any timeout could free them.
        wait_until(lambda: pair.pages_in_use() == (0, 0), "all pages to be free", timeout=15)

    @pytest.mark.parametrize("stream", [False, True])
    def test_an_echo_has_the_prompts_log_probs(self, gateway, body, single, stream):
        def log_probs(server, **fields):
            asked = {**body, "prompt": prompts.SHORT[0], "echo": True, "logprobs": 1, **fields}
            call = server.post("/v1/completions", asked)
            choices = [
                c for e in (events_of(call) if fields else [call.json()]) for c in e["choices"]
            ]
            return [v for c in choices for v in (c["logprobs"] or {}).get("token_logprobs", ())]

        expected = log_probs(single)
        assert len(expected) > 8
        got = log_probs(gateway, **{"stream": True} if stream else {})
        assert got[1:] == pytest.approx(expected[1:], abs=1e-3)
        assert not [line for line in log_lines(gateway) if line["level"] != "info"]

    @pytest.mark.parametrize("stream", [False, True])
    @pytest.mark.parametrize("path", ["/v1/responses", "/v1/messages", "its own"])
    def test_the_other_generating_routes_hand_off(self, gateway, body, nats, path, stream):
        question = "What is the capital of France?"
        tokens = gateway.post("/tokenize", {"prompt": prompts.SHORT[0]}).json()["tokens"]
        greedy = {
            "temperature": 0,
            "max_new_tokens" if self.engine == "sglang" else "max_tokens": 8,
        }
        path, asked = {
            "/v1/responses": (path, {**body, "input": question, "max_output_tokens": 16}),
            "/v1/messages": (path, {**body, "messages": [{"role": "user", "content": question}]}),
            "sglang": ("/generate", {"input_ids": tokens, "sampling_params": greedy}),
            "vllm": ("/inference/v1/generate", {"token_ids": tokens, "sampling_params": greedy}),
        }[self.engine if path == "its own" else path]
        text = gateway.post(path, {**asked, "stream": stream}).text()
        paris = gateway.post("/tokenize", {"prompt": " Paris"}).json()["tokens"][0]
        assert "Paris" in text or str(paris) in text

        def ended():
            return [line for line in log_lines(gateway) if line["message"].startswith(path)]

        [line] = wait_until(ended, "the gateway's line")
        assert line["status"] == 200
        with control.Client(nats=nats.url) as fleet:
            wait_until(lambda: len(successes(fleet.why(int(line["room"])))) == 2, "the room")

    def test_an_error_has_the_rooms_reason_and_no_address(self, pair, gateway, body, nats):
        name = pair.decode.url.removeprefix("http://")
        with control.Client(nats=nats.url) as fleet:
            assert fleet.send(name, control.Set(failure_probability=1)).ok
            try:
                with pytest.raises(RequestFailed) as failure:
                    gateway.post(
                        "/v1/completions", {**body, "prompt": prompts.story("failing", 6)}
                    ).text()
            finally:
                assert fleet.send(name, control.Set(failure_probability=0)).ok
        message = str(failure.value).partition("status 5")[2]
        assert re.search(f"decode '{public_name(name)}' failed room .*failure_probability", message)
        assert "127.0.0.1" not in message
        pair.wait_until_no_pages_are_held()


def events_of(call):
    lines = call.text().splitlines()
    return [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]


def room_by_id(nats, request_id):
    command = [sys.executable, "-m", "kvbus", "why", request_id, "--json", "--nats", nats.url]
    told = subprocess.run(command, capture_output=True, text=True, check=False)
    return told.returncode == 0 and int(json.loads(told.stdout)["room"])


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


class FailoverCases:
    """An engine gives `twins`, two servers of "tiny" for each role on a `nats` of their own."""

    @pytest.fixture
    def gateway(self, twins, nats):
        flags = ["--worker-timeout", 5]
        with running(server := service("gateway", flags, {"KVBUS_NATS": nats.url})):
            wait_until(lambda: len(series(server, "server_ready", 1)) == 4, "four servers")
            yield server

    def ask(self, gateway, seed):
        body = {
            "prompt": random.Random(seed).choices(range(3, 200), k=40),
            "max_tokens": 8,
            "temperature": 0,
            "ignore_eos": True,
        }
        answer = gateway.post("/v1/completions", {"model": "tiny", **body}).json(timeout=60)
        return answer["choices"][0]["finish_reason"], answer["usage"]["completion_tokens"]

    @pytest.mark.parametrize("role", ["prefill", "decode"])
    def test_no_request_fails_as_a_server_comes_and_goes(self, twins, gateway, nats, role):
        seeds, victim = itertools.count(), twins[role][0]

        def served_by_it():
            labels = {"server": name_of(victim), "outcome": "ok"}
            return sum(series(gateway, "server_attempts_total", **labels))

        def go_on(by_it):
            count, own = len(answers), served_by_it()
            wait_until(lambda: len(answers) > count + 12, "more answers", every=0.2)
            if by_it:
                wait_until(lambda: served_by_it() > own + 2, "it to serve", every=0.2)

        def is_out():
            return not any(series(gateway, "server_ready", server=name_of(victim)))

        with (
            control.Client(nats=nats.url) as fleet,
            traffic(lambda: self.ask(gateway, next(seeds)), clients=3) as answers,
        ):
            go_on(by_it=True)
            assert fleet.send(name_of(victim), control.Drain()).ok
            go_on(by_it=False)
            assert series(gateway, "retries_total") == [0]
            assert fleet.send(name_of(victim), control.Resume()).ok
            go_on(by_it=True)
            with victim.frozen():
                wait_until(is_out, "the gateway to notice", every=0.2)
                go_on(by_it=False)
            go_on(by_it=True)
            for end in (victim.terminate, victim.kill):
                end()
                wait_until(is_out, "the gateway to notice", every=0.2)
                go_on(by_it=False)
                victim.restart()
                go_on(by_it=True)
        assert set(map(str, answers)) == {"('length', 8)"}
        slowest = max(line.get("seconds", 0) for line in log_lines(gateway))
        print(f"{len(answers)} requests, of which the slowest took {slowest:.1f} s")
        other = twins[role][1]
        assert other.log().count("GET /v1/models") < 10


def name_of(server):
    """As its agent has it."""
    return f"127.0.0.1:{getattr(server, 'bootstrap_port', server.url.rpartition(':')[2])}"


def series(gateway, name, value=None, **labels):
    return [
        sample.value
        for family in text_string_to_metric_families(gateway.get("/metrics"))
        for sample in family.samples
        if sample.name == f"kvbus_gateway_{name}"
        and labels.items() <= sample.labels.items()
        and value in (None, sample.value)
    ]
