"""A request's answer from the workers: from its first decode, and from any that it moves to."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from dataclasses import replace as changed
from typing import Any, NamedTuple

from msgspec.structs import replace

from kvbus.services.gateway.attempt import Attempt, beside, running, unless_failed
from kvbus.services.gateway.client import Client
from kvbus.services.gateway.members import Member, ServerRefusal
from kvbus.services.gateway.pool import Pool, fits
from kvbus.services.gateway.workers import lines
from kvbus.services.gateway.workers.completions import Completion
from kvbus.services.gateway.workers.sessions import Session
from kvbus.services.serving import jobs

_PARTING_S = 1.0


class HandOff(NamedTuple):
    """A room that prefill has accepted.

    Attributes:
        sent: Ends when prefill's request does.
        claims: The numbers that its receivers have not taken yet.
        owned: Its first token is this call's, and not another sample's.
    """

    prefill: Member
    room: int
    accepted: jobs.Accepted
    sent: asyncio.Future[None]
    claims: Iterator[int]
    owned: bool = True


@dataclass
class Progress:
    """A request and its answer so far, with which any worker of the same weights can go on."""

    completion: Completion
    session: Session
    job: jobs.PrefillJob
    accepted: jobs.Accepted = field(default_factory=lambda: jobs.Accepted(0, 0))
    answer: list[int] = field(default_factory=list)

    def accept(self, hand_off: HandOff) -> None:
        self.accepted = accepted = hand_off.accepted
        self.job = replace(self.job, first_room=hand_off.room)
        self.completion.accept(hand_off.room, accepted)
        self.session.tokens += accepted.tokens

    def prefill_job(self) -> jobs.PrefillJob:
        if not (answered := len(self.answer)):
            return self.job
        tokens, left = self.accepted.prompt + self.answer, self.accepted.max_tokens - answered
        return replace(
            self.job, prompt=tokens, messages=(), history=None, max_tokens=left, answered=answered
        )

    def decode_job(self, room: int, source: Member, num_tokens: int) -> jobs.DecodeJob:
        return jobs.DecodeJob(
            *(room, source.name, num_tokens, self.accepted.max_tokens, self.job.sampling),
            stop=self.completion.stop,
            lora=self.job.lora,
            tail=self.accepted.tail,
            ignore_eos=self.completion.ignore_eos,
            salt=self.job.salt,
            session=self.completion.session,
            tokens=self.accepted.prompt + self.answer,
            answered=len(self.answer),
            first_room=self.job.first_room,
        )


class _Stream(NamedTuple):
    """A decode's job, its next line, and those after it."""

    decode: Member
    job: jobs.DecodeJob
    line: jobs.Line
    rest: lines.Lines


class Decoding:
    """Relays one attempt's tokens. `stack` hangs up on every decode when the attempt ends."""

    def __init__(
        self,
        pool: Pool,
        client: Client,
        attempt: Attempt,
        progress: Progress,
        stack: contextlib.AsyncExitStack,
    ) -> None:
        self._pool = pool
        self._client = client
        self._attempt = attempt
        self._progress = progress
        self._stack = stack

    def choose(self, hand_off: HandOff, decode: Member) -> Member:
        """`decode` was picked before its offer failed, or for another prefill than the shared."""
        search = self._attempt.search
        suits = jobs.TURNS in decode.features and fits(hand_off.prefill, decode, search.model)
        if suits and decode not in search.tried:
            return decode
        other = self._another(hand_off.prefill)
        if other is None and not (suits or hand_off.owned):
            reason = f"{decode} can't claim another sample's room"
            raise ServerRefusal(decode, 503, "unavailable", reason)
        self._attempt.swap(decode, other := other or decode)
        return other

    async def run(self, hand_off: HandOff, decode: Member) -> None:
        attempt, progress = self._attempt, self._progress
        stream = await self._claim(hand_off, decode)
        attempt.answering(stream.decode, progress if stream.job.tokens else None)
        line: jobs.Line | None = stream.line
        while line:
            if isinstance(line, jobs.Moving):
                stream = await self._move(stream, line.room)
                line = stream.line
                continue
            assert isinstance(line, jobs.Token)
            await self._relay(line)
            line = await anext(stream.rest, None)

    async def _relay(self, token: jobs.Token) -> None:
        attempt, progress = self._attempt, self._progress
        if token.finish:  # first, since it may fail, and the token would then come again
            await progress.session.write([*progress.answer, token.token], self._client, attempt)
        progress.answer.append(token.token)
        if data := progress.completion.add(token):
            await (attempt.output.stream if attempt.call.stream else attempt.output.whole)(data)

    async def _claim(self, hand_off: HandOff, decode: Member) -> _Stream:
        """If decode refuses or fails, another claims the room, which saves a second prefill."""
        attempt, tries, tokens = self._attempt, self._attempt.tries, hand_off.accepted.num_tokens
        job = self._progress.decode_job(hand_off.room, hand_off.prefill, tokens)
        job = replace(job, claim=next(hand_off.claims), first_token=hand_off.owned)
        while True:
            try:
                stream = await unless_failed(hand_off.sent, self._begin(decode, job))
            except ServerRefusal as error:
                refusal = attempt.at_fault(error)
                kept = job.tokens and not hand_off.sent.done() and refusal.code != "closed"
                movable = kept and refusal.member is decode
                other = self._another(hand_off.prefill, decode) if movable else None
                if other is None or not tries.allow_another(refusal, [decode]):
                    raise
                tries.count_failure(refusal)
                attempt.swap(decode, decode := other)
                job = job if refusal.never_began else replace(job, claim=next(hand_off.claims))
            else:
                if job.claim:
                    tries.metrics.reused("claim", True)
                return stream

    async def _move(self, old: _Stream, room: int) -> _Stream:
        """The stream to go on with: another decode's, or the old one if none takes the request."""
        attempt = self._attempt
        async with contextlib.AsyncExitStack() as stack:
            # The old decode may go on by itself, or be lost, while the new one is silent.
            stays = await stack.enter_async_context(running(_unless_moved(old.rest)))
            taken = await stack.enter_async_context(running(self._successor(old, room)))
            await asyncio.wait([stays, taken], return_when=asyncio.FIRST_COMPLETED)
            if (taken.done() or not stays.result()) and (new := await taken):
                attempt.moved(old.decode, new.decode)
                tasks = await self._stack.enter_async_context(stack.pop_all())
                await self._stack.enter_async_context(beside(_part(stays, tasks, old)))
                return new
            attempt.tries.metrics.reused("migration", False)
            if not stays.done():
                await lines.withdraw(self._client, old.decode, room)
            if line := await stays:
                return old._replace(line=line)
        raise ServerRefusal(old.decode, 503, jobs.MOVED, f"the decode after {old.decode} failed")

    async def _successor(self, old: _Stream, room: int) -> _Stream | None:
        attempt, progress, refused = self._attempt, self._progress, {old.decode}
        tokens = len(progress.accepted.prompt) + len(progress.answer) - 1
        job = progress.decode_job(old.job.room, old.decode, tokens)
        job = replace(job, claim=old.job.claim, first_token=False, migration=room)
        while decode := self._another(old.decode, *refused):
            refused.add(decode)
            attempt.take(decode)
            try:
                return await self._begin(decode, job)
            except BaseException as error:
                attempt.swap(decode, None)
                attempt.search.tried.add(decode)  # so that the next try begins with another
                if not isinstance(error, ServerRefusal):
                    raise
                attempt.tries.count_failure(error)
                if error.status >= 500 and not error.never_began:  # it has used the room up
                    break
        return None

    async def _begin(self, decode: Member, job: jobs.DecodeJob) -> _Stream:
        rest = await self._stack.enter_async_context(
            lines.of(self._client, decode, self._attempt, job)
        )
        return _Stream(decode, job, await self._attempt.unless_lost(decode, anext(rest)), rest)

    def _another(self, source: Member, *refused: Member) -> Member | None:
        search = self._attempt.search
        unable = {m for m in self._pool.of_role("decode") if jobs.MIGRATION not in m.features}
        return self._pool.decode_for(
            source, changed(search, full={*search.full, *unable, *refused})
        )


async def _unless_moved(old: lines.Lines) -> jobs.Line | None:
    try:
        return await anext(old)
    except ServerRefusal as refusal:
        if refusal.code != jobs.MOVED:
            raise
        return None


async def _part(stays: asyncio.Task[Any], tasks: contextlib.AsyncExitStack, old: _Stream) -> None:
    """Give the old decode a moment to hear that its room has succeeded, and then hang up."""
    async with contextlib.aclosing(old.rest), tasks:
        await asyncio.wait([stays], timeout=_PARTING_S)
