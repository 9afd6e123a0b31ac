"""A vLLM decode with blocks of 32 tokens, behind prefills that keep their KV in another form."""

import json

import pytest

from tests.engines import prompts
from tests.engines.fronted import service
from tests.engines.servers import RELEASE, RequestFailed, ends_of, running, wait_until
from tests.engines.sglang import servers as sglang
from tests.engines.vllm.deployment import NO_WORKER_PROCESS, VllmPair, with_kvbus


@pytest.fixture(scope="module")
def site(real_servers, nats):
    oldest, newest = ends_of("sglang")
    return sglang.Site(nats.url, release=oldest if ends_of("vllm")[0] == RELEASE else newest)


@pytest.fixture(scope="module")
def prefill(site):
    """SGLang, with pages of 16 tokens, and K and V apart."""
    with running(server := site.prefill("for-vllm", "--served-model-name smol")):
        yield server


@pytest.fixture(scope="module")
def gateway(prefill, pair):
    urls = ["--prefill-urls", prefill.url, "--decode-urls", pair.decode.url]
    with running(server := service("gateway", ["--engine", "sglang", "--retries", 0, *urls])):
        yield server


def complete(gateway, prompt):
    body = {"model": "smol", "prompt": prompt, "temperature": 0, "max_tokens": 16}
    return gateway.post("/v1/completions", body).json()["choices"][0]["text"]


@pytest.mark.parametrize(
    "prompt", ["Hello there", prompts.story(70, 4), prompts.story(71)], ids=len
)
def test_sglangs_kv_gives_a_single_servers_text(gateway, pair, single, prompt):
    before = pair.decode.tokens_loaded()
    assert complete(gateway, prompt) == single.complete(prompt)
    assert pair.decode.tokens_loaded() - before == single.count_tokens(prompt)


def test_sglangs_zeroed_kv_gives_another_text(site, gateway, single):
    with site.switched_on("zero-sent"):
        assert complete(gateway, prompts.story(72)) != single.complete(prompts.story(72))


def test_sglang_sends_only_what_vllm_has_not_cached(gateway, pair, single):
    first = prompts.story(73, sentences=12)
    longer = f"{first} 73. {prompts.story(74, sentences=5)}"
    complete(gateway, first)
    before = pair.decode.tokens_loaded()
    assert complete(gateway, longer) == single.complete(longer)
    cached = single.count_tokens(first) // 32 * 32
    assert 0 < pair.decode.tokens_loaded() - before <= single.count_tokens(longer) - cached


def test_a_chat_streams_from_sglangs_kv(gateway, single):
    body = {"model": "smol", "temperature": 0, "max_tokens": 8}
    body["messages"] = [{"role": "user", "content": "What is the capital of Italy?"}]
    stream = gateway.post("/v1/chat/completions", {**body, "stream": True}).text()
    *events, _ = (event.removeprefix("data: ") for event in stream.strip().split("\n\n"))
    text = "".join(json.loads(e)["choices"][0]["delta"].get("content") or "" for e in events)
    alone = single.post("/v1/chat/completions", body).json()["choices"][0]["message"]["content"]
    assert text == alone


def test_sglang_refuses_vllm_the_kv_of_other_tokens(prefill, pair):
    room, name = sglang.new_room(), f"127.0.0.1:{prefill.bootstrap_port}"
    bootstrap = {"bootstrap_host": "127.0.0.1", "bootstrap_port": prefill.bootstrap_port}
    ticket = {"remote_engine": "sglang", "remote_engine_id": name, "remote_room": f"{room:016x}"}
    sent = prefill.post("/generate", sglang.greedy([5, 6, 7], bootstrap_room=room, **bootstrap))
    with pytest.raises(RequestFailed, match="status 500"):
        pair.decode.complete([5, 6, 8], kv_transfer_params={"do_remote_prefill": True, **ticket})
    with pytest.raises(RequestFailed, match="prompt differs"):
        sent.text()
    wait_until(lambda: not prefill.tokens_in_use(), "SGLang to free its pages")


def test_cpu_servers_may_differ_in_block_size(pair, single, nats):
    other = with_kvbus(
        "blocks-of-96", "kv_producer", nats, "--block-size", 96, env=NO_WORKER_PROCESS
    )
    with running(other):
        prompt = prompts.story(75)
        text, loaded = VllmPair(other, pair.decode).complete_and_count(prompt)
    assert (text, loaded) == (single.complete(prompt), single.count_tokens(prompt))
