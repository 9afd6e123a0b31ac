"""Pairings with no open room: they fall silent, end in time, and still notice a dead peer."""

import signal
import time

import pytest
from msgspec.structs import replace

from kvbus.protocol import pairing
from kvbus.protocol.node import Node
from tests.support.fleet import BRISK, begin, fails, grid, hand_off, succeeds
from tests.support.host import until

NAMES = {"prefill": "p0", "decode": "d0"}


@pytest.fixture(autouse=True)
def soon_quiet(monkeypatch):
    """In this process. A rank in a child takes the usual five seconds."""
    monkeypatch.setattr(pairing, "QUIET_AFTER_S", 0.1)


def pairings(host):
    return list(host.managers[0]._actor.viewer.pairings.values())


def await_quiet(*hosts):
    until(lambda: all(each.quiet for host in hosts for each in pairings(host)), "quiet")


def test_a_quiet_pairing_sends_nothing_and_serves_the_next_room(fleet, transport):
    prefill, decode = hosts = fleet.pair(**BRISK, transports=[transport])
    hand_off(prefill, decode)
    await_quiet(prefill, decode)
    (first,) = pairings(decode)
    sent = []
    for host in hosts:
        driver = host.managers[0]._actor.viewer.driver

        def publish(subject, body, real=driver.publish):
            sent.append(type(body).__name__)
            real(subject, body)

        driver.publish = publish
    until(lambda: sent.count("Pulse") > 2 * pairing.BEATS_PER_TIMEOUT + 2, "a whole peer_timeout")
    assert sent.count("Frame") <= 1  # the answer to a last heartbeat may still have been due
    hand_off(prefill, decode)
    assert pairings(decode) == [first]


def test_a_one_sided_write_after_quiet_waits_for_no_heartbeat(fleet):
    prefill, decode = hosts = fleet.pair(transports=["direct"], **BRISK)
    hand_off(prefill, decode)
    await_quiet(prefill, decode)
    until(lambda: time.monotonic() > pairings(prefill)[0]._lease_from + 2, "the lease to run out")
    for host in hosts:
        pairings(host)[0]._beat_s = 600  # so that only the answer to a waking can renew it
    decode.wipe()
    decode.open(1, "p0")
    decode.init(1, 20)
    prefill.open(1)
    prefill.send(1, 20)
    succeeds(prefill, decode, 1)


def test_a_dead_ranks_refusal_is_not_held_against_its_successor(fleet):
    prefill = fleet.start("prefill", "p0", **BRISK)
    wrong = fleet.start("decode", "d0", grid(tp=2, dtype="float32"), fleet.remote(), **BRISK)
    fails(begin(prefill, wrong), "incompatible", ["float32"], wrong, prefill)
    wrong.signal(signal.SIGKILL)
    until(lambda: prefill.health().peers == 0)
    hand_off(prefill, fleet.start("decode", "d0", grid(tp=2), **BRISK))


def test_an_idle_pairing_gives_back_its_threads_sockets_and_mappings(across, transport):
    prefill, decode = across(**BRISK, transports=[transport], idle_timeout=1)
    alone = prefill.held(), decode.held()
    for _ in range(2):
        hand_off(prefill, decode)
        assert prefill.held() > alone[0]
        until(lambda: (prefill.held(), decode.held()) == alone, "threads, descriptors and mappings")


def test_a_room_names_a_prefill_that_froze_while_the_pairing_was_quiet(fleet):
    prefill = fleet.start("prefill", "p0", on=fleet.remote(), **BRISK)
    decode = fleet.start("decode", "d0", **BRISK)
    hand_off(prefill, decode)
    await_quiet(decode)
    prefill.signal(signal.SIGSTOP)
    decode.open(1, "p0")
    fails(1, "peer_lost", ["prefill 'p0'", "silent for 2 s"], decode)
    until(lambda: decode.health().peers == 0)


@pytest.mark.long
@pytest.mark.parametrize("survivor", NAMES)
def test_all_that_a_quiet_peer_held_goes_when_it_dies(fleet, transport, survivor):
    options = {**BRISK, "transports": [transport]}
    victim = next(role for role in NAMES if role != survivor)
    hosts = {survivor: fleet.start(survivor, NAMES[survivor], **options)}
    hosts[victim] = fleet.start(victim, NAMES[victim], on=fleet.remote(), **options)
    alone = hosts[survivor].held()
    hand_off(hosts["prefill"], hosts["decode"])
    await_quiet(hosts[survivor])
    hosts[victim].signal(signal.SIGKILL)
    until(lambda: hosts[survivor].health().peers == 0)
    until(lambda: hosts[survivor].held() <= alone, "threads, descriptors and mappings")


@pytest.mark.parametrize("role", NAMES)
def test_a_feature_that_a_peer_needs_is_refused_by_name(fleet, monkeypatch, role):
    registration = Node.registration

    def of_a_later_release(node):
        return replace(registration(node), needs=("fp4 pages",) * (role == node.ROLE))

    monkeypatch.setattr(Node, "registration", of_a_later_release)
    prefill, decode = fleet.pair()
    fails(begin(prefill, decode), "incompatible", ["needs fp4 pages", "upgrade"], decode, prefill)


def test_parts_are_not_asked_of_a_prefill_that_knows_none(fleet, monkeypatch):
    registration = Node.registration

    def older(node):
        ours = registration(node)
        return replace(ours, features=()) if node.ROLE == "prefill" else ours

    monkeypatch.setattr(Node, "registration", older)
    prefill = fleet.start("prefill", "p0")
    decode = fleet.start("decode", "d0", grid(form="tiles with parts"))
    fails(begin(prefill, decode), "incompatible", ["needs other forms"], decode, prefill)
