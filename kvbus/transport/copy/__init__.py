"""The loop that moves spans: native where it was built, NumPy otherwise.

The calls that use a socket move bytes [start, stop) of a span until they are done or a short turn
is over, and return how far they got. That keeps a writer from holding a revoked room for long.
Each ring remembers its own place, so a ring call must start where the last one ended.
"""

from __future__ import annotations

import os

from kvbus.transport.copy.span import Rings, Span

try:
    from kvbus.transport.copy import _native as loop
except ImportError:
    from kvbus.transport.copy import fallback as loop  # type: ignore[no-redef]

NATIVE = loop.__name__.endswith("_native")

# Below this the data is likely to be read again while it is still in cache.
_STREAMING_BYTES = 1 << 20
_BYTES_PER_THREAD = 2 << 20
_MAX_THREADS = 4

send = loop.send
checksum = loop.checksum
read = loop.read
claimants = loop.claimants
nudge = loop.nudge


def most_threads() -> int:
    return min(_MAX_THREADS, len(os.sched_getaffinity(0)))


def copy(target: Span, source: Span, start: int, stop: int, *, cached: bool = False) -> None:
    """With `cached`, the target stays in the cache, for a caller that reads it next."""
    wanted = (stop - start) // _BYTES_PER_THREAD
    threads = min(wanted, most_threads()) if wanted > 1 else 1
    loop.copy(target, source, start, stop, threads, 0 if cached else _stores(stop))


def receive(fd: int, span: Span, start: int, stop: int) -> int:
    return loop.receive(fd, span, start, stop, _stores(stop))


def ring_put(rings: Rings, span: Span, start: int, stop: int) -> int:
    return loop.ring_put(rings, span, stop)


def ring_take(rings: Rings, span: Span, start: int, stop: int) -> int:
    return loop.ring_take(rings, span, stop, _stores(stop))


def _stores(nbytes: int) -> int:
    return loop.widest_stores() if nbytes >= _STREAMING_BYTES else 0
