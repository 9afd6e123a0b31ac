"""A client's request. Its fields stay as JSON text, so a large one costs little time or memory."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from typing import Annotated, Any

import msgspec
from aiohttp import web

from kvbus.services.gateway.routes import Route
from kvbus.services.serving.jobs import Refusal
from kvbus.services.serving.service import BODY_BYTES

REQUEST_ID = "X-Request-Id"
# The headers that servers get. Any other could steer a server past the gateway.
_PASSED_ON = {
    *("traceparent", "tracestate", "baggage", "b3", "uber-trace-id", "x-amzn-trace-id"),
    *("x-b3-traceid", "x-b3-spanid", "x-b3-parentspanid", "x-b3-sampled", "x-b3-flags"),
    *("x-cloud-trace-context", "x-session-id", "anthropic-version", "anthropic-beta"),
}
# The fields of a hand-off, which only the gateway may set.
_OURS = {"kv_transfer_params", "kvbus_marks", "bootstrap_host", "bootstrap_port", "bootstrap_room"}
_NOTHING = (msgspec.Raw(b"null"), msgspec.Raw(b"false"))
_MOST_FIELDS = 256
_LONGEST_ID = 256
_SMALL_BODY = 64 << 10
Name = Annotated[str, msgspec.Meta(max_length=1024)]


class _Routing(msgspec.Struct):
    """The fields of a body that say where it can go, and how it is answered."""

    model: Name | None = None
    stream: bool | None = None


class _Key(str):
    """A type that msgspec does not know, so that it calls a hook for each field."""


@dataclass
class Samples:
    """The calls for one prompt's samples that run together. A backend may have them share work.

    `stack` is left when all of them have ended.
    """

    count: int
    stack: contextlib.AsyncExitStack
    shared: asyncio.Future[Any] | None = None


@dataclass(frozen=True)
class Call:
    """A request: its route, its body's fields, and the headers to pass on."""

    route: Route
    body: dict[str, msgspec.Raw]
    headers: dict[str, str]
    model: str | None
    stream: bool
    samples: Samples | None = None

    @property
    def request_id(self) -> str:
        return self.headers[REQUEST_ID]

    def get(self, name: str, kind: Any) -> Any:
        """A field as that type, or None if it is not given."""
        try:
            return msgspec.json.decode(self.body.get(name, b"null"), type=kind | None)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise invalid(f"`{name}`: {error}", name) from None

    def has(self, name: str) -> bool:
        """Whether a field is given, and is neither null nor false."""
        return name in self.body and self.body[name] not in _NOTHING

    def changed(self, **fields: object) -> Call:
        encoded = {
            name: value
            if isinstance(value, msgspec.Raw)
            else msgspec.Raw(msgspec.json.encode(value))
            for name, value in fields.items()
        }
        return replace(self, body=self.body | encoded)


class Reader:
    """Reads requests, within a time for each and a memory for all.

    Small bodies don't count toward the memory, so large ones can't shut them out.
    """

    def __init__(self, timeout_s: float, memory_bytes: int) -> None:
        self._timeout_s = timeout_s
        self._free_bytes = memory_bytes

    @contextlib.asynccontextmanager
    async def read(
        self, request: web.Request, route: Route, request_id: str
    ) -> AsyncIterator[Call]:
        data, counted = bytearray(), 0

        async def receive() -> None:
            nonlocal counted
            async for chunk in request.content.iter_any():
                if (size := len(data) + len(chunk)) > BODY_BYTES:
                    reason = f"the request is over the limit of {BODY_BYTES} bytes"
                    raise Refusal(413, "request_too_large", reason)
                if (more := max(0, size - _SMALL_BODY) - counted) > self._free_bytes:
                    raise Refusal(429, "overloaded", "the gateway's `body_memory` is full")
                self._free_bytes -= more
                counted += more
                data.extend(chunk)

        try:
            try:
                whole = request.content.is_eof()  # then no timer is needed
                await asyncio.wait_for(receive(), None if whole else self._timeout_s)
            except asyncio.TimeoutError:
                reason = f"the request's body did not arrive in {self._timeout_s:g} s"
                raise Refusal(408, "request_timeout", reason) from None
            except web.RequestPayloadError:
                raise invalid("the body does not match its Content-Encoding or length") from None
            given = {name.lower(): text for name, text in request.headers.items()}
            headers = {n: text for n, text in given.items() if n in _PASSED_ON and _is_plain(text)}
            yield _parse(route, data, headers | {REQUEST_ID: request_id})
        finally:
            self._free_bytes += counted


def request_id_of(request: web.Request) -> str:
    """The client's own, or a new one if it gave none that a header and a log can hold."""
    given = request.headers.get(REQUEST_ID, "")
    return given if 0 < len(given) <= _LONGEST_ID and _is_plain(given) else secrets.token_hex(16)


def invalid(cause: object, param: str | None = None) -> Refusal:
    return Refusal(400, "invalid_request", f"bad request: {cause}", param)


def _parse(route: Route, data: bytearray, headers: dict[str, str]) -> Call:
    count = 0

    def key(_: type, name: str) -> _Key:
        nonlocal count
        if (count := count + 1) > _MOST_FIELDS:
            raise invalid(f"it has over {_MOST_FIELDS} fields")
        return _Key(name)

    try:
        fields = msgspec.json.decode(data, type=dict[_Key, msgspec.Raw], dec_hook=key)
        routing = msgspec.json.decode(data, type=_Routing)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise invalid(error) from None
    body = {str(name): value for name, value in fields.items() if name not in _OURS}
    call = Call(route, body, headers, routing.model, bool(routing.stream) and route.generates)
    if route.splits and call.model is None:
        raise invalid("missing required field `model`", "model")
    for name in filter(call.has, route.stateful):
        raise invalid(f"`{name}` needs one server's memory, so the gateway can't serve it", name)
    return call


def _is_plain(text: str) -> bool:
    return text.isascii() and text.isprintable()
