"""A request's answer from vLLM: from its first decode, and from any that it moves to."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from dataclasses import replace
from typing import Any, NamedTuple

from kvbus.services.gateway.attempt import Attempt
from kvbus.services.gateway.client import Client
from kvbus.services.gateway.engines import answers
from kvbus.services.gateway.engines.vllm_notes import NOTE, Facts, Progress, Reader
from kvbus.services.gateway.members import Member, ServerRefusal
from kvbus.services.gateway.pool import Pool
from kvbus.services.serving.jobs import MIGRATION, RESUME, Refusal

log = logging.getLogger("kvbus")

LOANS = "/v1/kvbus/loans/"  # a DELETE calls off a return or a migration
_MOVE_S = 10.0  # the longest that a stream pauses for another decode before it stays
_ASK_S = 2.0


class _Leg(NamedTuple):
    """One decode's part of the answer."""

    decode: Member
    first: bytes
    rest: answers.Answer


class Decoding:
    """Relays one attempt's answer.

    Attributes:
        has_begun: A decode has loaded the prompt, and answers.
    """

    def __init__(self, pool: Pool, client: Client, attempt: Attempt) -> None:
        self.has_begun = False
        self._pool = pool
        self._client = client
        self._attempt = attempt
        self._progress: Progress = attempt.tries.progress or Progress()

    async def run(self, decode: Member, ticket: dict[str, Any] | None) -> None:
        attempt, call = self._attempt, self._attempt.call
        # A server knows which versions of its weights wrote only its own part.
        follows = RESUME in decode.features and not call.has("return_weight_versions")
        if not (follows or attempt.resumes):
            await self._relay_as_it_is(decode, ticket)
            return
        async with contextlib.AsyncExitStack() as stack:
            params = (ticket or {}) | self._progress.wish(attempt.output.room)
            leg = await self._begin(decode, params, stack, continues=attempt.resumes)
            self.has_begun = True
            attempt.answering(decode)
            while moved := await self._relay(leg, stack):
                await leg.rest.aclose()  # which tells it that the request has gone
                leg = moved

    async def _relay_as_it_is(self, decode: Member, ticket: dict[str, Any] | None) -> None:
        attempt, call = self._attempt, self._attempt.call
        body = call.body if ticket is None else {**call.body, "kv_transfer_params": ticket}
        async with answers.of(self._client, decode, attempt, body, stream=call.stream) as rest:
            first, self.has_begun = await anext(rest), True
            attempt.answering(decode)
            await answers.relay(first, rest, decode, attempt)

    async def _relay(self, leg: _Leg, stack: contextlib.AsyncExitStack) -> _Leg | None:
        """Until the answer ends, or another decode has taken it over."""
        attempt, progress = self._attempt, self._progress
        reader = Reader(leg.decode, attempt.call, progress)
        write = attempt.output.stream if attempt.call.stream else attempt.output.whole
        data: bytes | None = leg.first
        while data is not None:
            if events := reader.read(data):
                if progress.shown and attempt.tries.progress is None:
                    attempt.tries.make_resumable(progress, leg.decode)
                await write(events)
            if (facts := reader.facts) and facts.ticket:
                if moved := await self._move(leg.decode, facts, stack):
                    return moved
                facts.ticket = None
            data = await anext(leg.rest, None)
        if not attempt.output.finished:
            raise answers.failure(leg.decode, 502, "engine_error", "its stream ended early")
        return None

    async def _move(
        self, old: Member, facts: Facts, stack: contextlib.AsyncExitStack
    ) -> _Leg | None:
        """If no other decode takes the request, the old one is told to go on."""
        assert facts.ticket
        attempt, refused, ends_at = self._attempt, {old}, time.monotonic() + _MOVE_S
        params = facts.ticket | self._progress.wish(attempt.output.room, unshown=facts.unshown)
        why = "no other decode can take it"
        while decode := self._another(old, refused):
            attempt.take(decode)
            begun = attempt.unless_lost(decode, self._begin(decode, params, stack, continues=True))
            try:
                leg = await asyncio.wait_for(begun, ends_at - time.monotonic())
            except (Refusal, asyncio.TimeoutError) as error:
                attempt.swap(decode, None)
                refused.add(decode)
                why = str(error) or f"{decode} gave no token in {_MOVE_S:g} s"
                if not (isinstance(error, ServerRefusal) and error.never_began):
                    break  # it may have claimed the room
            else:
                attempt.moved(old, decode)
                return leg
        attempt.tries.metrics.reused("migration", False)
        extra = {"room": attempt.output.room, "request_id": attempt.call.request_id}
        log.warning("a request stays on %s: %s", old, why, extra=extra)
        with contextlib.suppress(Refusal, asyncio.TimeoutError):  # or its lease runs out
            stay = self._client.ask(old, "DELETE", LOANS + str(facts.ticket.get("remote_room")))
            await asyncio.wait_for(stay, _ASK_S)
        return None

    async def _begin(
        self,
        decode: Member,
        params: dict[str, Any],
        stack: contextlib.AsyncExitStack,
        *,
        continues: bool,
    ) -> _Leg:
        """Returns once decode has a token."""
        attempt, call = self._attempt, self._attempt.call
        body = {**call.body, "kv_transfer_params": params}
        rest = await stack.enter_async_context(
            answers.of(self._client, decode, attempt, body, stream=call.stream)
        )
        async for first in rest:
            if not continues or NOTE in first:
                return _Leg(decode, first, rest)
            if not first.startswith(b":") or b"data:" in first:  # more than a keep-alive
                break
        await rest.aclose()
        raise answers.failure(decode, 502, "engine_error", "it did not go on with the answer")

    def _another(self, source: Member, refused: set[Member]) -> Member | None:
        search, decodes = self._attempt.search, self._pool.of_role("decode")
        unable = {m for m in decodes if m.engine != "vllm" or MIGRATION not in m.features}
        return self._pool.decode_for(
            source, replace(search, full={*search.full, *unable, *refused})
        )
