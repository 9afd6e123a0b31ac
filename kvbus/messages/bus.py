"""A NATS connection that never blocks its user, and reconnects for ever.

Each connection is a fresh nats-py client, because its own reconnection can stall on a frozen
server. What is published while there is none is dropped: channels repeat what matters.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Protocol

import nats.errors
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from kvbus.errors import BusError, describe, printable
from kvbus.messages.access import Access, Server
from kvbus.messages.connection import Connection, check_nats_py
from kvbus.messages.dialer import CONNECT_S, Dialer, Refused, explain

__all__ = ["CONNECT_S", "Bus", "BusEvents", "Listener"]

log = logging.getLogger("kvbus")

RECONNECT_PAUSE_S = 0.1
# A server that turned us away will do so until a person acts, and it logs each attempt.
REFUSED_PAUSE_S = 1.0
# A trouble that goes on is reported again only after this long.
_REPORT_AGAIN_S = 10.0
_MAX_QUEUED_BYTES = 64 << 20
_TROUBLE = (OSError, asyncio.TimeoutError, nats.errors.Error)

Listener = Callable[[bytes], None]


class BusEvents(Protocol):
    """What a `Bus` tells its owner, always on the loop's thread."""

    def bus_message(self, subject: str, data: bytes, reply_to: str) -> None:
        """A message came on a subject that has no listener of its own."""

    def bus_lost(self, reason: str) -> None:
        """There is no connection. Called again in one outage when the reason changes."""

    def bus_back(self) -> None:
        """There is a new connection, on which every subscription is being renewed."""

    def bus_denied(self, reason: str) -> None:
        """The server's permissions refused a publish or a subscription."""

    def bus_dropped(self) -> None:
        """One message, incoming or outgoing, was dropped."""


class Bus:
    """Publishes and subscribes on NATS, at most once. All calls belong on the loop's thread.

    Args:
        name: What the server and the log call this client.
        replies: The subject prefix under which answers to `request` come.
        patience_s: How long the server may take to answer a PING.
        complain: Told the cause each time that a listener raises, for the owner's health.
    """

    def __init__(
        self,
        access: Access,
        name: str,
        replies: str,
        patience_s: float,
        events: BusEvents,
        complain: Callable[[str], None] = lambda _: None,
    ) -> None:
        check_nats_py()
        self._access = access
        self._name = name
        options = {"name": name, "inbox_prefix": replies, "flush_timeout": patience_s}
        self._dialer = Dialer(access, options, self._on_error)
        self._patience_s = patience_s
        self._events = events
        self._complain = complain
        self._client: Connection | None = None
        self._last_max_payload = 0
        self._subjects: dict[str, Listener | None] = {}
        self._queue: deque[tuple[str, bytes | None]] = deque()  # None: a subscription changed
        self._queued_bytes = 0
        self._work = asyncio.Event()
        self._hung_up = asyncio.Event()
        self._logged_limit: int | None = None  # the last limit that a logged drop was over
        self._listener_errors = _Throttle()

    @property
    def max_payload(self) -> int:
        """The most bytes in a message on the current server; in an outage, on the last one."""
        return self._last_max_payload if self._client is None else self._client.max_payload

    def fileno(self) -> int | None:
        """The descriptor of the socket to NATS, also during a login. It changes with the server.

        It only reads, so a forked child may call it to close its own copy.
        """
        client = self._client or self._dialer.connecting
        return None if client is None else client.fileno()

    def publish(self, subject: str, data: bytes) -> None:
        """Send now or soon. What can't be sent is dropped, and counted by `bus_dropped`."""
        client = self._client
        if client is None or self._queued_bytes > _MAX_QUEUED_BYTES:
            self._events.bus_dropped()
        elif len(data) > client.max_payload:
            self._drop_oversized(subject, data)
        elif self._queue or not client.publish_now(subject, data):
            self._queued_bytes += len(data)
            self._enqueue(subject, data)

    def subscribe(self, subject: str, listener: Listener | None = None) -> None:
        """Its messages go to `listener`, or else to `bus_message`."""
        self._subjects[subject] = listener
        self._enqueue(subject, None)

    def unsubscribe(self, subject: str) -> None:
        self._subjects.pop(subject, None)
        self._enqueue(subject, None)

    async def connect(self) -> None:
        """Try each server once. Raises BusError with each one's reason."""
        reasons = []
        for server in self._access.servers:
            try:
                return await self._dial(server)
            except BusError as error:
                reasons.append(f"{server}: {error}")
        raise BusError(f"can't reach NATS at {'; '.join(reasons)}")

    async def request(self, subject: str, data: bytes, timeout_s: float) -> bytes | None:
        """The first answer, or None if nobody listens. Raises TimeoutError on silence."""
        if self._client is None:
            raise BusError(f"lost NATS at {self._access}")
        try:
            return (await self._client.request(subject, data, timeout_s)).data
        except nats.errors.NoRespondersError:
            return None
        except asyncio.TimeoutError:
            raise TimeoutError from None
        except _TROUBLE as error:
            raise BusError(f"lost NATS at {self._access}: {explain(error)}") from None

    async def run(self) -> None:
        """After `connect`: carry messages, and reconnect, until cancelled."""
        short_lived = 0  # connections in a row that ended soon after they began
        while True:
            client, began = self._client, time.monotonic()
            assert client is not None
            reason = await self._carry(client)
            self._client, self._last_max_payload = None, client.max_payload
            self._events.bus_lost(reason)
            servers = self._dialer.servers_after(client)
            await client.discard()
            # A server may admit us and hang up at once, as over a limit on subscriptions.
            short_lived = short_lived + 1 if time.monotonic() - began < REFUSED_PAUSE_S else 0
            if short_lived > 3:
                await asyncio.sleep(min(short_lived * REFUSED_PAUSE_S / 4, _REPORT_AGAIN_S))
            await self._reconnect(servers)
            self._events.bus_back()

    async def flush(self, timeout_s: float) -> None:
        """Give what is queued a bounded time to reach the server."""

        async def round_trips(client: Connection) -> None:
            while self._queue:
                await asyncio.sleep(0.001)
            for _ in range(2):  # nats-py may send its first PING ahead of buffered messages
                await client.flush()

        if self._client is not None:
            with contextlib.suppress(*_TROUBLE):
                await asyncio.wait_for(round_trips(self._client), timeout_s)

    async def close(self) -> None:
        """Hang up at once. Call `flush` first for what is queued."""
        client, self._client = self._client, None
        if client is not None:
            self._last_max_payload = client.max_payload
            await client.discard()

    def _enqueue(self, subject: str, data: bytes | None) -> None:
        if self._client is not None:
            self._queue.append((subject, data))
            self._work.set()

    def _drop_oversized(self, subject: str, data: bytes) -> None:
        """The server would hang up on this message, and again on each repeat of it."""
        self._events.bus_dropped()
        if self._logged_limit != self.max_payload:
            self._logged_limit = self.max_payload
            log.error(
                "%s dropped a message of %d bytes for %s, because NATS's max_payload is %d; "
                "further ones are only counted",
                *(self._name, len(data), subject, self.max_payload),
            )

    def _on_error(self, error: Exception) -> None:
        """Report the errors that leave the connection open. `_carry` explains the others."""
        if isinstance(error, nats.errors.SlowConsumerError):
            self._events.bus_dropped()
        elif "permissions violation" in str(error).lower():
            self._events.bus_denied(explain(error))

    async def _dial(self, server: Server) -> None:
        self._client, self._hung_up = await self._dialer.dial(server)
        self._queue = deque((subject, None) for subject in self._subjects)
        self._queued_bytes = 0

    async def _reconnect(self, servers: list[Server]) -> None:
        """Try the servers in turn until one admits us, and tell the owner why none does."""
        reported, throttle = "", _Throttle()
        while True:
            reasons, pause_s = [], RECONNECT_PAUSE_S
            for server in servers:
                try:
                    return await self._dial(server)
                except BusError as error:
                    reasons.append(f"{server}: {error}")
                    if isinstance(error, Refused):
                        pause_s = REFUSED_PAUSE_S
            if (reason := "; ".join(reasons)) != reported and throttle.allows(reason):
                self._events.bus_lost(reported := reason)
            await asyncio.sleep(pause_s)

    async def _carry(self, client: Connection) -> str:
        """Use one connection until it fails, and say why."""
        tasks = [asyncio.ensure_future(job) for job in (self._pump(client), self._watch(client))]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        except _TROUBLE as error:
            if not client.is_closed:  # else this error only follows from the server's own
                return explain(error)
        finally:
            for task in tasks:
                task.cancel()
        return explain(client.last_error) if client.last_error else "the server hung up"

    async def _pump(self, client: Connection) -> None:
        """Hand queued messages and subscription changes to nats-py, in order."""
        subscriptions: dict[str, Subscription] = {}
        queue = self._queue
        while self._client is client:  # nats-py may swallow a cancellation
            if not queue:
                self._work.clear()
                await self._work.wait()
                continue
            subject, data = queue[0]  # it stays queued meanwhile, so no publish overtakes it
            if data is not None:
                self._queued_bytes -= len(data)
                try:
                    await client.publish(subject, data)
                except nats.errors.MaxPayloadError:  # the limit fell while it was queued
                    self._drop_oversized(subject, data)
            elif subject in self._subjects and subject not in subscriptions:
                deliver = partial(self._deliver, self._subjects[subject])
                subscriptions[subject] = await client.subscribe(subject, cb=deliver)
            elif subject in subscriptions and subject not in self._subjects:
                await subscriptions.pop(subject).unsubscribe()
            queue.popleft()

    async def _watch(self, client: Connection) -> None:
        """Return when the server hangs up. A frozen one never does, so raise if a PONG is late."""
        hung_up = asyncio.ensure_future(self._hung_up.wait())
        try:
            while not (await asyncio.wait([hung_up], timeout=self._patience_s / 2))[0]:
                # Not `flush`, which reports success if nats-py's reading task has died.
                await client.rtt(self._patience_s)  # type: ignore[arg-type]
        finally:
            hung_up.cancel()

    async def _deliver(self, listener: Listener | None, message: Msg) -> None:
        try:
            if listener:
                listener(message.data)
            else:
                self._events.bus_message(message.subject, message.data, message.reply)
        except Exception as error:
            trouble = printable(f"the listener on {message.subject} raised {describe(error)}")
            if self._listener_errors.allows(type(error).__name__):
                log.error("%s: %s", self._name, trouble, exc_info=error)
            self._events.bus_dropped()
            self._complain(trouble)


class _Throttle:
    """Lets each kind of report through at most once in `_REPORT_AGAIN_S`."""

    def __init__(self) -> None:
        self._allowed_at: dict[str, float] = {}

    def allows(self, kind: str) -> bool:
        now = time.monotonic()
        recently = now - _REPORT_AGAIN_S
        if self._allowed_at.get(kind, -math.inf) > recently:
            return False
        self._allowed_at = {k: at for k, at in self._allowed_at.items() if at > recently}
        self._allowed_at[kind] = now
        return True
