"""An offer in a process of its own, and tensors that a test can draw again to compare."""

import threading

import numpy as np

from kvbus import weights


def drawn(seed, *shape):
    return np.random.default_rng(seed).integers(0, 1 << 32, shape, np.uint32).view(np.float32)


class Trainer:
    def __init__(self, name, shape, options):
        self._offer = weights.Offer(name, {"w": drawn(0, *shape)}, **options)

    def stall_at_byte(self, limit):
        """Yields once a fetch has reached that byte, where it then stays."""
        (tensor,), reached = self._offer._tensors, threading.Event()
        pack = tensor.pack

        def stalling(box, first, target):
            if first >= limit:
                reached.set()
                threading.Event().wait()
            pack(box, first, target)

        tensor.pack = stalling
        yield "armed"
        reached.wait()
        yield "stalled"
