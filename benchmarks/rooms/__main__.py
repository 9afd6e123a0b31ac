"""Runs each measure in turns with its yardstick, and prints their ratio."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import os
import random
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any, NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table

import kvbus
from benchmarks.rooms import overlap
from benchmarks.rooms.sides import STEP_S
from kvbus.tools.local import nats_binary
from kvbus.tools.local.child import Child
from kvbus.tools.local.nats_server import NatsServer

SHM_AND_TCP = {"shm": {"transports": ["shm"]}, "tcp": {"transports": ["tcp"]}}
IN_FLIGHT = 256
WAITING = 1000
ROLES = ("prefill", "decode")

Manners = tuple[str, str]  # of prefill's scheduler, and of decode's
CALM = ("wait", "wait")

rooms = itertools.count(1)


class Row(NamedTuple):
    """One line of the report."""

    measure: str
    figures: str
    ratio: float


@contextlib.contextmanager
def pair(url: str, layers: int, pages: int, variants: dict[str, Any]) -> Iterator[list[Child]]:
    """Both sides, after a room on each variant that has touched every page."""
    variants = {name: {**options, "nats": url} for name, options in variants.items()}
    shape = {"layers": layers, "pages": pages, "variants": variants}
    with contextlib.ExitStack() as stack:
        sides = [
            stack.enter_context(Child(role, "benchmarks.rooms.sides:Side", {"role": role, **shape}))
            for role in ROLES
        ]
        for side in sides:
            side.ready()
        for variant in variants:
            hand_off(sides, variant, 16 * pages)
        yield sides


@contextlib.contextmanager
def bare_nats(url: str) -> Iterator[Child]:
    kind = "benchmarks.rooms.bare:Bare"
    with Child("echo", kind, {"url": url}) as echo, Child("asker", kind, {"url": url}) as asker:
        echo.ready()
        echo.begin("echo")
        asker.ready()
        asker.call("round_trip", 0.5)
        yield asker


def both(sides: list[Child], *call: Any) -> list[Any]:
    for side in sides:
        side.begin(*call)
    return [side.result() for side in sides]


def hand_off(
    sides: list[Child], variant: str, tokens: int, manners: Manners = CALM, last: int = 1
) -> Any:
    """The figures of the side that gives its pages last: by default, decode."""
    room = next(rooms)
    both(sides, "open", variant, [(room, tokens)])
    sides[1 - last].call("give", room)
    sides[1 - last].begin("run", room, manners[1 - last], None)
    figures = sides[last].call("run", room, manners[last], random.uniform(0.01, 0.02))
    sides[1 - last].result()
    both(sides, "verify")
    return figures


def latency(url: str) -> Iterator[Row]:
    busy = {"decode's": ("wait", "spin"), "prefill's": ("spin", "wait"), "each": ("spin", "spin")}
    kinds = [("shm", CALM), ("tcp", CALM), *(("shm", manners) for manners in busy.values())]
    with pair(url, 32, 64, SHM_AND_TCP) as sides, bare_nats(url) as bare:
        trips, runs = [], {kind: [] for kind in kinds}
        for _ in range(60):
            trips.append(bare.call("round_trip", random.uniform(0.01, 0.02)))
            for (variant, manners), figures in runs.items():
                figures.append(hand_off(sides, variant, 16, manners))
    took_s = {kind: median(run["seconds"] for run in runs[kind]) for kind in kinds}
    allowed_s = {}
    for variant in SHM_AND_TCP:
        copy_s, trip_s = median(run["wire_s"] for run in runs[variant, CALM]), median(trips)
        allowed_s[variant] = 2 * trip_s + copy_s
        measure = f"Latency on {variant}, over two round trips and its copy"
        figures = f"{ms(took_s[variant, CALM])}; round trip {ms(trip_s)}, copy {ms(copy_s)}"
        yield Row(measure, figures, took_s[variant, CALM] / allowed_s[variant])
    for whose, manners in busy.items():
        steps = (took_s["shm", manners] - allowed_s["shm"]) / STEP_S
        measure = f"Steps beyond that on shm, with {whose} scheduler busy"
        yield Row(measure, ms(took_s["shm", manners]), steps)


def rate(url: str) -> Iterator[Row]:
    count = 16 * IN_FLIGHT
    with pair(url, 1, IN_FLIGHT, SHM_AND_TCP) as sides, bare_nats(url) as bare:
        requests, rates = [], {variant: [] for variant in SHM_AND_TCP}
        for _ in range(5):
            requests.append(bare.call("rate", 4 * count, IN_FLIGHT))
            for variant, seen in rates.items():
                seen.append(both(sides, "flood", variant, next(rooms) << 32, count, IN_FLIGHT)[1])
    for variant, seen in rates.items():
        figures = f"{median(seen):,.0f} rooms, {median(requests):,.0f} requests"
        ratio = median(seen) / median(requests)
        yield Row(f"Rooms a second on {variant}, over bare requests", figures, ratio)


def share(url: str) -> Iterator[Row]:
    with pair(url, 32, 256, {"shm": {}}) as sides:
        for manner, does in (("sleep", "sleeps"), ("spin", "is busy")):
            runs = [hand_off(sides, "shm", 2048, (manner, "wait"), last=0) for _ in range(11)]
            inside_s, total_s = (
                median(run[key] for run in runs) for key in ("inside_s", "seconds")
            )
            measure = f"Share of case A in `send` and `poll`, if the scheduler {does}"
            yield Row(measure, f"{ms(inside_s)} of {ms(total_s)}", inside_s / total_s)
        yield Row("Share of a core for an idle, paired manager", "", max(both(sides, "idle", 5)))


@contextlib.contextmanager
def hosts(url: str) -> Iterator[list[Child]]:
    kind = "benchmarks.rooms.host:Host"
    with contextlib.ExitStack() as stack:
        sides = [
            stack.enter_context(Child(role, kind, {"role": role, "url": url, "rooms": WAITING}))
            for role in ROLES
        ]
        for side in sides:
            side.ready()
        yield sides


def polling(url: str) -> Iterator[Row]:
    with hosts(url) as sides:
        for side, state in itertools.product(sides, ("WaitingForInput", "Transferring")):
            both(sides, "open", next(rooms) << 32, 1)
            if state == "Transferring":
                both(sides, "begin")
            elif side.name == "prefill":  # a sender is Bootstrapping until it has decode's pages
                sides[1].call("begin")
            side.call("reach", state)
            runs = [
                [side.call("step_beside_a_busy_thread", polls) for polls in (True, False)]
                for _ in range(7)
            ]
            both(sides, "finish")
            yield slowdown(
                f"A step of {side.name} that polls a {state} room, by a busy thread", runs
            )


def waiting(url: str) -> Iterator[Row]:
    kinds = {True: "that calls `completed`", False: "that never calls kvbus"}
    with hosts(url) as sides:
        for side in sides:
            runs = {polls: [] for polls in kinds}
            for _ in range(7):
                alone = {polls: side.call("step", polls) for polls in kinds}
                both(sides, "open", next(rooms) << 32, WAITING)
                for each in sides:
                    each.call("give", each is side)
                side.call("reach", "WaitingForInput")
                for polls in kinds:
                    runs[polls].append([side.call("step", polls), alone[polls]])
                side.call("check_held")
                both(sides, "finish")
            for polls, kind in kinds.items():
                measure = f"A step of {side.name} {kind}, with {WAITING:,} rooms awaiting `ready`"
                yield slowdown(measure, runs[polls])


def slowdown(measure: str, runs: list[list[list[float]]]) -> Row:
    """Each run has a step's wall and CPU time with kvbus's work, and then without it."""
    (with_s, _), (without_s, _) = (
        map(median, zip(*each, strict=True)) for each in zip(*runs, strict=True)
    )
    wall, cpu = (median(one[clock] / other[clock] for one, other in runs) for clock in (0, 1))
    figures = f"{ms(with_s)} against {ms(without_s)}; {cpu:.2f} times the CPU"
    return Row(f"{measure}, over one without", figures, wall)


def fairness(url: str) -> Iterator[Row]:
    with pair(url, 32, 1025, SHM_AND_TCP) as sides:
        for variant in SHM_AND_TCP:
            runs = []
            for _ in range(5):
                large, small = next(rooms), next(rooms)
                both(sides, "open", variant, [(large, 16384), (small, 16)])
                for room in (large, small):
                    sides[0].call("give", room)
                runs.append(sides[1].call("behind", large, small, random.uniform(0.01, 0.03)))
                both(sides, "verify")
            small_s, large_s = (median(run[key] for run in runs) for key in ("small_s", "large_s"))
            measure = f"A small room's time behind 2 GiB on {variant}, over the large one's"
            yield Row(measure, f"{ms(small_s)} of {ms(large_s)}", small_s / large_s)


def integrity(url: str) -> Iterator[Row]:
    variants = {
        "plain": {"transports": ["tcp"]},
        "summed": {"transports": ["tcp"], "checksum": True},
    }
    with pair(url, 32, 256, variants) as sides:
        runs = [[hand_off(sides, name, 2048)["seconds"] for name in variants] for _ in range(11)]
    plain_s, summed_s = map(median, zip(*runs, strict=True))
    figures = f"{ms(summed_s)} against {ms(plain_s)}"
    yield Row("Share of tcp throughput that the checksum costs", figures, 1 - plain_s / summed_s)


def layerwise(url: str) -> Iterator[Row]:
    os.environ["OMP_NUM_THREADS"] = "1"  # the other core is the link's
    options = {"nats": url, "transports": ["tcp"]}
    arguments = {"options": {**options, "chunk_tokens": 1024}}
    with Child("paced", "benchmarks.rooms.overlap:PacedPrefill", arguments) as prefill:
        prefill.ready()
        layout = kvbus.KVLayout.attention(**prefill.call("layout"))
        pool = kvbus.KVPool.allocate(layout, pages=64, aux_bytes=kvbus.FirstToken.nbytes())
        with kvbus.KVManager("decode", "decode", pool, **options) as manager:

            def run() -> Any:
                room = next(rooms)
                receiver = overlap.receive(
                    manager, room, prefill.call("timed", room, "word " * 480)
                )
                [figures] = prefill.items()
                if receiver.wait() is not kvbus.KVPoll.Success:
                    receiver.failure_exception()
                return figures

            free = [run() for _ in range(4)][1:]
            transfer_s = median(figures["compute_s"] for figures in free)
            prefill.call("pace", int(free[0]["bytes"] / transfer_s))
            left_s = median(run()["handoff_s"] for _ in range(5))
    measure = "Wait after the last layer on a link as slow as the compute, over the transfer"
    yield Row(measure, f"{ms(left_s)} of {ms(transfer_s)}", left_s / transfer_s)


def ms(seconds: float) -> str:
    return f"{seconds * 1e3:.2f} ms"


MEASURES: dict[str, Callable[[str], Iterator[Row]]] = {
    measure.__name__: measure
    for measure in (latency, rate, share, polling, waiting, fairness, integrity, layerwise)
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks/run rooms", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MEASURES, default=list(MEASURES))
    table = Table("Measure", "Medians", "Result", box=box.MARKDOWN)
    names = parser.parse_args().only
    with NatsServer(nats_binary.find(print)) as server:
        for row in (row for name in names for row in MEASURES[name](server.url)):
            table.add_row(row.measure, row.figures, f"{row.ratio:.3g}")
    Console(markup=False, width=180).print(table)


if __name__ == "__main__":
    main()
