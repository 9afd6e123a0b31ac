"""From a pairing's routes and a room's counts to the rows that must move.

Both sides run this arithmetic: the sender to know what to send, the receiver to know how many
bytes make the room complete.
"""

from __future__ import annotations

import contextlib
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from kvbus.errors import ErrorCode, TransferError
from kvbus.layout.planner import Route, Routes
from kvbus.layout.spec import AUX, KV, PoolSpec

Pages = NDArray[np.int64]


class Move(NamedTuple):
    """A range of rows, in a range of one section's routes, to be copied from prefill to decode.

    A row is a token, or a whole page of an opaque buffer. Rows count from the start of each side's
    index list. A move holds no address, so it can travel in a piece's header.
    """

    section: int
    first_route: int
    end_route: int
    source_row: int
    target_row: int
    rows: int


class ReceiverRequest(Protocol):
    """What a receiver asked for in `init`, as far as it decides which state rows move."""

    @property
    def prefix_tokens(self) -> int: ...
    @property
    def whole_pages(self) -> bool: ...
    @property
    def state_counts(self) -> Mapping[str, int]: ...


@dataclass(frozen=True)
class Section:
    """A group of routes that share an index list and page sizes, in layer order.

    The same rows move in all of them, so one `Move` can cover them all.
    """

    index: str
    per_token: bool
    window: int
    source_rows: int  # in a page
    target_rows: int
    routes: Routes
    layers: list[int]
    offsets: list[int]  # the bytes in one row of all routes before each, and of all


class Sections:
    """One pairing's routes, grouped into sections so that a chunk of any size is a few Moves.

    Both sides build it from the same routes, and so number the sections alike.
    """

    def __init__(self, source: PoolSpec, target: PoolSpec, routes: Routes) -> None:
        self.source = source
        self.target = target
        grouped: dict[tuple[str, bool, int, int, int], list[Route]] = defaultdict(list)
        for route in routes:
            _check_route(route, source, target)
            here, there = source.buffer(route.source), target.buffer(route.target)
            key = there.index, there.per_token, there.window or 0, here.rows, there.rows
            grouped[key].append(route)
        self.all = [self._section(key, found) for key, found in sorted(grouped.items())]
        self.has_kv = any(section.index == KV for section in self.all)
        self.has_state = any(section.index not in (KV, AUX) for section in self.all)
        self.aux = [
            Move(number, 0, len(section.routes), 0, 0, 1)
            for number, section in enumerate(self.all)
            if section.index == AUX
        ]
        self.aux_bytes = sum(map(self.nbytes, self.aux))

    def _section(self, key: tuple[str, bool, int, int, int], routes: list[Route]) -> Section:
        buffer = self.target.buffer
        routes.sort(key=lambda route: buffer(route.target).layer)
        sizes = (route.heads * buffer(route.target).item_bytes for route in routes)
        layers = [buffer(route.target).layer for route in routes]
        return Section(*key, tuple(routes), layers, [0, *accumulate(sizes)])

    def nbytes(self, move: Move) -> int:
        offsets = self.all[move.section].offsets
        return move.rows * (offsets[move.end_route] - offsets[move.first_route])

    def split(self, move: Move, max_bytes: int) -> Iterator[Move]:
        """Cut `move` into pieces of at most `max_bytes`, or else of one row of one route.

        Routes stay whole where they can: many pages of one buffer copy faster than a few of each.
        """
        if self.nbytes(move) <= max_bytes:
            yield move
            return
        first, offsets = move.first_route, self.all[move.section].offsets
        while first < move.end_route:
            fitting = bisect_right(offsets, offsets[first] + max_bytes // move.rows) - 1
            end = max(first + 1, min(fitting, move.end_route))
            yield from self.split_rows(move._replace(first_route=first, end_route=end), max_bytes)
            first = end

    def split_rows(self, move: Move, max_bytes: int) -> Iterator[Move]:
        """Cut `move` by rows alone into pieces of at most `max_bytes`, or else of one row.

        Cuts fall between the source's pages where they can, since whole pages merge into fragments.
        """
        step = max(1, max_bytes * move.rows // self.nbytes(move))
        page_rows, done = self.all[move.section].source_rows, 0
        while done < move.rows:
            rows = min(step, move.rows - done)
            if page_rows <= rows < move.rows - done:
                rows -= (move.source_row + done + rows) % page_rows
            yield Move(*move[:3], move.source_row + done, move.target_row + done, rows)
            done += rows

    def kv(self, tokens: range, layers: range, first_page: int) -> Iterator[Move]:
        """The moves for `tokens` of `layers`, from a list that starts at page `first_page`."""
        page_size = self.source.page_size
        for number, section in enumerate(self.all):
            if section.index != KV or not tokens:
                continue
            first = bisect_left(section.layers, layers.start)
            end = bisect_left(section.layers, layers.stop)
            rows, skipped = tokens, first_page * page_size
            if not section.per_token:  # a page counts as one row, and goes with its last token
                rows = range(tokens.start // page_size, pages_for(tokens.stop, page_size))
                skipped = first_page
            if first < end:
                yield Move(number, first, end, rows.start - skipped, rows.start, len(rows))

    def state(
        self, num_tokens: int, source_counts: Mapping[str, int], request: ReceiverRequest
    ) -> Iterator[Move]:
        """The moves for all state, given the length of each of the sender's index lists."""
        target_counts = request.state_counts
        for number, section in enumerate(self.all):
            if section.index in (KV, AUX):
                continue
            for side, counts in (("sender", source_counts), ("receiver", target_counts)):
                if section.index not in counts:
                    raise mismatch(f"the {side} gave no indices for state {section.index!r}")
            sent, wanted = source_counts[section.index], target_counts[section.index]
            if section.per_token:
                source_row, target_row, rows = _last_tokens(section, num_tokens, sent, request)
            elif sent == wanted:
                source_row, target_row, rows = 0, 0, sent * section.source_rows
            else:
                raise mismatch(
                    f"state {section.index!r} differs: "
                    f"the sender has {sent} entries, the receiver expects {wanted}"
                )
            if rows:
                yield Move(number, 0, len(section.routes), source_row, target_row, rows)


def pages_for(tokens: int, page_size: int) -> int:
    return -(-tokens // page_size)


def mismatch(message: str) -> TransferError:
    return TransferError(ErrorCode.MISMATCH, message)


def _last_tokens(
    section: Section, tokens: int, sent: int, request: ReceiverRequest
) -> tuple[int, int, int]:
    """The source row, target row and row count for per-token state.

    Both index lists end at the prompt's last page, but they may start at different tokens.
    """
    wanted = request.state_counts[section.index]
    source_first = (pages_for(tokens, section.source_rows) - sent) * section.source_rows
    target_first = (pages_for(tokens, section.target_rows) - wanted) * section.target_rows
    source_first, target_first = min(source_first, tokens), min(target_first, tokens)
    needed = max(0, tokens - section.window) if section.window else 0
    if not (
        0 <= target_first <= max(needed, request.prefix_tokens)
        and 0 <= source_first <= max(needed, target_first)
    ):
        raise mismatch(
            f"state {section.index!r} needs tokens {needed} to {tokens}, but the sender's "
            f"{sent} pages start at token {source_first} and the receiver's {wanted} at "
            f"{target_first}"
        )
    # With a count of whole pages, the window may truly start up to a page sooner.
    slack = section.target_rows - 1 if request.whole_pages else 0
    first = max(source_first, target_first, needed - slack)
    return first - source_first, first - target_first, tokens - first


def _check_route(route: Route, source: PoolSpec, target: PoolSpec) -> None:
    """Refuse a route that leaves its buffers: it may come from a peer, and becomes addresses."""
    with contextlib.suppress(IndexError):
        here, there = source.buffer(route.source), target.buffer(route.target)
        if (
            here.key == there.key
            and here.item_bytes == there.item_bytes
            and here.per_token == there.per_token
            and (here.per_token or here.rows == there.rows)
            and route.source_head + route.heads <= here.item_count
            and route.target_head + route.heads <= there.item_count
            and (route.heads == 1 or not (here.elements or there.elements))
        ):
            return
    raise TransferError(ErrorCode.PROTOCOL, f"{route} does not fit the two pools")
