"""Fits MoRI to the guest's one processor, and lets a test hold a write in the middle."""

import os
import threading

from kvbus.transport.engines import mori
from tests.support.host import PATIENCE_S, Host

_start, _post = mori.MoriEngine.__init__, mori._MoriWriter._post
_gate, _at_gate = threading.Event(), threading.Event()
_gate.set()


def _start_politely(engine, *args):
    """Each engine's poller spins, and would leave the test little of the processor."""
    before = set(os.listdir("/proc/self/task"))
    _start(engine, *args)
    for thread in set(os.listdir("/proc/self/task")) - before:
        os.setpriority(os.PRIO_PROCESS, int(thread), 15)


def _post_and_wait_at_gate(writer, call):
    _post(writer, call)
    if not _gate.is_set():
        _at_gate.set()
        _gate.wait()


mori.MoriEngine.__init__ = _start_politely
mori._MoriWriter._post = _post_and_wait_at_gate


class MoriHost(Host):
    def hold_writes(self, held):
        """A held write has given MoRI its first buffer, and has yet to give it the others."""
        _at_gate.clear()
        _gate.clear() if held else _gate.set()

    def await_held_write(self):
        assert _at_gate.wait(PATIENCE_S)
