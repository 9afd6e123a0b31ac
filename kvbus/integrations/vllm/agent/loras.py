"""The LoRAs of a vLLM server: those of its flags and its own routes, and those of commands."""

from __future__ import annotations

import asyncio
from typing import Any

from vllm.lora.request import LoRARequest

from kvbus.control import Lora, LoraTable
from kvbus.integrations import origin
from kvbus.integrations.vllm.agent.calls import Cores


class Loras(LoraTable):
    """Keeps in step with `registry`, where vLLM's routes look a model's name up.

    vLLM's own `pin_lora` takes one of the GPU's slots without telling the scheduler, and a batch
    that then needs them all ends the engine. So this table evicts, before vLLM would, and a pinned
    LoRA is one that it never picks.
    """

    def __init__(self, cores: Cores, registry: dict[str, Any], limit: int) -> None:
        super().__init__(self._add_to_workers, self._remove_from_workers, limit)
        self._cores = cores
        self._registry = registry
        self._known: dict[str, Any] = {}  # the registry's entries that the table has too

    async def catch_up(self) -> None:
        """Take in what vLLM has loaded or unloaded by itself."""
        for name in self._known.keys() - self._registry.keys():
            del self._known[name]
            self.forget(name)
        for name, request in list(self._registry.items()):
            if self._known.get(name) is request:
                continue
            path, lora_id = request.lora_path, request.lora_int_id
            digest = await asyncio.to_thread(origin.of_weights, path, name)
            if self._registry.get(name) is request:
                self._known[name] = request
                self.adopt(Lora(name=name, path=path, digest=digest, id=lora_id))

    async def remove(self, name: str, deadline: float) -> None:
        await self.catch_up()
        request = self._registry.pop(name, None)  # first, so that no more requests find it
        self._known.pop(name, None)
        try:
            await super().remove(name, deadline)
        except BaseException:
            if request:
                self._registry[name] = self._known[name] = request
            raise

    async def _add_to_workers(self, lora: Lora) -> None:
        request = self._known.get(lora.name) or LoRARequest(lora.name, lora.id, lora.path)
        await self._cores.call("add_lora", request)
        self._registry[lora.name] = self._known[lora.name] = request

    async def _remove_from_workers(self, lora: Lora) -> None:
        """An evicted one stays in the registry, since the gate loads it again for a request."""
        await self._cores.workers("remove_lora", lora.id)
