"""Prefill's pages are freed for a request that is gone, and held for one that merely waits."""

import signal

from tests.support.fleet import BRISK, fails, grid, hand_off, succeeds


def test_a_router_frees_a_room_that_decode_never_opened(fleet, operator):
    prefill = fleet.start("prefill", "p0", grid(tp=2), on=fleet.remote())
    decode = fleet.start("decode", "d0")
    prefill.open(1)
    prefill.send(1, 20)
    result = operator.cancel("p0", 1).result()
    assert [reply.value for reply in result.replies] == ["cancelled"] * 2
    fails(1, "aborted", ["cancelled before decode opened it"], prefill)
    decode.open(1, "p0")
    fails(1, "aborted", ["cancelled before decode opened it"], decode)


def test_a_cancel_that_comes_before_the_sender_is_kept_for_it(fleet, operator):
    prefill = fleet.start("prefill", "p0")
    assert operator.cancel("p0", 1).result().ok
    prefill.open(1)
    fails(1, "aborted", ["cancelled"], prefill)


def test_a_room_that_decode_has_opened_or_finished_is_left_alone(fleet, operator):
    prefill, decode = fleet.pair()

    def left_alone():
        (reply,) = operator.cancel("p0", 1).result().replies
        return reply.value.startswith("left alone")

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


def test_a_queued_request_outlasts_the_timeouts_that_end_others(fleet):
    prefill, decode = fleet.pair()
    hand_off(prefill, decode)  # so that pairing takes none of the short timeouts
    decode.wipe()
    decode.open(5, "p0", {"queued": True, "timeout": 1})
    decode.open(6, "p0", {"timeout": 2})
    for room, timeout in ((5, 1), (6, 2), (7, 2)):
        prefill.open(room, None, {"timeout": timeout})
        prefill.send(room, 20)
    fails(6, "waiting_timeout", [], prefill, decode)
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
