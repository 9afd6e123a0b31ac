"""Schedulers: they use the public calls, and reuse memory the moment that they may."""

from dataclasses import dataclass, field

import kvbus
from kvbus.layout.spec import AUX, KV
from kvbus.protocol.room import Request
from tests.sim.memory import GARBAGE
from tests.sim.world import Violation


@dataclass(eq=False)
class Job:
    """One request, across all the ranks that serve it."""

    number: int
    room: int
    route: tuple  # prefill name, its DP rank, decode name, its DP rank
    named_dp: int | None
    num_tokens: int
    prefix_tokens: int
    aborted: bool = False
    kind: str = "handoff"
    claims: int | None = 1
    keep_s: float = 0.0
    parts: list = field(default_factory=list)

    @property
    def shared(self):
        return self.claims != 1 or bool(self.keep_s)

    @property
    def cleared(self):
        return all(part.cleared for part in self.parts)


class Part:
    """One rank's share of a job."""

    def __init__(self, job, process, aborts, on_cleared, claim=0, after_s=0.0):
        self.job, self.process, self.world = job, process, process.world
        self.request = Request(job.room, kind=job.kind, claim=claim)
        if self.HANDLE is kvbus.KVSender:
            self.request = self.request._replace(claims=job.claims, keep_s=job.keep_s)
        self.handle = None
        self.cleared = False
        self.lists = {}
        self._on_cleared = on_cleared
        self._aborts = aborts
        job.parts.append(self)
        process.later(after_s + self.world.moment(0.03), self._open)

    def __repr__(self):
        return f"job {self.job.number} (room {self.job.room}) on {self.process.name}: {self.handle}"

    def _open(self):
        process = self.process
        self.handle, cell = process.open(self.HANDLE, self.request)
        process.parts[cell] = self
        process.post(lambda: setattr(cell, "room", self._open_room(cell)))
        process.later(self.world.moment(0.01), self._start)
        if self._aborts:
            process.later(self.world.moment(self.world.random.choice([0.002, 0.05])), self._abort)

    def _start(self):
        if self.handle.error is None:
            memory = self.process.memory
            count = kvbus.page_count(self.job.num_tokens, memory.spec.page_size)
            self.lists = {KV: memory.allocate(KV, count, self), AUX: memory.allocate(AUX, 1, self)}
            self._init()

    def _abort(self):
        self.handle.abort()

    def ended(self):
        """Called at the very instant that the handle becomes final."""
        if self.handle.error is None:
            self._check_success()
        for index, pages in self.lists.items():
            self.process.memory.free(index, pages)
        self.process.later(self.world.moment(), self._clear)

    def _clear(self):
        self.handle.clear()
        self.cleared = True
        self._on_cleared(self.job)


class SenderPart(Part):
    HANDLE = kvbus.KVSender

    def _open_room(self, cell):
        self._room = self.process.nodes["prefill"].open(self.request, cell)
        return self._room

    def _init(self):
        self.handle.init(self.job.num_tokens, self.lists[AUX][0])
        self._send(0)

    def _send(self, first):
        if self.handle.error:
            return
        pages, memory = self.lists[KV], self.process.memory
        end = self.world.random.randint(first + 1, len(pages))
        size = memory.spec.page_size
        tokens = range(first * size, min(end * size, self.job.num_tokens))
        computed = []

        def compute():
            if not self.handle.error:
                for cell, value in memory.contents(self.job.number, self.lists, tokens):
                    if value[1] != AUX or end == len(pages):
                        memory.cells[cell] = value
            computed.append(True)

        if self.world.chance(0.1):
            self.process.later(self.world.moment(0.004), compute)
            self.handle.send(pages[first:end], ready=lambda: bool(computed))
        else:
            compute()
            self.handle.send(pages[first:end])
        if end < len(pages):
            slow = self.world.chance(self.world.slow_compute)
            self.process.later(self.world.moment(6.0 if slow else 0.01), self._send, end)

    def _check_success(self):
        if self.job.shared:
            receivers = (part for part in self.job.parts if isinstance(part, ReceiverPart))
            served = {part.request.claim for part in receivers if part.had_everything}
            if len(served) < max(self.handle.claims, self.job.claims or 1):
                raise Violation(f"promise 1: {self} succeeded, but only claims {served} did")
            return
        for transfer in self._room.transfers.values():
            peer = self.world.processes.get(transfer.peer.peer)
            receiver = peer and peer.by_ticket[transfer.ticket]
            if receiver and (receiver.job is not self.job or not receiver.had_everything):
                raise Violation(f"promise 1: {self} succeeded, but {receiver} did not")

    def ended(self):
        if self.lists:
            memory = self.process.memory
            for cell, _ in memory.contents(0, self.lists, range(self.job.num_tokens)):
                memory.cells[cell] = GARBAGE
        super().ended()


class ReceiverPart(Part):
    HANDLE = kvbus.KVReceiver
    had_everything = False
    expected = None

    def _open_room(self, cell):
        job = self.job
        room = self.process.nodes["decode"].open(self.request, cell, job.route[0], job.named_dp)
        self.process.by_ticket[room.ticket] = self
        return room

    def _init(self):
        job, lists = self.job, self.lists
        tokens = range(job.prefix_tokens, job.num_tokens)
        self.expected = dict(self.process.memory.contents(job.number, lists, tokens))
        ready_at = self.world.now + self.world.moment(0.004)
        ready = (lambda: self.world.now > ready_at) if self.world.chance(0.1) else None
        arguments = lists[KV], job.num_tokens, lists[AUX][0]
        self.handle.init(*arguments, prefix_tokens=job.prefix_tokens, ready=ready)

    def _check_success(self):
        if not self.had_everything:
            raise Violation(f"promise 1: {self} succeeded without all of its bytes")

    def ended(self):
        cells = self.process.memory.cells
        expected = self.expected or {None: 0}
        self.had_everything = all(cells.get(cell) == value for cell, value in expected.items())
        super().ended()
