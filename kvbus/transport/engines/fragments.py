"""Merges a piece's two spans into fragments: ranges that are contiguous on both sides."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvbus.transport.copy.span import Span
from kvbus.transport.engines.engine import Column

# Below this average, an engine's cost for each fragment outweighs packing them.
MIN_FRAGMENT_BYTES = 16 << 10
MAX_FRAGMENT_BYTES = 1 << 30


class Fragments(NamedTuple):
    """A piece's fragments as columns, in route order: route, both addresses, and size."""

    route: Column
    source: Column
    target: Column
    size: Column


class _Part(NamedTuple):
    """Some rows of a piece, as a pair of spans whose routes may have been joined.

    `routes` gives, for each route here, the first of the piece's routes that it covers.
    """

    routes: Column
    source: Span
    target: Span


def merged_fragments(source: Span, target: Span, regions: Column) -> Fragments | None:
    """The fragments that are contiguous on both sides, or None if they are better packed.

    `regions` has a row for each route. No fragment joins routes whose rows there differ.
    """
    if not (_heads_adjacent(source) and _heads_adjacent(target)):
        return None
    parts = _join_routes(*_ascending(source, target), regions)
    starts = [np.flatnonzero(~(_follows(part.source) & _follows(part.target))) for part in parts]
    count = sum(len(part.routes) * len(rows) for part, rows in zip(parts, starts, strict=True))
    if source.rows * _row_bytes(source).sum() < MIN_FRAGMENT_BYTES * count:
        return None
    columns = [np.concatenate(each) for each in zip(*map(_fragments, parts, starts), strict=True)]
    order = np.argsort(columns[0], kind="stable") if len(parts) > 1 else slice(None)
    fragments = Fragments(*(column[order] for column in columns))
    return fragments if fragments.size.max() <= MAX_FRAGMENT_BYTES else None


def _ascending(source: Span, target: Span) -> tuple[Span, Span]:
    """The same copy, in an order in which pages that descend on both sides follow each other.

    vLLM frees a request's pages last first, so a warm server's lists often descend. Only whole
    pages can change places, and only where the two sides' pages hold the same rows.
    """
    if (source.page_rows, source.first_row) != (target.page_rows, target.first_row):
        return source, target
    whole = slice(bool(source.first_row), (source.first_row + source.rows) // source.page_rows)
    if not ((np.diff(source.pages[whole]) == -1) & (np.diff(target.pages[whole]) == -1)).any():
        return source, target
    order = np.argsort(source.pages[whole])
    ours, theirs = source.pages.copy(), target.pages.copy()
    ours[whole], theirs[whole] = ours[whole][order], theirs[whole][order]
    return source._replace(pages=ours), target._replace(pages=theirs)


def _join_routes(source: Span, target: Span, regions: Column) -> list[_Part]:
    """Make one route of those whose pages lie side by side, as a head-major buffer's heads do.

    That holds only for whole pages, so the rows before and after those stay as they are.
    """
    each = np.arange(len(source.table))
    alike = (source.page_rows, source.first_row) == (target.page_rows, target.first_row)
    if not (alike and _rows_adjacent(source) and _rows_adjacent(target)):
        return [_Part(each, source, target)]
    joins = _continues(source) & _continues(target) & ~np.diff(regions, axis=0).any(axis=1)
    before = -source.first_row % source.page_rows
    pages, after = divmod(source.rows - before, source.page_rows)
    if pages < 1 or not joins.any():
        return [_Part(each, source, target)]
    firsts = np.flatnonzero(np.append(True, ~joins))
    sizes = np.add.reduceat(source.page_rows * _row_bytes(source), firsts)

    def whole_pages(span: Span) -> Span:
        table = np.stack((*span.table[firsts, :2].T, sizes, sizes, 0 * sizes + 1, sizes), axis=1)
        return Span(table, span.pages[bool(before) :][:pages], 1, 0, pages)

    def partial_page(span: Span, page: int, first_row: int, rows: int) -> Span:
        return span._replace(pages=span.pages[[page]], first_row=first_row, rows=rows)

    edges = [edge for edge in ((0, source.first_row, before), (-1, 0, after)) if edge[2]]
    return [
        _Part(firsts, whole_pages(source), whole_pages(target)),
        *(_Part(each, partial_page(source, *edge), partial_page(target, *edge)) for edge in edges),
    ]


def _row_bytes(span: Span) -> Column:
    sizes: Column = span.table[:, 4] * span.table[:, 5]
    return sizes


def _heads_adjacent(span: Span) -> bool:
    _, _, _, head_stride, heads, item_bytes = span.table.T
    return bool(((heads == 1) | (head_stride == item_bytes)).all())


def _rows_adjacent(span: Span) -> bool:
    return bool((span.table[:, 2] == _row_bytes(span)).all())


def _continues(span: Span) -> NDArray[np.bool_]:
    """For each route but the first, whether its share of a page follows the last one's."""
    address, page_stride, *_ = span.table.T
    adjacent = np.diff(address) == span.page_rows * _row_bytes(span)[:-1]
    found: NDArray[np.bool_] = adjacent & (np.diff(page_stride) == 0)
    return found


def _follows(span: Span) -> NDArray[np.bool_]:
    """For each row, whether it begins where the one before it ends, in every route."""
    follows = np.zeros(span.rows, bool)
    if _rows_adjacent(span):
        page, row = np.divmod(np.arange(span.rows) + span.first_row, span.page_rows)
        follows[1:] = row[1:] > 0
        if (span.table[:, 1] == span.page_rows * _row_bytes(span)).all():
            follows[1:] |= np.diff(span.pages[page]) == 1
    return follows


def _fragments(part: _Part, starts: Column) -> Fragments:
    size = _row_bytes(part.source)[:, None] * np.diff(starts, append=part.source.rows)
    sides = (_addresses(span, starts).ravel() for span in (part.source, part.target))
    return Fragments(part.routes.repeat(len(starts)), next(sides), next(sides), size.ravel())


def _addresses(span: Span, rows: Column) -> Column:
    page, row = np.divmod(rows + span.first_row, span.page_rows)
    address, page_stride, row_stride = (span.table[:, [column]] for column in range(3))
    at: Column = address + span.pages[page] * page_stride + row * row_stride
    return at
