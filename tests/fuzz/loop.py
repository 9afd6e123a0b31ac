"""Random spans through a build of the C loop, held against the NumPy one."""

import contextlib
import socket

import numpy as np

from kvbus.transport.copy import fallback
from kvbus.transport.copy.span import AT, Rings, Span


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


def over_socket(rng, ends, target, source, start, stop):
    """Each end may be either loop. They take turns on one thread."""
    sender, receiver = ends
    sent = received = start
    here, there = socket.socketpair()
    with here, there:
        while received < stop:
            sent = sender.send(here.fileno(), source, sent, min(stop, sent + 50_000))
            while received < sent:
                stores = int(rng.integers(receiver.widest_stores() + 1))
                received = receiver.receive(there.fileno(), target, received, sent, stores)


def over_rings(rng, ends, target, source, start, stop):
    """Now and then there are too few slots, so that a turn ends with the rings full."""
    sender, receiver = ends
    count, slots = rng.integers(1, 4, 2).tolist()
    most = count * slots * (3 if rng.random() < 0.1 else 1)
    slot_bytes = (stop - start) // int(rng.integers(1, most + 1)) + 1
    memory = np.zeros(count * slots * slot_bytes, np.uint8)
    with contextlib.ExitStack() as stack:
        pairs = [list(map(stack.enter_context, socket.socketpair())) for _ in range(count)]
        tables = [np.array([(pair[end].fileno(), 0, 0, 0) for pair in pairs]) for end in (0, 1)]
        ours, theirs = (Rings(memory, slots, slot_bytes, t).rewound() for t in tables)
        for table in tables:
            table[:, AT] += start
        received = start
        while received < stop:
            sent = sender.ring_put(ours, source, stop)
            while received < sent:
                stores = int(rng.integers(receiver.widest_stores() + 1))
                received = receiver.ring_take(theirs, target, sent, stores)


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
        for way in ("copy", "socket", "rings"):
            for array, old in zip(arrays, before, strict=True):
                array[:] = old
            if way == "copy":
                stores = int(rng.integers(native.widest_stores() + 1))
                native.copy(target, source, start, stop, int(rng.integers(1, 4)), stores)
            else:
                ends = [(native, native), (native, fallback), (fallback, native)][rng.integers(3)]
                carry = over_rings if way == "rings" else over_socket
                carry(rng, ends, target, source, start, stop)
            assert all(map(np.array_equal, arrays, expected)), f"{way} differs, with seed {seed}"
