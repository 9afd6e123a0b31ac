"""Buffer: how a caller describes memory that is not a plain K or V array."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import msgspec

from kvbus import limits
from kvbus.errors import UsageError
from kvbus.layout import dtypes
from kvbus.layout.memory import Memory
from kvbus.layout.model import KVLayout, Rank, check_range, heads_of, layers_of
from kvbus.layout.spec import AUX, KV, BufferSpec


@dataclass(frozen=True, eq=False)
class Buffer:
    """Some memory, and the part of the model that it holds.

    `data` is an array or tensor viewed as [pages, rows, heads, item...] or, with one head,
    [pages, rows, item]. Any strides will do, so a head-major, fused or transposed cache is
    described by a view. An item of several axes must be contiguous.

    Args:
        kind: What it holds, such as "k" or "k_scale". Buffers pair by kind, layer and state.
        layer: The global layer id.
        state: The name of its own index list, given as `state={name: indices}`. By default it is
            indexed by the room's KV pages.
        per_token: For state: rows are tokens, and the list ends at the prompt's last page, so
            page sizes can be converted. Otherwise entries are moved whole, one for one.
        window: For state: only this many of the last tokens matter. Implies `per_token`.
        opaque: Only the engine knows the order of the bytes. `data` is [pages, bytes], or
            [pages, heads, bytes] where heads lie apart. Pages are moved whole.
        total_heads: Heads across all TP ranks: by default the layout's, and 1 for data that
            every rank holds. A tuple names groups that lie side by side and are sharded apart.
        heads: The global heads held here, where they don't follow from the TP rank.
        dtype: The element type, where `data` holds it as raw integers.
        parts: All of the same KV again, as views of `data`, such as the K and the V of a fused
            cache. They move in its place if the peer has no buffer of its kind and form.
        optional: For aux: the row is left out if the peer's has another size.
    """

    data: Any
    kind: str
    layer: int
    _: KW_ONLY
    state: str | None = None
    per_token: bool = False
    window: int | None = None
    opaque: bool = False
    total_heads: int | tuple[int, ...] | None = None
    heads: range | None = None
    dtype: Any = None
    parts: Sequence[Buffer] = ()
    optional: bool = False

    @classmethod
    def from_address(
        cls,
        address: int,
        shape: Sequence[int],
        dtype: Any,
        kind: str,
        layer: int,
        *,
        strides: Sequence[int] | None = None,
        device: str = "cpu",
        owner: object = None,
        **holds: Any,
    ) -> Buffer:
        """Describe a raw pointer. `strides` are in bytes; `owner` is kept alive with the pool."""
        return cls(Memory.at(address, shape, dtype, strides, device, owner), kind, layer, **holds)

    def __str__(self) -> str:
        return f"buffer {self.kind!r} in layer {self.layer}"


@dataclass(frozen=True)
class Placed:
    """A buffer, or one group of its heads, as the pool holds it: its spec and its address."""

    spec: BufferSpec
    address: int
    memory: Memory


def place(buffer: Buffer, layout: KVLayout, rank: Rank) -> Iterator[Placed]:
    """Check `buffer` against the rank that holds it. Yields one part for each group of heads."""
    memory = Memory.of(buffer.data)
    _check_labels(buffer, layout, rank)
    elements = _elements(buffer, memory)
    sizes, (page_stride, row_stride, head_stride), item_bytes = _axes(buffer, memory, elements)
    pages, rows, count = sizes
    per_token = not buffer.opaque and (
        buffer.state is None or buffer.per_token or buffer.window is not None
    )
    if buffer.state is None and per_token and rows != layout.page_size:
        raise UsageError(f"{buffer} has {rows} tokens a page, the layout {layout.page_size}")

    groups = _head_groups(buffer, memory, layout, rank)
    splittable = not (buffer.opaque and len(memory.shape) == 2)
    expected = sum(len(heads) for heads, _ in groups)
    if splittable and count != expected:
        raise UsageError(
            f"{buffer} has {count} heads, but TP rank {rank.tp} of {rank.tp_size} holds {expected}"
        )

    address = memory.address
    for number, (heads, total) in enumerate(groups):
        spec = BufferSpec(
            index=buffer.state or KV,
            kind=buffer.kind if len(groups) == 1 else f"{buffer.kind}[{number}]",
            layer=int(buffer.layer),
            dtype=_dtype(buffer, memory, layout),
            first_head=heads.start,
            heads=len(heads),
            total_heads=total,
            pages=pages,
            rows=rows,
            item_bytes=item_bytes,
            page_stride=page_stride,
            row_stride=row_stride,
            head_stride=head_stride,
            per_token=per_token,
            splittable=splittable,
            window=None if buffer.window is None else int(buffer.window),
            elements=elements,
        )
        yield Placed(spec, address, memory)
        address += len(heads) * head_stride


def place_parts(
    buffer: Buffer, number: int, placed: list[Placed], layout: KVLayout, rank: Rank
) -> Iterator[BufferSpec]:
    """Check the parts of `buffer`, which is the pool's buffer `number` and became `placed`."""
    whole = placed[0]
    for part in buffer.parts:
        if not isinstance(part, Buffer) or part.parts:
            raise UsageError(f"each part of {buffer} must be a Buffer with no parts of its own")
        if len(placed) > 1:
            raise UsageError(f"{buffer} has groups of heads, so it can't have parts")
        if (part.layer, part.state) != (buffer.layer, buffer.state):
            raise UsageError(f"{part} must have the layer and state of {buffer}, whose part it is")
        for view in place(part, layout, rank):
            offset = view.address - whole.address
            inside = 0 <= offset <= whole.spec.extent - view.spec.extent
            same = (view.spec.pages, view.memory.device) == (whole.spec.pages, whole.memory.device)
            if not (inside and same):
                raise UsageError(f"{part} is no view of all the pages of {buffer}; is it a copy?")
            yield msgspec.structs.replace(view.spec, within=(number, offset))


def place_aux(number: int, data: Any) -> Placed:
    """An aux array [slots, ...], taken as one opaque row of bytes a slot."""
    memory = Memory.of(data.data if isinstance(data, Buffer) else data)
    what = f"aux buffer {number}"
    if not memory.shape:
        raise UsageError(f"{what} must have a row for each slot, but it is a scalar")
    row_bytes = _item_bytes(what, memory, leading_axes=1)
    spec = BufferSpec(
        index=AUX,
        kind=str(number),
        layer=0,
        dtype="uint8",
        first_head=0,
        heads=1,
        total_heads=1,
        pages=memory.shape[0],
        rows=1,
        item_bytes=row_bytes,
        page_stride=memory.strides[0],
        row_stride=row_bytes,
        head_stride=row_bytes,
        per_token=False,
        optional=isinstance(data, Buffer) and bool(data.optional),
    )
    rows = replace(memory, shape=(spec.pages, row_bytes), strides=(spec.page_stride, 1))
    return Placed(spec, memory.address, replace(rows, dtype="uint8"))


def _check_labels(buffer: Buffer, layout: KVLayout, rank: Rank) -> None:
    limits.name("a buffer's kind", buffer.kind)
    held = layers_of(layout, rank)
    if limits.integer("a buffer's layer", buffer.layer) not in held:
        raise UsageError(f"{buffer} lies outside this rank's layers, {held}")
    if buffer.state is not None and limits.name("a state's name", buffer.state) in (KV, AUX):
        raise UsageError(f"{buffer.state!r} is reserved, and can't name a state")
    if buffer.optional:
        raise UsageError(f"{buffer} is optional, which only aux can be")
    if buffer.window is not None:
        limits.integer("window", buffer.window, 1)
        if buffer.state is None:
            raise UsageError(f"{buffer} has a window, so it needs a state name")
    if buffer.opaque and (buffer.per_token or buffer.window is not None):
        raise UsageError(f"{buffer} is opaque, so it can't be addressed by token")


def _elements(buffer: Buffer, memory: Memory) -> tuple[int, int] | None:
    """The size and stride of an item's elements, if it has one axis and they lie apart."""
    width = dtypes.width(memory.dtype)
    one_axis = not buffer.opaque and len(memory.shape) in (3, 4)
    apart = one_axis and memory.shape[-1] > 1 and memory.strides[-1] > width
    return (width, memory.strides[-1]) if apart else None


def _axes(
    buffer: Buffer, memory: Memory, elements: tuple[int, int] | None
) -> tuple[list[int], list[int], int]:
    """Sizes and strides of the page, row and head axes, and the bytes in an item."""
    dimensions = len(memory.shape)
    if dimensions < (2 if buffer.opaque else 3):
        wanted = "[pages, bytes]" if buffer.opaque else "[pages, rows, heads, item]"
        raise UsageError(f"{buffer} has shape {memory.shape}; it must be {wanted}")
    has_rows = not buffer.opaque
    has_heads = dimensions > 2 + has_rows
    if elements:
        item_bytes = _item_bytes(str(buffer), memory, dimensions) * memory.shape[-1]
    else:
        item_bytes = _item_bytes(str(buffer), memory, leading_axes=1 + has_rows + has_heads)
    given = zip(memory.shape, memory.strides, strict=True)
    axes = [next(given) if present else (1, 0) for present in (True, has_rows, has_heads)]
    # An axis of one element has no meaningful stride. Give it the dense one, so that adjacent bytes
    # still merge into one fragment.
    sizes = [size for size, _ in axes]
    dense = [0, sizes[2] * item_bytes, item_bytes]
    strides = [s if size > 1 else d for (size, s), d in zip(axes, dense, strict=True)]
    return sizes, strides, item_bytes


def _item_bytes(what: str, memory: Memory, leading_axes: int) -> int:
    if 0 in memory.shape:
        raise UsageError(f"{what} is empty: its shape is {memory.shape}")
    axes = list(zip(memory.shape, memory.strides, strict=True))
    if any(size > 1 and stride <= 0 for size, stride in axes):
        raise UsageError(f"{what} is a reversed or broadcast view: strides {memory.strides}")
    item_bytes = dtypes.width(memory.dtype)
    for size, stride in reversed(axes[leading_axes:]):
        if size > 1 and stride != item_bytes:
            raise UsageError(
                f"{what} must be contiguous from axis {leading_axes} on, "
                f"but shape {memory.shape} has strides {memory.strides}"
            )
        item_bytes *= size
    return item_bytes


def _head_groups(
    buffer: Buffer, memory: Memory, layout: KVLayout, rank: Rank
) -> list[tuple[range, int]]:
    """For each group: the heads held here, and how many there are across all ranks."""
    declared = buffer.total_heads
    if declared is None:
        headless = not buffer.opaque and len(memory.shape) == 3
        declared = 1 if headless else layout.kv_heads
    groups = declared if isinstance(declared, tuple | list) else [declared]
    totals = [limits.integer("total_heads", total, 1) for total in groups]
    if len(totals) != 1 and (buffer.opaque or buffer.heads is not None):
        raise UsageError(f"{buffer} has groups of heads, so it can't set `opaque` or `heads`")
    if buffer.heads is None:
        return [(heads_of(total, rank), total) for total in totals]
    if check_range("heads", buffer.heads).stop > totals[0]:
        raise UsageError(f"{buffer} holds heads {buffer.heads}, but there are {totals[0]} in all")
    return [(buffer.heads, totals[0])]


def _dtype(buffer: Buffer, memory: Memory, layout: KVLayout) -> str:
    if buffer.dtype is None:
        plain_kv = buffer.kind in layout.kinds and dtypes.can_hold(memory.dtype, layout.dtype)
        return layout.dtype if plain_kv else memory.dtype
    meant = dtypes.name_of(buffer.dtype)
    if not dtypes.can_hold(memory.dtype, meant):
        raise UsageError(f"{buffer} is an array of {memory.dtype}, which can't hold {meant}")
    return meant
