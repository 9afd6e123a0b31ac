"""A third party's transport, found by entry point: truly one-sided, like an RDMA write.

The sender maps the receiver's pool and writes into it, so nothing that the receiver does can stop
a write. A test can hold a write between the lease check and the copy by clearing `gate`.
"""

import os
import threading

import msgspec

import kvbus
from kvbus.layout.memory import Segment
from kvbus.transport import Inlet, Outlet, Spans, Transport, copy

gate = threading.Event()
gate.set()
at_gate = threading.Event()


class DirectTransport(Transport):
    one_sided = True

    def __init__(self, context):
        super().__init__(context)
        if context.pool.segment is None:
            raise kvbus.KVBusError("it needs a pool from KVPool.allocate")
        self._token = os.memfd_create(os.urandom(8).hex())

    def describe(self):
        pool, folder = self.context.pool, f"/proc/{os.getpid()}/fd"
        offsets = [address - pool.segment.address for address in pool.addresses]
        token = f"{folder}/{self._token}"
        return msgspec.json.encode(
            [token, os.readlink(token), f"{folder}/{pool.segment.fd}", offsets]
        )

    def connect(self, link):
        token, name, _, _ = msgspec.json.decode(link.peer_descriptor)
        if os.readlink(token) != name:
            raise kvbus.KVBusError("the peer is gone")
        return _Inlet()

    def accept(self, link):
        _, _, path, offsets = msgspec.json.decode(link.peer_descriptor)
        return _Outlet(link.sections, Segment(os.open(path, os.O_RDWR), writable=True), offsets)

    def close(self):
        os.close(self._token)


class _Outlet(Outlet):
    def __init__(self, sections, segment, offsets):
        self._segment = segment
        self._spans = Spans(sections, [segment.address + at for at in offsets], source=False)
        self._interrupted = False

    def write(self, piece, progress):
        if self._interrupted:
            raise ConnectionAbortedError("interrupted")
        if not gate.is_set():
            at_gate.set()
            gate.wait()
        copy.copy(self._spans.of(piece.move, piece.target_pages), piece.source, 0, piece.nbytes)
        progress()

    def interrupt(self):
        self._interrupted = True

    def close(self):
        self._segment = None


class _Inlet(Inlet):
    def __init__(self):
        self._interrupted = threading.Event()

    def serve(self, landings):
        self._interrupted.wait()

    def interrupt(self):
        self._interrupted.set()

    def close(self):
        pass
