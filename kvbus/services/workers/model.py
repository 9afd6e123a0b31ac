"""What a worker needs of a model."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

import kvbus
from kvbus.layout.moves import Pages
from kvbus.services.devices import Device
from kvbus.services.serving.jobs import Sampling, Turn
from kvbus.services.serving.settings import SYNTHETIC
from kvbus.services.workers.synthetic import Synthetic

Weights = Mapping[str, NDArray[np.float32]]


class Model(Protocol):
    """What a worker needs of a language model: its tokenizer, its steps, and its KV.

    A `cache` is one request's KV, in whatever form the model likes, and knows the key of that
    request's LoRA. On a GPU, `store` and `load` may return while their kernels are still queued.
    """

    name: str
    context_tokens: int
    vocabulary: int
    stop_tokens: Container[int]
    tied: Mapping[str, str]  # a weight's second name, and the one that `weights` has

    def layout(self, page_size: int) -> kvbus.KVLayout: ...
    def encode(self, prompt: str, *, continues: bool = False) -> list[int]: ...
    def encode_chat(self, messages: Sequence[Turn]) -> list[int]: ...
    def decode(self, tokens: list[int]) -> str: ...
    def new_cache(self, room: int | None, prompt_tokens: int, lora: str | None = None) -> Any:
        """`room` is None if its KV may serve other requests too."""

    def load_lora(self, key: str, folder: str) -> None: ...
    def unload_lora(self, key: str) -> None: ...

    def step(
        self, cache: Any, tokens: list[int], layer_done: Callable[[int], None] | None = None
    ) -> NDArray[np.float32]:
        """Add `tokens` to the cache, layer by layer, and return the logits of the next one."""

    def store(
        self, cache: Any, pool: kvbus.KVPool, pages: Pages, start: int, layers: range | None = None
    ) -> None:
        """Copy its tokens from `start` on into the pool. `pages` begins with token 0."""

    def load(self, cache: Any, pool: kvbus.KVPool, pages: Pages, num_tokens: int) -> None: ...

    def generate(self, tokens: list[int], max_tokens: int) -> list[int]:
        """The likeliest answer, by another way than `step`, to check workers against."""

    def weights(self) -> Weights:
        """In host memory, to be read. From a GPU, each is copied when it is looked up."""

    def parameters(self) -> Mapping[str, Any]:
        """The weights as the model's own arrays or tensors, wherever they lie."""

    def write_weights(self, new: Weights) -> None: ...

    def adopt_weight(self, name: str, array: NDArray[np.float32]) -> None:
        """For a model in host memory: use this very array from now on."""

    def read_weights(self, folder: str) -> Weights: ...


def check_installed(name: str) -> None:
    for module in () if name == SYNTHETIC else ("torch", "transformers"):
        if importlib.util.find_spec(module) is None:
            raise kvbus.KVBusError(
                f"a real model needs {module}, from kvbus's [serve] extra: "
                "run pip install '.[serve]' in a clone of kvbus"
            )


def load(name: str, device: Device | None = None) -> Model:
    check_installed(name)
    if name == SYNTHETIC:
        return Synthetic(device)
    from kvbus.services.workers.transformer import Transformer

    return Transformer(name, device)


def sample(logits: NDArray[np.float32], sampling: Sampling, position: int) -> int:
    """The draw depends on the seed and the position alone, so either side could make it."""
    if sampling.temperature < 1e-5:
        return int(logits.argmax())
    order = np.argsort(-logits, kind="stable")
    odds = np.exp((logits[order] - logits[order[0]]).astype(np.float64) / sampling.temperature)
    summed = np.cumsum(odds)
    kept = min(np.searchsorted(summed, sampling.top_p * summed[-1]), len(summed) - 1)
    draw = np.random.default_rng([sampling.seed, position]).random() * summed[kept]
    return int(order[np.searchsorted(summed, draw)])
