"""What an agent does for each command, around the server's own method."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import secrets
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any, get_args

from msgspec.structs import replace

from kvbus.config.settings import Settings
from kvbus.control import loras
from kvbus.control.admission import DRAINED, Admission
from kvbus.control.server import Server
from kvbus.control.weights_update import DAMAGED, WeightsState, WeightsUpdate
from kvbus.errors import KVBusError, UsageError, hint
from kvbus.manager.builtin_commands import rank_settings
from kvbus.messages import commands
from kvbus.messages.commands import Command, name_of

Job = Callable[[Any, float], Awaitable[object]]

_RELEASED = "has released its memory"
_SWITCHING = "is switching its role"
_ALL_MEMORY = frozenset(get_args(commands.MemoryTag))
_NOT_THE_AGENTS = (commands.Glance, commands.Why, commands.CancelRoom, commands.SendWeights)

KINDS = [k for k in (*commands.BUILT_IN, *commands.FOR_SERVERS) if k not in _NOT_THE_AGENTS]
STEPS: list[type[Command]] = [
    commands.PrepareRelease,
    commands.OfferWeights,
    commands.TakeWeights,
    commands.WithdrawWeights,
]


class AgentCommands:
    """Each method answers the command of its name. The others go straight to the server."""

    def __init__(
        self,
        server: Server,
        admission: Admission,
        weights: WeightsState,
        options: dict[str, Any],
        role_changed: Callable[[], None],
    ) -> None:
        self._role_changed = role_changed
        self._options = options
        self._server = server
        self._admission = admission
        self._weights = weights
        self._released: frozenset[str] = frozenset()
        self._offers: dict[str, tuple[asyncio.Event, asyncio.Task[None]]] = {}
        self._folders: dict[str, tempfile.TemporaryDirectory[str]] = {}  # of LoRAs from tensors

    def job(self, kind: type[Command]) -> Job:
        method = _method(kind)
        job: Job = getattr(self, method, None) or getattr(self._server, method)
        return job

    def served_loras(self) -> dict[str, loras.Lora]:
        table = self._server.lora_table
        return {
            lora.name: lora for lora in (table.served if table else self._server.status().loras)
        }

    async def close(self) -> None:
        for source in list(self._offers):
            await self.withdraw_weights(commands.WithdrawWeights(source), 0)
        for folder in self._folders.values():
            folder.cleanup()

    # ---- Settings and admission ----

    async def loads(self, query: commands.Loads, deadline: float) -> dict[str, Any]:
        status, table = self._server.status(), self._server.lora_table
        server = {
            "reason": self._admission.refusal or status.trouble,
            "running": max(self._admission.running - status.queued, status.running),
            "queued": status.queued,
            "kv_usage": status.kv_usage,
            "weights_version": self._weights.version,
        }
        served = {
            name: {"digest": lora.digest, "pinned": lora.pinned}
            | ({"loaded": lora in table.loaded} if table else {})
            for name, lora in self.served_loras().items()
        }
        return {"server": server, "loras": served, **await self._server.loads(query, deadline)}

    async def get(self, query: commands.Get, deadline: float) -> dict[str, Any]:
        """A name that kvbus has too means kvbus's setting, which the ranks give."""
        settings = await self._server.get(query, deadline)
        return {k: v for k, v in settings.items() if k not in Settings.__dataclass_fields__}

    async def set(self, command: commands.Set, deadline: float) -> object:
        values = rank_settings(command)  # so that a bad one changes nothing here either
        said = await self._server.set(command, deadline) if command.engine else None
        if "weights_version" in values:
            is_new = values["weights_version"] != self._weights.version
            await self._weights.set_version(values["weights_version"])
            if is_new:  # whatever its weights are, they no longer pass for the old ones
                self._admission.lift(DAMAGED)
        return said

    async def drain(self, command: commands.Drain, deadline: float) -> object:
        moving = self._server.migrating() if command.migrate else contextlib.nullcontext()
        self._admission.hold(DRAINED)
        async with moving as said:
            await self._admission.wait_until_idle(deadline)
        return said

    async def set_role(self, command: commands.SetRole, deadline: float) -> object:
        said = await self._server.set_role(command, self._idle_for_switch(deadline), deadline)
        self._server.info = dataclasses.replace(self._server.info, role=command.role)
        self._role_changed()
        return said

    @contextlib.asynccontextmanager
    async def _idle_for_switch(self, deadline: float) -> AsyncIterator[None]:
        if self._released:
            raise UsageError(f"it {_RELEASED}; send resume-memory first")
        self._admission.hold(_SWITCHING)
        try:
            await self._admission.wait_until_idle(deadline)
            yield
        finally:
            self._admission.lift(_SWITCHING)

    async def resume(self, command: commands.Resume, deadline: float) -> None:
        self._admission.lift(DRAINED)
        if DAMAGED in self._admission.holds:
            raise KVBusError(f"it is no longer drained, but {DAMAGED}")
        if self._released and "kv_cache" not in self._released:  # else the ranks say so
            raise KVBusError(f"its memory for {' and '.join(sorted(self._released))} is released")

    # ---- Memory ----

    async def prepare_release(self, step: commands.PrepareRelease, deadline: float) -> None:
        if step.undo:
            self._set_released(self._released)
            if "kv_cache" in self._released:
                raise KVBusError("its pool was released earlier, and stays so")
            return
        if type(self._server).release_memory is Server.release_memory:
            raise self._server.lacks("release-memory")
        self._admission.hold(_RELEASED)
        await self._admission.wait_until_idle(deadline)

    async def release_memory(self, command: commands.ReleaseMemory, deadline: float) -> object:
        released, said = self._released, None
        new = (frozenset(command.tags) or _ALL_MEMORY) - released
        try:
            if "weights" in new and self._weights.offers:
                raise UsageError("it is sending its weights")
            await self.prepare_release(commands.PrepareRelease(), deadline)
            if new:
                self._released |= new  # ahead of the call, so that no query reads what it frees
                said = await self._server.release_memory(_with_tags(command, new), deadline)
            released |= new
        finally:
            self._set_released(released)
        return said or (f"released {', '.join(sorted(new))}" if command.tags and new else None)

    async def resume_memory(self, command: commands.ResumeMemory, deadline: float) -> object:
        back, said = (frozenset(command.tags) or _ALL_MEMORY) & self._released, None
        if back:
            said = await self._server.resume_memory(_with_tags(command, back), deadline)
        self._set_released(self._released - back)
        kept_pool = back and "kv_cache" not in back  # so the ranks will not say what has happened
        return said or (f"resumed {', '.join(sorted(back))}" if kept_pool else None)

    def _set_released(self, tags: frozenset[str]) -> None:
        self._released = tags
        (self._admission.hold if tags else self._admission.lift)(_RELEASED)

    # ---- Weights ----

    async def update_weights(self, command: Any, deadline: float) -> object:
        return await self._update(command, self._weights.choose(command.version, command), deadline)

    update_weights_from_group = update_weights_from_ipc = update_weights

    async def take_weights(self, step: commands.TakeWeights, deadline: float) -> object:
        command = commands.UpdateWeights(source=step.source, abort_running=step.abort_running)
        return await self._update(command, step.version, deadline)

    async def _update(self, command: Any, version: str | None, deadline: float) -> object:
        self._need_weights()
        update = WeightsUpdate(
            self._weights, version, deadline, abort_running=command.abort_running
        )
        said = await getattr(self._server, _method(type(command)))(command, update)
        if not update.done:
            raise KVBusError("the server did not carry the update out")
        return said or f"updated the weights to version {update.version!r}"

    async def check_weights(self, query: commands.CheckWeights, deadline: float) -> object:
        self._need_weights()
        if query.action == "reset":
            async with WeightsUpdate(self._weights, self._weights.version, deadline):
                said = await self._server.check_weights(query, deadline)
            self._admission.hold(DAMAGED)
            return said
        said = await self._server.check_weights(query, deadline)
        if query.action != "checksum":
            return said
        if query.expect not in (None, said):
            raise KVBusError(f"the weights' checksum is {said}, not {query.expect}")
        return {"version": self._weights.version, "checksum": said}

    async def get_weight(self, query: commands.GetWeight, deadline: float) -> commands.Tensor:
        self._need_weights()
        return await self._server.get_weight(query, deadline)

    async def offer_weights(self, step: commands.OfferWeights, deadline: float) -> dict[str, Any]:
        self._need_weights()
        if self._weights.updating or DAMAGED in self._admission.holds:
            raise UsageError(f"it has no weights to send: {self._admission.refusal}")
        async with contextlib.AsyncExitStack() as stack:
            self._weights.offers += 1
            stack.callback(self._offer_ended)
            source = await stack.enter_async_context(self._server.offer_weights(deadline))
            withdrawn = asyncio.Event()
            keep = self._keep_offer(stack.pop_all(), source, withdrawn, deadline)
        self._offers[source] = withdrawn, asyncio.ensure_future(keep)
        return {"source": source, "version": self._weights.version}

    async def withdraw_weights(self, step: commands.WithdrawWeights, deadline: float) -> None:
        if offer := self._offers.get(step.source):
            withdrawn, kept = offer
            withdrawn.set()
            await kept

    async def _keep_offer(
        self,
        offer: contextlib.AsyncExitStack,
        source: str,
        withdrawn: asyncio.Event,
        deadline: float,
    ) -> None:
        """The deadline ends it too, in case the operator has gone."""
        async with offer:
            offer.callback(self._offers.pop, source)
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(withdrawn.wait(), deadline - time.monotonic())

    def _offer_ended(self) -> None:
        self._weights.offers -= 1

    def _need_weights(self) -> None:
        """On a GPU, a touch of released memory would end the engine."""
        if "weights" in self._released:
            raise UsageError("its weights are released; send resume-memory tags=weights first")

    # ---- LoRAs and sessions ----

    async def load_lora(self, command: commands.LoadLora, deadline: float) -> object:
        server, name = self._server, command.name
        if not server.lora_table and type(server).load_lora is Server.load_lora:
            raise server.lacks("load-lora")
        if name in server.info.models:
            raise UsageError(f"{name!r} is the base model's name")
        with contextlib.ExitStack() as unless_loaded:
            folder = tempfile.TemporaryDirectory(prefix="kvbus-lora-")
            unless_loaded.enter_context(folder)
            lora = await asyncio.to_thread(
                loras.read, command, Path(folder.name), self._options, deadline
            )
            if known := self.served_loras().get(name):
                if (known.digest, known.pinned) != (lora.digest, lora.pinned):
                    raise UsageError(f"another LoRA, or another `pinned`, has the name {name!r}")
                return f"it has LoRA {name!r} already"
            if server.lora_table:
                await server.lora_table.add(lora, deadline)
            else:
                await server.load_lora(lora, command, deadline)
            if command.path is None:
                self._folders[name] = folder
                unless_loaded.pop_all()
        return f"loaded LoRA {name!r}, whose digest is {lora.digest}"

    async def unload_lora(self, command: commands.UnloadLora, deadline: float) -> object:
        name, served = command.name, self.served_loras()
        if name not in served:
            raise UsageError(f"there is no LoRA {name!r}{hint(name, served)}")
        if table := self._server.lora_table:
            await table.remove(name, deadline)
        else:
            await self._server.unload_lora(command, deadline)
        if folder := self._folders.pop(name, None):
            folder.cleanup()
        return f"unloaded LoRA {name!r}"

    async def open_session(self, command: commands.OpenSession, deadline: float) -> object:
        command = replace(command, id=command.id or secrets.token_hex(16))
        await self._server.open_session(command, deadline)
        return {"id": command.id}


def _method(kind: type[Command]) -> str:
    return name_of(kind).replace("-", "_")


def _with_tags(command: Any, tags: frozenset[str]) -> Any:
    return replace(command, tags=() if tags == _ALL_MEMORY else tuple(sorted(tags)))
