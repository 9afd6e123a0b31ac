"""One rank: real nodes and real handles, with this file in the place of the actor."""

import dataclasses
import math
import random
from collections import deque
from functools import partial

from kvbus.errors import ErrorCode, TransferError
from kvbus.manager.room_table import RoomTable
from kvbus.manager.subscriptions import Subscriptions
from kvbus.messages import codec
from kvbus.messages.wire import Offer, sides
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
        self.subscriptions = Subscriptions(self)
        self.nodes = {side: Driver(self, side, config).node for side in sides(role)}
        self.node = next(iter(self.nodes.values()))
        self.incarnations = {node.incarnation: node for node in self.nodes.values()}
        super().__init__(self.node.name, pool, self.post)
        for node in self.nodes.values():
            world.processes[node.incarnation] = self
            self.post(node.start)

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

    def deliver(self, subject, data):
        for incarnation in self.subscriptions.of(subject) if self.alive else ():
            self.post(self.incarnations[incarnation].receive, data)

    def _turn(self):
        nodes = self.nodes.values()
        for node in nodes:
            node.timers.now = self.clock
        batch, self._mailbox = self._mailbox, deque()
        for call, args in batch:
            call(*args)
        for node in nodes:
            node.end_turn()
        if (deadline := min(node.timers.next_deadline() for node in nodes)) < self._alarm_at:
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
        for incarnation in self.incarnations:
            del self.world.processes[incarnation]
        for subject in list(self._subjects):
            self.unsubscribe(subject)
        for link in list(self.world.links):
            link.process_died(self, host_survives)

    def close(self, drain_s):
        def stop():
            for node in self.nodes.values():
                node.stop(TransferError(ErrorCode.CLOSED, "closed"))
            self.later(0.05, self.crash)

        for node in self.nodes.values():
            self.post(node.drain)
        self.later(drain_s, self.post, stop)

    def serve_as(self, role):
        for node in self.nodes.values():
            self.post(node.reconfigure, dataclasses.replace(node.config, serves=role))

    # ---- As a room table ----

    def _finished(self, status):
        super()._finished(status)
        if part := self.parts.pop(status, None):  # a shared sender's claims have none
            part.ended()

    # ---- As a bus ----

    def subscribe(self, subject):
        self._subjects[subject] = self.world.subscribers[subject][self] = None

    def unsubscribe(self, subject):
        del self._subjects[subject], self.world.subscribers[subject][self]


class Driver:
    def __init__(self, process, side, config):
        self.process, self.world = process, process.world
        incarnation = self.world.random.getrandbits(64)
        self.subscribe = partial(process.subscriptions.add, incarnation)
        self.unsubscribe = partial(process.subscriptions.remove, incarnation)
        kind = PrefillNode if side == "prefill" else DecodeNode
        self.node = kind(config, incarnation, self, random.Random(incarnation), process.clock)

    def publish(self, subject, body):
        self.world.publish(self.process, subject, codec.encode_packet(self.node.incarnation, body))

    def offers(self):
        descriptor = self.node.incarnation.to_bytes(8, "big") + self.world.random.randbytes(8)
        return Offers((Offer("sim", descriptor),), None, {})

    def connect(self, handshake, events):
        return Inlet(self.process, handshake, events)

    def accept(self, handshake, plan, events):
        return Outlet(self.process, handshake, plan, events)

    def show_state(self):
        pass

    def listed(self, name, info):
        pass

    def paired(self, peer, plan):
        pass

    def unpaired(self, peer, error):
        self.world.pairings_ended += 1
