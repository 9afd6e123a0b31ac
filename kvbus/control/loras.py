"""LoRAs as a server holds them, and a table of them for servers that have none of their own."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import os
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from kvbus import limits
from kvbus.errors import KVBusError, UsageError, hint
from kvbus.messages.commands import LoadLora
from kvbus.scheduling.fingerprint import fingerprint
from kvbus.weights import Source

# Far above the ids that an engine counts out for the LoRAs that it loads by itself.
_ids = itertools.count(1 << 20)


@dataclass(frozen=True, kw_only=True)
class Lora:
    """A LoRA that a server serves under `name`.

    Attributes:
        path: Its peft folder on this host.
        digest: `kvbus.fingerprint(path)`. A gateway pairs only servers whose digests are equal.
        id: Fresh for each load, so that a reused name never meets the KV of the earlier LoRA.
    """

    name: str
    path: str
    digest: str
    pinned: bool = False
    id: int = field(default_factory=_ids.__next__)


def read(command: LoadLora, scratch: Path, options: Mapping[str, Any], deadline: float) -> Lora:
    """Tensors are written to `scratch` as a peft folder. This blocks on the disk and the network.

    safetensors is imported only here: every server that can run a LoRA has it.
    """
    path = str(scratch) if command.path is None else os.path.expanduser(command.path)
    if not os.path.isdir(path):
        raise UsageError(f"there is no folder {command.path!r} on this server's host")
    file = scratch / "adapter_model.safetensors"
    if command.source is not None:
        from safetensors import torch  # NumPy has no bfloat16

        timeout_s = max(deadline - time.monotonic(), 0.001)
        with Source(command.source, timeout=timeout_s, **options) as source:
            torch.save_file(source.fetch(as_torch=True), file)
    elif command.tensors:
        from safetensors import numpy

        numpy.save_file({name: tensor.numpy() for name, tensor in command.tensors.items()}, file)
    (scratch / "adapter_config.json").write_bytes(msgspec.json.encode(command.config))
    return Lora(name=command.name, path=path, digest=fingerprint(path), pinned=command.pinned)


class LoraTable:
    """The LoRAs that a server serves, of which at most `limit` are loaded at once.

    Past the limit, the least recently used one that is not pinned is unloaded, once its requests
    have ended. It is still served: a request for it loads it again. One change runs at a time.

    Args:
        load: Has the engine load one. If it raises, the LoRA is not loaded.
        unload: Has the engine unload one, which no request is using.
    """

    def __init__(
        self,
        load: Callable[[Lora], Awaitable[object]],
        unload: Callable[[Lora], Awaitable[object]],
        limit: int | None = None,
    ) -> None:
        self._load = load
        self._unload = unload
        self._limit = None if limit is None else limits.integer("the limit of LoRAs", limit, 1)
        self._served: dict[str, Lora] = {}
        self._loaded: dict[str, Lora] = {}  # least recently used first
        self._running: Counter[int] = Counter()  # requests, by a LoRA's id
        self._changing = asyncio.Lock()

    @property
    def served(self) -> tuple[Lora, ...]:
        return tuple(self._served.values())

    @property
    def loaded(self) -> tuple[Lora, ...]:
        return tuple(self._loaded.values())

    def adopt(self, lora: Lora) -> None:
        """Take in one that the engine has loaded by itself, as from a flag."""
        self._served[lora.name] = self._loaded[lora.name] = lora

    def forget(self, name: str) -> None:
        """Drop one that the engine has unloaded by itself."""
        self._served.pop(name, None)
        self._loaded.pop(name, None)

    async def add(self, lora: Lora, deadline: float) -> None:
        async with self._changing:
            if lora.name in self._served:
                raise UsageError(f"there is a LoRA {lora.name!r} already")
            await self._bring_in(lora, deadline)
            self._served[lora.name] = lora

    async def remove(self, name: str, deadline: float) -> None:
        """Stop serving it, wait for its requests, and unload it. A failure leaves it served."""
        async with self._changing:
            if (lora := self._served.pop(name, None)) is None:
                raise UsageError(f"there is no LoRA {name!r}{hint(name, self._served)}")
            try:
                if name in self._loaded:
                    await self._put_out(lora, deadline)
            except BaseException:
                self._served[name] = lora
                raise

    @contextlib.asynccontextmanager
    async def use(self, name: str | None) -> AsyncIterator[Lora | None]:
        """Keep the LoRA of this name loaded for one request. It gives None for any other name."""
        while (lora := self._served.get(name or "")) and lora.name not in self._loaded:
            # Shielded, because a client that hangs up must not stop a load halfway.
            await asyncio.shield(self._reload(lora))
        if lora is None:
            yield None
            return
        self._loaded[lora.name] = self._loaded.pop(lora.name)
        self._running[lora.id] += 1
        try:
            yield lora
        finally:
            self._running -= Counter([lora.id])

    async def _reload(self, lora: Lora) -> None:
        async with self._changing:
            if self._served.get(lora.name) is lora and lora.name not in self._loaded:
                if await asyncio.to_thread(fingerprint, lora.path) != lora.digest:
                    raise KVBusError(f"LoRA {lora.name!r} was evicted, and its folder has changed")
                await self._bring_in(lora, float("inf"))

    async def _bring_in(self, lora: Lora, deadline: float) -> None:
        if self._limit is not None and len(self._loaded) >= self._limit:
            spare = [each for each in self._loaded.values() if not each.pinned]
            if not spare:
                raise UsageError(f"all {self._limit} LoRAs that it can hold are pinned")
            await self._put_out(min(spare, key=lambda each: each.id in self._running), deadline)
        await self._load(lora)
        self._loaded[lora.name] = lora

    async def _put_out(self, lora: Lora, deadline: float) -> None:
        del self._loaded[lora.name]  # first, so that no new request begins on it
        try:
            while count := self._running[lora.id]:
                if time.monotonic() > deadline:
                    raise KVBusError(f"{count} requests for LoRA {lora.name!r} are still running")
                await asyncio.sleep(0.01)
            await self._unload(lora)
        except BaseException:
            self._loaded[lora.name] = lora
            raise
