"""One try of a call, and the steps by which its two halves run side by side."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Coroutine
from typing import Any, TypeVar

from kvbus.services.gateway.members import Member, ServerRefusal
from kvbus.services.gateway.output import WatchedOutput
from kvbus.services.gateway.pool import Pool
from kvbus.services.gateway.tries import Tries
from kvbus.services.serving.jobs import TURNS, Refusal

T = TypeVar("T")


class Attempt:
    """A try of a call, with a room of its own. It ends early if one of its servers is lost.

    Attributes:
        servers: Those that it has sent the call to.
        prefill_s: How long prefill took, once it has answered.
        missed_hand_off: Prefill answered, but kept no KV for decode.
        resumes: It goes on with an answer that an earlier attempt began.
    """

    def __init__(self, tries: Tries, pool: Pool, *, is_first: bool) -> None:
        self.tries = tries
        self.call, self.search, self.output = tries.call, tries.search, WatchedOutput(tries.output)
        self.is_first = is_first
        self.resumes = tries.progress is not None
        # Some engines keep it in a signed integer, and SGLang counts up from it for a batch.
        self.room = secrets.randbits(62) + 1
        self.servers: list[Member] = []
        self.prefill_s: float | None = None
        self.missed_hand_off = False
        self._pool = pool
        self._has_token = False
        self._losses: dict[Member, asyncio.Future[None]] = {}
        self._busy: set[Member] = set()
        self._began_at = time.monotonic()
        self._failure: asyncio.Future[Refusal] = asyncio.Future()

    def take(self, member: Member) -> None:
        """It counts as busy until it is released, or the attempt ends."""
        if member in self._busy:
            return
        self.servers.append(member)
        self._busy.add(member)
        member.add_request()
        if self.call.route.generates:
            self._pool.note(member, self.search)

    def swap(self, member: Member, other: Member | None) -> None:
        """It goes on without `member`, and with `other` in its place."""
        if other is not member:
            self.release(member)
            self.servers.remove(member)
            if other:
                self.take(other)

    def answering(self, decode: Member, progress: object = None) -> None:
        """Decode's first token has come. With `progress`, another could go on from there."""
        self._has_token = True
        self.search.full.clear()  # by the time that it moves, they may have a place
        if self.resumes:
            self.tries.metrics.reused("resume", True)
        if progress is not None:
            self.tries.make_resumable(progress, decode)
        self._note_holder(decode)

    def moved(self, old: Member, new: Member) -> None:
        """`new`, which it has taken, has the request from `old`, and has given a token."""
        self.swap(old, None)
        self.tries.metrics.reused("migration", True)
        self._note_holder(new)

    async def unless_lost(self, member: Member, wanted: Awaitable[T]) -> T:
        """Await `wanted`. If `member` is lost meanwhile, this raises, and the attempt goes on."""
        loss = self._losses[member] = asyncio.Future()
        try:
            return await unless_failed(loss, wanted)
        finally:
            del self._losses[member]
            await _end(loss)

    def uses(self, member: Member) -> bool:
        return member in self._busy

    def release(self, member: Member) -> None:
        if member in self._busy:
            self._busy.remove(member)
            member.ours -= 1

    def prefilled(self, prefill: Member) -> None:
        self.prefill_s = time.monotonic() - self._began_at
        self.release(prefill)

    async def run(self, work: Awaitable[None]) -> None:
        task = asyncio.ensure_future(work)
        try:
            either: list[asyncio.Future[Any]] = [task, self._failure]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            # A resumed answer goes on after all that was given to a write, even a slow one.
            while self.tries.progress is not None and not self.output.idle.is_set():
                await self.output.idle.wait()
            if task.done():
                task.result()
            elif not self.output.finished:
                raise self._failure.result()
        finally:
            for member in self.servers:
                self.release(member)
            await _end(task)

    def fail(self, refusal: Refusal) -> None:
        if not self._failure.done():
            self._failure.set_result(refusal)

    def give_up(self, refusal: ServerRefusal) -> None:
        """Once tokens flow, the hand-off is over, and prefill no longer matters."""
        flowing = self._has_token or (self.output.started and not self.resumes)
        if refusal.code == "stalled" and (flowing or not self._may_move()):
            return
        if loss := self._losses.get(refusal.member):
            if not loss.done():
                loss.set_exception(refusal)
        elif refusal.member.role == "decode" or not flowing:
            self.fail(refusal)

    def at_fault(self, refusal: ServerRefusal) -> ServerRefusal:
        """Both sides report a failed room. Its cause is the one that is down, or is named last."""
        if refusal.status < 500 or refusal.code in ("server_lost", "stalled", "unavailable"):
            return refusal
        text, culprit = str(refusal), refusal.member
        for member in self.servers:  # vLLM's ranks have random names
            for instance in member.instances:
                text = text.replace(f"{member.role} {instance!r}", str(member))
        named = max(self.servers, key=lambda member: text.rfind(str(member)))
        if down := [member for member in self.servers if member.suspect or member.unreachable]:
            culprit = down[0]
        elif str(named) in text:
            culprit = named
        text = text if str(culprit) in text else f"{culprit} failed: {text}"
        return ServerRefusal(culprit, refusal.status, refusal.code, text)

    def _may_move(self) -> bool:
        """Only once: if its own long step is the stall, it would stall every server in turn."""
        search = self.search
        return self.tries.left > 0 and not search.tried and self._pool.pick(search) is not None

    def _note_holder(self, decode: Member) -> None:
        if TURNS in decode.features:
            self._pool.holders.add(self.search.prompt, decode)


@contextlib.asynccontextmanager
async def running(job: Coroutine[Any, Any, T]) -> AsyncIterator[asyncio.Task[T]]:
    """Run a job during the block, and no longer."""
    task = asyncio.ensure_future(job)
    try:
        yield task
    finally:
        await _end(task)


@contextlib.asynccontextmanager
async def beside(job: Coroutine[Any, Any, T]) -> AsyncIterator[asyncio.Task[T]]:
    """Run prefill's half of a request during the block.

    After a block that ends well it gets a moment to finish, since a hang-up would abort its room.
    """
    async with running(job) as task:
        yield task
        await asyncio.wait([task], timeout=1.0)


async def unless_failed(other: asyncio.Future[Any], wanted: Awaitable[T]) -> T:
    """Await `wanted`, and give up on it if `other` raises first."""
    task = asyncio.ensure_future(wanted)
    try:
        await asyncio.wait([task, other], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            other.result()
        return await task
    finally:
        await _end(task)


async def _end(task: asyncio.Future[Any]) -> None:
    if task.cancel():
        await asyncio.gather(task, return_exceptions=True)
    elif not task.cancelled():
        task.exception()  # or asyncio would log it
