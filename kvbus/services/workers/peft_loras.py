"""LoRAs in a transformers network, through peft. One at most is active in each step."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

import peft
import peft.functional
import safetensors.torch

from kvbus.errors import UsageError, describe

# Settings by which peft changes the base model, or needs more than the active adapter's name.
_REFUSED = (
    "modules_to_save",
    "trainable_token_indices",
    "target_parameters",
    "layer_replication",
    "alora_invocation_tokens",
)
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # others rewrite the base weights


class PeftLoras:
    """Adapters in `network`, by their keys. All calls belong on the model's thread."""

    def __init__(self, network: Any) -> None:
        self._network = network
        self._active: str | None = None

    def load(self, key: str, folder: str) -> None:
        config, tensors = _read(folder)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Already found a `peft_config`")
                peft.functional.inject_adapter_in_model(config, self._network, key)
            report: Any = peft.functional.set_peft_model_state_dict(self._network, tensors, key)
            for name in report.unexpected_keys:
                raise ValueError(f"the model has no place for {name!r}")
            for name in (name for name in report.missing_keys if key in name.split(".")):
                raise ValueError(f"it has no {name.replace(f'.{key}', '')!r}")
        except Exception as error:  # peft does not check the types of its settings
            self.unload(key)
            cause = " ".join(str(error).split())[:300]
            raise UsageError(f"the LoRA in {folder!r} does not fit the model: {cause}") from None
        finally:
            self._network.eval()  # or its dropout would run
            self._activate(None)

    def unload(self, key: str) -> None:
        self._activate(None)
        peft.functional.delete_adapter(self._network, key, "lora_")
        getattr(self._network, "peft_config", {}).pop(key, None)

    def use(self, key: str | None) -> None:
        if key != self._active:
            self._activate(key)

    def _activate(self, key: str | None) -> None:
        peft.functional.set_adapter(self._network, [key] if key else [], inference_mode=True)
        self._active = key


def _read(folder: str) -> tuple[Any, dict[str, Any]]:
    try:
        # peft would look on the hub for a file that is not there.
        Path(folder, "adapter_config.json").stat()
        config = peft.PeftConfig.from_pretrained(folder)
        tensors = safetensors.torch.load_file(Path(folder, "adapter_model.safetensors"))
    except Exception as error:  # peft and safetensors each have their own
        raise UsageError(f"can't read a peft LoRA in {folder!r}: {describe(error)}") from None
    if not isinstance(config, peft.LoraConfig):
        raise UsageError(f"{folder!r} holds a {type(config).__name__}, and not a LoRA")
    beyond = [f"`{name}`" for name in _REFUSED if getattr(config, name, None)]
    beyond += ["`bias`"] * (config.bias != "none")
    beyond += ["`init_lora_weights`"] * (config.init_lora_weights not in _PLAIN_STARTS)
    beyond += [repr(name) for name in tensors if ".lora_" not in name]
    if beyond:
        raise UsageError(f"these workers take plain LoRAs, and this one has {beyond[0]}")
    for name in (name for name, tensor in tensors.items() if not tensor.float().isfinite().all()):
        raise UsageError(f"the LoRA's {name!r} holds a NaN or an infinity")
    config.init_lora_weights, config.base_model_name_or_path = True, None
    return config, {name.removeprefix("base_model.model."): t for name, t in tensors.items()}
