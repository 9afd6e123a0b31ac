"""`kvbus doctor`."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import typer
from rich.table import Table

from kvbus.apps.local.child import Child
from kvbus.cli.common import Json, checked, out, size, with_flags
from kvbus.errors import KVBusError, printable
from kvbus.services import startup
from kvbus.services.settings import Settings
from kvbus.transport import copy, registry
from kvbus.transport.engines import devices

_TRIAL_S = 120.0


class Finding(NamedTuple):
    check: str
    ok: bool
    detail: str
    needed: bool = False


@with_flags(Settings)
def doctor(*, as_json: Json = False, options: dict[str, Any]) -> None:
    """Check the bus, the copy loop, each transport and the host's RDMA set-up.

    Exits non-zero if the bus, or a transport named with --transport, can't be used.
    """
    findings = list(_examine(checked(options), options))
    if as_json:
        typer.echo(json.dumps([finding._asdict() for finding in findings], indent=2))
    else:
        table = Table.grid(padding=(0, 2))
        for check, ok, detail, needed in findings:
            style = "green" if ok else "red" if needed else "yellow"
            table.add_row("ok" if ok else "no", check, printable(detail), style=style)
        out.print(table)
    if failed := [finding.check for finding in findings if finding.needed and not finding.ok]:
        raise KVBusError(f"this can't be used: {', '.join(failed)}")


def _examine(settings: Settings, options: dict[str, Any]) -> Iterator[Finding]:
    try:
        startup.check_bus(settings)
        yield Finding("bus", True, f"reached {settings.access()}", needed=True)
    except KVBusError as error:
        yield Finding("bus", False, f"{error}; start nats-server, or set --nats", needed=True)
    slow = "not built, so NumPy does the copying; install a C compiler, and kvbus again"
    yield Finding("native loop", copy.NATIVE, "active" if copy.NATIVE else slow)

    nics = devices.rdma_devices()
    listed = ", ".join(f"{name} ({'active' if up else 'down'})" for name, up in nics.items())
    yield Finding("RDMA devices", any(nics.values()), listed or "none in /sys/class/infiniband")
    if (limit := devices.lockable_bytes()) is None:
        yield Finding("locked memory", True, "unlimited")
    else:
        advice = "RDMA pins whole pools, so run with `ulimit -l unlimited`"
        yield Finding("locked memory", False, f"{size(limit)}; {advice}")

    for name in settings.transports or registry.names():
        trouble = _try(name, options)
        needed = name in settings.transports
        yield Finding(f"transport {name}", trouble is None, trouble or "usable", needed)


def _try(name: str, options: dict[str, Any]) -> str | None:
    """In a process of its own, because an engine's library may crash or print."""
    with Child(name, "kvbus.apps.trial:Trial", {}, quiet=True) as child:
        try:
            child.ready()
            child.begin("link_to_itself", name, options)
            child.result(_TRIAL_S)
        except KVBusError as error:
            return str(error)
    return None
