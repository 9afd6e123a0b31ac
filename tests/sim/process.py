"""One rank: a real node and real handles, with this file in the place of the actor."""

import math
import random
from collections import deque

from kvbus.errors import ErrorCode, TransferError
from kvbus.manager.room_table import RoomTable
from kvbus.messages import codec
from kvbus.messages.wire import Offer
from kvbus.protocol.decode import DecodeNode
from kvbus.protocol.ports import Offers
from kvbus.protocol.prefill import PrefillNode
from tests.sim.links import Inlet, Outlet
from tests.sim.memory import Memory


class Process(RoomTable):
    def __init__(self, world, role, config, pool, one_sided):
        self.world = world
        self.one_sided = one_sided
        self.alive = True
        self.paused = False
        self.past_lease_check = 0  # writes that are about to start
        self.memory = Memory(pool.spec)
        self.parts = {}  # status -> the caller's side of that room
        self.by_ticket = {}
        self._clock_offset = world.random.uniform(10, 7200)
        self._frozen_work = []
        self._mailbox = deque()
        self._alarm_at = math.inf
        self._subjects = {}
        incarnation = world.random.getrandbits(64)
        kind = PrefillNode if role == "prefill" else DecodeNode
        self.node = kind(config, incarnation, self, random.Random(incarnation), self.clock)
        super().__init__(self.node.name, pool, self.post)
        world.processes[incarnation] = self
        self.post(self.node.start)

    @property
    def clock(self):
        return self.world.now + self._clock_offset

    # ---- Running ----

    def later(self, delay, call, *args):
        """Work on one of this process's threads, which stop when it does."""
        self.world.after(delay, self._work, call, args)

    def _work(self, call, args):
        if self.paused:
            self._frozen_work.append((call, args))
        elif self.alive:
            call(*args)

    def post(self, call, *args):
        self._mailbox.append((call, args))
        if len(self._mailbox) == 1:
            self.later(self.world.moment(0.0003), self._turn)

    def deliver(self, data):
        if self.alive:
            self.post(self.node.receive, data)

    def _turn(self):
        timers = self.node.timers
        timers.now = self.clock
        batch, self._mailbox = self._mailbox, deque()
        for call, args in batch:
            call(*args)
        self.node.end_turn()
        if (deadline := timers.next_deadline()) < self._alarm_at:
            self._alarm_at = deadline
            self.later(deadline - self.clock + 1e-7, self._ring, deadline)

    def _ring(self, deadline):
        if deadline == self._alarm_at:
            self._alarm_at = math.inf
            self._turn()

    # ---- Faults ----

    def pause(self, seconds):
        if not self.paused:
            self.paused = True
            self.world.after(seconds, self._resume)

    def _resume(self):
        self.paused = False
        work, self._frozen_work = self._frozen_work, []
        self.world.random.shuffle(work)  # its threads wake in any order
        for call, args in work:
            self._work(call, args)

    def crash(self, host_survives=True):
        self.alive = False
        del self.world.processes[self.node.incarnation]
        for subject in list(self._subjects):
            self.unsubscribe(subject)
        for link in list(self.world.links):
            link.process_died(self, host_survives)

    def close(self, drain_s):
        def stop():
            self.node.stop(TransferError(ErrorCode.CLOSED, "closed"))
            self.later(0.05, self.crash)

        self.post(self.node.drain)
        self.later(drain_s, self.post, stop)

    # ---- As a room table ----

    def _finished(self, status):
        super()._finished(status)
        self.parts.pop(status).ended()

    # ---- As a driver ----

    def publish(self, subject, body):
        self.world.publish(self, subject, codec.encode_packet(self.node.incarnation, body))

    def subscribe(self, subject):
        self._subjects[subject] = self.world.subscribers[subject][self] = None

    def unsubscribe(self, subject):
        del self._subjects[subject], self.world.subscribers[subject][self]

    def offers(self):
        descriptor = self.node.incarnation.to_bytes(8, "big") + self.world.random.randbytes(8)
        return Offers((Offer("sim", descriptor),), None, {})

    def connect(self, handshake, events):
        return Inlet(self, handshake, events)

    def accept(self, handshake, plan, events):
        return Outlet(self, handshake, plan, events)

    def show_state(self):
        pass

    def listed(self, name, info):
        pass

    def paired(self, peer, plan):
        pass

    def unpaired(self, peer, error):
        self.world.pairings_ended += 1
