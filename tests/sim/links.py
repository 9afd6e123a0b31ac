"""Two data planes: a stream that the receiver writes from, and one-sided writes."""

import math
from collections import deque

from kvbus.layout.spec import AUX
from kvbus.messages.wire import Plan
from tests.sim.memory import GARBAGE, cells_of

# The longest that a one-sided write stays in the network. With pauses, it is under the fence.
MAX_FLIGHT_S = 1.5


class Inlet:
    def __init__(self, process, handshake, events):
        self.process, self.world, self.events = process, process.world, events
        self.sections = handshake.sections
        self.descriptor = b"".join(offer.descriptor for offer in handshake.peer.offers)
        self.outlet = None
        self.open = True
        self._landings = {}
        self._stream = deque()
        self._inside = None
        self.world.links[self] = None
        process.later(self.world.moment(), self._probe)

    def _probe(self):
        process, one_sided = self.process, self.process.one_sided
        if int.from_bytes(self.descriptor[:8], "big") in self.world.processes:
            aux_over_shm = not one_sided and self.world.chance(0.5)
            process.post(self.events.link_opened, Plan(None, "sim", one_sided, aux_over_shm))
            if self.world.chance(self.world.slow_compute):  # that is, only in a storm
                process.later(self.world.moment(1.0), process.post, self.events.better_link)
        else:
            process.post(self.events.link_refused, "connection refused")

    def expect(self, ticket, lists, tokens):
        self._landings[ticket] = lists

    def revoke(self, ticket):
        return self._landings.pop(ticket, None) is None or self._inside != ticket

    def put_aux(self, ticket, data):
        move, lists = self.sections.aux[0], self._landings[ticket]
        self._write(ticket, move, lists, [_aux_value(data)], len(data))

    def fenced(self):
        pass

    def close(self, error=None):
        self.open = False
        self.world.links.pop(self, None)

    def reset(self):
        self.close()
        self.process.later(self.world.moment(), self._report_break)

    def process_died(self, process, host_survives):
        theirs = int.from_bytes(self.descriptor[:8], "big") in process.incarnations
        if process is self.process:
            self.close()
        elif theirs and host_survives and not process.one_sided:
            self.reset()

    def arrive(self, ticket, move, values, nbytes):
        self._stream.append((ticket, move, values, nbytes))
        if len(self._stream) == 1:
            self.process.later(self.world.moment(), self._enter)

    def witness(self, ticket, nbytes):
        if self.open and ticket in self._landings:
            self.process.post(self.events.landed, ticket, nbytes, 0.0, 0.0)

    def _report_break(self):
        self.process.post(self.events.link_broken, ConnectionResetError("reset"))

    def _enter(self):
        ticket = self._stream[0][0]
        lists = self._landings.get(ticket) if self.open else None
        self._inside = ticket if lists else None
        self.process.later(self.world.moment(0.005), self._leave, lists)

    def _leave(self, lists):
        ticket, move, values, nbytes = self._stream.popleft()
        self._inside = None
        if lists:
            self._write(ticket, move, lists, values, nbytes)
            if ticket not in self._landings:
                self.process.post(self.events.revoked, ticket)
        if self._stream:
            self.process.later(self.world.moment(), self._enter)

    def _write(self, ticket, move, lists, values, nbytes):
        self.store(ticket, move, lists, values)
        now = self.process.clock
        self.process.post(self.events.landed, ticket, nbytes, now, now)

    def store(self, ticket, move, lists, values):
        if self.process.alive:
            cells = cells_of(self.sections, move, lists, source=False)
            self.process.memory.write(cells, values, self.process.by_ticket[ticket])


class Outlet:
    def __init__(self, process, handshake, plan, events):
        self.process, self.world, self.events = process, process.world, events
        self._sections, self._plan = handshake.sections, plan
        descriptor = handshake.own.offers[0].descriptor
        self._inlet = next((i for i in self.world.links if i.descriptor == descriptor), None)
        self._lease_end = -math.inf if plan.one_sided else math.inf
        self._queue = deque()
        self._writing = None
        self._cancelled = self._closed = self._busy = False

    def ship(self, ticket, moves, source, target, priority):
        for move in moves:
            for piece in self._sections.split(move, 32):
                self._queue.append((ticket, piece, source, target))
        self._wake()

    def cancel(self, ticket):
        self._queue = deque(job for job in self._queue if job[0] != ticket)
        self._cancelled |= self._writing == ticket
        return self._writing != ticket

    def extend_lease(self, until):
        self._lease_end = max(self._lease_end, until)
        self._wake()

    def close(self):
        self._closed = True
        self._wake()
        if self._inlet and self._inlet.open and not self._plan.one_sided:
            self._inlet.reset()

    def _wake(self):
        if not self._busy:
            self._busy = True
            self.process.later(self.world.moment(0.0005), self._next)
            self.world.on_write(self.process)

    def _next(self):
        if self._closed:
            self.process.post(self.events.link_closed)
        elif not self._queue or self.process.clock >= self._lease_end:
            self._busy = False
        elif self._inlet is None or not (self._inlet.open or self._plan.one_sided):
            self.process.post(self.events.link_broken, BrokenPipeError("broken"))
            self.process.post(self.events.link_closed)
        else:  # the lease is checked here, and a pause may come before the write
            job = self._queue.popleft()
            self._writing = job[0]
            self.process.past_lease_check += 1
            self.world.on_write(self.process)
            self.process.later(self.world.moment(), self._write, *job)

    def _write(self, ticket, move, source, target):
        self.process.past_lease_check -= 1
        cells = cells_of(self._sections, move, source, source=True)
        values = [self.process.memory.cells.get(cell, GARBAGE) for cell in cells]
        flight_s = 0.0
        if self._sections.all[move.section].index == AUX and not self._plan.aux_over_shm:
            self.process.post(self.events.aux_read, ticket, _aux_bytes(values[0]))
        elif self._plan.one_sided:  # nothing on either side can stop it now
            slow = self.world.chance(self.world.lateness / 20)
            flight_s = self.world.random.uniform(0, MAX_FLIGHT_S) if slow else self.world.moment()
            self.world.after(flight_s, self._inlet.store, ticket, move, target, values)
            self.process.later(flight_s, self._inlet.witness, ticket, self._sections.nbytes(move))
        else:
            self._inlet.arrive(ticket, move, values, self._sections.nbytes(move))
        self.process.later(flight_s, self._written, ticket, move)

    def _written(self, ticket, move):
        now, nbytes = self.process.clock, self._sections.nbytes(move)
        if self._cancelled:
            self.process.post(self.events.cancelled, ticket)
        else:
            self.process.post(self.events.sent, ticket, nbytes, now, now)
        self._writing, self._cancelled = None, False
        self._next()


def _aux_bytes(value):
    return (0 if value == GARBAGE else value[0]).to_bytes(8, "big")


def _aux_value(data):
    return int.from_bytes(data, "big"), AUX
