"""A prefill process and a decode process under one load, and what a round of it costs."""

from __future__ import annotations

import itertools
import secrets
import time
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import kvbus
from benchmarks import cpu_seconds
from kvbus.tools.local.child import Child
from kvbus.tools.local.nats_server import NatsServer


@dataclass(frozen=True)
class Load:
    transport: str = "tcp"
    wrapped: bool = False
    layers: int = 1
    kv_heads: int = 1
    page_size: int = 16
    tokens: int = 16
    rooms: int = 1  # in flight between each prefill and each decode instance
    prefills: int = 1
    decodes: int = 1

    @property
    def layout(self) -> dict[str, Any]:
        shape = {"layers": self.layers, "kv_heads": self.kv_heads, "page_size": self.page_size}
        return {**shape, "head_dim": 128, "dtype": "bfloat16"}


class Cost(NamedTuple):
    seconds: float
    prefill_cpu_s: float
    decode_cpu_s: float
    prefill_bytes: int  # peak private memory, over that of one idle and paired rank
    decode_bytes: int


class Fleet:
    """Its processes end with `stack`."""

    def __init__(self, stack: ExitStack, load: Load, nats: NatsServer, **options: Any) -> None:
        self.cluster = f"growth-{secrets.token_hex(4)}"
        self._load = load
        options.update(nats=nats.url, cluster=self.cluster, transports=[load.transport])
        self._prefill = stack.enter_context(self._side("prefill", load.prefills, options))
        self._decode = stack.enter_context(self._side("decode", load.decodes, options))
        self._sides = self._prefill, self._decode
        for side in self._sides:
            side.ready()
        self._both("join", 1)
        self._idle_bytes = [0, 0]
        self._run([(0, 0)], load.page_size)
        self._idle_bytes = self._both("settle")
        self._prefill.call("join", load.prefills)
        self._decode.call("join", load.decodes)
        self.round()  # pairs the rest, and maps every shared page

    def round(self) -> Cost:
        load = self._load
        pairs = list(itertools.product(range(load.prefills), range(load.decodes)))
        return self._run(pairs * load.rooms, load.tokens)

    def _run(self, pairs: list[tuple[int, int]], tokens: int) -> Cost:
        self._both("prepare", [(secrets.randbits(63), *pair) for pair in pairs], tokens)
        self._both("settle")
        cpu_before, started = self._cpu_s(), time.perf_counter()
        self._decode.call("open")  # before any sender, so that all the rooms are in flight at once
        self._prefill.call("open")
        self._both("wait")
        seconds = time.perf_counter() - started
        cpu_s = [after - before for before, after in zip(cpu_before, self._cpu_s(), strict=True)]
        peaks = zip(self._both("finish"), self._idle_bytes, strict=True)
        return Cost(seconds, *cpu_s, *(peak - idle for peak, idle in peaks))

    def _cpu_s(self) -> list[float]:
        return [cpu_seconds([side.pid]) for side in self._sides]

    def _both(self, method: str, *args: Any) -> list[Any]:
        for side in self._sides:
            side.begin(method, *args)
        return [side.result() for side in self._sides]

    def _side(self, role: str, instances: int, options: dict[str, Any]) -> Child:
        load = self._load
        slots = load.rooms * load.prefills * load.decodes // instances
        arguments = {
            "role": role,
            "instances": instances,
            "layout": load.layout,
            "pages": slots * kvbus.page_count(load.tokens, load.page_size),
            "slots": slots,
            "wrapped": load.wrapped,
            "options": options,
        }
        return Child(role, "benchmarks.growth.side:Side", arguments)
