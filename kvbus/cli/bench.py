"""`kvbus bench`."""

from __future__ import annotations

import dataclasses
import functools
import json
import random
from typing import Annotated, Any

import typer
from rich import box
from rich.progress import Progress
from rich.table import Table

from kvbus.cli import common
from kvbus.cli.common import Json, NatsServerPath, notes, out, size
from kvbus.config.settings import Settings
from kvbus.errors import KVBusError, UsageError
from kvbus.layout.memory import in_host_memory
from kvbus.services import devices
from kvbus.tools.bench import speed
from kvbus.tools.bench.chaos import Soak
from kvbus.transport import copy, registry


def _count(meaning: str) -> Any:
    return typer.Option(min=1, help=meaning)


@common.with_flags(Settings)
def bench(
    *,
    case: Annotated[
        str, typer.Option(help="A: pages of 16. B: pages of 1. C: TP4 to TP1. Join with commas.")
    ] = "A",
    prefill_tp: Annotated[int | None, _count("Prefill's TP size.")] = None,
    decode_tp: Annotated[int | None, _count("Decode's TP size.")] = None,
    page_size: Annotated[int | None, _count("Tokens a page.")] = None,
    tokens: Annotated[int | None, _count("Tokens a room. Default: 2048.")] = None,
    layers: Annotated[int | None, _count("Layers. Default: 32.")] = None,
    kv_heads: Annotated[int | None, _count("KV heads. Default: 8.")] = None,
    wrapped: Annotated[
        bool, typer.Option("--wrapped", help="Use private memory in place of allocated pools.")
    ] = False,
    device: Annotated[
        str,
        typer.Option(
            envvar="KVBUS_DEVICE",
            help="Where the pools are: cpu, cuda or cuda:N; or two, like cuda:0,cuda:1.",
        ),
    ] = devices.HOST,
    repeats: Annotated[int, _count("Timed rooms for each transport.")] = 9,
    chaos: Annotated[
        bool,
        typer.Option("--chaos", help="Soak under kills, stops, aborts, GIL holds and bus outages."),
    ] = False,
    rooms: Annotated[int, _count("Rooms in the soak.")] = 10_000,
    seed: Annotated[int | None, typer.Option(help="For the soak's choices.")] = None,
    as_json: Json = False,
    nats_server: NatsServerPath = None,
    options: dict[str, Any],
) -> None:
    """Time hand-offs between two processes, with every byte verified. Needs no model."""
    transports = common.checked(options).transports
    pair = devices.parse_pair("--device", device)
    devices.check(*pair)
    if chaos:
        if options.keys() - {"transports"}:
            raise UsageError(
                "--chaos runs its own bus and sets its own options, bar --transport and --device"
            )
        seed = random.randrange(1 << 32) if seed is None else seed
        _soak(Soak(common.find_server(nats_server), transports, seed, *pair), rooms, as_json)
        return
    shape: dict[str, Any] = {"prefill_tp": prefill_tp, "decode_tp": decode_tp}
    shape |= {"tokens": tokens, "layers": layers, "kv_heads": kv_heads, "page_size": page_size}
    shape |= {"wrapped": wrapped, "prefill_device": pair[0], "decode_device": pair[1]}
    cases = [_case(name, shape) for name in case.split(",")]
    timed = transports or (*(() if devices.HOST in pair else (None,)), *registry.BUILT_IN)
    with common.on_a_bus(options, nats_server) as options, _progress() as progress:
        task = progress.add_task("Timing", total=len(cases) * len(timed) * (repeats + 1))
        tick = functools.partial(progress.advance, task)
        rows = [r for c in cases for r in speed.measure(c, timed, repeats, options, tick)]
    if as_json:
        typer.echo(json.dumps({"native_loop": copy.NATIVE, "results": rows}, indent=2))
    else:
        _print_speeds(rows)


def _case(name: str, shape: dict[str, Any]) -> speed.Case:
    if (base := speed.CASES.get(name.strip().upper())) is None:
        raise UsageError(f"unknown case {name!r}; choose from {', '.join(speed.CASES)}")
    case = dataclasses.replace(base, **{key: value for key, value in shape.items() if value})
    case.check_fits()
    memory = {key: getattr(base, key) for key in ("wrapped", "prefill_device", "decode_device")}
    same = dataclasses.replace(case, **memory) == base
    return case if same else dataclasses.replace(case, name=f"{base.name}*")


def _progress() -> Progress:
    # Redrawn seldom, so that it takes little from what is being timed.
    return Progress(
        console=notes, transient=True, refresh_per_second=2, disable=not notes.is_terminal
    )


def _print_speeds(rows: list[dict[str, Any]]) -> None:
    table = Table("case", "TP", "fragment", "over", box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0))
    for heading in ("ms", "GB/s", "memcpy", "ratio", "TCP stream", "ratio"):
        table.add_column(heading, justify="right")
    for row in rows:
        figures: tuple[str, ...] = ("gb_per_s", "memcpy_gb_per_s", "over_memcpy")
        figures += ("tcp_stream_gb_per_s", "over_tcp_stream")
        table.add_row(
            row["name"],
            f"{row['prefill_tp']} to {row['decode_tp']}",
            size(row["piece_bytes"]),
            row["transport"],
            f"{row['seconds'] * 1e3:.1f}",
            *(f"{row[key]:.2f}" for key in figures),
        )
    out.print(table)
    source, target = rows[0]["prefill_device"], rows[0]["decode_device"]
    where = f"on the {'native' if copy.NATIVE else 'NumPy'} loop"
    where = where if source == target == devices.HOST else f"with pages from {source} to {target}"
    copier = "one thread" if in_host_memory(target) else f"within {target}"
    out.print(
        f"Medians of {rows[0]['repeats']} rooms of {size(rows[0]['bytes'])}, from receiver.init to "
        f"Success, {where}. Every byte was verified. "
        f"memcpy ({copier}) and the plain TCP stream are in GB/s, from the same run."
    )


def _soak(soak: Soak, rooms: int, as_json: bool) -> None:
    with _progress() as progress:
        task = progress.add_task("Soaking", total=rooms)
        report = soak.run(rooms, functools.partial(progress.advance, task))
    if as_json:
        typer.echo(json.dumps(report, indent=2))
    else:
        table = Table.grid(padding=(0, 2))
        table.add_column(style="bold")
        table.add_row("rooms", f"{report['rooms']:,} in {report['seconds']:.0f} s")
        table.add_row("seed", str(report["seed"]))
        for key in ("faults", "outcomes", "kinds", "transports"):
            table.add_row(key, ", ".join(f"{n:,} {what}" for what, n in report[key].items()))
        for name, usage in report["usage"].items():
            table.add_row(name, ", ".join(f"{key} {a} to {b}" for key, (a, b) in usage.items()))
        out.print(table)
    if report["problems"]:
        raise KVBusError(f"the soak found {'; '.join(report['problems'])}")
    if not as_json:
        out.print("No corrupt page, no hung room, and no growth.", style="green")
