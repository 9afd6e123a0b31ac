"""Pools whose every byte is known: a room's own pattern in its pages, and a canary elsewhere."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

import kvbus
from kvbus.layout.model import heads_of, layers_of
from kvbus.layout.moves import Pages
from kvbus.services.devices import HOST, Array, Device

CANARY = 0xA5A5_A5A5_A5A5_A5A5 - (1 << 64)  # words are signed, as torch can't index unsigned ones
AUX_BYTES = 64


class PatternPool:
    """A pool whose pages are filled with a checkable pattern, to detect wrong bytes.

    Each word depends on the room, the kind, the layer, the global head and the token. Pages are
    written and checked on their own device. No method leaves a kernel queued.
    """

    def __init__(
        self,
        layout: kvbus.KVLayout,
        rank: kvbus.Rank,
        pages: int,
        slots: int,
        *,
        wrapped: bool,
        device: Device | None = None,
    ) -> None:
        self._heads = heads_of(layout.kv_heads, rank)
        self._device = device = device or Device()
        on_host = device.name == HOST
        if wrapped and on_host:  # pages on a device are private memory either way
            shape = (pages, layout.page_size, len(self._heads), layout.head_dim)
            kv = [np.empty(shape, np.uint16) for _ in range(2 * len(layers_of(layout, rank)))]
            aux = [np.empty((slots, AUX_BYTES), np.uint8)]
            self.pool = kvbus.KVPool.wrap(layout, rank, kv=kv, aux=aux)
        else:
            self.pool = kvbus.KVPool.allocate(
                layout,
                rank,
                pages=pages,
                aux_slots=slots,
                aux_bytes=AUX_BYTES,
                huge_pages=on_host,
                device=device.name,
            )
        self._buffers = device.token_rows(self.pool, "int64")
        self._aux = self.pool.aux[0].view(np.int64)
        for words in (*self._buffers, self._aux):
            words[...] = CANARY
        device.synchronize()

    def fill(self, room: int, pages: Pages, slot: int, num_tokens: int) -> None:
        rows = self._rows(pages)[:num_tokens]
        for words, expected in zip(self._buffers, self._expected(room, num_tokens), strict=True):
            words[rows] = expected
        self._aux[slot].view(np.uint64)[...] = room
        self._device.synchronize()

    def holds(self, room: int, pages: Pages, slot: int, num_tokens: int) -> bool:
        """Whether the room is there, with the tail of its last page untouched."""
        rows = self._rows(pages)
        return bool((self._aux[slot].view(np.uint64) == np.uint64(room)).all()) and all(
            (words[rows[:num_tokens]] == expected).all()
            and (words[rows[num_tokens:]] == CANARY).all()
            for words, expected in zip(self._buffers, self._expected(room, num_tokens), strict=True)
        )

    def wipe(self, pages: Pages, slot: int) -> None:
        rows = self._rows(pages)
        for words in self._buffers:
            words[rows] = CANARY
        self._aux[slot] = CANARY
        self._device.synchronize()

    def is_clean(self, pages: Pages | None = None) -> bool:
        """Whether these pages, or the whole pool, hold nothing but the canary."""
        if pages is None:
            return all((words == CANARY).all() for words in (*self._buffers, self._aux))
        rows = self._rows(pages)
        return all((words[rows] == CANARY).all() for words in self._buffers)

    def _rows(self, pages: Pages) -> Array:
        size = self.pool.layout.page_size
        return self._device.upload((pages[:, None] * size + np.arange(size)).ravel())

    def _expected(self, room: int, num_tokens: int) -> Iterator[Array]:
        shape = (num_tokens, self.pool.layout.kv_heads, self._buffers[0].shape[2])
        noise: Any = np.random.SFC64(room).random_raw(int(np.prod(shape)))
        everyone = noise.view(np.int64).reshape(shape)
        ours = self._device.upload(everyone[:, self._heads.start : self._heads.stop])
        for number in range(len(self._buffers)):
            yield ours + number
