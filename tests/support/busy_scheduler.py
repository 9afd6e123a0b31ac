"""A scheduler that never lets go of the GIL by itself."""

import sys
import time
from unittest.mock import patch

import kvbus
from kvbus.manager import gil_yield
from tests.support.fleet import Fleet
from tests.support.host import PATIENCE_S

LAYOUT = kvbus.KVLayout.mla(layers=4, latent_dim=1 << 16, dtype="float32", page_size=1)


class BusyScheduler:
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
        lender = gil_yield.GilYield(selector := gil_yield.Selector())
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
