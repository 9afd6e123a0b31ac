"""What kvbus costs the scheduler's process: loans of the GIL, and work for the collector."""

import gc
import sys
from types import SimpleNamespace

import pytest

import kvbus
from kvbus.manager import gil_yield
from tests.support.fleet import Remote, hand_off

LAYOUT = kvbus.KVLayout.mla(layers=4, latent_dim=1 << 16, dtype="float32", page_size=1)


@pytest.fixture
def hog():
    yield (remote := Remote(kind="tests.support.busy_scheduler:BusyScheduler"))
    remote.child.stop()


def test_a_room_ends_on_loans_alone(hog, nats, transport):
    assert hog.hand_off(nats.url, {"transports": [transport]}) == ["Success", "Success"]


def test_a_busy_scheduler_lends_nothing_while_no_thread_wakes(hog):
    assert hog.naps(200) < 20


def test_a_room_that_succeeds_leaves_no_cycle(fleet, transport):
    prefill, decode = fleet.pair(transports=[transport])
    hand_off(prefill, decode)
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        for _ in range(5):
            hand_off(prefill, decode)
        gc.collect()
        ours = [x for x in gc.garbage if type(x).__module__.startswith("kvbus.")]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
    assert ours == []


@pytest.mark.parametrize("lend_gil", [True, False])
def test_an_option_turns_lending_off(fleet, monkeypatch, lend_gil):
    asked = []
    monkeypatch.setattr(gil_yield.GilYield, "on_poll", lambda _: asked.append(True))
    manager = fleet.start("prefill", "p0", lend_gil=lend_gil).managers[0]
    manager.sender(1).poll()
    assert bool(asked) == lend_gil


def test_loans_that_another_busy_thread_takes_cost_a_small_share_of_the_time(monkeypatch):
    """On a made-up clock, where a step takes 2 ms and any nap a whole switch interval."""
    clock = SimpleNamespace(now=1.0, worked=0.0)
    fake = SimpleNamespace(
        monotonic=lambda: clock.now,
        thread_time=lambda: clock.worked,
        sleep=lambda _: setattr(clock, "now", clock.now + 1.01 * sys.getswitchinterval()),
    )
    monkeypatch.setattr(gil_yield, "time", fake)
    monkeypatch.setattr(gil_yield.GilYield, "_another_thread_ran", lambda _: True)
    with gil_yield.Selector() as selector:
        lender = gil_yield.GilYield(selector)
        for _ in range(1000):
            clock.now, clock.worked = clock.now + 0.002, clock.worked + 0.002
            lender.on_poll()
    assert 1 < (clock.now - 1) / clock.worked < 1.1
