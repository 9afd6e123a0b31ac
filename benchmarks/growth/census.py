"""Counts what the production nodes put on the bus, in the simulator's world with no faults."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import kvbus
from kvbus.config.settings import Settings
from kvbus.messages import codec, wire
from kvbus.protocol.ports import Config
from tests.sim.callers import Job, Part, ReceiverPart, SenderPart
from tests.sim.process import Process
from tests.sim.world import Violation, World

TP = 4
PREFILLS_OF_A_DECODE = 2
FEWEST_RANKS = 2 * TP * PREFILLS_OF_A_DECODE
_TOKENS = 4
_ROOM_GAP_S = 0.5  # so that rooms share no message, which is the most that they can cost
_WINDOW_S = 2.0


@dataclass(frozen=True)
class Census:
    """Messages are counted once for each rank that hears them, so that a broadcast would show."""

    ranks: int
    pairings: int
    for_each_room: float
    to_make_a_pairing: float
    each_second_for_a_pairing: float
    each_second_for_a_rank: float  # beside those of its pairings


class _CountingWorld(World):
    def __init__(self) -> None:
        super().__init__(seed=0)
        self._heard: Counter[str] = Counter()

    def publish(self, sender: Process, subject: str, data: bytes) -> None:
        kind = "pairing" if isinstance(codec.decode_packet(data).body, wire.Frame) else "other"
        self._heard[kind] += max(1, len(self.subscribers.get(subject, ())))
        super().publish(sender, subject, data)

    def count(self, seconds: float) -> Counter[str]:
        self._heard = Counter()
        self.run(seconds)
        return self._heard


class _Cluster:
    def __init__(self, ranks: int) -> None:
        self.world = _CountingWorld()
        self._jobs: list[Job] = []
        layout = kvbus.KVLayout.attention(
            layers=1, kv_heads=TP, head_dim=4, dtype="uint8", page_size=_TOKENS
        )
        places = [kvbus.Rank(tp=tp, tp_size=TP) for tp in range(TP)]
        # The simulator reads only a pool's spec, so instances can share these.
        pools = [
            kvbus.KVPool.allocate(layout, p, pages=8, aux_slots=8, aux_bytes=8) for p in places
        ]
        self._prefills, self._decodes = (
            [[self._rank(role, n, pool) for pool in pools] for n in range(ranks // (2 * TP))]
            for role in ("prefill", "decode")
        )

    @property
    def pairings(self) -> int:
        return sum(len(rank.node.pairings) for ranks in self._decodes for rank in ranks)

    def busy_window(self) -> tuple[int, int]:
        """Returns the number of messages, and of rooms."""
        turns = int(_WINDOW_S / _ROOM_GAP_S) - 1
        for turn in range(turns):
            for decode in range(len(self._decodes)):
                prefill = (decode + turn % PREFILLS_OF_A_DECODE) % len(self._prefills)
                self.world.after(turn * _ROOM_GAP_S, self._submit, prefill, decode)
        heard = self.world.count(_WINDOW_S).total()
        for part in (part for job in self._jobs for part in job.parts):
            if not part.cleared or part.handle.error:
                raise Violation(f"{part} did not succeed in a world with no faults")
        return heard, turns * len(self._decodes)

    def _rank(self, role: str, number: int, pool: kvbus.KVPool) -> Process:
        defaults = Settings()
        config = Config(
            cluster="census",
            instance=f"{role}-{number}",
            pool=pool.spec,
            bootstrap_timeout_s=defaults.bootstrap_timeout,
            waiting_timeout_s=defaults.waiting_timeout,
            peer_timeout_s=defaults.peer_timeout,
            fence_timeout_s=defaults.fence_timeout,
            datagram_bytes=1 << 16,
        )
        return Process(self.world, role, config, pool, False)

    def _submit(self, prefill: int, decode: int) -> None:
        route = f"prefill-{prefill}", 0, f"decode-{decode}", 0
        room = self.world.random.getrandbits(63)
        job = Job(len(self._jobs) + 1, room, route, None, _TOKENS, 0)
        self._jobs.append(job)
        sides: dict[type[Part], list[Process]] = {
            SenderPart: self._prefills[prefill],
            ReceiverPart: self._decodes[decode],
        }
        for kind, ranks in sides.items():
            for rank in ranks:
                kind(job, rank, False, lambda job: None)


def take(ranks: int) -> Census:
    """Half of the ranks are prefill. A room's cost is what a busy window has over an idle one."""
    cluster = _Cluster(ranks)
    cluster.world.run(_WINDOW_S)
    first, _ = cluster.busy_window()
    busy, rooms = cluster.busy_window()
    idle, pairings = cluster.world.count(_WINDOW_S), cluster.pairings
    return Census(
        ranks=ranks,
        pairings=pairings,
        for_each_room=(busy - idle.total()) / rooms,
        to_make_a_pairing=(first - busy) / pairings,
        each_second_for_a_pairing=idle["pairing"] / pairings / _WINDOW_S,
        each_second_for_a_rank=idle["other"] / ranks / _WINDOW_S,
    )
