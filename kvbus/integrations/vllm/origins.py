"""What a worker's KV is computed from: its model's weights, and each LoRA's.

Naming weights reads from the disk, so it is done when vLLM itself reads them, and not for each
request. vLLM tells a connector of neither, so the two methods that do it are wrapped.
"""

from __future__ import annotations

import functools
import weakref
from collections import OrderedDict
from typing import Any

from vllm.config import VllmConfig

from kvbus.integrations import origin
from kvbus.integrations.vllm.ticket import Lora, Prompt

_REMEMBERED_LORAS = 4096
_in_this_process: weakref.WeakSet[Origins] = weakref.WeakSet()


class Origins:
    """Gives each room its `origin`, by the weights that this worker holds now."""

    def __init__(self, config: VllmConfig) -> None:
        self.config = config
        self._loras: OrderedDict[Lora, str] = OrderedDict()
        self._model: str | None = None
        self.name_model()
        _follow_loads()
        _in_this_process.add(self)

    def of(self, prompt: Prompt) -> dict[str, str]:
        lora = prompt.lora
        if lora and lora not in self._loras:  # vLLM will read it when the request first runs
            self.name_lora(lora)
        return origin.of_room(self._model, self._loras[lora] if lora else None, prompt.digest)

    @property
    def fingerprint(self) -> str | None:
        """Of the folder that the weights came from, or None if there is no such folder."""
        model = self.config.model_config
        digest = self._model and origin.of_weights(model.model, "")
        return None if not digest or digest.startswith("named") else digest

    def forget_model(self) -> None:
        """For weights that came from no folder. Only their version then tells them apart."""
        self._model = None

    def name_model(self) -> None:
        model = self.config.model_config
        self._model = origin.of_model(model.model, model.served_model_name)

    def name_lora(self, lora: Lora) -> None:
        self._loras[lora] = origin.of_weights(lora.path, lora.name)
        self._loras.move_to_end(lora)
        if len(self._loras) > _REMEMBERED_LORAS:
            self._loras.popitem(last=False)


@functools.cache
def _follow_loads() -> None:
    from vllm.lora.worker_manager import WorkerLoRAManager
    from vllm.v1.worker.gpu_worker import Worker

    reload_weights, load_adapter = Worker.reload_weights, WorkerLoRAManager._load_adapter

    @functools.wraps(reload_weights)
    def reload_and_name(
        worker: Any, weights_iterator: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        result = reload_weights(worker, weights_iterator, *args, **kwargs)
        for origins in _in_this_process:
            if origins.config.model_config is not worker.vllm_config.model_config:
                continue
            if weights_iterator is None:  # from a folder, which `model_config` now names
                origins.name_model()
            else:
                origins.forget_model()
        return result

    @functools.wraps(load_adapter)
    def load_and_name(manager: Any, lora_request: Any) -> Any:
        result = load_adapter(manager, lora_request)
        for origins in _in_this_process:
            origins.name_lora(Lora.of(lora_request))
        return result

    Worker.reload_weights, WorkerLoRAManager._load_adapter = reload_and_name, load_and_name
