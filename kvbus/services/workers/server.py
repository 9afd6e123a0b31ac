"""A worker as a `control.Server`. It shows how an engine answers operators' commands."""

from __future__ import annotations

import asyncio
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from kvbus import KVBusError, UsageError, control
from kvbus.errors import hint
from kvbus.services import devices
from kvbus.services.workers.model import Weights
from kvbus.services.workers.worker import Worker


class WorkerServer(control.Server):
    """What a worker's agent announces and commands. `trouble` says why its service is not ready."""

    def __init__(
        self, worker: Worker, url: str, secret: str, trouble: Callable[[], str | None]
    ) -> None:
        self._worker = worker
        self._trouble = trouble
        self.info = control.ServerInfo(
            name=worker.manager.name,
            role=worker.manager.role,
            engine="kvbus",
            url=url,
            instances=(worker.manager.name,),
            models=(worker.model.name,),
            secret=secret,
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
        }

    async def get(self, query: control.Get, deadline: float) -> dict[str, Any]:
        return self._worker.settings.shown()

    async def abort(self, command: control.Abort, deadline: float) -> str:
        """kvbus has failed the open rooms. Requests that are past their hand-off end here."""
        requests = [r for r in self._worker.requests.values() if command.room in (None, r.room)]
        why = f": {command.reason}" if command.reason else ""
        for request in requests:
            request.stop(f"an operator aborted room {request.room}{why}")
        return f"aborted {len(requests)} requests" if requests else ""

    async def flush(self, command: control.Flush, deadline: float) -> None:
        """A worker keeps no KV beyond a request, so it has no cache to drop."""

    async def slow_down(self, command: control.SlowDown, deadline: float) -> None:
        self._worker.step_delay_s = command.seconds

    async def release_memory(self, command: control.ReleaseMemory, deadline: float) -> None:
        """kvbus frees a pool in host memory. One on a device would lose its addresses."""
        if (device := self._worker.device.name) != devices.HOST:
            raise UsageError(f"its pool is on {device}, and these workers release only host memory")
        for tag in sorted(set(command.tags) - {"kv_cache"}):
            raise self.lacks(f"way to release its {tag}")

    async def resume_memory(self, command: control.ResumeMemory, deadline: float) -> None:
        """The pool's pages come back as they are touched."""

    async def update_weights(
        self, command: control.UpdateWeights, update: control.WeightsUpdate
    ) -> str:
        self.refuse(command, "source")
        new = await asyncio.to_thread(self._read, command)
        async with update:
            await self._between_steps(lambda _: self._worker.model.write_weights(new))
        return f"updated {len(new)} weights to version {update.version!r}"

    async def check_weights(self, query: control.CheckWeights, deadline: float) -> object:
        self.refuse(query, "action")
        return await self._between_steps(_checksum)

    async def get_weight(self, query: control.GetWeight, deadline: float) -> Any:
        def copy(weights: Weights) -> control.Tensor:
            weight = _named(weights, query.name)
            return control.Tensor.of(weight if query.limit is None else weight.flat[: query.limit])

        return await self._between_steps(copy)

    async def _between_steps(self, work: Callable[[Weights], Any]) -> Any:
        worker = self._worker
        return await asyncio.wrap_future(worker.model_thread.submit(work, worker.model.weights()))

    def _read(self, command: control.UpdateWeights) -> Weights:
        """Read and check all of an update, so that it can't stop halfway."""
        old = self._worker.model.weights()
        if command.folder is None:
            new: Weights = {name: tensor.numpy() for name, tensor in command.tensors.items()}
        elif not Path(command.folder).is_dir():
            raise UsageError(f"there is no folder {command.folder!r} on this worker's host")
        else:
            new = self._worker.model.read_weights(command.folder)
            for name in sorted(old.keys() - new.keys()):
                raise UsageError(f"{command.folder!r} has no weight {name!r}")
        for name, weight in new.items():
            if weight.shape != (shape := _named(old, name).shape):
                raise UsageError(f"weight {name!r} has shape {shape}, not {weight.shape}")
            if weight.dtype.kind != "f" or not np.isfinite(weight).all():
                raise UsageError(f"weight {name!r} must hold finite floating-point numbers")
        return new


def _named(weights: Weights, name: str) -> Any:
    if name not in weights:
        raise UsageError(f"the model has no weight {name!r}{hint(name, weights)}")
    return weights[name]


def _checksum(weights: Weights) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):
        if not np.isfinite(weight := weights[name]).all():
            raise KVBusError(f"weight {name!r} holds a NaN or an infinity")
        digest.update(name.encode())
        digest.update(np.ascontiguousarray(weight).data)
    return digest.hexdigest()
