"""The planner: which prefill rank sends which heads of which buffer to a decode rank.

A plan is the intersection of what the two sides hold. Equal TP, unequal TP, replicated heads,
MLA, PP and draft layers are all that one case. Its size depends on buffers, never on tokens.

Where the two sides keep the same KV in different forms, such as fused and apart, their buffers'
parts are paired in place of the buffers.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import msgspec

from kvbus.errors import TransferError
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
_Key = tuple[str, int, str]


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
    holders: dict[_Key, list[_Holder]] = defaultdict(list)
    for seat, pool in sorted(prefill.items()):
        compat.check_pools(pool, decode)
        for number, buffer in enumerate((*pool.buffers, *pool.parts)):
            if buffer.index != AUX or pool.position.pp == pool.position.pp_size - 1:
                holders[buffer.key].append(_Holder(seat, number, buffer))
    stages = {pool.position.pp: pool.layer_range for pool in prefill.values()}
    compat.check_layer_coverage("prefill", decode.layers, stages.values())
    _check_nothing_left_behind(prefill.values(), decode)

    first = next(iter(prefill.values()))
    favourite = _favourite_tp(first.position, decode.position)
    routes: dict[Seat, list[Route]] = defaultdict(list)
    for number in _targets(holders, first.page_size, decode):
        target = decode.buffer(number)
        candidates = holders.get(target.key, [])
        if not candidates and (target.index == AUX or decode.is_draft(target.layer)):
            continue
        if candidates and compat.left_out(candidates[0].buffer, target):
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


def uses_other_forms(source: PoolSpec, target: PoolSpec, routes: Routes) -> bool:
    """Whether any route begins or ends in a part, or in items that are not contiguous."""
    ends = (end for r in routes for end in (source.buffer(r.source), target.buffer(r.target)))
    return any(end.within or end.elements for end in ends)


def _targets(
    holders: Mapping[_Key, list[_Holder]], page_size: int, decode: PoolSpec
) -> Iterator[int]:
    """Decode's buffers, each replaced by its parts if prefill can fill those and not the whole."""
    parts = decode.parts_by_buffer()
    for number, whole in enumerate(decode.buffers):
        own = parts.get(number, [])
        by_parts = own and all(decode.buffer(part).key in holders for part in own)
        if by_parts and not _fits(holders.get(whole.key), whole, (page_size, decode.page_size)):
            yield from own
        else:
            yield number


def _fits(holders: list[_Holder] | None, target: BufferSpec, page_sizes: tuple[int, int]) -> bool:
    try:
        for holder, _ in _cover(target, holders or [], 0):
            compat.check_buffers(holder.buffer, target, page_sizes)
    except TransferError:
        return False
    return True


def _check_nothing_left_behind(prefill: Iterable[PoolSpec], decode: PoolSpec) -> None:
    held = {buffer.key for buffer in (*decode.buffers, *decode.parts)}
    for pool in prefill:
        parts = pool.parts_by_buffer()
        for number, buffer in enumerate(pool.buffers):
            if buffer.index == AUX or buffer.layer not in decode.layer_range or buffer.key in held:
                continue
            if number not in parts or any(pool.buffer(n).key not in held for n in parts[number]):
                raise compat.refusal(f"buffers differ: prefill has {buffer}, decode has none")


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
    # A span has no axis to spare for an item's elements, so there they take the place of heads.
    by_head = source.elements or target.elements or (head_major and len(heads) <= 128)
    step = 1 if by_head else len(heads)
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
