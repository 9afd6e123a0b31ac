"""Time, and a bus that loses, repeats, delays and partitions."""

import hashlib
import heapq
import itertools
import random
from collections import defaultdict


class Violation(AssertionError):
    """A promise was broken."""


class World:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.now = 0.0
        self.loss = self.duplication = self.lateness = 0.0
        self.cut_off = set()  # processes that the bus doesn't reach
        self.bus_down = False
        self.on_write = lambda process: None  # lets a fault strike around a lease check
        self.slow_compute = 0.0  # the share of chunks that come seconds late
        self.subscribers = defaultdict(dict)
        self.processes = {}  # by incarnation
        self.links = {}  # open data connections
        self.pairings_ended = 0
        self.trace = hashlib.sha256()
        self._events = []
        self._order = itertools.count()

    def after(self, delay, call, *args):
        heapq.heappush(self._events, (self.now + delay, next(self._order), call, args))

    def run(self, seconds):
        end = self.now + seconds
        while self._events and self._events[0][0] <= end:
            self.now, _, call, args = heapq.heappop(self._events)
            call(*args)
        self.now = end

    def chance(self, probability):
        return self.random.random() < probability

    def moment(self, mean=0.002):
        return self.random.expovariate(1 / mean)

    def publish(self, sender, subject, data):
        self.trace.update(data)
        if self.bus_down or sender in self.cut_off:
            return
        for receiver in self.subscribers.get(subject, ()):
            if receiver in self.cut_off or self.chance(self.loss):
                continue
            for _ in range(1 + self.chance(self.duplication)):
                late = self.chance(self.lateness)
                delay = self.random.uniform(0, 3.0 if self.chance(0.1) else 0.3) if late else 0
                self.after(self.moment() + delay, receiver.deliver, subject, data)
