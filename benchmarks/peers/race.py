"""Runs one case: every contender takes its turn in each repeat."""

from __future__ import annotations

import random
import statistics
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from benchmarks.peers.contenders import Contender, Copy, Engine, Kvbus, Stream
from benchmarks.peers.meter import Sample
from benchmarks.peers.trials import ENGINES, Choice, choose, winner
from kvbus.tools.bench.speed import Case
from kvbus.tools.local.nats_server import NatsServer
from kvbus.transport.copy import most_threads

ON_HOST = {
    "kvbus-shm": "kvbus shm, allocated pools",
    "kvbus-wrapped": "kvbus shm, wrapped memory",
    "nixl-host": "NIXL, one host",
    "memcpy-1": "memcpy, 1 thread",
    "memcpy": f"memcpy, as many threads ({most_threads()})",
    "kvbus-tcp": "kvbus tcp",
    "nixl-tcp": "NIXL, TCP",
    "mooncake-tcp": "Mooncake, TCP",
    "stream": "Plain TCP stream",
}
ON_DEVICES = {
    "kvbus-ipc": "kvbus ipc",
    "nixl-device": "NIXL, device memory",
    "nixl-layers": "NIXL, a whole layer in each fragment",
    "device-copy": "One contiguous copy",
}
LABELS = ON_HOST | ON_DEVICES

Cell = dict[str, Any]


def race(
    case: Case, names: Sequence[str], repeats: int, nats: NatsServer, earlier: dict[str, Cell]
) -> dict[str, Cell]:
    """An engine that has a cell in `earlier` keeps the winner of those trials."""
    choices = {name: _choose(name, case, earlier.get(name)) for name in names if name in ENGINES}
    samples: dict[str, list[Sample]] = {name: [] for name in names}
    with ExitStack() as stack:
        contenders = {name: _start(stack, name, case, nats, choices) for name in names}
        for repeat in range(repeats):
            _tell(f"{case.name}: repeat {repeat + 1} of {repeats}")
            # Shuffled, so that nobody always inherits the same neighbour's caches.
            for name in random.sample(list(names), len(names)):
                samples[name].append(contenders[name].sample())
    return {name: _cell(contenders[name].case, samples[name], choices.get(name)) for name in names}


def _choose(name: str, case: Case, earlier: Cell | None) -> Choice:
    if earlier:
        return winner(ENGINES[name], case, earlier["trials"])
    return choose(ENGINES[name], case, lambda news: _tell(f"{case.name}: {name} trial, {news}"))


def _start(
    stack: ExitStack, name: str, case: Case, nats: NatsServer, choices: dict[str, Choice]
) -> Contender:
    if choice := choices.get(name):
        return Engine(stack, choice.case, ENGINES[name].side, choice.settings)
    if name == "nixl-layers":  # the control: with fragments this large, only a slow path is slow
        whole = replace(case, page_size=case.tokens, prefill_tp=1)
        return Engine(stack, whole, ENGINES["nixl-device"].side, choices["nixl-device"].settings)
    if name == "device-copy":
        return Copy(
            stack, case, "DeviceCopy", source=case.prefill_device, target=case.decode_device
        )
    if name == "stream":
        return Stream(stack, case)
    if name.startswith("memcpy"):
        return Copy(stack, case, "Memcpy", threads=1 if name == "memcpy-1" else most_threads())
    transport = "shm" if name == "kvbus-wrapped" else name.removeprefix("kvbus-")
    return Kvbus(stack, case, nats, transport, wrapped=name == "kvbus-wrapped")


def _cell(case: Case, samples: list[Sample], choice: Choice | None) -> Cell:
    gigabytes = case.kv_bytes / 1e9
    return {
        "tokens": case.tokens,
        "piece_bytes": case.fragment_bytes,
        "gb_per_s": gigabytes / statistics.median(sample["seconds"] for sample in samples),
        "cpu_s_per_gb": statistics.median(sample["cpu_s"] for sample in samples) / gigabytes,
        "each_gb_per_s": [gigabytes / sample["seconds"] for sample in samples],
        **({"settings": choice.settings, "trials": choice.trials} if choice else {}),
    }


def _tell(news: str) -> None:
    print(news, file=sys.stderr)
