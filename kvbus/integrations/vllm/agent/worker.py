"""The agent's part in a worker, which has the model. It runs on the model's thread."""

from __future__ import annotations

import dataclasses
import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from vllm.config import ProfilerConfig, VllmConfig
from vllm.distributed.kv_transfer import get_kv_transfer_group

from kvbus import KVBusError, UsageError, control
from kvbus.integrations.recent_rooms import RoomNote
from kvbus.integrations.vllm.agent import calls, parameters, updates
from kvbus.integrations.vllm.agent.group import GlooGroup
from kvbus.integrations.vllm.config import manager_options
from kvbus.integrations.vllm.orders import Orders
from kvbus.integrations.vllm.origins import Origins
from kvbus.integrations.vllm.sleep import Rank
from kvbus.weights import Offer


def install(connector: object, config: VllmConfig, rank: Rank, origins: Origins) -> None:
    calls.lend(connector, config, rank, origins)
    _extend_the_worker()


@functools.cache
def _extend_the_worker() -> None:
    from vllm.v1.worker.worker_base import WorkerBase

    def answer(worker: Any, *call: Any) -> calls.Answer:
        if not hasattr(worker, "_kvbus_commands"):
            parts = calls.parts_of(get_kv_transfer_group())
            worker._kvbus_commands = WorkerCommands(worker, *parts)
        return calls.answer(worker._kvbus_commands, *call)

    setattr(WorkerBase, calls.METHOD, answer)


class WorkerCommands:
    """Each public method answers its core's call of that name.

    What waits for the network runs on a thread, as a *job*, and the agent asks until it `is_done`.
    """

    def __init__(self, worker: Any, config: VllmConfig, rank: Rank, origins: Origins) -> None:
        self._worker = worker
        self._rank = rank
        self._origins = origins
        self._options = manager_options(config)
        self._jobs: dict[str, Future[Any]] = {}
        self._offers: dict[str, Future[Offer]] = {}
        self._groups: dict[str, Future[GlooGroup]] = {}
        self._update: updates.Update | None = None
        self._trace_prefix: str | None = None
        self._own_profiler: tuple[Any, Any] = None, None

    def is_done(self, job: str) -> bool:
        """Raises the job's error."""
        if (future := self._jobs.get(job)) and future.done():
            del self._jobs[job]
            future.result()
        return job not in self._jobs

    def can_sleep(self) -> bool:
        return bool(self._worker.model_config.enable_sleep_mode)

    def room(self, digits: str, cancel: bool) -> dict[str, str]:
        side, room = self._rank.awake, int(digits, 16)
        if side and cancel:
            side.cancel(room)
        note = side.recent.get(room) if side else None
        return dataclasses.asdict(note or RoomNote(state="unknown"))

    # ---- The weights and their version ----

    def version(self) -> str | None:
        return self._rank.weights_version

    def carry_out(self, orders: Orders) -> None:
        self._rank.carry_out(orders)

    def set_version(self, version: str | None, earlier: Orders) -> None:
        self.carry_out(earlier)
        self._rank.weights_version = version

    def forget_folder(self) -> None:
        self._origins.forget_model()

    def contents(self) -> dict[str, Any]:
        sums = parameters.sums(self._worker.get_model())
        return {"sums": sums, "folder": self._origins.fingerprint}

    def checksums(self) -> dict[str, str]:
        parameters.check_finite(self._worker.get_model())
        sums = self._worker.compute_weight_checksums()
        return {name.replace(".base_layer.", "."): value for name, value in sums.items()}

    def weight(self, name: str, limit: int | None) -> control.Tensor | None:
        return parameters.read(self._worker.get_model(), name, limit)

    def reset_weights(self) -> None:
        parameters.named(self._worker.get_model())  # refuses if some are out of reach
        self._worker.reset_weights()

    # ---- An update, step by step ----

    def open_update(self, kind: str, *args: Any) -> None:
        if kind == "source":
            args = (*args, self._options)
        elif kind == "group":
            args = (self._groups[args[0]].result(), *args[1:])
        self._update = updates.KINDS[kind](self._worker, *args)
        self._start("updating", self._update.open)

    def check_update(self) -> None:
        assert self._update
        self._update.check()
        self._start("updating", self._update.fetch)

    def apply_update(self) -> None:
        assert self._update
        self._update.apply()
        if not self._update.names_a_folder:
            self.forget_folder()

    def close_update(self) -> None:
        update, self._update = self._update, None
        self._jobs.pop("updating", None)
        if update:
            _on_a_thread(update.close)

    # ---- Offers and groups ----

    def offer(self, name: str) -> None:
        parallel = self._worker.parallel_config
        form, rank, ranks = parameters.form_and_rank(self._worker)
        tensors = parameters.named(self._worker.get_model())
        if parallel.data_parallel_index == parallel.data_parallel_rank:  # else it is a copy
            options = {**self._options, "rank": rank, "ranks": ranks, "format": form}
            offer = functools.partial(Offer, name, tensors, **options)
            self._offers[name] = self._start("offering", offer)

    def withdraw(self, name: str | None = None) -> None:
        """One offer, or all of them."""
        for each in [each for each in self._offers if name in (None, each)]:
            if not (offer := self._offers.pop(each)).exception():
                offer.result().close()

    def join(
        self, name: str, address: str, port: int, offset: int, size: int, wait_s: float
    ) -> None:
        parallel = self._worker.parallel_config
        rank = offset + parallel.data_parallel_index * parallel.world_size + parallel.rank
        if not 0 < rank < size:
            raise UsageError(f"a worker would be rank {rank} of {size}, where the trainer is 0")
        join = functools.partial(GlooGroup, name, address, port, rank, size, wait_s)
        self._groups[name] = self._start("updating", join)

    def leave(self, name: str) -> None:
        del self._groups[name]

    def init_transfer(self, init_info: dict[str, Any]) -> None:
        self._worker.init_weight_transfer_engine(init_info)

    # ---- LoRAs ----

    def add_lora(self, request: Any) -> None:
        if not self._worker.add_lora(request):
            raise KVBusError(f"vLLM did not load LoRA {request.lora_name!r}")

    def remove_lora(self, lora_id: int) -> None:
        self._worker.remove_lora(lora_id)  # which is False if vLLM has dropped it already

    # ---- torch's profiler ----

    def start_profile(self, prefix: str, config: ProfilerConfig) -> None:
        """vLLM takes these settings only from a flag, so the worker gets others for a while."""
        worker = self._worker
        if worker.profiler and worker.profiler._active:
            raise UsageError("a profile of vLLM's own is running")
        self._own_profiler, self._trace_prefix = (worker.profiler, worker.profiler_config), prefix
        worker.profiler, worker.profiler_config = None, config
        worker.profile(True, f"{prefix}_{self._profile_name()}")
        if not (config.delay_iterations or worker.profiler.is_running):
            raise KVBusError("torch's profiler did not start, and vLLM's log says why")

    def stop_profile(self) -> list[str]:
        """The traces that it wrote."""
        worker, prefix, self._trace_prefix = self._worker, self._trace_prefix, None
        if prefix is None:
            return []
        folder = Path(worker.profiler_config.torch_profiler_dir)
        try:
            worker.profile(False)
        finally:
            worker.profiler, worker.profiler_config = self._own_profiler
        return [str(file) for file in folder.glob(f"{prefix}_{self._profile_name()}_*.json.gz")]

    def _profile_name(self) -> str:
        parallel = self._worker.parallel_config
        return f"worker{parallel.data_parallel_index * parallel.world_size + parallel.rank}"

    def _start(self, job: str, work: Callable[[], Any]) -> Future[Any]:
        future = self._jobs[job] = _on_a_thread(work)
        return future


def _on_a_thread(work: Callable[[], Any]) -> Future[Any]:
    """A daemon, unlike an executor's threads: a trainer that hangs must not hold vLLM's exit up."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="kvbus-agent", daemon=True).start()
    return future
