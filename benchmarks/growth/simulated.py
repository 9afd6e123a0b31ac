"""A cluster of production nodes in the simulator's world, with no faults and a bus that counts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import kvbus
from kvbus.config.settings import Settings
from kvbus.protocol.ports import Config
from tests.sim.callers import Job, Part, ReceiverPart, SenderPart
from tests.sim.process import Process
from tests.sim.world import Violation, World

TP = 4
_TOKENS = 4
WAVE_S = 0.5  # so that rooms share no message, which is the most that they can cost


@dataclass
class Traffic:
    """Messages by rank."""

    sent: Counter[Process] = field(default_factory=Counter)
    received: Counter[Process] = field(default_factory=Counter)
    unheard: int = 0

    @property
    def carried(self) -> int:
        """Each message once for each rank that hears it, so that a broadcast would show."""
        return self.received.total() + self.unheard


class _CountingWorld(World):
    """Adds each message to `traffic`."""

    def __init__(self) -> None:
        super().__init__(seed=0)
        self.traffic = Traffic()

    def publish(self, sender: Process, subject: str, data: bytes) -> None:
        traffic, listeners = self.traffic, self.subscribers.get(subject, ())
        traffic.sent[sender] += 1
        traffic.unheard += not listeners
        for listener in listeners:
            traffic.received[listener] += 1
        super().publish(sender, subject, data)


class Cluster:
    """As many prefill as decode instances, each of `TP` ranks, on the default timeouts."""

    def __init__(self, ranks: int) -> None:
        self.instances = ranks // (2 * TP)  # of each role
        self._world = _CountingWorld()
        self._job_count = 0
        layout = kvbus.KVLayout.attention(
            layers=1, kv_heads=TP, head_dim=4, dtype="uint8", page_size=_TOKENS
        )
        places = [kvbus.Rank(tp=tp, tp_size=TP) for tp in range(TP)]
        # The simulator reads only a pool's spec, so instances can share these.
        pools = [
            kvbus.KVPool.allocate(layout, p, pages=8, aux_slots=8, aux_bytes=8) for p in places
        ]
        self._prefills, self._decodes = (
            [[self._rank(role, n, pool) for pool in pools] for n in range(self.instances)]
            for role in ("prefill", "decode")
        )
        self._world.run(2.0)

    @property
    def pairings(self) -> int:
        return sum(len(rank.node.pairings) for ranks in self._decodes for rank in ranks)

    def count(self, seconds: float, offsets: Iterable[int] = ()) -> Traffic:
        """The traffic of one wave of rooms for each offset, and of `seconds` after them.

        In a wave, decode instance n takes one room from prefill instance n + offset.
        """
        traffic = self._world.traffic = Traffic()
        for offset in offsets:
            self._wave(offset)
        self._world.run(seconds)
        return traffic

    def _wave(self, offset: int) -> None:
        jobs = [self._submit((n + offset) % self.instances, n) for n in range(self.instances)]
        self._world.run(WAVE_S)
        for part in (part for job in jobs for part in job.parts):
            if not part.cleared or part.handle.error:
                raise Violation(f"{part} did not succeed in a world with no faults")
            part.process.by_ticket.clear()
        # The simulator keeps these to break them, and searches them all for each new link.
        self._world.links.clear()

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
        return Process(self._world, role, config, pool, False)

    def _submit(self, prefill: int, decode: int) -> Job:
        route = f"prefill-{prefill}", 0, f"decode-{decode}", 0
        self._job_count += 1
        job = Job(self._job_count, self._world.random.getrandbits(63), route, None, _TOKENS, 0)
        sides: dict[type[Part], list[Process]] = {
            SenderPart: self._prefills[prefill],
            ReceiverPart: self._decodes[decode],
        }
        for kind, ranks in sides.items():
            for rank in ranks:
                kind(job, rank, False, lambda job: None)
        return job
