"""Names what a request's KV is computed from, so that prefill can refuse a room that differs."""

from __future__ import annotations

import importlib
import json
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import sglang
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_disagg, get_serving

from kvbus import UsageError
from kvbus.integrations import origin
from kvbus.integrations.sglang import versions

# SGLang fills a picture's or a sound's place in the prompt with ids from here up, which it draws
# from a hash of the media.
_MEDIA_IDS: int = importlib.import_module(versions.MEDIA_IDS).MM_PAD_SHIFT_VALUE


class Origins:
    """One rank's model and LoRAs. Their files are read when they load, and not for a request."""

    def __init__(self, model_runner: Any) -> None:
        self._served_name: str = get_serving().served_model_name
        self._loras = getattr(model_runner, "lora_manager", None)
        self.adapters: dict[str, str] = {}  # by SGLang's id, which is another on each server
        # Without a hash the ids are random, and an encoder server's come from other bytes.
        self._knows_media = not (
            envs.SGLANG_MM_SKIP_COMPUTE_HASH.get() or get_disagg().language_only
        )
        self.load_model(model_runner.model_config.model_path)
        for lora in self._loras.lora_refs.values() if self._loras else ():
            self.load_adapter(lora)

    def load_model(self, path: str) -> None:
        self.model: str | None = origin.of_model(path, self._served_name)

    def forget_model(self) -> None:
        """The weights came as tensors, so no folder names them. Only `weights_version` can."""
        self.model = None

    def load_adapter(self, lora: Any, tensors: Any = None, config: Any = None) -> None:
        """`tensors` and `config` are given for a LoRA that came from no folder."""
        if self._loras and lora.lora_id in self._loras.lora_refs:
            loaded = self._loras.lora_refs
            self.adapters = {key: name for key, name in self.adapters.items() if key in loaded}
            self.adapters[lora.lora_id] = (
                origin.of_weights(lora.lora_path, lora.lora_name)
                if tensors is None
                else _of_tensors(tensors, config, lora.lora_name)
            )

    def adapter_name(self, lora_id: str | None) -> str | None:
        """What clients call a LoRA."""
        lora = self._loras and self._loras.lora_refs.get(lora_id)
        return lora.lora_name if lora else None

    def of(self, req: Any, token_ids: Sequence[int]) -> dict[str, str]:
        """The `origin` of the room that carries `token_ids` for this request."""
        if req.lora_id is not None and req.lora_id not in self.adapters:
            raise UsageError(f"the request's LoRA, {req.lora_id!r}, is not loaded on this rank")
        media = {}
        if req.multimodal_inputs is not None:
            ids = np.asarray(token_ids, np.int64)
            token_ids = np.minimum(ids, _MEDIA_IDS).tolist()
            if self._knows_media:  # each release hashes in its own way, so each has its own key
                hashes = ids[ids >= _MEDIA_IDS].tolist()
                media[f"media in SGLang {sglang.__version__}"] = origin.of_prompt(hashes)
        prompt = origin.of_prompt(token_ids, *_beside_tokens(req))
        return origin.of_room(self.model, self.adapters.get(req.lora_id), prompt) | media


def _of_tensors(tensors: dict[str, Any], config: dict[str, Any], name: str) -> str:
    """By way of a folder, so that the same LoRA has the same name however it came."""
    copies = {key: tensor.to("cpu", copy=True).contiguous() for key, tensor in tensors.items()}
    try:
        with tempfile.TemporaryDirectory() as folder:
            safetensors.torch.save_file(copies, Path(folder, "adapter_model.safetensors"))
            Path(folder, "adapter_config.json").write_text(json.dumps(config, default=list))
            return origin.of_weights(folder, name)
    except (OSError, safetensors.SafetensorError):  # no disk to write to
        return origin.of_weights("", name)


def _beside_tokens(req: Any) -> Iterator[bytes]:
    if salt := getattr(req, versions.SALT):
        yield str(salt).encode(errors="surrogatepass")
    if req.input_embeds is not None:  # its token ids are all the same
        yield np.asarray(req.input_embeds, np.float32).tobytes()
