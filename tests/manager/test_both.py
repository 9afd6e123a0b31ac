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


def test_both_directions_share_one_staging_and_neither_starves_the_other(fleet):
    """So many links receive that they could hold every slot, while their ranks also send."""
    options = {"transports": ["direct"], "staging_bytes": 1 << 20}
    shapes = grid(page_size=1, pages=4096)
    hosts = {name: fleet.start("both", name, shapes, **options) for name in "ab"}
    stagings = {
        node.driver._shared.transports._open["direct"]._state.staging
        for node in hosts["a"].managers[0]._actor.nodes.values()
    }
    assert len(stagings) == 1
    handles = []
    for name, other in ("ab", "ba"):
        manager = hosts[name].managers[0]
        for link in range(20):  # each alias has a link of its own
            manager.add_alias(f"{name}{link}")
            handles += [manager.sender(link), manager.receiver(f"{other}{link}", link)]
            handles[-2].init(100)
            handles[-2].send(range(0, 200, 2))
            handles[-1].init(range(200 + link, 2200, 20), 100)
    assert {handle.wait(PATIENCE_S) for handle in handles} == {kvbus.KVPoll.Success}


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

    site.send("b0", control.SetRole("both"))
    until(lambda: roles() == ["both"] * 2)
    assert [scrape(both)("kvbus_rank_ready", role=r) for r in ("prefill", "decode")] == [1, 1]
    drained = site.control.send_all(control.Drain(), PATIENCE_S, role="decode")
    assert {reply.instance for reply in drained.replies if reply.ok} == {"b0", "d0"}


def test_set_role_and_migrate_are_refused_where_they_can_not_work(fleet, operator):
    one_way, both = fleet.start("prefill", "x"), fleet.start("both", "x", serves="decode")
    refused = operator.send("x", control.SetRole("prefill"))
    assert "decode 'x': prefill 'x' is already running" in refused.message
    assert both.managers[0].serves == "decode"
    assert "only role both can switch" in operator.send("x", control.SetRole("decode")).message
    assert "`migrate` is for an engine" in operator.send("x", control.Drain(migrate=True)).message
    assert (one_way.health().ready, both.health().ready) == (True, True)
