"""`kvbus doctor`."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

import typer
from rich.table import Table

from kvbus.cli.common import Json, checked, out, size, with_flags
from kvbus.config.settings import Settings
from kvbus.errors import KVBusError, UsageError, printable
from kvbus.integrations import installed
from kvbus.manager import startup
from kvbus.services import devices
from kvbus.tools.local.child import Child
from kvbus.transport import copy, registry
from kvbus.transport.engines import devices as rdma

_TRIAL_S = 120.0
_ENGINE_S = 600.0  # an engine's first import compiles thousands of files
_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd")


class Finding(NamedTuple):
    check: str
    ok: bool
    detail: str
    needed: bool = False


@with_flags(Settings)
def doctor(
    *,
    device: Annotated[
        str | None,
        typer.Option(
            envvar="KVBUS_DEVICE",
            help="Where the pools lie: cpu, cuda:N, or prefill's and decode's, like cuda:0,cuda:1."
            " Default: the first GPU, if there is one.",
        ),
    ] = None,
    engine: Annotated[
        str | None,
        typer.Option(
            help="The inference engine that must fit its adapter: sglang or vllm."
            " Default: report on those that are installed.",
        ),
    ] = None,
    as_json: Json = False,
    options: dict[str, Any],
) -> None:
    """Check the bus, the copy loop, the GPU's kernel, each transport, RDMA, and SGLang or vLLM.

    Exits non-zero if the bus, or a device, transport or engine that was named, can't be used.
    """
    settings = checked(options)
    named = devices.parse_pair("--device", device) if device else None
    if engine is not None and (engine := engine.strip().lower()) not in installed.ENGINES:
        raise UsageError(f"--engine must be {' or '.join(installed.ENGINES)}, not {engine!r}")
    findings = [*_examine_host(settings), *_examine_paths(settings, named, options)]
    findings += _examine_engines(engine)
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


def _examine_host(settings: Settings) -> Iterator[Finding]:
    try:
        startup.check_bus(settings)
        yield Finding("bus", True, f"reached {settings.access()}", needed=True)
    except KVBusError as error:
        yield Finding("bus", False, f"{error}; start nats-server, or set --nats", needed=True)
    slow = "not built, so NumPy does the copying; install a C compiler, and kvbus again"
    yield Finding("native loop", copy.NATIVE, "active" if copy.NATIVE else slow)

    nics = rdma.rdma_devices()
    listed = ", ".join(f"{name} ({'active' if up else 'down'})" for name, up in nics.items())
    yield Finding("RDMA devices", any(nics.values()), listed or "none in /sys/class/infiniband")
    if (limit := rdma.lockable_bytes()) is None:
        yield Finding("locked memory", True, "unlimited")
    else:
        advice = "RDMA pins whole pools, so run with `ulimit -l unlimited`"
        yield Finding("locked memory", False, f"{size(limit)}; {advice}")


def _examine_paths(
    settings: Settings, named: tuple[str, str] | None, options: dict[str, Any]
) -> Iterator[Finding]:
    """The transports are tried on the device, or in host memory if that can't be used."""
    unasked = "cuda:0" if any(map(os.path.exists, _GPU_DRIVERS)) else devices.HOST
    pair = named or (unasked, unasked)
    for device in sorted(set(pair) - {devices.HOST}):
        trouble = _try((device, device), options)
        yield Finding(f"device {device}", trouble is None, trouble or "usable", bool(named))
        if trouble:
            pair = devices.HOST, devices.HOST
            continue
        trouble = _try((device, device), options, "check_kernel")
        yield Finding(f"kernel on {device}", trouble is None, trouble or "passes its self-check")

    for name in settings.transports or registry.names():
        trouble = _try(pair, options, "link_to_itself", name)
        needed = name in settings.transports
        yield Finding(f"transport {name}", trouble is None, trouble or "usable", needed)


def _examine_engines(named: str | None) -> Iterator[Finding]:
    for name in [named] if named else filter(installed.is_installed, installed.ENGINES):
        with Child(
            name, "kvbus.integrations.installed:Engine", {"name": name}, quiet=True
        ) as child:
            try:
                child.result(_TRIAL_S)
                child.begin("check")
                ok, detail = True, f"{child.result(_ENGINE_S)} has all that the adapter relies on"
            except KVBusError as error:
                ok, detail = False, str(error)
        yield Finding(f"engine {name}", ok, detail, needed=bool(named))


def _try(pair: tuple[str, str], options: dict[str, Any], *call: str) -> str | None:
    """In a process of its own, because an engine's library or a kernel may crash or print."""
    arguments = {"devices": pair, "options": options}
    with Child("trial", "kvbus.tools.trial:Trial", arguments, quiet=True) as child:
        try:
            child.result(_TRIAL_S)
            if call:
                child.begin(*call)
                child.result(_TRIAL_S)
        except KVBusError as error:
            return str(error)
    return None
