"""What a gateway needs from a kind of server, and the steps that all kinds share."""

from __future__ import annotations

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Coroutine
from typing import Any, TypeVar

import aiohttp
import msgspec

from kvbus.errors import describe
from kvbus.services.gateway.calls import Call, Output
from kvbus.services.gateway.pool import Member, Pair, Pool
from kvbus.services.serving.jobs import Refusal
from kvbus.services.serving.service import Service

T = TypeVar("T")


class ServerRefusal(Refusal):
    """A refusal that came from one server, and may not come from another."""

    def __init__(self, member: Member, status: int, code: str, message: str) -> None:
        super().__init__(status, code, message)
        self.member = member


class Backend(ABC):
    """One kind of prefill and decode server: how to find them, and run a request on a pair."""

    def __init__(self, connect_s: float, read_s: float) -> None:
        self.pool = Pool()
        self._timeout = aiohttp.ClientTimeout(sock_connect=connect_s, sock_read=read_s)

    async def start(self, service: Service) -> None:
        """Begin to fill the pool."""
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)  # less than any server's
        session = aiohttp.ClientSession(connector=connector, timeout=self._timeout)
        self._session = await service.stack.enter_async_context(session)

    def trouble(self) -> str | None:
        return None

    def check(self, call: Call) -> None:  # noqa: B027
        """Refuse a request that no pair could serve."""

    @abstractmethod
    async def serve(self, call: Call, pair: Pair, room: int, output: Output) -> None:
        """Answer through `output`, or raise a Refusal. Each server counts as busy meanwhile."""

    @contextlib.asynccontextmanager
    async def _request(
        self, member: Member, path: str, body: object = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Leaving the block early hangs up, which is how a server learns of an abort."""
        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {member.key}"} if member.key else {}
        method, data = ("GET", None) if body is None else ("POST", msgspec.json.encode(body))
        try:
            async with self._session.request(
                method, member.url + path, data=data, headers=headers, allow_redirects=False
            ) as response:
                yield response
        except (aiohttp.ClientError, asyncio.TimeoutError, msgspec.DecodeError) as error:
            silent = isinstance(error, asyncio.TimeoutError)
            raise lost(member, "it fell silent" if silent else describe(error)) from None


def lost(member: Member, how: str) -> ServerRefusal:
    member.accepting = False
    return ServerRefusal(member, 503, "server_lost", f"the gateway lost {member}: {how}")


@contextlib.asynccontextmanager
async def beside(job: Coroutine[Any, Any, object]) -> AsyncIterator[asyncio.Task[object]]:
    """Run prefill's half of a request during the block.

    After a block that ends well it gets a moment to finish, since a hang-up would abort its room.
    """
    task = asyncio.ensure_future(job)
    try:
        yield task
        await asyncio.wait([task], timeout=1.0)
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)


async def unless_failed(other: asyncio.Future[Any], wanted: Awaitable[T]) -> T:
    """Await `wanted`, and give up on it if `other` raises first."""
    task = asyncio.ensure_future(wanted)
    try:
        await asyncio.wait([task, other], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            other.result()
        return await task
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
