"""KVPool: one rank's KV, state and aux buffers."""

from __future__ import annotations

import math
import mmap
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from kvbus import limits
from kvbus.errors import KVBusError, UsageError
from kvbus.layout import dtypes
from kvbus.layout.buffer import Buffer, Placed, place, place_aux, place_parts
from kvbus.layout.memory import Memory
from kvbus.layout.model import KVLayout, Rank, heads_of, layers_of
from kvbus.layout.segment import Segment
from kvbus.layout.spec import AUX, KV, BufferSpec, PoolSpec, Position

if TYPE_CHECKING:
    import torch


class KVPool:
    """One rank's buffers, addressed by page. Build one with `allocate` or `wrap`.

    Attributes:
        layout, rank: As given.
        layers: The global ids of the layers held, draft layers included.
        pages, aux_slots: How many there are.
    """

    def __init__(
        self,
        layout: KVLayout,
        rank: Rank,
        kv: Iterable[Any],
        aux: Iterable[Any],
        segment: Segment | None,
    ) -> None:
        self.layout = layout
        self.rank = rank
        self.layers = layers_of(layout, rank)
        self.segment = segment
        self._given = _describe(list(kv), layout, rank)
        self.placed: list[Placed] = []
        parts: list[BufferSpec] = []
        for buffer in self._given:
            placed = list(place(buffer, layout, rank))
            parts += place_parts(buffer, len(self.placed), placed, layout, rank)
            self.placed += placed
        self.placed += [place_aux(number, data) for number, data in enumerate(aux)]
        _check_whole(self.placed, parts)
        self.addresses = [part.address for part in self.placed]
        self.spec = PoolSpec(
            model=layout.model,
            kinds=layout.kinds,
            layers=layout.layers,
            kv_heads=layout.kv_heads,
            head_dim=layout.head_dim,
            dtype=layout.dtype,
            page_size=layout.page_size,
            position=Position(rank.tp, rank.tp_size, rank.pp, rank.pp_size, rank.dp, rank.dp_size),
            first_layer=self.layers.start,
            end_layer=self.layers.stop,
            buffers=tuple(part.spec for part in self.placed),
            parts=tuple(parts),
            architecture=layout.architecture,
        )
        capacity = self.spec.capacity()
        self.pages = capacity.get(KV, 0)
        self.aux_slots = capacity.get(AUX, 0)

    @classmethod
    def allocate(
        cls,
        layout: KVLayout,
        rank: Rank | None = None,
        *,
        pages: int,
        aux_slots: int = 64,
        aux_bytes: int = 256,
        huge_pages: bool = False,
        device: Any = "cpu",
    ) -> KVPool:
        """A zeroed pool in shared memory, which a peer on the same host reads in a single copy.

        With `huge_pages` it takes all its memory now, rather than as pages are first touched.
        With a `device` such as "cuda:0" the pages lie there, and the aux stays in host memory.
        """
        rank = _checked(layout, rank)
        heads = len(heads_of(layout.kv_heads, rank))
        shape = (limits.integer("pages", pages, 1), layout.page_size, heads, layout.head_dim)
        aux_shape = (limits.integer("aux_slots", aux_slots), limits.integer("aux_bytes", aux_bytes))
        dtype = dtypes.storage(layout.dtype)
        count = len(layout.kinds) * len(layers_of(layout, rank))
        if str(device) != "cpu":
            if huge_pages:
                raise UsageError(f"huge_pages is for host memory, and this pool is on {device}")
            buffers = [Memory.zeros(shape, layout.dtype, str(device)) for _ in range(count)]
            rows = [np.zeros(aux_shape, np.uint8)] if all(aux_shape) else []
            return cls(layout, rank, buffers, rows, None)

        spacing = -(-math.prod(shape) * dtype.itemsize // mmap.PAGESIZE) * mmap.PAGESIZE

        segment = Segment.create("kvbus-pool", count * spacing + math.prod(aux_shape))
        segment.share_with_children()  # a pool is its caller's memory
        if huge_pages:
            segment.use_huge_pages()
        kv = [np.ndarray(shape, dtype, segment.bytes, number * spacing) for number in range(count)]
        aux = [segment.bytes[count * spacing :].reshape(aux_shape)] if all(aux_shape) else []
        return cls(layout, rank, kv, aux, segment)

    @classmethod
    def wrap(
        cls,
        layout: KVLayout,
        rank: Rank | None = None,
        *,
        kv: Iterable[Any],
        aux: Iterable[Any] | None = None,
    ) -> KVPool:
        """A pool over the caller's own memory, which it keeps alive.

        `kv` lists arrays or tensors, the K layers and then the V layers, each
        [pages, page_size, heads, head_dim] or [tokens, heads, head_dim]. `Buffer`s may stand
        among them or in their place. Each `aux` array has a row for each slot.
        """
        if hasattr(aux, "shape"):
            aux = [aux]
        return cls(layout, _checked(layout, rank), kv, () if aux is None else aux, None)

    @cached_property
    def kv(self) -> list[NDArray[Any]]:
        """NumPy views of the KV and state buffers, in the order given."""
        return [Memory.of(buffer.data).view() for buffer in self._given]

    @cached_property
    def aux(self) -> list[NDArray[np.uint8]]:
        """The aux buffers as [slots, bytes]."""
        return [part.memory.view() for part in self.placed if part.spec.index == AUX]

    def tensors(self) -> list[torch.Tensor]:
        """Torch views of `kv`, in their true dtypes."""
        try:
            import torch
        except ImportError:
            raise KVBusError("tensors() needs torch: install kvbus's [torch] extra") from None
        tensors = []
        for buffer in self._given:
            memory, dtype = (
                Memory.of(buffer.data),
                next(place(buffer, self.layout, self.rank)).spec.dtype,
            )
            if memory.is_tensor:
                owner: Any = memory.owner
                strides = [stride // owner.element_size() for stride in memory.strides]
                tensor = owner.as_strided(memory.shape, strides)
            else:
                tensor = torch.from_numpy(memory.view())
            tensors.append(tensor.view(getattr(torch, dtype)))
        return tensors

    def __repr__(self) -> str:
        return f"<KVPool of {self.pages} pages, {self.layers}, {self.aux_slots} aux slots>"


def _checked(layout: KVLayout, rank: Rank | None) -> Rank:
    if not isinstance(layout, KVLayout):
        raise UsageError(f"layout must be a KVLayout, not {type(layout).__name__}")
    if not isinstance(rank, Rank | None):
        raise UsageError(f"rank must be a Rank, not {type(rank).__name__}")
    return rank or Rank()


def _describe(entries: list[Any], layout: KVLayout, rank: Rank) -> list[Buffer]:
    """Give each plain array the kind and layer that its place in the list implies."""
    labels = [(kind, layer) for kind in layout.kinds for layer in layers_of(layout, rank)]
    plain = sum(not isinstance(entry, Buffer) for entry in entries)
    if (plain or not entries) and plain != len(labels):
        raise UsageError(
            f"kv has {plain} arrays, but this rank needs {len(labels)}: "
            f"{' then '.join(layout.kinds)} for each of its {len(layers_of(layout, rank))} layers"
        )
    unused = iter(labels)
    return [
        entry if isinstance(entry, Buffer) else _plain(entry, *next(unused), layout, rank)
        for entry in entries
    ]


def _plain(data: Any, kind: str, layer: int, layout: KVLayout, rank: Rank) -> Buffer:
    memory = Memory.of(data)
    size, heads = layout.page_size, len(heads_of(layout.kv_heads, rank))
    page = (size, heads, layout.head_dim)
    shape, strides = memory.shape, memory.strides
    if shape[1:] == page[1:]:  # flat by token
        shape, strides = (shape[0] // size, *page), (strides[0] * size, *strides)
    elif heads == 1 and shape[1:] == (size, layout.head_dim):  # no axis for the one head
        shape, strides = (shape[0], *page), (*strides[:2], *strides[1:])
    if shape[1:] != page:
        raise UsageError(
            f"the {kind} array of layer {layer} has shape {memory.shape}, "
            f"but this rank needs (pages, {size}, {heads}, {layout.head_dim})"
        )
    paged = replace(memory, shape=shape, strides=strides)
    return Buffer(paged, kind, layer, dtype=layout.dtype)


def _check_whole(placed: list[Placed], parts: list[BufferSpec]) -> None:
    limits.integer("the number of buffers in a pool", len(placed), 1, limits.BUFFERS_PER_POOL)
    limits.integer("the number of parts in a pool", len(parts), 0, limits.BUFFERS_PER_POOL)
    aux_bytes = sum(each.spec.item_bytes for each in placed if each.spec.index == AUX)
    limits.integer("the size of an aux slot in bytes", aux_bytes, 0, limits.AUX_BYTES_PER_SLOT)
    devices = {each.spec.index: each.memory.device for each in placed}
    for each in placed:
        if (other := devices[each.spec.index]) != each.memory.device:
            raise UsageError(
                f"the {each.spec.index} buffers must share a device, "
                f"but some are on {each.memory.device} and some on {other}"
            )
    seen = set()
    for spec in (*(each.spec for each in placed), *parts):
        if spec.key in seen:
            raise UsageError(f"{spec} is given twice")
        seen.add(spec.key)
