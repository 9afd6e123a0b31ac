"""A third party's transport, found by entry point: truly one-sided, like an RDMA write.

It tests EngineTransport and fencing, and says nothing of any real engine. The sender writes to the
receiver's memory through /proc, so nothing that the receiver does can stop a write. A test can hold
a write between the lease check and the copy by clearing `gate`, or cut the `fabric`.
"""

import ctypes
import os
import threading

import kvbus
from kvbus.transport.engines.engine import Engine, Writer
from kvbus.transport.engines.transport import EngineTransport

gate, at_gate, fabric = threading.Event(), threading.Event(), threading.Event()
gate.set()
fabric.set()
written = []  # the size of each fragment
late_writes = []  # those that were reported as failed, and may be made all the same


class DirectEngine(Engine):
    @classmethod
    def load(cls):
        return ctypes

    def __init__(self, context, regions):
        self._regions = regions

    def descriptor(self):
        return str(os.getpid()).encode()

    def dial(self, descriptor, regions):
        return _Writer(self._regions, regions, int(descriptor))

    def close(self):
        pass


class DirectTransport(EngineTransport):
    engine = DirectEngine
    memory = frozenset({"host", "emulated", "cuda"})


class _Writer(Writer):
    def __init__(self, ours, theirs, pid):
        self._ours, self._theirs, self._pid = ours, theirs, pid

    def write(self, batch, overdue):
        if not gate.is_set():
            at_gate.set()
            gate.wait()
        if not fabric.is_set():
            late_writes.append(lambda: self._copy(batch))
            raise kvbus.KVBusError("retry count exceeded")
        self._copy(batch)

    def close(self):
        pass

    def _copy(self, batch):
        rows = zip(*(column.tolist() for column in batch), strict=True)
        with open(f"/proc/{self._pid}/mem", "wb", buffering=0) as memory:
            for _, ours, source, theirs, target, size in rows:
                assert source + size <= self._ours[ours].size
                assert target + size <= self._theirs[theirs].size
                data = ctypes.string_at(self._ours[ours].address + source, size)
                os.pwrite(memory.fileno(), data, self._theirs[theirs].address + target)
                written.append(size)
