"""A vLLM server as a `control.Server`. vLLM has no sessions, expert records or tensor dumper."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import hashlib
import secrets
import time
from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from kvbus import KVBusError, UsageError, control
from kvbus.integrations.vllm.agent.calls import Cores
from kvbus.integrations.vllm.agent.loras import Loras
from kvbus.integrations.vllm.agent.traces import Traces
from kvbus.integrations.vllm.agent.watch import Watch

if TYPE_CHECKING:
    from kvbus.integrations.vllm.agent.moves import Moves

_CONFIGS = ("model_config", "cache_config", "parallel_config", "scheduler_config", "lora_config")
_SECRETS = ("hf_token",)
# vLLM reads these for each request. It reads every other setting only as it starts.
_CHANGEABLE = ("max_num_queued_reqs", "max_num_queued_tokens")
_SECTIONS = {
    "core": ("running", "paused"),
    "queues": ("waiting", "loading", "ended"),
    "memory": ("blocks", "free_blocks", "kv_usage", "released"),
}
_ASK_AGAIN_S = 0.05


class VllmServer(control.Server):
    """`engine` is vLLM's `AsyncLLM`, and `models` its `OpenAIServingModels`.

    `is_leaving` says whether it has had a SIGTERM, and is only finishing its requests. `moves` is
    why it can't migrate, if it can't.
    """

    lora_table: Loras | None

    def __init__(
        self,
        info: control.ServerInfo,
        engine: Any,
        models: Any,
        is_leaving: Callable[[], bool],
        moves: Moves | str,
    ) -> None:
        self.info = info
        self._moves = moves
        self._is_leaving = is_leaving
        self._engine = engine
        self._config = config = engine.vllm_config
        self._cores = Cores(engine)
        self._watch = Watch(engine, self._cores)
        self._traces = Traces(self._cores, config.profiler_config.torch_profiler_dir)
        self._snapshot: dict[str, str] | None = None
        self._groups: dict[str, str] = {}  # each one's backend, by name
        self._alone = config.parallel_config._api_process_count == 1
        lora_config = config.lora_config
        self._loras = Loras(
            self._cores, models.lora_requests, lora_config.max_cpu_loras if lora_config else 1
        )
        self._shares_experts = (
            config.model_config.is_moe and config.parallel_config.data_parallel_size > 1
        )
        changeable = self._alone and not self._shares_experts
        self.lora_table = self._loras if lora_config and changeable else None

    async def watch(self, agent: control.ServerAgent) -> None:
        """Bring `status` and the agent up to date."""
        await self._watch.poll(agent)
        await self._loras.catch_up()

    async def keep_watching(self, agent: control.ServerAgent) -> None:
        while True:
            await self._watch.until_due()
            await self.watch(agent)

    def status(self) -> control.ServerStatus:
        status = dataclasses.replace(
            self._watch.status(), loras=self._loras.served, leaving=self._is_leaving()
        )
        if self.info.url.startswith("unix:"):
            return dataclasses.replace(status, trouble="no gateway can reach its Unix socket")
        return status

    async def set_weights_version(self, version: str | None) -> None:
        await self._watch.set_version(version)

    # ---- The engine's part of what ranks do too ----

    async def loads(self, query: control.Loads, deadline: float) -> dict[str, Any]:
        reports = [r for r in await self._watch.read() if query.dp_rank in (None, r.dp_rank)]
        return {
            section: [{name: getattr(r, name) for name in ("dp_rank", *names)} for r in reports]
            for section, names in _SECTIONS.items()
        }

    async def get(self, query: control.Get, deadline: float) -> dict[str, Any]:
        configs = filter(None, (getattr(self._config, name) for name in reversed(_CONFIGS)))
        values = {
            field.name: getattr(config, field.name, None)
            for config in configs
            for field in dataclasses.fields(config)
            if not field.name.startswith("_") and field.name not in _SECRETS
        }
        values["dtype"] = str(values["dtype"]).removeprefix("torch.")
        return {k: v for k, v in values.items() if isinstance(v, str | int | float | None)}

    async def set(self, command: control.Set, deadline: float) -> str:
        self._need_one_api_process("change a setting")
        for name, value in command.engine.items():
            if name not in _CHANGEABLE:
                raise UsageError(f"vLLM can change only {' and '.join(_CHANGEABLE)}, not {name!r}")
            if value is not None and (type(value) is not int or value < 1):
                raise UsageError(f"{name} must be a positive integer or null, not {value!r}")
        for name, value in command.engine.items():
            setattr(self._config.scheduler_config, name, value)
        return ", ".join(f"{name} is now {value}" for name, value in command.engine.items())

    async def abort(self, command: control.Abort, deadline: float) -> str:
        moves = self._moves
        running, paused = ([], 0) if isinstance(moves, str) else moves.abort(command.room)
        count = paused + sum(await self._cores.call("abort", command.room, running))
        return f"aborted {count} requests" if count else ""

    def migrating(self) -> contextlib.AbstractAsyncContextManager[object]:
        if isinstance(self._moves, str):
            raise self.lacks(f"live migration {self._moves}, so drain it without `migrate`")
        return self._moves.migrating()

    async def flush(self, command: control.Flush, deadline: float) -> None:
        await self._cores.call("flush")

    async def clear_storage(self, command: control.ClearStorage, deadline: float) -> str:
        names, *_ = await self._cores.call("clear_storage")
        return f"cleared the cache of {' and '.join(names)}"

    async def slow_down(self, command: control.SlowDown, deadline: float) -> None:
        await self._cores.call("slow_down", command.seconds)

    async def start_profile(self, command: control.StartProfile, deadline: float) -> str | None:
        self.refuse(command, "profile_by_stage", "profile_stages")
        return await self._traces.start(command)

    async def stop_profile(self, command: control.StopProfile, deadline: float) -> str | None:
        return await self._traces.stop()

    async def release_memory(self, command: control.ReleaseMemory, deadline: float) -> None:
        if not all(await self._cores.workers("can_sleep")):  # vLLM would succeed, and free nothing
            raise self.lacks("release-memory without --enable-sleep-mode")
        if "cuda_graph" in command.tags and "weights" not in command.tags:
            raise self.lacks("way to release its CUDA graphs")
        released = (await self._watch.read())[0].released
        if command.tags == ("kv_cache",):
            await self._engine.pause_generation(mode="wait")
            await self._engine.release_kv_cache_memory()
        elif not command.tags or "kv_cache" in (*command.tags, *released):
            await self._engine.sleep(level=1, mode="wait")  # level 1 keeps a copy on the host
        else:
            raise self.lacks("way to release its weights and keep its KV cache")
        await self._watch.read()

    async def resume_memory(self, command: control.ResumeMemory, deadline: float) -> None:
        # vLLM wakes nothing if one of the tags is awake.
        released = (await self._watch.read())[0].released
        if tags := [tag for tag in released if tag in (command.tags or released)]:
            await self._engine.wake_up(tags)
        await self._watch.read()

    # ---- LoRAs, which come here only if there is no table ----

    async def load_lora(self, lora: control.Lora, command: Any, deadline: float) -> None:
        self._need_changeable_loras("load a LoRA")
        raise self.lacks("load-lora without --enable-lora")

    async def unload_lora(self, command: control.UnloadLora, deadline: float) -> None:
        self._need_changeable_loras("unload a LoRA")

    # ---- Weights ----

    async def update_weights(
        self, command: control.UpdateWeights, update: control.WeightsUpdate
    ) -> None:
        if command.folder is not None:
            await self._update(update, "folder", command.folder)
        elif command.source is not None:
            await self._update(update, "source", command.source, update.deadline - time.monotonic())
        else:
            await self._update(update, "tensors", command.tensors)

    async def init_weights_group(self, command: control.InitWeightsGroup, deadline: float) -> str:
        name = command.group_name
        if name in self._groups:
            raise UsageError(f"it is in a group {name!r} already")
        place = command.master_address, command.master_port, command.rank_offset, command.world_size
        if command.backend == "gloo":
            await self._cores.workers("join", name, *place, deadline - time.monotonic())
            await self._until_workers_are_done(deadline)
        elif command.backend != "nccl":
            raise self.lacks(f"weights group with the backend {command.backend!r}")
        elif "nccl" in self._groups.values():
            raise UsageError("vLLM can be in one NCCL group at a time")
        else:
            self._need_weight_transfer("nccl")
            names = "master_address", "master_port", "rank_offset", "world_size"
            await self._cores.workers("init_transfer", dict(zip(names, place, strict=True)))
        self._groups[name] = command.backend
        return f"joined the group {name!r}"

    async def destroy_weights_group(
        self, command: control.DestroyWeightsGroup, deadline: float
    ) -> str:
        if self._backend_of(command.group_name) == "gloo":
            await self._cores.workers("leave", command.group_name)
        else:
            await self._engine.shutdown_weight_transfer_engine()
        del self._groups[command.group_name]
        return f"left the group {command.group_name!r}"

    async def update_weights_from_group(
        self, command: control.UpdateWeightsFromGroup, update: control.WeightsUpdate
    ) -> None:
        dtypes = [dtype.removeprefix("torch.") for dtype in command.dtypes]
        listed = {"names": command.names, "dtype_names": dtypes, "shapes": command.shapes}
        if self._backend_of(command.group_name) == "gloo":
            left_s = update.deadline - time.monotonic()
            await self._update(update, "group", command.group_name, listed, left_s)
        else:
            await self._update(update, "transfer", listed)

    async def update_weights_from_ipc(
        self, command: control.UpdateWeightsFromIpc, update: control.WeightsUpdate
    ) -> None:
        self._need_weight_transfer("ipc")
        await self._update(update, "transfer", command.handles)

    @contextlib.asynccontextmanager
    async def offer_weights(self, deadline: float) -> AsyncIterator[str]:
        self._need_whole_model()
        source = f"vllm-{secrets.token_hex(8)}"
        try:
            await self._cores.read_weights("offer", source)
            await self._until_workers_are_done(deadline, "offering")
            yield source
        finally:
            await self._cores.workers("withdraw", source)

    async def check_weights(self, query: control.CheckWeights, deadline: float) -> str:
        if query.action == "reset":
            await self._write("reset_weights")
            return "its weights are zeros"
        workers = await self._cores.read_weights("checksums")
        sums = {name: digest for each in workers for name, digest in each.items()}
        if query.action == "checksum":
            return hashlib.sha256(msgspec.json.encode(sums, order="sorted")).hexdigest()
        if query.action == "snapshot":
            self._snapshot = sums
            return f"kept the checksums of {len(sums)} tensors"
        if self._snapshot is None:
            raise UsageError("no snapshot was taken")
        if changed := [name for name in sums if sums[name] != self._snapshot.get(name)]:
            raise KVBusError(f"{len(changed)} tensors differ from the snapshot, as {changed[0]}")
        return "the weights equal the snapshot"

    async def get_weight(self, query: control.GetWeight, deadline: float) -> control.Tensor:
        found = filter(None, await self._cores.read_weights("weight", query.name, query.limit))
        parts = [msgspec.convert(part, control.Tensor) for part in found]
        if not parts:
            raise UsageError(f"the model has no parameter {query.name!r}; give vLLM's own name")
        if all(part == parts[0] for part in parts):
            return parts[0]
        return control.Tensor.of(np.stack([part.numpy() for part in parts]))

    # ---- Steps ----

    async def _update(self, update: control.WeightsUpdate, kind: str, *args: Any) -> None:
        """Every worker has checked its part, and holds it, before any of them writes."""
        self._need_whole_model()
        try:
            await self._cores.workers("open_update", kind, *args)
            await self._until_workers_are_done(update.deadline)
            await self._cores.read_weights("check_update")
            await self._until_workers_are_done(update.deadline)
            async with update, self._paused_if_empty():
                await self._write("apply_update")
        finally:
            await self._cores.workers("close_update")
            await self._watch.read()

    async def _write(self, method: str) -> None:
        try:
            await self._cores.call("write_weights", method)
        except KVBusError:
            await self._cores.call("keep_version")
            raise

    @contextlib.asynccontextmanager
    async def _paused_if_empty(self) -> AsyncIterator[None]:
        """A pause lets a reload borrow the cache's memory, but it would wait for held blocks."""
        if any(report.paused or report.ended for report in await self._watch.read()):
            yield
            return
        await self._engine.pause_generation(mode="wait")
        try:
            yield
        finally:
            await self._engine.resume_generation()
            await self._watch.read()

    async def _until_workers_are_done(self, deadline: float, job: str = "updating") -> None:
        """With what they do on a thread, while the model serves."""
        while not all(await self._cores.workers("is_done", job)):
            if time.monotonic() > deadline:
                raise KVBusError("its workers were not done in time, and nothing was changed")
            await asyncio.sleep(_ASK_AGAIN_S)

    def _backend_of(self, group: str) -> str:
        if group not in self._groups:
            raise UsageError(f"it is in no group {group!r}; send init-weights-group first")
        return self._groups[group]

    def _need_weight_transfer(self, backend: str) -> None:
        if getattr(self._config.weight_transfer_config, "backend", None) != backend:
            flag = f"""--weight-transfer-config '{{"backend": "{backend}"}}'"""
            raise UsageError(f"vLLM takes weights by {backend.upper()} only with {flag}")

    def _need_one_api_process(self, action: str) -> None:
        if not self._alone:
            raise UsageError(f"vLLM can {action} while it runs only with --api-server-count 1")

    def _need_changeable_loras(self, action: str) -> None:
        if self._shares_experts:  # each rank must then have every LoRA in the same slot
            raise UsageError(f"vLLM can't {action} while DP ranks share a model's experts")
        self._need_one_api_process(action)

    def _need_whole_model(self) -> None:
        size = self._config.parallel_config.data_parallel_size
        if self._shares_experts and size > len(self.info.instances):
            raise UsageError("other servers hold some of its experts, so use vLLM's own API on all")
