"""Puts notes for kvbus's gateway into a response of vLLM's, between its own events.

A note is a comment line of server-sent events, with JSON in it. It begins with a tab, which JSON
never holds, so no answer's text can pass for one. A response that was to be whole becomes a stream
at its first note, and its body is then the last event.
"""

from __future__ import annotations

from collections.abc import Collection
from contextvars import ContextVar

import msgspec

from kvbus.integrations.gate import App, Message, Receive, Send

current: ContextVar[Channel | None] = ContextVar("kvbus_channel", default=None)

_START = "http.response.start"
_BODY = "http.response.body"


class Channels:
    """ASGI middleware. It gives each request to one of `paths` a channel, in `current`."""

    def __init__(self, app: App, paths: Collection[str]) -> None:
        self._app = app
        self._paths = frozenset(paths)

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        path = scope.get("path", "").removeprefix(scope.get("root_path", ""))
        if scope["type"] != "http" or path not in self._paths:
            return await self._app(scope, receive, send)
        token = current.set(channel := Channel(path, send))
        try:
            await self._app(scope, receive, channel.send)
        finally:
            current.reset(token)


class Channel:
    """One response. Until it is told to hold or to send a note, it only passes it on.

    Attributes:
        taken: A sequence has it. A note could not say which of several it means.
    """

    def __init__(self, path: str, send: Send) -> None:
        self.path = path
        self.taken = False
        self._send = send
        self._started = False
        self._wraps_body = False
        self._held: list[bytes] | None = None

    def hold(self) -> None:
        """Keeps what vLLM writes from now on, until the next note or the response's end."""
        self._held = []

    def drop(self) -> None:
        self._held = None

    async def note(self, facts: object) -> None:
        """Sends what is held and then the note, in one write."""
        held = self._held or []
        if not self._started:
            self._started = self._wraps_body = True
            headers = [(b"content-type", b"text/event-stream")]
            await self._send({"type": _START, "status": 200, "headers": headers})
        self._held = [] if self._wraps_body else None
        data = b"".join((*held, b":\tkvbus ", msgspec.json.encode(facts), b"\n\n"))
        await self._send({"type": _BODY, "body": data, "more_body": True})

    async def send(self, message: Message) -> None:
        if message["type"] == _START:
            if self._started:  # the status is lost, but an error's body has it too
                return
            self._started = True
        elif self._held is not None and message["type"] == _BODY:
            self._held.append(message.get("body", b""))
            if message.get("more_body"):
                return
            data = b"".join(self._held)
            message = {"type": _BODY, "body": b"data: %s\n\n" % data if self._wraps_body else data}
        await self._send(message)
