"""Measures how time, memory and bus traffic grow, and works out what one NATS server carries."""

from __future__ import annotations

import argparse
import asyncio
import sys
from collections.abc import Iterator

from benchmarks.growth import capacity, census, scaling, scrape, server_cost
from kvbus import KVBusError
from kvbus.tools.local.nats_binary import find
from kvbus.tools.local.nats_server import NatsServer

_PARTS = (*scaling.AXES, "bus", "mesh", "scrape")


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks/run growth", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=_PARTS, default=_PARTS)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--ranks", type=int, default=1024, help="of the large simulated cluster")
    parser.add_argument("--mesh-ranks", type=int, default=128, help="of the large full mesh")
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats must be positive")
    if any(
        ranks < 1 or ranks % census.FEWEST_RANKS for ranks in (options.ranks, options.mesh_ranks)
    ):
        parser.error(f"--ranks and --mesh-ranks must be multiples of {census.FEWEST_RANKS}")
    with NatsServer(find(lambda news: print(news, file=sys.stderr))) as nats:
        for paragraph in _paragraphs(options, nats):
            print(paragraph, end="\n\n", flush=True)


def _paragraphs(options: argparse.Namespace, nats: NatsServer) -> Iterator[str]:
    if set(options.only) & set(scaling.AXES):
        yield from scaling.paragraphs(nats, options.repeats, options.only)
    if "bus" in options.only:
        few, many = census.take(census.FEWEST_RANKS), census.take(options.ranks)
        yield capacity.counts(few, many)
        yield from capacity.paragraphs(many, asyncio.run(server_cost.measure(nats)))
    if "mesh" in options.only:
        yield capacity.idle_meshes(
            *map(census.idle_mesh, (census.FEWEST_RANKS, options.mesh_ranks))
        )
    if "scrape" in options.only:
        yield from scrape.paragraphs(options.repeats)


if __name__ == "__main__":
    try:
        main()
    except KVBusError as error:
        sys.exit(f"growth: {error}")
