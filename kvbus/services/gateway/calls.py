"""A client's request as it came, and the way back to that client."""

from __future__ import annotations

import contextlib
from typing import Annotated, Any, NamedTuple

import msgspec
from aiohttp import web

from kvbus.services.serving.jobs import Refusal
from kvbus.services.serving.service import BODY_BYTES

ROOM_HEADER = "X-KVBus-Room"
_JSON = "application/json"
DONE = b"data: [DONE]\n\n"


class HungUp(Exception):
    """The client has gone."""


class _Routing(msgspec.Struct):
    """The two fields of a request's body that the gateway needs for every backend."""

    model: Annotated[str, msgspec.Meta(max_length=1024)]
    stream: bool | None = None


class Call(NamedTuple):
    """A client's completion or chat request: its path and JSON body, and the fields to route by."""

    path: str
    body: dict[str, Any]
    model: str
    stream: bool

    @property
    def chat(self) -> bool:
        return self.path == "/v1/chat/completions"

    @classmethod
    async def read(cls, request: web.Request) -> Call:
        try:
            body = msgspec.json.decode(await request.read(), type=dict[str, Any])
            routing = msgspec.convert(body, _Routing)
        except web.HTTPRequestEntityTooLarge:
            reason = f"the request is over the limit of {BODY_BYTES} bytes"
            raise Refusal(413, "request_too_large", reason) from None
        except web.RequestPayloadError:
            raise invalid("the body does not match its Content-Encoding or length") from None
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise invalid(error) from None
        return cls(request.path, body, routing.model, bool(routing.stream))


class Output:
    """The HTTP response to one client, whole or streamed.

    Until it has `started`, the client has seen nothing, and another pair can be tried.
    """

    def __init__(self, request: web.Request) -> None:
        self.room: int | None = None
        self.response: web.StreamResponse | None = None
        self.finished = False  # the client has all of a good answer
        self._request = request

    @property
    def started(self) -> bool:
        return self.response is not None

    async def stream(self, events: bytes) -> None:
        if self.response is None:
            self.response = self._begin(200, "text/event-stream")
        await self._write(self.response, events)
        self.finished = events.endswith(DONE)

    async def whole(self, body: bytes) -> None:
        self.response = self._begin(200, _JSON)
        await self._write(self.response, body, last=True)
        self.finished = True

    async def refuse(self, refusal: Refusal) -> web.StreamResponse:
        kind = "invalid_request_error" if refusal.status < 500 else "server_error"
        details = {"type": kind, "code": refusal.code, "param": refusal.param}
        body = {"error": {"message": str(refusal), **details}}
        data, whole = event(body), self.response is None
        if self.response is None:
            data, self.response = msgspec.json.encode(body), self._begin(refusal.status, _JSON)
            if refusal.code == "aborted":  # the openai client would undo an operator's abort
                self.response.headers["X-Should-Retry"] = "false"
            elif refusal.status in (429, 503):
                self.response.headers["Retry-After"] = "1"
        with contextlib.suppress(HungUp):
            await self._write(self.response, data, last=whole)
        return self.response

    def _begin(self, status: int, content_type: str) -> web.StreamResponse:
        headers = {"Content-Type": content_type, "Cache-Control": "no-store"}
        headers |= {} if self.room is None else {ROOM_HEADER: str(self.room)}
        return web.StreamResponse(status=status, headers=headers)

    async def _write(self, response: web.StreamResponse, data: bytes, last: bool = False) -> None:
        try:
            if last:
                response.content_length = len(data)
            await response.prepare(self._request)
            await response.write(data)
        except ConnectionError:
            raise HungUp from None


def event(body: object) -> bytes:
    return b"data: " + msgspec.json.encode(body) + b"\n\n"


def invalid(cause: object, param: str | None = None) -> Refusal:
    return Refusal(400, "invalid_request", f"bad request: {cause}", param)
