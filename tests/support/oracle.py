"""Pools of many forms, and what each of their elements should hold. Shares no code with kvbus.

An element derives from (room, kind, global layer, global head, token, place in the head). All else
in a destination holds a canary, and whole pools are compared.
"""

import os
import zlib
from dataclasses import dataclass, field, replace

import numpy as np

import kvbus

CANARY = 0xA5
DEVICE = os.environ.get("TEST_DEVICE", "cpu:0")  # `make test-gpu` names a real GPU
AUX_SLOTS, AUX_BYTES = 64, 24


@dataclass
class Shape:
    """One rank, in plain values that can be sent to a child process."""

    # Or wrapped, head-major, fused, one-storage, transposed, raw, opaque or opaque-heads. Or one
    # buffer a layer, with K and V as its parts: "rows with parts" or "tiles with parts".
    form: str = "allocated"
    layers: int = 3
    heads: int = 4  # 0 for MLA
    dim: int = 8
    dtype: str = "float16"
    page_size: int = 4
    pages: int = 64
    tp: int = 0
    tp_size: int = 1
    pp: int = 0
    pp_size: int = 1
    dp: int = 0
    dp_size: int = 1
    stages: list | None = None
    draft_layers: int = 0
    model: str | None = None
    aux_bytes: int = AUX_BYTES
    aux_slots: int = AUX_SLOTS
    device: str = "cpu"  # or "cpu:0": host memory that kvbus takes for a device's
    extras: list = field(default_factory=list)  # scales, window, index, mamba


@dataclass
class Tracked:
    """A buffer as [pages, rows, heads, item bytes...], and what it stands for."""

    view: np.ndarray
    kind: str
    layer: int
    heads: list
    index: str = "kv"
    whole: bool = False


def values(room, kind, layer, heads, tokens, nbytes):
    seed = np.uint32(zlib.crc32(f"{room}/{kind}/{layer}".encode()))
    t, h, b = np.ix_(*(np.asarray(a, np.uint32) for a in (tokens, heads, range(nbytes))))
    mixed = (seed + t * np.uint32(0x9E3779B1)) ^ (h * np.uint32(0x85EBCA77) + b * np.uint32(40503))
    return ((mixed * np.uint32(0xC2B2AE3D)) >> np.uint32(19)).astype(np.uint8)


def share(total, index, parts):
    first, end = index * total // parts, (index + 1) * total // parts
    return list(range(first, max(end, first + 1)))


class Bank:
    """A pool of one Shape, with a model of what it should hold."""

    WINDOW = 10

    def __init__(self, shape):
        s = self.shape = shape
        common = {"layers": s.layers, "dtype": s.dtype, "page_size": s.page_size}
        common |= {"draft_layers": s.draft_layers, "model": s.model}
        if s.heads:
            layout = kvbus.KVLayout.attention(kv_heads=s.heads, head_dim=s.dim, **common)
        else:
            layout = kvbus.KVLayout.mla(latent_dim=s.dim, **common)
        own = range(*s.stages[s.pp]) if s.stages else None
        grid = {key: getattr(s, key) for key in ("tp", "tp_size", "pp", "pp_size", "dp", "dp_size")}
        rank = kvbus.Rank(layers=own, **grid)
        self.layers = list(own or share(s.layers, s.pp, s.pp_size))
        if self.layers[-1] == s.layers - 1:
            self.layers += range(s.layers, s.layers + s.draft_layers)
        self.heads = share(s.heads or 1, s.tp, s.tp_size)
        self.tracked, self._storages = [], []
        self._element = np.dtype(
            {"float32": "u4", "float16": "u2", "bfloat16": "u2"}.get(s.dtype, "u1")
        )
        self._labels = [
            (k, n) for k in (("k", "v") if s.heads else ("latent",)) for n in self.layers
        ]

        if s.form == "allocated":
            self.pool = kvbus.KVPool.allocate(
                layout, rank, pages=s.pages, aux_slots=s.aux_slots, aux_bytes=s.aux_bytes
            )
            self._plain(self.pool.kv)
            self.aux = self.pool.aux[0] if self.pool.aux else None
        else:
            kv = self._build_kv() + [b for extra in s.extras for b in getattr(self, f"_{extra}")()]
            self.aux = np.empty((s.aux_slots, s.aux_bytes), np.uint8) if s.aux_slots else None
            aux = self.aux
            if s.device != "cpu":
                kv = [self._on_device(entry, number) for number, entry in enumerate(kv)]
                aux = [self._on_device(kvbus.Buffer(aux, "aux", 0), 0)] if s.aux_slots else []
            self.pool = kvbus.KVPool.wrap(layout, rank, kv=kv, aux=aux)
        self.wipe()

    # ---- Forms ----

    def _on_device(self, entry, number):
        if not isinstance(entry, kvbus.Buffer):
            entry = kvbus.Buffer(entry, *self._labels[number])
        array, where = entry.data, {"strides": entry.data.strides, "device": self.shape.device}
        raw = kvbus.Buffer.from_address(array.ctypes.data, array.shape, array.dtype, "", 0, **where)
        parts = [self._on_device(part, number) for part in entry.parts]
        return replace(entry, data=raw.data, parts=parts)

    def _new(self, *shape, dtype=None):
        self._storages.append(np.empty(shape, dtype or self._element))
        return self._storages[-1]

    def _track(self, array, kind, layer, heads=None, **how):
        view = array[..., None].view(np.uint8)  # the new axis is contiguous in any form
        self.tracked.append(Tracked(view, kind, layer, heads or self.heads, **how))

    def _plain(self, arrays):
        for array, label in zip(arrays, self._labels, strict=True):
            self._track(array, *label)
        return list(arrays)

    def _build_kv(self):
        s, heads, count = self.shape, len(self.heads), len(self._labels)
        page = (s.page_size, heads, s.dim)
        if s.form in ("wrapped", "raw"):
            arrays = [self._new(s.pages, *page) for _ in range(count)]
        elif s.form == "head-major":
            arrays = [
                self._new(s.pages, heads, s.page_size, s.dim).swapaxes(1, 2) for _ in range(count)
            ]
        elif s.form == "fused":
            both = [self._new(s.pages, *page[:2], 2 * s.dim) for _ in self.layers]
            arrays = [a[..., : s.dim] for a in both] + [a[..., s.dim :] for a in both]
        elif s.form == "transposed":
            shape = (s.pages, heads, s.dim, s.page_size)
            arrays = [self._new(*shape).transpose(0, 3, 1, 2) for _ in range(count)]
        elif s.form.endswith("with parts"):
            return [self._with_parts(layer) for layer in self.layers]
        elif s.form == "one-storage":
            arrays = list(self._new(s.pages, count, *page).swapaxes(0, 1))
        else:
            return self._opaque()
        self._plain(arrays[:count])
        if s.form == "raw":
            return [
                kvbus.Buffer.from_address(a.ctypes.data, a.shape, s.dtype, *label, owner=a)
                for a, label in zip(arrays, self._labels, strict=True)
            ]
        return arrays[:count]

    def _with_parts(self, layer):
        s, heads = self.shape, len(self.heads)
        if tiled := s.form.startswith("tiles"):  # each head has K transposed, and then V
            data = self._new(s.pages, heads, 2 * s.page_size * s.dim)
            k, v = data.reshape(s.pages, heads, 2, -1).transpose(2, 0, 1, 3)
            k = k.reshape(s.pages, heads, s.dim, s.page_size).transpose(0, 3, 1, 2)
            v = v.reshape(s.pages, heads, s.page_size, s.dim).swapaxes(1, 2)
        else:
            data = self._new(s.pages, s.page_size, heads, 2 * s.dim)
            k, v = data[..., : s.dim], data[..., s.dim :]
        self._track(k, "k", layer)
        self._track(v, "v", layer)
        parts = [kvbus.Buffer(k, "k", layer), kvbus.Buffer(v, "v", layer)]
        return kvbus.Buffer(data, "tiles" if tiled else "kv", layer, opaque=tiled, parts=parts)

    def _opaque(self):
        s, buffers = self.shape, []
        for label in self._labels:
            blocks = self._new(s.pages, len(self.heads), s.page_size * s.dim)
            self._track(blocks[:, None], *label, whole=True)
            data = blocks if s.form == "opaque-heads" else blocks.reshape(s.pages, -1)
            buffers.append(kvbus.Buffer(data, *label, opaque=True))
        return buffers

    def _scales(self):
        s = self.shape
        for layer in self.layers:
            for kind, dtype, count in (("k_scale", np.float32, 1), ("v_scale", np.uint8, 3)):
                array = self._new(s.pages, s.page_size, len(self.heads), count, dtype=dtype)
                self._track(array, kind, layer)
                yield kvbus.Buffer(array, kind, layer)

    def _window(self):
        s = self.shape
        for layer in (layer for layer in self.layers if layer % 2 == 0):
            array = self._new(s.pages, s.page_size, len(self.heads), s.dim)
            self._track(array, "k", layer, index="window")
            yield kvbus.Buffer(array, "k", layer, state="window", window=self.WINDOW)

    def _index(self):
        s = self.shape
        for layer in self.layers:
            array = self._new(s.pages, s.page_size, 5, dtype=np.uint8)
            self._track(array[:, :, None], "index", layer, [0], index="index")
            yield kvbus.Buffer(array, "index", layer, state="index", per_token=True)

    def _mamba(self):
        s, groups = self.shape, (8, 4, 4)
        parts = [share(total, s.tp, s.tp_size) for total in groups]
        channels = [100 * group + c for group, part in enumerate(parts) for c in part]
        heads = share(4, s.tp, s.tp_size)
        for layer in self.layers:
            conv = self._new(8, 3, len(channels), 1, dtype=np.float32)
            ssm = self._new(8, 1, len(heads), 2, 5, dtype=np.float32)
            self._track(conv, "conv", layer, channels, index="mamba", whole=True)
            self._track(
                ssm.reshape(8, 1, len(heads), 10), "ssm", layer, heads, index="mamba", whole=True
            )
            yield kvbus.Buffer(conv, "conv", layer, state="mamba", total_heads=groups)
            yield kvbus.Buffer(ssm, "ssm", layer, state="mamba", total_heads=4)

    # ---- Contents ----

    def lists_for(self, num_tokens, seed):
        """Scattered indices for each index list."""
        rng, size = np.random.default_rng(seed), self.shape.page_size
        pages = -(-num_tokens // size)
        counts = {"kv": pages, "index": pages, "mamba": 1}
        counts["window"] = pages - max(0, num_tokens - self.WINDOW) // size
        held = {tracked.index: len(tracked.view) for tracked in self.tracked}
        return {name: rng.permutation(held[name])[: counts[name]].tolist() for name in held}

    def wipe(self, byte=CANARY):
        for tracked in self.tracked:
            tracked.view[...] = byte
        if self.aux is not None:
            self.aux[...] = byte
        self._model = [np.full(tracked.view.shape, byte, np.uint8) for tracked in self.tracked]
        self._aux_model = None if self.aux is None else self.aux.copy()

    def fill(self, room, lists, num_tokens, slot=None):
        """As prefill would."""
        views = [tracked.view for tracked in self.tracked]
        self._write(views, self.aux, room, lists, range(num_tokens), slot, None)

    def expect(self, room, lists, num_tokens, slot=None, prefix=0, below_layer=None):
        self._write(
            self._model, self._aux_model, room, lists, range(prefix, num_tokens), slot, below_layer
        )

    def wrong(self):
        """The buffers that differ from what is expected of them."""
        pairs = zip(self.tracked, self._model, strict=True)
        names = [f"{t.index}/{t.kind}/{t.layer}" for t, m in pairs if not np.array_equal(t.view, m)]
        return names + ["aux"] * (self.aux is not None and not (self.aux == self._aux_model).all())

    def _write(self, arrays, aux, room, lists, tokens, slot, below_layer):
        size, end = self.shape.page_size, tokens.stop
        for tracked, array in zip(self.tracked, arrays, strict=True):
            if below_layer is not None and tracked.layer >= below_layer:
                continue
            pages, rows, first = np.array(lists[tracked.index], int), array.shape[1], 0
            if tracked.index == "mamba":
                wanted = range(len(pages) * rows)
            elif tracked.whole:
                wanted = range(-(-tokens.start // size), -(-end // size))
            elif tracked.index == "kv":
                wanted = tokens
            else:
                first = (-(-end // size) - len(pages)) * size
                wanted = range(max(0, end - self.WINDOW) if tracked.index == "window" else 0, end)
            at = np.array(wanted, int) - first
            label = tracked.index + tracked.kind
            nbytes = array[0, 0, 0].size
            data = values(room, label, tracked.layer, tracked.heads, wanted, nbytes)
            array[pages[at // rows], at % rows] = data.reshape(-1, *array.shape[2:])
        if slot is not None:
            aux[slot] = values(room, "aux", 0, [0], [0], aux.shape[1]).ravel()
