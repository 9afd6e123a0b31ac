"""A causal language model from transformers, with its cache in and out of a KVPool."""

from __future__ import annotations

import inspect
import sys
from pathlib import Path
from typing import Any

import huggingface_hub.utils
import torch
import transformers

from kvbus.errors import KVBusError, UsageError
from kvbus.layout.model import KVLayout
from kvbus.layout.moves import Pages
from kvbus.layout.pool import KVPool


class Model:
    """Runs in float32 on the CPU, and always picks the likeliest token."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.tokenizer, self._network = _load(name)
        self.context_tokens: int | None = getattr(
            self._network.config, "max_position_embeddings", None
        )
        takes = inspect.signature(self._network.forward).parameters  # transformers renamed it
        self._cache_argument = "cache" if "cache" in takes else "past_key_values"
        stops = self._network.generation_config.eos_token_id
        self.stop_tokens = set(stops) if isinstance(stops, list) else {stops}

    def layout(self, page_size: int) -> KVLayout:
        """Read off a real cache, because configurations name these sizes in many ways."""
        try:
            tensors = _tensors(self.step([0], None)[1])
            ((_, heads, _, head_dim),) = {tensor.shape for tensor in tensors}
        except (AttributeError, TypeError, ValueError, IndexError):
            raise UsageError(
                f"model {self.name!r} keeps more than a plain K and V for each layer, "
                "which these workers don't handle"
            ) from None
        return KVLayout.attention(
            layers=len(tensors) // 2,
            kv_heads=heads,
            head_dim=head_dim,
            dtype="float32",
            page_size=page_size,
            model=Path(self.name).name,
        )

    def encode(self, prompt: str) -> list[int]:
        if self.tokenizer.chat_template is None:
            return list(self.tokenizer(prompt)["input_ids"])
        chat = [{"role": "user", "content": prompt}]
        encoded = self.tokenizer.apply_chat_template(chat, add_generation_prompt=True)
        return list(encoded["input_ids"])

    @torch.inference_mode()
    def step(self, tokens: list[int], cache: Any) -> tuple[int, Any]:
        """Run `tokens` after `cache`. Returns the next token and the longer cache."""
        cache = transformers.DynamicCache() if cache is None else cache
        given = {self._cache_argument: cache}
        output = self._network(torch.tensor([tokens]), use_cache=True, logits_to_keep=1, **given)
        return int(output.logits[0, -1].argmax()), cache

    def generate(self, tokens: list[int], max_tokens: int) -> list[int]:
        """Plain `generate()`, with no kvbus involved."""
        prompt = torch.tensor([tokens])
        output = self._network.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=max_tokens,
            do_sample=False,
            repetition_penalty=1.0,
        )
        return list(output[0, len(tokens) :].tolist())


def store(cache: Any, pool: KVPool, pages: Pages, num_tokens: int) -> None:
    slots = _slots(pool, pages, num_tokens)
    for paged, computed in zip(pool.tensors(), _tensors(cache), strict=True):
        paged.flatten(0, 1)[slots] = computed[0].transpose(0, 1)


def load(pool: KVPool, pages: Pages, num_tokens: int) -> Any:
    slots = _slots(pool, pages, num_tokens)
    tensors = [paged.flatten(0, 1)[slots].transpose(0, 1)[None] for paged in pool.tensors()]
    cache, layers = transformers.DynamicCache(), len(tensors) // 2
    for layer in range(layers):
        cache.update(tensors[layer].contiguous(), tensors[layers + layer].contiguous(), layer)
    return cache


def _slots(pool: KVPool, pages: Pages, num_tokens: int) -> torch.Tensor:
    size = pool.layout.page_size
    return (torch.from_numpy(pages)[:, None] * size + torch.arange(size)).flatten()[:num_tokens]


def _tensors(cache: Any) -> list[torch.Tensor]:
    """In a pool's order: the K layers, then the V layers."""
    return [layer.keys for layer in cache.layers] + [layer.values for layer in cache.layers]


def _load(name: str) -> tuple[Any, Any]:
    library: Any = transformers
    hub: Any = huggingface_hub.utils
    library.logging.set_verbosity_error()
    library.logging.disable_progress_bar()
    hub.logging.set_verbosity_error()
    if sys.stderr.isatty():
        hub.enable_progress_bars()  # for downloads only
    try:
        network = library.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        return library.AutoTokenizer.from_pretrained(name), network.eval()
    except Exception as error:  # the hub, the file formats and the model classes each have theirs
        cause = str(error).strip().split("\n")[0].rstrip(".")
        where = "from that folder" if Path(name).is_dir() else "as a hub name or a folder"
        raise KVBusError(f"can't load model {name!r} {where} ({cause})") from None
