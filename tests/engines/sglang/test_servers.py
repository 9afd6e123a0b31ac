"""Real SGLang servers, with kvbus between them."""

import pytest
from tokenizers import Tokenizer

from kvbus import control
from kvbus.integrations.sglang.versions import SINCE_1_0
from tests.engines import prompts, reference
from tests.engines.cases import PairCases
from tests.engines.servers import MODEL, RequestFailed, running, wait_until
from tests.engines.sglang import servers
from tests.engines.sglang.servers import PAGE_SIZE, Pair

PAGE_MIB = 30 * 2 * PAGE_SIZE * 3 * 64 * 4 / 2**20  # layers, K and V, heads, head_dim, float32


def pages_sent(pair, prompt):
    """The answer, and how much KV SGLang's own metric says was moved for it."""
    before = pair.prefill.metric("kv_transfer_total_mb_sum")
    answer = pair.generate(prompt)
    return answer, round((pair.prefill.metric("kv_transfer_total_mb_sum") - before) / PAGE_MIB)


@pytest.mark.short
def test_a_chunked_prompt_gives_the_text_of_plain_transformers(pair):
    prompt = prompts.story(0, sentences=18)
    answer, pages = pages_sent(pair, prompt)
    assert answer["text"] == reference.complete(prompt)
    assert answer["meta_info"]["prompt_tokens"] > 128
    assert pages == -(-answer["meta_info"]["prompt_tokens"] // PAGE_SIZE)
    assert "kvbus serves as decode" in pair.decode.log()


@pytest.mark.short
def test_after_a_flush_the_whole_prompt_is_computed_and_sent_again(pair, operator):
    assert_a_flush_empties(pair, operator, prompt := prompts.story(26, 4))
    operator.do(pair.decode, control.Flush())
    answer, pages = pages_sent(pair, prompt)
    assert pages == -(-answer["meta_info"]["prompt_tokens"] // PAGE_SIZE)


def assert_a_flush_empties(pair, operator, prompt):
    def cached():
        return [call.json()["meta_info"]["cached_tokens"] for call in pair.post(prompt, 1)]

    wait_until(lambda: all(cached()), "both servers to cache it")
    for server in (pair.prefill, pair.decode):
        operator.do(server, control.Flush())
    assert cached() == [0, 0]


@pytest.mark.short
def test_cached_tokens_counts_only_what_prefill_did_not_compute(pair, operator):
    prompt = prompts.story(27, 4)
    pair.generate(prompt, 1)
    assert pair.generate(prompt, 1)["meta_info"]["cached_tokens"] >= PAGE_SIZE
    operator.do(pair.prefill, control.Flush())
    answer, pages = pages_sent(pair, prompt)
    assert pages <= 1  # decode still has the others
    assert answer["meta_info"]["cached_tokens"] == 0


@pytest.mark.short
def test_a_role_switch_that_sglang_cannot_do_is_refused_by_name(pair, operator):
    assert "--enable-pd-role-switch" in operator.refusal(pair.decode, control.SetRole("prefill"))
    assert "never as both" in operator.refusal(pair.prefill, control.SetRole("both"))
    assert operator.section(pair.decode, "server")["reason"] is None


def test_sglangs_own_metrics_survive_the_plugin(pair):
    """The HTTP process counts these, and loses them if prometheus_client is imported too early."""
    names = ("num_requests_total", "prompt_tokens_total", "generation_tokens_total")
    before = [pair.decode.metric(name) for name in names]
    counts = pair.generate(prompts.SHORT[0], 4)["meta_info"]
    added = [1, counts["prompt_tokens"], counts["completion_tokens"]]
    assert [pair.decode.metric(name) - n for name, n in zip(names, before, strict=True)] == added


def test_sglangs_own_metrics_survive_on_a_server_that_does_not_use_kvbus(single):
    before = single.metric("num_requests_total")
    single.complete(prompts.SHORT[0], 4)
    assert single.metric("num_requests_total") == before + 1


class TestPair(PairCases):
    pass


def test_warm_up_and_health_checks_need_no_peer(pair):
    for server in (pair.prefill, pair.decode):
        assert "warmup requests completed" in server.log()
        server.get("/health_generate")
    pair.wait_until_no_pages_are_held()


def test_decodes_cached_prefix_is_not_sent_again(pair, single):
    tokens = Tokenizer.from_file(f"{MODEL}/tokenizer.json").encode(prompts.story(20)).ids
    hits = {"none": (8 * PAGE_SIZE, 8), "part": (10 * PAGE_SIZE + 3, 3), "all": (9 * PAGE_SIZE, 0)}
    for hit, (length, expected_pages) in hits.items():
        answer, pages = pages_sent(pair, tokens[:length])
        assert pages == expected_pages, hit
        assert answer["text"] == single.complete(tokens[:length]), hit


def test_log_probs_equal_a_single_servers(pair, single):
    asked = {"return_logprob": True, "top_logprobs_num": 3}
    ours, theirs = (
        server.generate(prompts.story(21, 3), 4, **asked)["meta_info"] for server in (pair, single)
    )
    assert len(ours["output_top_logprobs"]) == 4
    for rows, expected in zip(
        [ours["output_token_logprobs"], *ours["output_top_logprobs"]],
        [theirs["output_token_logprobs"], *theirs["output_top_logprobs"]],
        strict=True,
    ):
        assert [row[1] for row in rows] == [row[1] for row in expected]
        assert [row[0] for row in rows] == pytest.approx([row[0] for row in expected], abs=1e-3)


@pytest.mark.parametrize("aborter", ["prefill", "decode"])
def test_an_abort_ends_both_calls_and_goes_through_deferred_release(pair, aborter):
    def drained():
        return pair.decode.metric("decode_deferred_kv_release_total", 'outcome="drained"')

    before = drained()
    one_chunk = prompts.story(22, sentences=4)  # between chunks, prefill reports no error
    with pair.both_stalled(one_chunk, rid=aborter) as calls:
        getattr(pair, aborter).admin("/abort_request", rid=aborter)
        on_prefill, on_decode = calls
        with pytest.raises(RequestFailed, match=f"{aborter} .* aborted room"):
            on_decode.text()
        if aborter == "prefill" and SINCE_1_0:  # which tells a client's abort from a failure
            assert on_prefill.json()["meta_info"]["finish_reason"]["type"] == "abort"
        else:
            with pytest.raises(RequestFailed, match=f"{aborter} .* aborted room"):
                on_prefill.text()
        pair.wait_until_no_pages_are_held()
    wait_until(lambda: drained() == before + 1, "SGLang to count a drained release")


def test_prefill_hears_of_no_pages_while_decode_has_kernels_queued(pair, single):
    pair.wait_until_no_pages_are_held()
    with pair.site.switched_on("busy"):
        _, on_decode = pair.post(prompts.story(25, 4))
        wait_until(lambda: pair.site.is_on("asked"), "kvbus to poll decode's streams")
        assert pair.prefill.tokens_in_use() == 0
    assert on_decode.json()["text"] == single.complete(prompts.story(25, 4))


@pytest.mark.parametrize("room", [0, -1, 2**63])
def test_a_bad_room_fails_only_its_request(pair, single, room):
    for call in pair.post("Hi", bootstrap_room=room):
        with pytest.raises(RequestFailed, match="bootstrap_room must be from 1"):
            call.text()
    assert pair.complete("Hi", 4) == single.complete("Hi", 4)


def test_a_duplicate_room_fails_and_the_first_goes_on(pair, single):
    room, prompt = servers.new_room(), prompts.story(23, 4)
    with pair.both_stalled(prompt, bootstrap_room=room) as (_, first):
        for call in pair.post("Hi", bootstrap_room=room):
            with pytest.raises(RequestFailed, match="already open"):
                call.text()
    assert first.json()["text"] == single.complete(prompt)


@pytest.mark.parametrize("prefill_host", ["127.0.0.1", "localhost"])
def test_sglangs_router_fronts_the_pair(pair, single, prefill_host):
    router, prompt = servers.router(pair, prefill_host), prompts.story(24)
    chat = {"messages": [{"role": "user", "content": "Name a color."}], "temperature": 0}
    chat |= {"model": MODEL, "max_tokens": 8}
    with running(router):
        text = router.post("/generate", servers.greedy(prompt)).json()["text"]
        replies = [s.post("/v1/chat/completions", chat).json() for s in (router, single)]
    assert text == single.complete(prompt)
    assert replies[0]["choices"][0]["message"] == replies[1]["choices"][0]["message"]


@pytest.mark.parametrize(
    ("name", "flags", "ranks"),
    [
        ("tp3", "--tp-size 3", 3),
        ("dp2", "--dp-size 2 --load-balance-method round_robin", 2),
    ],
    ids=["tp3", "dp2"],
)
def test_a_parallel_prefill_feeds_a_plain_decode(pair, single, operator, name, flags, ranks):
    prefill = pair.site.prefill(f"prefill-{name}", flags, ranks)
    wider = Pair(pair.site, prefill, pair.decode)
    with running(prefill):
        for prompt in (prompts.SHORT[0], prompts.story(name), prompts.story(name)):
            assert wider.complete(prompt) == single.complete(prompt)
        wider.wait_until_no_pages_are_held()
        pairings = pair.decode.log().count(f"with prefill '127.0.0.1:{prefill.bootstrap_port}'")
        assert pairings == ranks
        assert_a_flush_empties(wider, operator, prompts.story(name, 4))
        operator.do(prefill, control.Set(weights_version=name))
        assert operator.version(prefill) == name
        assert operator.do(prefill, control.CheckWeights()).replies[0].value["checksum"]


def test_a_refusal_stops_the_server_and_names_its_cause(site):
    server = site.prefill("refused", "--enable-pd-role-switch")
    server.start()
    try:
        assert server.wait_for_exit() != 0
    finally:
        server.kill()
    assert "kvbus does not support role switching with a prefix cache" in server.log()
