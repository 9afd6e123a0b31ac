"""One rank alone can't use the bus, or its own thread stands still."""

import re
import signal
import threading

import pytest

from kvbus.tools.bench.relay import Relay
from tests.support.fleet import BRISK, begin, fails, hand_off, succeeds
from tests.support.host import until


@pytest.fixture
def relay(nats):
    with Relay(nats.port) as relay:
        yield relay


def start(fleet, relay, cut_off, **options):
    """Prefill in a child and decode here. The rank `cut_off` reaches the bus through the relay."""
    through = {cut_off: {"nats": re.sub(r":\d+$", f":{relay.port}", fleet.options["nats"])}}
    options = {**BRISK, **options}
    prefill = fleet.start("prefill", "p0", None, fleet.remote(), **options | through.get("p", {}))
    decode = fleet.start("decode", "d0", **options | through.get("d", {}))
    hand_off(prefill, decode)
    return prefill, decode


@pytest.mark.parametrize("outage", ["stalled", "refusing"])
def test_a_sender_hears_of_a_room_that_failed_while_decode_was_cut_off(fleet, relay, outage):
    """The timeouts are the default 300 s, which is longer than `fails` waits."""
    prefill, decode = start(fleet, relay, "d")
    with getattr(relay, outage)():
        room = begin(prefill, decode)
        (seen,) = decode.wait(room)
    assert seen["code"] == "peer_lost"
    assert "decode 'd0' had been cut off from NATS" in seen["error"]
    assert "died" not in seen["error"]
    fails(room, "peer_lost", ["decode 'd0'"], prefill)
    hand_off(prefill, decode)


@pytest.mark.parametrize("outage", ["stalled", "refusing"])
def test_a_sender_that_was_cut_off_hears_of_a_room_that_failed_meanwhile(fleet, relay, outage):
    prefill, decode = start(fleet, relay, "p")
    with getattr(relay, outage)():
        room = begin(prefill, decode)
        fails(room, "peer_lost", ["prefill 'p0'", "silent"], decode)
    fails(room, "peer_lost", ["prefill 'p0'"], prefill)
    hand_off(prefill, decode)


def test_a_failure_that_a_dead_rank_never_heard_spares_its_successor(fleet, relay):
    prefill, decode = start(fleet, relay, None)
    prefill.signal(signal.SIGSTOP)
    decode.open(1, "p0")
    fails(1, "peer_lost", ["silent"], decode)
    decode.clear(1)
    prefill.signal(signal.SIGKILL)
    successor = fleet.start("prefill", "p0", **BRISK)
    hand_off(successor, decode)
    decode.wipe()
    successor.open(1)
    decode.open(1, "p0")
    decode.init(1, 20)
    successor.send(1, 20)
    succeeds(successor, decode, 1)


def test_a_timeout_during_an_outage_names_the_outage(fleet, relay):
    _, decode = start(fleet, relay, "d")
    with relay.stalled():
        until(lambda: not decode.health().ready)
        decode.open(1, "p1", {"timeout": 0.2})
        fails(1, "bootstrap_timeout", ["decode 'd0' had been cut off from NATS"], decode)


def test_a_rank_whose_ready_function_blocks_is_neither_ready_nor_alive(fleet):
    prefill, decode = fleet.pair(**BRISK)
    decode.open(1, "p0")
    decode.init(1, 4)
    prefill.open(1)
    sender, release = prefill.rooms[1][0][1], threading.Event()
    sender.init(4, 0)
    sender.send([0], ready=release.wait)
    try:
        until(lambda: not prefill.health().alive)
        assert not prefill.health().ready
        assert "a `ready` function blocks" in prefill.health().reason
    finally:
        release.set()
    until(lambda: (health := prefill.health()).ready and health.alive)
