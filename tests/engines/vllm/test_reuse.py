"""`kv_both` and its loans under vLLM's real scheduler, with layers that check each byte."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from vllm.config import KVTransferConfig
from vllm.lora.request import LoRARequest
from vllm.v1.attention.backends.mla.flashmla import FlashMLABackend
from vllm.v1.core.block_pool import BlockPool

from kvbus import UsageError, control
from kvbus.integrations.vllm import KVBusConnector, features, loans, needs_reuse
from kvbus.integrations.vllm.groups import groups_of
from tests.engines.vllm.deployment import KVBUS
from tests.engines.vllm.engine import Shape, managers, open_rooms, queue_stopped

GDN = Shape(layers="GGFGF", blocks=100)
MLA = Shape(model="mla", backend=FlashMLABackend, block_size=64)
BOTH = ("kv_both", "kv_both")
FIRST_TURN = list(range(100, 170))
NEXT_TURN = [*FIRST_TURN, *[7] * 20, *range(30)]  # every answer is sevens
HELD = 80  # of the first turn's 90 tokens, in blocks of 16
SHAPES = {
    "to more ranks and larger blocks": (Shape(tp=4, block_size=32), Shape()),
    "from more ranks and larger blocks": (Shape(pp=2), Shape(tp=2, block_size=32)),
    "MLA": (replace(MLA, tp=2), MLA),
    "with a step in flight": (Shape(runs_ahead=True), Shape(runs_ahead=True)),
}


def answer_first_turn(pair, **fields):
    pair.finish(pair.decode.add(FIRST_TURN, None, max_tokens=20, **fields))


def offer(pair, tokens=NEXT_TURN, room=1, lora_request=None, cache_salt=None):
    source = pair.decode.loans.offer(room, tokens, lora_request, cache_salt)
    return source and source.to_params()


def computed_with(pair, ticket, tokens=NEXT_TURN):
    before = pair.prefill.computed_tokens
    assert pair.finish(pair.prefill.add(tokens, ticket)) == ["length"]
    return pair.prefill.computed_tokens - before


def counted_rooms(engine):
    stats = (worker.connector.get_kv_connector_stats() for worker in engine.workers)
    return [room.outcome for each in stats if each for room in each.rooms()]


@pytest.mark.parametrize("roles", [BOTH, ("kv_producer", "kv_both"), ("kv_both", "kv_consumer")])
@pytest.mark.parametrize("shape", [Shape(), GDN], ids=["plain", "with state"])
def test_it_hands_off_with_any_role(engines, roles, shape):
    assert engines(shape, shape, roles=roles).hand_off(FIRST_TURN) == ("length", 1)


def test_it_takes_its_own_ticket(engines):
    pair = engines(roles=BOTH)
    assert computed_with(pair, pair.ticket(NEXT_TURN)) == 1


@pytest.mark.parametrize(
    ("kv_role", "serves", "reason"),
    [
        ("kv_both", "mixed", "`serves` must be 'prefill', 'decode' or 'both', not 'mixed'"),
        ("kv_consumer", "both", "a kv_consumer can't serve as 'both'; use kv_role='kv_both'"),
    ],
)
def test_a_role_that_it_cannot_serve_is_refused(kv_role, serves, reason):
    transfer = KVTransferConfig(
        **KVBUS, kv_role=kv_role, kv_connector_extra_config={"serves": serves}
    )
    with pytest.raises(UsageError, match=reason):
        KVBusConnector(SimpleNamespace(kv_transfer_config=transfer), None, None)


def test_a_new_role_lasts_through_a_sleep(engines, nats):
    pair = engines(roles=BOTH, serves="decode")
    [manager], connector = managers(pair.decode), pair.decode.workers[0].connector
    assert manager.serves == "decode"
    manager.on_command(control.SetRole, lambda command, deadline: None)  # in the agent's place
    with control.Client(nats=nats.url) as fleet:
        assert fleet.send(manager.name, control.SetRole("prefill")).ok
    connector.unregister_kv_caches()
    connector.restore_kv_caches()
    assert [each.serves for each in managers(pair.decode)] == ["prefill"]


@pytest.mark.parametrize(("prefill", "decode"), SHAPES.values(), ids=SHAPES)
def test_prefill_computes_only_what_the_holder_lacks(engines, prefill, decode):
    pair = engines(prefill, decode, roles=BOTH)
    answer_first_turn(pair)
    ticket = offer(pair) | {"do_remote_decode": True}
    assert ticket["remote_num_tokens"] == (held := 89 - 89 % decode.block_size)
    request = pair.prefill.add(NEXT_TURN, ticket)
    pair.run_until(request.is_finished, "prefill")
    assert pair.prefill.computed_tokens == len(NEXT_TURN) - held
    onward = pair.prefill.answers[request.request_id].kv_transfer_params
    assert onward["remote_prefill_cached_tokens"] == held
    assert pair.finish(pair.decode.add(NEXT_TURN, onward)) == ["length"]
    for engine in (pair.prefill, pair.decode):  # only the hand-off
        assert counted_rooms(engine) == ["success"] * len(engine.workers)


@pytest.mark.parametrize(
    "other",
    [
        {"tokens": [1, *NEXT_TURN[1:]]},
        {"lora_request": LoRARequest("sql", 1, "unused")},
        {"cache_salt": "x"},
    ],
    ids=["tokens", "LoRA", "salt"],
)
def test_another_prompt_is_offered_nothing_and_can_take_nothing(engines, log, other):
    pair = engines(roles=BOTH)
    answer_first_turn(pair)
    assert offer(pair, **other) is None
    fields = {name: value for name, value in other.items() if name != "tokens"}
    request = pair.prefill.add(other.get("tokens", NEXT_TURN), offer(pair), **fields)
    assert pair.finish(request) == ["length"]
    assert pair.prefill.computed_tokens == len(NEXT_TURN)
    assert "failed (mismatch)" in log.text


@pytest.mark.parametrize("trouble", ["weights", "more tokens", "recalled", "gone", "mid-transfer"])
def test_a_failed_return_is_recomputed_though_the_policy_is_to_fail(engines, trouble):
    pair = engines(Shape(tp=2), roles=BOTH)
    answer_first_turn(pair)
    assert computed_with(pair, None, FIRST_TURN[:33]) == 33  # which leaves two blocks cached
    if trouble == "weights":
        managers(pair.decode)[0].weights_version = "v2"
    ticket = offer(pair)
    if trouble == "more tokens":
        ticket["remote_num_tokens"] = 1000
    elif trouble == "recalled":
        pair.decode.loans.recall(1)
    elif trouble == "gone":
        managers(pair.prefill)[0].lookup(ticket["remote_engine_id"])
        pair.run_until(lambda: open_rooms(pair.decode), "the room")
        pair.decode.workers[0].connector.unregister_kv_caches()
    elif trouble == "mid-transfer":  # on one rank, while the other writes its share
        managers(pair.prefill)[1].weights_version = "v2"
    assert computed_with(pair, ticket) == len(NEXT_TURN) - 32


def test_returns_pin_at_most_half_of_the_pool(engines):
    pair = engines(decode=Shape(blocks=17), roles=BOTH)
    answer_first_turn(pair)
    tickets = [offer(pair, room=room) for room in range(3)]
    assert [each and each["remote_num_tokens"] for each in tickets] == [HELD, 48, None]
    with pytest.raises(UsageError, match="a return is open in room 1 already"):
        offer(pair, room=1)


def test_a_return_yields_to_a_new_request(engines, log):
    pair = engines(decode=Shape(blocks=17), roles=BOTH)
    answer_first_turn(pair)
    with queue_stopped(pair.prefill):  # so no timeout runs
        borrower = pair.prefill.add(NEXT_TURN, offer(pair))
        small = pair.decode.add(range(1000, 1050), None)
        pair.run_until(small.is_finished, "a request that fits beside the loan")
        assert pair.decode.blocks_in_use == HELD // 16
        large = pair.decode.add(range(2000, 2200), None)
        pair.run_until(large.is_finished, "a request that does not")
    assert pair.finish(borrower) == ["length"]
    assert "its holder needs the blocks" in log.text


def test_a_loan_ends_with_its_lease(engines, monkeypatch, log):
    monkeypatch.setattr(loans, "LEASE_S", 0.3)
    pair = engines(roles=BOTH)
    answer_first_turn(pair)
    with queue_stopped(pair.prefill):
        borrower = pair.prefill.add(NEXT_TURN, offer(pair))
        assert pair.decode.blocks_in_use == HELD // 16
        pair.run_until(lambda: not pair.decode.blocks_in_use, "the lease to end")
    assert pair.finish(borrower) == ["length"]
    assert "its lease of 0.3 s ran out" in log.text


@pytest.mark.parametrize("answered", [1, 11])
@pytest.mark.parametrize(("target", "source"), SHAPES.values(), ids=SHAPES)
def test_a_moved_request_computes_only_its_last_token(engines, target, source, answered):
    pair = engines(target, source, roles=BOTH)
    request = pair.decode.add(FIRST_TURN, None, max_tokens=100)
    assert pair.decode.loans.depart(request, None) is None  # it has no token yet
    pair.run_until(lambda: request.num_output_tokens == answered, "its tokens")
    ticket = pair.decode.loans.depart(request, None).to_params()
    pair.decode.abort(request)
    assert computed_with(pair, ticket, list(request.all_token_ids)) == 1
    assert counted_rooms(pair.prefill) == counted_rooms(pair.decode) == []


@pytest.mark.parametrize(
    ("roles", "fields", "reason"),
    [
        (BOTH, {"remote_kind": "gift"}, "remote_kind must be handoff, return or migration"),
        (BOTH, {"remote_kind": ["return"]}, "remote_kind must be"),
        (BOTH, {"remote_num_tokens": True}, "remote_num_tokens must be a positive integer"),
        (("kv_both", "kv_consumer"), {}, "takes no return with kv_role='kv_consumer'"),
    ],
)
def test_a_bad_ticket_fails_only_its_request(engines, log, roles, fields, reason):
    pair = engines(roles=roles)
    lent = {"remote_kind": "return", "remote_num_tokens": 16, **fields}
    ticket = {"do_remote_prefill": True, "remote_engine_id": "x", "remote_room": "0" * 16, **lent}
    assert pair.finish(pair.decode.add(FIRST_TURN, ticket)) == ["error"]
    assert reason in log.text
    assert pair.hand_off(FIRST_TURN) == ("length", 1)


@pytest.mark.parametrize(
    ("shape", "names"),
    [
        (Shape(), ["turns", "migration", "resume"]),
        (Shape(layers="WFWFF", hybrid_manager=False), ["turns", "migration", "resume"]),
        (Shape(prefix_caching=False), ["migration", "resume"]),
        (Shape(layers="WFWFF", blocks=120), ["resume"]),
        (GDN, ["resume"]),
    ],
    ids=["plain", "windows that keep all", "no prefix cache", "windows", "state"],
)
def test_it_has_only_the_features_that_its_cache_allows(engines, shape, names):
    pair = engines(shape, shape, roles=("kv_producer", "kv_both"))
    assert (pair.prefill.features, pair.decode.features) == ([], names)
    assert (pair.decode.loans is not None) == ("migration" in names)


@pytest.mark.parametrize(
    ("part", "setting", "left"),
    [
        ("aux_output_config", "enable_return_routed_experts", []),
        ("model_config", "return_sampling_mask", []),
        (None, "watermark_config", []),
        ("kv_transfer_config", "enable_kv_checksum", ["resume"]),
    ],
)
def test_a_setting_that_a_move_would_break_turns_it_off(engines, monkeypatch, part, setting, left):
    engine = engines(roles=BOTH).decode
    config, groups = engine.config, groups_of(engine.config, engine.plan)
    monkeypatch.setattr(getattr(config, part) if part else config, setting, True, raising=False)
    obstacles = features.obstacles(config, groups)
    assert [name for name, obstacle in obstacles.items() if not obstacle] == left
    assert setting in obstacles["migration"].replace("-", "_")


def test_a_name_that_has_gone_costs_only_the_features(engines, monkeypatch, log):
    assert needs_reuse.lacking() is None
    with monkeypatch.context() as drifted:
        drifted.delattr(BlockPool, "touch")
        pair = engines(roles=BOTH)
    assert pair.decode.features == []
    assert "no later turns, migration or resuming in vLLM" in log.text
    assert "BlockPool.touch" in log.text
    assert pair.hand_off(FIRST_TURN) == ("length", 1)
