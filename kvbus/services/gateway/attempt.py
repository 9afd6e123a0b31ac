"""One try of a call, and the steps by which its two halves run side by side."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from kvbus.services.gateway.calls import Call
from kvbus.services.gateway.members import Member, ServerRefusal
from kvbus.services.gateway.output import Output
from kvbus.services.gateway.pool import Search
from kvbus.services.serving.jobs import Refusal

T = TypeVar("T")


class Attempt:
    """A try of `call`, with a room of its own. It ends early if one of its servers is lost.

    Args:
        may_move: Whether to leave a server whose engine has stalled, and may yet go on.

    Attributes:
        servers: Those that it has sent the call to.
        prefill_s: How long prefill took, once it has answered.
        missed_hand_off: Prefill answered, but kept no KV for decode.
    """

    def __init__(
        self, call: Call, search: Search, output: Output, may_move: Callable[[], bool]
    ) -> None:
        self.call = call
        self.search = search
        self.output = output
        # Some engines keep it in a signed integer, and SGLang counts up from it for a batch.
        self.room = secrets.randbits(62) + 1
        self.servers: list[Member] = []
        self.prefill_s: float | None = None
        self.missed_hand_off = False
        self._may_move = may_move
        self._busy: set[Member] = set()
        self._began_at = time.monotonic()
        self._failure: asyncio.Future[Refusal] = asyncio.Future()

    def take(self, member: Member) -> None:
        """It counts as busy until it is released, or the attempt ends."""
        self.servers.append(member)
        self._busy.add(member)
        member.add_request()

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
            if not task.done():
                raise self._failure.result()
            task.result()
        finally:
            for member in self.servers:
                self.release(member)
            await _end(task)

    def fail(self, refusal: Refusal) -> None:
        if not self._failure.done():
            self._failure.set_result(refusal)

    def give_up(self, refusal: ServerRefusal) -> None:
        """Once tokens flow, the hand-off is over, and prefill no longer matters."""
        if refusal.code == "stalled" and (self.output.started or not self._may_move()):
            return
        if refusal.member.role == "decode" or not self.output.started:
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


@contextlib.asynccontextmanager
async def beside(job: Coroutine[Any, Any, T]) -> AsyncIterator[asyncio.Task[T]]:
    """Run prefill's half of a request during the block.

    After a block that ends well it gets a moment to finish, since a hang-up would abort its room.
    """
    task = asyncio.ensure_future(job)
    try:
        yield task
        await asyncio.wait([task], timeout=1.0)
    finally:
        await _end(task)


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
