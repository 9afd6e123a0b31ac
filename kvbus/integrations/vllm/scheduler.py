"""The connector's half in vLLM's scheduler. It decides what moves, and never touches the bus."""

from __future__ import annotations

import secrets
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request, RequestStatus

from kvbus import UsageError
from kvbus.integrations.vllm.config import log, role_of
from kvbus.integrations.vllm.groups import groups_of
from kvbus.integrations.vllm.orders import Orders, Transfer
from kvbus.integrations.vllm.ticket import PrefillRoom, tag_of

_REMEMBERED_ROOMS = 4096
_COMPLETED = (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)


@dataclass
class _QueuedRoom:
    """A room that the workers hold open, and the waiting requests that may load from it.

    With n > 1 or a list of prompts, several requests name one room. It is opened with the tag of
    the first, and prefill checks that tag alone. So a request with another tag must not load.
    """

    tag: str
    request_ids: set[str] = field(default_factory=set)


class SchedulerSide:
    """Tracks which requests send or load KV, and builds each step's `Orders` for the workers."""

    def __init__(self, config: VllmConfig, plan: KVCacheConfig) -> None:
        self._groups = groups_of(config, plan)
        self._role = role_of(config)
        self._name: str = config.kv_transfer_config.engine_id
        self._orders = Orders()
        # By request id. A request leaves `_to_load` for good, so after a failed load or a
        # preemption it is computed here. None stands for parameters that were refused.
        self._to_load: dict[str, PrefillRoom | None] = {}
        self._loading: set[str] = set()
        # A room moves from `_queued` to `_used`, which says by which request.
        self._queued: dict[PrefillRoom, _QueuedRoom] = {}
        self._used: OrderedDict[PrefillRoom, str] = OrderedDict()

    def admit(self, request: Request) -> None:
        if not isinstance(request.kv_transfer_params, dict):
            request.kv_transfer_params = None  # vLLM's scheduler is about to take it for a dict
        elif request.kv_transfer_params.get("do_remote_prefill"):
            source = self._to_load[request.request_id] = self._source_of(request)
            if source and source not in self._used:
                self._join_queue(source, request)

    def tokens_to_load(self, request: Request, cached_tokens: int) -> int | None:
        """None asks vLLM to come back later."""
        if request.request_id not in self._to_load:
            return 0
        source = self._to_load[request.request_id]
        if source and not self._may_load(source, request.request_id):
            # If another request is loading this room, wait to find that in the prefix cache.
            return None if self._used.get(source) in self._loading else 0
        return int(request.num_prompt_tokens - cached_tokens)

    def allocated(
        self, request: Request, blocks: tuple[list[int], ...], tokens_to_load: int
    ) -> None:
        request_id = request.request_id
        if request_id not in self._to_load:
            return
        source, total = self._to_load.pop(request_id), request.num_prompt_tokens
        if not tokens_to_load:
            if source and self._leave_queue(source, request_id):
                self._orders.skipped[source] = total
        elif source is None:
            self._orders.rejected.append(request_id)
        else:
            tag = self._queued[source].tag
            self._use(source, request_id)
            self._loading.add(request_id)
            self._orders.loads.append(
                Transfer(request_id, source, tag, blocks, total, total - tokens_to_load)
            )

    def loads_ended(self, request_ids: Iterable[str]) -> None:
        self._loading.difference_update(request_ids)

    def finished(self, request: Request, blocks: tuple[list[int], ...]) -> dict[str, Any] | None:
        """Returns the parameters for decode, if the blocks are now held for it."""
        request_id = request.request_id
        source = self._to_load.pop(request_id, None)
        if source and self._leave_queue(source, request_id):
            # vLLM reports a request that it refused as one with a made-up prompt, which ends at
            # once. Its tag means nothing, so it is not sent.
            self._orders.queued.pop(source, None)
            self._orders.declined.append(source)
        if request_id in self._loading:
            self._orders.cancelled.append(request_id)  # vLLM keeps its blocks until the load ends

        wanted = (request.kv_transfer_params or {}).get("do_remote_decode")
        if not wanted or request.status not in _COMPLETED:
            return None
        if self._role != "prefill":
            log.warning("%s has do_remote_decode, but this is a kv_consumer", request_id)
            return None
        source = PrefillRoom(self._name, secrets.randbits(64))
        self._orders.sends.append(
            Transfer(request_id, source, tag_of(request), blocks, request.num_prompt_tokens)
        )
        return source.to_params()

    def has_orders(self) -> bool:
        return self._orders != Orders()

    def take_orders(self) -> Orders:
        orders, self._orders = self._orders, Orders()
        return orders

    def _source_of(self, request: Request) -> PrefillRoom | None:
        try:
            if self._role != "decode":
                raise UsageError("it has do_remote_prefill, but this is a kv_producer")
            return PrefillRoom.from_params(request.kv_transfer_params)
        except UsageError as error:
            log.warning("can't load the KV of %s: %s", request.request_id, error)
            return None

    def _join_queue(self, source: PrefillRoom, request: Request) -> None:
        tag = tag_of(request)
        if source not in self._queued:
            self._queued[source] = _QueuedRoom(tag)
            self._orders.queued[source] = tag
        if self._queued[source].tag == tag:
            self._queued[source].request_ids.add(request.request_id)

    def _may_load(self, source: PrefillRoom, request_id: str) -> bool:
        return source in self._queued and request_id in self._queued[source].request_ids

    def _leave_queue(self, source: PrefillRoom, request_id: str) -> bool:
        """Returns whether this was the last request that could have loaded from the room."""
        if not self._may_load(source, request_id):
            return False
        waiting = self._queued[source].request_ids
        waiting.remove(request_id)
        if not waiting:
            self._use(source, request_id)
        return not waiting

    def _use(self, source: PrefillRoom, request_id: str) -> None:
        del self._queued[source]
        self._used[source] = request_id
        if len(self._used) > _REMEMBERED_ROOMS:
            self._used.popitem(last=False)
