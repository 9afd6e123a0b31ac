"""Each command, as a call of SGLang's TokenizerManager.

Many of its calls report a failure in their result, and some report nothing. A few mistakes would
end the scheduler. So each method here checks first what SGLang doesn't, and reads what it returns.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import os
import re
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any

import msgspec
import numpy as np
from sglang.srt.constants import HEALTH_CHECK_RID_PREFIX
from sglang.srt.environ import envs
from sglang.srt.managers import io_struct
from sglang.srt.runtime_context import get_disagg, get_exec, get_parallel, get_serving
from sglang.srt.utils.network import NetworkAddress

from kvbus import KVBusError, UsageError, control
from kvbus.control import Lora, Server, ServerInfo, ServerStatus, WeightsUpdate
from kvbus.integrations.sglang.agent.calls import Ranks
from kvbus.integrations.sglang.agent.loras import Loras
from kvbus.integrations.sglang.agent.profiler import Profiler
from kvbus.integrations.sglang.agent.rank import Rank
from kvbus.integrations.sglang.agent.roles import Roles
from kvbus.integrations.sglang.agent.streams import Streams
from kvbus.integrations.sglang.agent.updates import Updates, refuse_replicas

_TROUBLES = {"Starting": "it is starting", "UnHealthy": "it has failed SGLang's health check"}
_SECTIONS = {"speculative": "spec", "disaggregation": "disagg"}  # SGLang's fields, and its flags
_SECRET = re.compile(r"(^|_)(key|password|secret|env_vars|extra_config|linker_config)$")
# A scheduler tidies up for a step or two after it has answered its last request.
_TIDYING_S = 1.0
_NO_KV_MOVED = (
    "but SGLang moves no KV: streams that could go elsewhere were computed again there, and the "
    "other requests ran to their end"
)


class SGLangServer(Server):
    """`manager` is SGLang's TokenizerManager. `info` is known once `start` has returned.

    `role_changed` is called once `info` has another role.
    """

    def __init__(self, manager: Any, role_changed: Callable[[], None]) -> None:
        self._role_changed = role_changed
        self._streams: Streams | None = None
        self._manager = manager
        self._ranks = Ranks(manager)
        self._loras = Loras(manager, self._ranks)
        self._profiler = Profiler(manager, self._ranks)
        self.updates = Updates(manager, self._ranks)

    async def start(self) -> None:
        name, *_ = await self._ranks.call(Rank.instance_name)
        await self._loras.refresh()
        await self.updates.start()
        if self._manager.tokenizer is not None:
            think_end_ids, *_ = await self._ranks.call(Rank.think_end_ids)
            self._streams = Streams(self._manager, think_end_ids)
        self._roles = Roles(self._manager, self._take_role)
        self.info = ServerInfo(
            name=name,
            engine="sglang",
            url=_url(),
            instances=(name,),
            models=(self._manager.served_model_name,),
            features=("new-ranks", *(["resume"] if self._streams else [])),
            **_by_role(),
        )

    def _take_role(self) -> None:
        self.info = dataclasses.replace(self.info, **_by_role())
        self._role_changed()

    def status(self) -> ServerStatus:
        """The front end's count of requests is exact. The schedulers' lags by a few steps."""
        manager = self._manager
        loads = manager.load_snapshot_reader.read_all()
        requests = sum(not rid.startswith(HEALTH_CHECK_RID_PREFIX) for rid in manager.rid_to_state)
        queued = min(requests, sum(load.num_waiting_reqs for load in loads))
        return ServerStatus(
            trouble=self._trouble(),
            running=requests - queued,
            queued=queued,
            kv_usage=sum(load.token_usage for load in loads) / len(loads) if loads else None,
            paused=manager.is_pause,
            loras=self._loras.served,
            leaving=manager.gracefully_exit,
        )

    def _trouble(self) -> str | None:
        if self._manager.gracefully_exit:
            return "it is shutting down"
        if self._manager.is_pause:
            return "it was paused through SGLang's API"
        if self.updates.weights_lost:
            return "its weights were released, and it needs an update"
        return self._roles.trouble or _TROUBLES.get(self._manager.server_status.name)

    # ---- The engine's part of what ranks do too ----

    async def loads(self, query: control.Loads, deadline: float) -> dict[str, Any]:
        """SGLang's sections, each as a list with an entry for each DP rank."""
        sections: dict[str, list[Any]] = {"core": []}
        for load in await self._manager.get_loads(dp_rank=query.dp_rank):
            sections["core"].append(core := load.to_dict({"core"}))
            for field, values in load.to_dict().items():
                if field not in core:
                    section = sections.setdefault(_SECTIONS.get(field, field), [])
                    section.append({"dp_rank": load.dp_rank, **values})
        return sections

    async def get(self, query: control.Get, deadline: float) -> dict[str, Any]:
        settings, *_ = await self._manager.get_internal_state()
        return {
            name: msgspec.to_builtins(value, enc_hook=_plain)
            for name, value in settings.items()
            if not _SECRET.search(name)
        }

    async def set(self, command: control.Set, deadline: float) -> object:
        values = {name: _number(name, value) for name, value in command.engine.items()}
        request = io_struct.SetInternalStateReq(server_args=values)
        said = ", ".join(f"{name}={value}" for name, value in values.items())
        if not all(await self._manager.set_internal_state(request)):
            raise UsageError(f"SGLang can't set {said} while it runs; its log says why")
        return f"SGLang has {said}"

    async def abort(self, command: control.Abort, deadline: float) -> object:
        manager = self._manager
        rids = [
            rid
            for rid, state in manager.rid_to_state.items()
            if command.all or getattr(state.obj, "bootstrap_room", None) == command.room
        ]
        if command.all:
            manager.abort_request(abort_all=True)
        else:
            for rid in rids:
                manager.abort_request(rid)
        return f"aborted {len(rids)} requests"

    def migrating(self) -> AbstractAsyncContextManager[object]:
        if self._streams is None and self.info.role == "decode":
            raise UsageError("with --skip-tokenizer-init, SGLang's streams can't be moved")
        return self._leaving()

    @contextlib.asynccontextmanager
    async def _leaving(self) -> AsyncIterator[str | None]:
        with self._streams.leaving() if self._streams else contextlib.nullcontext():
            yield _NO_KV_MOVED if self.info.role == "decode" else None

    async def set_role(
        self, command: control.SetRole, idle: AbstractAsyncContextManager[None], deadline: float
    ) -> str:
        if command.role == self.info.role:
            return f"it serves as {command.role} already"
        self._roles.check(command.role)
        async with self._leaving(), idle:
            await self.flush(control.Flush(), deadline)  # which waits for the schedulers to tidy up
            await self._roles.switch(command.role)
        return f"it now serves as {command.role}"

    async def flush(self, command: control.Flush, deadline: float) -> object:
        # SGLang 0.5.23's `flush_cache` would answer for the first DP rank alone.
        request = io_struct.FlushCacheReqInput(timeout_s=_TIDYING_S)
        if not all(each.success for each in await self._manager.flush_cache_communicator(request)):
            raise KVBusError("SGLang keeps its prefix cache while requests run; drain it first")
        return "dropped the prefix cache"

    async def slow_down(self, command: control.SlowDown, deadline: float) -> object:
        request = io_struct.SlowDownReqInput(forward_sleep_time=command.seconds or None)
        await self._manager.slow_down(request)
        return "in each forward pass too" if command.seconds else None

    async def start_profile(self, command: control.StartProfile, deadline: float) -> object:
        return await self._profiler.start(command)

    async def stop_profile(self, command: control.StopProfile, deadline: float) -> str | None:
        return await self._profiler.stop()

    async def release_memory(self, command: control.ReleaseMemory, deadline: float) -> object:
        if not get_exec().features.enable_memory_saver:  # SGLang would free nothing, and say ok
            raise UsageError("SGLang releases memory only with --enable-memory-saver")
        # SGLang 0.5.23's scheduler dies if it is not idle, and a flush waits until it is.
        await self.flush(control.Flush(), deadline)
        request = io_struct.ReleaseMemoryOccupationReqInput(tags=list(command.tags) or None)
        await self._manager.release_memory_occupation(request)
        kept = get_exec().features.enable_weights_cpu_backup
        if "weights" in (command.tags or ["weights"]) and not kept:
            await self.updates.lose_weights()
            return "its weights are gone, so it needs an update after resume-memory"
        return None

    async def resume_memory(self, command: control.ResumeMemory, deadline: float) -> object:
        request = io_struct.ResumeMemoryOccupationReqInput(tags=list(command.tags) or None)
        await self._manager.resume_memory_occupation(request)
        return "it needs an update of its weights" if self.updates.weights_lost else None

    # ---- Weights ----

    async def set_weights_version(self, version: str | None) -> None:
        await self.updates.set_version(version)

    async def update_weights(self, command: control.UpdateWeights, update: WeightsUpdate) -> None:
        if command.folder is None:
            await self.updates.from_tensors(command, update)
        else:
            await self.updates.from_folder(command.folder, update)

    async def update_weights_from_group(
        self, command: control.UpdateWeightsFromGroup, update: WeightsUpdate
    ) -> None:
        await self.updates.from_group(command, update)

    async def update_weights_from_ipc(
        self, command: control.UpdateWeightsFromIpc, update: WeightsUpdate
    ) -> None:
        await self.updates.from_ipc(command, update)

    async def init_weights_group(self, command: control.InitWeightsGroup, deadline: float) -> str:
        refuse_replicas("weights group")
        if get_parallel().pp_size > 1:  # each stage would take the same places in the group
            raise UsageError("SGLang has no weights group with PP")
        request = io_struct.InitWeightsUpdateGroupReqInput(**msgspec.structs.asdict(command))
        _require(*await self._manager.init_weights_update_group(request))
        return f"joined the group {command.group_name!r}"

    async def destroy_weights_group(
        self, command: control.DestroyWeightsGroup, deadline: float
    ) -> str:
        refuse_replicas("weights group")
        request = io_struct.DestroyWeightsUpdateGroupReqInput(group_name=command.group_name)
        _require(*await self._manager.destroy_weights_update_group(request))
        return f"left the group {command.group_name!r}"

    def offer_weights(self, deadline: float) -> AbstractAsyncContextManager[str]:
        return self.updates.offer()

    async def check_weights(self, query: control.CheckWeights, deadline: float) -> str:
        action = {"reset": "reset_tensors"}.get(query.action, query.action)
        groups = await self._ranks.call(Rank.check_weights, action)
        if action != "checksum":
            return {"snapshot": "kept a copy", "compare": "equal"}.get(action, "scrambled")
        # With one PP stage, and replicas that agree, it is what SGLang's /weights_checker gives.
        distinct = dict.fromkeys("".join(group) for group in groups)
        return hashlib.sha256("".join(distinct).encode()).hexdigest()

    async def get_weight(self, query: control.GetWeight, deadline: float) -> control.Tensor:
        if get_parallel().tp_size * get_parallel().pp_size > 1:
            raise UsageError("with TP or PP, SGLang would give only its first rank's part")
        rows = 2**31 if query.limit is None else max(query.limit, 1)
        request = io_struct.GetWeightsByNameReqInput(name=query.name, truncate_size=rows)
        values = await self._manager.get_weights_by_name(request)
        if get_parallel().num_dp_ranks > 1:
            values = values[0]
        if values is None:
            raise UsageError(
                f"there is no weight {query.name!r}, or SGLang can't read this model's"
            )
        array = np.asarray(values, np.float32)
        return control.Tensor.of(array if query.limit is None else array.ravel()[: query.limit])

    # ---- LoRAs and sessions ----

    async def load_lora(self, lora: Lora, command: control.LoadLora, deadline: float) -> None:
        if command.tensors and get_parallel().nnodes > 1:
            raise UsageError("on several nodes, SGLang needs a LoRA as a `path` that all can read")
        await self._loras.load(lora)

    async def unload_lora(self, command: control.UnloadLora, deadline: float) -> None:
        await self._loras.unload(command.name)

    async def open_session(self, command: control.OpenSession, deadline: float) -> None:
        request = io_struct.OpenSessionReqInput(
            capacity_of_str_len=command.capacity or self._manager.model_config.context_len,
            session_id=command.id,
            streaming=command.streaming,
            timeout=command.idle_timeout,
        )
        try:
            opened = await self._manager.open_session(request)
        except ValueError as error:  # a streaming one needs a flag
            raise UsageError(str(error)) from None
        if opened is None:
            raise UsageError(f"the session {command.id!r} is open already")

    async def close_session(self, command: control.CloseSession, deadline: float) -> str:
        if not any(await self._ranks.call(Rank.has_session, command.id)):
            raise UsageError(f"there is no session {command.id!r}")
        await self._manager.close_session(io_struct.CloseSessionReqInput(session_id=command.id))
        if any(await self._ranks.call(Rank.has_session, command.id)):
            return "it closes when its running request has ended"
        return "closed"

    # ---- Cache storage, expert records and the dumper ----

    async def attach_storage(self, command: control.AttachStorage, deadline: float) -> str:
        result = await self._manager.attach_hicache_storage(
            hicache_storage_backend=command.backend,
            hicache_storage_backend_extra_config_json=(
                json.dumps(command.settings) if command.settings else None
            ),
            hicache_storage_prefetch_policy=command.prefetch_policy,
            hicache_write_policy=command.write_policy,
        )
        return _require(result.success, result.message)

    async def detach_storage(self, command: control.DetachStorage, deadline: float) -> str:
        result = await self._manager.detach_hicache_storage()
        return _require(result.success, result.message)

    async def clear_storage(self, command: control.ClearStorage, deadline: float) -> str:
        await self._ranks.call(Rank.clear_storage)
        return "cleared"

    async def start_expert_record(self, command: control.StartExpertRecord, deadline: float) -> str:
        await self._recorder().start_expert_distribution_record()
        return "recording"

    async def stop_expert_record(self, command: control.StopExpertRecord, deadline: float) -> str:
        await self._recorder().stop_expert_distribution_record()
        return "stopped"

    async def dump_expert_record(self, command: control.DumpExpertRecord, deadline: float) -> str:
        manager, folder = self._recorder(), envs.SGLANG_EXPERT_DISTRIBUTION_RECORDER_DIR.get()
        await self._ranks.call(Rank.make_folder, folder)
        await manager.dump_expert_distribution_record()
        return f"wrote the record to {folder}"

    async def dumper(self, command: control.Dumper, deadline: float) -> list[Any]:
        if not os.environ.get("DUMPER_SERVER_PORT"):
            raise UsageError("SGLang's dumper takes commands only with DUMPER_SERVER_PORT=reuse")
        request = io_struct.DumperControlReqInput(method=command.method, body=command.body)
        results = await self._manager.dumper_control(request)
        for result in results:
            _require(result.success, result.error)
        return [reply for result in results for reply in result.response]

    def _recorder(self) -> Any:
        if get_exec().moe.expert_distribution_recorder_mode is None:  # its scheduler would die
            raise UsageError("it was started without --expert-distribution-recorder-mode")
        return self._manager


def _require(success: bool, message: str) -> str:
    if not success:
        raise KVBusError(message)
    return message


def _plain(value: object) -> object:
    """SGLang's settings hold NumPy's numbers, and may hold any object."""
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else str(value)


def _number(name: str, value: Any) -> int | float:
    """All that SGLang can set is numbers, and its scheduler dies of most other values."""
    try:
        return msgspec.convert(value, int | float, strict=False)
    except msgspec.ValidationError:
        raise UsageError(f"SGLang's {name} must be a number, not {value!r}") from None


def _by_role() -> dict[str, Any]:
    """The fields of `ServerInfo` that a role switch changes."""
    role, port = get_disagg().disaggregation_mode, get_disagg().disaggregation_bootstrap_port
    return {"role": role, "bootstrap_port": port if role == "prefill" else None}


def _url() -> str:
    """The agent finds an address for a server that listens on all of them."""
    serving = get_serving()
    host = serving.host or "0.0.0.0"
    if host in ("0.0.0.0", "::"):
        host = os.environ.get("SGLANG_HOST_IP") or host
    return str(
        NetworkAddress(host, serving.port).to_url("https" if serving.ssl_certfile else "http")
    )
