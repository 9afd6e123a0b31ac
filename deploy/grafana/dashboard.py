"""Builds dashboards/kvbus.json with Grafana's Foundation SDK. Run this file to write it anew."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from grafana_foundation_sdk.builders import dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

SOURCE = common.DataSourceRef(type_val="prometheus", uid="prometheus")
CHOSEN = 'server=~"$server"'
RATE = "[$__rate_interval]"
EACH = "role, server"
WHO = "{{role}} {{server}}"


def of_ranks(series: str) -> str:
    """The chosen servers' ranks' series, with a `server` label from alerts.yml's recording rule."""
    return f"{series} * on (role, name) group_left (server) kvbus:server{{{CHOSEN}}}"


def rank_rate(selector: str, by: str = EACH) -> str:
    return f"sum by ({by}) ({of_ranks(f'rate(kvbus_{selector}{RATE})')})"


def attempts(outcome: str) -> str:
    return f'kvbus_gateway_server_attempts_total{{outcome=~"{outcome}", {CHOSEN}}}'


def failing_share(by: str) -> str:
    """Aborts are left out: they are mostly clients that hung up."""
    failed = rank_rate('transfers_total{outcome="failed"}', by)
    ended = rank_rate('transfers_total{outcome!="aborted"}', by)
    return f"{failed} / clamp_min({ended}, 1e-9)"


def quantiles(buckets: str, legend: str = "", worst: float = 0.99) -> dict[str, str]:
    return {
        f"{legend} p{share * 100:g}".strip(): f"histogram_quantile({share}, {buckets})"
        for share in (0.5, worst)
    }


def room_quantiles(metric: str, worst: float = 0.99) -> dict[str, str]:
    return quantiles(rank_rate(f"{metric}_bucket", "le, role"), "{{role}}", worst)


def gateway_quantiles(metric: str) -> dict[str, str]:
    return quantiles(f"sum by (le) (rate(kvbus_gateway_{metric}_seconds_bucket{RATE}))")


def by_server(metric: str, labels: str = "") -> str:
    return f"max by ({EACH}) (kvbus_{metric}{{{labels}{CHOSEN}}})"


def panel(
    builder: Any, title: str, unit: str, queries: dict[str, str], *, now: bool = False
) -> Any:
    """`queries` is by legend."""
    builder.title(title).unit(unit).min(0).datasource(SOURCE)
    for letter, (legend, expr) in zip("ABCDEFGH", queries.items(), strict=False):
        query = prometheus.Dataquery().ref_id(letter).legend_format(legend).expr(expr)
        builder.with_target(query.instant() if now else query.range())
    return builder


def graph(title: str, unit: str, queries: dict[str, str]) -> Any:
    return panel(timeseries.Panel(), title, unit, queries).span(8).height(8)


def figure(title: str, unit: str, expr: str, red: float | None = None) -> Any:
    steps = [model.Threshold(color="text" if red is None else "green")]
    steps += [] if red is None else [model.Threshold(red, "red")]
    limits = dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(steps)
    built = panel(stat.Panel(), title, unit, {title: expr}, now=True)
    return built.thresholds(limits).span(4).height(4)


def instances() -> Any:
    """A row for each server. An instance with no agent has only the columns that ranks give."""
    facts = ("public_name", "engine", "host", "url", "weights_version")
    ranks_ready = f"min by ({EACH}) ({of_ranks('kvbus_rank_ready')})"
    columns = {
        "Info": f"group by ({EACH}, {', '.join(facts)}) (kvbus_server_info{{{CHOSEN}}})",
        "State": f"{by_server('server_up')} + {by_server('server_ready')} or 1 + {ranks_ready}",
        "Running": by_server("server_requests", 'state="running", '),
        "Queued": by_server("server_requests", 'state="queued", '),
        "KV in use": by_server("server_kv_usage_ratio"),
        "Rooms that fail": failing_share(EACH),
        "Its fault in 5 min": f"sum by ({EACH}) (increase({attempts('failed|no_hand_off')}[5m]))",
    }
    values = dict(zip((f"Value #{letter}" for letter in "ABCDEFG"), columns, strict=True))
    names = {"server": "Server", "role": "Role", "Value #B": "State", "host": "Host", "url": "URL"}
    names |= {"weights_version": "Weights", **values, "engine": "Engine"}
    names |= {"public_name": "Clients see"}
    layout = {
        "excludeByName": {"Time": True, "Value #A": True},
        "indexByName": {name: place for place, name in enumerate(names)},
        "renameByName": names,
    }
    states = {"0": ("lost", "red"), "1": ("not ready", "orange"), "2": ("ready", "green")}
    shown = model.ValueMap({n: model.ValueMappingResult(*state) for n, state in states.items()})
    looks = {
        "State": {"mappings": [shown], "custom.cellOptions": {"type": "color-text"}},
        "KV in use": {"unit": "percentunit"},
        "Rooms that fail": {"unit": "percentunit"},
    }
    built = table.Panel().title("Instances").datasource(SOURCE).decimals(0).span(24).height(9)
    for value, expr in zip(values, columns.values(), strict=True):
        query = prometheus.Dataquery().ref_id(value[-1]).expr(expr)
        built.with_target(query.instant().format(PromQueryFormat.TABLE))
    for column, look in looks.items():
        built.override_by_name(column, [model.DynamicConfigValue(*pair) for pair in look.items()])
    built.with_transformation(model.DataTransformerConfig("merge", options={}))
    return built.with_transformation(model.DataTransformerConfig("organize", options=layout))


def overview() -> Iterator[Any]:
    yield instances()
    ranks_up = f"max by (role, name, rank) ({of_ranks('kvbus_rank_up')})"
    yield figure("Silent ranks", "none", f"sum(1 - {ranks_up})", red=1)
    yield figure("Requests", "reqps", f"sum(rate(kvbus_gateway_requests_total{RATE}))")
    yield figure("In flight", "none", "sum(kvbus_gateway_requests_in_flight)")
    yield figure("Oldest request", "s", "max(kvbus_gateway_oldest_request_age_seconds)")
    yield figure("KV received", "Bps", rank_rate('transfer_bytes_total{role="decode"}', ""))
    yield figure("Rooms that fail", "percentunit", failing_share(""), red=0.05)


def clients() -> Iterator[Any]:
    yield graph("Time to first token", "s", gateway_quantiles("first_token"))
    yield graph("Time between tokens", "s", gateway_quantiles("inter_token"))
    requests = {
        "{{status}}": f"sum by (status) (rate(kvbus_gateway_requests_total{RATE}))",
        "retries": f"sum(rate(kvbus_gateway_retries_total{RATE}))",
    }
    yield graph("Requests by status", "reqps", requests)


def trouble() -> Iterator[Any]:
    def prefill(part: str) -> str:
        series = f"kvbus_gateway_server_prefill_seconds_{part}{{{CHOSEN}}}"
        return f"sum by ({EACH}) (rate({series}{RATE}))"

    refused = f"sum by ({EACH}, outcome) (rate({attempts('failed|full|no_hand_off')}{RATE})) > 0"
    yield graph("Requests that a server failed", "reqps", {f"{WHO} {{{{outcome}}}}": refused})
    yield graph("Mean prefill time", "s", {WHO: f"{prefill('sum')} / ({prefill('count')} > 0)"})
    yield graph("KV in use", "percentunit", {WHO: by_server("server_kv_usage_ratio")})
    yield graph("Longest silence", "s", {WHO: by_server("gateway_server_silence_seconds")})
    oldest = by_server("gateway_server_oldest_request_age_seconds")
    yield graph("Oldest request by server", "s", {WHO: oldest})
    unreached = f"1 - min by ({EACH}) (kvbus_gateway_server_up{{{CHOSEN}}})"
    yield graph("Out of a gateway's reach", "none", {WHO: unreached})
    for title, metric, label in (
        ("Failures", "failures", "code"),
        ("Timeouts", "timeouts", "phase"),
    ):
        rate = rank_rate(f"{metric}_total", f"{EACH}, {label}")
        yield graph(f"{title} by {label}", "ops", {f"{WHO} {{{{{label}}}}}": f"{rate} > 0"})
    room = f"max by ({EACH}) ({of_ranks('kvbus_oldest_room_age_seconds')})"
    yield graph("Oldest room", "s", {WHO: room})
    fenced = f"sum by ({EACH}) ({of_ranks('kvbus_fenced_pages')})"
    yield graph("Pages held for fencing", "none", {WHO: fenced})
    counters = ("bus_reconnects", "repeated_messages", "rejected_messages", "dropped_messages")
    counters += ("rejected_connections", "transport_fallbacks")
    links = {f"{WHO} {name.replace('_', ' ')}": rank_rate(f"{name}_total") for name in counters}
    yield graph("Bus and links", "ops", links)
    passed = f"max by ({EACH}, path, reason) ({of_ranks('kvbus_passed_over')})"
    yield graph("Paths passed over", "none", {WHO + " {{path}}: {{reason}}": passed})


def rooms() -> Iterator[Any]:
    outcomes = rank_rate("transfers_total", "role, outcome")
    yield graph("Rooms by outcome", "ops", {"{{role}} {{outcome}}": outcomes})
    moved = rank_rate("transfer_bytes_total", "role, transport")
    yield graph("Bytes by transport", "Bps", {"{{role}} {{transport}}": moved})
    peers = f"sum by (role, transport) ({of_ranks('kvbus_peers')})"
    yield graph("Peers by transport", "none", {"{{role}} {{transport}}": peers})
    yield graph("Bootstrap wait", "s", room_quantiles("bootstrap_wait_seconds"))
    yield graph("Queue wait", "s", room_quantiles("queue_wait_seconds"))
    yield graph("Time on the wire", "s", room_quantiles("wire_seconds"))
    yield graph("Room size", "bytes", room_quantiles("transfer_size_bytes"))
    yield graph("Rate on the wire", "Bps", room_quantiles("transfer_rate_bytes_per_second", 0.01))
    states = f"sum by (role, state) ({of_ranks('kvbus_rooms')})"
    yield graph("Open rooms", "none", {"{{role}} {{state}}": states})
    reuses = rank_rate("reuses_total", "kind, direction, outcome")
    yield graph("Rooms of reused KV", "ops", {"{{kind}} {{direction}} {{outcome}}": reuses})
    for amount, unit in (("tokens", "cps"), ("bytes", "Bps")):
        reused = rank_rate(f'reused_{amount}_total{{direction="received"}}', "kind")
        yield graph(f"{amount.title()} of reused KV, on all ranks", unit, {"{{kind}}": reused})
    tries = f"sum by (kind, outcome) (rate(kvbus_gateway_reuses_total{RATE}))"
    yield graph("Turns, moves, resumes and claims", "cps", {"{{kind}} {{outcome}}": tries})


def build() -> str:
    servers = (
        dashboard.QueryVariable("server")
        .label("Server")
        .datasource(SOURCE)
        .query("label_values(kvbus:server, server)")
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.ALPHABETICAL_ASC)
        .multi(True)
        .include_all(True)
        .all_value(".*")
        .current(model.VariableOption(text="All", value="$__all"))
    )
    board = dashboard.Dashboard("kvbus").uid("kvbus").refresh("5s").time("now-15m", "now")
    board.tooltip(model.DashboardCursorSync.CROSSHAIR).with_variable(servers)
    ids = itertools.count(1)
    rows = {
        "": overview,
        "Trouble, by server": trouble,
        "What clients see": clients,
        "Rooms": rooms,
    }
    for title, panels in rows.items():
        if title:
            board.with_row(dashboard.Row(title).id(next(ids)))
        for each in panels():
            board.with_panel(each.id(next(ids)))
    return JSONEncoder(sort_keys=True, indent=1).encode(board.build()) + "\n"


if __name__ == "__main__":
    (Path(__file__).parent / "dashboards" / "kvbus.json").write_text(build())
