"""Index lists from callers: converted, copied and checked without a Python loop."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from kvbus import limits
from kvbus.errors import ErrorCode, TransferError, UsageError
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


class IndexReader:
    """Reads the index lists of one call, without waiting for any that lie on a device.

    Such a list is copied on the caller's own stream, behind the kernels that compute it. Its array
    is handed out at once, and is filled and checked when that copy has arrived.
    """

    def __init__(self) -> None:
        self._events: list[Any] = []
        self._on_arrival: list[Callable[[], object]] = []

    @property
    def pending(self) -> bool:
        return bool(self._events)

    def read(self, what: str, values: Any) -> Pages:
        if not hasattr(values, "data_ptr") or values.device.type == "cpu":
            return as_indices(what, values)
        try:
            stream = (
                importlib.import_module("torch").get_device_module(values.device).current_stream
            )
            on_host = values.to("cpu", non_blocking=True).numpy()  # torch pins it
            event = stream(values.device).record_event()
        except (TypeError, ValueError, RuntimeError) as error:
            raise UsageError(f"{what} must be a flat sequence of integers: {error}") from None
        indices = as_indices(what, on_host)  # its shape and type are known, if not its values
        self._events.append(event)
        self._on_arrival.append(partial(np.copyto, indices, on_host, "unsafe"))
        return indices

    def check(self, check: Callable[..., None], *args: Any) -> None:
        """Run a check of values that were read: now, or when they have arrived."""
        if self._events:
            self._on_arrival.append(partial(check, *args))
        else:
            check(*args)

    def arrived(self) -> bool:
        """Whether all lists have reached the host. It never blocks.

        A failed check raises TransferError and not UsageError, since the caller's call has
        returned.
        """
        if not all(event.query() for event in self._events):
            return False
        steps, self._events, self._on_arrival = self._on_arrival, [], []
        try:
            for step in steps:
                step()
        except UsageError as error:
            raise TransferError(ErrorCode.BAD_INDICES, str(error)) from None
        return True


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
