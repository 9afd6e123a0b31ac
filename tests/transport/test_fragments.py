"""The fragments of two spans, against the address of each byte."""

import numpy as np

from kvbus.transport.copy.span import Span
from kvbus.transport.engines import fragments


def random_span(rng, heads, item, rows, page_rows, first_row):
    """Groups of routes that share their pages, some with padding after each row or page."""
    count = -(-(first_row + rows) // page_rows)
    orders = np.arange(count), np.arange(count)[::-1], rng.permutation(count + 2)[:count]
    pages = orders[rng.integers(3)]
    table, base = [], 0
    while len(table) < len(heads):
        group = range(len(table), min(len(heads), len(table) + rng.integers(1, 5)))
        strides = heads[group] * item[group] + (rng.integers(4) == 0)
        page_stride = page_rows * strides.sum() + 8 * (rng.integers(4) == 0)
        starts = base + page_rows * (strides.cumsum() - strides)
        for route, start, stride in zip(group, starts, strides, strict=True):
            table.append((start, page_stride, stride, item[route], heads[route], item[route]))
        base += page_stride * (count + 2)
    return Span(np.array(table, np.int64), pages, page_rows, first_row, rows)


def addresses(span):
    page, row = span.locate(range(span.rows))
    for start, page_stride, row_stride, _, heads, item in span.table.tolist():
        for at in (start + page * page_stride + row * row_stride).tolist():
            yield from range(at, at + heads * item)


def test_they_hold_each_byte_once_and_stay_within_their_regions(monkeypatch):
    monkeypatch.setattr(fragments, "MIN_FRAGMENT_BYTES", 0)
    joined = 0
    for seed in range(600):
        rng = np.random.default_rng(seed)
        routes, rows = rng.integers(1, 7), int(rng.integers(1, 20))
        heads, item = rng.choice([1, 1, 1, 2], routes), rng.choice([2, 2, 4], routes)
        sizes = [int(size) for size in rng.integers(1, 5, 2)]
        paging = [(size, int(rng.integers(size))) for size in sizes]
        paging[1] = paging[0 if rng.integers(5) else 1]
        source, target = (random_span(rng, heads, item, rows, *each) for each in paging)
        regions = np.cumsum(rng.integers(6, size=(routes, 2)) == 0, axis=0)
        region_of = [tuple(pair) for pair in regions.tolist()]

        found = fragments.merged_fragments(source, target, regions)
        owners = [region_of[route] for route in np.repeat(range(routes), rows * heads * item)]
        expected = sorted(zip(addresses(source), addresses(target), owners, strict=True))
        assert expected == sorted(
            (here + byte, there + byte, region_of[route])
            for route, here, there, size in zip(*(c.tolist() for c in found), strict=True)
            for byte in range(size)
        ), seed
        joined += len(set(found.route.tolist())) < routes
    assert joined > 5


def test_head_major_pages_that_descend_on_both_sides_are_one_fragment():
    heads, rows, item = 2, 16, 256  # a page of 8 KiB, which by itself would be packed
    page_bytes = heads * rows * item
    table = np.array([(h * rows * item, page_bytes, item, item, 1, item) for h in range(heads)])
    source, target = (Span(table, np.arange(n, n - 40, -1), rows, 0, 40 * rows) for n in (50, 90))
    found = fragments.merged_fragments(source, target, np.zeros((heads, 2), np.int64))
    assert [column.tolist() for column in found] == [
        [0],
        [11 * page_bytes],
        [51 * page_bytes],
        [40 * page_bytes],
    ]
