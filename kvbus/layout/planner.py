"""The planner: which prefill rank sends which heads of which buffer to a decode rank.

A plan is the intersection of what the two sides hold. Equal TP, unequal TP, replicated heads,
MLA, PP and draft layers are all that one case. Its size depends on buffers, never on tokens.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import msgspec

from kvbus.layout import compat
from kvbus.layout.spec import AUX, BufferSpec, Count, PoolSpec, Position, Seat, Size


class Route(msgspec.Struct, frozen=True, array_like=True):
    """Some heads of one source buffer, going to one target buffer. Head numbers are local."""

    source: Count
    target: Count
    source_head: Count
    target_head: Count
    heads: Size


Routes = tuple[Route, ...]


class _Holder(NamedTuple):
    """A prefill rank that holds a buffer: its seat, and the buffer's number in its pool."""

    seat: Seat
    number: int
    buffer: BufferSpec


def plan(prefill: Mapping[Seat, PoolSpec], decode: PoolSpec) -> dict[Seat, Routes]:
    """Plan one decode rank's share of a hand-off from a whole prefill DP group.

    Returns the routes from each prefill rank that takes part in this rank's rooms. One with
    nothing to send may still take part, so that every idle rank hears of each room from someone.
    Raises TransferError if the two sides can't pair.
    """
    holders: dict[tuple[str, int, str], list[_Holder]] = defaultdict(list)
    for seat, pool in sorted(prefill.items()):
        compat.check_pools(pool, decode)
        for number, buffer in enumerate(pool.buffers):
            if buffer.index != AUX or pool.position.pp == pool.position.pp_size - 1:
                holders[buffer.key].append(_Holder(seat, number, buffer))
    stages = {pool.position.pp: pool.layer_range for pool in prefill.values()}
    compat.check_layer_coverage("prefill", decode.layers, stages.values())
    _check_nothing_left_behind(holders, decode)

    first = next(iter(prefill.values()))
    favourite = _favourite_tp(first.position, decode.position)
    routes: dict[Seat, list[Route]] = defaultdict(list)
    for number, target in enumerate(decode.buffers):
        candidates = holders.get(target.key, [])
        if not candidates and (target.index == AUX or decode.is_draft(target.layer)):
            continue
        for holder, heads in _cover(target, candidates, favourite):
            page_sizes = prefill[holder.seat].page_size, decode.page_size
            compat.check_buffers(holder.buffer, target, page_sizes)
            routes[holder.seat] += _routes(holder, number, target, heads)

    for seat, pool in prefill.items():
        if _anchor(pool.position, decode.position) == decode.position.seat:
            routes.setdefault(seat, [])
    if not routes:  # a decode rank that needs nothing must still learn how each room ends
        routes[first.position.pp_size - 1, favourite] = []
    return {seat: tuple(found) for seat, found in sorted(routes.items())}


def _check_nothing_left_behind(
    holders: Mapping[tuple[str, int, str], list[_Holder]], decode: PoolSpec
) -> None:
    held = {buffer.key for buffer in decode.buffers}
    for key, (holder, *_) in holders.items():
        index, layer, _kind = key
        if index != AUX and layer in decode.layer_range and key not in held:
            raise compat.refusal(f"buffers differ: prefill has {holder.buffer}, decode has none")


def _cover(
    target: BufferSpec, holders: list[_Holder], favourite_tp: int
) -> Iterator[tuple[_Holder, range]]:
    """Cut the target's heads into ranges, each from the holder nearest to `favourite_tp`."""
    if not holders:
        raise compat.refusal(f"buffers differ: prefill has none, decode has {target}")
    head, end = target.head_range.start, target.head_range.stop
    while head < end:
        having = [holder for holder in holders if head in holder.buffer.head_range]
        if not having:
            raise compat.refusal(
                f"heads of {target} differ: decode needs head {head} of {target.total_heads}, "
                f"and no prefill rank holds it among {holders[0].buffer.total_heads}"
            )
        chosen = min(having, key=lambda holder: abs(holder.seat[1] - favourite_tp))
        stop = min(end, chosen.buffer.head_range.stop)
        yield chosen, range(head, stop)
        head = stop


def _routes(holder: _Holder, number: int, target: BufferSpec, heads: range) -> list[Route]:
    source = holder.buffer
    if not target.splittable:
        return [Route(holder.number, number, 0, 0, 1)]
    # Between two head-major buffers, a route for each head makes a page's tokens one fragment.
    head_major = all(b.rows > 1 and b.row_stride == b.item_bytes for b in (source, target))
    step = 1 if head_major and len(heads) <= 128 else len(heads)
    return [
        Route(holder.number, number, head - source.first_head, head - target.first_head, step)
        for head in heads[::step]
    ]


def _favourite_tp(prefill: Position, decode: Position) -> int:
    """The prefill TP rank that this decode rank prefers, for heads that several hold.

    It is the one at the same fraction of the TP group. Where prefill has more TP ranks, decode's DP
    and PP ranks spread over the candidates, to share the load.
    """
    across = max(1, prefill.tp_size // decode.tp_size)
    turn = (decode.dp * decode.pp_size + decode.pp) % across
    return decode.tp * prefill.tp_size // decode.tp_size + turn


def _anchor(prefill: Position, decode: Position) -> Seat:
    """The decode rank that opens every room with this prefill rank, even with nothing to move."""
    return (
        prefill.pp * decode.pp_size // prefill.pp_size,
        prefill.tp * decode.tp_size // prefill.tp_size,
    )
