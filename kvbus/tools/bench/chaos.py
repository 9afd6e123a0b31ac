"""A bounded soak: rounds of rooms among four processes, with a fault in some of the rounds.

One prefill and one decode process are paused but never killed, so that a leak has time to show.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import random
import signal
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from kvbus.services.devices import HOST
from kvbus.tools.bench.relay import Relay
from kvbus.tools.bench.soaker import Job
from kvbus.tools.local.child import Child
from kvbus.tools.local.nats_server import NatsServer

FAULTS = ("bus_outage", "kill", "gil_hold", "bus_restart", "stop")
# Rounds take these turns. The one after the faults may still feel them.
_TURNS = ("calm", "fault", "fault", "after")
# In peer timeouts: longer than a rank's peers will wait, and shorter. Faults alternate, and
# since the number of kinds is odd, so does each kind.
_LENGTHS = ((1.25, 2.0), (0.05, 1.0))
_ABORT_SHARE = 0.05
# "samples" is a sender with two claims, and "retry" one that is kept after its first claim fails.
_KINDS = ("handoff",) * 4 + ("return", "migration", "samples", "retry")
_ROUND = 60  # in peer timeouts


@dataclass(frozen=True)
class Load:
    """How much a round asks of the ranks, and how long they may take over it."""

    rooms: int
    usual_tokens: int
    most_tokens: int
    # Prefill holds a whole round. Decode holds far less, so it reuses its pages. No two ranks wait
    # for each other's, because all open their rooms in one order.
    pool_tokens: dict[str, int]
    peer_timeout_s: float
    pace: float  # stretches the waits before a fault or an abort, so that they meet rooms in flight


class Fault(NamedTuple):
    """One round's fault. It is drawn before the round's rooms, so that they can open during it."""

    kind: str
    rank: str  # whom it strikes, unless that is the server
    after_s: float
    lasts_s: float


_FULL = Load(400, 200, 4096, {"prefill": 65536, "decode": 8192}, 2.0, 1.0)
# Triton's interpreter runs a kernel as Python, hundreds of times slower than any other copy.
_INTERPRETED = Load(12, 48, 256, {"prefill": 4096, "decode": 256}, 5.0, 10.0)

# Between them these use a shared pool and the ring, or else ipc, and tcp. They convert page sizes.
_RANKS: dict[str, dict[str, Any]] = {
    "p0": {"role": "both", "serves": "prefill", "page_size": 16, "wrapped": False},
    "p1": {"role": "prefill", "serves": "prefill", "page_size": 4, "wrapped": True},
    "d0": {"role": "both", "serves": "decode", "page_size": 16, "wrapped": False},
    "d1": {"role": "both", "serves": "decode", "page_size": 8, "wrapped": True},
}
_COUNTS = ("outcomes", "transports", "kinds")
_SURVIVORS = ("p0", "d0")
_ALLOWED_GROWTH = {"memory_kib": 8 << 10, "threads": 0, "descriptors": 0}


class Soak:
    """Owns the bus and the four processes, draws their rooms and faults, and judges the result."""

    def __init__(
        self,
        binary: Path,
        transports: Sequence[str],
        seed: int,
        prefill_device: str = HOST,
        decode_device: str = HOST,
    ) -> None:
        self._devices = {"prefill": prefill_device, "decode": decode_device}
        interprets = os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes")
        on_host = prefill_device == decode_device == HOST
        self._load = _INTERPRETED if interprets and not on_host else _FULL
        self._counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._binary = binary
        self._transports = transports
        self._seed = seed
        self._random = random.Random(seed)
        self._children: dict[str, Child] = {}
        self._faults: Counter[str] = Counter()
        self._reasons: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._usage: dict[str, list[dict[str, int]]] = {name: [] for name in _SURVIVORS}
        self._problems: list[str] = []

    def run(self, rooms: int, advance: Callable[[int], None]) -> dict[str, Any]:
        started, offered = time.monotonic(), 0
        with contextlib.ExitStack() as stack:
            self._server = stack.enter_context(NatsServer(self._binary))
            self._relays = {name: stack.enter_context(Relay(self._server.port)) for name in _RANKS}
            stack.callback(self._stop_all)
            self._start(*_RANKS)
            turns, kinds = itertools.cycle(_TURNS), itertools.cycle(FAULTS)
            while offered < rooms and not self._problems:
                turn = next(turns)
                fault = self._draw_fault(next(kinds)) if turn == "fault" else None
                count = min(self._load.rooms, rooms - offered)
                self._round(count, fault, calm=turn == "calm")
                offered += count
                advance(count)
        usage = {name: self._trend(name) for name in _SURVIVORS if self._usage[name]}
        return {
            "seed": self._seed,
            "rooms": offered,
            "seconds": time.monotonic() - started,
            "faults": dict(self._faults),
            **{name: dict(self._counts[name].most_common()) for name in _COUNTS},
            "reasons": {when: dict(seen.most_common()) for when, seen in self._reasons.items()},
            "usage": usage,
            "problems": self._problems,
        }

    def _start(self, *names: str) -> None:
        timeout_s = self._load.peer_timeout_s
        login_and_host = self._server.url.rpartition(":")[0]
        for name in names:
            role = _RANKS[name]["serves"]
            options = {
                "nats": f"{login_and_host}:{self._relays[name].port}",
                "transports": self._transports or (["tcp"] if name == "d1" else None),
                "aux_over_shm": name != "d1",
                "peer_timeout": timeout_s,
                "bootstrap_timeout": 2 * timeout_s,
                "waiting_timeout": 2 * timeout_s,
            }
            arguments = {**_RANKS[name], "name": name, "options": options}
            arguments["pool_tokens"] = self._load.pool_tokens[role]
            arguments["device"] = self._devices[role]
            self._children[name] = Child(name, "kvbus.tools.bench.soaker:Soaker", arguments)
        for name in names:
            self._children[name].ready()

    def _stop_all(self) -> None:
        for child in self._children.values():
            child.stop()

    def _round(self, count: int, fault: Fault | None, *, calm: bool) -> None:
        spread_s = fault.after_s + fault.lasts_s if fault else 0.0
        round_s = _ROUND * self._load.peer_timeout_s
        # A calm round must not fail for a slow machine, so only the check for a hang times it.
        timeout_s = round_s if calm else None
        for name, jobs in self._draw_jobs(count, spread_s, timeout_s).items():
            if fault and (fault.kind, fault.rank) == ("gil_hold", name):
                self._children[name].begin("run_and_hold_gil", jobs, fault.after_s, fault.lasts_s)
            else:
                self._children[name].begin("run", jobs)
        if fault:
            self._inject(fault)
        restarted = fault.rank if fault and fault.kind == "kill" else None
        for name, child in self._children.items():
            outcomes = Counter({} if name == restarted else child.result(round_s))
            counts = child.call("counts")
            for what in _COUNTS:
                self._counts[what].update(counts[what])
            if reasons := counts["reasons"]:
                self._reasons[fault.kind if fault else "no_fault"].update(reasons)
            for outcome, times in outcomes.items():
                unprovoked = calm and outcome not in ("success", "aborted")
                if unprovoked or outcome in ("corrupt", "hung", "internal", "protocol"):
                    self._problems.append(f"{name}: {times} {outcome}")
        if calm:
            for name in _SURVIVORS:
                self._usage[name].append(self._children[name].call("usage"))

    def _draw_fault(self, kind: str) -> Fault:
        rng, load = self._random, self._load
        ranks = [name for name in _RANKS if kind != "kill" or name not in _SURVIVORS]
        length = rng.uniform(*_LENGTHS[self._faults.total() % len(_LENGTHS)])
        self._faults[kind] += 1
        lasts_s = 0.0 if kind == "kill" else length * load.peer_timeout_s
        return Fault(kind, rng.choice(ranks), load.pace * rng.uniform(0.01, 0.1), lasts_s)

    def _draw_jobs(
        self, count: int, spread_s: float, timeout_s: float | None
    ) -> dict[str, list[Job]]:
        """Half open at once, so that a fault meets rooms in flight, and half over `spread_s`."""
        rng, jobs = self._random, {name: list[Job]() for name in _RANKS}
        load = self._load
        for number in range(count):
            tokens = rng.randint(1, load.most_tokens if rng.random() < 0.03 else load.usual_tokens)
            open_after_s = spread_s * max(0.0, 2 * number / count - 1)
            job = Job(rng.getrandbits(64), None, tokens, None, open_after_s, timeout_s)
            for name, part in self._draw_parts(job):
                jobs[name].append(part)
        return jobs

    def _draw_parts(self, job: Job) -> list[tuple[str, Job]]:
        """Who sends one room and who receives it, each with its own job."""
        rng, kind = self._random, self._random.choice(_KINDS)
        sender, decodes = rng.choice(("p0", "p1")), rng.sample(("d0", "d1"), 2)
        receivers = decodes[:1]
        if kind == "return":
            sender, receivers, job = decodes[0], ["p0"], job._replace(kind="return")
        elif kind == "migration":
            sender, job = decodes[1], job._replace(kind="migration")
        elif kind == "samples":
            receivers, job = rng.choices(decodes, k=2), job._replace(claims=2)
        elif kind == "retry":
            keep_s = job.timeout_s or 2 * self._load.peer_timeout_s
            receivers, job = decodes, job._replace(keep_s=keep_s)
        parts = [(sender, job)]
        parts += [(name, job._replace(source=sender, claim=n)) for n, name in enumerate(receivers)]
        if kind == "retry" or rng.random() < _ABORT_SHARE:
            after_s = self._load.pace * rng.expovariate(1 / 0.005)
            which, after_s = (1, 0.0) if kind == "retry" else (rng.randrange(len(parts)), after_s)
            parts[which] = parts[which][0], parts[which][1]._replace(abort_after_s=after_s)
        return parts

    def _inject(self, fault: Fault) -> None:
        """All but a hold of the GIL, which only the rank itself can make."""
        child, relay = self._children[fault.rank], self._relays[fault.rank]
        time.sleep(fault.after_s)
        match fault.kind:
            case "kill":
                child.signal(signal.SIGKILL)
                child.stop()
                self._start(fault.rank)
            case "stop":
                child.signal(signal.SIGSTOP)
                time.sleep(fault.lasts_s)
                child.signal(signal.SIGCONT)
            case "bus_restart":
                self._server.stop()
                time.sleep(fault.lasts_s)
                self._server.start()
            case "bus_outage":
                with self._random.choice((relay.stalled, relay.refusing))():
                    time.sleep(fault.lasts_s)

    def _trend(self, name: str) -> dict[str, list[int]]:
        """The most in the run's first half, and the least in its last quarter."""
        samples, trend = self._usage[name], {}
        early, late = samples[: len(samples) // 2 + 1], samples[len(samples) * 3 // 4 :]
        for key, allowed in _ALLOWED_GROWTH.items():
            before, after = max(s[key] for s in early), min(s[key] for s in late)
            trend[key] = [before, after]
            if after > before + allowed:
                self._problems.append(f"{name}: {key} grew from {before} to {after}")
        return trend
