"""A NATS connection that never blocks its user, and comes back for ever.

Each connection is a fresh nats-py client, because its own reconnection can stall on a frozen
server. What is published while there is none is dropped: channels repeat what matters.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import nats.errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription
from nats.protocol.command import pub_cmd

from kvbus.errors import BusError, describe
from kvbus.messages.access import Access, Server

CONNECT_S = 2.0
RECONNECT_PAUSE_S = 0.1
_MAX_QUEUED_BYTES = 64 << 20
_TROUBLE = (OSError, asyncio.TimeoutError, nats.errors.Error)

Listener = Callable[[bytes], None]


class BusEvents(Protocol):
    def bus_message(self, data: bytes, reply_to: str) -> None: ...
    def bus_lost(self, reason: str) -> None: ...
    def bus_back(self) -> None: ...
    def bus_denied(self, reason: str) -> None: ...
    def bus_dropped(self) -> None: ...


class Bus:
    """All calls belong on the loop's thread."""

    def __init__(
        self, access: Access, name: str, replies: str, patience_s: float, events: BusEvents
    ) -> None:
        self._access = access
        self._servers = list(access.servers)
        self._options = {**access.options, "name": name, "inbox_prefix": replies}
        self._patience_s = patience_s
        self._events = events
        self._client: Client | None = None
        self._subjects: dict[str, Listener | None] = {}
        self._queue: deque[tuple[str, bytes | None]] = deque()  # None: a subscription changed
        self._queued_bytes = 0
        self._work = asyncio.Event()
        self._hung_up = asyncio.Event()

    @property
    def max_payload(self) -> int:
        assert self._client is not None
        return self._client.max_payload

    def publish(self, subject: str, data: bytes) -> None:
        if self._client is None or self._queued_bytes > _MAX_QUEUED_BYTES:
            self._events.bus_dropped()
        elif self._queue or not _write_now(self._client, subject, data):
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
        """Try each server once."""
        reasons = []
        for server in self._servers:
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
            raise BusError(f"lost NATS at {self._access}: {_explain(error)}") from None

    async def run(self) -> None:
        """After `connect`: carry messages, and reconnect, until cancelled."""
        while True:
            assert self._client is not None
            reason = await self._carry(self._client)
            client, self._client = self._client, None
            self._events.bus_lost(reason)
            self._learn_servers(client)
            await _discard(client)
            await self._reconnect()
            self._events.bus_back()

    async def flush(self, timeout_s: float) -> None:
        """Give what is queued a bounded time to reach the server."""

        async def round_trips(client: Client) -> None:
            while self._queue:
                await asyncio.sleep(0.001)
            for _ in range(2):  # nats-py may send its first PING ahead of buffered messages
                await client.flush()

        if self._client is not None:
            with contextlib.suppress(*_TROUBLE):
                await asyncio.wait_for(round_trips(self._client), timeout_s)

    async def close(self) -> None:
        client, self._client = self._client, None
        if client is not None:
            await _discard(client)

    def _enqueue(self, subject: str, data: bytes | None) -> None:
        if self._client is not None:
            self._queue.append((subject, data))
            self._work.set()

    async def _dial(self, server: Server) -> None:
        client, hung_up, errors = Client(), asyncio.Event(), deque[Exception](maxlen=1)

        async def on_error(error: Exception) -> None:
            errors.append(error)
            if isinstance(error, nats.errors.SlowConsumerError):
                self._events.bus_dropped()
            elif "permissions violation" in str(error).lower():
                self._events.bus_denied(_explain(error))

        async def on_close() -> None:
            hung_up.set()

        try:
            await client.connect(
                str(server),
                error_cb=on_error,
                closed_cb=on_close,
                allow_reconnect=False,
                max_reconnect_attempts=1,
                reconnect_time_wait=0,
                connect_timeout=CONNECT_S,  # type: ignore[arg-type]
                flush_timeout=self._patience_s,
                **self._options,
            )
        except BaseException as error:
            await _discard(client)
            if isinstance(error, Exception):  # a bad key raises what its library likes
                raise BusError(_explain(errors[0] if errors else error)) from None
            raise
        self._client, self._hung_up = client, hung_up
        self._queue = deque((subject, None) for subject in self._subjects)
        self._queued_bytes = 0

    async def _reconnect(self) -> None:
        self._servers.append(self._servers.pop(0))
        for server in itertools.cycle(self._servers):
            with contextlib.suppress(BusError):
                return await self._dial(server)
            await asyncio.sleep(RECONNECT_PAUSE_S)
        raise AssertionError("there is always a server")

    def _learn_servers(self, client: Client) -> None:
        """Add the cluster members that the server advertised."""
        scheme = self._access.servers[0].scheme
        advertised = (
            Server(scheme, url.hostname, url.port)
            for url in client.discovered_servers
            if url.hostname and url.port
        )
        self._servers = list(dict.fromkeys([*self._servers, *advertised]))[:64]

    async def _carry(self, client: Client) -> str:
        """Use one connection until it fails, and say why."""
        tasks = [asyncio.ensure_future(job) for job in (self._pump(client), self._watch(client))]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        except _TROUBLE as error:
            return _explain(error)
        finally:
            for task in tasks:
                task.cancel()
        return _explain(client.last_error) if client.last_error else "the server hung up"

    async def _pump(self, client: Client) -> None:
        subscriptions: dict[str, Subscription] = {}
        queue = self._queue
        while self._client is client:  # nats-py may swallow a cancellation
            if not queue:
                self._work.clear()
                await self._work.wait()
                continue
            subject, data = queue[0]
            if data is not None:
                self._queued_bytes -= len(data)
                await client.publish(subject, data)
            elif subject in self._subjects and subject not in subscriptions:
                deliver = partial(self._deliver, self._subjects[subject])
                subscriptions[subject] = await client.subscribe(subject, cb=deliver)
            elif subject in subscriptions and subject not in self._subjects:
                await subscriptions.pop(subject).unsubscribe()
            queue.popleft()

    async def _watch(self, client: Client) -> None:
        """A frozen server leaves the socket open, so ask it for a PONG now and then."""
        hung_up = asyncio.ensure_future(self._hung_up.wait())
        try:
            while not (await asyncio.wait([hung_up], timeout=self._patience_s / 2))[0]:
                await client.flush(self._patience_s)  # type: ignore[arg-type]
        finally:
            hung_up.cancel()

    async def _deliver(self, listener: Listener | None, message: Msg) -> None:
        if listener:
            listener(message.data)
        else:
            self._events.bus_message(message.data, message.reply)


def _write_now(client: Client, subject: str, data: bytes) -> bool:
    """Publish on a clear line without the two task switches that nats-py needs for it."""
    writer = _stream_writer(client)
    clear = writer and not (client.pending_data_size or writer.transport.get_write_buffer_size())
    if not clear or writer.is_closing() or len(data) > client.max_payload:
        return False
    writer.write(pub_cmd(subject, "", data))
    return True


def _stream_writer(client: Client) -> Any:
    """None on a WebSocket."""
    return getattr(client._transport, "_io_writer", None)


async def _discard(client: Client) -> None:
    """End a client for certain. This reaches into nats-py, whose own `close` is not enough.

    It waits for a write buffer that a frozen server never empties. On a socket that was reset it
    raises halfway, and leaves its tasks behind.
    """
    if writer := _stream_writer(client):
        writer.transport.abort()
    client._transport = None
    tasks = [client._reading_task, client._flusher_task, client._ping_interval_task]
    tasks += [subscription._wait_for_msgs_task for subscription in client._subs.values()]
    with contextlib.suppress(Exception):
        await asyncio.wait_for(client.close(), CONNECT_S)
    for task in filter(None, tasks):
        task.cancel()
        task.add_done_callback(lambda ended: ended.cancelled() or ended.exception())


def _explain(error: BaseException) -> str:
    if isinstance(error, nats.errors.SecureConnWantedError):
        return "TLS was asked for, and the server offers only plain text"
    if isinstance(error, asyncio.TimeoutError):
        return "no answer in time"
    if isinstance(error, ConnectionRefusedError):
        return "connection refused"
    if isinstance(error, nats.errors.Error):
        return str(error).removeprefix("nats: ").strip("'")
    return describe(error)
