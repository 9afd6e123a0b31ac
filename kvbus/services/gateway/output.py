"""The way back to a client."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from typing import Protocol

import msgspec
from aiohttp import web

from kvbus.services.gateway.calls import REQUEST_ID
from kvbus.services.gateway.routes import Route
from kvbus.services.serving.jobs import Refusal

ROOM_HEADER = "X-KVBus-Room"
_JSON = "application/json"
_NEVER_BLOCKS = 16 << 10  # so many bytes fit in a connection's empty buffer


class HungUp(Exception):
    """The client has gone, or has stopped reading."""


class Output(Protocol):
    """Where the answer to one call goes. Until it has `started`, another pair can be tried."""

    room: int | None

    @property
    def finished(self) -> bool:
        """It has all of a good answer."""

    @property
    def started(self) -> bool: ...
    async def stream(self, events: bytes) -> None: ...
    async def whole(self, body: bytes) -> None: ...


class WatchedOutput:
    """An `Output` that shows when it is in a write, which must not be cut short."""

    def __init__(self, output: Output) -> None:
        self.idle = asyncio.Event()
        self.idle.set()
        self._output = output

    @property
    def room(self) -> int | None:
        return self._output.room

    @room.setter
    def room(self, room: int | None) -> None:
        self._output.room = room

    @property
    def started(self) -> bool:
        return self._output.started

    @property
    def finished(self) -> bool:
        return self._output.finished

    async def stream(self, events: bytes) -> None:
        await self._write(self._output.stream, events)

    async def whole(self, body: bytes) -> None:
        await self._write(self._output.whole, body)

    async def _write(self, write: Callable[[bytes], Awaitable[None]], data: bytes) -> None:
        self.idle.clear()
        try:
            await write(data)
        finally:
            self.idle.set()


class Response:
    """The HTTP response to one client, whole or streamed.

    Args:
        timeout_s: How long the client may leave a write waiting.
        streamed: Is told how long the client waited for each write, and whether it was the first.
    """

    def __init__(
        self,
        request: web.Request,
        request_id: str,
        route: Route | None = None,
        timeout_s: float | None = None,
        streamed: Callable[[float, bool], None] = lambda seconds, first: None,
    ) -> None:
        self.room: int | None = None
        self.finished = False
        self.began_at = self._wrote_at = time.monotonic()
        self.http: web.StreamResponse | None = None
        self._request = request
        self._request_id = request_id
        self._route = route
        self._timeout_s = timeout_s
        self._streamed = streamed

    @property
    def started(self) -> bool:
        return self.http is not None

    async def stream(self, events: bytes) -> None:
        assert self._route is not None
        now, last = time.monotonic(), self._route.ends_stream(events)
        if not (last and self.started):
            self._streamed(now - self._wrote_at, not self.started)
        self._wrote_at = now
        if self.http is None:
            self.http = self._begin(200, "text/event-stream")
        await self._write(self.http, events)
        self.finished |= last

    async def whole(self, body: bytes) -> None:
        self.http = self._begin(200, _JSON, len(body))
        await self._write(self.http, body)
        self.finished = True

    async def refuse(self, refusal: Refusal, message: str) -> web.StreamResponse:
        kind = "invalid_request_error" if refusal.status < 500 else "server_error"
        error = {"message": message, "type": kind, "code": refusal.code, "param": refusal.param}
        named = self._route is not None and self._route.names_events
        body = {"type": "error", "error": error} if named else {"error": error}
        if self.http is None:
            data = msgspec.json.encode(body)
            self.http = self._begin(refusal.status, _JSON, len(data))
            if refusal.code == "aborted":  # the openai client would undo an operator's abort
                self.http.headers["X-Should-Retry"] = "false"
            elif refusal.status in (429, 503):
                self.http.headers["Retry-After"] = "1"
            if refusal.status in (408, 429):  # its descriptor may be what others lack
                self.http.force_close()
        else:
            data = b"event: error\n" * named + event(body)
        with contextlib.suppress(HungUp):
            await self._write(self.http, data)
        return self.http

    def _begin(self, status: int, kind: str, length: int | None = None) -> web.StreamResponse:
        headers = {"Content-Type": kind, "Cache-Control": "no-store", REQUEST_ID: self._request_id}
        headers |= {} if self.room is None else {ROOM_HEADER: str(self.room)}
        response = web.StreamResponse(status=status, headers=headers)
        response.content_length = length
        return response

    async def _write(self, response: web.StreamResponse, data: bytes) -> None:
        if (transport := self._request.transport) is None:
            raise HungUp
        try:
            await response.prepare(self._request)
            if transport.get_write_buffer_size() or len(data) > _NEVER_BLOCKS:
                await asyncio.wait_for(response.write(data), self._timeout_s)
            else:
                await response.write(data)
        except (ConnectionError, asyncio.TimeoutError):
            transport.abort()
            raise HungUp from None


def event(body: object) -> bytes:
    return b"data: " + msgspec.json.encode(body) + b"\n\n"
