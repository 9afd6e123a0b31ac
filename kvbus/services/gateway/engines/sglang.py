"""The hand-off from an SGLang prefill. Both servers get the request at once, with its room.

A marked stream can go on at another pair, which computes its KV again. The next attempt does that
if decode is lost, and this one if decode asks to be relieved.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import secrets
from collections.abc import AsyncGenerator
from dataclasses import replace

from kvbus.services.gateway.attempt import Attempt, beside, unless_failed
from kvbus.services.gateway.client import Client
from kvbus.services.gateway.engines import (
    answers,
    prompt_logprobs,
    sglang_marks,
    sglang_requests,
    sglang_samples,
)
from kvbus.services.gateway.engines.sglang_marks import Progress, Steps
from kvbus.services.gateway.members import Member, ServerRefusal
from kvbus.services.gateway.pool import Pair, Pool
from kvbus.services.serving.jobs import Refusal

log = logging.getLogger("kvbus")

_MOVE_S = 20.0  # the longest that a stream pauses for a pair before it goes on where it was


async def hand_off(pool: Pool, client: Client, attempt: Attempt, pair: Pair) -> None:
    async with (
        sglang_samples.in_turn(attempt, pair) as chosen,
        contextlib.AsyncExitStack() as stack,
    ):
        await _Relay(pool, client, attempt, stack).run(chosen)


class _Calls:
    """The two calls for one room. Closing `stack` hangs up on both."""

    prefilled: asyncio.Task[bytes]
    first: bytes
    rest: answers.Answer

    def __init__(self, pair: Pair, room: int) -> None:
        self.pair = pair
        self.room = room
        self.stack = contextlib.AsyncExitStack()

    async def start(self, client: Client, attempt: Attempt, progress: Progress) -> None:
        """Returns once decode has begun to answer."""
        (prefill, decode), call = self.pair, attempt.call
        for_prefill, for_decode = sglang_requests.bodies(call, self.pair, self.room, progress.marks)

        async def run_prefill() -> bytes:
            async with answers.of(client, prefill, attempt, for_prefill, stream=False) as answer:
                data = await anext(answer)
            if self.room == attempt.room:
                attempt.prefilled(prefill)
                sglang_samples.computed(attempt, prefill)
            return data

        self.prefilled = await self.stack.enter_async_context(beside(run_prefill()))
        self.rest = await self.stack.enter_async_context(
            answers.of(client, decode, attempt, for_decode, stream=call.stream)
        )
        self.first = await unless_failed(self.prefilled, anext(self.rest))
        if progress.marks and not self.is_marked:
            raise answers.failure(decode, 502, "engine_error", "it began the answer again")

    @property
    def is_marked(self) -> bool:
        return self.first.startswith(sglang_marks.OPENING)

    def steps(self) -> contextlib.aclosing[AsyncGenerator[Steps]]:
        return contextlib.aclosing(sglang_marks.read(self.first, self.rest))


class _Relay:
    """One attempt's answer: from its own pair, and from any that it moves to."""

    def __init__(
        self, pool: Pool, client: Client, attempt: Attempt, stack: contextlib.AsyncExitStack
    ) -> None:
        self._pool = pool
        self._client = client
        self._attempt = attempt
        self._stack = stack
        self._progress: Progress = attempt.tries.progress or Progress()
        self._refused: set[Member] = set()  # those that a move has failed on

    async def run(self, pair: Pair) -> None:
        attempt, call = self._attempt, self._attempt.call
        if not attempt.resumes:
            attempt.output.room = attempt.room
        calls = _Calls(pair, attempt.room)
        await self._stack.enter_async_context(calls.stack)
        await calls.start(self._client, attempt, self._progress)
        if calls.is_marked:
            attempt.answering(pair.decode, self._progress)
            while moved := await self._follow(calls):
                await calls.stack.aclose()
                calls = moved
            return
        first, rest = calls.first, calls.rest
        if prompt_logprobs.are_wanted(call):
            rest = prompt_logprobs.merged(call, await calls.prefilled, first, rest)
            first = await anext(rest)
        await answers.relay(first, rest, pair.decode, attempt)

    async def _follow(self, calls: _Calls) -> _Calls | None:
        """Pass on a marked stream until it ends, or until other calls have taken it over."""
        decode = calls.pair.decode
        async with calls.steps() as stream:
            async for steps in stream:
                if events := self._progress.add(steps):
                    await self._attempt.output.stream(events)
                if steps.leaving and calls.prefilled.done() and (moved := await self._move(decode)):
                    return moved
        if not self._attempt.output.finished:
            raise answers.failure(decode, 502, "engine_error", "its stream ended early")
        return None

    async def _move(self, old: Member) -> _Calls | None:
        """The old decode runs on until another has answered, so a failure costs only the pause."""
        attempt, search = self._attempt, self._attempt.search
        pair = self._pool.pick(replace(search, full={*search.full, *self._refused, old}))
        if not isinstance(pair, Pair):
            return None
        calls = _Calls(pair, secrets.randbits(62) + 1)
        await self._stack.enter_async_context(calls.stack)
        for member in pair:
            attempt.take(member)
        try:
            await asyncio.wait_for(self._start_beside(calls), _MOVE_S)
        except (Refusal, asyncio.TimeoutError) as error:
            facts = {"room": calls.room, "request_id": attempt.call.request_id}
            log.warning("a stream stays on %s: %s", old, str(error) or "no answer", extra=facts)
            at_fault = attempt.at_fault(error) if isinstance(error, ServerRefusal) else None
            self._refused.add(at_fault.member if at_fault and at_fault.member in pair else pair[1])
            await calls.stack.__aexit__(type(error), error, None)
            attempt.swap(pair.decode, None)
            attempt.tries.metrics.reused("resume", False)
            return None
        finally:
            attempt.swap(pair.prefill, None)
        attempt.swap(old, None)
        attempt.tries.metrics.reused("resume", True)
        return calls

    async def _start_beside(self, calls: _Calls) -> None:
        """The loss of one of these servers does not end the attempt."""
        attempt, (prefill, decode) = self._attempt, calls.pair
        starting = calls.start(self._client, attempt, self._progress)
        await attempt.unless_lost(prefill, attempt.unless_lost(decode, starting))
