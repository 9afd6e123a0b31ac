"""`kvbus ps` and `kvbus why`."""

from __future__ import annotations

import re
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta
from typing import Annotated, Any, NamedTuple

import typer
from rich import box
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table

from kvbus import control, limits
from kvbus.cli.common import Config, Json, connect, duration_flag, out, print_json, size, with_flags
from kvbus.config.settings import BusSettings
from kvbus.control.census import Servers
from kvbus.control.steps import agent_name
from kvbus.errors import BusError, KVBusError, UsageError, printable
from kvbus.messages.addresses import public_name
from kvbus.messages.commands import Glance
from kvbus.messages.fleet import ServerName, Worker

_LONG_S = 5.0
_ANY_WIDTH = 10_000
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
            print_json(_listing(result)) if as_json else _print_whole(_view(result))
        elif as_json or not out.is_terminal:
            while True:
                result = _survey_through_outages(client, timeout)
                print_json(_listing(result)) if as_json else _print_whole(_view(result))
        else:
            with Live(console=out, auto_refresh=False) as live:
                while True:
                    live.update(_view(_survey_through_outages(client, timeout)), refresh=True)


@with_flags(BusSettings)
def why(
    *,
    room: Annotated[str, typer.Argument(help="A room, a response's id, or an X-Request-Id.")],
    timeout: Wait = 1.0,
    as_json: Json = False,
    config: Config = None,
    options: dict[str, Any],
) -> None:
    """Show a live or recent room's timeline, and what it waits for or why it failed."""
    with connect(options, config) as client:
        timeline = _timeline(client, room, timeout)
    if as_json:
        events = [event._asdict() for event in timeline.events]
        print_json({**vars(timeline), "room": str(timeline.room), "events": events})
    elif timeline.events:
        _print_whole(Group(_events(timeline)))
        for rank in timeline.silent:
            typer.echo(f"{rank} did not answer.")
        typer.echo(f"Room {timeline.room}: {timeline.verdict}")
    if timeline.state == "unknown":
        raise KVBusError(timeline.verdict)


class _Survey(NamedTuple):
    """The ranks' loads, and the announcements of the servers that have an agent."""

    ranks: control.Result
    servers: Servers


def _survey(client: control.Client, timeout: float) -> _Survey:
    """With the engines' own sections, unless asking for those loses a rank."""
    with ThreadPoolExecutor() as threads:
        found = threads.submit(client._servers, timeout)
        results = threads.map(client.survey, (control.Loads(), Glance()), (timeout, timeout))
        ranks = max(results, key=lambda result: sum(reply.ok for reply in result.replies))
        servers = found.result()
    for each in servers:
        each.sort(key=lambda server: (server.role != "prefill", server.name))
    return _Survey(ranks, servers)


def _survey_through_outages(client: control.Client, timeout: float) -> _Survey:
    try:
        return _survey(client, timeout)
    except BusError as error:
        time.sleep(timeout)
        nobody = control.Result(ok=False, message=str(error), replies=(), silent=())
        return _Survey(nobody, Servers([], [], []))


def _listing(survey: _Survey) -> dict[str, Any]:
    result = survey.ranks
    servers = [
        {name: getattr(server, name) for name in _SERVER_FIELDS}
        | {"public_name": public_name(server.name)}
        for server in survey.servers.answering
    ]
    fields = ("instance", "role", "dp", "pp", "tp")
    ranks = [
        {**{name: getattr(reply, name) for name in fields}, **(reply.value or {})}
        for reply in result.replies
    ]
    silent, lost = [*result.silent, *_names(survey.servers.silent)], _names(survey.servers.lost)
    absent = {"silent": silent, "lost": lost, "message": result.message}
    return {"ranks": ranks, "servers": servers, **absent}


def _view(survey: _Survey) -> Group:
    tables = [table for table in (_servers(survey), _ranks(survey)) if table.rows]
    spaced = [part for table in tables for part in ("", table)][1:]
    return Group(*spaced, *map(printable, _notes(survey)))


def _servers(survey: _Survey) -> Table:
    table = _table("server role engine host url ready weights requests KV failed aborted LoRAs")
    for server in survey.servers.answering:
        ranks = [reply for reply in survey.ranks.replies if reply.ok and _is_of(reply, server)]
        row = (
            *(_both_names(server.name), server.role, server.engine, server.host, server.url),
            "yes" if server.accepting else "no",
            server.weights_version or "-",
            f"{server.running}" + (f" + {server.queued} queued" if server.queued else ""),
            "-" if server.kv_usage is None else f"{server.kv_usage:.0%}",
            *(_rooms_of(ranks, outcome) for outcome in ("failed", "aborted")),
            ", ".join(sorted(server.loras)) or "-",
        )
        table.add_row(*map(printable, row))
    for state, names in (("silent", survey.servers.silent), ("lost", survey.servers.lost)):
        for each in names:
            table.add_row(printable(_both_names(each.name)), each.role, "-", "-", "-", state)
    return table


def _ranks(survey: _Survey) -> Table:
    table = _table("instance role rank ready peers rooms oldest ok failed aborted moved")
    for reply in survey.ranks.replies:
        if not reply.ok:
            continue
        health, rooms, traffic = (reply.value[name] for name in ("health", "rooms", "traffic"))
        transports = Counter(peer["transport"] for peer in reply.value["peers"])
        requests = reply.value.get("requests")
        running = isinstance(requests, dict) and requests.get("running")
        servers = (s.name for s in survey.servers.answering if _is_of(reply, s))
        row = (
            reply.instance + "".join(f" (in {name})" for name in servers if name != reply.instance),
            reply.role,
            f"{reply.dp}.{reply.pp}.{reply.tp}",
            "yes" if health["ready"] else "no",
            ", ".join(f"{count} {name}" for name, count in sorted(transports.items())) or "-",
            f"{rooms['open']}" + (f" ({running} requests)" if running else ""),
            f"{rooms['oldest_age_s']:.1f} s" if rooms["open"] else "-",
            *(f"{traffic[outcome]:,}" for outcome in ("success", "failed", "aborted")),
            size(traffic["bytes"]),
        )
        table.add_row(*map(printable, row))
    return table


def _notes(survey: _Survey) -> Iterator[str]:
    result, servers = survey
    if result.message:
        yield result.message
    for name in _names(servers.silent):
        yield f"{name}: did not answer"
    for name in _names(servers.lost):
        yield f"{name}: is lost, since it left NATS without closing"
    told = set()
    for reply in (reply for reply in result.replies if reply.ok):
        health, rooms = reply.value["health"], reply.value["rooms"]
        if not health["ready"]:
            told.add((reply.role, reply.instance))
            yield f"{reply.rank} is not ready: {health['reason']}"
        if rooms["oldest_age_s"] > _LONG_S:
            yield f"{reply.rank} has an old room: try `kvbus why {rooms['oldest']}`"
    for server in servers.answering:
        if server.reason and (server.role, server.name) not in told:
            yield f"{server.role} {server.name!r} takes no requests: {server.reason}"


def _table(headings: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, collapse_padding=True, show_edge=False)
    for heading in headings.split():
        table.add_column(heading, overflow="fold")
    return table


def _is_of(reply: control.Reply, server: Worker) -> bool:
    return reply.role == server.role and reply.instance in server.instances


def _rooms_of(ranks: list[control.Reply], outcome: str) -> str:
    """Each rank of a DP group counts each of its rooms."""
    groups: Counter[tuple[str, int]] = Counter()
    for reply in ranks:
        groups |= Counter({(reply.instance, reply.dp): reply.value["traffic"][outcome]})
    return f"{groups.total():,}" if ranks else "-"


def _both_names(name: str) -> str:
    return name if public_name(name) == name else f"{name} ({public_name(name)})"


def _names(servers: list[ServerName]) -> list[str]:
    return sorted(agent_name(each.role, each.name) for each in servers)


def _timeline(client: control.Client, text: str, timeout: float) -> control.Timeline:
    """The workers' responses have the room in their ids. The engines' ranks are asked for it."""
    digits, timeline = text.removeprefix("chat").removeprefix("cmpl-"), None
    if re.fullmatch("[0-9]{1,20}", digits) and int(digits) <= limits.ROOM_ID:
        timeline = client.why(int(digits), timeout)
        if timeline.state != "unknown":
            return timeline
    found = client.survey(control.FindRooms(text), timeout).replies
    rooms = list(dict.fromkeys(room for reply in found if reply.ok for room in reply.value))
    if len(rooms) > 1:
        typer.echo(f"That request also had rooms {', '.join(rooms[-9:-1])}.", err=True)
    if rooms:
        return client.why(int(rooms[-1]), timeout)
    if timeline is None:
        raise UsageError(
            f"{text!r} is neither a room, which is an unsigned 64-bit number, "
            "nor a recent request of SGLang or vLLM"
        )
    return timeline


def _print_whole(view: Group) -> None:
    """A name must be whole to be typed, so a narrow terminal wraps lines, and cuts nothing."""
    Console(markup=False, highlight=False, emoji=False, width=_ANY_WIDTH).print(view)


def _events(timeline: control.Timeline) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(justify="right")
    began_s = timeline.events[0].seconds_ago
    for event in timeline.events:
        table.add_row(f"+{(began_s - event.seconds_ago) * 1e3:,.1f} ms", event.rank, event.what)
    began = datetime.now() - timedelta(seconds=began_s)
    table.add_row(f"+{began_s * 1e3:,.1f} ms", "now", f"the room began at {began:%H:%M:%S}")
    return table
