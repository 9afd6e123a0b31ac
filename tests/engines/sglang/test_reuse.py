"""Streams that outlive their decode, samples that share a prompt, and servers that change roles.

A prefill and two decodes of a tiny model, behind kvbus's gateway. The decodes differ in their page
size and in how they stream. The model has learnt one answer with reasoning, emoji and a tool call.
"""

import contextlib
import json
import random
import re
from types import SimpleNamespace

import pytest

from kvbus import control
from kvbus.tools.local.nats_server import NatsServer
from tests.engines.fronted import events_of, name_of, series, service
from tests.engines.servers import NATS_SERVER, RequestFailed, free_port, running, wait_until
from tests.engines.sglang.servers import PAGE_SIZE, Pair, Site, new_room
from tests.engines.sglang.tiny import Tiny

SHARED = """
    --served-model-name tiny --enable-cache-report --reasoning-parser deepseek-r1
    --tool-call-parser qwen3_coder
"""
SWITCHING = f"{SHARED} --enable-pd-role-switch"
AS_DECODE = """
    --disaggregation-decode-retraction-backup cpu_tensor --disaggregation-decode-enable-radix-cache
"""
STREAM = {
    "model": "tiny",
    "temperature": 0,
    "stream": True,
    "stream_options": {"include_usage": True},
}
REASONING, CONTENT = "An owl 🦉, a fox 🦊, an owl.", "On it 🙂"
ARGUMENTS = {"animal": "an owl 🦉"}
CALL = "<function=find>\n<parameter=animal>\nan owl 🦉\n</parameter>\n</function>"
PARAMETERS = {"type": "object", "properties": {"animal": {"type": "string"}}}
CHAT = {
    **STREAM,
    "messages": [{"role": "user", "content": "Find one."}],
    "tools": [{"type": "function", "function": {"name": "find", "parameters": PARAMETERS}}],
}


@pytest.fixture(scope="module")
def nats():
    with NatsServer(NATS_SERVER) as server:
        yield server


@pytest.fixture(scope="module")
def fleet(real_servers, nats, operator, tmp_path_factory):
    model = Tiny(tmp_path_factory.mktemp("tiny"))
    model.learn(CHAT["messages"], f"{REASONING}</think>{CONTENT}<tool_call>\n{CALL}\n</tool_call>")
    site, port = Site(nats.url, model=model.folder), free_port()
    prefill = site.prefill("prefill-switching", f"{SWITCHING} {AS_DECODE}")
    first = site.decode("decode-switching", f"{SWITCHING} --disaggregation-bootstrap-port {port}")
    first.bootstrap_port = port
    second = site.decode("decode-deltas", f"{SHARED} --page-size 32 --incremental-streaming-output")
    gateway = service("gateway-reuse", ["--worker-timeout", 5], {"KVBUS_NATS": nats.url})
    with running(prefill, first, second, gateway):
        yield SimpleNamespace(
            model=model, site=site, prefill=prefill, first=first, second=second, gateway=gateway
        )


@pytest.fixture
def gateway(fleet, operator):
    """Before and after a test, all three servers take requests at full speed."""
    wait_until(lambda: ready(fleet.gateway) == 3, "three servers")
    yield fleet.gateway
    for decode in (fleet.first, fleet.second):
        operator.do(decode, control.Resume())
        operator.do(decode, control.SlowDown(0))


def ready(gateway, **labels):
    return sum(series(gateway, "server_ready", **labels))


def resumed(gateway, outcome="ok"):
    return sum(series(gateway, "reuses_total", kind="resume", outcome=outcome))


def completion(seed, length=40, **more):
    prompt = random.Random(seed).choices(range(100, 9000), k=length)
    endless = {"max_tokens": 150, "ignore_eos": True, "return_token_ids": True}
    return {**STREAM, "prompt": prompt, **endless, **more}


def merged(events):
    """All that a client makes of a stream, but for what is drawn or cached."""
    choices = [choice for event in events for choice in event["choices"]]
    deltas = [choice.get("delta") or choice for choice in choices]
    calls = [call for delta in deltas for call in delta.get("tool_calls") or ()]
    assert len({event["id"] for event in events}) == 1

    def joined(parts, name):
        return "".join(part.get(name) or "" for part in parts)

    return {
        **{name: joined(deltas, name) for name in ("text", "role", "content", "reasoning_content")},
        **{name: joined([c["function"] for c in calls], name) for name in ("name", "arguments")},
        "call_ids": len({call["id"] for call in calls if call.get("id")}),
        "token_ids": [token for choice in choices for token in choice.get("token_ids") or ()],
        "finish": joined(choices, "finish_reason"),
        "usage": events[-1]["usage"] | {"prompt_tokens_details": None},
    }


# ---- The servers' part, with the test as their gateway ----


def stream_of(fleet, decode, path, body, marks):
    """Its events in order: each is a mark, or an event's JSON."""
    room = {"bootstrap_host": "127.0.0.1", "bootstrap_port": fleet.prefill.bootstrap_port}
    body = {**body, **room, "bootstrap_room": new_room(), "kvbus_marks": marks}
    on_prefill = fleet.prefill.post(path, body | {"stream": False, "stream_options": None})
    try:
        lines = decode.post(path, body).text().split("\n\n")
    finally:
        on_prefill.hang_up()
    wanted = (line for line in lines if line.startswith(("data: {", ": kvbus-mark ")))
    return [json.loads(line[line.index("{") :]) for line in wanted]


def split(stream):
    return [x for x in stream if "steps" not in x], [x for x in stream if "steps" in x]


def resumed_at_each_mark(fleet, old, new, path, body):
    """The answer of an undisturbed stream. It is the same wherever `new` takes over."""
    whole = stream_of(fleet, old, path, body, [])
    expected, cuts = merged(split(whole)[0]), [n for n, x in enumerate(whole) if "steps" in x]
    assert len(cuts) > 3
    for cut in cuts:
        seen, marks = split(whole[: cut + 1])
        rest, _ = split(stream_of(fleet, new, path, body, marks))
        assert merged(seen + rest) == expected, marks[-1]
        assert rest[-1]["usage"] == whole[-1]["usage"]
    return expected


@pytest.fixture
def stepwise(fleet, operator, gateway):
    """A decode that is slow enough for each token to have a step of its own."""

    def slowed(decode):
        operator.do(decode, control.SlowDown(0.02))
        return decode

    return slowed


@pytest.mark.parametrize("names", [("first", "second"), ("second", "first")], ids="-to-".join)
def test_a_chat_with_reasoning_and_a_tool_call_resumes_anywhere(fleet, stepwise, names):
    old, new = (getattr(fleet, name) for name in names)
    answer = resumed_at_each_mark(fleet, stepwise(old), new, "/v1/chat/completions", CHAT)
    assert (answer["reasoning_content"], answer["content"]) == (REASONING, CONTENT)
    assert (answer["name"], json.loads(answer["arguments"])) == ("find", ARGUMENTS)
    assert (answer["finish"], answer["call_ids"]) == ("tool_calls", 1)
    assert 0 < answer["usage"]["reasoning_tokens"] < answer["usage"]["completion_tokens"]


def test_a_stop_string_of_several_tokens_holds_wherever_it_resumes(fleet, stepwise):
    body = CHAT | {"stop": [", an owl"], "tools": None}
    answer = resumed_at_each_mark(
        fleet, stepwise(fleet.first), fleet.second, "/v1/chat/completions", body
    )
    assert (answer["reasoning_content"], answer["finish"]) == ("An owl 🦉, a fox 🦊", "stop")


def test_a_completion_keeps_its_echo_its_token_ids_and_its_length(fleet, stepwise):
    body = completion(1, max_tokens=12, min_tokens=6, echo=True)
    answer = resumed_at_each_mark(
        fleet, stepwise(fleet.second), fleet.first, "/v1/completions", body
    )
    assert (len(answer["token_ids"]), answer["finish"]) == (12, "length")


@pytest.mark.parametrize(
    "field", [{"frequency_penalty": 0.5}, {"logprobs": 1}, {"stop_regex": "x+y"}], ids=str
)
def test_a_request_that_would_go_on_differently_is_not_marked(fleet, gateway, field):
    body = completion(2, max_tokens=8, **field)
    events, marks = split(stream_of(fleet, fleet.first, "/v1/completions", body, []))
    assert (merged(events)["usage"]["completion_tokens"], marks) == (8, [])


def test_marks_that_do_not_fit_are_refused(fleet, stepwise):
    body = completion(3, max_tokens=8)
    _, marks = split(stream_of(fleet, stepwise(fleet.first), "/v1/completions", body, []))
    first = marks[0]
    for wrong, fields, reason in [
        (marks[1:], {}, "first mark"),
        ([first | {"steps": [[[-1], "", 0]]}], {}, "kvbus_marks"),
        ([first | {"steps": [[[10**6], "", 0]]}], {}, "vocabulary"),
        ([first | {"head": first["head"] | {"parsers": "no parser"}}], {}, "began with no parser"),
        (marks, {"max_tokens": 1}, "too long"),
        (marks, {"presence_penalty": 1}, "presence_penalty"),
    ]:
        call = fleet.first.post("/v1/completions", body | fields | {"kvbus_marks": wrong})
        try:
            (refusal,) = events_of(call)
        except RequestFailed as error:
            refusal = str(error)
        assert re.search(f"{reason}.*400", str(refusal))


# ---- Through the gateway ----


@contextlib.contextmanager
def streaming(fleet, operator, on, *bodies, alone=False):
    """These streams run on one decode during the block, and each ends as if undisturbed."""
    gateway, other = fleet.gateway, fleet.second if on is fleet.first else fleet.first

    def post():
        return [gateway.post("/v1/completions", body) for body in bodies]

    def writes():
        return sum(series(gateway, "inter_token_seconds_count"))

    expected = [merged(events_of(call)) for call in post()]
    assert all(len(set(answer["token_ids"])) > 5 for answer in expected)
    operator.do(other, control.Drain())
    operator.do(on, control.SlowDown(0.05))
    wait_until(lambda: ready(gateway, role="decode") == 1, "the gateway to notice")
    before, calls = writes(), post()
    wait_until(
        lambda: on.running_requests() == len(bodies) and writes() > before + 10 * len(bodies),
        "the streams to begin",
    )
    if not alone:
        operator.do(other, control.Resume())
        wait_until(lambda: ready(gateway, role="decode") == 2, "the gateway to notice")
    yield
    for call, answer in zip(calls, expected, strict=True):
        assert "kvbus-m" not in call.text()
        assert len({event["created"] for event in events_of(call)}) == 1
        assert merged(events_of(call)) == answer


def test_a_drain_moves_streams_and_waits_for_those_that_cannot_move(fleet, operator, gateway):
    before = resumed(gateway)
    bodies = completion(4), completion(5), completion(6, frequency_penalty=1)
    with streaming(fleet, operator, fleet.first, *bodies):
        said = operator.do(fleet.first, control.Drain(migrate=True)).replies[0].message
        assert "moves no KV" in said
        wait_until(lambda: not fleet.first.tokens_in_use(), "its pages to be free")
    assert resumed(gateway) == before + 2
    assert series(gateway, "retries_total") == [0]
    wait_until(lambda: not any(series(gateway, "server_requests")), "all calls to end")


def test_with_no_other_decode_a_stream_stays(fleet, operator, gateway):
    before = resumed(gateway)
    with streaming(fleet, operator, fleet.first, completion(7), alone=True):
        operator.do(fleet.first, control.Drain(migrate=True))
    assert resumed(gateway) == before


def test_a_stream_whose_move_fails_goes_on_where_it_was(fleet, operator, gateway):
    before = resumed(gateway), resumed(gateway, "failed")
    with streaming(fleet, operator, fleet.first, completion(8)):
        operator.do(fleet.second, control.Set(failure_probability=1))
        try:
            operator.do(fleet.first, control.Drain(migrate=True))
        finally:
            operator.do(fleet.second, control.Set(failure_probability=0))
    assert resumed(gateway) == before[0]
    assert resumed(gateway, "failed") > before[1]


def test_samples_find_a_long_prompt_in_prefills_cache(fleet, gateway):
    def computed():
        counts = (fleet.prefill.metric(f"{name}_tokens_total") for name in ("prompt", "cached"))
        return next(counts) - next(counts)

    before = computed()
    body = completion(9, 300, n=4, max_tokens=4, temperature=2, stream=False, stream_options=None)
    answer = gateway.post("/v1/completions", body).json()
    assert len({choice["text"] for choice in answer["choices"]}) == 4
    assert computed() - before == 300 + 3 * (300 % PAGE_SIZE)


@pytest.mark.parametrize(("name", "end"), [("first", "terminate"), ("second", "kill")])
def test_streams_outlive_their_decode(fleet, operator, gateway, name, end):
    decode, before = getattr(fleet, name), resumed(gateway)
    try:
        with streaming(fleet, operator, decode, completion(10), completion(11)):
            getattr(decode, end)()
        assert resumed(gateway) == before + 2
    finally:
        decode.restart()
        operator.wait_for_agents(decode)


# ---- Roles ----


def test_two_servers_swap_roles_and_keep_their_streams_and_settings(fleet, operator, gateway):
    prefill, decode = fleet.prefill, fleet.first

    def serves_as(server, role):
        wait_until(lambda: ready(gateway, role=role, server=name_of(server)), "its new role")

    operator.do_all(control.Set(weights_version="kept", waiting_timeout=77))
    with streaming(fleet, operator, decode, completion(12)):
        operator.do(decode, control.SetRole("prefill"))
    operator.do(decode, control.SlowDown(0))
    operator.do(prefill, control.SetRole("decode"))
    serves_as(decode, "prefill")
    serves_as(prefill, "decode")
    assert "already" in operator.do(prefill, control.SetRole("decode")).replies[0].message
    assert operator.version(prefill) == operator.version(decode) == "kept"
    settings = operator.do(decode, control.Get(names=("waiting_timeout",))).replies[0].value
    assert settings == {"waiting_timeout": 77}
    for seed in (1, 1, 2):
        assert fleet.model.agrees_with(Pair(fleet.site, decode, prefill), seed)
    assert merged(events_of(gateway.post("/v1/chat/completions", CHAT)))["content"] == CONTENT

    operator.do(prefill, control.SetRole("prefill"))
    decode.admin("/pd_role_switch", new_role="decode", decode_cuda_graph_memory_gb=0)
    serves_as(prefill, "prefill")
    serves_as(decode, "decode")
    assert fleet.model.agrees_with(Pair(fleet.site, prefill, decode), 3)
