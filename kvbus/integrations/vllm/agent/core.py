"""The agent's part in an engine core, which has the scheduler. It runs between two steps.

It also sees what vLLM's own API does to the weights and the LoRAs, whichever front end called.
"""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable
from typing import Any

import msgspec
from vllm.config import ProfilerConfig, VllmConfig
from vllm.lora.request import LoRARequest
from vllm.v1.request import RequestStatus

from kvbus import KVBusError, UsageError
from kvbus.integrations.vllm.agent import calls, lora_hashes
from kvbus.integrations.vllm.agent.version import WRITES, WeightsVersion, end_requests
from kvbus.integrations.vllm.config import manager_options, serves_of
from kvbus.integrations.vllm.scheduler import SchedulerSide
from kvbus.integrations.vllm.ticket import HANDOFF, PrefillRoom

_Prompt = tuple[list[int], LoRARequest | None, str | None]  # the last is its `cache_salt`


def install(connector: object, config: VllmConfig, scheduler_side: SchedulerSide) -> None:
    """`config` is the connector's, which inside a MultiConnector is not the core's."""
    calls.lend(connector, config, scheduler_side)
    _extend_the_core()


@functools.cache
def _extend_the_core() -> None:
    from vllm.v1.engine.core import EngineCore

    rpc, set_version = EngineCore.collective_rpc, EngineCore.set_weight_version
    add_lora = EngineCore.add_lora

    def commands_of(core: Any) -> CoreCommands | None:
        """None for another engine in the same process, with another connector."""
        if not hasattr(core, "_kvbus_commands"):
            parts = calls.parts_of(core.scheduler.connector)
            name_in_vllm = functools.partial(set_version, core)
            core._kvbus_commands = CoreCommands(core, name_in_vllm, *parts) if parts else None
        commands: CoreCommands | None = core._kvbus_commands
        return commands

    @functools.wraps(rpc)
    def rpc_and_follow(core: Any, method: Any, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(rpc, core, method, *args, **kwargs)
        commands = commands_of(core) if method in WRITES else None
        return commands.version.follow_write(method, call) if commands else call()

    @functools.wraps(set_version)
    def set_version_and_follow(core: Any, weight_version: str) -> None:
        if commands := commands_of(core):
            commands.version.follow_name(weight_version)
        set_version(core, weight_version)

    @functools.wraps(add_lora)
    def add_lora_and_follow(core: Any, lora_request: Any) -> Any:
        if commands := commands_of(core):
            commands._before_load_of(lora_request)
        return add_lora(core, lora_request)

    def answer(core: Any, name: str, args: list[Any]) -> calls.Answer:  # vLLM allows no *args
        return calls.answer(commands_of(core), name, args)

    EngineCore.collective_rpc, EngineCore.add_lora = rpc_and_follow, add_lora_and_follow
    EngineCore.set_weight_version = set_version_and_follow
    setattr(EngineCore, calls.METHOD, answer)


class CoreCommands:
    """Each public method answers the API server's call of its name."""

    def __init__(
        self,
        core: Any,
        name_in_vllm: Callable[[str], None],
        config: VllmConfig,
        scheduler_side: SchedulerSide,
    ) -> None:
        self._core = core
        self._scheduler = core.scheduler
        self._config = config
        self._name_in_vllm = name_in_vllm
        self._full_speed = core.step_fn
        self._own_profiler_config = core.scheduler.vllm_config.profiler_config
        self._refusal: str | None = None
        self._idle_followers: set[int] = set()
        self.version = WeightsVersion(core, scheduler_side, self.workers)
        self._scheduler_side = scheduler_side
        self._with_an_old_lora: set[str] = set()  # requests whose KV no other server may cache
        scheduler_side.start_lending(core.scheduler, getattr(core, "request_block_hasher", None))
        self._loans = scheduler_side.loans

    def workers(self, name: str, *args: Any) -> list[Any]:
        executor = self._core.model_executor
        return calls.results(executor.collective_rpc(calls.METHOD, args=(name, args)))

    def describe(self) -> dict[str, Any]:
        return {
            "instance": self._config.kv_transfer_config.engine_id,
            "role": serves_of(self._config),
            "options": manager_options(self._config),
            "obstacles": self._scheduler_side.obstacles,
        }

    def report(self, refusal: str | None) -> calls.Report:
        """`refusal` is the agent's, to be passed on to the other API processes."""
        self._refusal = refusal
        if refusal is None:
            self._idle_followers.clear()
        scheduler, pool = self._scheduler, self._scheduler.kv_cache_manager.block_pool
        running, waiting = scheduler.get_request_counts()
        return calls.Report(
            dp_rank=self._core.vllm_config.parallel_config.data_parallel_index,
            running=running,
            waiting=waiting,
            loading=sum(
                r.status == RequestStatus.WAITING_FOR_REMOTE_KVS
                for r in scheduler.requests.values()
            ),
            ended=len(scheduler.requests) - running - waiting + len(self._loans or ()),
            blocks=pool.num_gpu_blocks - 1,  # less vLLM's null block
            free_blocks=pool.get_num_free_blocks(),
            kv_usage=scheduler.get_kv_cache_usage(),
            paused=self._core.is_scheduler_paused(),
            released=sorted(self._core.model_executor.sleeping_tags),
            weights=self.version.state,
            version=self.version.name,
            own_updates=self.version.own_updates,
            idle_followers=len(self._idle_followers),
        )

    def follow(self, api_process: int, idle: bool) -> str | None:
        if idle and self._refusal:
            self._idle_followers.add(api_process)
        return self._refusal

    def abort(self, room: int | None, request_ids: list[str]) -> int:
        """Ends those requests too. Prefill has none for a room, which it opens as one ends."""
        requests = self._scheduler.requests.values()
        if room is not None:
            named = f"{room:016x}"
            requests = [r for r in requests if _room_of(r) == named or r.request_id in request_ids]
        return end_requests(self._core, requests, RequestStatus.FINISHED_ABORTED)

    def held(self, prompt: list[Any]) -> tuple[int, str]:
        """How many of a prompt's tokens this core has cached, and its name."""
        count = 0 if self._loans is None else self._loans.held(*msgspec.convert(prompt, _Prompt))
        return count, self._config.kv_transfer_config.engine_id

    def offer(self, room: int, prompt: list[Any], only: str | None) -> dict[str, Any] | None:
        """The ticket for a return of those tokens, unless `only` names another core."""
        if self._loans is None or only not in (None, self._config.kv_transfer_config.engine_id):
            return None
        source = self._loans.offer(room, *msgspec.convert(prompt, _Prompt))
        return source.to_params() if source else None

    def depart(self, request_ids: list[str], most: int) -> dict[str, dict[str, Any]]:
        """Ends those of these requests that can move now, and gives each one's ticket."""
        tickets: dict[str, dict[str, Any]] = {}
        for request in filter(None, map(self._scheduler.requests.get, request_ids)):
            if self._loans is None or len(tickets) == most:
                break
            if request.request_id in self._with_an_old_lora:
                continue
            if source := self._loans.depart(request, _hand_off_of(request)):
                tickets[request.request_id] = source.to_params()
                end_requests(self._core, [request], RequestStatus.FINISHED_ABORTED)
        return tickets

    def recall(self, room: int) -> None:
        if self._loans:
            self._loans.recall(room)

    def flush(self) -> None:
        if not self._core.reset_prefix_cache():
            raise UsageError("vLLM keeps its prefix cache while a request or a room holds blocks")
        if not self._scheduler.reset_connector_cache():
            raise KVBusError("the prefix cache is empty, but another connector has kept its own")

    def clear_storage(self) -> list[str]:
        """vLLM's cache storage is another connector. One with no cache to reset gives None."""
        others = calls.connectors(self._scheduler.connector)
        results = [(type(each).__name__, each.reset_cache()) for each in others]
        if kept := [name for name, result in results if result is False]:
            raise KVBusError(f"{' and '.join(kept)} could not clear its cache")
        if not (cleared := [name for name, result in results if result]):
            raise UsageError("no connector of this server has storage that vLLM can clear")
        return cleared

    def slow_down(self, seconds: float) -> None:
        """The core passes its turn, and does not sleep, so that it still hears the next command."""
        due = 0.0

        def step_if_due() -> Any:
            nonlocal due
            if time.monotonic() < due:
                time.sleep(0.005)
                return {}, False
            outputs, ran_the_model = self._full_speed()
            if ran_the_model:
                due = time.monotonic() + seconds
            return outputs, ran_the_model

        self._core.step_fn = step_if_due if seconds else self._full_speed

    def start_profile(self, prefix: str, settings: dict[str, Any]) -> None:
        """The scheduler must know too: a worker dies without its figures for each step's label."""
        config = ProfilerConfig(profiler="torch", **settings)
        self._scheduler.vllm_config.profiler_config = config
        self.workers("start_profile", prefix, config)

    def stop_profile(self) -> list[str]:
        try:
            return [file for files in self.workers("stop_profile") for file in files]
        finally:
            self._scheduler.vllm_config.profiler_config = self._own_profiler_config

    def add_lora(self, fields: list[Any]) -> None:
        request = msgspec.convert(fields, LoRARequest)
        self._before_load_of(request)
        try:
            self.workers("add_lora", request)
        except KVBusError:
            self.workers("remove_lora", request.lora_int_id)
            raise

    def set_version(self, name: str | None) -> None:
        self._need_no_own_update()
        self.version.settle(name)
        self._name_in_vllm(name or "default")

    def keep_version(self) -> None:
        """After a write that failed, here or on another core."""
        if self.version.state != "changing":
            self.version.settle(self.version.name)

    def read_weights(self, method: str, *args: Any) -> list[Any]:
        self._need_weights()
        return self.workers(method, *args)

    def write_weights(self, method: str) -> None:
        self._need_weights()
        self.version.write(method)

    def _before_load_of(self, lora: LoRARequest) -> None:
        """A room is labelled with the LoRA's present weights, so it must hold no earlier KV."""
        if not lora_hashes.count_load(lora):
            return
        self._with_an_old_lora = {
            request_id
            for request_id, request in self._scheduler.requests.items()
            if request_id in self._with_an_old_lora
            or (request.lora_request and request.lora_request.lora_name == lora.lora_name)
        }
        self.workers("carry_out", self._scheduler_side.take_orders())

    def _need_weights(self) -> None:
        """To touch released memory would end the worker."""
        if "weights" in self._core.model_executor.sleeping_tags:
            raise UsageError("the memory of its weights is released")
        self._need_no_own_update()

    def _need_no_own_update(self) -> None:
        if self.version.state == "changing":
            raise UsageError("an update through vLLM's own API has not ended")


def _hand_off_of(request: Any) -> int | None:
    """A request's first migration takes this id, so that `kvbus why` shows both rooms."""
    with contextlib.suppress(UsageError):
        source = PrefillRoom.from_params(request.kv_transfer_params or {})
        return source.room if source.kind == HANDOFF else None
    return None


def _room_of(request: Any) -> object:
    return (request.kv_transfer_params or {}).get("remote_room")
