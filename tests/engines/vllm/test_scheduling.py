"""The connector under vLLM's real scheduler: who holds which blocks, and until when."""

import threading

import pytest
import torch
from vllm import SamplingParams
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.request import Request, RequestStatus

from kvbus import KVReceiver, control
from kvbus.integrations.vllm import worker
from kvbus.integrations.vllm.ticket import Prompt
from tests.engines.vllm.engine import Shape, managers, open_rooms, queue_stopped

PROMPT = range(100, 183)
BLOCKS = 6


def waits_for_kv(request):
    return request.status is RequestStatus.WAITING_FOR_REMOTE_KVS


def outlast_the_timeouts(pair):
    """Waits for a later room, which nobody asks for, to expire."""
    held = pair.prefill.blocks_in_use
    pair.ticket(range(1000, 1020))
    assert pair.prefill.blocks_in_use > held
    pair.run_until(lambda: pair.prefill.blocks_in_use <= held, "the later room to expire")


def where(ticket):
    return ticket["remote_engine_id"], int(ticket["remote_room"], 16)


@pytest.fixture
def kernels(monkeypatch):
    """Stands in for a GPU's event. Transfers opened while it is clear wait until it is set."""
    done = threading.Event()
    monkeypatch.setattr(worker, "_after_queued_kernels", lambda device: done)
    return done


@pytest.mark.parametrize("length", [1, 15, 16, 17, 32, 255])
def test_prompts_around_a_block_boundary(engines, length):
    pair = engines()
    for _ in range(2):  # the second time, all that can be is in decode's prefix cache
        assert pair.hand_off(range(length)) == ("length", 1)


def test_a_cached_prefix_is_not_written_to(engines):
    pair = engines()
    pair.hand_off(PROMPT)
    ticket = pair.ticket(PROMPT)
    [held] = pair.prefill.scheduler.requests
    prefix = pair.prefill.scheduler.kv_cache_manager.get_block_ids(held)[0][:-1]
    for cache in pair.prefill.workers[0].caches.values():
        cache[prefix] = -1
    assert pair.finish(pair.decode.add(PROMPT, ticket)) == ["length"]


@pytest.mark.parametrize("busy", ["prefill", "decode"])
def test_a_load_waits_for_queued_kernels_and_holds_up_nothing(engines, monkeypatch, kernels, busy):
    pair = engines()
    ticket = pair.ticket(PROMPT)
    loading = pair.decode.add(PROMPT, ticket)
    getattr(pair, busy).step()  # opens its room
    monkeypatch.undo()  # the other side has no kernels queued
    plain = pair.decode.add(range(20), None, max_tokens=30)
    pair.run_until(plain.is_finished, "the plain request")
    assert waits_for_kv(loading)
    assert (pair.prefill.blocks_in_use, pair.decode.blocks_in_use) == (BLOCKS, BLOCKS)
    kernels.set()
    assert pair.finish(loading) == ["length"]


def test_held_blocks_survive_a_busy_prefill(engines):
    pair = engines(Shape(blocks=24))
    ticket = pair.ticket(PROMPT)
    others = [pair.prefill.add(range(n, n + 90), None, max_tokens=60) for n in range(5)]
    pair.run_until(lambda: all(other.is_finished() for other in others), "the other requests")
    assert any(other.num_preemptions for other in others)
    assert pair.finish(pair.decode.add(PROMPT, ticket)) == ["length"]
    assert pair.decode.computed_tokens == 1


def test_a_request_preempted_after_its_load_is_computed_again(engines):
    pair = engines(decode=Shape(blocks=18))
    prompts = [range(n, n + 100) for n in (0, 1)]
    tickets = [pair.ticket(prompt) for prompt in prompts]
    requests = [
        pair.decode.add(*each, max_tokens=60) for each in zip(prompts, tickets, strict=True)
    ]
    assert pair.finish(*requests) == ["length", "length"]
    assert any(request.num_preemptions for request in requests)


def test_an_abort_during_the_load_frees_both_sides(engines, kernels, log):
    pair = engines(Shape(tp=2), Shape(tp=2))
    request = pair.decode.add(PROMPT, pair.ticket(PROMPT))
    pair.run_until(lambda: waits_for_kv(request), "the load to start")
    pair.decode.abort(request)
    assert pair.finish(request) == ["abort"]
    assert "its request ended" in log.text


@pytest.mark.parametrize("policy", ["fail", "recompute"])
@pytest.mark.parametrize("aborted", [False, True])
def test_blocks_stay_held_until_every_ranks_room_is_final(engines, monkeypatch, policy, aborted):
    pair = engines(decode=Shape(tp=2), policy=policy)
    ticket = pair.ticket(PROMPT)
    quick, slow = (rank.connector._worker.manager for rank in pair.decode.workers)
    monkeypatch.setattr(slow, "completed", list)  # as when a one-sided write has yet to drain
    monkeypatch.setattr(KVReceiver, "init", lambda receiver, *_, **__: receiver.abort())
    request = pair.decode.add(PROMPT, ticket)
    pair.run_until(lambda: waits_for_kv(request), "the load to start")
    if aborted:
        pair.decode.abort(request)
    pair.run_until(lambda: not (quick.health().open_rooms or pair.prefill.blocks_in_use), "the end")
    for _ in range(3):
        pair.decode.step()
    assert (pair.decode.blocks_in_use, pair.decode.computed_tokens) == (BLOCKS, 0)
    monkeypatch.undo()
    expected = "abort" if aborted else {"fail": "error", "recompute": "length"}[policy]
    assert pair.finish(request) == [expected]


def test_an_abort_before_scheduling_frees_prefill(engines):
    pair = engines(Shape(tp=2), Shape(pp=2))
    request = pair.decode.add(PROMPT, pair.ticket(PROMPT))
    pair.decode.abort(request)
    assert pair.finish(request) == ["abort"]


def test_an_aborted_prefill_holds_nothing(engines):
    pair = engines()
    request = pair.prefill.add(PROMPT, {"do_remote_decode": True}, max_tokens=9)
    pair.prefill.step()
    assert pair.prefill.blocks_in_use == BLOCKS
    pair.prefill.abort(request)
    assert pair.prefill.blocks_in_use == 0


@pytest.mark.parametrize(
    ("policy", "ending"), [("fail", ("error", 0)), ("recompute", ("length", len(PROMPT)))]
)
def test_a_room_that_nobody_asks_for_expires(engines, log, policy, ending):
    pair = engines(policy=policy, bootstrap_timeout=1)
    ticket = pair.ticket(PROMPT)
    assert pair.prefill.blocks_in_use == BLOCKS
    pair.run_until(lambda: not pair.prefill.blocks_in_use, "the room to expire")
    assert "(bootstrap_timeout)" in log.text
    assert (*pair.finish(pair.decode.add(PROMPT, ticket)), pair.decode.computed_tokens) == ending


@pytest.mark.parametrize(
    ("prefill", "decode"), [(Shape(), Shape()), (Shape(tp=2), Shape(pp=2))], ids=["1", "2"]
)
def test_a_queued_request_outlasts_both_sides_timeouts(engines, prefill, decode):
    pair = engines(prefill, decode, bootstrap_timeout=2, waiting_timeout=1)
    with queue_stopped(pair.decode):
        request = pair.decode.add(PROMPT, pair.ticket(PROMPT))
        outlast_the_timeouts(pair)
        assert (pair.prefill.blocks_in_use, pair.decode.blocks_in_use) == (BLOCKS, 0)
    assert pair.finish(request) == ["length"]
    assert pair.decode.computed_tokens == 1


@pytest.mark.parametrize("pause", [PauseState.PAUSED_NEW, PauseState.PAUSED_ALL], ids=str)
def test_a_paused_decode_keeps_its_hold(engines, pause):
    pair = engines(bootstrap_timeout=2)
    pair.decode.scheduler.set_pause_state(pause)
    request = pair.decode.add(PROMPT, pair.ticket(PROMPT))
    outlast_the_timeouts(pair)
    pair.decode.scheduler.set_pause_state(PauseState.UNPAUSED)
    assert pair.finish(request) == ["length"]
    assert pair.decode.computed_tokens == 1


def test_an_abort_in_the_queue_frees_prefill(engines, log):
    pair = engines(Shape(tp=2), Shape(tp=2))
    with queue_stopped(pair.decode):
        request = pair.decode.add(PROMPT, pair.ticket(PROMPT))
        pair.run_until(lambda: open_rooms(pair.decode) == 2, "the room to open")
        pair.decode.abort(request)
        assert pair.finish(request) == ["abort"]
    assert "(aborted)" in log.text
    assert not open_rooms(pair.decode)


def test_a_decode_that_goes_ends_its_hold(engines):
    pair = engines()
    with queue_stopped(pair.decode):
        pair.decode.add(PROMPT, pair.ticket(PROMPT))
        pair.run_until(lambda: managers(pair.prefill)[0].health().peers, "the two to pair")
        assert pair.prefill.blocks_in_use == BLOCKS
        pair.decode.close()
        pair.run_until(lambda: not pair.prefill.blocks_in_use, "prefill to free its blocks")


@pytest.mark.parametrize("failed_ranks", [1, 2])
@pytest.mark.parametrize(
    ("policy", "aborted", "ending"),
    [
        ("fail", False, ("error", 0)),
        ("recompute", False, ("length", len(PROMPT))),
        ("fail", True, ("abort", 0)),
    ],
)
def test_a_room_that_fails_in_the_queue(engines, log, failed_ranks, policy, aborted, ending):
    pair = engines(Shape(tp=2), Shape(tp=2), policy)
    with queue_stopped(pair.decode):
        request = pair.decode.add(PROMPT, pair.ticket(PROMPT))
        pair.run_until(lambda: open_rooms(pair.decode) == 2, "the room to open")
        for rank in pair.prefill.workers[:failed_ranks]:
            [sender] = rank.connector._worker._request_ids
            sender.abort("prefill gave up")
        pair.run_until(lambda: open_rooms(pair.decode) <= 2 - failed_ranks, "decode to hear")
        pair.decode.step()  # vLLM's scheduler raises if it is told now
        assert request.status is RequestStatus.WAITING
        if aborted:
            pair.decode.abort(request)
    assert (*pair.finish(request), pair.decode.computed_tokens) == ending
    assert aborted or "prefill gave up" in log.text.partition(f"of {request.request_id} failed")[2]
    assert not any(rank.connector._worker._queued for rank in pair.decode.workers)


def test_cancel_frees_a_room_that_decode_has_not_opened(engines, nats):
    pair = engines(Shape(tp=2), bootstrap_timeout=300)
    ticket = pair.ticket(PROMPT)
    with control.Client(nats=nats.url) as fleet:
        assert fleet.cancel(*where(ticket)).result().ok
    pair.run_until(lambda: not pair.prefill.blocks_in_use, "prefill to free its blocks")
    assert pair.finish(pair.decode.add(PROMPT, ticket)) == ["error"]


def test_cancel_leaves_a_queued_request_alone(engines, nats):
    pair = engines(bootstrap_timeout=2)
    with queue_stopped(pair.decode), control.Client(nats=nats.url) as fleet:
        request = pair.decode.add(PROMPT, ticket := pair.ticket(PROMPT))
        outlast_the_timeouts(pair)  # so prefill has heard from decode
        assert fleet.cancel(*where(ticket)).result().ok
    assert pair.finish(request) == ["length"]
    assert pair.decode.computed_tokens == 1


def test_a_prefill_that_was_never_met_fails_the_load(engines, log):
    pair = engines(bootstrap_timeout=1)
    params = {"do_remote_prefill": True, "remote_engine_id": "gone", "remote_room": "0" * 16}
    assert pair.finish(pair.decode.add(PROMPT, params)) == ["error"]
    assert "gone" in log.text.partition("(bootstrap_timeout)")[2]


def test_a_failed_load_is_not_cached(engines):
    pair = engines(failure_probability=1)
    assert pair.hand_off(PROMPT) == ("error", 0)
    assert pair.finish(pair.decode.add(PROMPT, None)) == ["length"]
    assert pair.decode.computed_tokens == len(PROMPT)


def test_many_requests_with_failures_and_aborts(engines):
    pair = engines(Shape(tp=2, blocks=200), Shape(pp=2), "recompute", failure_probability=0.1)
    requests = []
    for n in range(30):
        prompt = range(n % 3, 20 + 3 * n)
        requests.append(pair.decode.add(prompt, pair.ticket(prompt), max_tokens=4))
        for _ in range(n % 4):
            pair.decode.step()
        if n % 3 == 2:
            pair.decode.abort(requests[-1])
    assert set(pair.finish(*requests)) == {"length", "abort"}


def test_requests_that_share_a_ticket_load_it_once(engines):
    pair = engines()
    ticket = pair.ticket(PROMPT)
    requests = [pair.decode.add(PROMPT, ticket) for _ in range(3)]
    assert pair.finish(*requests) == ["length"] * 3
    assert pair.decode.computed_tokens == 1 + 2 * (len(PROMPT) % 16)


def test_a_shared_room_is_held_until_its_last_request_leaves(engines):
    pair = engines()
    ticket = pair.ticket(PROMPT)
    with queue_stopped(pair.decode):
        first, second = (pair.decode.add(PROMPT, ticket) for _ in range(2))
        pair.decode.step()
        pair.decode.abort(first)
        pair.decode.step()
    assert pair.finish(first, second) == ["abort", "length"]
    assert pair.decode.computed_tokens == 1


@pytest.mark.parametrize("aborted", [False, True])
def test_another_prompt_neither_loads_nor_ends_a_queued_room(engines, aborted):
    pair = engines()
    ticket, other_prompt = pair.ticket(PROMPT), range(1, 1 + len(PROMPT))
    with queue_stopped(pair.decode):
        owner, other = (pair.decode.add(prompt, ticket) for prompt in (PROMPT, other_prompt))
        pair.decode.step()
        pair.decode.scheduler.waiting.reverse()  # as a priority would
        if aborted:
            pair.decode.abort(other)
    assert pair.finish(owner, other) == ["length", "abort" if aborted else "length"]
    assert pair.decode.computed_tokens == 1 + (0 if aborted else len(PROMPT))


def test_a_request_that_vllm_refuses_frees_prefill(engines):
    pair = engines(bootstrap_timeout=300)
    stand_in = pair.decode.add([0], pair.ticket(PROMPT))  # how vLLM's front end reports one
    pair.decode.abort(stand_in)
    assert pair.finish(stand_in) == ["abort"]


@pytest.mark.parametrize("decode", [Shape(), Shape(tp=2, block_size=32)], ids=["1", "2"])
def test_prompt_logprobs_are_computed_on_decode_and_fail_no_room(engines, log, decode):
    pair = engines(decode=decode)
    request = pair.decode.add(PROMPT, pair.ticket(PROMPT), sampling={"prompt_logprobs": 1})
    assert pair.finish(request) == ["length"]
    assert pair.decode.computed_tokens == len(PROMPT)
    assert "failed" not in log.text


def lora(name, number=1):
    return {"lora_request": LoRARequest(name, number, "unused")}


def test_a_loras_number_may_differ(engines):
    pair = engines()
    request = pair.decode.add(PROMPT, pair.ticket(PROMPT, **lora("sql", 1)), **lora("sql", 2))
    assert pair.finish(request) == ["length"]


@pytest.mark.parametrize(
    ("tokens", "fields"),
    [(range(1, 1 + len(PROMPT)), {}), (PROMPT, lora("é" * 300)), (PROMPT, {"cache_salt": "x"})],
    ids=["tokens", "LoRA", "salt"],
)
def test_a_ticket_for_another_prompt_fails(engines, log, tokens, fields):
    pair = engines()
    assert pair.finish(pair.decode.add(tokens, pair.ticket(PROMPT), **fields)) == ["error"]
    assert "(mismatch)" in log.text


def test_media_and_embeddings_are_part_of_the_tag_and_the_origin():
    def tag(tokens=None, **fields):
        return Prompt.of(Request("request", tokens, SamplingParams(), None, **fields))

    def image(name):
        return [MultiModalFeatureSpec(None, "image", name, PlaceholderRange(1, 2))]

    def tags():
        embeddings = torch.ones(4, 8, dtype=torch.bfloat16)
        return [
            tag([1, 2, 3, 4]),
            tag([1, 2, 3, 4], mm_features=image("cat")),
            tag([1, 2, 3, 4], mm_features=image("dog")),
            tag(prompt_embeds=embeddings),
            tag(prompt_embeds=2 * embeddings),
        ]

    assert len({each.tag for each in tags()}) == len({each.digest for each in tags()}) == 5
    assert tags() == tags()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"remote_engine_id": None}, "remote_engine_id must be a string, not None"),
        ({"remote_engine_id": ""}, "prefill"),
        ({"remote_engine_id": "p" * 1000}, "256"),
        ({"remote_engine": "other"}, "remote_engine must be vllm or sglang, not 'other'"),
        ({"remote_room": 12}, "remote_room must be 16 hexadecimal digits, not 12"),
        ({"remote_room": "-" + "1" * 15}, "remote_room"),
        ({"remote_room": "f" * 17}, "remote_room"),
    ],
)
def test_a_malformed_ticket_fails_its_request_only(engines, log, change, named):
    pair = engines(decode=Shape(tp=2))
    params = {"do_remote_prefill": True, "remote_engine_id": "p", "remote_room": "0" * 16}
    aborted = pair.decode.add(PROMPT, params | {"remote_room": "1" * 16} | change)
    pair.decode.abort(aborted)
    assert pair.finish(pair.decode.add(PROMPT, params | change)) == ["error"]
    assert named in log.text.partition("can't load")[2]
    assert pair.hand_off(PROMPT) == ("length", 1)


@pytest.mark.parametrize("params", ["text", [1], 7, {}, {"unknown": 1}])
def test_parameters_that_ask_for_nothing_are_ignored(engines, params):
    pair = engines()
    assert pair.finish(pair.decode.add(PROMPT, params)) == ["length"]


def test_a_request_sent_to_the_wrong_side(engines, log):
    pair = engines()
    to_decode = pair.decode.add(PROMPT, {"do_remote_decode": True})
    to_prefill = pair.prefill.add(PROMPT, {"do_remote_prefill": True})
    assert pair.finish(to_decode, to_prefill) == ["length", "error"]
    assert pair.decode.answers[to_decode.request_id].kv_transfer_params is None
    assert "this is a kv_consumer" in log.text
    assert "this is a kv_producer" in log.text


def test_options_win_over_variables_and_those_over_defaults(engines, monkeypatch):
    def timeouts(engine):
        settings = engine.workers[0].connector._worker.manager.settings
        return settings["bootstrap_timeout"], settings["waiting_timeout"]

    pair = engines()
    assert (timeouts(pair.prefill), timeouts(pair.decode)) == ((25, 300), (15, 60))
    monkeypatch.setenv("KVBUS_BOOTSTRAP_TIMEOUT", "7")
    monkeypatch.setenv("KVBUS_WAITING_TIMEOUT", "8")
    assert timeouts(engines(waiting_timeout=9).decode) == (7, 9)
