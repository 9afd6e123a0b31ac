"""Two Triton kernels, for NVIDIA and AMD: one copies a span to a span, and one sums a span.

Each takes only the address of a plan, which `plans.py` describes. So neither is ever compiled
again for other arguments, and one launch serves any number of layers and pages. The programs of a
launch take the plan's tiles in turn, so their number bounds the share of the GPU that it uses.
"""

import triton
import triton.language as tl

from kvbus.transport.device import plans

ROUTES = tl.constexpr(plans.Header.ROUTES.value)
TILES = tl.constexpr(plans.Header.TILES.value)
SUMS = tl.constexpr(plans.Header.SUMS.value)
SOURCE_LIST = tl.constexpr(plans.Header.SOURCE_LIST.value)
TARGET_LIST = tl.constexpr(plans.Header.TARGET_LIST.value)
HEADER_SIZE = tl.constexpr(plans.Header.SIZE.value)

WORD_BYTES = tl.constexpr(plans.Row.WORD_BYTES.value)
FIRST_WORD = tl.constexpr(plans.Row.FIRST_WORD.value)
END_WORD = tl.constexpr(plans.Row.END_WORD.value)
HEADS = tl.constexpr(plans.Row.HEADS.value)
ITEM_WORDS = tl.constexpr(plans.Row.ITEM_WORDS.value)
PLACE = tl.constexpr(plans.Row.PLACE.value)
SOURCE_ARRAY = tl.constexpr(plans.Row.SOURCE_ARRAY.value)
TARGET_ARRAY = tl.constexpr(plans.Row.TARGET_ARRAY.value)
ROW_SIZE = tl.constexpr(plans.Row.SIZE.value)


@triton.jit
def _count(field: tl.tensor) -> tl.tensor:
    """A field in 32 bits, in which a GPU divides several times faster."""
    return tl.load(field).to(tl.int32)


@triton.jit
def _words(route: tl.tensor, tile: tl.tensor, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A tile's word numbers within its route, and which of them are wanted."""
    first = _count(route + FIRST_WORD)
    word = first + tile * TILE + tl.arange(0, TILE)
    wanted = word < _count(route + END_WORD)
    return tl.where(wanted, word, first), wanted


@triton.jit
def _addresses(
    plan: tl.tensor, route: tl.tensor, word: tl.tensor, LIST: tl.constexpr, ARRAY: tl.constexpr
) -> tl.tensor:
    """Where these words lie on one side."""
    item_words, heads = _count(route + ITEM_WORDS), _count(route + HEADS)
    item = word // item_words
    row, page_rows = item // heads + _count(plan + LIST + 1), _count(plan + LIST + 2)
    page = tl.load(plan + tl.load(plan + LIST) + row // page_rows)
    array = route + ARRAY
    at = tl.load(array) + page * tl.load(array + 1) + (row % page_rows) * tl.load(array + 2)
    at += (item % heads) * tl.load(array + 3)
    return at + (word % item_words) * tl.load(route + WORD_BYTES)


@triton.jit
def _move(target: tl.tensor, source: tl.tensor, wanted: tl.tensor, TYPE: tl.constexpr) -> None:
    data = tl.load(source.to(tl.pointer_type(TYPE)), mask=wanted)
    tl.store(target.to(tl.pointer_type(TYPE)), data, mask=wanted)


@triton.jit
def _move_16(target: tl.tensor, source: tl.tensor, wanted: tl.tensor) -> None:
    """No type has 16 bytes, but an aligned pair of int64 compiles to one load and one store."""
    half = tl.arange(0, 2)[None, :]
    here = tl.multiple_of(source.to(tl.pointer_type(tl.int64))[:, None] + half, (16, 16))
    there = tl.multiple_of(target.to(tl.pointer_type(tl.int64))[:, None] + half, (16, 16))
    tl.store(there, tl.load(here, mask=wanted[:, None]), mask=wanted[:, None])


@triton.jit(do_not_specialize=["address"])
def copy_span(address: tl.int64, TILE: tl.constexpr) -> None:
    plan = address.to(tl.pointer_type(tl.int64))
    tiles = _count(plan + TILES)
    turn, turns = tl.program_id(0), _count(plan + ROUTES) * tiles
    while turn < turns:
        route = plan + HEADER_SIZE + ROW_SIZE * (turn // tiles)
        word, wanted = _words(route, turn % tiles, TILE)
        source = _addresses(plan, route, word, SOURCE_LIST, SOURCE_ARRAY)
        target = _addresses(plan, route, word, TARGET_LIST, TARGET_ARRAY)
        word_bytes = _count(route + WORD_BYTES)
        if word_bytes == 16:
            _move_16(target, source, wanted)
        elif word_bytes == 8:
            _move(target, source, wanted, tl.int64)
        elif word_bytes == 4:
            _move(target, source, wanted, tl.int32)
        elif word_bytes == 2:
            _move(target, source, wanted, tl.int16)
        else:
            _move(target, source, wanted, tl.int8)
        turn += tl.num_programs(0)


@triton.jit
def _read(source: tl.tensor, wanted: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    return tl.load(source.to(tl.pointer_type(TYPE)), mask=wanted, other=0).to(tl.uint64)


@triton.jit(do_not_specialize=["address"])
def sum_span(address: tl.int64, TILE: tl.constexpr) -> None:
    """Each program stores its share of the two sums of `checksums.py`, modulo 2 ** 64."""
    plan = address.to(tl.pointer_type(tl.int64))
    plain, weighted = tl.full((TILE,), 0, tl.uint64), tl.full((TILE,), 0, tl.uint64)
    tiles = _count(plan + TILES)
    turn, turns = tl.program_id(0), _count(plan + ROUTES) * tiles
    while turn < turns:
        route = plan + HEADER_SIZE + ROW_SIZE * (turn // tiles)
        word, wanted = _words(route, turn % tiles, TILE)
        source = _addresses(plan, route, word, SOURCE_LIST, SOURCE_ARRAY)
        word_bytes = tl.load(route + WORD_BYTES)
        if word_bytes == 4:
            value = _read(source, wanted, tl.uint32)
        elif word_bytes == 2:
            value = _read(source, wanted, tl.uint16)
        else:
            value = _read(source, wanted, tl.uint8)
        place = tl.load(route + PLACE) + word * word_bytes
        share = value << ((place & 3) * 8).to(tl.uint64)
        plain += share
        weighted += share * (place >> 2).to(tl.uint64)
        turn += tl.num_programs(0)
    sums = tl.load(plan + SUMS).to(tl.pointer_type(tl.uint64)) + 2 * tl.program_id(0)
    tl.store(sums, tl.sum(plain))
    tl.store(sums + 1, tl.sum(weighted))


INTERPRETED = not isinstance(copy_span, triton.runtime.JITFunction)
