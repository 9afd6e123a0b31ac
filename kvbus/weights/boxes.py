"""Boxes: the parts of a tensor that slices of step 1 select."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from kvbus.errors import UsageError

# For each axis, where the box starts and stops.
Box = tuple[tuple[int, int], ...]


def at(start: Sequence[int], shape: Sequence[int]) -> Box:
    return tuple((first, first + size) for first, size in zip(start, shape, strict=True))


def whole(shape: Sequence[int]) -> Box:
    return tuple((0, size) for size in shape)


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in box)


def count(box: Box) -> int:
    return math.prod(shape_of(box))


def of_slices(name: str, shape: tuple[int, ...], slices: slice | Sequence[slice]) -> Box:
    """Unlike NumPy, it refuses a slice that runs past the end: that is a wrong shape."""
    given = tuple(slices) if isinstance(slices, tuple | list) else (slices,)
    if len(given) > len(shape) or not all(
        isinstance(each, slice) and each.step in (None, 1) for each in given
    ):
        raise UsageError(f"{name!r} takes up to {len(shape)} slices of step 1, not {slices!r}")
    box = list(whole(shape))
    for axis, (each, size) in enumerate(zip(given, shape, strict=False)):
        if any(abs(end or 0) > size for end in (each.start, each.stop)):
            raise UsageError(f"{name!r} has shape {shape}, so axis {axis} has no {each!r}")
        start, stop, _ = each.indices(size)
        box[axis] = start, max(start, stop)
    return tuple(box)


def common(one: Box, other: Box) -> Box:
    """Their intersection, which has a count of 0 if they don't meet."""
    starts = [max(a[0], b[0]) for a, b in zip(one, other, strict=True)]
    stops = [min(a[1], b[1]) for a, b in zip(one, other, strict=True)]
    return tuple((start, max(start, stop)) for start, stop in zip(starts, stops, strict=True))


def within(outer: Box, inner: Box) -> tuple[slice, ...]:
    """The index that selects `inner` from an array that holds `outer`."""
    return tuple(slice(b[0] - a[0], b[1] - a[0]) for a, b in zip(outer, inner, strict=True))


def tile(shape: Sequence[int], boxes: Collection[Box]) -> bool:
    """Whether these distinct, non-empty boxes are the cells of a grid that covers `shape`."""
    cells = 1
    for axis, size in enumerate(shape):
        cuts = sorted({box[axis] for box in boxes})
        if [*(start for start, _ in cuts), size] != [0, *(stop for _, stop in cuts)]:
            return False
        cells *= len(cuts)
    return cells == len(boxes)
