"""One actor a rank: a thread whose asyncio loop owns the node, and a mailbox for everyone else."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
import random
import secrets
import socket
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import replace
from typing import Any, TypeVar

from kvbus.config.settings import Settings
from kvbus.errors import BusError, ErrorCode, KVBusError, TransferError, describe, printable
from kvbus.layout.pool import KVPool
from kvbus.manager import startup
from kvbus.manager.dispatcher import CommandDispatcher
from kvbus.manager.driver import LiveDriver
from kvbus.manager.gil_yield import Selector
from kvbus.manager.health import Vitals
from kvbus.manager.recorder import Recorder
from kvbus.manager.reporter import Reporter
from kvbus.manager.transports import Transports
from kvbus.messages.bus import Bus
from kvbus.messages.fleet import RankId
from kvbus.messages.subjects import Subjects
from kvbus.protocol.node import Node
from kvbus.protocol.pairing import rank_name
from kvbus.transport import copy

log = logging.getLogger("kvbus")

T = TypeVar("T")

# After the drain, each of these gets so long: peers' acknowledgements, link threads, the bus.
PARTING_S = 1.0

# So that a burst of calls can't hold up heartbeats.
TURN_EVENTS = 1024


class Actor:
    node: Node
    driver: LiveDriver
    recorder: Recorder
    reporter: Reporter

    def __init__(self, kind: type[Node], instance: str, pool: KVPool, settings: Settings) -> None:
        self.name = rank_name(kind.ROLE, instance, pool.spec.position)
        self.rank = RankId(kind.ROLE, instance, pool.spec.position, secrets.randbits(64))
        self.settings = settings
        self.vitals = Vitals(self)
        self.dispatcher = CommandDispatcher(self)
        self.bus_trouble: str | None = None
        self.complaint: tuple[str, float] | None = None  # a passing trouble, and when it was seen
        self.counters: Counter[str] = Counter()
        self.end_error: TransferError | None = None  # set once it is going down
        self.links_stopped = False
        self.on_stopped: Callable[[], None] = lambda: None
        self._kind = kind
        self._instance = instance
        self._pool = pool
        self._mailbox: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._arrivals: deque[tuple[bytes, str]] = deque()  # these never queue behind a burst
        self._woken = True  # until there is a node to take turns with
        self._alarm: asyncio.TimerHandle | None = None
        self._alarm_at = math.inf
        self._drain_until = math.inf
        self.selector = Selector()
        self._loop = asyncio.SelectorEventLoop(self.selector)
        self._bell, self._chime = socket.socketpair()
        self._loop.add_reader(self._chime, self._answer_bell)
        self._leave = asyncio.Event()
        self._started: Future[None] = Future()
        self.thread = threading.Thread(target=self._run, name="kvbus-actor", daemon=True)

    # ---- From any thread ----

    def start(self) -> None:
        """Return once the rank is on the bus, or raise why it can't be."""
        self.thread.start()
        try:
            self._started.result()
        except BaseException:
            self.stop(0.0)
            self.thread.join(4 * PARTING_S)
            raise

    def post(self, call: Callable[..., object], *args: Any) -> None:
        """Run `call` on the actor. Takes no lock, so finalizers may use it."""
        self._mailbox.append((call, args))
        if not self._woken:
            self._woken = True
            with contextlib.suppress(OSError, ValueError):  # the loop has closed
                copy.nudge(self._bell)
        elif self._loop.is_closed():
            self._mailbox.clear()

    def ask(self, call: Callable[..., T], *args: Any) -> T:
        """Run `call` on the actor, and wait for its result."""
        result: Future[T] = Future()
        self.post(lambda: result.set_result(call(*args)))
        while not wait([result], PARTING_S).done:
            if not self.thread.is_alive():
                raise KVBusError(f"{self.name} has stopped")
        return result.result()

    def stop(self, drain_s: float) -> None:
        self._drain_until = min(self._drain_until, time.monotonic() + drain_s)
        self._call_soon(self._leave.set)

    def die(self, cause: BaseException) -> None:
        if self.end_error is None:
            log.critical("%s is stopping on an internal error", self.name, exc_info=cause)
            reason = f"{self.name} stopped on an internal error: {describe(cause)}"
            self.end_error = TransferError(ErrorCode.INTERNAL, reason)
        self.stop(0.0)

    def complain(self, trouble: str) -> None:
        self.complaint = trouble, time.monotonic()

    def _stranger(self) -> None:
        self.post(self.counters.update, ["rejected_connections"])

    def _call_soon(self, call: Callable[[], object]) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(call)

    # ---- From the bus ----

    def bus_message(self, data: bytes, reply_to: str) -> None:
        self._arrivals.append((data, reply_to))
        self._wake()

    def bus_lost(self, reason: str) -> None:
        self.bus_trouble = f"NATS is unreachable: {printable(reason)}"
        log.warning("%s: %s", self.name, self.bus_trouble)

    def bus_back(self) -> None:
        self.bus_trouble = None
        log.warning("%s: NATS is back", self.name)
        self.post(self.node.reconnected)

    def bus_denied(self, reason: str) -> None:
        trouble = f"NATS refused {self.name}: {printable(reason)}"
        if self._started.done() and trouble != (self.complaint or ("",))[0]:
            log.error("%s", trouble)
        self.complain(trouble)

    def bus_dropped(self) -> None:
        self.counters["dropped_messages"] += 1

    # ---- On the actor's thread ----

    def adopt(self, settings: Settings) -> None:
        """Take the settings that may change while the rank runs."""
        self.settings = settings
        self.node.config = startup.config(self._instance, self._pool, settings, self._max_payload)
        self.reporter.report()

    def _answer_bell(self) -> None:
        self._chime.recv(64)
        self._turn()

    def _wake(self) -> None:
        if not self._woken:
            self._woken = True
            self._loop.call_soon(self._turn)

    def _turn(self) -> None:
        self._woken = False
        node = self.node
        try:
            node.timers.now = time.monotonic()
            for _ in range(min(len(self._mailbox), TURN_EVENTS)):
                call, args = self._mailbox.popleft()
                call(*args)
            while self._arrivals:
                node.receive(*self._arrivals.popleft())
            node.end_turn()
            self.recorder.settle()
        except Exception as error:
            self.die(error)
            return
        if self._mailbox:
            self._wake()
        if (deadline := node.timers.next_deadline()) < self._alarm_at:
            if self._alarm:
                self._alarm.cancel()
            self._alarm_at = deadline
            self._alarm = self._loop.call_at(deadline, self._ring)

    def _ring(self) -> None:
        self._alarm_at = math.inf
        self._turn()

    def _run(self) -> None:
        try:
            self._loop.run_until_complete(self._live())
        except BaseException as error:
            if self._started.done():
                self.die(error)
                self._halt()
            else:
                self._started.set_exception(error)
        finally:
            self._woken = True
            self._loop.remove_reader(self._chime)
            self._bell.close()
            self._chime.close()
            _close_loop(self._loop)
            self._mailbox.clear()
            self.on_stopped()

    async def _live(self) -> None:
        settings, incarnation = self.settings, self.rank.incarnation
        access, subjects = settings.access(), Subjects(settings.cluster)
        context = startup.transport_context(
            self._pool, settings, sends=self._kind.ROLE == "prefill"
        )
        context = replace(context, on_fatal=self.die, on_stranger=self._stranger)
        context.devices.bind()  # this thread polls callers' events, and starts the engines
        patience_s = max(settings.peer_timeout / 4, 1.0)
        bus = Bus(access, f"kvbus {self.name}", subjects.replies(incarnation), patience_s, self)
        async with contextlib.AsyncExitStack() as stack:
            transports = Transports(settings, context)
            stack.callback(transports.close)
            stack.push_async_callback(bus.close)
            await bus.connect()
            seat = subjects.seat(self._kind.ROLE, self._instance, self._pool.spec.position)
            await startup.claim(bus, seat, incarnation, self.name)

            self.driver = LiveDriver(
                self.name,
                incarnation,
                self._pool,
                bus,
                transports,
                self.post,
                self.complain,
                self.die,
            )
            self.recorder = Recorder(settings.cluster, self.rank, transports.names)
            self._max_payload = bus.max_payload
            config = startup.config(self._instance, self._pool, settings, self._max_payload)
            self.node = self._kind(
                config, incarnation, self.driver, random.Random(), time.monotonic()
            )
            self.reporter = Reporter(self, bus, context.host)
            stack.callback(self.reporter.close)
            carrier = asyncio.ensure_future(bus.run())
            carrier.add_done_callback(self._carrier_done)
            stack.callback(carrier.cancel)
            await self._join(bus)

            await self._leave.wait()
            await self._drain()
            self._halt()
            # After an internal error it must look like a rank that has died.
            closed = self.end_error is not None and self.end_error.code == ErrorCode.CLOSED
            self.reporter.report(last=closed)
            await bus.flush(PARTING_S)
            self.recorder.tracer.finish(PARTING_S)

    async def _join(self, bus: Bus) -> None:
        self.post(self.node.start, self.settings.aliases)
        self._turn()
        self.dispatcher.listen(bus)
        self.reporter.report()
        await bus.flush(PARTING_S)  # any refusal of a subject has arrived after this
        if self.complaint:
            raise BusError(self.complaint[0])
        self._started.set_result(None)

    def _carrier_done(self, carrier: asyncio.Future[None]) -> None:
        if not carrier.cancelled() and (error := carrier.exception()):
            self.die(error)

    async def _drain(self) -> None:
        node = self.node
        if self.end_error is None:
            closed = TransferError(ErrorCode.CLOSED, f"{self.name} was closed")
            self.post(node.drain)
            self.post(lambda: node.fail_rooms(closed, only_without_input=True))
            await self._until(lambda: not node.open_rooms, lambda: self._drain_until)
            self.end_error = self.end_error or closed
        if self.end_error.code == ErrorCode.CLOSED:
            self.post(node.fail_rooms, self.end_error)
            parting = time.monotonic() + PARTING_S
            await self._until(lambda: node.flushed and not node.open_rooms, lambda: parting)

    async def _until(self, done: Callable[[], bool], deadline: Callable[[], float]) -> None:
        self._catch_up()
        while not done() and time.monotonic() < deadline():
            await asyncio.sleep(0.005)
            self._turn()

    def _catch_up(self) -> None:
        for _ in range(len(self._mailbox) // TURN_EVENTS + 1):
            self._turn()

    def _halt(self) -> None:
        """Stop every writer, then let the rooms that waited for them end."""
        self._catch_up()
        try:
            assert self.end_error is not None
            self.node.stop(self.end_error)
        except Exception:
            log.exception("%s could not tell its peers why it stops", self.name)
        self.links_stopped = self.driver.stop_links(PARTING_S)
        self._catch_up()


def _close_loop(loop: asyncio.AbstractEventLoop) -> None:
    for task in (tasks := asyncio.all_tasks(loop)):
        task.cancel()
    if tasks:
        loop.run_until_complete(asyncio.wait(tasks, timeout=PARTING_S))
    loop.close()
