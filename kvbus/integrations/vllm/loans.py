"""Blocks that a `kv_both` server lends to another: for a later turn, or for a request that moves.

A loan belongs to no request. It holds a reference to each block, so vLLM neither evicts nor reuses
one, and lets go when every worker has reported the room. Between loans nothing is held: an earlier
turn is only in vLLM's prefix cache, which is bounded and yields to new requests.
"""

from __future__ import annotations

import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vllm.sampling_params import SamplingParams
from vllm.v1.request import Request, RequestStatus

from kvbus import UsageError, page_count
from kvbus.integrations.vllm.orders import Orders, Transfer
from kvbus.integrations.vllm.ticket import MIGRATION, RETURN, PrefillRoom, Prompt

LEASE_S = 30.0  # covers the borrower's queue, in which no timeout of the room's runs
_MOST_FOR_RETURNS = 0.5  # of the pool


@dataclass
class _Loan:
    """The blocks of one open room."""

    source: PrefillRoom
    blocks: list[Any]
    due_at: float
    recalled: bool = False


class Loans:
    """One engine core's loans, of a cache with one group. `orders` gives the next step's."""

    def __init__(
        self,
        name: str,
        block_size: int,
        scheduler: Any,
        hasher: Any,
        orders: Callable[[], Orders],
    ) -> None:
        self._name = name
        self._block_size = block_size
        self._manager = scheduler.kv_cache_manager
        self._pool = self._manager.block_pool
        self._hasher = hasher
        self._orders = orders
        self._open: dict[str, _Loan] = {}  # by the id under which workers report it

    def __len__(self) -> int:
        return len(self._open)

    def held(self, tokens: list[int], lora: Any, salt: str | None) -> int:
        """How many of a prompt's tokens the prefix cache has."""
        return self._look_up(tokens, lora, salt)[2]

    def offer(
        self, room: int, tokens: list[int], lora: Any, salt: str | None
    ) -> PrefillRoom | None:
        """Opens a return of as much of this prompt as the prefix cache has."""
        if _id_of(RETURN, room) in self._open:
            raise UsageError(f"a return is open in room {room} already")
        request, cached, num_tokens = self._look_up(tokens, lora, salt)
        lent = sum(len(loan.blocks) for loan in self._returns())
        allowed = int(self._pool.num_gpu_blocks * _MOST_FOR_RETURNS) - lent
        num_tokens = min(num_tokens, allowed * self._block_size)
        return self._lend(RETURN, room, request, cached, num_tokens) if num_tokens > 0 else None

    def depart(self, request: Request, room: int | None) -> PrefillRoom | None:
        """Opens a migration of all that a request has computed. The caller then ends the request.

        None if it has no token yet, or has lost its KV to a preemption. A step that is still in
        flight writes only past the room's last token, and its output is dropped.
        """
        num_tokens = request.num_tokens - 1
        computed = request.num_computed_tokens - request.num_in_flight_tokens
        answering = request.status == RequestStatus.RUNNING and request.num_output_tokens
        if not answering or computed < num_tokens:
            return None
        if room is None or _id_of(MIGRATION, room) in self._open:
            room = secrets.randbits(64)
        blocks = self._manager.get_blocks(request.request_id)
        return self._lend(MIGRATION, room, request, blocks, num_tokens)

    def recall(self, room: int) -> None:
        for loan in self._open.values():
            if loan.source.room == room:
                self._recall(loan, "the proxy gave it up")

    def make_way(self, blocks: int) -> None:
        """Recalls returns, the oldest first, until so many blocks will be free."""
        lacking = blocks - self._pool.get_num_free_blocks()
        for loan in self._returns():
            if lacking <= 0:
                return
            self._recall(loan, "its holder needs the blocks")
            lacking -= len(loan.blocks)

    def recall_overdue(self) -> None:
        now = time.monotonic()
        for loan in self._open.values():
            if now > loan.due_at:
                self._recall(loan, f"its lease of {LEASE_S:g} s ran out")

    def settle(self, finished_sending: set[str]) -> None:
        """Takes the loans out of a step's reports, since vLLM would fail on their ids."""
        for loan_id in finished_sending & self._open.keys():
            finished_sending.remove(loan_id)
            self._pool.free_blocks(
                reversed(self._open.pop(loan_id).blocks)
            )  # tail is evicted first

    def _look_up(self, tokens: list[int], lora: Any, salt: str | None) -> tuple[Request, Any, int]:
        labels = {"lora_request": lora, "cache_salt": salt, "block_hasher": self._hasher}
        request = Request("kvbus-offer", tokens, SamplingParams(max_tokens=1), None, **labels)
        blocks, num_tokens, *_ = self._manager.get_computed_blocks(request)
        return request, blocks, num_tokens

    def _lend(
        self, kind: str, room: int, request: Request, held: Any, num_tokens: int
    ) -> PrefillRoom:
        blocks = list(held.blocks[0][: page_count(num_tokens, self._block_size)])
        self._pool.touch(blocks)
        source = PrefillRoom(self._name, room, kind=kind, num_tokens=num_tokens)
        self._open[_id_of(kind, room)] = _Loan(source, blocks, time.monotonic() + LEASE_S)
        ids, prompt = [block.block_id for block in blocks], Prompt.of(request, num_tokens)
        self._orders().sends.append(
            Transfer(_id_of(kind, room), source, prompt, (ids,), num_tokens)
        )
        return source

    def _recall(self, loan: _Loan, reason: str) -> None:
        if not loan.recalled:
            loan.recalled = True
            self._orders().recalled[_id_of(loan.source.kind, loan.source.room)] = reason

    def _returns(self) -> list[_Loan]:
        return [loan for loan in self._open.values() if loan.source.kind == RETURN]


def _id_of(kind: str, room: int) -> str:
    return f"the {kind} in room {room}"
