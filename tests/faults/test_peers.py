"""Promises 3, 4 and 6: peers that die, freeze, restart or fall behind."""

import os
import signal
import threading

import pytest

import kvbus
from kvbus import KVPoll
from kvbus.transport import copy
from tests.support.fleet import BRISK, begin, fails, grid, hand_off, succeeds
from tests.support.host import until


def test_a_failure_before_opening_is_told_when_the_receiver_opens(across):
    prefill, decode = across(grid(tp=2), grid(tp=2))
    prefill.open(1)
    prefill.abort(1, "out of memory")
    prefill.clear(1)
    decode.open(1, "p0")
    fails(1, "aborted", ["prefill 'p0'", "out of memory"], decode)


def test_a_receiver_cancelled_before_init_tells_the_sender_even_after_closing(across):
    prefill, decode = across()
    decode.open(1, "p0")
    decode.abort(1, "the client left")
    decode.close()
    prefill.open(1)
    fails(1, "aborted", ["decode 'd0'", "the client left"], prefill)


@pytest.mark.parametrize("victim", ["prefill", "decode"])
def test_a_killed_peer_is_named_in_every_state(fleet, transport, victim):
    options = {**BRISK, "transports": [transport]}
    hosts = {
        role: fleet.start(role, name, on=fleet.remote() if role == victim else None, **options)
        for role, name in (("prefill", "p0"), ("decode", "d0"))
    }
    prefill, decode = hosts.values()
    for room in (1, 2, 3):
        prefill.open(room)
        decode.open(room, "p0")
    decode.init(2, 40)
    decode.init(3, 40)
    prefill.send(3, 40, 2, 1)
    for room, states in {
        1: ("Bootstrapping", "WaitingForInput"),
        2: ("WaitingForInput", "Transferring"),
        3: ("Transferring", "Transferring"),
    }.items():
        prefill.reach(room, states[0])
        decode.reach(room, states[1])

    before = set(os.listdir("/dev/shm"))
    hosts.pop(victim).signal(signal.SIGKILL)
    (survivor,) = hosts.values()
    for room in (1, 2, 3):
        fails(room, "peer_lost", [f"lost {victim} '{victim[0]}0'"], survivor)
    assert not [name for name in set(os.listdir("/dev/shm")) | before if "kvbus" in name]


def test_a_rank_that_dies_while_its_siblings_are_awaited_is_named(fleet):
    prefill = fleet.start("prefill", "p0", grid(tp=2)[:1], on=fleet.remote(), **BRISK)
    decode = fleet.start("decode", "d0", **BRISK)
    decode.open(1, "p0")
    pairings = decode.managers[0]._actor.viewer.pairings
    until(lambda: any(pairing.theirs for pairing in list(pairings.values())))
    prefill.signal(signal.SIGKILL)
    fails(1, "peer_lost", ["prefill 'p0' tp0"], decode)


@pytest.mark.parametrize("restarted", ["prefill", "decode"])
@pytest.mark.parametrize("transport", ["shm", "tcp", "direct"])
def test_a_peer_restarts_under_its_name(fleet, transport, restarted):
    options = {**BRISK, "transports": [transport], "fence_timeout": 0.5}
    names, old, new = {"prefill": "p0", "decode": "d0"}, fleet.remote(), fleet.remote()
    hosts = {
        role: fleet.start(role, name, on=old if role == restarted else None, **options)
        for role, name in names.items()
    }
    hosts["prefill"].open(1)
    hosts["decode"].open(1, "p0")
    hosts["decode"].init(1, 20)
    hosts["prefill"].reach(1, "WaitingForInput")
    new.close()  # it is running and warm, so it takes over within a heartbeat
    old.signal(signal.SIGKILL)
    old.child.wait(60)
    hosts[restarted] = fleet.start(
        restarted, names[restarted], grid(page_size=8), on=new, **options
    )
    fails(1, "peer_lost", [], next(host for host in hosts.values() if host is not new))
    hand_off(*hosts.values())


def test_ranks_that_finish_and_leave_do_not_disturb_their_siblings(fleet):
    prefills = [fleet.start("prefill", "p0", [shape]) for shape in grid(tp=2)]
    decodes = [fleet.start("decode", "d0", [shape]) for shape in grid(tp=2)]
    for prefill, decode in zip(prefills, decodes, strict=True):
        prefill.open(1)
        decode.open(1, "p0")
    for prefill, decode in zip(prefills, decodes, strict=True):
        decode.init(1, 20)
        prefill.send(1, 20)
        succeeds(prefill, decode, 1)
        prefill.close()
        decode.close()


@pytest.mark.parametrize(("role", "name"), [("prefill", "p0"), ("decode", "d0")])
def test_a_second_live_rank_with_the_same_name_is_refused(across, fleet, role, name):
    prefill, decode = across()
    with pytest.raises(ValueError, match=f"{role} '{name}' is already running"):
        fleet.start(role, name)
    hand_off(prefill, decode)


def test_twins_that_missed_each_other_both_refuse_until_one_goes(fleet):
    frozen = fleet.start("prefill", "p0", on=fleet.remote(), **BRISK)
    frozen.signal(signal.SIGSTOP)
    prefill, decode = fleet.pair(**BRISK)
    hand_off(prefill, decode)
    frozen.signal(signal.SIGCONT)
    until(lambda: "both answer to" in (prefill.health().reason or ""))
    fails(begin(prefill, decode), "name_conflict", ["prefill 'p0'"], prefill, decode)
    frozen.close()
    until(lambda: prefill.health().ready)
    hand_off(prefill, decode)


def test_a_draining_rank_hands_its_name_over_and_finishes_its_rooms(fleet):
    old, decode = fleet.pair()
    hand_off(old, decode)
    old.open(1)
    old.open(2)
    decode.open(1, "p0")
    old.managers[0].drain()
    until(lambda: not old.health().ready)
    new = fleet.start("prefill", "p0")
    until(lambda: decode.health().peers == 2)
    hand_off(new, decode)
    decode.open(2, "p0")  # after the successor came, yet it belongs to the old rank
    for room in (1, 2):
        decode.wipe()
        decode.init(room, 20)
        old.send(room, 20)
        succeeds(old, decode, room)
    old.open(3)
    fails(3, "closed", ["shutting down"], old)
    old.close()
    hand_off(new, decode)


def test_a_connection_reset_is_not_held_against_the_peer(fleet, valve):
    prefill = fleet.start("prefill", "p0", **valve.prefill_options)
    decode = fleet.start("decode", "d0")
    hand_off(prefill, decode)
    valve.allow(500)
    room = begin(prefill, decode)
    decode.reach_bytes(room)
    valve.reset()
    valve.open()
    fails(room, "peer_lost", [], decode, prefill)
    hand_off(prefill, decode)


def test_a_slow_transfer_that_progresses_outlasts_every_timeout(fleet, valve):
    shape = grid(layers=4, dim=128, page_size=16, pages=64)
    options = {**BRISK, "waiting_timeout": 4}
    prefill = fleet.start("prefill", "p0", shape, **valve.prefill_options, **options)
    decode = fleet.start("decode", "d0", shape, **options)
    valve.bytes_per_s = 256 * 8192 / 6.0
    room = begin(prefill, decode, 256, chunk_pages=64)
    receiver = decode.rooms[room][0][1]
    succeeds(prefill, decode, room)
    assert receiver.stats.total_s > 3 * BRISK["peer_timeout"]


def test_clocks_an_hour_apart_change_nothing(fleet):
    remote = fleet.remote()
    remote.shift_clocks(3600)
    options = {**BRISK, "transports": ["direct"]}  # whose leases are the likeliest to care
    prefill = fleet.start("prefill", "p0", on=remote, **options)
    decode = fleet.start("decode", "d0", **options)
    prefill.open(1)
    decode.open(1, "p0")
    decode.init(1, 20)
    assert decode.rooms[1][0][1].wait(1.5 * BRISK["peer_timeout"]) is KVPoll.Transferring
    prefill.send(1, 20)
    succeeds(prefill, decode, 1)


def test_a_thawed_peer_pairs_again(fleet, transport):
    options = {**BRISK, "transports": [transport]}
    prefill = fleet.start("prefill", "p0", on=fleet.remote(), **options)
    decode = fleet.start("decode", "d0", **options)
    prefill.open(1)
    decode.open(1, "p0")
    decode.init(1, 20)
    prefill.reach(1, "WaitingForInput")
    prefill.signal(signal.SIGSTOP)
    fails(1, "peer_lost", ["prefill 'p0'", "silent for 2 s"], decode)
    prefill.signal(signal.SIGCONT)
    fails(1, "peer_lost", ["silent for 2 s"], prefill)
    hand_off(prefill, decode)


def test_a_stuck_peer_blocks_no_call_and_no_other_peer(fleet, transport):
    shape = grid(form="wrapped", layers=4, dim=128, page_size=16, pages=256)
    options = {"peer_timeout": 600, "transports": [transport]}
    prefill = fleet.start("prefill", "p0", shape, **options)
    stuck = fleet.start("decode", "d1", shape, on=fleet.remote(), **options)
    decode = fleet.start("decode", "d0", shape, **options)
    prefill.open(1)
    stuck.open(1, "p0")
    stuck.init(1, 4096)
    prefill.reach(1, "WaitingForInput")
    stuck.signal(signal.SIGSTOP)
    prefill.send(1, 4096)  # 32 MiB, far more than any buffer takes
    for _ in range(5):
        hand_off(prefill, decode, 3)
    assert prefill.outcomes(1)[0]["state"] == "Transferring"
    assert prefill.outcomes(1)[0]["bytes"] < 4096 * 8192
    prefill.abort(1)
    assert prefill.outcomes(1)[0]["state"] == "Failed"


def test_512_rooms_pass_through_a_ring_of_8_slots(fleet):
    shape = grid(form="wrapped", pages=512, aux_slots=512)
    prefill, decode = fleet.pair(shape, transports=["shm"])
    (source,), (target,) = prefill.banks, decode.banks
    handles = []
    for room in range(512):
        lists = {"kv": [room]}
        source.fill(room, lists, 4, room)
        target.expect(room, lists, 4, room)
        sender, receiver = prefill.managers[0].sender(room), decode.managers[0].receiver("p0", room)
        sender.init(4, room)
        sender.send([room])
        receiver.init([room], 4, room)
        handles += [sender, receiver]
    assert {handle.wait(60) for handle in handles} == {KVPoll.Success}
    assert decode.wrong() == []


def test_a_backlog_of_32_finishes_with_space_for_4(fleet):
    prefill = fleet.start("prefill", "p0", grid(pages=32))
    decode = fleet.start("decode", "d0", grid(pages=4))
    senders = [prefill.managers[0].sender(room) for room in range(32)]
    waiting = [decode.managers[0].receiver("p0", room) for room in range(32)]
    for room, sender in enumerate(senders):
        prefill.banks[0].fill(room, {"kv": [room]}, 4)
        sender.init(4)
        sender.send([room])
    while batch := waiting[:4]:
        del waiting[:4]
        for page, receiver in enumerate(batch):
            decode.banks[0].expect(receiver.room, {"kv": [page]}, 4)
            receiver.init([page], 4)
        assert {receiver.wait(60) for receiver in batch} == {KVPoll.Success}
        assert decode.wrong() == []
    assert {sender.wait(60) for sender in senders} == {KVPoll.Success}


@pytest.mark.parametrize("survivor", ["prefill", "decode"])
def test_all_that_a_peer_held_goes_with_it(fleet, transport, survivor):
    options, names = {**BRISK, "transports": [transport]}, {"prefill": "p0", "decode": "d0"}
    hosts = {survivor: fleet.start(survivor, names[survivor], on=fleet.remote(), **options)}
    alone = hosts[survivor].held()
    visitor = "decode" if survivor == "prefill" else "prefill"
    for form in ("allocated", "wrapped"):
        remote = fleet.remote()
        hosts[visitor] = fleet.start(visitor, names[visitor], grid(form=form), remote, **options)
        hand_off(hosts["prefill"], hosts["decode"])
        assert hosts[survivor].held() > alone
        remote.signal(signal.SIGKILL)
        until(lambda: hosts[survivor].held() == alone, "threads, descriptors and mappings")


@pytest.mark.parametrize("dying", ["prefill", "decode"])
def test_a_dead_actor_fails_its_rooms_on_both_sides_with_the_cause(fleet, dying):
    prefill, decode = fleet.pair()
    prefill.open(1)
    decode.open(1, "p0")
    decode.init(1, 40)
    prefill.send(1, 40, 2, 1)
    prefill.reach(1, "Transferring")
    host = prefill if dying == "prefill" else decode
    host.managers[0]._actor.mailbox.post(lambda: 1 / 0)
    fails(1, "internal", ["ZeroDivisionError"], prefill, decode)
    assert "ZeroDivisionError" in host.health().reason
    host.open(2, "p0" if host is decode else None)
    assert host.wait(2)[0]["state"] == "Failed"


def test_a_dead_link_thread_fails_its_rooms_and_the_next_room_works(fleet, monkeypatch):
    prefill, decode = fleet.pair(transports=["tcp"], peer_timeout=60)
    with monkeypatch.context() as patch:
        patch.setattr(copy, "receive", lambda *_: 1 / 0)
        fails(begin(prefill, decode), "transport", ["ZeroDivisionError"], decode)
    assert "ZeroDivisionError" in decode.health().reason
    hand_off(prefill, decode)


def test_a_dead_listener_thread_stops_the_rank(fleet, monkeypatch):
    prefill, decode = fleet.pair(transports=["tcp"])
    monkeypatch.setattr(kvbus.transport.auth_listener.AuthListener, "_read_hello", lambda *_: 1 / 0)
    fails(begin(prefill, decode), "internal", ["ZeroDivisionError"], prefill)
    until(lambda: not any(t.name == "kvbus-tcp-listener" for t in threading.enumerate()))
    assert not prefill.health().ready


def test_a_decode_rank_that_dies_before_opening_fails_the_room_for_its_sibling(fleet):
    prefill = fleet.start("prefill", "p0", **BRISK)
    first = fleet.start("decode", "d0", grid(tp=2)[:1], **BRISK)
    second = fleet.start("decode", "d0", grid(tp=2)[1:], on=fleet.remote(), **BRISK)
    second.open(9, "p0")
    second.reach(9, "WaitingForInput")
    prefill.open(1)
    first.open(1, "p0")
    first.reach(1, "WaitingForInput")
    second.signal(signal.SIGKILL)
    fails(1, "peer_lost", ["decode 'd0' tp1"], prefill, first)


@pytest.mark.parametrize("draining", ["prefill", "decode"])
def test_a_room_that_a_draining_rank_refuses_fails_on_the_other_side_too(fleet, draining):
    prefill, decode = fleet.pair()
    hand_off(prefill, decode)
    host = prefill if draining == "prefill" else decode
    host.managers[0].drain()
    until(lambda: not host.health().ready)
    for _ in range(2):
        fails(begin(prefill, decode), "closed", [draining, "shutting down"], prefill, decode)


def test_aborts_cross_while_another_prefill_rank_is_missing(fleet):
    prefill, gone = (fleet.start("prefill", "p0", [shape]) for shape in grid(tp=2))
    decode = fleet.start("decode", "d0")
    decode.open(9, "p0")
    decode.reach(9, "WaitingForInput")
    gone.close()
    fails(9, "closed", ["tp1"], decode)
    until(lambda: decode.health().peers == 1)
    for room, aborter in enumerate((prefill, decode)):
        prefill.open(room)
        decode.open(room, "p0")
        aborter.abort(room, "enough")
        fails(room, "aborted", ["enough"], prefill, decode)


def test_a_misconfigured_rank_is_not_held_against_its_successor(fleet):
    prefill, wrong = fleet.start("prefill", "p0"), fleet.start("decode", "d0", grid(layers=4))
    fails(begin(prefill, wrong), "incompatible", ["layers"], prefill, wrong)
    wrong.managers[0].drain()
    until(lambda: not wrong.health().ready)
    hand_off(prefill, fleet.start("decode", "d0"))


def test_two_instances_with_one_alias_both_say_so_until_one_goes(fleet):
    first, second = (fleet.start("prefill", n, aliases=["x:1"], **BRISK) for n in ("p0", "p1"))
    for host in (first, second):
        until(lambda: "both answer to 'x:1'" in (host.health().reason or ""))  # noqa: B023
    second.close()
    until(lambda: first.health().ready)
    hand_off(first, fleet.start("decode", "d0"), name="x:1")


@pytest.mark.parametrize("transport", ["tcp", "direct"])
def test_a_finished_stage_and_its_receiver_outwait_a_stage_that_trickles(fleet, transport):
    options = {"transports": [transport], "waiting_timeout": 2.5}
    prefill = fleet.start("prefill", "p0", grid(pp=2, page_size=1), **options)
    decode = fleet.start("decode", "d0", **options)
    prefill.open(1)
    decode.open(1, "p0")
    decode.init(1, 40)
    bank, slow = prefill.rooms[1].pop()
    prefill.send(1, 40)
    lists = bank.lists_for(40, 1)
    bank.fill(1, lists, 40, 1)
    slow.init(40, 1)
    for page in lists["kv"]:
        assert slow.wait(0.1) is not KVPoll.Failed
        slow.send([page])
    prefill.rooms[1].append((bank, slow))
    succeeds(prefill, decode, 1)
