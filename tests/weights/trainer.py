"""An offer in a process of its own, and tensors that a test can draw again to compare."""

import os
import re
import threading
from pathlib import Path

import numpy as np

from kvbus import weights


def drawn(seed, *shape):
    return np.random.default_rng(seed).integers(0, 1 << 32, shape, np.uint32).view(np.float32)


class Trainer:
    def __init__(self, name, shape, options, repeated=False):
        """A `repeated` tensor has equal rows, and takes the memory of one."""
        tensor = np.broadcast_to(drawn(0, *shape[repeated:]), shape)
        self._offer = weights.Offer(name, {"w": tensor}, **options)

    def peak_bytes(self):
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])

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


class ShardedTrainer:
    """One rank of a real gloo group, which offers DTensors."""

    def __init__(self, rank, store, options):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        import torch
        from torch.distributed import tensor

        torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
        mesh, whole = tensor.init_device_mesh("cpu", (2,)), torch.arange(35.0).reshape(5, 7)
        placements = {
            "rows": tensor.Shard(0),
            "columns": tensor.Shard(1),
            "copied": tensor.Replicate(),
        }
        tensors = {k: tensor.distribute_tensor(whole, mesh, [v]) for k, v in placements.items()}
        tensors["one row"] = tensor.distribute_tensor(whole[:1], mesh, [tensor.Shard(0)])
        self._offer = weights.Offer("step", tensors, rank=rank, ranks=2, **options)
