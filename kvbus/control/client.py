"""The operator's end of fleet control."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import threading
import time
import weakref
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from kvbus import limits
from kvbus.config.settings import BusSettings
from kvbus.control import results, timeline
from kvbus.control.flight import Flight
from kvbus.control.results import Result
from kvbus.errors import UsageError
from kvbus.messages import arguments, fleet
from kvbus.messages.codec import Malformed
from kvbus.messages.commands import Command, Query, Why
from kvbus.messages.fleet import Order, Part
from kvbus.messages.station import Station

T = TypeVar("T")


class Client:
    """Sends commands to instances. It takes KVManager's `nats*` and `cluster` options.

    Any thread may use it. Its commands for one instance go out one at a time, in the order given,
    and identical queries that overlap share one flight.
    """

    def __init__(self, **options: Any) -> None:
        settings = BusSettings.resolve(options)
        self._cluster = settings.cluster
        self._station = Station(settings.access(), settings.cluster, "operator")
        self._numbers = itertools.count()
        self._flights: dict[int, Flight] = {}
        self._queries: dict[tuple[str | None, bytes, float], asyncio.Future[Flight]] = {}
        self._turns: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        self._stack = contextlib.AsyncExitStack()
        self._closed = False
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(
            target=self._loop.run_forever, name="kvbus-control", daemon=True
        )
        self._thread.start()
        try:
            self._start(self._connect).result()
        except BaseException:
            self.close()
            raise

    def send(self, instance: str, command: Command, timeout: float = 30.0) -> Result:
        """Have every rank of `instance` run `command`, and wait at most `timeout` seconds."""
        return self.submit(instance, command, timeout).result()

    def submit(self, instance: str, command: Command, timeout: float = 30.0) -> Future[Result]:
        """`send` without the wait. In a coroutine, pass the future to `asyncio.wrap_future`."""
        order = arguments.order_for(command)
        return self._submit(instance, order, timeout, changes=not isinstance(command, Query))

    def survey(self, query: Query, timeout: float = 1.0) -> Result:
        """Ask every rank of the cluster, and collect answers for `timeout` seconds."""
        nobody = f"no rank of cluster {self._cluster!r} answered"
        return results.merge(self._survey(query, timeout).answers.values(), nobody)

    def why(self, room: int, timeout: float = 1.0) -> timeline.Timeline:
        """All that the cluster's ranks know of a live or recent room."""
        room = limits.integer("room", room, 0, limits.ROOM_ID)
        return timeline.weave(room, self._survey(Why(room), timeout))

    def close(self) -> None:
        """Commands still under way are cancelled here, though ranks may go on to run them."""
        if not self._closed:
            leaving = self._start(self._disconnect)
            self._closed = True
            leaving.result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _submit(
        self, instance: str, order: Order, timeout: float, *, changes: bool
    ) -> Future[Result]:
        limits.name("instance", instance)
        timeout_s, encoded = limits.seconds("timeout", timeout), fleet.encode(order)
        limits.integer("the command's size in bytes", len(encoded), 0, limits.COMMAND_BYTES)
        nobody = f"no rank of an instance {instance!r} answered in cluster {self._cluster!r}"

        async def run() -> Result:
            if not changes:
                flight = await self._share(instance, encoded, timeout_s)
                return results.merge(flight.answers.values(), nobody)
            deadline = time.monotonic() + timeout_s
            turn = self._turns.setdefault(instance, asyncio.Lock())
            try:
                await asyncio.wait_for(turn.acquire(), timeout_s)
            except asyncio.TimeoutError:
                return results.merge([], "it was not sent: earlier commands took all of its time")
            try:
                flight = await self._fly(instance, encoded, deadline)
            finally:
                turn.release()
            return results.merge(flight.answers.values(), nobody)

        return self._start(run)

    def _survey(self, query: Query, timeout: float) -> Flight:
        if not isinstance(query, Query):
            raise UsageError(f"only a Query can go to all ranks, and {query!r} is none")
        encoded = fleet.encode(arguments.order_for(query))
        timeout_s = limits.seconds("timeout", timeout)
        return self._start(lambda: self._share(None, encoded, timeout_s)).result()

    def _start(self, job: Callable[[], Coroutine[Any, Any, T]]) -> Future[T]:
        if self._closed:
            raise UsageError("this control client is closed")
        return asyncio.run_coroutine_threadsafe(job(), self._loop)

    # ---- On its loop ----

    async def _connect(self) -> None:
        station = await self._stack.enter_async_context(self._station)
        station.bus.subscribe(station.subjects.operator(station.id), self._hear)
        await station.settle()

    async def _disconnect(self) -> None:
        await self._stack.aclose()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)

    async def _share(self, instance: str | None, order: bytes, timeout_s: float) -> Flight:
        key = instance, order, timeout_s
        if key not in self._queries:
            flight = self._fly(instance, order, time.monotonic() + timeout_s)
            self._queries[key] = asyncio.ensure_future(flight)
            self._queries[key].add_done_callback(lambda _: self._queries.pop(key))
        return await asyncio.shield(self._queries[key])

    async def _fly(self, instance: str | None, order: bytes, deadline: float) -> Flight:
        number = next(self._numbers)
        flight = self._flights[number] = Flight(self._station, number, instance)
        try:
            await flight.fly(order, deadline)
        finally:
            del self._flights[number]
        return flight

    def _hear(self, data: bytes) -> None:
        with contextlib.suppress(Malformed):
            part = fleet.decode(Part, data)
            if flight := self._flights.get(part.flight):
                flight.hear(part)
