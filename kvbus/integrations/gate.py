"""Puts an engine's HTTP routes behind its server agent, so that a drain or an update holds."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable, Collection, MutableMapping
from typing import Any

import msgspec

from kvbus import KVBusError
from kvbus.control import ServerAgent, Unavailable

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Receive, Send], Awaitable[None]]

_PROBE = (b"x-kvbus-probe", b"1")


class _Body(msgspec.Struct):
    """The field of a request that may name a LoRA."""

    model: str | None = None


class Gate:
    """ASGI middleware. While the agent refuses requests, it answers 503 with the reason.

    A request counts as running until its response has ended. A gateway's probe, which it knows by
    a header, is refused too, and also while NATS is away.

    Args:
        agent: Gives the agent, or None while there is none, and then everything passes.
        generating: The paths at which a POST runs the model.
        health: The paths that say whether the server takes requests.
    """

    def __init__(
        self,
        app: App,
        agent: Callable[[], ServerAgent | None],
        generating: Collection[str],
        health: Collection[str] = ("/health",),
    ) -> None:
        self._app = app
        self._agent = agent
        self._generating = frozenset(generating)
        self._health = frozenset(health)

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        agent = self._agent() if scope["type"] == "http" else None
        path = scope["path"].removeprefix(scope.get("root_path", "")) if agent else None
        if agent and path in self._health and agent.refusal:
            await _refuse(send, 503, "unavailable", agent.refusal)
        elif agent and _PROBE in scope["headers"] and (why := agent.refusal or agent.bus_trouble):
            await _refuse(send, 503, "unavailable", why)
        elif agent and path in self._generating and scope["method"] in ("POST", "PUT"):
            await self._generate(agent, scope, receive, send)
        else:
            await self._app(scope, receive, send)

    async def _generate(
        self, agent: ServerAgent, scope: Message, receive: Receive, send: Send
    ) -> None:
        model, table = None, agent.server.lora_table
        if table and table.served:
            model, receive = await _read_model(receive)
        async with contextlib.AsyncExitStack() as stack:
            try:
                await stack.enter_async_context(agent.admit(model))
            except Unavailable as error:
                await _refuse(send, 503, "unavailable", str(error))
            except KVBusError as error:
                await _refuse(send, 500, "lora_failed", str(error))
            else:
                await self._app(scope, receive, send)


async def _read_model(receive: Receive) -> tuple[str | None, Receive]:
    """The model that a request names, and a `receive` that gives the request's body again."""
    messages = [await receive()]
    while messages[-1].get("more_body"):
        messages.append(await receive())

    async def again() -> Message:
        return messages.pop(0) if messages else await receive()

    body = b"".join(message.get("body", b"") for message in messages)
    try:
        return msgspec.json.decode(body, type=_Body).model, again
    except (msgspec.DecodeError, UnicodeError, RecursionError):  # the engine says what is wrong
        return None, again


async def _refuse(send: Send, status: int, code: str, message: str) -> None:
    """In OpenAI's form. By its code, kvbus's gateway knows that the request never began."""
    error = {"message": message, "type": "server_error", "code": code, "param": None}
    body = msgspec.json.encode({"error": error})
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})
