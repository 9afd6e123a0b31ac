"""From two spans to the few large segments that an engine wants, where there are such."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvbus.transport.copy.span import Span
from kvbus.transport.engines.engine import Column

# Below this average, an engine's cost for each segment outweighs packing them.
MIN_SEGMENT_BYTES = 16 << 10
MAX_SEGMENT_BYTES = 1 << 30


class Segments(NamedTuple):
    """Each column has a row for each route, and in it an entry for each run."""

    source: Column
    target: Column
    size: Column


def merged_runs(source: Span, target: Span) -> Segments | None:
    """The runs that are contiguous on both sides, or None if they are better packed."""
    row_bytes = source.table[:, 4] * source.table[:, 5]
    if not (_heads_adjacent(source) and _heads_adjacent(target)):
        return None
    starts = np.flatnonzero(~(_follows(source, row_bytes) & _follows(target, row_bytes)))
    if row_bytes.mean() * source.rows < MIN_SEGMENT_BYTES * len(starts):
        return None
    size = row_bytes[:, None] * np.diff(starts, append=source.rows)
    if size.max() > MAX_SEGMENT_BYTES:
        return None
    return Segments(_addresses(source, starts), _addresses(target, starts), size)


def _heads_adjacent(span: Span) -> bool:
    _, _, _, head_stride, heads, item_bytes = span.table.T
    return bool(((heads == 1) | (head_stride == item_bytes)).all())


def _follows(span: Span, row_bytes: Column) -> NDArray[np.bool_]:
    """For each row, whether it begins where the one before it ends, in every route."""
    follows = np.zeros(span.rows, bool)
    _, page_stride, row_stride, *_ = span.table.T
    if (row_stride == row_bytes).all():
        page, row = np.divmod(np.arange(span.rows) + span.first_row, span.page_rows)
        follows[1:] = row[1:] > 0
        if (page_stride == span.page_rows * row_bytes).all():
            follows[1:] |= np.diff(span.pages[page]) == 1
    return follows


def _addresses(span: Span, rows: Column) -> Column:
    page, row = np.divmod(rows + span.first_row, span.page_rows)
    address, page_stride, row_stride = (span.table[:, [column]] for column in range(3))
    at: Column = address + span.pages[page] * page_stride + row * row_stride
    return at
