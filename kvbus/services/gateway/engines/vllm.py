"""The hand-off from a vLLM prefill, which draws the room, and answers with a ticket for decode."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import logging
import re
from collections.abc import Coroutine
from dataclasses import replace
from typing import Any

import msgspec

from kvbus.services.gateway.attempt import Attempt
from kvbus.services.gateway.calls import Call
from kvbus.services.gateway.client import Client
from kvbus.services.gateway.engines import answers
from kvbus.services.gateway.members import Member, ServerRefusal, Wait
from kvbus.services.gateway.pool import Pair, Pool, fits
from kvbus.services.gateway.routes import COMPLETIONS, VLLM_GENERATE
from kvbus.services.serving.jobs import Refusal

log = logging.getLogger("kvbus")

_FOR_DECODE = ("stream_options", "max_completion_tokens", "min_tokens", "n", "best_of")
_ROOMS = "/v1/kvbus/rooms/"  # kvbus's connector adds this route to vLLM
_ASK_S = 2.0


class _Prefilled(msgspec.Struct):
    """The field of prefill's answer that is the ticket."""

    kv_transfer_params: dict[str, Any] | None = None


class _Room(msgspec.Struct):
    """What a server says of one of its rooms."""

    state: str = "unknown"
    code: str = ""
    reason: str = ""


def decode_computes(call: Call) -> bool:
    """Whether decode would compute the prompt even with a hand-off."""
    echoes = call.route is COMPLETIONS and call.has("echo") and call.has("logprobs")
    return echoes or call.has("prompt_logprobs") or call.has("use_beam_search")


class HandOff:
    """Asks prefill for one token of one sample, and then decode for the answer."""

    def __init__(self, pool: Pool, client: Client) -> None:
        self._pool = pool
        self._client = client
        self._tasks: set[asyncio.Task[Any]] = set()

    async def serve(self, attempt: Attempt, pair: Pair) -> None:
        call, prefill, output = attempt.call, pair.prefill, attempt.output
        output.room = None
        as_it_was = copy.copy(prefill)  # with the weights that compute this request
        async with answers.of(self._client, prefill, attempt, _first(call), stream=False) as answer:
            ticket = answers.decode(prefill, await anext(answer), _Prefilled).kv_transfer_params
        attempt.prefilled(prefill)
        if not ticket:
            attempt.missed_hand_off = True
            facts = {"code": "no_hand_off", "request_id": call.request_id}
            log.warning("%s kept no KV, so decode computes the prompt", prefill, extra=facts)
        room = str((ticket or {}).get("remote_room"))
        if not re.fullmatch("[0-9a-f]{16}", room):  # another connector's ticket, or none
            return await self._decode(attempt, as_it_was, pair.decode, ticket)

        def on_loss(refusal: ServerRefusal) -> None:
            self._spawn(self._fail_unless_loaded(attempt, room, refusal))

        output.room = int(room, 16)
        try:
            with prefill.awaited(Wait("kv", on_loss)):
                await self._decode(attempt, as_it_was, pair.decode, ticket)
        except ServerRefusal as refusal:
            raise await self._with_reason(refusal, room) from None
        finally:
            if not (output.started or prefill.unreachable):  # or it holds the blocks to a timeout
                self._spawn(self._ask(prefill, "DELETE", room))

    async def _decode(self, attempt: Attempt, prefill: Member, decode: Member, ticket: Any) -> None:
        """The chosen decode may have been drained or updated meanwhile.

        Any other can take the ticket, which saves a second prefill.
        """
        call, search = attempt.call, replace(attempt.search, full={*attempt.search.full})
        body = {**call.body, "kv_transfer_params": ticket}
        usable = not (decode.trouble or decode.suspect) and fits(prefill, decode, search.model)
        other = decode if usable else self._pool.decode_for(prefill, search) or decode
        while True:
            attempt.swap(decode, decode := other)
            try:
                async with answers.of(
                    self._client, decode, attempt, body, stream=call.stream
                ) as it:
                    return await answers.relay(await anext(it), it, decode, attempt)
            except ServerRefusal as refusal:
                search.full.add(decode)
                found = self._pool.decode_for(prefill, search)
                if refusal.code != "unavailable" or found is None:
                    raise
                other = found

    async def _with_reason(self, refusal: ServerRefusal, room: str) -> ServerRefusal:
        """vLLM's own answer to a failed load says only that there was an error."""
        if refusal.status < 500 or refusal.code != "engine_error":
            return refusal
        told = await self._ask(refusal.member, "GET", room)
        if told.state != "failed":
            return refusal
        code = "engine_error" if told.code == "aborted" else told.code  # few aborts are final
        return answers.failure(refusal.member, 503, code, told.reason)

    async def _fail_unless_loaded(self, attempt: Attempt, room: str, loss: ServerRefusal) -> None:
        """Decode says nothing until its answer is whole, and may no longer need prefill."""
        decode = attempt.servers[-1]
        while attempt.uses(decode) and not attempt.output.started:
            state = (await self._ask(decode, "GET", room)).state
            if state == "open":
                attempt.give_up(loss)
            if state != "unknown":
                return
            await asyncio.sleep(_ASK_S)

    async def _ask(self, member: Member, method: str, room: str) -> _Room:
        """A server with an older connector has no such route, and so knows nothing."""
        with contextlib.suppress(Refusal, asyncio.TimeoutError):
            asking = self._client.ask(member, method, _ROOMS + room)
            _, data = await asyncio.wait_for(asking, _ASK_S)
            return answers.decode(member, data, _Room)
        return _Room()

    def _spawn(self, job: Coroutine[Any, Any, object]) -> None:
        self._tasks.add(task := asyncio.ensure_future(job))
        task.add_done_callback(self._tasks.discard)


def _first(call: Call) -> dict[str, Any]:
    """Prefill's request. Each further sample would hold blocks that no ticket names."""

    def one_token(fields: dict[str, Any]) -> dict[str, Any]:
        return {n: v for n, v in fields.items() if n not in _FOR_DECODE} | {call.route.limit: 1}

    if call.route is VLLM_GENERATE:
        sampling = one_token(call.get("sampling_params", dict[str, msgspec.Raw]) or {})
        body = {**call.body, "sampling_params": sampling, "stream_options": None}
    else:
        body = one_token(call.body)
    asked = {"do_remote_decode": True, "do_remote_prefill": False}
    return body | {"stream": False, "kv_transfer_params": asked}
