"""Garbled frames on an admitted tcp or shm link. Only the room's own tokens may ever change."""

import contextlib
import socket

import numpy as np

import kvbus
from kvbus.layout.spec import KV
from kvbus.transport import TransportContext
from kvbus.transport.conformance import Rig
from kvbus.transport.shm import ShmTransport
from kvbus.transport.stream import HEADER, MAGIC
from kvbus.transport.tcp import TcpTransport

LAYOUT = kvbus.KVLayout.attention(layers=2, kv_heads=2, head_dim=8, dtype="bfloat16", page_size=4)
ODD = [0, 1, 2, 3, 4, 5, 8, 9, 16, 255, 1 << 16, (1 << 31) - 1, (1 << 32) - 1]
HUGE = [*ODD, 1 << 40, 1 << 62, (1 << 63) - 1, 1 << 63, (1 << 64) - 1]


def private_pool():
    return kvbus.KVPool.wrap(LAYOUT, kv=[np.empty((6, 4, 2, 8), np.uint16) for _ in range(4)])


def frame(rng):
    fields = [1, 0, 0, 4, 0, 2, 6]  # a true piece of the room below
    for index in rng.permutation(7)[: rng.integers(0, 3)]:
        choices = ODD if index in (1, 2, 3) else HUGE
        fields[index] = choices[rng.integers(len(choices))]
    header = HEADER.pack(MAGIC if rng.random() < 0.95 else b"JUNK", *fields)
    pages = [HUGE[rng.integers(len(HUGE)) if rng.random() < 0.2 else 3] for _ in range(2)]
    bodies = [
        np.array(pages, np.uint64).tobytes(),
        b"\0",
        rng.bytes(768),
        rng.bytes(rng.integers(99)),
    ]
    return (header + bodies[rng.integers(4)])[: None if rng.random() < 0.9 else rng.integers(50)]


def fuzz(seed, rounds):
    """Returns how many rounds wrote into the room, and how many were refused."""
    rng, written, refused = np.random.default_rng(seed), 0, 0
    for number in range(rounds):
        kind = TcpTransport if number % 3 == 0 else ShmTransport
        source = kvbus.KVPool.allocate(LAYOUT, pages=6, aux_slots=0) if number % 3 == 1 else None
        rig = Rig(kind, TransportContext, source or private_pool(), private_pool())
        with contextlib.closing(rig):
            rig.landings.expect(1, {KV: np.array([5, 1])}, range(2, 8))
            with contextlib.suppress(OSError):
                rig.outlet._sock.sendall(b"".join(frame(rng) for _ in range(rng.integers(1, 4))))
                # A large piece would wait on its other rings, as it does for any stalled peer.
                for sock in (rig.outlet._sock, *getattr(rig.outlet, "_more", ())):
                    sock.shutdown(socket.SHUT_WR)
            error = rig.broken.get(timeout=60)
            assert isinstance(error, OSError | kvbus.TransferError), repr(error)
            refused += isinstance(error, kvbus.TransferError)
            written += not np.array_equal(rig.target.kv[0], rig.expected[0])
            for array, expected in zip(rig.target.kv, rig.expected, strict=True):
                expected[5, 2:], expected[1] = array[5, 2:], array[1]
            rig.check_target()
    return written, refused
