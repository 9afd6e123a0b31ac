"""`kvbus ps` and `kvbus why`."""

from __future__ import annotations

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta
from typing import Annotated, Any, NamedTuple

import typer
from rich import box
from rich.console import Group
from rich.live import Live
from rich.table import Table

from kvbus import control
from kvbus.cli.common import Config, Json, connect, duration_flag, out, print_json, size, with_flags
from kvbus.config.settings import BusSettings
from kvbus.control.steps import agent_name
from kvbus.errors import BusError, KVBusError, UsageError, printable
from kvbus.messages.commands import Glance
from kvbus.messages.fleet import Worker

_LONG_S = 5.0
_SERVER_FIELDS = [
    name for name in Worker.__struct_fields__ if name not in ("id", "secret", "leaving")
]

Wait = Annotated[float, duration_flag("--timeout", "Seconds to collect answers for.")]


@with_flags(BusSettings)
def ps(
    *,
    watch: Annotated[bool, typer.Option("--watch", help="Repeat until interrupted.")] = False,
    timeout: Wait = 1.0,
    as_json: Json = False,
    config: Config = None,
    options: dict[str, Any],
) -> None:
    """List the cluster's instances and ranks, with their transports and load."""
    with connect(options, config) as client:
        if not watch:
            result = _survey(client, timeout)
            print_json(_listing(result)) if as_json else out.print(_view(result))
        elif as_json or not out.is_terminal:
            while True:
                result = _survey_through_outages(client, timeout)
                print_json(_listing(result)) if as_json else out.print(_view(result))
        else:
            with Live(console=out, auto_refresh=False) as live:
                while True:
                    live.update(_view(_survey_through_outages(client, timeout)), refresh=True)


@with_flags(BusSettings)
def why(
    *,
    room: Annotated[str, typer.Argument(help="A room id, or the id of the gateway's response.")],
    timeout: Wait = 1.0,
    as_json: Json = False,
    config: Config = None,
    options: dict[str, Any],
) -> None:
    """Show a live or recent room's timeline, and what it waits for or why it failed."""
    digits = room.removeprefix("chat").removeprefix("cmpl-")
    if not (digits.isascii() and digits.isdigit() and len(digits) <= 20):
        raise UsageError(f"a room is an unsigned 64-bit number, not {room!r}")
    with connect(options, config) as client:
        timeline = client.why(int(digits), timeout)
    if as_json:
        events = [event._asdict() for event in timeline.events]
        print_json({**vars(timeline), "room": str(timeline.room), "events": events})
    elif timeline.events:
        out.print(_events(timeline))
        for rank in timeline.silent:
            typer.echo(f"{rank} did not answer.")
        typer.echo(f"Room {timeline.room}: {timeline.verdict}")
    if timeline.state == "unknown":
        raise KVBusError(timeline.verdict)


class _Survey(NamedTuple):
    """The ranks' loads, and the announcements of the servers that have an agent."""

    ranks: control.Result
    servers: list[Worker]
    silent_servers: list[str]


def _survey(client: control.Client, timeout: float) -> _Survey:
    """With the engines' own sections, unless asking for those loses a rank."""
    with ThreadPoolExecutor() as threads:
        found = threads.submit(client._servers, timeout)
        results = threads.map(client.survey, (control.Loads(), Glance()), (timeout, timeout))
        ranks = max(results, key=lambda result: sum(reply.ok for reply in result.replies))
        servers, silent = found.result()
    servers.sort(key=lambda server: (server.role != "prefill", server.name))
    return _Survey(ranks, servers, sorted(agent_name(each.role, each.name) for each in silent))


def _survey_through_outages(client: control.Client, timeout: float) -> _Survey:
    try:
        return _survey(client, timeout)
    except BusError as error:
        time.sleep(timeout)
        return _Survey(control.Result(ok=False, message=str(error), replies=(), silent=()), [], [])


def _listing(survey: _Survey) -> dict[str, Any]:
    result = survey.ranks
    servers = [{name: getattr(s, name) for name in _SERVER_FIELDS} for s in survey.servers]
    fields = ("instance", "role", "dp", "pp", "tp")
    ranks = [
        {**{name: getattr(reply, name) for name in fields}, **(reply.value or {})}
        for reply in result.replies
    ]
    silent = [*result.silent, *survey.silent_servers]
    return {"ranks": ranks, "servers": servers, "silent": silent, "message": result.message}


def _view(survey: _Survey) -> Group:
    result = survey.ranks
    headings = "instance role rank ready peers rooms oldest ok failed moved".split()  # noqa: SIM905
    table = Table(*headings, box=box.SIMPLE_HEAD, collapse_padding=True, show_edge=False)
    notes = [result.message] if result.message else []
    notes += [f"{name}: did not answer" for name in survey.silent_servers]
    for reply in result.replies:
        if not reply.ok:
            continue
        health, rooms, traffic = (reply.value[name] for name in ("health", "rooms", "traffic"))
        transports = Counter(peer["transport"] for peer in reply.value["peers"])
        requests = reply.value.get("requests")
        running = isinstance(requests, dict) and requests.get("running")
        row = (
            reply.instance,
            reply.role,
            f"{reply.dp}.{reply.pp}.{reply.tp}",
            "yes" if health["ready"] else "no",
            ", ".join(f"{count} {name}" for name, count in sorted(transports.items())) or "-",
            f"{rooms['open']}" + (f" ({running} requests)" if running else ""),
            f"{rooms['oldest_age_s']:.1f} s" if rooms["open"] else "-",
            f"{traffic['success']:,}",
            f"{traffic['failed']:,}",
            size(traffic["bytes"]),
        )
        table.add_row(*map(printable, row))
        if not health["ready"]:
            notes.append(f"{reply.rank} is not ready: {health['reason']}")
        if rooms["oldest_age_s"] > _LONG_S:
            notes.append(f"{reply.rank} has an old room: try `kvbus why {rooms['oldest']}`")
    told = {(r.role, r.instance) for r in result.replies if r.ok and r.value["health"]["reason"]}
    for server in survey.servers:
        if server.reason and (server.role, server.name) not in told:
            notes.append(f"{server.role} {server.name!r} takes no requests: {server.reason}")
    tables = [each for each in (table, _servers(survey.servers)) if each.rows]
    return Group(
        *tables[:1], *(part for t in tables[1:] for part in ("", t)), *map(printable, notes)
    )


def _servers(servers: list[Worker]) -> Table:
    headings = (
        "server",
        "role",
        "engine",
        "address",
        "ready",
        "weights",
        "requests",
        "KV",
        "LoRAs",
    )
    table = Table(box=box.SIMPLE_HEAD, collapse_padding=True, show_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")  # a name must be whole, to be typed
    for server in servers:
        row = (
            *(server.name, server.role, server.engine, server.url.removeprefix("http://")),
            "yes" if server.accepting else "no",
            server.weights_version or "-",
            f"{server.running}" + (f" + {server.queued} queued" if server.queued else ""),
            "-" if server.kv_usage is None else f"{server.kv_usage:.0%}",
            ", ".join(sorted(server.loras)) or "-",
        )
        table.add_row(*map(printable, row))
    return table


def _events(timeline: control.Timeline) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(justify="right")
    began_s = timeline.events[0].seconds_ago
    for event in timeline.events:
        table.add_row(f"+{(began_s - event.seconds_ago) * 1e3:,.1f} ms", event.rank, event.what)
    began = datetime.now() - timedelta(seconds=began_s)
    table.add_row(f"+{began_s * 1e3:,.1f} ms", "now", f"the room began at {began:%H:%M:%S}")
    return table
