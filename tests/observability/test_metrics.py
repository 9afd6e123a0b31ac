"""Counters against known traffic, by each of the ways out of a rank."""

import importlib.util
import signal
import socket
import sys

import pytest
from msgspec.structs import replace
from prometheus_client import CollectorRegistry, generate_latest

import kvbus
from kvbus.messages import fleet as messages
from kvbus.observability.cluster import Cluster
from tests.support.fleet import BRISK, Fleet, Remote, begin, fails, grid, hand_off, succeeds
from tests.support.host import until
from tests.support.served import Samples, Site, fetch

OFTEN = {"metrics_interval": 0.1}


def scraper(*hosts):
    registry = CollectorRegistry()
    for host in hosts:
        for manager in host.managers:
            manager.join_registry(registry)
    return lambda: Samples(generate_latest(registry).decode())


def ended(scrape, rooms):
    """A scrape that has counted so many rooms."""
    return until(lambda: (m := scrape())("kvbus_transfers_total") == rooms and m, "the counts")


def test_the_service_counts_known_traffic_exactly(fleet, site):
    service = site.serve("metrics")
    prefill = fleet.start("prefill", 'p"0\n\\', grid(tp=2), transports=["tcp"], **OFTEN)
    decode = fleet.start("decode", "d0", **OFTEN)
    name = prefill.managers[0].name
    moved = sum(
        hand_off(prefill, decode, tokens, name=name)[1][0]["bytes"] for tokens in (5, 37, 9)
    )
    prefill.open(1)
    decode.open(1, name)
    decode.reach(1, "WaitingForInput")
    decode.abort(1)
    prefill.open(2, None, {"tag": "a"})
    decode.open(2, name, {"tag": "b"})
    decode.open(3, "nobody", {"timeout": 0.05})
    decode.open(4, name, {"timeout": 0.5})

    m = ended(service.scrape, 3 * 3 + 3 + 3 + 1 + 1)
    for role, ranks in (("prefill", 2), ("decode", 1)):
        assert (
            m("kvbus_transfers_total", role=role, outcome="success", transport="tcp") == 3 * ranks
        )
        assert m("kvbus_transfers_total", role=role, outcome="aborted") == ranks
        assert m("kvbus_failures_total", role=role, code="mismatch") == ranks
        assert m("kvbus_transfer_bytes_total", role=role) == moved
        assert m("kvbus_transfer_size_bytes_sum", role=role) == moved
        for histogram in ("bootstrap_wait_seconds", "queue_wait_seconds", "wire_seconds"):
            assert m(f"kvbus_{histogram}_bucket", role=role, le="+Inf") == 3 * ranks
        assert m("kvbus_transfer_rate_bytes_per_second_count", role=role) == 3 * ranks
        until(lambda role=role: service.scrape()("kvbus_peers", role=role, transport="tcp") == 2)
    assert m("kvbus_transfers_total", role="decode", outcome="failed") == 3
    assert [m("kvbus_timeouts_total", phase=phase) for phase in ("bootstrap", "waiting")] == [1, 1]
    assert m("kvbus_rooms") == 0
    assert {s.labels["rank"] for s in m.find("kvbus_rank_up", name=name)} == {
        "dp0-pp0-tp0",
        "dp0-pp0-tp1",
    }
    assert not any("room" in sample.labels for sample in m.all)


def test_a_restart_of_the_service_or_of_nats_miscounts_nothing(own_nats):
    with Fleet(own_nats.url) as fleet, Site(own_nats.url, fleet.options["cluster"]) as site:
        first = site.serve("metrics")
        prefill, decode = fleet.pair(**OFTEN)
        hand_off(prefill, decode)
        ended(first.scrape, 2)
        own_nats.stop()
        until(lambda: first.get("/readyz")[0] == 503)
        assert (first.get("/healthz")[0], first.scrape()("kvbus_metrics_bus_up")) == (200, 0)
        decode.open(1, "nobody", {"timeout": 0.01})  # its report is lost
        fails(1, "bootstrap_timeout", [], decode)
        own_nats.start()
        assert ended(first.scrape, 3)("kvbus_bus_reconnects_total", role="decode") == 1
        first.process.kill()
        hand_off(prefill, decode)
        assert (
            ended(site.serve("metrics").scrape, 5)("kvbus_transfers_total", outcome="success") == 4
        )


def test_a_departed_ranks_gauges_go_at_once_and_its_counters_later(fleet, site):
    patient, brisk = site.serve("metrics"), site.serve("metrics", series_expiry=0.1)
    prefill = fleet.start("prefill", "p0", on=fleet.remote(), **OFTEN)
    decode = fleet.start("decode", "d0", metrics_interval=1000)
    patient.wait_until_ready(), brisk.wait_until_ready()
    hand_off(prefill, decode)
    ended(patient.scrape, 1), ended(brisk.scrape, 1)
    decode.close()  # only its last report tells of the room
    prefill.signal(signal.SIGKILL)

    m = until(lambda: (m := ended(patient.scrape, 2))("kvbus_rank_up") == 0 and m)
    assert [sample.labels["name"] for sample in m.find("kvbus_rank_up")] == ["p0"]
    assert m.find("kvbus_peers") == []
    until(lambda: not any("name" in sample.labels for sample in brisk.scrape().all))


def test_a_rank_that_stops_on_a_bug_shows_as_down(fleet, site):
    service = site.serve("metrics").wait_until_ready()
    fleet.start("prefill", "p0", **OFTEN).managers[0]._actor.mailbox.post(lambda: 1 / 0)
    until(lambda: [sample.value for sample in service.scrape().find("kvbus_rank_up")] == [0])


def test_a_half_imported_opentelemetry_is_left_alone(fleet, monkeypatch):
    spec = importlib.machinery.ModuleSpec("opentelemetry.trace", None)
    spec._initializing = True
    monkeypatch.setitem(sys.modules, spec.name, importlib.util.module_from_spec(spec))
    prefill, decode = fleet.pair()
    for _ in range(2):
        hand_off(prefill, decode)


def test_gauges_show_open_rooms_and_fenced_pages(fleet):
    prefill, decode = fleet.pair(transports=["direct"], **BRISK)
    hand_off(prefill, decode)
    scrape = scraper(prefill, decode)
    decode.open(1, "nobody")
    prefill.hold_writes(True)
    fleet.callback(prefill.hold_writes, False)
    room = begin(prefill, decode, 37)
    prefill.await_held_write()
    assert scrape()("kvbus_rooms", state="transferring") == 2
    decode.abort(room)

    m = until(lambda: (m := scrape())("kvbus_rooms", state="fencing") and m)
    page_size = decode.managers[0].pool.layout.page_size
    assert m("kvbus_fenced_pages") == kvbus.page_count(37, page_size)
    assert m("kvbus_rooms", role="decode", state="bootstrapping") == 1
    oldest_s = decode.rooms[1][0][1].stats.total_s
    assert 0 < m("kvbus_oldest_room_age_seconds", role="decode") <= oldest_s
    prefill.hold_writes(False)
    assert ended(scrape, 4)("kvbus_fenced_pages") == 0


def test_a_rank_leaves_its_hosts_registry_when_it_closes(fleet):
    prefill, decode = fleet.pair()
    scrape = scraper(prefill, decode)
    assert scrape()("kvbus_rank_up") == 2
    prefill.close()
    assert [sample.labels["name"] for sample in scrape().find("kvbus_rank_up")] == ["d0"]


def test_a_rank_serves_its_own_metrics_at_the_port_plus_its_index(fleet):
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        second = grid(tp=2)[1:]
        fleet.start("prefill", "p0", second, rank_metrics_port=port - 1, metrics_interval=0)
        m = Samples(fetch(f"http://127.0.0.1:{port}/metrics")[1])
        assert m("kvbus_rank_up", rank="dp0-pp0-tp1") == 1
        with pytest.raises(kvbus.KVBusError, match=f"metrics on port {port}: Address already"):
            fleet.start("decode", "d0", rank_metrics_port=port)


def test_odd_reports_never_spoil_a_scrape(fleet):
    report = fleet.start("prefill", "p0").managers[0]._actor.reporter.reports()[0]
    odd = [
        messages.Series("kvbus_of_a_later_release", (), 1),
        messages.Series("kvbus_peers", ("too", "many"), 1),
        messages.Series("kvbus_wire_seconds", (), 1, (1, 2)),
        messages.Series("kvbus_rank_ready", (), 1),
    ]
    cluster, registry = Cluster(60), CollectorRegistry()
    registry.register(cluster)
    cluster.hear(b"nonsense")
    cluster.hear(messages.encode(replace(report, number=9, series=(*report.series, *odd))))
    cluster.hear(messages.encode(replace(report, number=8, series=())))  # overtaken
    m = Samples(generate_latest(registry).decode())
    assert (m("kvbus_rejected_reports_total"), m("kvbus_rank_ready")) == (1, 1)
    assert m("kvbus_peers") == m("kvbus_wire_seconds_count") == 0


def test_a_room_is_one_trace_across_two_processes(fleet):
    hosts = []
    for role, name in (("prefill", "p0"), ("decode", "d0")):
        remote = Remote(kind="tests.support.traced:TracedHost")
        fleet.callback(remote.child.stop)
        hosts.append(fleet.start(role, name, on=remote))
    prefill, decode = hosts
    room = begin(prefill, decode)
    succeeds(prefill, decode, room)
    prefill.open(1)
    decode.open(1, "p0")
    decode.abort(1, "no need")

    (sent, unsent), (received, unreceived) = prefill.spans(2), decode.spans(2)
    assert sent["trace"] == received["trace"] != unsent["trace"] == unreceived["trace"]
    assert (sent["name"], received["name"]) == ("kvbus send", "kvbus receive")
    assert (received["kvbus.room"], received["events"][-1]) == (str(room), "Success")
    assert (received["links"], received["error"]) == (1, None)
    assert "no need" in unsent["error"]


def test_a_rank_joins_the_default_registry_until_it_closes(fleet):
    def reported():
        return fleet.options["cluster"] in generate_latest().decode()

    prefill = fleet.start("prefill", fleet.options["cluster"])
    prefill.managers[0].join_registry()
    assert reported()
    prefill.close()
    assert not reported()
