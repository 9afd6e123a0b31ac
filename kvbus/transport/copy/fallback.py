"""The copy loop in NumPy, used where the C extension isn't built, and to test the extension."""

from __future__ import annotations

import errno
import os
import select
import socket
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from kvbus.layout.memory import bytes_at
from kvbus.layout.moves import Pages
from kvbus.transport.copy.span import AT, FD, RETURNED, USED, Rings, Span

_TURN_MS = 20
_STEP_BYTES = 1 << 20

Bytes = NDArray[np.uint8]


def widest_stores() -> int:
    return 0


def copy(target: Span, source: Span, start: int, stop: int, threads: int, stores: int) -> None:
    for at in range(start, stop, _STEP_BYTES):
        _scatter(target, at, _gather(source, at, min(stop, at + _STEP_BYTES)))


def send(fd: int, span: Span, start: int, stop: int) -> int:
    if not _ready(fd, select.POLLOUT):
        return start
    return start + os.write(fd, _gather(span, start, min(stop, start + _STEP_BYTES)).data)


def receive(fd: int, span: Span, start: int, stop: int, stores: int) -> int:
    data = _read(fd, min(stop - start, _STEP_BYTES))
    _scatter(span, start, np.frombuffer(data, np.uint8))
    return start + len(data)


def ring_put(rings: Rings, span: Span, stop: int) -> int:
    number = _slowest(rings)
    fd, used, returned, at = rings.table[number].tolist()
    if used - returned >= rings.slots:
        rings.table[number, RETURNED] += len(_read(fd, rings.slots))
        return int(at)
    slot = _slot(rings, number)[: stop - at]
    slot[:] = _gather(span, at, at + slot.size)
    return _hand_over(rings, number, stop)


def ring_take(rings: Rings, span: Span, stop: int, stores: int) -> int:
    number = _slowest(rings)
    fd, _, _, at = rings.table[number].tolist()
    if not _read(fd, 1):
        return int(at)
    _scatter(span, at, _slot(rings, number)[: stop - at])
    return _hand_over(rings, number, stop)


def checksum(span: Span, places: NDArray[np.int64], start: int, stop: int) -> tuple[int, int]:
    plain = weighted = first = 0
    for size, place in places.tolist():
        for at in range(max(start, first), end := min(stop, first + size), _STEP_BYTES):
            data = _gather(span, at, min(end, at + _STEP_BYTES))
            number, skipped = divmod(place + at - first, 4)
            words = np.pad(data, (skipped, -(skipped + data.size) % 4)).view("<u4").astype("u8")
            plain += int(words.sum())
            weighted += int((words * np.arange(number, number + words.size, dtype="u8")).sum())
        first += size
    return plain, weighted % (1 << 64)


def read(fd: int, at_most: int) -> bytes:
    if data := os.read(fd, at_most):
        return data
    raise OSError(errno.ECONNRESET, os.strerror(errno.ECONNRESET))


def claimants() -> int:
    return 0


def nudge(sock: socket.socket) -> None:
    sock.send(b"\0", socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)


def _slowest(rings: Rings) -> int:
    return int(rings.table[:, AT].argmin())


def _slot(rings: Rings, number: int) -> Bytes:
    place = number * rings.slots + int(rings.table[number, USED]) % rings.slots
    return rings.memory[place * rings.slot_bytes :][: rings.slot_bytes]


def _hand_over(rings: Rings, number: int, stop: int) -> int:
    rings.table[number, USED] += 1
    rings.table[number, AT] += len(rings.table) * rings.slot_bytes
    os.write(rings.table[number, FD], b"\0")
    return min(stop, int(rings.table[:, AT].min()))


def _ready(fd: int, event: int) -> bool:
    poller = select.poll()
    poller.register(fd, event)
    return bool(poller.poll(_TURN_MS))


def _read(fd: int, at_most: int) -> bytes:
    """What has arrived, or nothing after one turn."""
    return read(fd, at_most) if _ready(fd, select.POLLIN) else b""


def _gather(span: Span, start: int, stop: int) -> Bytes:
    parts = [view[rows].reshape(-1)[cut] for view, rows, cut in _walk(span, start, stop)]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _scatter(span: Span, start: int, data: Bytes) -> None:
    for view, rows, cut in _walk(span, start, start + data.size):
        # The range may start or end inside a row, so keep the rest of it.
        block = np.ascontiguousarray(view[rows])
        size = cut.stop - cut.start
        block.reshape(-1)[cut] = data[:size]
        view[rows] = block
        data = data[size:]


def _walk(span: Span, start: int, stop: int) -> Iterator[tuple[Bytes, tuple[Pages, Pages], slice]]:
    """For each route in the range: its array, the rows touched, and the range within those rows."""
    for stretch in span.stretches(start, stop):
        memory = bytes_at(stretch.address, stretch.extent)
        view = np.ndarray(stretch.shape, np.uint8, memory, strides=stretch.strides)
        yield view, span.locate(stretch.rows), stretch.cut
