"""A worker's answers to operators' commands. They show how an engine registers its own."""

from __future__ import annotations

import asyncio
import hashlib
import re
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

import numpy as np

from kvbus import KVBusError, UsageError, control, limits
from kvbus.errors import hint
from kvbus.services import devices
from kvbus.services.serving.service import until
from kvbus.services.workers.model import Weights
from kvbus.services.workers.worker import Worker


class Commands:
    """Registers a handler for each command on the worker's manager."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._loop = asyncio.get_running_loop()
        self._on(control.Loads, self._loads)
        self._on(control.Get, self._get)
        self._on(control.Abort, self._abort)
        self._on(control.Drain, self._wait_until_idle)
        self._on(control.ReleaseMemory, self._release_memory)
        self._on(control.SlowDown, self._slow_down)
        self._on(control.UpdateWeights, self._update_weights)
        self._on(control.CheckWeights, self._check_weights)
        self._on(control.GetWeight, self._get_weight)

    def _on(
        self, kind: type[control.Command], job: Callable[[Any, float], Coroutine[Any, Any, object]]
    ) -> None:
        """kvbus calls on a thread of its own, and waits for the future that it is given."""
        self._worker.manager.on_command(
            kind, lambda *args: asyncio.run_coroutine_threadsafe(job(*args), self._loop)
        )

    async def _loads(self, query: control.Loads, deadline: float) -> dict[str, Any]:
        worker = self._worker
        return {
            "requests": {"running": len(worker.requests), "limit": worker.settings.max_requests},
            "memory": {"pages": worker.pool.pages, "free_pages": worker.pages.available},
        }

    async def _get(self, query: control.Get, deadline: float) -> dict[str, Any]:
        return self._worker.settings.shown()

    async def _abort(self, command: control.Abort, deadline: float) -> str:
        """kvbus has failed the open rooms. Requests that are past their hand-off end here."""
        requests = [r for r in self._worker.requests.values() if command.room in (None, r.room)]
        why = f": {command.reason}" if command.reason else ""
        for request in requests:
            request.stop(f"an operator aborted room {request.room}{why}")
        return f"aborted {len(requests)} requests" if requests else ""

    async def _wait_until_idle(self, command: control.Command, deadline: float) -> None:
        if not await until(lambda: not self._worker.requests, deadline):
            raise KVBusError(f"{len(self._worker.requests)} requests are still running")

    async def _release_memory(self, command: control.ReleaseMemory, deadline: float) -> None:
        """kvbus then frees a pool in host memory. One on a device would lose its addresses."""
        if (device := self._worker.device.name) != devices.HOST:
            raise UsageError(f"its pool is on {device}, and these workers release only host memory")
        await self._wait_until_idle(command, deadline)

    async def _slow_down(self, command: control.SlowDown, deadline: float) -> None:
        self._worker.step_delay_s = command.seconds

    async def _update_weights(self, command: control.UpdateWeights, deadline: float) -> str:
        worker, manager = self._worker, self._worker.manager
        version = manager.weights_version
        version = _next(version) if command.version is None else command.version
        if version == manager.weights_version:
            raise UsageError(
                f"the weights version is {version!r} already; new weights need another"
            )
        limits.name("version", version)
        new = await asyncio.to_thread(self._read, command)
        worker.pause = f"{manager.name} is updating its weights"
        try:
            for request in worker.requests.values() if command.abort_running else ():
                request.stop(worker.pause)
            await self._wait_until_idle(command, deadline)
            await self._between_steps(lambda _: worker.model.write_weights(new))
            manager.weights_version = version
        finally:
            worker.pause = None
        return f"updated {len(new)} weights to version {version!r}"

    async def _check_weights(self, query: control.CheckWeights, deadline: float) -> dict[str, Any]:
        checksum = await self._between_steps(_checksum)
        if query.expect not in (None, checksum):
            raise KVBusError(f"the weights' checksum is {checksum}, not {query.expect}")
        return {"version": self._worker.manager.weights_version, "checksum": checksum}

    async def _get_weight(self, query: control.GetWeight, deadline: float) -> Any:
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


def _next(version: str | None) -> str:
    """None is followed by "1", "7" by "8", "v7" by "v8", and "base" by "base1"."""
    return re.sub(r"[0-9]*\Z", lambda tail: str(int(tail[0] or 0) + 1), version or "", count=1)
