"""A model that needs no torch and no download, and answers by repeating the prompt.

Its tokens are bytes. Each token's KV spells out the token, and the rest of it is a pattern of the
position, the weights and the earlier tokens; or of the room, if the KV serves no other request.
Whoever loads it reads the tokens back from the KV, and checks every byte.

Its LoRA is one tensor, `shift`, which is added to each byte of the answer, and to the pattern.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import kvbus
from kvbus.errors import describe
from kvbus.layout.moves import Pages
from kvbus.services.devices import Device
from kvbus.services.serving.jobs import Turn

_END = 256
_LAYERS, _HEADS, _HEAD_DIM = 4, 2, 16
_WORDS = _HEADS * _HEAD_DIM


@dataclass
class _Cache:
    """The synthetic model's state for one request: its room, its LoRA, its tokens so far."""

    room: int | None
    prompt_tokens: int
    shift: int = 0
    tokens: list[int] = field(default_factory=list)


class Synthetic:
    """A `Model` that repeats its prompt. Its KV is computed on the host, for any device's pool."""

    name = "synthetic"
    context_tokens = 1 << 17
    vocabulary = _END + 1
    stop_tokens: Container[int] = (_END,)

    def __init__(self, device: Device | None = None) -> None:
        self._device = device or Device()
        self._token_rows = functools.lru_cache(1)(self._device.token_rows)
        self._shifts: dict[str | None, int] = {None: 0}
        self.tied: Mapping[str, str] = {}
        self._embedding = np.random.default_rng(0).random((self.vocabulary, _WORDS), np.float32)

    def layout(self, page_size: int) -> kvbus.KVLayout:
        return kvbus.KVLayout.attention(
            layers=_LAYERS,
            kv_heads=_HEADS,
            head_dim=_HEAD_DIM,
            dtype="float32",
            page_size=page_size,
            model=self.name,
        )

    def encode(self, prompt: str, *, continues: bool = False) -> list[int]:
        return list(prompt.encode())

    def encode_chat(self, messages: Sequence[Turn]) -> list[int]:
        return self.encode("\n".join(turn.content for turn in messages))

    def decode(self, tokens: list[int]) -> str:
        return bytes(token for token in tokens if token != _END).decode(errors="replace")

    def new_cache(self, room: int | None, prompt_tokens: int, lora: str | None = None) -> _Cache:
        return _Cache(room, prompt_tokens, self._shifts[lora])

    def load_lora(self, key: str, folder: str) -> None:
        from safetensors.numpy import load_file

        try:
            shift = load_file(Path(folder, "adapter_model.safetensors"))["shift"]
            self._shifts[key] = int(shift.item()) % _END
        except Exception as error:  # safetensors has its own
            reason = f"a LoRA of the synthetic model is one number, `shift` ({describe(error)})"
            raise kvbus.UsageError(reason) from None

    def unload_lora(self, key: str) -> None:
        del self._shifts[key]

    def step(
        self, cache: _Cache, tokens: list[int], layer_done: Callable[[int], None] | None = None
    ) -> NDArray[np.float32]:
        cache.tokens += tokens
        if layer_done:
            for layer in range(_LAYERS):
                layer_done(layer)
        answered = max(len(cache.tokens) - cache.prompt_tokens, 0)
        logits = np.full(self.vocabulary, -np.inf, np.float32)
        token = cache.tokens[answered] if answered < cache.prompt_tokens else _END
        logits[token if token == _END else (token + cache.shift) % _END] = 0
        return logits

    def store(
        self,
        cache: _Cache,
        pool: kvbus.KVPool,
        pages: Pages,
        start: int,
        layers: range | None = None,
    ) -> None:
        tokens = np.array(cache.tokens[start:], np.uint32)
        buffers, upload = self._token_rows(pool, "int32"), self._device.upload
        rows, before = upload(_rows(pool, pages, start, len(cache.tokens))), cache.tokens[:start]
        for layer in layers or range(_LAYERS):
            for number in (layer, _LAYERS + layer):
                words = self._pattern(cache, number, tokens, before).view(np.int32)
                buffers[number][rows] = upload(words.reshape(-1, _HEADS, _HEAD_DIM))

    def load(self, cache: _Cache, pool: kvbus.KVPool, pages: Pages, num_tokens: int) -> None:
        picked = self._device.upload(_rows(pool, pages, 0, num_tokens))
        buffers = [
            self._device.download(kv[picked]).view(np.uint32).reshape(-1, _WORDS)
            for kv in self._token_rows(pool, "int32")
        ]
        tokens = np.minimum(buffers[0][:, 0], _END)
        for number, words in enumerate(buffers):
            wrong = (words != self._pattern(cache, number, tokens, [])).any(axis=1)
            if wrong.any():
                where = f"token {wrong.argmax()} in buffer {number}"
                raise kvbus.KVBusError(f"the KV is corrupt at {where}")
        cache.tokens = tokens.tolist()

    def generate(self, tokens: list[int], max_tokens: int) -> list[int]:
        return [*tokens, _END][:max_tokens]

    def weights(self) -> Mapping[str, NDArray[np.float32]]:
        return {"embedding": self._embedding}

    def parameters(self) -> Mapping[str, NDArray[np.float32]]:
        return self.weights()

    def adopt_weight(self, name: str, array: NDArray[np.float32]) -> None:
        self._embedding = array

    def write_weights(self, new: Mapping[str, NDArray[np.float32]]) -> None:
        for name, weight in new.items():
            np.copyto(self.weights()[name], weight)

    def read_weights(self, folder: str) -> Mapping[str, NDArray[np.float32]]:
        path = Path(folder, "embedding.npy")
        try:
            return {"embedding": np.load(path)}
        except (OSError, ValueError, EOFError) as error:
            raise kvbus.UsageError(f"can't read {path}: {describe(error)}") from None

    def _pattern(
        self, cache: _Cache, buffer: int, tokens: NDArray[np.uint32], before: list[int]
    ) -> NDArray[np.uint32]:
        random = np.random.default_rng([cache.room or 0, buffer])
        salt = random.integers(1 << 32, size=_WORDS, dtype=np.uint32)
        positions = np.arange(len(tokens), dtype=np.uint32) + np.uint32(len(before) + 1)
        if cache.room is None:
            positions += (np.cumsum(tokens, dtype=np.uint32) + np.uint32(sum(before))) << 17
        words: NDArray[np.uint32] = self._embedding.view(np.uint32)[tokens]
        words += positions[:, None] * (salt | 1) + np.uint32(cache.shift)
        words[:, 0] = tokens
        return words


def _rows(pool: kvbus.KVPool, pages: Pages, start: int, stop: int) -> Pages:
    page, row = np.divmod(np.arange(start, stop), pool.layout.page_size)
    rows: Pages = pages[page] * pool.layout.page_size + row
    return rows
