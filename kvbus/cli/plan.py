"""`kvbus plan`."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate
from typing import Annotated, Any

import typer
from rich import box
from rich.table import Table

import kvbus
from kvbus.cli.common import Json, out, size
from kvbus.layout import compat, planner
from kvbus.layout.model import heads_of, layers_of
from kvbus.layout.moves import Sections
from kvbus.layout.spec import PoolSpec, Seat

_WORDS = ("dtype", "model", "stages")
_NUMBERS = ("tp", "pp", "layers", "kv_heads", "head_dim", "latent_dim", "page_size", "draft_layers")
_DEFAULTS = {"layers": 32, "kv_heads": 8, "head_dim": 128, "dtype": "bfloat16", "page_size": 16}


def plan(
    prefill: Annotated[str, typer.Option(help="Prefill's shape, such as tp=4,pp=2.")] = "",
    decode: Annotated[str, typer.Option(help="Decode's shape, such as tp=2,page_size=64.")] = "",
    layout: Annotated[str, typer.Option(help="What both sides share, such as layers=80.")] = "",
    as_json: Json = False,
) -> None:
    """Print who would send what to whom, or why two layouts can't pair. Needs no server.

    Each shape is a list of key=value. The keys are tp, pp, stages (layers in each PP stage, such
    as 7+8), layers, kv_heads, head_dim, latent_dim (for MLA), dtype, page_size, draft_layers and
    model. The defaults are layers=32,kv_heads=8,head_dim=128,dtype=bfloat16,page_size=16.
    """
    sources, targets = (_pools({**_parse(layout), **_parse(side)}) for side in (prefill, decode))
    try:
        rows = [row for target in targets.values() for row in _rows(sources, target)]
        stages = {pp: pool.layer_range for (pp, _), pool in targets.items()}
        compat.check_layer_coverage("decode", targets[0, 0].layers, stages.values())
    except kvbus.TransferError as error:
        raise kvbus.KVBusError(f"these layouts can't pair: {error}") from None
    busy = {row["prefill"] for row in rows}
    idle = [name for pool in sources.values() if (name := _name(pool)) not in busy]
    if as_json:
        typer.echo(json.dumps({"routes": rows, "idle": idle}, indent=2))
        return
    table = Table("prefill", "decode", "layers", "heads", "kinds", "a token", box=box.SIMPLE_HEAD)
    for *words, bytes_per_token in (row.values() for row in rows):
        table.add_row(*words, size(bytes_per_token))
    out.print(table)
    out.print(f"{size(sum(row['bytes_per_token'] for row in rows))} a token in all.")
    if idle:
        out.print(f"Idle on prefill: {', '.join(idle)}.")


def _parse(text: str) -> dict[str, Any]:
    shape: dict[str, Any] = {}
    for pair in re.findall(r"[^,\s]+", re.sub(r"\s*=\s*", "=", text)):
        key, _, value = pair.partition("=")
        if key not in _WORDS + _NUMBERS:
            raise kvbus.UsageError(
                f"unknown key {key!r}; choose from {', '.join(_NUMBERS + _WORDS)}"
            )
        pattern = (
            r"\d{1,9}(\+\d{1,9})*" if key == "stages" else ".+" if key in _WORDS else r"\d{1,9}"
        )
        if not re.fullmatch(pattern, value):
            raise kvbus.UsageError(f"{value!r} is not a value for {key}")
        shape[key] = value if key in _WORDS else int(value)
    return shape


def _pools(given: dict[str, Any]) -> dict[Seat, PoolSpec]:
    shape = {**_DEFAULTS, **given}
    counts = [int(count) for count in shape.pop("stages", "").split("+") if count]
    tp_size, pp_size = shape.pop("tp", 1), shape.pop("pp", len(counts) or 1)
    if counts and len(counts) != pp_size:
        raise kvbus.UsageError(f"stages lists {len(counts)} stages, but pp is {pp_size}")
    if "latent_dim" in shape:
        del shape["kv_heads"], shape["head_dim"]
    layout = (kvbus.KVLayout.mla if "latent_dim" in shape else kvbus.KVLayout.attention)(**shape)
    kvbus.Rank(tp_size=tp_size, pp_size=pp_size)  # checks the sizes
    ends, pools = list(accumulate(counts)), {}
    for pp in range(pp_size):
        layers = range(ends[pp] - counts[pp], ends[pp]) if counts else None
        for tp in range(tp_size):
            rank = kvbus.Rank(tp=tp, tp_size=tp_size, pp=pp, pp_size=pp_size, layers=layers)
            pools[pp, tp] = _spec(layout, rank)
    return pools


def _spec(layout: kvbus.KVLayout, rank: kvbus.Rank) -> PoolSpec:
    """A pool's spec, over an address that is never read."""
    shape = (1, layout.page_size, len(heads_of(layout.kv_heads, rank)), layout.head_dim)
    buffers = [
        kvbus.Buffer.from_address(1, shape, layout.dtype, kind, layer)
        for kind in layout.kinds
        for layer in layers_of(layout, rank)
    ]
    return kvbus.KVPool.wrap(layout, rank, kv=buffers).spec


def _rows(sources: dict[Seat, PoolSpec], target: PoolSpec) -> Iterator[dict[str, Any]]:
    for seat, routes in planner.plan(sources, target).items():
        if not routes:
            continue
        held: dict[str, set[Any]] = defaultdict(set)
        for route in routes:
            buffer = target.buffers[route.target]
            held["layers"].add(buffer.layer)
            held["heads"].update(buffer.head_range[route.target_head :][: route.heads])
            held["kinds"].add(buffer.kind)
        yield {
            "prefill": _name(sources[seat]),
            "decode": _name(target),
            "layers": compat.spans(held["layers"]),
            "heads": compat.spans(held["heads"]),
            "kinds": ", ".join(sorted(held["kinds"])),
            "bytes_per_token": sum(
                s.offsets[-1] for s in Sections(sources[seat], target, routes).all
            ),
        }


def _name(pool: PoolSpec) -> str:
    return pool.position.name_seat(pool.position.seat)
