"""A Host in whose process one chosen call of kvbus's own threads fails or stalls."""

import errno
import gc
import mmap
import os
import selectors
import socket
import sys
import threading
import types
from collections import Counter
from typing import NamedTuple

import numpy as np

from kvbus.errors import ErrorCode, TransferError
from kvbus.layout import segment
from kvbus.protocol import pairing, prefill_peer
from kvbus.transport import copy
from kvbus.transport.device.base import Work
from kvbus.transport.device.emulated import EmulatedDevice
from kvbus.transport.device.self_check import SelfCheck
from tests.support.host import Host
from tests.support.oracle import CANARY, Bank
from tests.transport.device.deferred import copy_with_c_loop

MARK = "an injected fault"
ACTOR = "kvbus-actor"

CALLS = {
    "thread": [(threading.Thread, "start")],
    "allocation": [
        (mmap, "mmap"),
        (segment._libc, "mmap memfd_create"),
        (os, "ftruncate"),
        (np, "empty zeros ones full array arange stack concatenate"),
    ],
    "socket": [
        (socket, "create_connection socketpair send_fds recv_fds"),
        (socket.socket, "__init__ connect accept setsockopt send sendall recv shutdown"),
        (selectors.DefaultSelector, "register modify"),
        (os, "open dup"),
        (copy, "send receive read ring_put ring_take"),
    ],
    "device": [
        (EmulatedDevice, "bind allocate_pinned copy launch queued map_shared"),
        (Work, "finish"),
    ],
}

ERRORS = {
    "OSError": lambda: OSError(errno.ENOBUFS, MARK),
    "MemoryError": lambda: MemoryError(MARK),
    "RuntimeError": lambda: RuntimeError(MARK),
}


class Site(NamedTuple):
    """Calls are counted for each of these apart, so that the order of threads changes no count."""

    kind: str
    thread: str
    caller: str
    call: str


class Injector:
    """Wraps every call in CALLS, for as long as the process lives."""

    def __init__(self):
        self.counts, self.fired = Counter(), 0
        self._site, self._numbers, self._effect = None, range(0), None
        self._spared = None  # the threads of earlier links; None while nothing is counted
        self._released = threading.Event()
        self._inside = threading.local()  # what a wrapped call does is a part of that call
        for kind, owners in CALLS.items():
            for owner, names in owners:
                for name in names.split():
                    setattr(owner, name, self._wrapped(kind, name, getattr(owner, name)))

    def arm(self, site=None, number=0, effect=None, lasting=False):
        numbers = range(number, sys.maxsize if lasting else number + 1)
        self.counts, self.fired, self._released = Counter(), 0, threading.Event()
        self._site, self._numbers, self._effect = site and Site(*site), numbers, effect
        shared = (ACTOR, "-listener")
        self._spared = {t for t in threading.enumerate() if not t.name.endswith(shared)}

    def release(self):
        self._released.set()

    def disarm(self):
        self._spared = None
        self.release()

    def _wrapped(self, kind, name, real):
        def call(*args, **kwargs):
            if getattr(self._inside, "call", False):
                return real(*args, **kwargs)
            if (spared := self._spared) is not None:
                thread, frame = threading.current_thread(), sys._getframe(1)
                module, function = frame.f_globals["__name__"], frame.f_code.co_name
                del frame
                # The bus's connection has tests of its own.
                on_bus = kind == "socket" and not module.startswith("kvbus.transport")
                if module.startswith("kvbus.") and thread not in spared and not on_bus:
                    caller = f"{module.removeprefix('kvbus.')}.{function}"
                    self._meet(Site(kind, thread.name, caller, name), args)
            self._inside.call = True
            try:
                return real(*args, **kwargs)
            finally:
                self._inside.call = False

        return call

    def _meet(self, site, args):
        self.counts[site] += 1
        if site == self._site and self.counts[site] in self._numbers:
            self.fired += 1
            if self._effect == "stall":
                self._released.wait()
                return
            if site.call == "map_shared":  # it owns the descriptor, even if it raises
                os.close(args[1])
            raise ERRORS[self._effect]()


class HalvedBank(Bank):
    """Odd and even rooms keep to their own pages and aux slots, so two can be open at once."""

    half = slice(None)

    def lists_for(self, num_tokens, seed):
        pages = np.random.default_rng(seed).permutation(self.shape.pages // 2)
        return {"kv": (2 * pages[: -(-num_tokens // self.shape.page_size)] + seed % 2).tolist()}

    def halves(self):
        views = [*(tracked.view for tracked in self.tracked), self.aux]
        pairs = zip(views, [*self._model, self._aux_model], strict=True)
        return [(view[self.half], model[self.half]) for view, model in pairs]

    def wrong(self):
        return [number for number, pair in enumerate(self.halves()) if not np.array_equal(*pair)]


class HalvedHost(Host):
    """For a child process, in which "cpu:0" then runs its plans without Triton, which is slow."""

    BANK = HalvedBank

    def __init__(self):
        super().__init__()
        EmulatedDevice.load_kernels = lambda _: types.SimpleNamespace(copy_span=None)
        EmulatedDevice.launch = lambda _, kernel, programs, plan, tile: copy_with_c_loop(plan)
        SelfCheck.run = lambda *_: None

    def init(self, room, num_tokens):
        for view, model in self._turn_to(room).halves():
            view[...] = model[...] = CANARY
        super().init(room, num_tokens)

    def wait(self, room):
        self._turn_to(room)
        return super().wait(room)

    def _turn_to(self, room):
        (bank,) = self.banks
        bank.half = slice((room + 1) % 2, None, 2)
        return bank


class InjectedHost(HalvedHost):
    def __init__(self):
        super().__init__()
        self._injector = Injector()
        self.arm, self.release = self._injector.arm, self._injector.release
        self.disarm = self._injector.disarm
        prefill_peer.REPROBE_S = 0.1  # every refused pairing is waited out
        pairing.LINK_GRACE_S = 1.5  # a busy test machine may be slow to bring the peer's reason
        gc.disable()  # a host may collect seldom or never, so no mapping may wait for that

    def fired(self):
        return self._injector.fired

    def census(self):
        return sorted(self._injector.counts.items())

    def pairings(self, peer):
        """The id of each pairing with that instance, and whether it can carry a room."""

        def read(node):
            pairings = _pairings(node, peer)
            return [[p.id, p.usable and not (p.plan and p.plan.refusal)] for p in pairings]

        return self.managers[0]._actor.ask(read)[0]

    def unpair(self, peer):
        """End the pairings with that instance, as idleness does. It does not wait."""
        actor = self.managers[0]._actor

        def end():
            for each in _pairings(actor.viewer, peer):
                each.end(TransferError(ErrorCode.CLOSED, "the test ends it"))

        actor.mailbox.post(end)

    def forget_failures(self):
        """So that the next pairing takes the same paths as the first."""
        self.managers[0]._actor.viewer.driver._shared.transports._rests.clear()


def _pairings(node, peer):
    return [each for each in node.pairings.values() if repr(peer) in each.name]
