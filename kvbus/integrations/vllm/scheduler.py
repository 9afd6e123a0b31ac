"""The connector's half in vLLM's scheduler. It decides what moves, and never touches the bus."""

from __future__ import annotations

import secrets
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.request import Request, RequestStatus

from kvbus import UsageError
from kvbus.integrations.vllm.config import log, role_of
from kvbus.integrations.vllm.orders import Orders, Transfer
from kvbus.integrations.vllm.ticket import Ticket, tag_of

_REMEMBERED_TICKETS = 4096
_COMPLETED = (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)


class SchedulerSide:
    """Tracks which requests send or load KV, and builds each step's `Orders` for the workers."""

    def __init__(self, config: VllmConfig) -> None:
        self._role = role_of(config)
        self._name: str = config.kv_transfer_config.engine_id
        self._orders = Orders()
        # By request id. A request leaves `_to_load` for good, so after a failed load or a
        # preemption it is computed here. None stands for parameters that were refused.
        self._to_load: dict[str, Ticket | None] = {}
        self._loading: set[str] = set()
        self._used: OrderedDict[Ticket, str] = OrderedDict()  # and by which request

    def admit(self, request: Request) -> None:
        if not isinstance(request.kv_transfer_params, dict):
            request.kv_transfer_params = None  # vLLM's scheduler is about to take it for a dict
        elif request.kv_transfer_params.get("do_remote_prefill"):
            self._to_load[request.request_id] = self._ticket_of(request)

    def tokens_to_load(self, request: Request, cached_tokens: int) -> int | None:
        """None asks vLLM to come back later."""
        if request.request_id not in self._to_load:
            return 0
        ticket = self._to_load[request.request_id]
        if ticket and ticket in self._used:
            # With n > 1 or a list of prompts, several requests share one ticket. The first
            # loads, and the others wait to find that in the prefix cache.
            return None if self._used[ticket] in self._loading else 0
        return int(request.num_prompt_tokens - cached_tokens)

    def allocated(self, request: Request, blocks: list[int], tokens_to_load: int) -> None:
        request_id = request.request_id
        if request_id not in self._to_load:
            return
        ticket = self._to_load.pop(request_id)
        if not tokens_to_load:
            self._decline(ticket, request_id)
        elif ticket is None:
            self._orders.rejected.append(request_id)
        else:
            self._use(ticket, request_id)
            self._loading.add(request_id)
            total = request.num_prompt_tokens
            self._orders.loads.append(
                Transfer(request_id, ticket, tag_of(request), blocks, total, total - tokens_to_load)
            )

    def loads_ended(self, request_ids: Iterable[str]) -> None:
        self._loading.difference_update(request_ids)

    def finished(self, request: Request, blocks: list[int]) -> dict[str, Any] | None:
        """Returns the parameters for decode, if the blocks are now held for it."""
        request_id = request.request_id
        self._decline(self._to_load.pop(request_id, None), request_id)
        if request_id in self._loading:
            self._orders.cancelled.append(request_id)  # vLLM keeps its blocks until the load ends

        wanted = (request.kv_transfer_params or {}).get("do_remote_decode")
        if not wanted or request.status not in _COMPLETED:
            return None
        if self._role != "prefill":
            log.warning("%s has do_remote_decode, but this is a kv_consumer", request_id)
            return None
        ticket = Ticket(self._name, secrets.randbits(64))
        self._orders.sends.append(
            Transfer(request_id, ticket, tag_of(request), blocks, request.num_prompt_tokens)
        )
        return ticket.to_params()

    def has_orders(self) -> bool:
        return self._orders != Orders()

    def take_orders(self) -> Orders:
        orders, self._orders = self._orders, Orders()
        return orders

    def _ticket_of(self, request: Request) -> Ticket | None:
        try:
            if self._role != "decode":
                raise UsageError("it has do_remote_prefill, but this is a kv_producer")
            return Ticket.from_params(request.kv_transfer_params)
        except UsageError as error:
            log.warning("can't load the KV of %s: %s", request.request_id, error)
            return None

    def _decline(self, ticket: Ticket | None, request_id: str) -> None:
        if ticket and ticket not in self._used:
            self._use(ticket, request_id)
            self._orders.declined.append(ticket)

    def _use(self, ticket: Ticket, request_id: str) -> None:
        self._used[ticket] = request_id
        if len(self._used) > _REMEMBERED_TICKETS:
            self._used.popitem(last=False)
