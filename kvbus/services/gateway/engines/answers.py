"""Reads an engine's answer, whole or streamed. Both engines report errors even with status 200."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import AsyncGenerator
from typing import Any, TypeVar

import msgspec

from kvbus.services.gateway.attempt import Attempt
from kvbus.services.gateway.client import Client
from kvbus.services.gateway.members import Member, ServerRefusal
from kvbus.services.serving.service import until

T = TypeVar("T")
Answer = AsyncGenerator[bytes]

# In a text, these quotes would be escaped.
_ABORTED = re.compile(rb'"finish_reason": ?(?:\{"type": ?)?"abort"')
_BY_OPERATOR = "an operator aborted"
_ANNOUNCEMENT_S = 0.5


class _Outcome(msgspec.Struct):
    """The fields in which any of the routes reports an error."""

    error: Any = None
    object: Any = None
    type: Any = None
    message: Any = None
    code: Any = None
    response: _Outcome | None = None


def of(
    client: Client, member: Member, attempt: Attempt, body: dict[str, Any], *, stream: bool
) -> contextlib.aclosing[Answer]:
    """The whole body, or its events as they come. It gives at least one item, or raises."""
    return contextlib.aclosing(_read(client, member, attempt, body, stream))


async def relay(first: bytes, rest: Answer, member: Member, attempt: Attempt) -> None:
    output = attempt.output
    await (output.stream(first) if attempt.call.stream else output.whole(first))
    async for events in rest:
        await output.stream(events)
    if not output.finished:
        raise ServerRefusal(member, 502, "engine_error", f"{member}: its stream ended early")


def decode(member: Member, data: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise failure(member, 502, "engine_error", f"its answer can't be read: {error}") from None


def failure(member: Member, status: int, code: str, message: str) -> ServerRefusal:
    code = "aborted" if _BY_OPERATOR in message else code
    return ServerRefusal(member, status, code, f"{member}: {message}")


def raise_if_error(member: Member, status: int, data: bytes) -> None:
    try:
        body = msgspec.json.decode(data, type=_Outcome)
    except (msgspec.DecodeError, UnicodeError):
        body = _Outcome()
    error = (body.response or body).error
    if not error and "error" in (body.object, body.type):
        error = {"message": body.message, "code": body.code}
    if status == 200 and not error:
        return
    details = error if isinstance(error, dict) else {"message": error}
    if status == 200:
        status = code if isinstance(code := details.get("code"), int) and code >= 400 else 500
    message = str(details.get("message") or data[:500].decode(errors="replace"))
    if (status, details.get("code")) == (503, "unavailable"):  # from its agent's gate
        member.refused(message)
        raise failure(member, status, "unavailable", message)
    if status < 400 or status in (401, 403):  # not the client's fault
        status = 502
    raise failure(member, status, "engine_error", message)


async def _read(
    client: Client, member: Member, attempt: Attempt, body: dict[str, Any], stream: bool
) -> Answer:
    route = attempt.call.route
    async with client.post(member, attempt, route.path, body, streams=stream) as reply:
        # kvbus's agent in vLLM turns a whole answer into a stream if the request moves.
        stream = stream or reply.headers.get("Content-Type") == "text/event-stream"
        if reply.status != 200 or not stream:
            raise_if_error(member, reply.status, data := await reply.read())
            await _raise_if_aborted(member, data)
            yield data
            return
        held: bytes | None = b""  # until there is a token, so that a retry stays possible
        async for events in reply.pieces(b"\n\n"):
            if b'"error"' in events:
                for event in events.split(b"\n\n"):
                    raise_if_error(member, 200, event.partition(b"data:")[2])
            if b'"abort"' in events:
                await _raise_if_aborted(member, events)
            if held is None:
                yield events
            elif all(event.startswith(route.preamble) for event in events.split(b"\n\n")[:-1]):
                held += events
            else:
                yield held + events
                held = None
        if held is not None:
            raise failure(member, 502, "engine_error", "it sent an empty answer")


async def _raise_if_aborted(member: Member, data: bytes) -> None:
    """An engine aborts requests as it stops or updates, and then another can serve them."""
    if _ABORTED.search(data):
        if await until(lambda: member.trouble, time.monotonic() + _ANNOUNCEMENT_S):
            raise failure(member, 503, "interrupted", f"it ended the request: {member.trouble}")
        raise failure(member, 503, "aborted", "it aborted the request")
