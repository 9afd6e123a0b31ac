"""The gateway's HTTP calls to its servers."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping

import aiohttp
import msgspec

from kvbus.errors import describe
from kvbus.services.gateway.attempt import Attempt
from kvbus.services.gateway.members import Member, Wait
from kvbus.services.serving.jobs import Refusal

# What the gateway's own host runs out of: descriptors and memory.
_OWN_ERRORS = {errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM}


class Reply:
    """A server's response. Each read counts as a sign of its life."""

    def __init__(self, response: aiohttp.ClientResponse, member: Member, wait: Wait) -> None:
        self.status = response.status
        self.headers = response.headers
        self._response = response
        self._member = member
        self._wait = wait

    async def read(self) -> bytes:
        return await self._response.read()

    async def pieces(self, separator: bytes) -> AsyncGenerator[bytes]:
        """All that has arrived, each time up to the last separator."""
        held = b""
        async for chunk in self._response.content.iter_any():
            self._member.heard_at = time.monotonic()
            whole, end, held = (held + chunk).rpartition(separator)
            if whole.strip():  # and not only a heartbeat
                self._wait.heard_at = self._member.heard_at
                yield whole + end


class Client:
    """It is open inside `async with`. It sets no limit on an answer's time: probes do that."""

    def __init__(self, connect_s: float) -> None:
        self._timeout = aiohttp.ClientTimeout(sock_connect=connect_s)

    async def __aenter__(self) -> Client:
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)  # less than any server's
        jar = aiohttp.DummyCookieJar()  # one client's cookie is not another's
        self._session = aiohttp.ClientSession(
            connector=connector, timeout=self._timeout, cookie_jar=jar
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    @contextlib.asynccontextmanager
    async def post(
        self, member: Member, attempt: Attempt, path: str, body: object, *, streams: bool = False
    ) -> AsyncIterator[Reply]:
        """Leaving the block early hangs up, which is how a server learns of an abort."""
        soon = streams or member.role == "prefill"  # whose answer is one token
        with member.awaited(Wait("token" if soon else "whole", attempt.give_up)) as wait:
            async with self._request(member, "POST", path, attempt.call.headers, body) as response:
                yield Reply(response, member, wait)

    async def ask(
        self,
        member: Member,
        method: str,
        path: str,
        headers: Mapping[str, str] = {},
        body: object = None,
    ) -> tuple[int, bytes]:
        """A short call of the gateway's own. It gives the status and the body."""
        async with self._request(member, method, path, headers, body) as response:
            return response.status, await response.read()

    @contextlib.asynccontextmanager
    async def _request(
        self,
        member: Member,
        method: str,
        path: str,
        headers: Mapping[str, str],
        body: object = None,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        headers = {**headers, "Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {member.key}"} if member.key else {}
        try:
            async with self._session.request(
                method,
                member.url + path,
                data=None if body is None else msgspec.json.encode(body),
                headers=headers,
                allow_redirects=False,
            ) as response:
                member.heard_at = time.monotonic()
                yield response
        except aiohttp.ClientConnectorError as error:
            cause = describe(error.os_error)
            if error.errno in _OWN_ERRORS:
                reason = f"the gateway can't open another connection: {cause}"
                raise Refusal(429, "overloaded", reason) from None
            raise member.lost(f"it takes no connection ({cause})") from None
        except asyncio.TimeoutError:
            raise member.lost("it did not take a connection in time") from None
        except (aiohttp.ClientError, msgspec.DecodeError) as error:
            raise member.lost(describe(error)) from None
