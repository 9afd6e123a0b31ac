"""A room's checksum: the same on both sides, whatever their layouts and however it was cut up.

Each byte has a place, made of its route, its row in the receiver's list, and its offset in that
row. Bytes in order of place form 32-bit words. The checksum is the sum of the words and the sum of
each word times its number, as in Fletcher's. So pieces add up in any order, a change to one or two
words of a route is always seen, and misplaced rows nearly always. It does not stop a forger.
"""

from __future__ import annotations

import itertools

import numpy as np

from kvbus.layout.moves import Move, Sections
from kvbus.transport import copy
from kvbus.transport.copy.span import Span
from kvbus.transport.device.kernel_copier import KernelCopier
from kvbus.transport.device.lane import Lane

# The distance between two routes' first places: an odd number of words, more than a route holds.
_ROUTE_SPACING = 4 * ((1 << 38) + 1)


class Checksums:
    """Computes each piece's share of its room's checksum, for the routes of one pairing.

    Called on the link's thread: by the sender before a write, and by the receiver after landing.
    """

    def __init__(self, sections: Sections) -> None:
        # For each route: the bytes in a row, and where its places begin.
        self._routes: list[list[tuple[int, int]]] = []
        origins = itertools.count(0, _ROUTE_SPACING)
        for section in sections.all:
            sizes = np.diff(section.offsets).tolist()
            self._routes.append([(size, next(origins)) for size in sizes])

    def of(self, move: Move, span: Span, lane: Lane | None) -> int:
        """The share of `move`, which lies in `span`. Shares add up, modulo 2 ** 128."""
        routes = self._routes[move.section][move.first_route : move.end_route]
        extents = [(move.rows * size, origin + move.target_row * size) for size, origin in routes]
        places, nbytes = np.array(extents, np.int64), sum(size for size, _ in extents)
        if lane and isinstance(lane.copier, KernelCopier):
            sums = [lane.copier.checksum(span, places[:, 1], nbytes)]
        else:
            blocks = lane.read(span, nbytes) if lane else [(span, 0, nbytes)]
            sums = [copy.checksum(block, places, start, stop) for block, start, stop in blocks]
        return sum(plain + (weighted << 64) for plain, weighted in sums)
