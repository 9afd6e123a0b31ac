"""A room's checksum: the same on both sides, whatever their layouts and however it was cut up.

Each byte has a place, made of its route, its row in the receiver's list, and its offset in that
row. Bytes in order of place form 32-bit words. The checksum is the sum of the words and the sum of
each word times its number, as in Fletcher's. So pieces add up in any order, a change to one or two
words of a route is always seen, and misplaced rows nearly always. It does not stop a forger.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from kvbus.layout.moves import Move, Sections
from kvbus.transport import copy
from kvbus.transport.copy.span import Block

# An odd number of words, more than any route holds.
_ROUTE_SPACING = 4 * ((1 << 38) + 1)


class Checksums:
    def __init__(self, sections: Sections) -> None:
        self._row_bytes = [np.diff(section.offsets) for section in sections.all]
        self._origins, routes = [], 0
        for sizes in self._row_bytes:
            self._origins.append(np.arange(routes, routes := routes + len(sizes)) * _ROUTE_SPACING)

    def of(self, move: Move, blocks: Iterable[Block]) -> int:
        """The share of these blocks of `move`. Shares are added, and compared modulo 2 ** 128."""
        routes = slice(move.first_route, move.end_route)
        row_bytes = self._row_bytes[move.section][routes]
        first_places = self._origins[move.section][routes] + move.target_row * row_bytes
        places = np.stack([move.rows * row_bytes, first_places], axis=1)
        sums = [copy.checksum(span, places, start, stop) for span, start, stop in blocks]
        return sum(plain + (weighted << 64) for plain, weighted in sums)
