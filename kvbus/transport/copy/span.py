"""Scattered memory in compact form: a page list and a few strides."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvbus.layout.moves import Move, Pages, Sections

_FIRST_PAGE = np.zeros(1, np.int64)
_SCRAP = np.empty(64 << 10, np.uint8)


class Stretch(NamedTuple):
    """The part of a span's byte range that lies in one route.

    `address`, `shape` and `strides` describe the route's whole array. `rows` are the rows that the
    range touches, and `cut` is the range within those rows' bytes.
    """

    address: int
    shape: tuple[int, int, int, int]
    strides: tuple[int, int, int, int]
    rows: range
    cut: slice

    @property
    def extent(self) -> int:
        return 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))


class Span(NamedTuple):
    """Scattered memory, read as one string of bytes: by route, then row, then head.

    `table` has a row for each route: address, page stride, row stride, head stride, heads and
    item bytes. Row `r` of the span is row `(first_row + r) % page_rows` of the page
    `pages[(first_row + r) // page_rows]`. A span owns none of the memory that it describes.
    """

    table: NDArray[np.int64]
    pages: Pages
    page_rows: int
    first_row: int
    rows: int

    @classmethod
    def flat(cls, memory: NDArray[np.uint8]) -> Span:
        return cls.window(memory, 0)

    @classmethod
    def window(cls, memory: NDArray[np.uint8], first: int) -> Span:
        """A span whose bytes from `first` on are `memory`. Those before must not be touched."""
        return cls.at(memory.ctypes.data - first, first + memory.size)

    @classmethod
    def at(cls, address: int, nbytes: int) -> Span:
        return cls(np.array([[address, 0, 0, 0, 1, nbytes]], np.int64), _FIRST_PAGE, 1, 0, 1)

    @classmethod
    def scrap(cls, nbytes: int) -> Span:
        """A span that takes at least `nbytes` and discards them, by reusing one small buffer."""
        rows = nbytes // _SCRAP.size + 1
        return cls.flat(_SCRAP)._replace(page_rows=rows, rows=rows)

    def packed_at(self, address: int) -> Span:
        """A span of the same routes and rows, whose bytes lie back to back from `address` on."""
        heads, item = self.table[:, 4], self.table[:, 5]
        sizes = self.rows * heads * item
        starts = address + np.cumsum(sizes) - sizes
        table = np.stack((starts, 0 * item, heads * item, item, heads, item), axis=1)
        return Span(table, _FIRST_PAGE, self.rows, 0, self.rows)

    def stretches(self, start: int, stop: int) -> Iterator[Stretch]:
        offset, pages = 0, int(self.pages.max()) + 1
        for address, page_stride, row_stride, head_stride, heads, item in self.table.tolist():
            row_bytes = heads * item
            low, high = max(start - offset, 0), min(stop - offset, self.rows * row_bytes)
            offset += self.rows * row_bytes
            if low >= high:
                continue
            rows = range(low // row_bytes, (high - 1) // row_bytes + 1)
            low, high = low - rows.start * row_bytes, high - rows.start * row_bytes
            if heads == len(rows) == 1:  # take only the bytes asked for, as a window requires
                address, item, low, high = address + low, high - low, 0, high - low
            shape, strides = (
                (pages, self.page_rows, heads, item),
                (page_stride, row_stride, head_stride, 1),
            )
            yield Stretch(address, shape, strides, rows, slice(low, high))

    def locate(self, rows: range) -> tuple[Pages, Pages]:
        """Each row's page, and its place in that page."""
        page, row = np.divmod(np.arange(rows.start, rows.stop) + self.first_row, self.page_rows)
        return self.pages[page], row


# A span in host memory, and the range of it that may be read.
Block = tuple[Span, int, int]

# Moves some of bytes [start, stop) into the target and returns how far it got, within a few tens
# of milliseconds. With no target, the room is gone and the bytes are to be skipped.
Fill = Callable[[Span | None, int, int], int]


FD, USED, RETURNED, AT = range(4)


class Rings(NamedTuple):
    """One end's view of a link's shared rings. A span is dealt out to them a slot at a time.

    `table` has a row for each ring: its socket's FD, the slots USED and RETURNED so far, and the
    offset of the span that it is AT.
    """

    memory: NDArray[np.uint8]
    slots: int  # in each ring
    slot_bytes: int
    table: NDArray[np.int64]

    def rewound(self) -> Rings:
        """Set them to the start of a new span."""
        self.table[:, AT] = range(0, len(self.table) * self.slot_bytes, self.slot_bytes)
        return self


class Spans:
    """Turns a pairing's moves into spans of one of its two pools."""

    def __init__(self, sections: Sections, addresses: Sequence[int], *, source: bool) -> None:
        self._sections = sections.all
        self._source = source
        pool = sections.source if source else sections.target
        self._tables = []
        for section in sections.all:
            table = []
            for route in section.routes:
                number = route.source if source else route.target
                head = route.source_head if source else route.target_head
                spec, (whole, offset) = pool.buffer(number), pool.place(number)
                address = addresses[whole] + offset + head * spec.head_stride
                in_row = spec.head_stride, route.heads, spec.item_bytes
                if spec.elements:  # the route has one head, and its elements are walked as heads
                    width, stride = spec.elements
                    in_row = stride, spec.item_bytes // width, width
                table.append((address, spec.page_stride, spec.row_stride, *in_row))
            self._tables.append(np.array(table, np.int64))

    def of(self, move: Move, pages: Pages) -> Span:
        """The span of `move`, holding only the pages that it touches."""
        section = self._sections[move.section]
        page_rows = section.source_rows if self._source else section.target_rows
        row = move.source_row if self._source else move.target_row
        touched = pages[row // page_rows : (row + move.rows - 1) // page_rows + 1]
        table = self._tables[move.section][move.first_route : move.end_route]
        return Span(table, touched, page_rows, row % page_rows, move.rows)
