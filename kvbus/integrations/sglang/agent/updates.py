"""The front end's part of each change of weights: by a command, or through SGLang's own API."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from types import MethodType
from typing import Any

import msgspec
from sglang.srt.managers import io_struct
from sglang.srt.runtime_context import get_parallel

from kvbus import KVBusError, UsageError, control
from kvbus.control import ServerAgent, WeightsUpdate
from kvbus.integrations.sglang.agent.calls import Ranks
from kvbus.integrations.sglang.agent.data_plane import DataPlane
from kvbus.integrations.sglang.agent.weights_watch import WeightsWatch, digest

log = logging.getLogger("kvbus")

Method = Callable[..., Awaitable[Any]]

_OWN_UPDATES = [
    "update_weights_from_disk",
    "update_weights_from_tensor",
    "update_weights_from_distributed",
    "update_weights_from_ipc",
    "plugin_weight_update",  # since SGLang 1.0
]
_RETRY_S = 0.1


class Updates:
    """Runs the commands that change the weights. `manager` is SGLang's TokenizerManager.

    They ask SGLang not to flush, which would fail an update that has worked: the ranks do that.
    """

    def __init__(self, manager: Any, ranks: Ranks) -> None:
        self._manager = manager
        self._ranks = ranks
        self._version: str | None = None  # the last that the ranks were all left with
        self._from_own_api = False  # so SGLang has the version, or was meant to have none
        self.weights_lost = False

    async def start(self) -> None:
        (_, self._version), *_ = await self._ranks.call(WeightsWatch.take_change)

    async def set_version(self, version: str | None) -> None:
        from_own_api, self._from_own_api = self._from_own_api, False
        if not from_own_api:
            request = io_struct.UpdateWeightVersionReqInput(new_version=version or "default")
            await self._unwatched("update_weight_version")(request)
        await self._ranks.call(WeightsWatch.set_version, version)
        self._version = version

    async def from_folder(self, folder: str, update: WeightsUpdate) -> None:
        plans = await self._ranks.call(DataPlane.plan_folder, folder)
        await self._ranks.call(DataPlane.check_folder, plans)
        request = io_struct.UpdateWeightFromDiskReqInput(
            model_path=folder, load_format="auto", **_labels(update)
        )
        served_as = self._manager.served_model_name
        async with self._settling(update):
            try:
                await self._call("update_weights_from_disk", request)
            finally:
                self._manager.served_model_name = served_as  # SGLang renames it to the folder

    async def from_tensors(self, command: control.UpdateWeights, update: WeightsUpdate) -> None:
        ranks = self._ranks
        try:
            if command.source is None:
                await ranks.call(DataPlane.open_tensors, msgspec.msgpack.encode(command.tensors))
            else:
                timeout = update.deadline - time.monotonic()
                await ranks.call(DataPlane.open_source, command.source, timeout)
            await ranks.call(DataPlane.fetch, await ranks.call(DataPlane.plan))
            async with self._settling(update):
                await ranks.call(DataPlane.apply, update.version)
        finally:
            await ranks.call(DataPlane.discard)

    async def from_group(
        self, command: control.UpdateWeightsFromGroup, update: WeightsUpdate
    ) -> None:
        refuse_replicas("weights group")
        request = io_struct.UpdateWeightsFromDistributedReqInput(
            names=list(command.names),
            dtypes=[dtype.removeprefix("torch.") for dtype in command.dtypes],
            shapes=[list(shape) for shape in command.shapes],
            group_name=command.group_name,
            **_labels(update),
        )
        async with self._settling(update):
            await self._call("begin_weight_update", io_struct.BeginWeightUpdateReqInput())
            try:
                await self._call("update_weights_from_distributed", request)
            finally:
                await self._call("end_weight_update", io_struct.EndWeightUpdateReqInput())

    async def from_ipc(self, command: control.UpdateWeightsFromIpc, update: WeightsUpdate) -> None:
        if not all(isinstance(path, str) for path in command.handles.values()):
            raise UsageError("for SGLang, `handles` maps each GPU's UUID to a ZMQ address")
        request = io_struct.UpdateWeightsFromIPCReqInput(
            zmq_handles=command.handles, **_labels(update)
        )
        async with self._settling(update):
            await self._call("update_weights_from_ipc", request)
        self._manager.initial_weights_loaded = True  # a server may be waiting for this to start

    async def lose_weights(self) -> None:
        self.weights_lost = True
        await self._ranks.call(WeightsWatch.lose_weights)

    @contextlib.asynccontextmanager
    async def offer(self) -> AsyncIterator[str]:
        if self.weights_lost:
            raise UsageError("it has no weights to send: they were released")
        name = f"sglang-{secrets.token_hex(8)}"
        try:
            await self._ranks.call(DataPlane.offer, name)
            yield name
        finally:
            await self._ranks.call(DataPlane.withdraw, name)

    async def settle(
        self,
        update: WeightsUpdate,
        failure: str | None = None,
        *,
        own_api: bool = False,
        unseen_counts: bool = False,
    ) -> None:
        """Ask the ranks what has become of their weights, and end `update`'s block accordingly.

        SGLang's own result won't do. It is the first rank's, and does not say what was written.
        """
        reports = await self._ranks.call(WeightsWatch.take_change)
        changes = {change for change, _ in reports}
        versions = sorted({version for _, version in reports}, key=str)
        if changes == {"whole"} or (changes == {"unseen"} and unseen_counts):
            # Ranks that were each given their own tensors have each made up their own version.
            update.version = versions[0] if len(versions) == 1 else digest(*versions)
            self._from_own_api, self.weights_lost = own_api, False
            return
        if changes == {"none"}:
            raise UsageError(failure or "nothing was loaded")
        await self._ranks.call(WeightsWatch.set_version, self._version)
        if changes == {"unseen"}:
            raise UsageError(failure or "nothing was loaded")
        raise KVBusError(f"its weights are now mixed: {failure or 'some of its ranks failed'}")

    @contextlib.asynccontextmanager
    async def _settling(self, update: WeightsUpdate) -> AsyncIterator[None]:
        async with update:
            failure = None
            try:
                yield
            except Exception as error:
                failure = str(error)
            await self.settle(update, failure)

    async def _call(self, method: str, request: Any) -> None:
        success, message, *_ = await self._unwatched(method)(request)
        if not success:
            raise KVBusError(message)

    def _unwatched(self, method: str) -> Method:
        """SGLang's method, without what `OwnApi` has put around it."""
        return MethodType(getattr(type(self._manager), method), self._manager)


class OwnApi:
    """Puts each update that comes through SGLang's HTTP API under the agent's guard.

    SGLang's answers stay as they are. One of its sessions is one update, from begin to end.
    """

    def __init__(self, manager: Any, updates: Updates, agent: ServerAgent) -> None:
        self._updates = updates
        self._agent = agent
        self._session: contextlib.AsyncExitStack | None = None
        self._asked_to_load = False  # in this session
        wrappers: dict[str, Method] = {
            **{method: self._update for method in _OWN_UPDATES if hasattr(manager, method)},
            "begin_weight_update": self._begin,
            "end_weight_update": self._end,
            "update_weight_version": self._rename,
            "check_weights": self._check,
        }
        for method, wrapper in wrappers.items():
            setattr(manager, method, functools.partial(wrapper, getattr(manager, method)))

    async def _update(self, method: Method, *args: Any) -> Any:
        if self._session:
            self._asked_to_load = True
            return await method(*args)
        async with self._guard():
            return await method(*args)

    async def _begin(self, method: Method, *args: Any) -> Any:
        if self._session:
            return await method(*args)  # which refuses
        async with contextlib.AsyncExitStack() as stack:
            await stack.enter_async_context(self._guard())
            success, _ = result = await method(*args)
            if success:
                self._session = stack.pop_all()
            return result

    async def _end(self, method: Method, *args: Any) -> Any:
        session, self._session = self._session, None
        async with session or contextlib.nullcontext():
            return await method(*args)

    async def _rename(self, method: Method, request: Any) -> None:
        if self._session:
            await method(request)
        else:  # which comes back to that method
            await self._agent.set_weights_version(request.new_version)

    async def _check(self, method: Method, request: Any, *args: Any) -> Any:
        if request.action == "reset_tensors" and not self._session:
            return await self._update(method, request, *args)
        return await method(request, *args)

    @contextlib.asynccontextmanager
    async def _guard(self) -> AsyncIterator[None]:
        """As SGLang's own lock does, it waits for another update. It waits for send-weights too."""
        stack = contextlib.AsyncExitStack()
        while True:
            try:
                update = await stack.enter_async_context(self._agent.updating_weights(wait=False))
                break
            except UsageError:
                await asyncio.sleep(_RETRY_S)
        self._asked_to_load = False
        try:
            yield
        finally:
            try:
                async with stack:
                    wrote_itself = not self._asked_to_load
                    await self._updates.settle(update, own_api=True, unseen_counts=wrote_itself)
            except UsageError:
                pass  # nothing has changed, and SGLang's answer says why
            except KVBusError as error:
                log.error("this server takes no requests until the next update: %s", error)


def refuse_replicas(what: str) -> None:
    if get_parallel().dp_size > 1:
        raise UsageError(f"SGLang has no {what} with DP replicas (--dp-size)")


def _labels(update: WeightsUpdate) -> dict[str, Any]:
    return {"weight_version": update.version, "flush_cache": False}
