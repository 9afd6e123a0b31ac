"""What kvbus costs the scheduler's process: loans of the GIL, and work for the collector."""

import gc

import pytest

import kvbus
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
