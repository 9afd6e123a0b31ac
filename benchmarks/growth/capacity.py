"""From the simulator's counts and the server's costs, what one NATS server carries."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks import markdown_table
from benchmarks.growth.census import PREFILLS_OF_A_DECODE, TP, Census
from benchmarks.growth.scaling import verdict
from benchmarks.growth.server_cost import BURST, CONNECTIONS, ServerCost
from kvbus.config.settings import Settings

_SAME_WITHIN = 0.1  # timing decides whether an acknowledgement travels alone
_PACES = {1: "One message a write", BURST: f"{BURST} messages a write"}
_COUNTS = {
    "for_each_room": f"For each room, TP{TP} to TP{TP}",
    "to_make_a_pairing": "To make a pairing, once",
    "each_second_for_a_pairing": "Each second, for each pairing",
    "each_second_for_a_rank": "Each second, for each rank",
}


def counts(few: Census, many: Census) -> str:
    rows = []
    for field, name in _COUNTS.items():
        before, after = getattr(few, field), getattr(many, field)
        met = after <= before * (1 + _SAME_WITHIN)
        rows.append([name, f"{before:.1f}", f"{after:.1f}", verdict(met)])
    sizes = [f"{each.ranks:,} ranks, {each.pairings:,} pairings" for each in (few, many)]
    return markdown_table(["Simulated messages", *sizes, f"Grows under {_SAME_WITHIN:.0%}"], rows)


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
        "after heartbeats and each rank's metrics report to one reader "
        f"every {Settings().metrics_interval:g} s."
    )
    instances = census.ranks // (2 * TP)
    rows = (
        _row(census, cost, prefills)
        for prefills in sorted({PREFILLS_OF_A_DECODE, min(16, instances), instances})
    )
    first = f"{census.ranks:,} ranks: prefill instances that each decode uses"
    paces = [f"Rooms a second: {pace.lower()}" for pace in _PACES.values()]
    yield markdown_table([first, "Standing messages a second", *paces], rows)


def _row(census: Census, cost: ServerCost, prefills: int) -> list[str]:
    pairings = census.pairings * prefills / PREFILLS_OF_A_DECODE
    standing = pairings * census.each_second_for_a_pairing
    standing += census.ranks * census.each_second_for_a_rank
    reports = census.ranks / Settings().metrics_interval
    row = [str(prefills), f"{standing + reports:,.0f}"]
    for burst in _PACES:
        message_s, report_s = cost.messages[burst].server_cpu_s, cost.reports[burst].server_cpu_s
        taken = standing * message_s + reports * report_s
        rooms = (1 - taken) / (census.for_each_room * message_s)
        row.append(f"{rooms:,.0f}" if taken < 1 else f"none: standing takes {taken:.1f} cores")
    return row
