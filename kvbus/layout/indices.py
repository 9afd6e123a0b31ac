"""Index lists from callers: converted, copied and checked without a Python loop."""

from __future__ import annotations

from typing import Any

import numpy as np

from kvbus import limits
from kvbus.errors import UsageError
from kvbus.layout.moves import Pages

_FEW = 32  # up to here, Python is quicker than a call of NumPy


def as_indices(what: str, values: Any) -> Pages:
    """A private int64 copy of any integer sequence, array or tensor."""
    if isinstance(values, range):
        limits.integer(f"the length of {what}", len(values), 0, limits.TOKENS_PER_ROOM)
        return np.arange(values.start, values.stop, values.step, dtype=np.int64)
    try:
        array = np.asarray(values.cpu() if hasattr(values, "data_ptr") else values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"{what} must be a flat sequence of integers: {error}") from None
    if array.ndim != 1:
        raise UsageError(f"{what} must be a flat sequence of integers, not of shape {array.shape}")
    if array.size and array.dtype.kind not in "iu":
        raise UsageError(f"{what} must be 64-bit integers, not {array.dtype}")
    limits.integer(f"the length of {what}", array.size, 0, limits.TOKENS_PER_ROOM)
    return array.astype(np.int64)


def all_within(indices: Pages, capacity: int) -> bool:
    # Seen as unsigned, a negative index is huge, so one pass finds both kinds.
    unsigned = indices.view(np.uint64)
    if unsigned.size > _FEW:
        return bool(unsigned.max() < capacity)
    return max(unsigned.tolist(), default=-1) < capacity


def check_within(what: str, indices: Pages, capacity: int) -> None:
    if not all_within(indices, capacity):
        stray = indices[(indices < 0) | (indices >= capacity)][0]
        raise UsageError(f"{what} {stray} is out of range: the pool has {capacity}")


def check_distinct(what: str, indices: Pages) -> None:
    if indices.size > 1:
        ordered = np.sort(indices)
        repeated = ordered[1:][ordered[1:] == ordered[:-1]]
        if repeated.size:
            raise UsageError(f"{what} {repeated[0]} is listed twice")
