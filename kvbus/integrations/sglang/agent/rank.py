"""The agent's part in a scheduler process."""

from __future__ import annotations

import logging
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from sglang.srt.environ import envs
from sglang.srt.managers.io_struct import CheckWeightsReqInput
from sglang.srt.runtime_context import get_parallel, get_serving

from kvbus import KVBusError, UsageError
from kvbus.control import refuse_without_agent
from kvbus.integrations.sglang.agent.calls import Answerer, RankCall, add_handlers
from kvbus.integrations.sglang.agent.data_plane import DataPlane
from kvbus.integrations.sglang.agent.weights_watch import WeightsWatch
from kvbus.integrations.sglang.backend import Manager, managers
from kvbus.integrations.sglang.hooks import after

log = logging.getLogger("kvbus")


def attach(_: None, scheduler: Any) -> None:
    """Runs once the scheduler has built its dispatcher. It takes a place in front of that."""
    for manager in managers():
        _need_agent(manager=manager)
        after(manager, "start", partial(_need_agent, manager=manager))  # after a role switch
        watch = WeightsWatch(manager)
        answerer = Answerer([Rank(manager), watch, DataPlane(manager, watch)])
        handlers = {RankCall: answerer.handle, **watch.handlers()}
        scheduler._request_dispatcher = add_handlers(scheduler._request_dispatcher, handlers)
    if (reason := why_no_agent()) and get_parallel().world_group.rank_in_group == 0:
        log.warning(
            "kvbus has no server agent with %s: a gateway needs this server's URL, and commands "
            "that reach the engine fail",
            reason,
        )


def _need_agent(*_: Any, manager: Manager) -> None:
    refuse_without_agent(manager.bus)


def why_no_agent() -> str | None:
    if envs.SGLANG_RUST_SERVER.get():
        return "SGLANG_RUST_SERVER"  # which has no tokenizer manager
    if get_serving().tokenizer_worker_num > 1:
        return "--tokenizer-worker-num above 1"  # each worker sees only its own requests
    return None


class Rank:
    """What the front end asks of each rank, where SGLang would answer for the first or for none."""

    def __init__(self, manager: Manager) -> None:
        self._manager = manager
        self._scheduler = manager.scheduler

    def instance_name(self) -> str:
        return self._manager.bus.name

    def lora_digests(self) -> dict[str, str]:
        """By SGLang's id. They are what this rank's rooms are compared by."""
        return self._manager.origins.adapters

    def think_end_ids(self) -> list[int]:
        """The tokens that end an answer's reasoning. Only a scheduler looks them up."""
        return list(self._scheduler.model_config.think_end_ids or ())

    def has_session(self, session_id: str) -> bool:
        return session_id in self._scheduler.session_controller

    def make_folder(self, path: str) -> None:
        """SGLang's scheduler would die later, on a folder that it can't write to."""
        folder = Path(path).expanduser()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise UsageError(f"can't write to {path!r}: {error.strerror}") from None

    def clear_storage(self) -> None:
        """SGLang's own handler drops this result, and so says ok to a backend that can't clear."""
        scheduler = self._scheduler
        if not (scheduler.enable_hicache_storage or scheduler.enable_lmcache):
            raise UsageError("no cache storage is attached")
        if not scheduler.tree_cache.clear_storage_backend():
            raise KVBusError("the storage backend was not cleared; SGLang's log says why")

    def is_profiling(self) -> bool:
        return bool(self._scheduler.profiler_manager.profile_in_progress)

    def end_profile(self, folder: str, profile_id: str) -> list[str]:
        """Disarm one that waits for a step or a stage, which SGLang can't. Returns the traces."""
        profiler = self._scheduler.profiler_manager
        if profiler.profile_id == profile_id:
            profiler.profiler_start_forward_ct = profiler.profiler_target_forward_ct = None
            profiler.profile_by_stage = False
        return [
            str(path) for path in Path(folder).expanduser().iterdir() if profile_id in path.name
        ]

    def check_weights(self, action: str) -> list[str]:
        """SGLang's own check. For "checksum", it returns those of this rank's TP group."""
        request = CheckWeightsReqInput(action=action)
        output = self._scheduler.weight_updater.check_weights(request)
        if not output.success:
            # It asserts with no message that there is a snapshot.
            raise KVBusError(output.message or "there is no snapshot to compare with")
        if action == "checksum":
            for name, weight in self._scheduler.tp_worker.model_runner.model.named_parameters():
                # A maximum is NaN if any value is, and takes no memory that a GPU may lack.
                if weight.element_size() > 1 and weight.numel() and weight.max().isnan():
                    raise KVBusError(f"{name!r} holds a NaN")
        return [rank.per_gpu_checksum for rank in output.payload or ()]
