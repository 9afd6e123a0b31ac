"""A causal language model from transformers, with its cache in and out of a KVPool."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub.utils
import jinja2
import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from kvbus import limits
from kvbus.errors import KVBusError, UsageError
from kvbus.layout.memory import in_host_memory
from kvbus.layout.model import KVLayout
from kvbus.layout.moves import Pages
from kvbus.layout.pool import KVPool
from kvbus.scheduling.dynamic_cache import DynamicCacheCopier
from kvbus.services.devices import Device
from kvbus.services.serving.jobs import Turn


class _Cache(transformers.DynamicCache):
    """A transformers cache that calls `layer_done` as soon as a layer's K and V exist."""

    layer_done: Callable[[int], None] | None = None
    lora: str | None = None

    def update(
        self, key_states: Any, value_states: Any, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Any:
        both = super().update(key_states, value_states, layer_idx, *args, **kwargs)
        if self.layer_done:
            self.layer_done(layer_idx)
        return both


class _Weights(Mapping[str, NDArray[np.float32]]):
    """A network's weights as NumPy arrays. Only those that are looked up leave the GPU."""

    def __init__(self, parameters: Mapping[str, Any]) -> None:
        self._parameters = parameters

    def __getitem__(self, name: str) -> NDArray[np.float32]:
        return np.asarray(self._parameters[name].detach().cpu())

    def __contains__(self, name: object) -> bool:
        return name in self._parameters

    def __iter__(self) -> Iterator[str]:
        return iter(self._parameters)

    def __len__(self) -> int:
        return len(self._parameters)


class Transformer:
    """A `Model` over a Hugging Face transformer, run in float32 on the device of its pool."""

    def __init__(self, name: str, device: Device | None = None) -> None:
        self.name = name
        self._device = "cpu" if device is None or in_host_memory(device.name) else device.name
        self._copier = functools.lru_cache(1)(DynamicCacheCopier)
        try:
            self._network = _load(name, _network).to(self._device)
        except torch.cuda.OutOfMemoryError:
            raise KVBusError(f"model {name!r} does not fit on {self._device} in float32") from None
        # Listed now, because peft adds parameters, and renames those of the layers that it wraps.
        self._parameters = dict(self._network.named_parameters())
        if self._device == "cpu":  # they may map the checkpoint, which a trainer may write over
            for parameter in self._parameters.values():
                parameter.data = parameter.data.clone()
        names = {id(parameter): name for name, parameter in self._parameters.items()}
        self.tied: Mapping[str, str] = {
            name: names[id(parameter)]
            for name, parameter in self._network.named_parameters(remove_duplicate=False)
            if name not in self._parameters
        }
        self._loras: Any = None
        self._tokenizer: Any = _load(name, transformers.AutoTokenizer.from_pretrained)
        self.context_tokens = _context_tokens(self._network.config)
        self.vocabulary: int = self._network.get_input_embeddings().num_embeddings
        takes = inspect.signature(self._network.forward).parameters  # transformers renamed it
        self._cache_argument = "cache" if "cache" in takes else "past_key_values"
        stops = self._network.generation_config.eos_token_id
        self.stop_tokens: Container[int] = set(stops) if isinstance(stops, list) else {stops}

    def layout(self, page_size: int) -> KVLayout:
        try:
            self.step(cache := self.new_cache(0, 1), [0])
            return DynamicCacheCopier.layout_of(cache, page_size, Path(self.name).name)
        except (AttributeError, TypeError, ValueError, IndexError):
            raise UsageError(
                f"model {self.name!r} keeps more than a plain K and V for each layer, "
                "which these workers don't handle"
            ) from None

    def encode(self, prompt: str, *, continues: bool = False) -> list[int]:
        return list(self._tokenizer(prompt, add_special_tokens=not continues)["input_ids"])

    def encode_chat(self, messages: Sequence[Turn]) -> list[int]:
        if self._tokenizer.chat_template is None:
            return self.encode("\n".join(turn.content for turn in messages))
        chat = [{"role": turn.role, "content": turn.content} for turn in messages]
        try:
            encoded = self._tokenizer.apply_chat_template(chat, add_generation_prompt=True)
        except jinja2.TemplateError as error:
            raise UsageError(f"the model's chat template refuses these messages: {error}") from None
        return list(encoded["input_ids"])

    def decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))

    def new_cache(self, room: int | None, prompt_tokens: int, lora: str | None = None) -> Any:
        cache = _Cache()
        cache.lora = lora
        return cache

    def load_lora(self, key: str, folder: str) -> None:
        from kvbus.services.workers.peft_loras import PeftLoras  # peft is slow to import

        self._loras = self._loras or PeftLoras(self._network)
        self._loras.load(key, folder)

    def unload_lora(self, key: str) -> None:
        self._loras.unload(key)

    @torch.inference_mode()
    def step(
        self, cache: Any, tokens: list[int], layer_done: Callable[[int], None] | None = None
    ) -> NDArray[np.float32]:
        cache.layer_done = layer_done
        if self._loras:
            with torch.inference_mode(False):  # peft sets `requires_grad`
                self._loras.use(cache.lora)
        given = {self._cache_argument: cache}
        output = self._network(self._indices([tokens]), use_cache=True, logits_to_keep=1, **given)
        return np.asarray(output.logits[0, -1].cpu())

    @torch.inference_mode()
    def store(
        self, cache: Any, pool: KVPool, pages: Pages, start: int, layers: range | None = None
    ) -> None:
        self._copier(pool).store(cache, pages, start=start, layers=layers)

    @torch.inference_mode()
    def load(self, cache: Any, pool: KVPool, pages: Pages, num_tokens: int) -> None:
        self._copier(pool).load(cache, pages, num_tokens)

    def weights(self) -> Mapping[str, NDArray[np.float32]]:
        return _Weights(self._parameters)

    def parameters(self) -> Mapping[str, Any]:
        return self._parameters

    def adopt_weight(self, name: str, array: NDArray[np.float32]) -> None:
        self._parameters[name].data = torch.from_numpy(array)

    @torch.no_grad()
    def write_weights(self, new: Mapping[str, NDArray[np.float32]]) -> None:
        for name, weight in new.items():
            self._parameters[name].copy_(torch.from_numpy(weight))

    def read_weights(self, folder: str) -> Mapping[str, NDArray[np.float32]]:
        """Copies, which stay as they are whatever then happens to the folder."""
        network = _load(folder, _network)
        return {name: np.array(weight.detach()) for name, weight in network.named_parameters()}

    def generate(self, tokens: list[int], max_tokens: int) -> list[int]:
        """Plain `generate()`, with no kvbus involved."""
        prompt = self._indices([tokens])
        output = self._network.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=max_tokens,
            do_sample=False,
            repetition_penalty=1.0,
        )
        return list(output[0, len(tokens) :].tolist())

    def _indices(self, numbers: Any) -> torch.Tensor:
        """A blocking copy would wait for every queued kernel."""
        return torch.as_tensor(numbers).to(self._device, non_blocking=True)


def _context_tokens(config: Any) -> int:
    """Up to where a token's KV does not depend on how long its sequence will grow.

    LongRoPE rotates every key in another way once a sequence passes the model's original context.
    """
    rope = getattr(config, "rope_parameters", None) or {}
    ropes = [rope, *(each for each in rope.values() if isinstance(each, dict))]  # by layer type
    original = [
        each["original_max_position_embeddings"]
        for each in ropes
        if each.get("rope_type") == "longrope"
    ]
    return int(
        min([getattr(config, "max_position_embeddings", 0) or limits.TOKENS_PER_ROOM, *original])
    )


def _network(name: str) -> Any:
    library: Any = transformers
    network, report = library.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, output_loading_info=True
    )
    if report["missing_keys"]:  # transformers would draw them at random
        raise ValueError(f"it has no weight {min(report['missing_keys'])!r}")
    return network.eval()


def _load(name: str, loader: Callable[[str], Any]) -> Any:
    library: Any = transformers
    hub: Any = huggingface_hub.utils
    library.logging.set_verbosity_error()
    library.logging.disable_progress_bar()
    hub.logging.set_verbosity_error()
    if sys.stderr.isatty():
        hub.enable_progress_bars()  # for downloads only
    try:
        return loader(name)
    except Exception as error:  # the hub, the file formats and the model classes each have theirs
        cause = str(error).strip().split("\n")[0].rstrip(".")
        where = "from that folder" if Path(name).is_dir() else "as a hub name or a folder"
        raise KVBusError(f"can't load model {name!r} {where} ({cause})") from None
