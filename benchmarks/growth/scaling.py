"""Time and memory for each unit, at one size and at ten times that size."""

from __future__ import annotations

import statistics
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from dataclasses import replace

from benchmarks import markdown_table
from benchmarks.growth.fleet import Cost, Fleet, Load
from kvbus.tools.local.nats_server import NatsServer

_FACTOR = 10
_MIB = 1 << 20
_TIMES = 3  # a Cost has this many, and then its sizes
# Linux's counters and the allocators' arenas blur anything smaller.
_LEAST_BYTES = 256 << 10

# Pages of one token make the longest page lists.
_LONG_ROOM = Load(layers=4, kv_heads=8, page_size=1, tokens=2048)
_ROWS = {
    "Tokens, shm direct": ("tokens", replace(_LONG_ROOM, transport="shm")),
    "Tokens, shm ring": ("tokens", replace(_LONG_ROOM, transport="shm", wrapped=True)),
    "Tokens, tcp": ("tokens", _LONG_ROOM),
    "Rooms in flight, shm": ("rooms", Load(transport="shm", rooms=100)),
    "Decode peers of one prefill, tcp": ("decodes", Load(rooms=8, decodes=3)),
    "Prefill peers of one decode, tcp": ("prefills", Load(rooms=8, prefills=3)),
}
AXES = tuple(dict.fromkeys(field for field, _ in _ROWS.values()))


def paragraphs(nats: NatsServer, repeats: int, axes: Collection[str]) -> Iterator[str]:
    growth, bounds = [], []
    for name, (field, load) in _ROWS.items():
        if field not in axes:
            continue
        units = getattr(load, field)
        small, large = _costs(nats, [load, replace(load, **{field: _FACTOR * units})], repeats)
        ratios = [after / before / _FACTOR for before, after in zip(small, large, strict=True)]
        shown = zip(_shown(small), _shown(large), ratios, strict=True)
        cells = [f"{before} to {after}: {ratio:.2f}x" for before, after, ratio in shown]
        span = f"{units} to {_FACTOR * units}"
        growth.append([name, span, *cells])
        if field == "tokens":
            most = max(large.prefill_bytes, large.decode_bytes)
            room_bytes = _FACTOR * units * 2 * load.layers * load.kv_heads * 256
            sizes = [f"{nbytes / _MIB:.2f}" for nbytes in (room_bytes, most)]
            bounds.append([name, *sizes])
    columns = ["Round, ms", "Prefill CPU, ms", "Decode CPU, ms", "Prefill, MiB", "Decode, MiB"]
    yield markdown_table(["Growing", "Units", *columns], growth)
    yield (
        f"Medians of {repeats} rounds, and then the ratio for each unit. Memory is a process's "
        "peak private memory over that of one idle, paired rank with its pools, and counts as at "
        f"least {_LEAST_BYTES / _MIB} MiB. The many peers share one process."
    )
    if bounds:
        yield markdown_table(["One room", "Its size, MiB", "Private memory, MiB"], bounds)


def _costs(nats: NatsServer, loads: list[Load], repeats: int) -> list[Cost]:
    with ExitStack() as stack:
        fleets = [Fleet(stack, load, nats) for load in loads]
        rounds = [[fleet.round() for fleet in fleets] for _ in range(repeats)]
    return [_median(costs) for costs in zip(*rounds, strict=True)]


def _median(costs: tuple[Cost, ...]) -> Cost:
    medians = [statistics.median(each) for each in zip(*costs, strict=True)]
    return Cost(*medians[:_TIMES], *(max(nbytes, _LEAST_BYTES) for nbytes in medians[_TIMES:]))


def _shown(cost: Cost) -> list[str]:
    times = [f"{1000 * seconds:.1f}" for seconds in cost[:_TIMES]]
    return times + [f"{nbytes / _MIB:.2f}" for nbytes in cost[_TIMES:]]
