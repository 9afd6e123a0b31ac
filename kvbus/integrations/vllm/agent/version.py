"""An engine core's weights version, and all that keeps two versions' KV apart.

While the weights change, the ranks have a version that nobody else has, so no room pairs. The core
runs no step between the last write and dropping the old KV.
"""

from __future__ import annotations

import hashlib
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from vllm.v1.request import RequestStatus

from kvbus import KVBusError, UsageError
from kvbus.integrations.vllm.agent.calls import WeightsState
from kvbus.integrations.vllm.scheduler import SchedulerSide

# The workers' methods that write to the weights, and whether an update has ended after each.
WRITES = {
    "reload_weights": True,
    "start_weight_update": False,
    "start_draft_weight_update": False,
    "update_weights": False,
    "finish_weight_update": True,
    "reset_weights": False,
}
_LONGEST_NAME = 128


class Contents(NamedTuple):
    """What tells one set of weights from another. Either is None if it is not known.

    Attributes:
        values: A digest of every value on this core's workers.
        folder: The fingerprint of the folder that they were read from.
    """

    values: str | None = None
    folder: str | None = None


class WeightsVersion:
    """`workers` calls a method of worker.py on all of the core's workers."""

    def __init__(
        self, core: Any, scheduler_side: SchedulerSide, workers: Callable[..., list[Any]]
    ) -> None:
        self._core = core
        self._scheduler_side = scheduler_side
        self._workers = workers
        self.name: str | None = workers("version")[0]
        self.state: WeightsState = "whole"
        self.own_updates = 0
        self._contents = self._read_contents()  # of the weights that `name` stands for

    def settle(self, name: str | None) -> None:
        self._label_ranks(name)
        self.name, self.state = name, "whole"

    def write(self, method: str) -> None:
        """For a command. The agent calls `settle` next, once every core has written."""
        self._begin("written")
        try:
            self._workers(method)
        except KVBusError as error:
            if isinstance(error, UsageError) or self._is_unchanged():
                raise UsageError(str(error)) from None
            self._drop_old_kv()
            raise
        self._contents = self._read_contents()
        self._drop_old_kv()

    # ---- vLLM's own API ----

    def follow_write(self, method: str, call: Callable[[], Any]) -> Any:
        self._begin("changing")
        try:
            result = call()
        except Exception:
            self._failed()
            raise
        if method == "reset_weights":
            self._failed()
        elif WRITES[method]:
            self._ended(from_folder=method == "reload_weights")
        return result

    def follow_name(self, name: str) -> None:
        """A new name may stand for weights that came unseen, as through a worker extension."""
        if not 0 < len(name.encode(errors="replace")) <= _LONGEST_NAME:
            name = _digest(name)
        if name == self.name:
            return
        if self.state == "whole":
            self._label_ranks(name)
            if not self._is_unchanged():
                self._workers("forget_folder")
                self._contents = self._read_contents()
            self._drop_old_kv()
        self.name = name
        self.own_updates += 1

    def _ended(self, *, from_folder: bool) -> None:
        """Names the weights by their contents, so that servers with equal ones still pair."""
        if not from_folder and not self._is_unchanged():
            self._workers("forget_folder")
        before, self._contents = self._identity(), self._read_contents()
        self._drop_old_kv()
        after = self._identity()
        self.settle(self.name if after and after == before else after or secrets.token_hex(8))
        self.own_updates += 1

    def _failed(self) -> None:
        if self._is_unchanged():
            self.settle(self.name)
        else:
            self.state = "damaged"
            self._drop_old_kv()

    # ---- Steps ----

    def _begin(self, state: WeightsState) -> None:
        if self.state == "whole":
            self._workers("withdraw")
            self._label_ranks(f"changing-{secrets.token_hex(8)}")
        self.state = state

    def _label_ranks(self, name: str | None) -> None:
        """The orders that wait for the next step go first, so their rooms get the old version."""
        self._workers("set_version", name, self._scheduler_side.take_orders())

    def _identity(self) -> str | None:
        """DP ranks that share experts hold different values of one model."""
        shares_experts = self._core.vllm_config.parallel_config.data_parallel_size > 1
        return (None if shares_experts else self._contents.values) or self._contents.folder

    def _is_unchanged(self) -> bool:
        before = self._contents.values
        return before is not None and self._read_contents().values == before

    def _read_contents(self) -> Contents:
        if "weights" in self._core.model_executor.sleeping_tags:
            return Contents()
        try:
            workers = self._workers("contents")
        except Exception:  # after a worker has raised, vLLM mixes their answers up
            return Contents()
        folder = workers[0]["folder"]
        if any(worker["sums"] is None for worker in workers):
            return Contents(None, folder)
        # Shards add up, and copies count once. So the digest does not depend on TP or PP size.
        sums: defaultdict[str, set[int]] = defaultdict(set)
        for worker in workers:
            for name, value in worker["sums"].items():
                sums[name].add(value)
        return Contents(_digest(sorted((name, sum(each)) for name, each in sums.items())), folder)

    def _drop_old_kv(self) -> None:
        scheduler = self._core.scheduler
        stale = [r for r in scheduler.requests.values() if _waits_with_old_kv(r)]
        end_requests(self._core, stale, RequestStatus.FINISHED_ERROR)
        try:
            # Running requests go back to the queue, and are computed again.
            scheduler.reset_prefix_cache(reset_running_requests=True)
        except RuntimeError:  # rooms hold blocks, which keep their KV and lose only their hashes
            manager = scheduler.kv_cache_manager
            manager.evict_blocks(set(range(manager.block_pool.num_gpu_blocks)))
        scheduler.reset_connector_cache()
        self._core.reset_encoder_cache()


def end_requests(core: Any, requests: Iterable[Any], status: RequestStatus) -> int:
    """End those that have not ended, and tell their clients."""
    ended = core.scheduler.finish_requests([request.request_id for request in requests], status)
    if tell := getattr(core, "_send_finish_outputs_to_client", None):  # not inside the caller
        for request in ended:
            tell([request.request_id], request.client_index, request.get_finished_reason())
    return len(ended)


def _waits_with_old_kv(request: Any) -> bool:
    """Its blocks hold the old weights' KV, or its room will bring some."""
    if request.status == RequestStatus.WAITING:
        has_room = (request.kv_transfer_params or {}).get("do_remote_prefill")
        return bool(has_room or request.num_computed_tokens)
    waiting = RequestStatus.WAITING_FOR_REMOTE_KVS, RequestStatus.WAITING_FOR_STREAMING_REQ
    return request.status in waiting


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
