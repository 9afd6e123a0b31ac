"""Prefill's pages are freed for a request that is gone, and held for one that merely waits."""

import signal

from kvbus import KVPoll
from tests.support.fleet import BRISK, fails, grid, hand_off, succeeds

TIMEOUTS = {"bootstrap_timeout", "waiting_timeout"}


def test_a_router_frees_a_room_that_decode_never_opened(fleet, operator):
    prefill = fleet.start("prefill", "p0", grid(tp=2), on=fleet.remote())
    decode = fleet.start("decode", "d0")
    prefill.open(1)
    prefill.send(1, 20)
    result = operator.cancel("p0", 1).result()
    assert [reply.message for reply in result.replies] == ["cancelled"] * 2
    fails(1, "aborted", ["cancelled before decode opened it"], prefill)
    decode.open(1, "p0")
    fails(1, "aborted", ["cancelled before decode opened it"], decode)


def test_no_cancel_of_a_burst_is_lost(fleet, operator):
    manager = fleet.start("prefill", "p0").managers[0]
    senders = [manager.sender(room) for room in range(600)]
    cancels = [operator.cancel("p0", sender.room, timeout=30) for sender in senders]
    assert all(cancel.result().ok for cancel in cancels)
    assert {sender.wait(60) for sender in senders} == {KVPoll.Failed}


def test_a_cancel_that_comes_before_the_sender_is_kept_for_it(fleet, operator):
    prefill = fleet.start("prefill", "p0")
    assert operator.cancel("p0", 1).result().ok
    prefill.open(1)
    fails(1, "aborted", ["cancelled"], prefill)


def test_a_room_that_decode_has_opened_or_finished_is_left_alone(fleet, operator):
    prefill, decode = fleet.pair()

    def left_alone():
        (reply,) = operator.cancel("p0", 1).result().replies
        return reply.message.startswith("left alone")

    for _ in range(2):  # so a late cancel does not fail the id's next use
        decode.wipe()
        prefill.open(1)
        decode.open(1, "p0")
        decode.init(1, 20)
        prefill.reach(1, "WaitingForInput")
        assert left_alone()
        prefill.send(1, 20)
        succeeds(prefill, decode, 1)
        assert left_alone()


def test_a_decode_that_does_not_know_the_tag_can_still_abort_the_room(fleet):
    prefill, decode = fleet.pair()
    prefill.open(1, None, {"tag": "lora"})
    decode.open(1, "p0")
    decode.reach(1, "WaitingForInput")
    hand_off(prefill, decode)  # which is behind that Open
    decode.abort(1, "the engine refused it")
    fails(1, "aborted", ["the engine refused it"], prefill)


def test_a_queued_request_outlasts_the_timeouts_that_end_others(fleet):
    prefill, decode = fleet.pair()
    hand_off(prefill, decode)  # so that pairing takes none of the short timeouts
    decode.wipe()
    decode.open(5, "p0", {"queued": True, "timeout": 1})
    decode.open(6, "p0", {"timeout": 2})
    for room, timeout in ((5, 1), (6, 2), (7, 2)):
        prefill.open(room, None, {"timeout": timeout})
    prefill.send(5, 20)
    assert {host.wait(6)[0]["code"] for host in (prefill, decode)} <= TIMEOUTS
    fails(7, "bootstrap_timeout", [], prefill)
    decode.init(5, 20)
    succeeds(prefill, decode, 5)


def test_a_queued_requests_hold_ends_with_its_decode(fleet):
    prefill = fleet.start("prefill", "p0", **BRISK)
    decode = fleet.start("decode", "d0", on=fleet.remote(), **BRISK)
    decode.open(1, "p0", {"queued": True})
    prefill.open(1)
    prefill.send(1, 20)
    decode.reach(1, "WaitingForInput")
    decode.signal(signal.SIGSTOP)
    fails(1, "peer_lost", ["decode 'd0'"], prefill)
