"""What kvbus costs the scheduler's process: loans of the GIL, and work for the collector."""

import gc
import sys
import time
from unittest.mock import patch

import pytest

import kvbus
from kvbus.manager import courtesy
from tests.support.fleet import Fleet, Remote, hand_off
from tests.support.host import PATIENCE_S

LAYOUT = kvbus.KVLayout.mla(layers=4, latent_dim=1 << 16, dtype="float32", page_size=1)


class Hog:
    """A scheduler from which CPython never takes the GIL. It needs a process to itself."""

    def hand_off(self, url, transport):
        with Fleet(url) as fleet:
            prefill, decode = (
                fleet.manager(role, role, kvbus.KVPool.allocate(LAYOUT, pages=8), **transport)
                for role in ("prefill", "decode")
            )
            sys.setswitchinterval(10 * PATIENCE_S)
            sender, receiver = prefill.sender(1), decode.receiver("prefill", 1)
            sender.init(8, 0)
            sender.send(range(8))
            receiver.init(range(8), 8, 0)
            deadline = time.monotonic() + PATIENCE_S
            while min(sender.poll(), receiver.poll()) < 4 and time.monotonic() < deadline:
                pass
            return [sender.poll().name, receiver.poll().name]

    def naps(self, polls):
        """With no other thread."""
        lender = courtesy.Courtesy(selector := courtesy.Selector())
        selector.asleep = True
        with patch("time.sleep") as sleep:
            for _ in range(polls):
                until = time.thread_time() + 0.001
                while time.thread_time() < until:
                    pass
                lender.on_poll()
        return sleep.call_count

    def close(self):
        pass


@pytest.fixture
def hog():
    yield (remote := Remote(kind="tests.test_courtesy:Hog"))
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
