"""What a rank holds, without addresses: all that a peer needs to plan with it.

These structs travel inside Registration, so their field names are part of the wire protocol.
"""

from __future__ import annotations

from typing import Annotated

import msgspec

from kvbus import limits

# The names of the two index lists that every room may have. State buffers name their own.
KV = "kv"
AUX = "aux"

Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]
Size = Annotated[int, msgspec.Meta(ge=1, le=1 << 62)]
Name = Annotated[str, msgspec.Meta(max_length=2 * limits.NAME_BYTES)]
LayerId = Annotated[int, msgspec.Meta(ge=0, le=2 * limits.LAYERS)]

# A rank's place in its DP group: (pp, tp).
Seat = tuple[int, int]


class Position(msgspec.Struct, frozen=True):
    """A rank's coordinates, and the size of its grid."""

    tp: Count
    tp_size: Size
    pp: Count
    pp_size: Size
    dp: Count
    dp_size: Size

    def __post_init__(self) -> None:
        if self.tp >= self.tp_size or self.pp >= self.pp_size or self.dp >= self.dp_size:
            raise ValueError("a coordinate lies outside the grid")
        if self.tp_size * self.pp_size * self.dp_size > limits.RANKS_PER_INSTANCE:
            raise ValueError("the grid has too many ranks")

    @property
    def seat(self) -> Seat:
        return self.pp, self.tp

    @property
    def grid(self) -> tuple[int, int, int]:
        return self.dp_size, self.pp_size, self.tp_size

    @property
    def index(self) -> int:
        """Its number among all the ranks of its instance."""
        return (self.dp * self.pp_size + self.pp) * self.tp_size + self.tp

    @property
    def seats(self) -> list[Seat]:
        """Every seat of this rank's DP group."""
        return [(pp, tp) for pp in range(self.pp_size) for tp in range(self.tp_size)]

    def name_seat(self, seat: Seat) -> str:
        """A seat of this group in words, leaving out the axes of size one."""
        axes = zip(("dp", "pp", "tp"), (self.dp, *seat), self.grid, strict=True)
        return " ".join(f"{axis}{index}" for axis, index, size in axes if size > 1) or "tp0"


class BufferSpec(msgspec.Struct, frozen=True, omit_defaults=True):
    """A strided array [pages, rows, heads, item], and the part of the model that it holds."""

    index: Name  # the list that picks its pages: KV, AUX or a state's name
    kind: Name
    layer: LayerId
    dtype: Name
    first_head: Count
    heads: Size
    total_heads: Size
    pages: Size
    rows: Size
    item_bytes: Size
    page_stride: Count
    row_stride: Count
    head_stride: Count
    per_token: bool = True  # rows are tokens; otherwise a page is only ever moved whole
    splittable: bool = True  # heads can be told apart within a page
    window: Size | None = None
    # Where an item is not contiguous, as in a transposed K: its elements' size, and their stride.
    elements: tuple[Size, Size] | None = None
    # For a part: the number of the buffer that it lies in, and its offset there.
    within: tuple[Count, Count] | None = None
    optional: bool = False  # an aux row that is left out if the peer's has another size

    def __post_init__(self) -> None:
        if self.elements and self.item_bytes % self.elements[0]:
            raise ValueError("an item is no whole number of elements")

    @property
    def key(self) -> tuple[str, int, str]:
        """What buffers are matched by across ranks."""
        return self.index, self.layer, self.kind

    @property
    def head_range(self) -> range:
        return range(self.first_head, self.first_head + self.heads)

    @property
    def item_count(self) -> int:
        """Items in a row. Heads that can't be told apart make a single one."""
        return self.heads if self.splittable else 1

    @property
    def extent(self) -> int:
        """Bytes from the first to just past the last."""
        width, stride = self.elements or (self.item_bytes, 0)
        return (
            (self.pages - 1) * self.page_stride
            + (self.rows - 1) * self.row_stride
            + (self.item_count - 1) * self.head_stride
            + (self.item_bytes // width - 1) * stride
            + width
        )

    def __str__(self) -> str:
        state = "" if self.index == KV else f" of state {self.index!r}"
        return f"buffer {self.kind!r}{state} in layer {self.layer}"


class PoolSpec(msgspec.Struct, frozen=True, omit_defaults=True):
    """A pool without its addresses: the model's layout, the rank's place, and its buffers.

    `layers` counts the whole model's layers. This rank holds `first_layer` up to `end_layer`.

    `parts` describe some of the buffers' memory a second time, for a peer that keeps the same KV in
    another form. They are numbered on from the buffers.
    """

    model: Name | None
    kinds: tuple[Name, ...]
    layers: LayerId
    kv_heads: Size
    head_dim: Size
    dtype: Name
    page_size: Size
    position: Position
    first_layer: LayerId
    end_layer: LayerId
    buffers: Annotated[tuple[BufferSpec, ...], msgspec.Meta(max_length=limits.BUFFERS_PER_POOL)]
    parts: Annotated[tuple[BufferSpec, ...], msgspec.Meta(max_length=limits.BUFFERS_PER_POOL)] = ()
    architecture: Name | None = None  # a name that a peer may give as its `model`

    def __post_init__(self) -> None:
        if any(buffer.within for buffer in self.buffers) or not all(map(self._holds, self.parts)):
            raise ValueError("a part lies outside its buffer")

    def _holds(self, part: BufferSpec) -> bool:
        if part.within is None or part.within[0] >= len(self.buffers):
            return False
        whole = self.buffers[part.within[0]]
        same_pages = (part.index, part.pages) == (whole.index, whole.pages)
        return same_pages and part.within[1] + part.extent <= whole.extent

    def buffer(self, number: int) -> BufferSpec:
        """The buffer or part of that number."""
        count = len(self.buffers)
        return self.buffers[number] if number < count else self.parts[number - count]

    def place(self, number: int) -> tuple[int, int]:
        """The buffer in whose memory a buffer or part lies, and its offset there."""
        return self.buffer(number).within or (number, 0)

    def parts_by_buffer(self) -> dict[int, list[int]]:
        """The numbers of the parts of each buffer that has any."""
        found: dict[int, list[int]] = {}
        for number in range(len(self.buffers), len(self.buffers) + len(self.parts)):
            found.setdefault(self.place(number)[0], []).append(number)
        return found

    @property
    def layer_range(self) -> range:
        return range(self.first_layer, self.end_layer)

    @property
    def aux(self) -> list[BufferSpec]:
        return [buffer for buffer in self.buffers if buffer.index == AUX]

    def capacity(self) -> dict[str, int]:
        """For each index list, how many entries it can choose from."""
        least: dict[str, int] = {}
        for buffer in self.buffers:
            least[buffer.index] = min(buffer.pages, least.get(buffer.index, buffer.pages))
        return least

    def is_draft(self, layer: int) -> bool:
        return layer >= self.layers
