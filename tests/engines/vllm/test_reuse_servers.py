"""Later turns, migration and resuming, on real `kv_both` servers behind the gateway."""

import json
import re

import peft
import pytest
import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from kvbus import control
from kvbus.tools.local.nats_server import NatsServer
from tests.engines import prompts
from tests.engines.fronted import name_of, series
from tests.engines.servers import MODEL, NATS_SERVER, RequestFailed, running, wait_until
from tests.engines.vllm import tiny
from tests.engines.vllm.deployment import NO_WORKER_PROCESS, SHARED_NUMA_NODE, with_kvbus
from tests.engines.vllm.reusing import (
    ZEROED_ROOM,
    Answer,
    both,
    computed,
    fleet_of,
    wait_until_no_blocks_are_held,
)

COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
BLOCK = 32
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
LONG = {"max_tokens": 200, "temperature": 0, "ignore_eos": True}
MIGRATE = control.Drain(migrate=True)
SMALL_CACHE = ("--kv-cache-memory-bytes", 32 << 20)


def alone(server, path, body):
    """The answer of one server, with no gateway and no cached prefix."""
    return Answer(server, path, body | tiny.new_salt())


def chat(seed):
    return [{"role": "user", "content": prompts.story(seed, 10)}]


def why(fleet, answer):
    return fleet.client.why(int(answer.room)).verdict


def assert_as_undisturbed(answer, expected):
    assert answer.content == expected.content
    if any(event.get("usage") for event in expected.events):
        assert answer.counts == expected.counts
    for name in ("id", "created"):
        assert len({event[name] for event in answer.events if name in event}) <= 1


@pytest.fixture(scope="class")
def nats():
    with NatsServer(NATS_SERVER) as server:
        yield server


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its random text has characters that span tokens, and any wrong KV changes it."""
    torch.manual_seed(0)
    folder, tokenizer = tmp_path_factory.mktemp("tiny"), AutoTokenizer.from_pretrained(MODEL)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
    config = LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.2, **sizes, **heads)
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def turn(fleet, reference, tokens, **fields):
    """Gives the conversation with this answer and a next question, and the answer."""
    body = {**LONG, "prompt": tokens, "max_tokens": 40, "return_token_ids": True, **fields}
    answer = fleet.ask(COMPLETE, body).whole()
    if reference:
        assert answer.content == alone(reference, COMPLETE, body).content
    return [*tokens, *answer.content["token_ids"], *tiny.prompt(len(tokens), 21)], answer


def save_lora(model, folder):
    config = peft.LoraConfig(r=8, target_modules=["k_proj", "v_proj"], init_lora_weights=False)
    peft.get_peft_model(LlamaForCausalLM.from_pretrained(model), config).save_pretrained(folder)


def test_a_request_moves_with_its_lora_unless_that_was_replaced(
    real_servers, nats, model, tmp_path
):
    save_lora(model, tmp_path)
    loras = ("--enable-lora", "--max-lora-rank", 8, "--lora-modules", f"one={tmp_path}")
    env = {**NO_WORKER_PROCESS, "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    a, b = (both(f"lora-{n}", nats, *SMALL_CACHE, *loras, model=model, env=env) for n in "ab")
    body = {**LONG, "model": "one", "prompt": tiny.prompt("replaced", 200), "max_tokens": 100}
    again = {"lora_name": "one", "lora_path": str(tmp_path), "load_inplace": True}
    with fleet_of(nats, a, b) as fleet:
        fleet.serve([a], [b])
        [old] = fleet.start_slowly(b, [(COMPLETE, body)])
        save_lora(model, tmp_path)
        for server in (a, b):
            Answer(server, "/v1/load_lora_adapter", again).whole()
        request = COMPLETE, {**body, "prompt": tiny.prompt("new", 200)}
        [new] = fleet.start_slowly(b, [request])
        wait_until(lambda: b.metric("num_requests_running") == 2, "both to run")
        fleet.serve_too(a)
        fleet.ok(b, MIGRATE)
        assert (fleet.reuses("migration"), old.usage["completion_tokens"]) == (1, 100)
        assert_as_undisturbed(new, alone(a, *request))
        assert Answer(a, COMPLETE, body).content == alone(a, COMPLETE, body).content


def test_turns_with_loras_and_a_server_of_two_dp_ranks(real_servers, nats, model, tmp_path):
    for name in ("one", "other"):
        save_lora(model, tmp_path / name)
    loras = ("--lora-modules", f"one={tmp_path}/one", f"other={tmp_path}/other")
    flags = (*SMALL_CACHE, "--enable-lora", "--max-lora-rank", 8, *loras)
    plain = both("lora", nats, *flags, model=model)
    dp = both("dp2", nats, *flags, "--data-parallel-size", 2, model=model, env=SHARED_NUMA_NODE)
    with fleet_of(nats, plain, dp) as fleet:
        for prefill, decode in ((plain, dp), (dp, plain)):
            fleet.serve([prefill], [decode])
            tokens, _ = turn(fleet, plain, tiny.prompt(prefill.name, 70), model="one")
            assert turn(fleet, plain, tokens, model="other")[1].cached_tokens == 0
            for cached in (96, 160, 224):
                tokens, answer = turn(fleet, None, tokens, model="one")
                assert answer.cached_tokens == cached
            turn(fleet, plain, tokens, model="one")
        wait_until_no_blocks_are_held(plain, dp)
        assert "the KV transfer of" not in dp.log()  # no rank opened a return in vain
        refusal = fleet.client.send(name_of(dp), MIGRATE).message
        assert "no live migration with --api-server-count above 1" in refusal


def test_a_model_with_windows_is_resumed_and_not_moved(real_servers, nats, tmp_path):
    tiny.build("Gemma3").save_pretrained(tmp_path)
    flags = (*tiny.FLAGS, *SMALL_CACHE, "--no-disable-hybrid-kv-cache-manager")
    stays, lost = (both(f"windows-{n}", nats, *flags, model=tmp_path) for n in range(2))
    with fleet_of(nats, stays, lost) as fleet:
        fleet.serve([stays], [lost])
        refusal = fleet.client.send(name_of(lost), MIGRATE).message
        assert "no live migration for a model whose cache has recurrent state, windows" in refusal
        body = {**LONG, **STREAM, "prompt": tiny.prompt("windows", 150), "return_token_ids": True}
        [answer] = fleet.start_slowly(lost, [(COMPLETE, body)])
        fleet.serve_too(stays)
        lost.kill()
        assert_as_undisturbed(answer, alone(stays, COMPLETE, body))
        assert fleet.reuses("resume") == 1


class TestTinyModel:
    @pytest.fixture(scope="class")
    def a(self, nats, model):
        return both("a", nats, *SMALL_CACHE, model=model)

    @pytest.fixture(scope="class")
    def b(self, nats, model):
        lender = {"kv_connector_module_path": "tests.engines.vllm.zeroing_lender"}
        return both("b", nats, *SMALL_CACHE, model=model, serves="decode", **lender)

    @pytest.fixture(scope="class")
    def fleet(self, real_servers, nats, a, b):
        with fleet_of(nats, a, b) as fleet:
            yield fleet

    @pytest.mark.short
    def test_ten_turns_compute_only_what_is_new(self, fleet, a, b):
        fleet.serve([a], [b])
        tokens, earlier, returns = tiny.prompt("turns", 50), 0, fleet.reuses("turn")
        hand_offs = a.metric("kvbus_rooms_total", 'outcome="success"')
        for number in range(10):
            before, asked = (computed(a), b.tokens_loaded()), tokens
            tokens, answer = turn(fleet, None, asked, **STREAM if number % 2 else {})
            new = len(asked) - answer.cached_tokens
            assert earlier - BLOCK <= answer.cached_tokens <= earlier
            assert (computed(a) - before[0], b.tokens_loaded() - before[1]) == (new, new)
            earlier = len(asked) + 40
        assert fleet.reuses("turn") == returns + 9
        wait_until_no_blocks_are_held(a, b)
        assert a.metric("kvbus_rooms_total", 'outcome="success"') == hand_offs + 10
        assert re.match("succeeded: .* return: succeeded", why(fleet, answer))

        expected = tiny.prompt("turns", 50)
        for _ in range(10):
            body = {**LONG, "prompt": expected, "max_tokens": 40, "return_token_ids": True}
            said = alone(a, COMPLETE, body).content["token_ids"]
            expected = [*expected, *said, *tiny.prompt(len(expected), 21)]
        assert tokens == expected

    @pytest.mark.short
    def test_running_requests_move_and_end_as_undisturbed_ones(self, fleet, a, b):
        plain = {**LONG, "prompt": prompts.story("moved", 10)}
        text = alone(a, COMPLETE, plain).content["text"]
        ids = {"token_ids": tiny.prompt("moved", 70), "sampling_params": LONG}
        ends_when_it_may = {"min_tokens": 150, "stop_token_ids": [7], "logit_bias": {7: 100}}
        requests = {
            "whole": (COMPLETE, plain),
            "streamed, with an echo": (COMPLETE, {**plain, **STREAM, "echo": True}),
            "a stop string that spans the move": (COMPLETE, plain | STREAM | {"stop": text[9:-99]}),
            "a stop string, whole": (COMPLETE, {**plain, "stop": text[-99:-80]}),
            "min_tokens": (COMPLETE, {**plain, **STREAM, **ends_when_it_may}),
            "a whole chat": (CHAT, {**LONG, "messages": chat(1)}),
            "a streamed chat": (CHAT, {**LONG, **STREAM, "messages": chat(2)}),
            "in steps of three": (
                CHAT,
                LONG | STREAM | {"messages": chat(3), "stream_interval": 3},
            ),
            "messages": ("/v1/messages", {**LONG, "stream": True, "messages": chat(4)}),
            "tokens": ("/inference/v1/generate", {**ids, **STREAM}),
        }
        fleet.serve([a], [b])
        moves = fleet.reuses("migration")
        answers = fleet.start_slowly(b, requests.values())
        fleet.serve_too(a)
        before = computed(a)
        fleet.ok(b, MIGRATE)
        assert fleet.reuses("migration") == moves + len(requests)
        for answer in answers:
            answer.whole()
        assert computed(a) - before == len(requests)
        assert re.match("succeeded: .* migration: succeeded", why(fleet, answers[0]))
        expected = [alone(a, *request) for request in requests.values()]
        for answer, undisturbed in zip(answers, expected, strict=True):
            assert_as_undisturbed(answer, undisturbed)
        assert [answer.content["finish_reason"] for answer in answers[1:4]] == [
            *("length", "stop", "stop")
        ]
        wait_until_no_blocks_are_held(a, b)

    def test_the_pulled_kv_is_what_prefill_uses(self, fleet, a, b):
        def after_a_pull(room):
            salt, tokens = tiny.new_salt(), tiny.prompt("pulled", 150)
            b.ask(tokens, **salt).text()
            offer = b.ask(tokens, kv_transfer_params={"kvbus": {"offer": f"{room:016x}"}}, **salt)
            ticket = offer.json()["kv_transfer_params"]
            assert ticket["remote_num_tokens"] == 128
            return tiny.generate(a, tokens, 4, kv_transfer_params=ticket, **salt)

        fleet.serve([a], [b])
        tokens, logprobs = tiny.generate(a, tiny.prompt("pulled", 150), 4, **tiny.new_salt())
        assert after_a_pull(1) == (tokens, pytest.approx(logprobs, abs=1e-3))
        assert after_a_pull(ZEROED_ROOM) != (tokens, pytest.approx(logprobs, abs=1e-3))

    def test_a_holder_with_nothing_to_give_costs_only_the_recompute(self, fleet, a, b):
        fleet.serve([a], [b])
        tokens, _ = turn(fleet, None, tiny.prompt("emptied", 70))
        misses = fleet.reuses("turn", "failed")
        wait_until_no_blocks_are_held(b)
        fleet.ok(b, control.Flush())
        assert turn(fleet, a, tokens)[1].cached_tokens == 64  # prefill's own
        assert fleet.reuses("turn", "failed") == misses + 1

        tokens, _ = turn(fleet, None, tiny.prompt("frozen", 70))
        offer = b.ask(tokens, kv_transfer_params={"kvbus": {"offer": f"{2:016x}"}}).json()
        fleet.serve([a], [a, b])
        with b.frozen():
            pulled = a.complete(tokens, kv_transfer_params=offer["kv_transfer_params"])
            assert pulled == a.complete(tokens, **tiny.new_salt())
            turn(fleet, a, tokens)
        assert re.search("the KV transfer of .* failed", a.log())

    def test_another_salt_reuses_nothing(self, fleet, a, b):
        fleet.serve([a], [b])
        tokens, _ = turn(fleet, None, tiny.prompt("salted", 70), cache_salt="one")
        assert turn(fleet, None, tokens, cache_salt="other")[1].cached_tokens == 0
        assert turn(fleet, None, tokens, cache_salt="one")[1].cached_tokens == 96

    @pytest.mark.parametrize("path", [CHAT, "/v1/responses", "/v1/messages"])
    def test_each_route_with_messages_pulls(self, fleet, a, b, path):
        fleet.serve([a], [b])
        field, limit = (
            ("input", "max_output_tokens") if "resp" in path else ("messages", "max_tokens")
        )
        messages, returns = chat(path), fleet.reuses("turn")
        fleet.ask(path, {field: messages, limit: 16}).whole()
        wait_until_no_blocks_are_held(a)
        fleet.ok(a, control.Flush())
        messages += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "And?"}]
        loaded = a.tokens_loaded()
        fleet.ask(path, {field: messages, limit: 16}).whole()
        assert (fleet.reuses("turn"), a.tokens_loaded() - loaded >= 96) == (returns + 1, True)

    def test_one_server_alone_hands_nothing_off(self, fleet, a, b):
        fleet.ok(b, control.Drain())
        fleet.serve([a], [a])
        rooms = a.metric("kvbus_rooms_total")
        _, answer = turn(fleet, a, tiny.prompt("alone", 70))
        assert (answer.room, a.metric("kvbus_rooms_total")) == (None, rooms)

    @pytest.mark.parametrize("obstacle", ["no other decode", "a room that fails"])
    def test_a_request_that_cannot_leave_goes_on_where_it_was(self, fleet, a, b, obstacle):
        fleet.serve([a], [b])
        plain = {**LONG, "prompt": prompts.story(obstacle, 10)}
        requests = [(COMPLETE, plain), (CHAT, {**LONG, **STREAM, "messages": chat(obstacle)})]
        answers = fleet.start_slowly(b, requests)
        moves, failures = fleet.reuses("migration"), fleet.reuses("migration", "failed")
        if obstacle == "a room that fails":
            fleet.serve_too(a)
            fleet.ok(a, control.Set(failure_probability=1))
        try:
            while fleet.reuses("migration", "failed") < failures + 4:  # two tries each
                drained = fleet.client.send(name_of(b), MIGRATE, timeout=2)
                assert "2 requests are still running" in drained.message
            fleet.ok(b, control.SlowDown(0))
        finally:
            fleet.ok(a, control.Set(failure_probability=0))
        for answer, request in zip(answers, requests, strict=True):
            assert_as_undisturbed(answer, alone(a, *request))
        assert fleet.reuses("migration") == moves
        wait_until_no_blocks_are_held(a, b)

    def test_a_full_queue_does_not_refuse_a_request_that_stays(self, fleet, a, b):
        fleet.serve([a], [b])
        plain = {**LONG, **STREAM, "max_tokens": 100}
        requests = [(COMPLETE, plain | {"prompt": tiny.prompt(f"full {n}", 200)}) for n in range(4)]
        answers, failures = fleet.start_slowly(b, requests), fleet.reuses("migration", "failed")
        fleet.ok(b, control.Set(engine={"max_num_queued_tokens": 100}))
        try:
            while fleet.reuses("migration", "failed") < failures + 4:
                fleet.client.send(name_of(b), MIGRATE, timeout=1)
            fleet.ok(b, control.SlowDown(0))
            assert [answer.usage["completion_tokens"] for answer in answers] == [100] * 4
        finally:
            fleet.ok(b, control.Set(engine={"max_num_queued_tokens": None}))

    def test_an_abort_finds_a_request_that_stayed_and_nobody_resumes_it(self, fleet, a, b):
        fleet.serve([a], [b])
        request = COMPLETE, {**LONG, **STREAM, "prompt": prompts.story("aborted", 10)}
        [answer], failures = fleet.start_slowly(b, [request]), fleet.reuses("migration", "failed")
        while fleet.reuses("migration", "failed") == failures:
            fleet.client.send(name_of(b), MIGRATE, timeout=0.5)
        fleet.serve_too(a)
        resumes = fleet.reuses("resume")
        fleet.ok(b, control.Abort(room=int(answer.room)))
        with pytest.raises(AssertionError, match=r'an operator aborted.*"code":"aborted"'):
            answer.whole()
        assert fleet.reuses("resume") == resumes
        wait_until_no_blocks_are_held(a, b)

    def test_a_move_changes_no_figure_of_usage(self, fleet, a, b):
        def requests():
            plain = {**LONG, "max_tokens": 80, "messages": chat("usage")}
            routes = ((CHAT, {}), (CHAT, STREAM), ("/v1/messages", {}))
            return [(path, plain | fields | tiny.new_salt()) for path, fields in routes]

        fleet.serve([a], [b])
        expected = [fleet.ask(*request).usage for request in requests()]
        answers = fleet.start_slowly(b, requests())
        fleet.serve_too(a)
        before = a.metric("request_prefill_kv_computed_tokens_sum")
        fleet.ok(b, MIGRATE)
        assert [answer.usage for answer in answers] == expected
        wait_until(lambda: a.metric("request_prefill_kv_computed_tokens_sum") == before + 3, "it")

    def test_what_would_differ_elsewhere_ends_where_it_is(self, fleet, a, b):
        fleet.serve([a], [b])
        plain = {**LONG, **STREAM, "prompt": prompts.story("stays", 10), "max_tokens": 100}
        fields = ({"n": 2, "temperature": 1}, {"logprobs": 0}, {"seed": 1, "temperature": 1})
        answers = fleet.start_slowly(b, [(COMPLETE, plain | each) for each in fields])
        answers.append(Answer(b, COMPLETE, plain))
        wait_until(lambda: answers[-1].events, "the request that passed the gateway by")
        fleet.serve_too(a)
        tries = fleet.reuses("migration") + fleet.reuses("migration", "failed")
        fleet.ok(b, MIGRATE)
        assert [answer.usage["completion_tokens"] for answer in answers] == [200, 100, 100, 100]
        assert fleet.reuses("migration") + fleet.reuses("migration", "failed") == tries

    def test_a_hang_up_in_a_move_frees_the_blocks(self, fleet, a, b):
        fleet.serve([a], [b])
        request = COMPLETE, {**LONG, **STREAM, "prompt": prompts.story("hangs up", 10)}
        [answer] = fleet.start_slowly(b, [request])
        fleet.serve_too(a)
        fleet.ok(a, control.SlowDown(5))
        a.complete("Hi", 1)  # its next step is now a while away
        drained = fleet.client.submit(name_of(b), MIGRATE, timeout=8)
        on_a = {"role": "decode", "server": name_of(a)}
        wait_until(lambda: series(fleet.gateway, "server_requests", 1, **on_a), "the move")
        answer.hang_up()
        assert drained.result().ok
        fleet.ok(a, control.SlowDown(0))
        wait_until_no_blocks_are_held(a, b)

    @pytest.mark.parametrize(
        ("wish", "fields", "reason"),
        [
            ("move", {}, "Expected `object`"),
            ({"offer": "7"}, {}, "matching regex"),
            ({"shown": [[-1]]}, {}, ">= 0"),
            ({"shown": [[]]}, {}, "length >= 1"),
            ({"unshown": [1 << 30]}, {}, "out of vocabulary"),
            ({"unshown": [5] * 16}, {}, "max_tokens allows no more"),
            ({"unshown": [5]}, {"n": 2, "temperature": 1}, "it sets n"),
            ({"unshown": [5]}, {"presence_penalty": 1}, "it sets presence_penalty"),
        ],
    )
    def test_a_clients_own_wish_is_checked(self, fleet, a, b, wish, fields, reason):
        fleet.serve([a], [b])
        with pytest.raises(RequestFailed, match=f"status 400.*{reason}"):
            b.ask("Hi", kv_transfer_params={"kvbus": wish}, **fields).text()
        assert b.complete("Hi") == a.complete("Hi")

    def test_a_move_to_another_tp_size_and_block_size_and_back(self, fleet, nats, model, a, b):
        flags = (*SMALL_CACHE, "--tensor-parallel-size", 2, "--block-size", 64)
        fleet.serve([a], [b])
        request = COMPLETE, {**LONG, **STREAM, "prompt": prompts.story("wide", 20)}
        with running(wide := both("wide", nats, *flags, model=model, serves="decode", env={})):
            fleet.serve([a], [b, wide])
            fleet.ok(wide, control.SlowDown(0.1))
            fleet.ok(wide, control.Drain())
            [answer] = fleet.start_slowly(b, [request])
            sampled = [server.metric("generation_tokens_total") for server in (b, wide)]
            moves, before = fleet.reuses("migration"), computed(b)
            fleet.ok(wide, control.Resume())
            fleet.ok(b, MIGRATE)
            assert (fleet.reuses("migration"), computed(wide)) == (moves + 1, 1)
            assert wide.tokens_loaded() > 160
            wait_until(lambda: wide.metric("generation_tokens_total") > sampled[1] + 5, "tokens")
            for command in (control.Flush(), control.SlowDown(0), control.Resume()):
                fleet.ok(b, command)
            fleet.ok(wide, MIGRATE)
            assert_as_undisturbed(answer, alone(a, *request))
            assert (fleet.reuses("migration"), computed(b)) == (moves + 2, before + 1)

            # A killed decode's streams go through prefill again, which has most of them cached.
            fleet.ok(b, control.Drain())
            fleet.serve([a], [wide])
            requests = [request, (CHAT, {**LONG, **STREAM, "messages": chat("killed")})]
            requests.append((CHAT, {**LONG, "messages": chat("killed, whole")}))
            answers, resumes = fleet.start_slowly(wide, requests), fleet.reuses("resume")
            fleet.ok(b, control.Resume())
            before = computed(b)
            wide.kill()
        for answer, request in zip(answers, requests, strict=True):
            assert_as_undisturbed(answer, alone(a, *request))
        assert (fleet.reuses("resume"), computed(b) - before <= 3) == (resumes + 2, True)

    def test_a_kv_producer_serves_beside_them_and_refuses_what_it_lacks(
        self, fleet, nats, model, a, b
    ):
        options = {"model": model, "env": NO_WORKER_PROCESS}
        with running(old := with_kvbus("producer", "kv_producer", nats, *SMALL_CACHE, **options)):
            fleet.ok(a, control.Drain())
            fleet.serve([old], [b])
            for command, reason in (
                (control.SetRole("decode"), "only role both can switch"),
                (MIGRATE, "no live migration with kv_role='kv_producer', only with 'kv_both'"),
            ):
                assert reason in fleet.client.send(name_of(old), command).message
            tokens, _ = turn(fleet, b, tiny.prompt("producer", 70))
            assert turn(fleet, b, tokens)[1].cached_tokens == 64

            request = CHAT, {**LONG, **STREAM, "messages": chat("producer")}
            [answer], resumes = fleet.start_slowly(b, [request]), fleet.reuses("resume")
            fleet.ok(a, control.SetRole("decode"))
            fleet.ok(a, control.Resume())
            b.kill()  # so this is the last test of the class
            assert_as_undisturbed(answer, alone(a, *request))
            assert fleet.reuses("resume") == resumes + 1


class TestSmolLM2:
    @pytest.fixture(scope="class")
    def servers(self, nats):
        flags = ("--enable-auto-tool-choice", "--tool-call-parser", "pythonic")
        return [both(f"smol-{n}", nats, *flags, "--shutdown-timeout", 60) for n in range(2)]

    @pytest.fixture(scope="class")
    def fleet(self, real_servers, nats, servers):
        with fleet_of(nats, *servers) as fleet:
            yield fleet

    def test_a_chat_of_ten_turns(self, fleet, servers):
        prefill, decode = servers
        fleet.serve([prefill], [decode])
        messages, earlier = [], 0
        for number in range(10):
            messages.append({"role": "user", "content": f"Say what the number {number} is for."})
            body = {"messages": messages, "max_tokens": 24, "temperature": 0}
            answer = fleet.ask(CHAT, body)
            assert earlier - BLOCK <= answer.cached_tokens <= earlier
            assert answer.content == alone(prefill, CHAT, body).content
            messages.append({"role": "assistant", "content": answer.content["content"]})
            earlier = answer.usage["total_tokens"]

    def test_sigterm_moves_a_stream_in_the_middle_of_a_tool_call(self, fleet, servers):
        other, leaving = servers
        fleet.serve([other], [leaving])
        places = ", ".join(
            f'stop{n}="{name}"' for n, name in enumerate(("Rome", "Oslo", "Bern") * 4)
        )
        said = [("user", "Plan the trip."), ("assistant", f"[plan_trip({places})]")] * 3
        messages = [{"role": role, "content": content} for role, content in said[:-1]]
        tools = [{"type": "function", "function": {"name": "plan_trip"}}]
        body = {**STREAM, "messages": messages, "tools": tools, "temperature": 0, "max_tokens": 150}
        expected = alone(other, CHAT, body)
        assert json.loads(expected.content["arguments"])["stop11"] == "Bern"
        [answer], moves = fleet.start_slowly(leaving, [(CHAT, body)], 15), fleet.reuses("migration")
        fleet.serve_too(other)
        leaving.terminate()
        assert_as_undisturbed(answer, expected)
        assert (fleet.reuses("migration"), fleet.reuses("resume")) == (moves + 1, 0)
        assert leaving.wait_for_exit() == 0
