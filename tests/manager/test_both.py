"""Ranks of role "both": rooms in either direction, what they are counted as, and set-role."""

import json

import pytest
from prometheus_client import CollectorRegistry, generate_latest

import kvbus
from kvbus import control
from tests.support.command import kvbus as run
from tests.support.fleet import fails, grid, hand_off, succeeds
from tests.support.host import PATIENCE_S, until
from tests.support.served import Samples


def move(source, target, name, kind, room=7, num_tokens=37, prefix=0):
    target.wipe()
    source.open(room, None, {"kind": kind})
    target.open(room, name, {"kind": kind})
    target.init(room, num_tokens, prefix)
    source.send(room, num_tokens)
    return succeeds(source, target, room)


def scrape(host):
    host.managers[0].join_registry(registry := CollectorRegistry())
    return Samples(generate_latest(registry).decode())


@pytest.mark.parametrize("transport", ["shm", "tcp", "direct"])
def test_kv_goes_back_and_on_between_any_layouts(fleet, transport):
    options = {"transports": [transport]}
    p0 = fleet.start("both", "p0", grid(tp=2, page_size=4), serves="prefill", **options)
    d0 = fleet.start("both", "d0", grid(pp=2, page_size=16), serves="decode", **options)
    d1 = fleet.start("both", "d1", grid(tp=4, page_size=1), fleet.remote(), **options)
    hand_off(p0, d0)
    move(d0, p0, "d0", "return", prefix=9)
    _, received = move(d0, d1, "d0", "migration")
    assert {each["transport"] for each in received} == {transport}
    hand_off(d1, p0, name="d1")


def test_it_pairs_with_one_way_ranks_and_with_itself(fleet):
    prefill, decode = fleet.pair()
    both = fleet.start("both", "b0")
    hand_off(prefill, both)
    hand_off(both, decode, name="b0")
    assert until(lambda: decode.managers[0].lookup("b0")).role == "both"

    layout = kvbus.KVLayout.attention(layers=1, kv_heads=1, head_dim=4, dtype="int8", page_size=2)
    manager = fleet.manager("both", "b1", pool := kvbus.KVPool.allocate(layout, pages=2))
    pool.kv[0][0] = 5
    with manager.sender(1) as sender, manager.receiver("b1", 1) as receiver:
        sender.init(2)
        sender.send([0])
        receiver.init([1], 2)
        assert sender.wait(PATIENCE_S) is kvbus.KVPoll.Success
    assert (pool.kv[0] == 5).all()


def test_both_directions_share_one_staging_and_receivers_leave_some_to_send_with(fleet):
    options = {"transports": ["direct"], "aux_over_shm": False}
    one, other = (fleet.start("both", name, **options) for name in "ab")
    nodes = other.managers[0]._actor.nodes
    transports = (node.driver._shared.transports._open["direct"] for node in nodes.values())
    [staging] = {transport._state.staging for transport in transports}
    hand_off(one, other, name="a")
    [pairing] = nodes["decode"].pairings.values()
    spared = pairing.link._inlets[0]._held._spared
    while staging.acquire(1, 0, spared):  # as if stuck peers had been granted all that they can be
        pass
    hand_off(other, one, name="b")


@pytest.mark.parametrize("how", ["switched", "never served"])
def test_a_name_goes_to_the_rank_that_serves_its_role(fleet, operator, how):
    serves = "prefill" if how == "switched" else "decode"
    former = fleet.start("both", "x", serves=serves, aliases=["front"])
    assert operator.send("x", control.SetRole("decode")).ok
    hand_off(former, fleet.start("decode", "d0"), name="x")
    prefill = fleet.start("prefill", "x", aliases=["front"])
    sending = former.managers[0]._actor.nodes["prefill"]
    until(lambda: list(sending._names) == ["%decode:x"], "it to let go of the names")
    for number in range(1, 5):
        hand_off(prefill, fleet.start("decode", f"d{number}"), name=["x", "front"][number % 2])
    assert (former.health().ready, prefill.health().ready) == (True, True)
    former.open(1)
    former.abort(1)
    assert former.outcomes(1)[0]["error"].startswith("decode 'x' aborted")


def test_a_drained_rank_may_still_send_a_migration(fleet, operator):
    d0, d1 = (fleet.start("both", name, serves="decode") for name in ("d0", "d1"))
    assert operator.send("d0", control.Drain()).ok
    move(d0, d1, "d0", "migration")
    d0.open(1, None, {"kind": "return"})
    fails(1, "closed", ["drained by an operator"], d0)


def test_a_prefill_and_a_decode_that_both_send_may_share_a_name(fleet):
    prefill, decode = (fleet.start("both", "x", serves=role) for role in ("prefill", "decode"))
    hand_off(prefill, decode, name="x")
    move(decode, prefill, "x", "return")
    with pytest.raises(kvbus.UsageError, match="prefill 'x' is already running"):
        fleet.start("both", "x")


def test_errors_call_a_rank_what_it_serves(fleet):
    d0, d1 = (fleet.start("both", name, serves="decode") for name in ("d0", "d1"))
    d0.open(1, None, {"kind": "migration", "tag": "a"})
    d1.open(1, "d0", {"kind": "migration", "tag": "b"})
    fails(1, "mismatch", ["the sender has 'a', the receiver has 'b'"], d0, d1)
    d1.open(2, "d9", {"kind": "return", "timeout": 0.05})
    fails(2, "bootstrap_timeout", ["decode 'd1' gave up", "no decode 'd9' with role 'both'"], d1)


def test_mistakes_are_named(fleet):
    manager = fleet.start("decode", "d0").managers[0]
    with pytest.raises(kvbus.UsageError, match="one of role 'both' has both calls"):
        manager.sender(1)
    with pytest.raises(kvbus.UsageError, match="kind must be one of 'handoff', 'return'"):
        manager.receiver("p0", 1, kind="turn")
    with pytest.raises(kvbus.UsageError, match="role 'decode' can't serve as 'prefill'"):
        fleet.start("decode", "d1", serves="prefill")


def test_only_hand_offs_count_as_transfers_and_why_shows_each_kind(fleet, operator):
    p0, d0 = fleet.start("both", "p0", serves="prefill"), fleet.start("both", "d0", serves="decode")
    [sent], _ = move(p0, d0, "p0", "handoff")
    [returned], _ = move(d0, p0, "d0", "return", prefix=16)
    d0.open(7, None, {"kind": "migration"})
    d0.abort(7, "nobody took it")
    until(lambda: scrape(d0)("kvbus_reuses_total", kind="migration", outcome="aborted"))

    for host, role, direction in ((p0, "prefill", "received"), (d0, "decode", "sent")):
        samples = scrape(host)
        assert {sample.labels["role"] for sample in samples.all} == {role}
        assert (samples("kvbus_transfers_total"), samples("kvbus_failures_total")) == (1, 0)
        assert samples("kvbus_transfer_bytes_total") == sent["bytes"]
        labels = {"kind": "return", "direction": direction}
        assert samples("kvbus_reuses_total", outcome="success", **labels) == 1
        assert samples("kvbus_reused_bytes_total", **labels) == returned["bytes"]
        assert samples("kvbus_reused_tokens_total", **labels) == 37 - 16

    told = operator.why(7)
    assert told.state == "succeeded"
    assert f"return: succeeded: {returned['bytes']:,} bytes" in told.verdict
    assert "migration: failed (aborted): decode 'd0' aborted room 7: nobody" in told.verdict


def test_set_role_moves_its_one_row_and_its_gauges_but_not_its_counts(fleet, site):
    both, decode = fleet.start("both", "b0", grid(tp=2), serves="prefill"), fleet.pair()[1]
    hand_off(both, decode, name="b0")

    def roles():
        rows = json.loads(run("ps", "--json", "--timeout", "0.3", env=site.env))["ranks"]
        return [row["role"] for row in rows if row["instance"] == "b0"]

    assert "it now serves as decode" in run("ctl", "b0", "set-role", "role=decode", env=site.env)
    assert [manager.serves for manager in both.managers] == ["decode"] * 2
    samples = scrape(both)
    assert [sample.labels["role"] for sample in samples.find("kvbus_rank_up")] == ["decode"]
    assert [samples("kvbus_transfers_total", role=r) for r in ("prefill", "decode")] == [1, 0]

    move(both, fleet.start("both", "b1"), "b0", "return")
    site.send("b0", control.SetRole("both"))
    assert [scrape(both)("kvbus_reuses_total", role=r) for r in ("prefill", "decode")] == [0, 1]
    until(lambda: roles() == ["both"] * 2)
    assert [scrape(both)("kvbus_rank_ready", role=r) for r in ("prefill", "decode")] == [1, 1]
    drained = site.control.send_all(control.Drain(), PATIENCE_S, role="decode")
    assert {reply.instance for reply in drained.replies if reply.ok} == {"b0", "b1", "d0"}


def test_set_role_and_migrate_are_refused_where_they_can_not_work(fleet, operator):
    one_way, both = (
        fleet.start("prefill", "x"),
        fleet.start("both", "x", grid(tp=2), serves="decode"),
    )
    assert "share this name" in operator.send("x", control.SetRole("prefill")).message
    assert [manager.serves for manager in both.managers] == ["decode"] * 2
    fleet.start("prefill", "y")
    assert "only role both can switch" in operator.send("y", control.SetRole("decode")).message
    assert "`migrate` is for an engine" in operator.send("x", control.Drain(migrate=True)).message
    assert (one_way.health().ready, both.health().ready) == (True, True)
