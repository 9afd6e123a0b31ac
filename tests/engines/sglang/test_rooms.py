"""Requests that go wrong. Each fails alone, with its reason, and no call raises but the last."""

import functools
import json
import threading
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from safetensors.torch import load_file
from sglang.srt.disaggregation.common.conn import KVTransferError
from sglang.srt.lora.lora_registry import LoRARef

from kvbus import KVPoll
from kvbus.integrations import origin
from kvbus.integrations.sglang.origins import Origins
from tests.engines.servers import free_port, wait_until
from tests.engines.sglang import tiny
from tests.engines.sglang.ranks import Request, Side, hold_next_chunk, new_req, reach


@pytest.fixture
def sides(lab):
    return lab.start("prefill"), lab.start("decode")


def assert_failed(reason, *handles):
    reach(KVPoll.Failed, *handles)
    for handle in handles:
        with pytest.raises(KVTransferError, match=reason):
            handle.failure_exception()
        handle.clear()


@pytest.mark.parametrize("room", [0, -5, 2**63, 2**64, "7"])
def test_a_bad_room_fails_only_its_request(sides, room):
    assert_failed("bootstrap_room must be from 1 to", *Request(*sides, room=room).handles)
    Request(*sides, room=2**63 - 1).run()


def test_a_duplicate_room_fails_and_leaves_the_first_alone(sides):
    first = Request(*sides)
    first.give_pages()
    assert_failed("already open", *Request(*sides, room=first.room).handles)
    first.send()
    first.check()
    Request(*sides, room=first.room).run()


def test_an_impossible_address_fails_only_its_request(sides):
    assert_failed("256", *Request(*sides, address="h" * 300 + ":1").handles)
    Request(*sides).run()


@pytest.mark.parametrize("aborter", [0, 1], ids=["prefill", "decode"])
def test_an_abort_reaches_the_other_side(sides, aborter):
    request = Request(*sides)
    request.give_pages()
    request.handles[aborter].abort()
    assert request.handles[aborter].poll() == KVPoll.Failed
    assert_failed("SGLang aborted the request", *request.handles)


def test_an_abort_outranks_a_success_that_sglang_has_not_seen(sides):
    request = Request(*sides)
    request.give_pages()
    request.send()
    reach(KVPoll.Success, *request.handles)
    for handle in request.handles:
        handle.abort()
    assert_failed("SGLang aborted the request", *request.handles)


def test_one_ranks_failure_ends_the_room_on_all(lab):
    request = Request(lab.start("prefill", Side(tp=2)), lab.start("decode", Side(tp=2)))
    request.give_pages()
    failed, sibling = request.senders.values()
    failed.abort()
    with pytest.raises(KVTransferError, match="on another rank") as raised:
        sibling.failure_exception()
    assert raised.value.is_from_another_rank
    assert_failed("aborted room", *request.receivers.values())


@pytest.mark.parametrize(
    ("tokens", "cached", "reason"),
    [(20, 0, "num_tokens differs"), (60, 0, "num_tokens differs"), (8, 32, "prefix is longer")],
)
def test_prompts_of_different_lengths_fail(sides, tokens, cached, reason):
    request = Request(*sides, tokens=37, cached=cached)
    request.give_pages()
    sender = request.handles[0]
    reach(KVPoll.WaitingForInput, sender)
    pages = (tokens - sender.pop_decode_prefix_len()) // 4
    sender.init(pages, 1)
    sender.send(np.arange(pages), [])
    assert_failed(reason, *request.handles)


def test_pages_that_sglang_sends_twice_fail(sides):
    request = Request(*sides, tokens=16)
    request.give_pages()
    sender = request.handles[0]
    sender.init(4, 1)
    sender.send(np.arange(2), None)
    sender.send(np.arange(4), [])
    assert_failed("up to page 6 of 4", *request.handles)


def test_a_prefix_that_ends_inside_a_page_fails(sides):
    request = Request(*sides, cached=6)
    request.give_pages()
    assert_failed("6 tokens ends inside a page", *request.handles)


def test_only_a_clients_abort_is_called_one(sides):
    for first, expected in (("prefill", True), ("decode", False)):
        request = Request(*sides)
        request.give_pages()
        sender, receiver = request.handles
        if first == "decode":
            receiver.fail("it broke")
            reach(KVPoll.Failed, sender)
        sender.abort()
        assert sender.failed_by_requested_abort() is expected


@pytest.mark.parametrize(
    ("port", "reason"), [(0, "its kvbus is too old"), (free_port(), "did not recompute .* refused")]
)
def test_a_recompute_that_cannot_be_asked_for_fails_by_name(sides, port, reason):
    request = Request(*sides)
    request.give_pages()
    request.handles[1].prefill_port = port
    body = {"rid": "a", "bootstrap_host": "127.0.0.1", "bootstrap_room": request.room}
    sides[1][0].manager.submit_prefill_recompute(request.handles[1], body)
    assert_failed(reason, *request.handles)


def test_an_earlier_pp_stage_may_leave_aux_to_the_last_but_the_last_may_not(lab):
    prefill, decode = lab.start("prefill", Side(pp=2)), lab.start("decode")
    request = Request(prefill, decode)
    first, _ = request.senders.values()
    first.send = functools.partial(first.send, send_aux=False)
    request.run()
    request = Request(prefill, decode)
    request.give_pages()
    request.send(send_aux=False)
    assert_failed("last PP stage sent no first token", request.handles[1], request.handles[2])


def test_a_later_pp_stage_that_is_released_early_finishes_its_transfer(lab):
    """SGLang 1.0 asks only the first stage, whose own receiver may be done long before."""
    request = Request(lab.start("prefill", Side(pp=3)), lab.start("decode", Side(pp=3)))
    first, middle, _ = request.senders.values()
    request.give_pages()
    hold_next_chunk(middle, (written := threading.Event()).is_set)
    request.send()
    wait_until(lambda: first.poll_pp_release() is KVPoll.Success, "the first stage")
    threading.Timer(0.1, written.set).start()
    middle.clear()
    assert written.is_set()
    request.check()


def picture(hashed):
    def make(room):
        req = new_req(room, [*range(30), *[10**6 + hashed] * 7])
        req.multimodal_inputs = object()
        return req

    return make


def plain(ids=range(37), **more):
    return lambda room: new_req(room, ids, **more)


@pytest.mark.parametrize(
    ("on_prefill", "on_decode", "cause"),
    [
        (plain(), plain(range(1, 38)), "prompt"),
        (plain(cache_salt="a"), plain(cache_salt="b"), "prompt"),
        (plain(input_embeds=[[1.0]] * 37), plain(input_embeds=[[2.0]] * 37), "prompt"),
        (picture(1), picture(2), "media in SGLang .*"),
    ],
    ids=["tokens", "salt", "embeddings", "picture"],
)
def test_a_room_is_refused_unless_both_sides_have_one_prompt(sides, on_prefill, on_decode, cause):
    Request(*sides, reqs=lambda rank, room: on_prefill(room)).run()
    mixed = Request(*sides, reqs=lambda rank, room: (on_decode, on_prefill)[rank.prefills](room))
    assert_failed(f"{cause} differs", *mixed.handles)


def test_pictures_are_not_compared_where_sglang_does_not_hash_them(lab, monkeypatch):
    prefill = lab.start("prefill")
    monkeypatch.setenv("SGLANG_MM_SKIP_COMPUTE_HASH", "1")
    Request(
        prefill, lab.start("decode"), reqs=lambda rank, room: picture(rank.prefills)(room)
    ).run()


def test_a_text_prompts_origin_is_what_vllm_computes(sides, tmp_path):
    model = origin.of_model(str(tmp_path), str(tmp_path))
    expected = origin.of_room(model, None, origin.of_prompt([5, 6, 7]))
    for (rank,) in sides:
        req = new_req(1, [5, 6, 7])
        assert rank.manager.origins.of(req, req.origin_input_ids) == expected


def test_a_lora_that_is_not_loaded_fails_only_its_request(sides):
    request = Request(*sides, reqs=lambda rank, room: plain(lora_id="gone")(room))
    assert_failed("LoRA, 'gone', is not loaded", *request.handles)


def test_a_lora_has_one_name_whether_it_came_as_a_folder_or_as_tensors(sides, tmp_path):
    folders = [tiny.lora(tmp_path / str(seed), seed) for seed in (1, 2)]
    config = json.loads((folders[0] / "adapter_config.json").read_text())
    lora = LoRARef(lora_name="a", lora_path=str(folders[0]))
    loras = SimpleNamespace(lora_refs={lora.lora_id: lora})
    runner = SimpleNamespace(lora_manager=loras, model_config=SimpleNamespace(model_path="none"))
    origins = Origins(runner)
    names = [origins.adapters[lora.lora_id]]
    for folder in folders:
        origins.load_adapter(lora, load_file(folder / "adapter_model.safetensors"), config)
        names.append(origins.adapters[lora.lora_id])
    assert names[0] == names[1] != names[2]


def test_weights_that_came_as_tensors_have_no_name_to_compare(sides):
    origins = sides[1][0].manager.origins
    with mock.patch.dict("os.environ", KVBUS_MODEL_ID="another"):
        origins.load_model("anywhere")
    assert_failed("model differs", *Request(*sides).handles)
    origins.forget_model()
    Request(*sides).run()


def test_the_transfer_metric_leaves_out_the_cached_prefix(sides):
    request = Request(*sides, tokens=40, cached=16)
    request.run()
    args, metric = sides[0][0].manager.kv_args, request.handles[0].get_transfer_metric()
    assert metric.transfer_total_bytes == 6 * sum(args.kv_item_lens) + sum(args.aux_item_lens)
    assert metric.transfer_latency_s > 0


def test_sglangs_bootstrap_timeout_ends_a_request_with_no_peer(lab, monkeypatch):
    monkeypatch.setenv("SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT", "1")
    alone = Request(lab.start("prefill"), []), Request([], lab.start("decode"), address="absent:1")
    assert_failed("after 1 s", *alone[0].handles, *alone[1].handles)


def test_sglangs_waiting_timeout_ends_a_request_with_no_progress(lab, monkeypatch):
    monkeypatch.setenv("SGLANG_DISAGGREGATION_WAITING_TIMEOUT", "1")
    request = Request(lab.start("prefill"), lab.start("decode"))
    request.give_pages()
    assert_failed("after 1 s", *request.handles)


@pytest.mark.parametrize("limit", ["BOOTSTRAP", "WAITING"])
def test_either_timeout_limits_the_wait_in_decodes_queue(lab, monkeypatch, limit):
    monkeypatch.setenv(f"SGLANG_DISAGGREGATION_{limit}_TIMEOUT", "1")
    assert_failed("after 1 s", *Request(lab.start("prefill"), lab.start("decode")).handles)


def test_moris_transfer_timeout_ends_a_slow_transfer(lab, monkeypatch):
    monkeypatch.setenv("SGLANG_MORI_TRANSFER_TIMEOUT_MS", "50")
    request = Request(lab.start("prefill"), lab.start("decode"))
    request.give_pages()
    hold_next_chunk(request.handles[0], lambda: False)
    request.send()
    assert_failed("SGLANG_MORI_TRANSFER_TIMEOUT_MS", *request.handles)


def test_prefill_answers_to_the_routers_name_for_it(lab):
    prefill, decode = lab.start("prefill", Side(tp=2, pp=2)), lab.start("decode")
    Request(prefill, decode, address="prefill.example:8998").run()
    request = Request(prefill, [], address="::1:8998")  # how SGLang spells it on each side
    request.receivers = Request([], decode, room=request.room, address="[::1]:8998").receivers
    request.run()


def test_prefill_does_not_take_another_instances_name(lab, sides, monkeypatch):
    monkeypatch.setattr("kvbus.integrations.sglang.names.OBJECTION_S", 2)  # for a busy machine
    other, taken = lab.start("prefill"), sides[0][0].manager.bus.name
    assert_failed(f"but that is '{taken}'", *Request(other, [], address=taken).handles)
    Request(*sides).run()
    Request(other, sides[1]).run()


def test_with_aliases_given_prefill_answers_to_no_others(lab, monkeypatch):
    monkeypatch.setenv("KVBUS_BOOTSTRAP_TIMEOUT", "2")
    decode = lab.start("decode")
    monkeypatch.setenv("KVBUS_ALIASES", "listed:1")
    prefill = lab.start("prefill")
    unlisted = Request(prefill, decode, address="unlisted:1")
    Request(prefill, decode, address="listed:1").run()
    assert_failed("no prefill instance answers to 'unlisted:1'", unlisted.handles[1])


def test_a_request_that_sglang_drops_is_aborted(sides):
    request = Request(*sides)
    request.give_pages()
    request.senders.clear()
    assert_failed("dropped", *request.handles)
    wait_until(lambda: not sides[0][0].manager.bus.health().open_rooms, "the room to close")
