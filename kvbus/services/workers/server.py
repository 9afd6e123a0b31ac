"""A worker as a `control.Server`. It shows how an engine answers operators' commands."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING, Any

import kvbus
from kvbus import KVBusError, UsageError, control
from kvbus.errors import hint
from kvbus.messages import commands
from kvbus.services import devices
from kvbus.services.serving import jobs
from kvbus.services.workers import weights
from kvbus.services.workers.model import Weights
from kvbus.services.workers.profiler import Profile
from kvbus.services.workers.worker import Worker

if TYPE_CHECKING:
    from kvbus.services.workers.trainer_group import TrainerGroup


class WorkerServer(control.Server):
    """What a worker's agent announces and commands. `trouble` says why its service is not ready."""

    def __init__(
        self, worker: Worker, url: str, secret: str, trouble: Callable[[], str | None]
    ) -> None:
        self._worker = worker
        self._model = model = worker.model
        self._trouble = trouble
        self._groups: dict[str, TrainerGroup] = {}
        self._snapshot: dict[str, bytes] | None = None
        self.sessions = worker.sessions
        self.info = control.ServerInfo(
            name=worker.manager.name,
            role=worker.manager.serves,
            engine="kvbus",
            url=url,
            instances=(worker.manager.name,),
            models=(model.name,),
            secret=secret,
            features=(jobs.TURNS, jobs.MIGRATION, jobs.RESUME),
        )
        self.lora_table = control.LoraTable(
            lambda lora: worker.between_steps(model.load_lora, str(lora.id), lora.path),
            lambda lora: worker.between_steps(model.unload_lora, str(lora.id)),
            worker.settings.max_loras,
        )

    def status(self) -> control.ServerStatus:
        worker = self._worker
        return control.ServerStatus(
            trouble=self._trouble(),
            running=len(worker.requests),
            kv_usage=1 - worker.pages.available / worker.pool.pages,
        )

    async def set_weights_version(self, version: str | None) -> None:
        self._worker.manager.weights_version = version

    async def loads(self, query: control.Loads, deadline: float) -> dict[str, Any]:
        worker = self._worker
        return {
            "requests": {"running": len(worker.requests), "limit": worker.settings.max_requests},
            "memory": {"pages": worker.pool.pages, "free_pages": worker.pages.available},
            "cache": {"held_pages": worker.pages.held},
            "model": {
                "steps": worker.steps,
                "computed_tokens": worker.computed_tokens,
                "sessions": len(self.sessions),
            },
        }

    async def get(self, query: control.Get, deadline: float) -> dict[str, Any]:
        return self._worker.settings.shown()

    async def abort(self, command: control.Abort, deadline: float) -> str:
        """kvbus has failed the open rooms. Requests that are past their hand-off end here."""
        running = self._worker.requests.values()
        requests = [r for r in running if command.all or command.room in (r.room, r.first_room)]
        why = f": {command.reason}" if command.reason else ""
        for request in requests:
            request.stop(f"an operator aborted room {request.room}{why}")
        return f"aborted {len(requests)} requests" if requests else ""

    @contextlib.asynccontextmanager
    async def migrating(self) -> AsyncIterator[None]:
        self._worker.migrations += 1
        try:
            yield
        finally:
            self._worker.migrations -= 1

    async def flush(self, command: control.Flush, deadline: float) -> str:
        held = self._worker.pages.held
        self._worker.pages.clear()
        return f"dropped {held} cached pages"

    async def slow_down(self, command: control.SlowDown, deadline: float) -> None:
        self._worker.step_delay_s = command.seconds

    # ---- Profiles ----

    async def start_profile(self, command: control.StartProfile, deadline: float) -> None:
        """With none of torch's options, only the rank samples its stacks."""
        worker = self._worker
        if not set(commands.given(command)) & set(commands.TORCH_PROFILER):
            return
        if worker.profile and not worker.profile.outcome:
            raise UsageError("torch's profiler is running already")
        profile = await worker.between_steps(Profile, command, self.info.role, self.info.name)
        worker.profile = profile
        loop = asyncio.get_running_loop()
        loop.call_later(command.seconds, worker.model_thread.submit, profile.end)

    async def stop_profile(self, command: control.StopProfile, deadline: float) -> str | None:
        if (profile := self._worker.profile) is None:
            return None
        await self._worker.between_steps(profile.end)
        self._worker.profile = None
        if isinstance(profile.outcome, KVBusError):
            raise profile.outcome
        return profile.outcome

    # ---- Memory ----

    async def release_memory(self, command: control.ReleaseMemory, deadline: float) -> None:
        """kvbus frees a pool in host memory. One on a device would lose its addresses."""
        if (device := self._worker.device.name) != devices.HOST:
            raise UsageError(f"its pool is on {device}, and these workers release only host memory")
        if command.tags == ("cuda_graph",):
            raise self.lacks("CUDA graphs")
        self._worker.pages.clear()
        if "weights" in (command.tags or ["weights"]):
            await self._worker.between_steps(weights.park, self._model)

    async def resume_memory(self, command: control.ResumeMemory, deadline: float) -> None:
        """The pool's pages come back as they are touched."""
        if "weights" in (command.tags or ["weights"]):
            await self._worker.between_steps(weights.unpark, self._model)

    # ---- Weights ----

    async def update_weights(
        self, command: control.UpdateWeights, update: control.WeightsUpdate
    ) -> str:
        if command.folder is not None:
            new = await asyncio.to_thread(weights.from_folder, self._model, command.folder)
        elif command.source is not None:
            options = {"timeout": _left(update.deadline), **self._worker.settings.manager_options()}
            with await asyncio.to_thread(kvbus.weights.Source, command.source, **options) as source:
                new = await asyncio.to_thread(weights.from_source, self._model, source)
        else:
            arrays = {name: tensor.numpy() for name, tensor in command.tensors.items()}
            new = await asyncio.to_thread(weights.checked, self._model, arrays)
        return await self._write(new, update)

    async def init_weights_group(self, command: control.InitWeightsGroup, deadline: float) -> None:
        if command.group_name in self._groups:
            raise UsageError(f"it is in a weights group {command.group_name!r} already")

        def join() -> TrainerGroup:
            from kvbus.services.workers.trainer_group import TrainerGroup  # it imports torch

            return TrainerGroup(command, self._worker.device.name, _left(deadline))

        self._groups[command.group_name] = await asyncio.to_thread(join)

    async def destroy_weights_group(
        self, command: control.DestroyWeightsGroup, deadline: float
    ) -> None:
        await asyncio.to_thread(self._group(command.group_name).leave)
        del self._groups[command.group_name]

    async def update_weights_from_group(
        self, command: control.UpdateWeightsFromGroup, update: control.WeightsUpdate
    ) -> str:
        """It receives even what it will refuse, or the trainer's broadcast would hang."""
        receive, timeout_s = self._group(command.group_name).receive, _left(update.deadline)
        tensors = await asyncio.to_thread(receive, command.dtypes, command.shapes, timeout_s)
        given = dict(zip(command.names, tensors, strict=True))
        return await self._write(
            await asyncio.to_thread(weights.checked, self._model, given), update
        )

    @contextlib.asynccontextmanager
    async def offer_weights(self, deadline: float) -> AsyncIterator[str]:
        name, options = secrets.token_hex(16), self._worker.settings.manager_options()
        offer = await asyncio.to_thread(
            kvbus.weights.Offer, name, self._model.parameters(), **options
        )
        try:
            yield name
        finally:
            await asyncio.to_thread(offer.close)

    async def check_weights(self, query: control.CheckWeights, deadline: float) -> object:
        run, model = self._worker.between_steps, self._model
        if query.action == "checksum":
            return await run(weights.checksum, model)
        if query.action == "reset":
            self._worker.pages.clear()
            await run(weights.scramble, model)
            return None
        now = await run(weights.digests, model)
        if query.action == "snapshot":
            self._snapshot = now
        elif self._snapshot is None:
            raise UsageError("there is no snapshot to compare the weights with")
        elif changed := [name for name in now if now[name] != self._snapshot[name]]:
            raise KVBusError(f"{len(changed)} weights differ from the snapshot, as {changed[0]!r}")
        return None

    async def get_weight(self, query: control.GetWeight, deadline: float) -> control.Tensor:
        def copy() -> control.Tensor:
            weight = weights.named(self._model.weights(), query.name)
            return control.Tensor.of(weight if query.limit is None else weight.flat[: query.limit])

        return await self._worker.between_steps(copy)

    async def _write(self, new: Weights, update: control.WeightsUpdate) -> str:
        async with update:
            self._worker.pages.clear()
            await self._worker.between_steps(self._model.write_weights, new)
            # Two updates may share a version, as when their folder was written to in between.
            checksum = await self._worker.between_steps(weights.checksum, self._model, False)
            self._worker.origin = {"model": checksum}
        return f"updated {len(new)} weights to version {update.version!r}"

    def _group(self, name: str) -> TrainerGroup:
        if name not in self._groups:
            raise UsageError(f"it is in no weights group {name!r}{hint(name, self._groups)}")
        return self._groups[name]

    # ---- Sessions ----

    async def open_session(self, command: control.OpenSession, deadline: float) -> None:
        self.refuse(command, "capacity", "streaming", "idle_timeout")
        assert command.id is not None
        if command.id in self.sessions:
            raise UsageError(f"session {command.id!r} is open already")
        if len(self.sessions) >= (limit := self._worker.settings.max_sessions):
            raise UsageError(f"it is at its limit of {limit} sessions")
        self.sessions[command.id] = []

    async def close_session(self, command: control.CloseSession, deadline: float) -> None:
        if self.sessions.pop(command.id, None) is None:
            raise UsageError(f"there is no open session {command.id!r}")
        self._worker.pages.end_session(command.id)


def _left(deadline: float) -> float:
    """Seconds for a call that blocks: a little less than all, so that its error is still heard."""
    return max(0.9 * (deadline - time.monotonic()), 0.01)
