"""Rooms that wait on a caller's event."""

import itertools

from kvbus.protocol.ready_poller import POLL_S, ReadyPoller
from kvbus.protocol.timers import Timers


class Waiting:
    def __init__(self, rooms):
        self.timers, self.asked, self.ready = Timers(0.0), [], set()
        self.poller = ReadyPoller(self.timers)
        for room in range(rooms):
            self._add(room)

    def _add(self, room):
        def retry():
            self.asked.append(room)
            if room in self.ready:
                self.poller.unwatch(retry)

        self.poller.watch(retry)

    def tick(self):
        self.asked.clear()
        self.timers.now += 5 * POLL_S
        self.timers.fire()
        return list(self.asked)


def test_a_tick_costs_the_same_for_any_number_of_rooms():
    assert len(Waiting(1000).tick()) == len(Waiting(50).tick()) < 20


def test_every_room_has_its_turn():
    waiting = Waiting(1000)
    assert set(itertools.chain(*(waiting.tick() for _ in range(100)))) == set(range(1000))


def test_ticks_thin_out_while_nothing_changes():
    waiting = Waiting(1)

    def ticks_in(steps):
        waiting.asked.clear()
        for _ in range(steps):
            waiting.timers.now += 1.01 * POLL_S
            waiting.timers.fire()
        return len(waiting.asked)

    assert ticks_in(40) == 40
    ticks_in(200)
    assert ticks_in(40) == 10


def test_rooms_that_become_ready_in_order_leave_in_one_tick():
    waiting = Waiting(1000)
    waiting.ready = set(range(600))
    waiting.tick()
    assert len(waiting.poller) == 400
