"""A sender that serves several receivers, or is kept for a later one."""

import signal
import threading

import pytest

import kvbus
from kvbus import KVPoll, control
from tests.support.fleet import fails, grid
from tests.support.host import PATIENCE_S, until

ROOM, TOKENS = 5, 37


@pytest.fixture
def prefill(fleet):
    return fleet.start("prefill", "p0", grid(tp=2))


def offer(prefill, **terms):
    prefill.open(ROOM, None, terms)
    prefill.send(ROOM, TOKENS, 1)
    return [sender for _, sender in prefill.rooms[ROOM]]


def claim(decode, number, prefix=0):
    decode.open(ROOM, "p0", {"claim": number})
    decode.init(ROOM, TOKENS, prefix)


def arrives(decode):
    for result in decode.wait(ROOM):
        assert (result["error"], result["wrong"]) == (None, [])
    decode.clear(ROOM)


def ends(senders):
    return {(sender.wait(PATIENCE_S), sender.claims) for sender in senders}


def test_each_claim_gets_it_all_in_its_own_layout_whoever_comes_first(fleet, prefill, transport):
    shapes = [grid(), grid(tp=4, page_size=1), grid(pp=2)]
    decodes = [fleet.start("decode", f"d{n}", shapes[n], transports=[transport]) for n in range(3)]
    claim(decodes[1], 1, prefix=20)
    claim(decodes[2], 2)
    decodes[2].reach(ROOM, "Transferring")
    senders = offer(prefill, claims=3)
    arrives(decodes[1])
    arrives(decodes[2])
    assert {sender.poll() for sender in senders} == {KVPoll.Transferring}
    claim(decodes[0], 0)
    arrives(decodes[0])
    assert ends(senders) == {(KVPoll.Success, 3)}
    assert {sender.prefix_tokens for sender in senders} == {0}


def test_a_retry_on_another_decode_needs_no_second_prefill(fleet, prefill, operator):
    first, second = fleet.start("decode", "d0", on=fleet.remote()), fleet.start("decode", "d1")
    prefill.open(ROOM, None, {"claims": 1, "keep": PATIENCE_S})
    claim(first, 0)
    prefill.reach(ROOM, "WaitingForInput")
    first.signal(signal.SIGKILL)
    prefill.send(ROOM, TOKENS)
    until(lambda: "is kept for another claim" in operator.why(ROOM, 0.2).verdict)
    claim(second, 1)
    arrives(second)
    assert ends(sender for _, sender in prefill.rooms[ROOM]) == {(KVPoll.Success, 1)}

    told = operator.why(ROOM)
    assert (told.state, told.verdict[:18]) == ("succeeded", "failed (peer_lost)")
    assert "claim 1: succeeded" in told.verdict
    loads = operator.send("p0", control.Loads(("traffic", "reuse"))).replies[0].value
    assert (loads["traffic"]["success"], loads["traffic"]["failed"]) == (1, 1)
    assert loads["reuse"]["claim sent"]["tokens"] == TOKENS


@pytest.mark.parametrize("end", ["release", "drain", "time"])
def test_a_kept_sender_serves_until_it_is_let_go_and_then_refuses_at_once(fleet, prefill, end):
    decode = fleet.start("decode", "d0")
    senders = offer(prefill, keep=0.05 if end == "time" else PATIENCE_S)
    numbers = [0] if end == "time" else [0, 0, 1]  # a proxy may replay a ticket as it is
    for number in numbers:
        claim(decode, number)
        arrives(decode)
    for sender, manager in zip(senders, prefill.managers, strict=True):
        {"release": sender.release, "drain": manager.drain, "time": bool}[end]()
    assert ends(senders) == {(KVPoll.Success, len(numbers))}
    if end != "drain":
        claim(decode, 2)
        fails(ROOM, "closed", ["no longer keeps room 5"], decode)


def test_a_draining_rank_serves_the_claims_that_it_owes(fleet, prefill):
    decode = fleet.start("decode", "d0")
    senders = offer(prefill, claims=3)
    for manager in prefill.managers:
        manager.drain()
    for number in range(3):
        claim(decode, number)
        arrives(decode)
    assert ends(senders) == {(KVPoll.Success, 3)}


def test_a_failed_claim_harms_no_other_and_fails_the_sender_only_at_the_end(fleet, prefill):
    one, other = (fleet.start("decode", name) for name in ("d0", "d1"))
    offer(prefill, claims=2)
    one.open(ROOM, "p0", {"tag": "another"})
    fails(ROOM, "mismatch", ["tag differs"], one)
    claim(other, 1)
    arrives(other)
    fails(ROOM, "mismatch", ["tag differs"], prefill)


def test_an_abort_reaches_open_claims_and_late_ones(fleet, prefill):
    early, late, later = (fleet.start("decode", f"d{n}") for n in range(3))
    prefill.open(ROOM, None, {"claims": 3})
    claim(early, 1)
    prefill.reach(ROOM, "WaitingForInput")
    prefill.abort(ROOM, "enough")
    fails(ROOM, "aborted", ["enough"], early)
    claim(late, 0)
    claim(later, 2)
    fails(ROOM, "aborted", ["enough"], late, later)
    until(lambda: not any(m._actor.viewer.rooms for m in prefill.managers), "empty tables")


def test_claims_need_not_begin_at_0_and_their_id_may_be_used_again(fleet, prefill, operator):
    decode = fleet.start("decode", "d0")
    for receiver_first in (False, True):
        if receiver_first:
            claim(decode, 1)
            decode.reach(ROOM, "Transferring")
        senders = offer(prefill, claims=2)
        for number in (1, 2):
            if number == 2 or not receiver_first:
                claim(decode, number)
            arrives(decode)
        assert ends(senders) == {(KVPoll.Success, 2)}
        prefill.clear(ROOM)
    traffic = operator.send("p0", control.Loads(("traffic",))).replies[0].value["traffic"]
    assert (traffic["success"], traffic["aborted"], traffic["failed"]) == (4, 0, 0)


def test_an_id_is_freed_only_after_its_abort_is_on_the_way(fleet, monkeypatch):
    manager = fleet.start("prefill", "p0").managers[0]
    release, reopened = manager._table.release, []

    def release_and_reopen(status):  # as another thread could
        release(status)
        monkeypatch.undo()
        reopened.append(manager.sender(ROOM, claims=2))

    sender = manager.sender(ROOM, claims=2)
    monkeypatch.setattr(manager._table, "release", release_and_reopen)
    sender.clear()
    reopened[0].abort()
    assert manager._actor.ask(lambda node: node.shared) == [{}]
    assert manager.health().alive


def test_claims_that_never_come_time_out(fleet, operator):
    prefill, decode = fleet.pair()
    claim(decode, 0)
    decode.reach(ROOM, "Transferring")
    offer(prefill, claims=2, timeout=1)
    fails(ROOM, "waiting_timeout", ["only 1 of its 2 claims came"], prefill)
    assert operator.why(ROOM, 0.3).code == "waiting_timeout"
    prefill.open(6, None, {"keep": 0.01, "timeout": 0.01})
    fails(6, "bootstrap_timeout", ["no decode rank opened it"], prefill)


def test_a_plain_sender_refuses_a_further_claim_by_name(fleet):
    prefill, decode = fleet.pair()
    offer(prefill)
    claim(decode, 1)
    fails(ROOM, "mismatch", ["opened room 5 for one claim"], decode)
    for terms in ({"claims": 0}, {"claims": 1.5}, {"keep": -1}, {"keep": "1m"}):
        with pytest.raises(kvbus.UsageError, match=next(iter(terms))):
            prefill.managers[0].sender(6, **terms)


def test_an_event_that_has_fired_may_be_reused_before_the_next_claim(fleet):
    layout = kvbus.KVLayout.attention(layers=1, kv_heads=1, head_dim=4, dtype="int8", page_size=2)
    prefill, decode = (
        fleet.manager(role, "x", kvbus.KVPool.allocate(layout, pages=1))
        for role in ("prefill", "decode")
    )
    (ready := threading.Event()).set()
    with prefill.sender(1, claims=2) as sender:
        sender.init(2)
        sender.send([0], ready=ready)
        for number in range(2):
            with decode.receiver("x", 1, claim=number) as receiver:
                receiver.init([0], 2)
                assert receiver.wait(PATIENCE_S) is KVPoll.Success
            ready.clear()
