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

from kvbus import UsageError, page_count
from kvbus.integrations.vllm import features, last_token
from kvbus.integrations.vllm.config import log, role_of
from kvbus.integrations.vllm.groups import groups_of, is_plain, loads_fill_any_gap
from kvbus.integrations.vllm.loans import Loans
from kvbus.integrations.vllm.orders import Orders, Transfer
from kvbus.integrations.vllm.ticket import HANDOFF, RETURN, PrefillRoom, Prompt

_REMEMBERED_ROOMS = 4096
_COMPLETED = (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)


@dataclass
class _QueuedRoom:
    """A room that the workers hold open, and the waiting requests that may load from it.

    With n > 1 or a list of prompts, several requests name one room. It is opened for the prompt of
    the first, and prefill checks that one alone. So a request with another prompt must not load.
    """

    prompt: Prompt
    request_ids: set[str] = field(default_factory=set)


class SchedulerSide:
    """Tracks which requests send or load KV, and builds each step's `Orders` for the workers."""

    def __init__(self, config: VllmConfig, plan: KVCacheConfig) -> None:
        self._role = role_of(config)
        self._config, self._plan = config, plan
        groups = groups_of(config, plan)
        self._leaves_last_token = not is_plain(groups)
        self.loads_fill_any_gap = self._role != "prefill" and loads_fill_any_gap(groups)
        self.obstacles = features.obstacles(config, groups)
        self.loans: Loans | None = None
        self._block_size = groups[0].block_size
        self._name: str = config.kv_transfer_config.engine_id
        self._orders = Orders()
        # By request id. A request leaves `_to_load` for good, so after a failed load or a
        # preemption it is computed here. None stands for parameters that were refused.
        self._to_load: dict[str, PrefillRoom | None] = {}
        self._loading: dict[str, PrefillRoom] = {}
        # A hand-off takes the id of the return before it, so that `kvbus why` shows both.
        self._room_ids: dict[str, int] = {}
        # Prefill's requests whose last token was cut off, as they were before.
        self._shortened: dict[str, Prompt] = {}
        # A room moves from `_queued` to `_used`, which says by which request.
        self._queued: dict[PrefillRoom, _QueuedRoom] = {}
        self._used: OrderedDict[PrefillRoom, str] = OrderedDict()

    def start_lending(self, scheduler: Any, hasher: Any) -> None:
        """Turns loans on, if this server can have them. vLLM gives a connector neither argument."""
        if self.obstacles[features.MIGRATION]:
            return
        self.loans = Loans(self._name, self._block_size, scheduler, hasher, lambda: self._orders)
        handle_failures = scheduler._handle_failed_recving

        def recompute_failed_returns(request_ids: set[str]) -> Any:
            """Whatever `kv_load_failure_policy` says, since a return only saves time."""
            sources = ((each, self._loading.get(each)) for each in request_ids)
            returns = {each for each, source in sources if source and source.kind == RETURN}
            policy = scheduler.recompute_kv_load_failures
            scheduler.recompute_kv_load_failures = True
            handle_failures(returns)
            scheduler.recompute_kv_load_failures = policy
            return handle_failures(request_ids - returns)

        scheduler._handle_failed_recving = recompute_failed_returns

    def review_loans(self, step: Any) -> None:
        if self.loans:
            self.loans.recall_overdue()
            self.loans.make_way(len(step.num_scheduled_tokens))  # each may need a block next

    def admit(self, request: Request) -> None:
        if not isinstance(request.kv_transfer_params, dict):
            request.kv_transfer_params = None  # vLLM's scheduler is about to take it for a dict
        elif request.kv_transfer_params.get("do_remote_prefill"):
            source = self._to_load[request.request_id] = self._source_of(request)
            if source and source not in self._used:
                if source.kind == RETURN and source not in self._queued:
                    self._room_ids[request.request_id] = source.room
                self._join_queue(source, request)
        elif self._must_stop_short(request):
            self._shortened[request.request_id] = Prompt.of(request)
            last_token.cut_off(request, self._config, self._plan)

    def tokens_to_load(self, request: Request, cached_tokens: int) -> int | None:
        """None asks vLLM to come back later."""
        if self.loans:
            self.loans.make_way(page_count(request.num_tokens, self._block_size))
        if request.request_id not in self._to_load:
            return 0
        source = self._to_load[request.request_id]
        if source and not self._may_load(source, request.request_id):
            # If another request is loading this room, wait to find that in the prefix cache.
            return None if self._used.get(source) in self._loading else 0
        if self._leaves_last_token and not last_token.can_leave(request):
            return 0
        return max(0, self._tokens_in_room(request, source) - cached_tokens)

    def allocated(
        self, request: Request, blocks: tuple[list[int], ...], tokens_to_load: int
    ) -> None:
        request_id = request.request_id
        if request_id not in self._to_load:
            return
        source = self._to_load.pop(request_id)
        total = self._tokens_in_room(request, source)
        if not tokens_to_load:
            if source and self._leave_queue(source, request_id):
                self._orders.skipped[source] = total
        elif source is None:
            self._orders.rejected.append(request_id)
        else:
            prompt = self._queued[source].prompt
            self._use(source, request_id)
            self._loading[request_id] = source
            self._orders.loads.append(
                Transfer(request_id, source, prompt, blocks, total, total - tokens_to_load)
            )

    def loads_ended(self, request_ids: Iterable[str]) -> None:
        for request_id in request_ids:
            self._loading.pop(request_id, None)

    def finished(self, request: Request, blocks: tuple[list[int], ...]) -> dict[str, Any] | None:
        """Returns the parameters for decode, if the blocks are now held for it."""
        request_id = request.request_id
        source = self._to_load.pop(request_id, None)
        if source and self._leave_queue(source, request_id):
            # vLLM reports a request that it refused as one with a made-up prompt, which ends at
            # once. That prompt means nothing, so it is not sent.
            self._orders.queued.pop(source, None)
            self._orders.declined.append(source)
        if request_id in self._loading:
            self._orders.cancelled.append(request_id)  # vLLM keeps its blocks until the load ends

        shortened = self._shortened.pop(request_id, None)
        room = self._room_ids.pop(request_id, None)
        wanted = (request.kv_transfer_params or {}).get("do_remote_decode")
        if not wanted or request.status not in _COMPLETED:
            return None
        if self._role == "decode":
            log.warning("%s has do_remote_decode, but this is a kv_consumer", request_id)
            return None
        source = PrefillRoom(self._name, secrets.randbits(64) if room is None else room)
        total = request.num_prompt_tokens if shortened else self._tokens_in_room(request)
        if self._leaves_last_token and request.num_computed_tokens != total:
            # Its state has moved on. The room is empty, and fails a decode that wants to load.
            blocks = tuple([] for _ in blocks)
        prompt = shortened or Prompt.of(request)
        self._orders.sends.append(Transfer(request_id, source, prompt, blocks, total))
        return source.to_params()

    def has_orders(self) -> bool:
        return self._orders != Orders()

    def take_orders(self) -> Orders:
        orders, self._orders = self._orders, Orders()
        return orders

    def _must_stop_short(self, request: Request) -> bool:
        for_decode = self._role != "decode" and request.kv_transfer_params.get("do_remote_decode")
        return bool(for_decode) and self._leaves_last_token and last_token.can_leave(request)

    def _tokens_in_room(self, request: Request, source: PrefillRoom | None = None) -> int:
        if source and source.num_tokens:  # if the prompt is shorter, the room fails as a mismatch
            return min(source.num_tokens, int(request.num_prompt_tokens))
        return int(request.num_prompt_tokens) - self._leaves_last_token

    def _source_of(self, request: Request) -> PrefillRoom | None:
        try:
            if self._role == "prefill":
                raise UsageError("it has do_remote_prefill, but this is a kv_producer")
            source = PrefillRoom.from_params(request.kv_transfer_params)
            if source.kind != HANDOFF and self.loans is None:
                why = self.obstacles[features.MIGRATION] or "without the server's agent"
                raise UsageError(f"vLLM takes no {source.kind} {why}")
            return source
        except UsageError as error:
            log.warning("can't load the KV of %s: %s", request.request_id, error)
            return None

    def _join_queue(self, source: PrefillRoom, request: Request) -> None:
        prompt = Prompt.of(request, source.num_tokens)
        if source not in self._queued:
            self._queued[source] = _QueuedRoom(prompt)
            self._orders.queued[source] = prompt
        if self._queued[source].prompt == prompt:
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
