"""A kernel's plan: a byte range of one or two spans, as one array of int64.

It holds a header, a row for each route that the range touches, and then the page lists. So it stays
as compact as the spans are, and the kernel works out each word's address next to the bytes.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvbus.errors import KVBusError
from kvbus.transport.copy.span import Span

PLAN_BYTES = 1 << 20
_MOST_WORDS = 1 << 30  # in a route, since the kernels count them in 32 bits

Numbers = NDArray[np.int64]


class Header(enum.IntEnum):
    """Where each field of the header is."""

    ROUTES = 0
    TILES = 1  # for each route; the shorter routes' last ones are empty
    SUMS = 2  # the address at which `sum_span` stores
    # For each side: the index in the plan of its list's page 0, its first row, and a page's rows.
    SOURCE_LIST = 3
    TARGET_LIST = 6
    SIZE = 9


class Row(enum.IntEnum):
    """Where each field of a route's row is."""

    WORD_BYTES = 0  # the widest access that every address of the route is aligned to
    FIRST_WORD = 1
    END_WORD = 2
    HEADS = 3
    ITEM_WORDS = 4
    PLACE = 5  # of the route's first byte in a checksum
    # For each side: the address, and the strides of pages, rows and heads.
    SOURCE_ARRAY = 6
    TARGET_ARRAY = 10
    SIZE = 14


class Plan(NamedTuple):
    """The input of one kernel launch. The launcher fills in `Header.TILES` and `Header.SUMS`."""

    parts: list[Numbers]
    routes: int
    longest: int  # the most words in one route


def for_copy(target: Span, source: Span, start: int, stop: int) -> Iterator[Plan]:
    """The two spans must have the same rows, and routes of the same heads and item sizes."""
    return _plans([source, target], np.zeros(len(source.table), np.int64), 16, start, stop)


def for_sum(span: Span, places: Numbers, nbytes: int) -> Iterator[Plan]:
    return _plans([span], places, 4, 0, nbytes)


def _plans(
    spans: list[Span], places: Numbers, widest: int, start: int, stop: int
) -> Iterator[Plan]:
    """The plans for a byte range: one, unless its page lists would overflow PLAN_BYTES."""
    heads, item = spans[0].table[:, 4], spans[0].table[:, 5]
    sizes = spans[0].rows * heads * item
    ends = np.cumsum(sizes)
    first, last = np.searchsorted(ends, (start, stop - 1), side="right").tolist()
    touched = slice(first, last + 1)
    heads, item, sizes, ends = heads[touched], item[touched], sizes[touched], ends[touched]
    low, high = np.maximum(start - (ends - sizes), 0), sizes - np.maximum(ends - stop, 0)

    rows = range(spans[0].rows)
    if first == last:
        row_bytes = int(heads[0] * item[0])
        rows = range(int(low[0]) // row_bytes, (int(high[0]) - 1) // row_bytes + 1)
    lists = [_pages_of(span, rows) for span in spans]
    at = Header.SIZE + Row.SIZE * len(sizes)
    if 8 * (at + sum(map(len, lists))) > PLAN_BYTES:
        middle = int(ends[(last - first) // 2]) if first < last else (start + stop) // 32 * 16
        yield from _plans(spans, places, widest, start, middle)
        yield from _plans(spans, places, widest, middle, stop)
        return

    header, table = np.zeros(Header.SIZE, np.int64), np.zeros((len(sizes), Row.SIZE), np.int64)
    header[Header.ROUTES], table[:, Row.PLACE] = len(sizes), places[touched]
    sides = (Header.SOURCE_LIST, Row.SOURCE_ARRAY), (Header.TARGET_LIST, Row.TARGET_ARRAY)
    for span, pages, (field, column) in zip(spans, lists, sides, strict=False):
        header[field : field + 3] = at - pages.start, span.first_row, span.page_rows
        table[:, column : column + 4] = span.table[touched, :4]
        at += len(pages)
    bits = np.bitwise_or.reduce(table[:, Row.PLACE :], axis=1) | low | high | item | widest
    word = bits & -bits  # the lowest bit that any of them has
    table[:, : Row.PLACE] = np.stack((word, low // word, high // word, heads, item // word), 1)
    if table[:, Row.END_WORD].max() > _MOST_WORDS:
        raise KVBusError(f"{high.max()} bytes of one buffer are too many for one piece")
    listed = [
        span.pages[pages.start : pages.stop] for span, pages in zip(spans, lists, strict=True)
    ]
    yield Plan([header, table.ravel(), *listed], len(sizes), int(((high - low) // word).max()))


def _pages_of(span: Span, rows: range) -> range:
    """The entries of the span's page list that these rows lie in."""
    first, last = (span.first_row + row for row in (rows[0], rows[-1]))
    return range(first // span.page_rows, last // span.page_rows + 1)
