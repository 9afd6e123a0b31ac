"""Real vLLM servers, one rank each."""

import json

import pytest

from kvbus import control
from tests.engines import prompts
from tests.engines.cases import PairCases
from tests.engines.servers import RELEASE, RequestFailed, ends_of, running, wait_until
from tests.engines.vllm.deployment import FOR_PREFILL, NO_WORKER_PROCESS, VllmPair, with_kvbus

BLOCK = 32
OLDEST = ends_of("vllm")[0]


@pytest.mark.short
def test_decode_continues_from_the_loaded_kv(pair):
    prompt = prompts.story(20, sentences=20)
    text, loaded = pair.complete_and_count(prompt)
    assert loaded == pair.prefill.count_tokens(prompt)
    assert "paired with prefill" in pair.decode.log()
    assert text == pair.prefill.complete(prompt)  # without parameters, it is a plain server
    pair.wait_until_no_pages_are_held()


class TestPair(PairCases):
    pass


def test_decode_loads_only_what_its_prefix_cache_lacks(pair, single):
    first = prompts.story(21, sentences=12)
    longer = f"{first} 21. {prompts.story(22, sentences=12)}"
    cached = pair.prefill.count_tokens(first) // BLOCK * BLOCK
    assert cached >= 2 * BLOCK
    pair.complete(first, max_tokens=1)

    total = pair.prefill.count_tokens(longer)
    assert pair.complete_and_count(longer) == (single.complete(longer), total - cached)
    # vLLM never counts the block with the last token as a hit.
    assert pair.complete_and_count(longer) == (single.complete(longer), (total - 1) % BLOCK + 1)
    pair.wait_until_no_pages_are_held()


if RELEASE != OLDEST:

    def test_this_release_pairs_with_the_oldest_in_both_directions(pair, single, nats):
        common = {"env": NO_WORKER_PROCESS, "release": OLDEST}
        prefill = with_kvbus("oldest-prefill", "kv_producer", nats, **common)
        decode = with_kvbus("oldest-decode", "kv_consumer", nats, **common)
        with running(prefill, decode):
            versions = {json.loads(s.get("/version"))["version"] for s in (prefill, pair.prefill)}
            assert len(versions) == 2
            mixed = VllmPair(prefill, pair.decode), VllmPair(pair.prefill, decode)
            for seed, upgrading in enumerate(mixed, 40):
                prompt = prompts.story(seed, sentences=12)
                expected = single.complete(prompt), single.count_tokens(prompt)
                assert upgrading.complete_and_count(prompt) == expected
                upgrading.wait_until_no_pages_are_held()


def test_a_streamed_chat(pair, single):
    body = {"messages": [{"role": "user", "content": "Name three seas."}], "temperature": 0}
    body["max_tokens"] = 16
    path = "/v1/chat/completions"
    ticket = pair.prefill.post(path, body | FOR_PREFILL).json()["kv_transfer_params"]
    before = pair.decode.tokens_loaded()
    stream = pair.decode.post(path, body | {"kv_transfer_params": ticket, "stream": True}).text()
    events = [json.loads(line[6:]) for line in stream.splitlines() if line.startswith("data: {")]
    text = "".join(event["choices"][0]["delta"].get("content", "") for event in events)
    assert text == single.post(path, body).json()["choices"][0]["message"]["content"]
    assert pair.decode.tokens_loaded() > before


def test_a_request_that_decode_refuses_frees_prefills_blocks(pair):
    prompt = prompts.story(23, sentences=4)
    ticket = pair.ticket(prompt)
    assert pair.pages_in_use()[0] > 0
    with pytest.raises(RequestFailed, match="status 400"):
        pair.decode.complete(prompt, max_tokens=5000, kv_transfer_params=ticket)
    pair.wait_until_no_pages_are_held()


@pytest.mark.parametrize(
    "fields",
    [
        {"kv_transfer_params": {"do_remote_prefill": True}},
        {"kv_transfer_params": {"do_remote_prefill": 1, "remote_engine_id": [], "remote_room": {}}},
        {"vllm_xargs": {"kv_transfer_params": "not an object"}},
    ],
)
def test_malformed_parameters_fail_that_request_only(pair, single, fields):
    with pytest.raises(RequestFailed, match=r"status [45]00"):
        pair.decode.complete(prompts.SHORT[0], **fields)
    assert pair.complete(prompts.SHORT[0]) == single.complete(prompts.SHORT[0])


def test_cancel_frees_prefills_blocks(pair, nats):
    ticket = pair.ticket(prompts.story(25, sentences=4))
    assert pair.pages_in_use()[0] > 0
    with control.Client(nats=nats.url) as fleet:
        fleet.cancel(ticket["remote_engine_id"], int(ticket["remote_room"], 16)).result()
    wait_until(lambda: pair.pages_in_use() == (0, 0), "free blocks, before they expire", timeout=10)


def test_blocks_are_held_for_a_queued_request_and_for_no_other(real_servers, nats):
    options = {"bootstrap_timeout": 4, "waiting_timeout": 2}
    common = {"env": NO_WORKER_PROCESS, "kv_connector_extra_config": options}
    prefill = with_kvbus("impatient", "kv_producer", nats, **common)
    decode = with_kvbus("one-at-a-time", "kv_consumer", nats, "--max-num-seqs", 1, **common)
    pair, prompt = VllmPair(prefill, decode), prompts.story(26, sentences=8)
    with running(prefill, decode):
        ahead = decode.ask("Once", max_tokens=1000, ignore_eos=True)
        wait_until(lambda: decode.metric("num_requests_running"), "decode to be full")
        queued = decode.ask(prompt, kv_transfer_params=pair.ticket(prompt))
        stranded = pair.ticket(prompts.story(27, sentences=4))  # opened later, so it expires later
        expiry = f"room {int(stranded['remote_room'], 16)}"
        wait_until(lambda: expiry in prefill.log(), "the stranded room to expire")
        assert (decode.metric("num_requests_waiting"), decode.tokens_loaded()) == (1, 0)

        ahead.hang_up()
        assert queued.json()["choices"][0]["text"] == prefill.complete(prompt)
        assert decode.tokens_loaded() == pair.prefill.count_tokens(prompt)
        pair.wait_until_no_pages_are_held()


def test_recompute_answers_when_prefill_has_let_the_blocks_expire(real_servers, nats, single):
    options = {"bootstrap_timeout": 3}
    prefill = with_kvbus("expiring", "kv_producer", nats, kv_connector_extra_config=options)
    decode = with_kvbus("recomputing", "kv_consumer", nats, kv_load_failure_policy="recompute")
    pair, prompt = VllmPair(prefill, decode), prompts.story(24, sentences=8)
    with running(prefill, decode):
        ticket = pair.ticket(prompt)
        wait_until(lambda: "(bootstrap_timeout)" in prefill.log(), "the room to expire")
        pair.wait_until_no_pages_are_held()
        assert decode.complete(prompt, kv_transfer_params=ticket) == single.complete(prompt)
        assert "the KV transfer of" in decode.log()
        pair.wait_until_no_pages_are_held()
