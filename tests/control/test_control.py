"""Commands to ranks, through the Python client."""

import os
import signal
import sys
import threading
from concurrent.futures import Future

import numpy as np
import pytest

import kvbus
from kvbus import control, limits
from kvbus.control.pending_command import PendingCommand
from kvbus.messages.bus import Bus
from tests.support.engine_commands import LoadAdapter, handle
from tests.support.fleet import BRISK, Fleet, begin, fails, grid, hand_off, succeeds
from tests.support.host import PATIENCE_S, until


class ListAdapters(control.Query):
    pass


def ok(result):
    assert result.ok, result.message
    return [reply.value for reply in result.replies]


def test_an_engines_own_command_reaches_every_rank_and_the_replies_merge(fleet, operator):
    adapters = {0: [], 1: [], 2: []}

    def load(rank, command):
        if command.name == "big" and rank.tp:
            raise kvbus.KVBusError("out of memory")
        adapters[rank.tp].append(command.name)
        return "loaded"

    engine = fleet.start("decode", "d.0 *", grid(tp=3))
    handle(engine, LoadAdapter, load)
    handle(engine, ListAdapters, lambda rank, _: adapters[rank.tp])
    assert operator.send("d.0 *", LoadAdapter("small")).ok
    result = operator.send("d.0 *", LoadAdapter("big"))
    assert (result.ok, [reply.ok for reply in result.replies]) == (False, [True, False, False])
    assert result.message == (
        "decode 'd.0 *' tp0: loaded; decode 'd.0 *' tp1, decode 'd.0 *' tp2: out of memory"
    )
    assert ok(operator.send("d.0 *", ListAdapters())) == [["small", "big"], ["small"], ["small"]]


def test_a_silent_rank_a_slow_one_and_an_unknown_instance_are_named(fleet, operator):
    first, second = grid(tp=2)
    here = fleet.start("prefill", "p0", [first])
    fleet.start("prefill", "p0", [second], on=fleet.remote()).signal(signal.SIGSTOP)
    never = Future()
    fleet.callback(never.cancel)
    handle(here, LoadAdapter, lambda *_: never)

    def both_named():
        result = operator.send("p0", LoadAdapter("a"), timeout=1)
        return result.silent == ("prefill 'p0' tp1", "prefill 'p0' tp0") and result

    result = until(both_named)
    assert not result.ok
    assert "tp1: did not answer; prefill 'p0' tp0: took the command" in result.message
    nobody = operator.send("p1", control.Loads(), timeout=10 * PATIENCE_S)
    assert (nobody.ok, nobody.replies) == (False, ())
    assert "no rank of an instance 'p1'" in nobody.message


def test_changes_queue_in_order_while_queries_pass_and_share_a_flight(fleet, operator):
    engine, gate, loaded, asked = fleet.start("decode", "d0"), threading.Event(), [], []
    handle(engine, LoadAdapter, lambda _, command: gate.wait() and loaded.append(command.name))
    handle(engine, ListAdapters, lambda *_: asked.append(1) or gate.wait())
    changes = [operator.submit("d0", LoadAdapter(str(n)), PATIENCE_S) for n in range(20)]
    queries = [operator.submit("d0", ListAdapters(), PATIENCE_S) for _ in range(20)]
    assert operator.send("d0", control.Loads()).ok
    assert "was not sent" in operator.send("d0", LoadAdapter("late"), timeout=0.01).message
    assert not any(future.done() for future in changes + queries)
    gate.set()
    assert all(future.result().ok for future in changes + queries)
    assert (loaded, asked) == ([str(n) for n in range(20)], [1])


def test_a_command_that_outwaits_its_deadline_on_a_rank_is_never_run(fleet, site, operator):
    engine, gate, loaded = fleet.start("decode", "d0"), threading.Event(), []
    handle(engine, LoadAdapter, lambda _, command: loaded.append(command.name) or gate.wait())
    first = operator.submit("d0", LoadAdapter("first"), PATIENCE_S)
    until(lambda: loaded)
    with control.Client(**site.options) as other:
        until(lambda: other.send("d0", LoadAdapter("late"), timeout=0.3).silent)
        gate.set()
        assert first.result().ok
        assert other.send("d0", LoadAdapter("last")).ok
    assert loaded == ["first", "last"]


def test_lost_orders_and_answers_are_repeated_and_a_command_still_runs_once(
    fleet, operator, monkeypatch
):
    engine, loaded = fleet.start("decode", "d0", grid(tp=2)), []
    handle(engine, LoadAdapter, lambda _, command: loaded.append(1) or command.weights)
    publish, hear, orders, answers = (
        Bus.publish,
        PendingCommand.hear,
        iter(range(3)),
        iter(range(12)),
    )

    def lossy_publish(bus, subject, data):
        if ".control." not in subject or next(orders, None) is None:
            publish(bus, subject, data)

    monkeypatch.setattr(Bus, "publish", lossy_publish)
    monkeypatch.setattr(
        PendingCommand, "hear", lambda *args: next(answers, None) is None and hear(*args)
    )
    weights = np.random.default_rng(0).random((600, 600), np.float32)  # over max_payload
    result = operator.send("d0", LoadAdapter("a", control.Tensor.of(weights)), PATIENCE_S)
    assert (result.ok, loaded) == (True, [1, 1])
    assert all(
        (reply.value_as(control.Tensor).numpy() == weights).all() for reply in result.replies
    )


def test_a_command_sent_while_nats_is_away_arrives_when_it_is_back(own_nats):
    with Fleet(own_nats.url) as fleet:
        fleet.start("prefill", "p0")
        with control.Client(nats=own_nats.url, cluster=fleet.options["cluster"]) as operator:
            own_nats.stop()
            with pytest.raises(kvbus.BusError, match="NATS is unreachable"):
                until(lambda: operator.send("p0", control.Flush(), timeout=0.1).ok)
            sent = operator.submit("p0", control.Flush(), PATIENCE_S)
            own_nats.start()
            assert sent.result().ok


def test_mistakes_are_named(fleet, operator):
    engine = fleet.start("prefill", "p0")
    handle(engine, ListAdapters, lambda *_: object())
    handle(engine, control.Flush, lambda *_: sys.exit("gone"))
    for command, words in [
        (control.Flush(), "SystemExit: gone"),
        (control.Set(metrics_interval=1e-9), "must be 0, or from 0.05"),
        (LoadAdapter("a"), "no handler for 'load-adapter'"),
        (ListAdapters(), "Encoding objects of type object"),
        (control.Set(), "set needs one of"),
        (control.Set(drain_timeout=1, waiting_timeout=-1), "waiting_timeout must be a positive"),
        (control.Set(waiting_timeout="soon"), "Expected `float | null`, got `str`"),
        (control.Get(("nats_token",)), "no setting 'nats_token'"),
        (control.Loads(("roms",)), "did you mean 'rooms'"),
        (control.Loads(dp_rank=1), "dp_rank is 1, over the limit of 0"),
        (control.StopProfile(), "no profile was started"),
        (control.ReleaseMemory(), "its engine has no handler"),
    ]:
        result = operator.send("p0", command)
        assert (result.ok, words in result.message) == (False, True), result.message
    assert engine.managers[0].settings["drain_timeout"] == 5
    with pytest.raises(kvbus.UsageError, match="either room=ID or all=true"):
        control.Abort()
    with pytest.raises(kvbus.UsageError, match="only a Query can go to all"):
        operator.survey(control.Drain())
    with pytest.raises(kvbus.UsageError, match="over the limit"):
        operator.send("p0", LoadAdapter("x" * limits.COMMAND_BYTES))
    with pytest.raises(kvbus.UsageError, match="name of a built-in"):
        engine.managers[0].on_command(type("Drain", (control.Command,), {}), print)


def test_loads_come_by_section_and_dp_rank(fleet, operator):
    prefill = fleet.start("prefill", "p0", grid(dp=2))
    handle(prefill, control.Loads, lambda rank, _: {"queue": 10 + rank.dp})
    prefill.open(7, None, None, 1)
    assert ok(operator.send("p0", control.Loads(("queue",)))) == [{"queue": 10}, {"queue": 11}]
    other, loads = ok(operator.send("p0", control.Loads(dp_rank=1)))
    assert (other, loads["rooms"]["bootstrapping"], loads["rooms"]["oldest"]) == (None, 1, "7")
    assert loads.keys() == {"health", "rooms", "traffic", "reuse", "peers", "queue"}


def test_settings_change_while_a_rank_runs(fleet, operator):
    prefill, decode = fleet.pair()
    ok(operator.send("d0", control.Set(bootstrap_timeout=0.05, weights_version="v2")))
    names = ("bootstrap_timeout", "weights_version")
    assert ok(operator.send("d0", control.Get(names))) == [
        dict(zip(names, (0.05, "v2"), strict=True))
    ]
    decode.open(1, "nobody")
    fails(1, "bootstrap_timeout", ["0.05 s"], decode)
    ok(operator.send("d0", control.Set(bootstrap_timeout=300)))
    fails(begin(prefill, decode), "mismatch", ["weights_version", "'v2'"], prefill, decode)


@pytest.mark.parametrize("name", ["p0", "d0"])
def test_a_drain_waits_for_open_rooms_refuses_new_ones_and_can_be_undone(fleet, operator, name):
    prefill, decode = fleet.pair()
    drained = prefill if name == "p0" else decode
    prefill.open(1)
    decode.open(1, "p0")
    late = until(lambda: (r := operator.send(name, control.Drain(), 1)).replies and r)
    assert "1 rooms are still open; the oldest is 1" in late.message
    drain = operator.submit(name, control.Drain(), PATIENCE_S)
    assert "drained by an operator" in drained.health().reason
    prefill.open(2)
    decode.open(2, "p0")
    fails(2, "closed", [name, "drained by an operator"], prefill, decode)
    decode.init(1, 20)
    prefill.send(1, 20)
    succeeds(prefill, decode, 1)
    assert drain.result().ok
    ok(operator.send(name, control.Resume()))
    hand_off(prefill, decode)


def test_an_abort_frees_another_operators_drain(fleet, site, operator):
    decode = fleet.start("decode", "d0")
    decode.open(1, "nobody")
    drain = operator.submit("d0", control.Drain(), 2 * PATIENCE_S)
    until(lambda: not decode.health().ready)
    with control.Client(**site.options) as other:
        assert other.send("d0", control.Abort(1), PATIENCE_S).ok
    assert drain.result().ok


def test_one_room_or_all_are_aborted_on_both_sides(fleet, operator):
    prefill, decode = fleet.pair()
    for room in (1, 2, 3):
        decode.open(room, "p0")
        decode.reach(room, "WaitingForInput")
    prefill.open(1)
    prefill.open(2)
    assert "aborted 1 rooms" in operator.send("d0", control.Abort(1, reason="stuck")).message
    fails(1, "aborted", ["an operator", "stuck"], prefill, decode)
    until(lambda: "did not open a sender" in operator.why(3, 0.2).verdict)
    assert "aborted 2 rooms" in operator.send("p0", control.Abort(all=True)).message
    fails(2, "aborted", ["an operator"], prefill, decode)
    fails(3, "aborted", ["an operator"], decode)


def test_a_flush_drops_history_and_idle_pairings_but_no_busy_one(fleet, operator):
    prefill, decode = fleet.pair()
    room = begin(prefill, decode)
    succeeds(prefill, decode, room)
    decode.open(1, "p0")
    decode.reach(1, "WaitingForInput")
    ok(operator.send("d0", control.Flush()))
    assert (decode.health().peers, decode.outcomes(1)[0]["error"]) == (1, None)
    decode.abort(1)
    until(lambda: operator.send("d0", control.Flush()).ok and decode.health().peers == 0)
    ok(operator.send("p0", control.Flush()))
    until(lambda: "none of the 2 ranks" in operator.why(room, 0.2).verdict)
    hand_off(prefill, decode)


def test_a_slowed_sender_holds_its_chunks_until_it_is_let_go(fleet, operator):
    prefill, decode = fleet.pair()
    ok(operator.send("p0", control.SlowDown(3600)))
    room = begin(prefill, decode)
    until(lambda: "an operator has slowed" in operator.why(room, 0.2).verdict)
    assert decode.outcomes(room)[0]["bytes"] == 0
    ok(operator.send("p0", control.SlowDown(0.001)))
    succeeds(prefill, decode, room)


def test_a_profile_sees_the_ranks_threads(fleet, operator):
    fleet.start("prefill", "p0")
    ok(operator.send("p0", control.StartProfile()))
    assert "already running" in operator.send("p0", control.StartProfile()).message
    [stacks] = ok(operator.send("p0", control.StopProfile()))
    assert any(s.startswith("kvbus-actor;") and "kvbus.manager.actor._run" in s for s in stacks)


def test_released_memory_goes_back_to_the_system(fleet, operator):
    layout = kvbus.KVLayout.mla(layers=1, latent_dim=1024, dtype="float32", page_size=16)
    pools = {name: kvbus.KVPool.allocate(layout, pages=64) for name in ("p0", "pinned")}
    for name, pool in pools.items():
        pool.kv[0][:] = 1
        manager = fleet.manager(
            "prefill", name, pool, transports=["shm" if name == "p0" else "direct"]
        )
        manager.on_command(control.ReleaseMemory, lambda *_: None)
    assert "pins it" in operator.send("pinned", control.ReleaseMemory()).message
    ok(operator.send("p0", control.ReleaseMemory()))
    held = [os.fstat(pool.segment.fd).st_blocks * 512 for pool in pools.values()]
    assert held == [0, pools["pinned"].kv[0].nbytes]
    assert "memory is still released" in operator.send("p0", control.Resume()).message
    ok(operator.send("p0", control.ResumeMemory()))
    assert ok(operator.send("p0", control.Loads()))[0]["health"]["ready"]


def why(operator, room, words):
    return until(lambda: words in (told := operator.why(room, 0.2)).verdict and told, words)


def test_why_follows_a_room_from_its_first_wait_to_its_end(fleet, operator):
    prefill, decode = fleet.pair()
    assert why(operator, 1, "none of the 2 ranks").state == "unknown"
    prefill.open(1)
    assert why(operator, 1, "prefill 'p0' waits: no decode rank opened it").state == "waiting"
    decode.open(1, "p0")
    why(operator, 1, "decode 'd0' waits: the receiver's init() was not called")
    decode.init(1, 37)
    prefill.send(1, 37, 1, 1)
    why(operator, 1, "of 37 tokens in every layer")
    prefill.abort(1, "out of memory")
    told = why(operator, 1, "failed (aborted): prefill 'p0' aborted room 1: out of memory")
    assert (told.state, told.code) == ("failed", "aborted")

    room = begin(prefill, decode)
    size = succeeds(prefill, decode, room)[1][0]["bytes"]
    told = until(lambda: len((t := why(operator, room, f"{size:,} bytes")).events) == 13 and t)
    seen = [event.what for event in told.events if event.rank == "decode 'd0'"]
    assert (seen[0], *seen[-2:]) == ("opened the room", "the first bytes arrived", "Success")
    ages = [event.seconds_ago for event in told.events]
    assert ages == sorted(ages, reverse=True)


def test_why_names_the_writer_that_keeps_a_failed_room_fenced(fleet, operator):
    prefill, decode = fleet.pair(transports=["direct"], **BRISK)
    hand_off(prefill, decode)
    prefill.hold_writes(True)
    fleet.callback(prefill.hold_writes, False)
    room = begin(prefill, decode)
    prefill.await_held_write()
    decode.abort(room)
    assert why(operator, room, "prefill 'p0' may still be writing").state == "failed"
