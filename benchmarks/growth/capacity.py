"""From the simulator's counts and the server's costs, what one NATS server carries."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks import markdown_table
from benchmarks.growth.census import PREFILLS_OF_A_DECODE, QUIET_S, Census, IdleMesh
from benchmarks.growth.server_cost import BURST, CONNECTIONS, ServerCost
from benchmarks.growth.simulated import TP
from kvbus.config.settings import Settings

_PACES = {1: "One message a write", BURST: f"{BURST} messages a write"}
_COUNTS = {
    "for_each_room": f"For each room, TP{TP} to TP{TP}",
    "for_a_lone_room": "For a room that wakes its pairings, with their heartbeats",
    "to_make_a_pairing": "To make a pairing, once",
    "each_second_in_use": "Each second, for two instances that keep exchanging rooms",
    "each_second_for_a_rank": "Each second, for each idle rank",
}


def counts(few: Census, many: Census) -> str:
    rows = (
        [name, *(f"{getattr(each, field):.1f}" for each in (few, many))]
        for field, name in _COUNTS.items()
    )
    return markdown_table(["Simulated messages", _size(few), _size(many)], rows)


def idle_meshes(few: IdleMesh, many: IdleMesh) -> str:
    pairs = {"The mean rank": (few.mean, many.mean), "The busiest rank": (few.most, many.most)}
    rows = ([name, f"{a:.2f}", f"{b:.2f}", f"{b / a:.2f}"] for name, (a, b) in pairs.items())
    first = f"Sent and received each second in a full mesh, {QUIET_S:g} s after its last room"
    return markdown_table([first, _size(few), _size(many), "Ratio"], rows)


def paragraphs(census: Census, cost: ServerCost) -> Iterator[str]:
    sizes = {
        f"Messages of {cost.message_bytes} B": cost.messages,
        f"Metrics reports of {cost.report_bytes:,} B": cost.reports,
    }
    rows = (
        [name, *(f"{r.per_s:,.0f}/s, {r.server_cpu_s * 1e6:.1f} us of CPU" for r in rates.values())]
        for name, rates in sizes.items()
    )
    server = f"nats-server {cost.version}, {CONNECTIONS} connections"
    yield markdown_table([server, *_PACES.values()], rows)
    yield (
        "One Python client on the same cores can't saturate the server, so the figures below are "
        "derived from the server's CPU time for each message. They are for one core, without TLS, "
        "after idle ranks' messages and each rank's metrics report to one reader "
        f"every {Settings().metrics_interval:g} s. Rooms are spread evenly over the pairings."
    )
    instances = census.ranks // (2 * TP)
    rows = (
        _row(census, cost, prefills)
        for prefills in sorted({PREFILLS_OF_A_DECODE, min(16, instances), instances})
    )
    first = f"{census.ranks:,} ranks: prefill instances that each decode uses"
    paces = [f"Rooms a second: {pace.lower()}" for pace in _PACES.values()]
    yield markdown_table(
        [first, "Messages a second: idle", "With every pairing in use", *paces], rows
    )


def _size(cluster: Census | IdleMesh) -> str:
    return f"{cluster.ranks:,} ranks, {cluster.pairings:,} pairings"


def _row(census: Census, cost: ServerCost, prefills: int) -> list[str]:
    decodes = census.ranks // (2 * TP)
    beats = decodes * prefills * census.each_second_in_use
    idle = census.ranks * census.each_second_for_a_rank
    reports = census.ranks / Settings().metrics_interval
    row = [str(prefills), f"{idle + reports:,.0f}", f"{idle + reports + beats:,.0f}"]
    for burst in _PACES:
        message_s, report_s = cost.messages[burst].server_cpu_s, cost.reports[burst].server_cpu_s
        spare = (1 - reports * report_s) / message_s - idle  # messages a second
        # At worst every pairing beats all the time, or each room wakes its own. The less holds.
        rooms = max((spare - beats) / census.for_each_room, spare / census.for_a_lone_room)
        row.append(f"{max(rooms, 0):,.0f}")
    return row
