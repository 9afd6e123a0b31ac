"""An allocator of page numbers, and the arithmetic between tokens and pages."""

from __future__ import annotations

import threading
from typing import Any

import numpy as np

from kvbus import limits
from kvbus.errors import UsageError
from kvbus.layout.indices import as_indices, check_distinct, check_within
from kvbus.layout.moves import Pages, pages_for


class PageAllocator:
    """Hands out the numbers below `pages`, most recently freed first. Safe across threads."""

    def __init__(self, pages: int) -> None:
        self._available = limits.integer("pages", pages)
        self._free = np.arange(self._available, dtype=np.int64)[::-1].copy()
        self._taken = np.zeros(self._available, bool)
        self._lock = threading.Lock()

    @property
    def available(self) -> int:
        return self._available

    def allocate(self, count: int) -> Pages | None:
        """`count` pages, or None if there are fewer free."""
        count = limits.integer("count", count)
        with self._lock:
            if count > self._available:
                return None
            self._available -= count
            pages = self._free[self._available : self._available + count][::-1].copy()
            self._taken[pages] = True
            return pages

    def free(self, pages: Any) -> None:
        """Take pages back. If any of them is not allocated, this raises and frees none."""
        listed = as_indices("pages", pages)
        check_within("page", listed, len(self._taken))
        check_distinct("page", listed)
        with self._lock:
            if not self._taken[listed].all():
                raise UsageError(f"page {listed[~self._taken[listed]][0]} is not allocated")
            self._taken[listed] = False
            self._free[self._available : self._available + len(listed)] = listed[::-1]
            self._available += len(listed)


def page_count(num_tokens: int, page_size: int) -> int:
    """How many pages `num_tokens` fill."""
    return pages_for(limits.integer("num_tokens", num_tokens), _size(page_size))


def page_indices(token_indices: Any, page_size: int) -> Pages:
    """The pages behind a request's token slots, which must fill each page in order."""
    size, slots = _size(page_size), as_indices("token_indices", token_indices)
    pages = slots[::size] // size
    position = np.arange(len(slots))
    stray = np.flatnonzero(
        (slots != pages[position // size] * size + position % size) | (slots < 0)
    )
    if stray.size:
        raise UsageError(
            f"token {stray[0]} is in slot {slots[stray[0]]}, "
            f"which breaks the order of pages of {size} tokens"
        )
    return pages


def _size(page_size: int) -> int:
    return limits.integer("page_size", page_size, 1)
