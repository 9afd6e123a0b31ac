"""Random spans through a build of the C loop, held against the NumPy one."""

import socket

import numpy as np

from kvbus.transport.copy import fallback
from kvbus.transport.copy.span import Ring, Span


def random_span(rng, sizes, rows):
    """A span, and the arrays behind it. Each ends at its last byte, so that ASan sees overruns."""
    page_rows, first_row = int(rng.integers(1, 9)), int(rng.integers(0, 12))
    pages = rng.permutation((first_row + rows - 1) // page_rows + 3)
    table, arrays = [], []
    for heads, item in sizes:
        shape, strides, step = (len(pages), page_rows, heads), [0, 0, 0], item
        for axis in [2, 1, 0] if rng.random() < 0.5 else rng.permutation(3):
            strides[axis] = step + int(rng.choice([0, 0, 0, 5]))
            step = strides[axis] * shape[axis]
        extent = item + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
        arrays.append(np.frombuffer(rng.bytes(extent), np.uint8).copy())
        table.append([arrays[-1].ctypes.data, *strides, heads, item])
    return Span(np.array(table, np.int64), pages, page_rows, first_row, rows), arrays


def over_socket(rng, ends, target, source, start, stop, *, ring):
    """Each end may be either loop. They take turns on one thread."""
    sender, receiver = ends
    slot_bytes = (stop - start) // int(rng.integers(1, 4)) + 1
    memory = np.zeros(3 * slot_bytes, np.uint8)
    rings = [Ring(memory, slot_bytes, np.zeros(2, np.int64)) for _ in range(2)]
    sent = received = start
    here, there = socket.socketpair()
    with here, there:
        while received < stop:
            if ring:
                sent = sender.ring_put(here.fileno(), rings[0], source, sent, stop)
            else:
                sent = sender.send(here.fileno(), source, sent, min(stop, sent + 50_000))
            while received < sent:
                stores = int(rng.integers(receiver.widest_stores() + 1))
                if ring:
                    received = receiver.ring_take(
                        there.fileno(), rings[1], target, received, sent, stores
                    )
                else:
                    received = receiver.receive(there.fileno(), target, received, sent, stores)


def fuzz(native, seed, rounds):
    rng = np.random.default_rng(seed)
    for _ in range(rounds):
        items = [1, 3, 64, 255, 256, 1000, 40_000 if rng.random() < 0.2 else 300]
        sizes = [
            (int(rng.integers(1, 4)), int(rng.choice(items))) for _ in range(rng.integers(1, 4))
        ]
        rows = int(rng.integers(1, 30))
        (source, _source_arrays), (target, arrays) = (
            random_span(rng, sizes, rows) for _ in range(2)
        )
        total = rows * sum(heads * item for heads, item in sizes)
        start, stop = sorted(rng.choice(total + 1, 2, replace=False).tolist())
        if rng.random() < 0.4:
            start, stop = 0, total

        runs = [(rows * heads * item, rng.integers(1 << 60)) for heads, item in sizes]
        summing = source, np.array(runs, np.int64), start, stop
        assert native.checksum(*summing) == fallback.checksum(*summing), f"with seed {seed}"

        before = [array.copy() for array in arrays]
        fallback.copy(target, source, start, stop, 1, 0)
        expected = [array.copy() for array in arrays]
        for way in ("copy", "socket", "ring"):
            for array, old in zip(arrays, before, strict=True):
                array[:] = old
            if way == "copy":
                stores = int(rng.integers(native.widest_stores() + 1))
                native.copy(target, source, start, stop, int(rng.integers(1, 4)), stores)
            else:
                ends = [(native, native), (native, fallback), (fallback, native)][rng.integers(3)]
                over_socket(rng, ends, target, source, start, stop, ring=way == "ring")
            assert all(map(np.array_equal, arrays, expected)), f"{way} differs, with seed {seed}"
