"""One seed's run: a random fleet, traffic under faults, calm, and then the checks."""

import itertools
from collections import Counter
from typing import get_args

import kvbus
from kvbus.layout.memory import Memory as RawMemory
from kvbus.layout.model import heads_of, layers_of
from kvbus.layout.planner import plan
from kvbus.messages.wire import Serves
from kvbus.protocol.pairing import QUIET_AFTER_S
from kvbus.protocol.ports import Config
from tests.sim.callers import Job, ReceiverPart, SenderPart
from tests.sim.links import MAX_FLIGHT_S
from tests.sim.process import Process
from tests.sim.world import Violation, World

PEER_TIMEOUT_S = 2.0
FENCE_TIMEOUT_S = 8.0
LONG_TIMEOUT_S = 12.0
STORM_S = 15.0
KEEP_S = 10.0
# After a fault, time enough to notice a silent peer, pair again and pass a failure on.
TELLING_S = 2 * PEER_TIMEOUT_S + 1.0
CAPACITY = 4096


class Episode:
    """`mode` is "revocable", "one-sided", or "no timer": one-sided with `fence_timeout=None`.

    A gentle episode only loses, repeats and delays messages, so there every room must succeed
    unless it is aborted. In one of three, every rank has role "both" and switches what it serves,
    and the traffic has returns, migrations and senders with several claims.
    """

    def __init__(self, seed, rooms=300, strike=0.001):
        self.world = World(seed)
        self.random = self.world.random
        self.mode = ("revocable", "one-sided", "revocable", "no timer")[seed % 4]
        self.gentle = seed % 5 == 0
        self.both = seed % 3 == 2
        self.outcomes = Counter()
        self.kinds = Counter()  # of the jobs that succeeded everywhere
        self.jobs = []
        self._rooms = rooms
        self._strike = strike  # the chance that a sender is paused at a write
        self._reusable = []
        self._idle_timeout_s = 300.0 if self.gentle else self.random.choice([1.0, 8.0, 20.0])
        self._shapes = {name: self._draw_shape() for name in ("p0", "p1", "d0", "d1")}
        self._seats = {}
        for name, shape in self._shapes.items():
            for dp in range(shape["dp"]):
                for pp in range(shape["pp"]):
                    for tp in range(shape["tp"]):
                        self._start((name, dp, pp, tp))

    def storm(self):
        world, rng = self.world, self.random
        world.loss, world.duplication = rng.choice([0, 0.02, 0.1]), rng.choice([0, 0.1])
        world.lateness = rng.choice([0, 0.02, 0.2])
        for _ in range(self._rooms):
            world.after(rng.uniform(0.1, STORM_S), self.submit, 0.25)
        for _ in range(0 if self.gentle else rng.randint(1, 12)):
            world.after(rng.uniform(0.1, STORM_S), self._fault)
        for _ in range(6 * self.both):
            world.after(rng.uniform(0.1, STORM_S), self._switch_role)
        if not self.gentle:
            world.on_write, world.slow_compute = self._strike_writer, 0.1
        world.run(STORM_S)
        world.loss = world.duplication = world.lateness = world.slow_compute = 0
        world.on_write = lambda process: None
        world.run(2 * FENCE_TIMEOUT_S)

    def run(self):
        world = self.world
        self.storm()
        self.settle()
        if self.gentle and not world.pairings_ended:
            self._expect_success(self.jobs)

        world.run(LONG_TIMEOUT_S + PEER_TIMEOUT_S)  # until unclaimed failures have expired
        stormy, self._reusable = len(self.jobs), []
        for _ in range(20):
            self.submit(0.0)
        self.settle()
        self._expect_success(self.jobs[stormy:])
        for _ in range(0 if self.gentle else 2):
            self._one_fault()
        world.run(1.0)
        for process in world.processes.values():
            for node in process.nodes.values():
                _expect_drained(process, node)
        return self

    def _one_fault(self):
        """Open rooms during a single fault, which is over long before their timeouts."""
        world, rng = self.world, self.random
        world.run(rng.choice([0.0, QUIET_AFTER_S + 1.0]))
        process = rng.choice(list(self._seats.values()))
        seconds, first = rng.uniform(0.5, 2.5) * PEER_TIMEOUT_S, len(self.jobs)
        for _ in range(12):
            world.after(rng.uniform(0, seconds), self.submit, 0.25)
        fault = rng.choice(["partition", "partition", "pause", "reset"])
        if fault == "partition":
            world.cut_off.add(process)
            world.after(seconds, world.cut_off.discard, process)
        elif fault == "pause":
            process.pause(seconds)
        elif world.links:
            world.after(rng.uniform(0, seconds), rng.choice(list(world.links)).reset)
        world.run(seconds + TELLING_S)
        for job in self.jobs[first:]:
            _expect_failures_told(job)
        self.settle()
        world.run(LONG_TIMEOUT_S + PEER_TIMEOUT_S)
        self._reusable = []

    # ---- The fleet ----

    def _draw_shape(self):
        pick = self.random.choice
        grid = {"dp": pick([1, 1, 2]), "pp": pick([1, 1, 1, 2]), "tp": pick([1, 1, 2, 3])}
        return {**grid, "page_size": pick([1, 2, 4]), "dp_follows_room": pick([True, False])}

    def _start(self, seat):
        name, dp, pp, tp = seat
        shape = self._shapes[name]
        sizes = {f"{axis}_size": shape[axis] for axis in ("dp", "pp", "tp")}
        pool = _pool(shape["page_size"], kvbus.Rank(dp=dp, pp=pp, tp=tp, **sizes))
        role = "prefill" if name[0] == "p" else "decode"
        config = Config(
            serves=role if self.both else None,
            cluster="sim",
            instance=name,
            pool=pool.spec,
            bootstrap_timeout_s=LONG_TIMEOUT_S,
            waiting_timeout_s=LONG_TIMEOUT_S,
            peer_timeout_s=PEER_TIMEOUT_S,
            fence_timeout_s=None if self.mode == "no timer" else FENCE_TIMEOUT_S,
            datagram_bytes=self.random.choice([200, 1000, 65536]),
            dp_follows_room=shape["dp_follows_room"],
            idle_timeout_s=self._idle_timeout_s,
        )
        role = "both" if self.both else role
        self._seats[seat] = Process(self.world, role, config, pool, self.mode != "revocable")

    # ---- Traffic ----

    def submit(self, abort_share):
        rng = self.random
        prefill, decode = rng.choice(("p0", "p1")), rng.choice(("d0", "d1"))
        kind = rng.choice(["handoff", "handoff", "return", "migration"]) if self.both else "handoff"
        if kind != "handoff":  # a decode sends, perhaps to itself
            prefill, decode = decode, prefill if kind == "return" else rng.choice(("d0", "d1"))
        shared = self.both and rng.random() < 0.25
        room, decode_dp = rng.getrandbits(64), rng.randrange(self._shapes[decode]["dp"])
        if self._reusable and not shared and rng.random() < 0.4:
            earlier = self._reusable.pop()
            room = earlier.room
            if self.gentle or rng.random() < 0.5:
                (prefill, _, decode, decode_dp), kind = earlier.route, earlier.kind
        shape = self._shapes[prefill]
        named = rng.random() < 0.3
        free_choice = named or not shape["dp_follows_room"]
        dp = rng.randrange(shape["dp"]) if free_choice else room % shape["dp"]
        tokens = rng.randint(1, 6)
        prefix = rng.randint(0, tokens) if rng.random() < 0.3 else 0
        route = prefill, dp, decode, decode_dp
        job = Job(len(self.jobs) + 1, room, route, dp if named else None, tokens, prefix)
        job.aborted, job.kind = rng.random() < abort_share, kind
        self.jobs.append(job)
        if shared:
            job.claims, job.keep_s = rng.choice([(2, 0.0), (2, KEEP_S), (None, KEEP_S)])
        self._add_parts(SenderPart, job, route[:2])
        self._add_parts(ReceiverPart, job, route[2:])
        if shared:
            other = rng.choice(("d0", "d1"))
            group = other, rng.randrange(self._shapes[other]["dp"])
            self._add_parts(ReceiverPart, job, group, 1, rng.choice([0.0, 0.5]))
        return job

    def _add_parts(self, kind, job, group, *claim):
        for seat, process in self._seats.items():
            if seat[:2] == group:
                kind(
                    job, process, job.aborted and self.random.random() < 0.5, self._cleared, *claim
                )

    def _cleared(self, job):
        if job.cleared:
            errors = [part.handle.error.code for part in job.parts if part.handle.error]
            self.outcomes[errors[0] if errors else "success"] += 1
            self.kinds["claim" if job.shared else job.kind] += not errors
            if not job.shared and (not self.gentle or self._shapes[job.route[0]]["dp"] == 1):
                self._reusable.append(job)

    # ---- Faults ----

    def _pause(self, process, at_least_s):
        """With the timer on, a pause keeps to the fence's one assumption."""
        bound = self.mode == "one-sided" and process.past_lease_check
        longest_s = FENCE_TIMEOUT_S - MAX_FLIGHT_S - 0.5 if bound else 2 * FENCE_TIMEOUT_S
        process.pause(self.random.uniform(at_least_s, longest_s))

    def _switch_role(self):
        name, role = self.random.choice(list(self._shapes)), self.random.choice(get_args(Serves))
        for seat, process in self._seats.items():
            if seat[0] == name:
                process.serve_as(role)

    def _strike_writer(self, process):
        if self.world.chance(self._strike):
            self._pause(process, PEER_TIMEOUT_S)

    def _fault(self):
        world, rng = self.world, self.random
        seat = rng.choice(list(self._seats))
        process, seconds = self._seats[seat], rng.uniform(0.05, 3 * PEER_TIMEOUT_S)
        fault = rng.choice(["pause", "partition", "outage", "reset", "crash", "roll"])
        if not process.alive or process.node.draining:
            return
        if fault == "pause":
            self._pause(process, 0.05)
        elif fault == "partition":
            world.cut_off.add(process)
            seconds = rng.choice([seconds, 2 * FENCE_TIMEOUT_S])
            world.after(seconds, world.cut_off.discard, process)
        elif fault == "outage":
            world.bus_down = True
            world.after(seconds, setattr, world, "bus_down", False)
        elif fault == "reset" and world.links:
            rng.choice(list(world.links)).reset()
        elif self.mode == "no timer" and "prefill" in process.nodes:
            return  # its rooms would rightly be held for ever
        elif fault == "crash":
            process.crash(host_survives=world.chance(0.7))
            world.after(rng.choice([0.01, seconds]), self._start, seat)
        elif not process.paused:
            process.close(rng.uniform(0, 1))
            world.after(rng.uniform(0.01, 2), self._start, seat)

    # ---- Checks ----

    def settle(self):
        for _ in range(int(KEEP_S + 2 * LONG_TIMEOUT_S + FENCE_TIMEOUT_S + 2 * PEER_TIMEOUT_S)):
            self.world.run(1.0)
            parts = (part for job in self.jobs for part in job.parts)
            if not (left := [part for part in parts if part.process.alive and not part.cleared]):
                return
        raise Violation(f"promise 3: {left[0]} never ended")

    def _expect_success(self, jobs):
        for job in jobs:
            for part in job.parts:
                error = part.handle.error
                if error and not (job.aborted and error.code == "aborted"):
                    raise Violation(f"promise 3: {part}, for no good reason")


def _pool(page_size, rank):
    """A pool's spec, over an address that is never read."""
    layout = kvbus.KVLayout.attention(
        layers=2, kv_heads=2, head_dim=4, dtype="uint8", page_size=page_size
    )
    shape = (CAPACITY, page_size, len(heads_of(2, rank)), 4)
    kv = [kvbus.Buffer.from_address(1, shape, "uint8", "k", n) for n in layers_of(layout, rank)]
    aux = RawMemory.at(1, (CAPACITY, 8), "uint8", None, "cpu", None)
    return kvbus.KVPool.wrap(layout, rank, kv=kv, aux=[aux])


def _expect_failures_told(job):
    """No rank still waits for a room that one of its own senders or receivers has failed."""
    specs = {part: part.process.node.config.pool for part in job.parts}
    senders = {specs[p].position.seat: p for p in job.parts if isinstance(p, SenderPart)}
    for receiver in (part for part in job.parts if isinstance(part, ReceiverPart)):
        for seat in plan({seat: specs[part] for seat, part in senders.items()}, specs[receiver]):
            for knows, other in itertools.permutations((receiver, senders[seat])):
                if job.shared and knows is receiver:  # its other claims go on
                    continue
                if knows.handle.error and not (other.handle.error or other.cleared):
                    raise Violation(f"promise 3: {other} waits, though {knows}")


def _expect_drained(process, node):
    tables = {
        name: getattr(node, name, None)
        for name in (
            "open_rooms",
            "rooms",
            "shared",
            "fences",
            "fencing_rooms",
            "still_writing",
            "_unclaimed",
            "poller",
        )
    }
    tables["owned pages"] = process.memory.owners
    for pairing in node.pairings.values():
        name = f"the pairing with {pairing.name}"
        tables[f"rooms of {name}"] = getattr(pairing, "rooms", None) or getattr(
            pairing, "transfers", None
        )
        tables[f"the channel of {name}"] = not pairing.channel.idle
        tables[f"{name}, who is gone,"] = pairing.peer not in process.world.processes
    for view in node.instances.values():
        tables[f"rooms that wait for {view.name}"] = view.unbound
    for group in getattr(node, "groups", {}).values():
        tables[f"the group of {group.name}"] = group.rooms or not group.peers
    tables["timers"] = len(node.timers) > 2 + 2 * len(node.pairings) + 5 * len(node.instances)
    for name, rows in tables.items():
        if rows:
            raise Violation(f"promise 6: on {node.name}, {name} did not drain: {rows}")
