"""The gateway's API, with the openai client, on a stack that no test here disturbs."""

import json
import re
from unittest.mock import ANY

import openai
import pytest

from tests.docs import DOCS
from tests.support.host import until
from tests.support.served import Site, fetch

pytestmark = pytest.mark.xdist_group("gateway")

KEY = "s3cret-key"
MODEL = "synthetic"  # it repeats the prompt, from KV whose every byte it checks


@pytest.fixture(scope="module")
def site(nats):
    with Site(nats.url) as site:
        sizes = {"chunk_tokens": 20, "page_size": 7, "pool_tokens": 1 << 15}
        site.start("p0", "d0", gateway={"api_key": KEY}, **sizes)
        site.add("d1", transports="tcp", pool_tokens=1 << 15)
        yield site


@pytest.fixture
def client(site):
    return site.client(KEY)


def chat(text):
    return {"model": MODEL, "messages": [{"role": "user", "content": text}]}


def test_models_lists_what_the_workers_serve(client):
    assert [model.id for model in client.models.list()] == [MODEL]


@pytest.mark.parametrize("prompt", ["naïve ☃", ["naïve ☃"], list("naïve ☃".encode())])
def test_a_completion(client, prompt):
    answer = client.completions.create(model=MODEL, prompt=prompt, n=1, user="u", seed=-1)
    assert (answer.choices[0].text, answer.choices[0].finish_reason) == ("naïve ☃", "stop")
    assert (answer.usage.prompt_tokens, answer.usage.total_tokens) == (10, 21)


def test_a_chat_of_several_turns(client):
    parts = [{"type": "text", "text": "b"}, {"type": "text", "text": "c"}]
    messages = [{"role": "developer", "content": "a"}, {"role": "user", "content": parts}]
    [choice] = client.chat.completions.create(model=MODEL, messages=messages).choices
    assert (choice.message.role, choice.message.content) == ("assistant", "a\nbc")
    [cut] = client.chat.completions.create(**chat("abc"), max_completion_tokens=1).choices
    assert (cut.message.content, cut.finish_reason) == ("a", "length")


def test_streams_hold_back_half_a_character_and_half_a_stop_string(client):
    usage = {"include_usage": True}
    *chunks, last = client.chat.completions.create(
        **chat("é<e<end>x"), stop=["<end>"], stream=True, stream_options=usage
    )
    assert [chunk.choices[0].delta.content for chunk in chunks] == ["", "é", "<e", ""]
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == (
        "assistant",
        "stop",
    )
    assert (last.choices, last.usage.completion_tokens) == ([], 9)
    stream = client.completions.create(model=MODEL, prompt="x" * 20, stream=True)
    assert "".join(chunk.choices[0].text for chunk in stream) == "x" * 16


def test_fields_that_ask_for_nothing_are_served_and_so_is_ignore_eos(client):
    nothing = {"ignore_eos": False, "repetition_penalty": 1.0, "top_k": -1, "logprobs": False}
    nothing |= {"stop_token_ids": [], "skip_special_tokens": True, "echo": False, "best_of": None}
    answer = client.completions.create(model=MODEL, prompt="ab", extra_body=nothing)
    assert (answer.choices[0].text, answer.usage.completion_tokens) == ("ab", 3)
    answer = client.completions.create(model=MODEL, prompt="ab", extra_body={"ignore_eos": True})
    assert (answer.choices[0].finish_reason, answer.usage.completion_tokens) == ("length", 16)


def test_several_prompts_and_samples_come_back_as_one_answer(client):
    prompts = [f"prompt {n}" for n in range(10)]
    expected = [prompt for prompt in prompts for _ in range(3)]
    asked = {"model": MODEL, "prompt": prompts, "n": 3}
    answer = client.completions.create(**asked)
    assert [(each.index, each.text) for each in answer.choices] == list(enumerate(expected))
    assert answer.usage.to_dict() == {
        "prompt_tokens": 80,
        "completion_tokens": 270,
        "total_tokens": 350,
        "prompt_tokens_details": ANY,
    }

    usage = {"include_usage": True}
    *chunks, last = client.completions.create(**asked, stream=True, stream_options=usage)
    texts = [""] * len(expected)
    for chunk in chunks:
        texts[chunk.choices[0].index] += chunk.choices[0].text
    counts = answer.usage.to_dict() | {"prompt_tokens_details": ANY}  # more is cached by now
    assert (texts, last.choices, last.usage.to_dict()) == (expected, [], counts)
    assert {chunk.id for chunk in chunks} == {last.id}
    choices = client.chat.completions.create(**chat("hi"), n=2).choices
    assert [(each.index, each.message.content) for each in choices] == [(0, "hi"), (1, "hi")]


def test_one_bad_prompt_fails_the_whole_list(site, client):
    with pytest.raises(openai.BadRequestError, match="no tokens"):
        client.completions.create(model=MODEL, prompt=["a" * 200, ""], max_tokens=200)
    site.wait_until_idle("p0", "d0", "d1")


def test_health_and_the_tokenizer(site):
    def post(path, key=KEY, **body):
        status, text = fetch(site.gateway.url + path, json.dumps(body).encode(), {"X-Api-Key": key})
        return json.loads(text) if status == 200 else (status, json.loads(text)["error"]["message"])

    assert site.gateway.get("/health") == (200, "ok\n")
    assert post("/tokenize", model=MODEL, prompt="hi")["tokens"] == [104, 105]
    assert post("/tokenize", messages=chat("hi")["messages"])["count"] == 2
    assert post("/detokenize", tokens=[104, 105]) == {"prompt": "hi"}
    assert post("/detokenize", tokens=[999]) == (
        400,
        "bad request: token ids must be from 0 to 256",
    )
    assert post("/tokenize", "wrong", prompt="hi")[0] == 401
    assert post("/generate", text="hi") == (
        404,
        "can't POST /generate: only sglang servers have it",
    )


def test_a_requests_id_and_trace_reach_both_workers(site, client):
    context = {"X-Request-Id": "ours 1", "traceparent": f"00-{'1' * 32}-{'2' * 16}-01"}
    response = client.chat.completions.with_raw_response.create(**chat("a"), extra_headers=context)
    assert response.headers["X-Request-Id"] == "ours 1"
    facts = {"request_id": "ours 1", "traceparent": context["traceparent"]}
    until(lambda: sum(len(worker.logged(**facts)) for worker in site.workers.values()) == 2)
    until(lambda: site.gateway.logged(request_id="ours 1", status=200))


def test_streams_are_timed(site, client):
    before = site.gateway.scrape()
    assert len(list(client.completions.create(model=MODEL, prompt="abcd", stream=True))) == 5
    after = site.gateway.scrape()
    names = (f"kvbus_gateway_{name}_token_seconds_count" for name in ("first", "inter"))
    assert [after(name) - before(name) for name in names] == [1, 3]


def test_the_manual_has_every_metric(site):
    manual = (DOCS / "gateway.md").read_text()
    names = re.findall(r"# TYPE kvbus_gateway_(\w+)(?<!_created) ", site.gateway.get("/metrics")[1])
    assert len(names) > 10
    assert [name for name in names if f"`{name}" not in manual] == []


def test_many_requests_at_once_each_get_their_own_kv_from_both_decoders(site, client, threads):
    before = [site.load(name, "traffic")["success"] for name in ("d0", "d1")]
    prompts = [f"{n}:" * (1 + 3 * n) for n in range(48)]
    answers = threads.map(lambda text: client.chat.completions.create(**chat(text)), prompts)
    assert [answer.choices[0].message.content for answer in answers] == prompts
    site.wait_until_idle("p0", "d0", "d1")
    d0, d1 = (
        site.load(n, "traffic")["success"] - had
        for n, had in zip(("d0", "d1"), before, strict=True)
    )
    assert (d0 + d1, min(d0, d1) > 0) == (48, True)


def test_every_services_log_carries_the_room(site, client):
    response = client.chat.completions.with_raw_response.create(**chat("hello"))
    room = response.headers["X-KVBus-Room"]
    assert response.parse().id == f"chatcmpl-{room}"
    services = [site.gateway, *site.workers.values()]
    until(lambda: sum(len(service.logged(room=room, code="ok")) for service in services) == 3)
    assert not any(KEY in s.log_text() or "hello" in s.log_text() for s in services)


def test_the_key_guards_the_api_and_only_a_gateway_may_call_a_worker(site):
    with pytest.raises(openai.AuthenticationError):
        site.client("wrong").models.list()
    assert site.gateway.get("/v1/models")[0] == 401
    assert site.gateway.get("/healthz")[0] == 200
    job = json.dumps({"room": 1, "prompt": "x"}).encode()
    assert fetch(site.workers["p0"].url + "/run", job, {"Authorization": f"Bearer {KEY}"})[0] == 401


BAD = {
    "JSON is malformed": (400, b"{nope"),
    "Expected `object`": (400, b"[]"),
    "UTF-8": (400, b'{"model": "\xff"}'),
    "missing required field `model`": (400, b"{}"),
    "over the limit": (413, b" " * (17 << 20)),
    "$.model": (400, {"model": "x" * 2000}),
    "far over the model's context": (400, {"prompt": "x" * (5 << 20)}),
    "no model 'synthetik'; did you mean 'synthetic'": (404, {"model": "synthetik"}),
    "missing required field `prompt`": (400, {"prompt": None}),
    "the prompt has no tokens": (400, {"prompt": ""}),
    "token ids must be from 0 to 256": (400, {"prompt": [1, 1 << 70]}),
    "at most 1024 sequences": (400, {"prompt": ["a"] * 2000}),
    "far over any model's context": (400, {"prompt": [1] * (1 << 20)}),
    "over 256 fields": (400, dict.fromkeys(map(str, range(300)))),
    "$.max_tokens": (400, {"max_tokens": 0}),
    "$.temperature": (400, {"temperature": 3}),
    "$.stop": (400, {"stop": [""]}),
    "did you mean 'temperature'": (400, {"temprature": 1}),
    "`n`: Expected `int` >= 1": (400, {"n": 0}),
    "don't support `repetition_penalty`": (400, {"repetition_penalty": 1.1}),
    "don't support `logprobs`": (400, {"logprobs": 0}),
    "don't fit in the model's context": (400, {"max_tokens": 1 << 17}),
    "the prompt has 40000 tokens, and the pool holds": (400, {"prompt": "x" * 40000}),
}


@pytest.mark.parametrize("words", BAD)
def test_a_bad_request_gets_a_4xx_that_names_the_cause(site, words):
    status, body = BAD[words]
    if isinstance(body, dict):
        body = json.dumps({"model": MODEL, "prompt": "x", **body}).encode()
    got, text = fetch(
        f"{site.gateway.url}/v1/completions", body, {"Authorization": f"Bearer {KEY}"}
    )
    assert (got, words in json.loads(text)["error"]["message"]) == (status, True), text


def test_an_unknown_route_gets_an_error_in_openais_form(client):
    with pytest.raises(openai.NotFoundError, match="can't POST /v1/embeddings"):
        client.embeddings.create(model=MODEL, input="x")
