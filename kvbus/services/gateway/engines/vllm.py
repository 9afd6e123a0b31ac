"""The hand-off from a vLLM prefill, which draws the room, and answers with a ticket for decode.

For a later turn, prefill is first given a ticket itself, from the decode that holds the last one.
"""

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
from kvbus.services.gateway.engines.vllm_decoding import LOANS, Decoding
from kvbus.services.gateway.members import Member, ServerRefusal, Wait
from kvbus.services.gateway.pool import Pair, Pool, fits
from kvbus.services.gateway.routes import COMPLETIONS, VLLM_GENERATE
from kvbus.services.serving.jobs import RESUME, TURNS, Refusal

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
        cannot_resume = prefill.engine != "vllm" or RESUME not in prefill.features
        if prefill.url == pair.decode.url or (attempt.resumes and cannot_resume):
            attempt.swap(prefill, None)
            attempt.tries.metrics.skipped.inc()
            return await self.serve_alone(attempt, pair.decode)
        if not attempt.resumes:
            output.room = None
        as_it_was = copy.copy(prefill)  # with the weights that compute this request
        decoding = Decoding(self._pool, self._client, attempt)
        ticket = await self._prefill(attempt, prefill)
        attempt.prefilled(prefill)
        if not ticket:
            attempt.missed_hand_off = True
            facts = {"code": "no_hand_off", "request_id": call.request_id}
            log.warning("%s kept no KV, so decode computes the prompt", prefill, extra=facts)
        room = str((ticket or {}).get("remote_room"))
        if not re.fullmatch("[0-9a-f]{16}", room):  # another connector's ticket, or none
            return await self._decode(attempt, decoding, as_it_was, pair.decode, ticket)

        def on_loss(refusal: ServerRefusal) -> None:
            self._spawn(self._fail_unless_loaded(attempt, decoding, room, refusal))

        if not attempt.resumes:
            output.room = int(room, 16)
        try:
            with prefill.awaited(Wait("kv", on_loss)):
                await self._decode(attempt, decoding, as_it_was, pair.decode, ticket)
        except ServerRefusal as refusal:
            raise await self._with_reason(refusal, room) from None
        finally:
            if not (decoding.has_begun or prefill.unreachable):  # or it holds them to a timeout
                self._spawn(self._ask(prefill, "DELETE", _ROOMS + room))

    async def serve_alone(self, attempt: Attempt, decode: Member) -> None:
        """Decode computes the prompt itself."""
        if not attempt.resumes:
            attempt.output.room = None
        await Decoding(self._pool, self._client, attempt).run(decode, None)

    async def _prefill(self, attempt: Attempt, prefill: Member) -> dict[str, Any] | None:
        """Gives decode's ticket."""
        holder, progress, lent = _holder_for(attempt, prefill), attempt.tries.progress, None
        ticket: dict[str, Any] | None = None
        try:
            lent = await self._offer(attempt, holder) if holder else None
            params = (lent or {"do_remote_prefill": False}) | {"do_remote_decode": True}
            body = _first(attempt.call, params | (progress.wish() if progress else {}))
            async with answers.of(self._client, prefill, attempt, body, stream=False) as answer:
                ticket = answers.decode(prefill, await anext(answer), _Prefilled).kv_transfer_params
        finally:
            if holder:
                cached = (ticket or {}).get("remote_prefill_cached_tokens", 0)
                reused = lent is not None and cached >= lent.get("remote_num_tokens", 0)
                attempt.tries.metrics.reused("turn", reused)
                if not (reused or holder.unreachable):  # or it pins the blocks to a timeout
                    self._spawn(self._ask(holder, "DELETE", f"{LOANS}{attempt.room:016x}"))
        return ticket

    async def _offer(self, attempt: Attempt, holder: Member) -> dict[str, Any] | None:
        """Has it open a return of what it holds of the prompt, which only it can tell."""
        if holder.trouble or holder.suspect:
            return None
        call = attempt.call
        body = _first(call, {"kvbus": {"offer": f"{attempt.room:016x}"}})
        with contextlib.suppress(Refusal, asyncio.TimeoutError):
            asking = self._client.ask(holder, "POST", call.route.path, call.headers, body)
            _, data = await asyncio.wait_for(asking, _ASK_S)
            return answers.decode(holder, data, _Prefilled).kv_transfer_params
        return None

    async def _decode(
        self, attempt: Attempt, decoding: Decoding, prefill: Member, decode: Member, ticket: Any
    ) -> None:
        """The chosen decode may have been drained or updated meanwhile.

        Any other can take the ticket, which saves a second prefill.
        """
        search = replace(attempt.search, full={*attempt.search.full})
        usable = not (decode.trouble or decode.suspect) and fits(prefill, decode, search.model)
        other = decode if usable else self._pool.decode_for(prefill, search) or decode
        while True:
            attempt.swap(decode, decode := other)
            try:
                return await decoding.run(decode, ticket)
            except ServerRefusal as refusal:
                search.full.add(decode)
                found = self._pool.decode_for(prefill, search)
                if refusal.code != "unavailable" or found is None or decoding.has_begun:
                    raise
                other = found

    async def _with_reason(self, refusal: ServerRefusal, room: str) -> ServerRefusal:
        """vLLM's own answer to a failed load says only that there was an error."""
        if refusal.status < 500 or refusal.code != "engine_error":
            return refusal
        told = await self._ask(refusal.member, "GET", _ROOMS + room)
        if told.state != "failed":
            return refusal
        code = "engine_error" if told.code == "aborted" else told.code  # few aborts are final
        return answers.failure(refusal.member, 503, code, told.reason)

    async def _fail_unless_loaded(
        self, attempt: Attempt, decoding: Decoding, room: str, loss: ServerRefusal
    ) -> None:
        """Decode says nothing until its answer is whole, and may no longer need prefill."""
        decode = attempt.servers[-1]
        while attempt.uses(decode) and not decoding.has_begun:
            state = (await self._ask(decode, "GET", _ROOMS + room)).state
            if state == "open":
                attempt.give_up(loss)
            if state != "unknown":
                return
            await asyncio.sleep(_ASK_S)

    async def _ask(self, member: Member, method: str, path: str) -> _Room:
        """A server with an older connector has no such route, and so knows nothing."""
        with contextlib.suppress(Refusal, asyncio.TimeoutError):
            asking = self._client.ask(member, method, path)
            _, data = await asyncio.wait_for(asking, _ASK_S)
            return answers.decode(member, data, _Room)
        return _Room()

    def _spawn(self, job: Coroutine[Any, Any, object]) -> None:
        self._tasks.add(task := asyncio.ensure_future(job))
        task.add_done_callback(self._tasks.discard)


def _holder_for(attempt: Attempt, prefill: Member) -> Member | None:
    """The decode from which this prefill may pull the prompt's earlier turns."""
    holder = attempt.search.holder
    if holder is None or holder.engine != "vllm" or holder.url == prefill.url or attempt.resumes:
        return None
    able = TURNS in holder.features and TURNS in prefill.features
    return holder if able and fits(holder, prefill, attempt.search.model) else None


def _first(call: Call, params: dict[str, Any]) -> dict[str, Any]:
    """Prefill's request. Each further sample would hold blocks that no ticket names."""

    def one_token(fields: dict[str, Any]) -> dict[str, Any]:
        return {n: v for n, v in fields.items() if n not in _FOR_DECODE} | {call.route.limit: 1}

    if call.route is VLLM_GENERATE:
        sampling = one_token(call.get("sampling_params", dict[str, msgspec.Raw]) or {})
        body = {**call.body, "sampling_params": sampling, "stream_options": None}
    else:
        body = one_token(call.body)
    return body | {"stream": False, "kv_transfer_params": params}
