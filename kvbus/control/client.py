"""The operator's end of fleet control."""

from __future__ import annotations

import asyncio
import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Coroutine, Hashable, MutableMapping
from concurrent.futures import Future
from typing import Any, TypeVar, get_args

from kvbus import limits
from kvbus.config.options import seconds
from kvbus.config.settings import BusSettings
from kvbus.control import census, results, steps, timeline, whole_fleet
from kvbus.control.courier import Courier
from kvbus.control.pending_command import Address, PendingCommand
from kvbus.control.results import Result
from kvbus.errors import UsageError
from kvbus.messages import arguments, fleet
from kvbus.messages.commands import CancelRoom, Command, Query, Why, changes_state
from kvbus.messages.fleet import Order
from kvbus.messages.wire import Serves

T = TypeVar("T")

_CANCELS_AT_ONCE = 16  # for one instance; a rank refuses what it has no place for


class Client:
    """Sends commands to instances. It takes KVManager's `nats*` and `cluster` options.

    Any thread may use it. Its commands for one instance go out one at a time, in the order given,
    and identical queries that overlap are sent only once.
    """

    def __init__(self, **options: Any) -> None:
        settings = BusSettings.resolve(options)
        self._courier = Courier(settings)
        self._queries: dict[Hashable, asyncio.Future[Any]] = {}
        self._turns: MutableMapping[str, asyncio.Lock] = weakref.WeakValueDictionary()
        self._cancels: MutableMapping[str, asyncio.Semaphore] = weakref.WeakValueDictionary()
        self._stack = contextlib.AsyncExitStack()
        self._closed = False
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(
            target=self._loop.run_forever, name="kvbus-control", daemon=True
        )
        self._thread.start()
        try:
            self._start(lambda: self._courier.connect(self._stack)).result()
        except BaseException:
            self.close()
            raise

    def send(self, instance: str, command: Command, timeout: float = 30.0) -> Result:
        """Have a server and all its ranks run `command`, and wait at most `timeout` seconds."""
        return self.submit(instance, command, timeout).result()

    def submit(self, instance: str, command: Command, timeout: float = 30.0) -> Future[Result]:
        """`send` without the wait. In a coroutine, pass the future to `asyncio.wrap_future`."""
        order = arguments.order_for(command)
        return self._submit(instance, order, timeout, changes=changes_state(command))

    def send_all(
        self,
        command: Command,
        timeout: float = 30.0,
        *,
        role: Serves | None = None,
    ) -> Result:
        """Have every instance of the cluster, or of one role, run `command`.

        They run it at once, except that `UpdateWeights` rolls through them. `timeout` is for each
        step on each instance. A `LoadLora` or `OpenSession` that fails anywhere is undone.
        """
        return self._submit_all(role, arguments.order_for(command), timeout).result()

    def cancel(self, prefill: str, room: int, timeout: float = 5.0) -> Future[Result]:
        """Free a room's pages on prefill, unless a decode rank has opened it. It does not wait.

        A router calls this for a request that will not reach decode. It passes other commands.
        `prefill` is the instance's own name, not an alias. A burst goes out a few at a time, and
        each one's `timeout` runs from its turn.
        """
        order = arguments.order_for(CancelRoom(limits.integer("room", room, 0, limits.ROOM_ID)))
        to, timeout_s = Address(limits.name("instance", prefill)), seconds("timeout", timeout)

        async def run() -> Result:
            async with self._cancels.setdefault(prefill, asyncio.Semaphore(_CANCELS_AT_ONCE)):
                pending = await self._courier.send(to, order, time.monotonic() + timeout_s)
            return pending.result(self._courier.nobody(prefill))

        return self._start(lambda: self._share((to, room, timeout_s), run))

    def survey(self, query: Query, timeout: float = 1.0) -> Result:
        """Ask every rank of the cluster, and collect answers for `timeout` seconds."""
        return self._survey(query, timeout).result(self._courier.nobody(None))

    def why(self, room: int, timeout: float = 1.0) -> timeline.Timeline:
        """All that the cluster's ranks know of a live or recent room."""
        room = limits.integer("room", room, 0, limits.ROOM_ID)
        return timeline.merge(room, self._survey(Why(room), timeout))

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
        timeout_s, encoded = seconds("timeout", timeout), _encoded(order)

        async def run() -> Result:
            return await steps.run(self._courier, instance, order, time.monotonic() + timeout_s)

        if not changes:
            return self._start(lambda: self._share((instance, encoded, timeout_s), run))

        async def in_turn() -> Result:
            deadline = time.monotonic() + timeout_s
            turn = self._turns.setdefault(instance, asyncio.Lock())
            try:
                await asyncio.wait_for(turn.acquire(), timeout_s)
            except asyncio.TimeoutError:
                return results.merge([], "it was not sent: earlier commands took all of its time")
            try:
                return await steps.run(self._courier, instance, order, deadline)
            finally:
                turn.release()

        return self._start(in_turn)

    def _submit_all(self, role: Any, order: Order, timeout: float) -> Future[Result]:
        if role not in (None, *get_args(Serves)):
            raise UsageError(f"role must be 'prefill', 'decode' or 'both', not {role!r}")
        timeout_s = seconds("timeout", timeout)
        _encoded(order)
        return self._start(lambda: whole_fleet.run(self._courier, role, order, timeout_s))

    def _servers(self, timeout: float) -> census.Servers:
        timeout_s = seconds("timeout", timeout)
        return self._start(lambda: census.servers(self._courier, timeout_s)).result()

    def _survey(self, query: Query, timeout: float) -> PendingCommand:
        if changes_state(query):
            raise UsageError(f"only a Query can go to all ranks, and {query!r} changes state")
        order, timeout_s = arguments.order_for(query), seconds("timeout", timeout)

        async def run() -> PendingCommand:
            return await self._courier.send(Address(None), order, time.monotonic() + timeout_s)

        return self._start(lambda: self._share((None, _encoded(order), timeout_s), run)).result()

    def _start(self, job: Callable[[], Coroutine[Any, Any, T]]) -> Future[T]:
        if self._closed:
            raise UsageError("this control client is closed")
        return asyncio.run_coroutine_threadsafe(job(), self._loop)

    # ---- On its loop ----

    async def _disconnect(self) -> None:
        await self._stack.aclose()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)

    async def _share(self, key: Hashable, ask: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Send a query, or join an identical one that is under way."""
        if key not in self._queries:
            self._queries[key] = asyncio.ensure_future(ask())
            self._queries[key].add_done_callback(lambda _: self._queries.pop(key))
        shared: asyncio.Future[T] = self._queries[key]
        return await asyncio.shield(shared)


def _encoded(order: Order) -> bytes:
    encoded = fleet.encode(order)
    limits.integer("the command's size in bytes", len(encoded), 0, limits.COMMAND_BYTES)
    return encoded
