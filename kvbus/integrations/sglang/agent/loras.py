"""The LoRAs that an SGLang server serves, however they were loaded."""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable
from typing import Any

from sglang.srt.managers.io_struct import LoadLoRAAdapterReqInput, UnloadLoRAAdapterReqInput
from sglang.srt.runtime_context import get_lora

from kvbus import KVBusError, UsageError
from kvbus.control import Lora
from kvbus.integrations.sglang.agent.calls import Ranks
from kvbus.integrations.sglang.agent.rank import Rank
from kvbus.integrations.sglang.agent.updates import refuse_replicas

_FROM_TENSORS = "__tensor__"  # SGLang's path for a LoRA that has no folder


class Loras:
    """Follows the registry of SGLang's TokenizerManager, which does the pinning and evicting."""

    def __init__(self, manager: Any, ranks: Ranks) -> None:
        self._manager = manager
        self._ranks = ranks
        self._served: dict[str, Lora] = {}
        for method in ("load_lora_adapter", "load_lora_adapter_from_tensors"):
            setattr(manager, method, functools.partial(self._load, getattr(manager, method)))
        manager.unload_lora_adapter = functools.partial(self._unload, manager.unload_lora_adapter)

    @property
    def served(self) -> tuple[Lora, ...]:
        """One that SGLang has evicted is among them if a request would load it again."""
        return tuple(self._served.values())

    async def refresh(self) -> None:
        """A LoRA is served if every rank has it, with one digest."""
        registered = self._manager.lora_registry.get_all_adapters
        asked = registered()
        ranks = await self._ranks.call(Rank.lora_digests)
        for name, ref in registered().items():
            if asked.get(name) is not ref:
                continue  # it came meanwhile, and its own load looks again
            digest, *others = {digests.get(ref.lora_id) for digests in ranks}
            if digest is None or others:
                self._served.pop(name, None)
            else:
                path, pinned = ref.lora_path, bool(ref.pinned)
                self._served[name] = Lora(name=name, path=path, digest=digest, pinned=pinned)
        for name in self._served.keys() - registered().keys():
            if self._served[name].path == _FROM_TENSORS:
                del self._served[name]

    async def load(self, lora: Lora) -> None:
        if not get_lora().enable_lora:
            raise UsageError("it was started without --enable-lora")
        refuse_replicas("load-lora")
        manager, name = self._manager, lora.name
        request = LoadLoRAAdapterReqInput(lora_name=name, lora_path=lora.path, pinned=lora.pinned)
        result = await manager.load_lora_adapter(request)
        if result.success and name in self._served:
            return
        if name in manager.lora_registry.get_all_adapters() or name in manager.pending_lora_unloads:
            await self.unload(name)
        manager.lora_ref_cache.pop(name, None)
        raise KVBusError(result.error_message or "its ranks did not all load the same LoRA")

    async def unload(self, name: str) -> None:
        refuse_replicas("unload-lora")
        manager = self._manager
        manager.lora_ref_cache.pop(name, None)  # or the next request for it would load it again
        self._served.pop(name, None)
        if name in manager.lora_registry.get_all_adapters() or name in manager.pending_lora_unloads:
            result = await manager.unload_lora_adapter(UnloadLoRAAdapterReqInput(lora_name=name))
            if not result.success:
                raise KVBusError(result.error_message)

    async def _load(self, method: Callable[..., Awaitable[Any]], *args: Any) -> Any:
        result = await method(*args)
        await self.refresh()
        return result

    async def _unload(self, method: Callable[..., Awaitable[Any]], request: Any, *args: Any) -> Any:
        self._served.pop(request.lora_name, None)
        try:
            return await method(request, *args)
        finally:
            await self.refresh()
