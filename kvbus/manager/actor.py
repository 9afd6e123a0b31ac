"""One actor a rank: the thread that owns its node, from start to stop."""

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
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import partial
from typing import TypeVar

from kvbus import forks
from kvbus.config.settings import Settings
from kvbus.errors import BusError, ErrorCode, KVBusError, TransferError, describe
from kvbus.layout.pool import KVPool
from kvbus.manager import startup
from kvbus.manager.dispatcher import CommandDispatcher
from kvbus.manager.driver import LiveDriver
from kvbus.manager.gil_yield import Selector
from kvbus.manager.mailbox import TURN_CALLS, Mailbox
from kvbus.manager.recorder import Recorder
from kvbus.manager.reporter import Reporter
from kvbus.manager.snapshot import RankFacts, Snapshot
from kvbus.manager.transports import Transports
from kvbus.manager.troubles import BusListener, Troubles
from kvbus.messages.bus import Bus
from kvbus.messages.fleet import RankId
from kvbus.messages.subjects import Subjects
from kvbus.protocol.node import Node
from kvbus.protocol.pairing import rank_name

log = logging.getLogger("kvbus")

T = TypeVar("T")

# After the drain, each of these gets so long: peers' acknowledgements, link threads, the bus.
PARTING_S = 1.0


class Actor:
    """A thread with an asyncio loop, which alone touches the rank's node.

    It works in turns: run what was posted to its mailbox, hand the node what came over the bus,
    fire its timers, and publish a snapshot. Other threads act on the node through `mailbox` or
    `ask`, and learn about it from `snapshot`.

    `snapshot`, `recorder` and `reporter` exist once `start` has returned.
    """

    snapshot: Snapshot
    recorder: Recorder
    reporter: Reporter
    node: Node  # for calls that run on this thread
    _driver: LiveDriver
    _facts: RankFacts

    def __init__(self, kind: type[Node], instance: str, pool: KVPool, settings: Settings) -> None:
        self.name = rank_name(kind.ROLE, instance, pool.spec.position)
        self.selector = Selector()
        self._loop = asyncio.SelectorEventLoop(forks.private(self.selector))
        for held in vars(self._loop).values():
            if isinstance(held, socket.socket):  # the pair by which the loop wakes itself
                forks.private(held)
        self.mailbox = Mailbox(self._loop, self._turn)
        # Called last, with why it stopped and whether every link thread has.
        self.on_stopped: Callable[[TransferError | None, bool], None] = lambda *_: None
        self.thread = threading.Thread(target=self._run, name="kvbus-actor", daemon=True)
        self._kind = kind
        self._rank = RankId(kind.ROLE, instance, pool.spec.position, secrets.randbits(64))
        self._pool = pool
        self._settings = settings
        self._troubles = Troubles()
        self._listener = BusListener(self.name, self.mailbox, self._troubles)
        self.dispatcher = CommandDispatcher(
            self._rank,
            self.name,
            self.mailbox.post,
            lambda: self._troubles.count("rejected_messages"),
        )
        self._end_error: TransferError | None = None
        self._links_stopped = False
        self._alarm: asyncio.TimerHandle | None = None
        self._alarm_at = math.inf
        self._drain_until = math.inf
        self._leave = asyncio.Event()
        self._started: Future[None] = Future()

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

    def ask(self, call: Callable[[Node], T]) -> T:
        """Run `call` on the actor, and wait for its result. The snapshot then shows its effect."""
        result: Future[T] = Future()

        def run() -> None:
            value = call(self.node)
            self._publish()
            result.set_result(value)

        self.mailbox.post(run)
        while not wait([result], PARTING_S).done:
            if not self.thread.is_alive():
                raise KVBusError(f"{self.name} has stopped")
        return result.result()

    def change_settings(self, settings: Settings) -> None:
        """Take the settings that may change while the rank runs, and wait until they hold."""

        def adopt(node: Node) -> None:
            self._settings = settings
            node.reconfigure(startup.config(self._rank.instance, self._pool, settings))
            self._publish()
            self.reporter.publish()

        self.ask(adopt)

    def stop(self, drain_s: float) -> None:
        self._drain_until = min(self._drain_until, time.monotonic() + drain_s)
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._leave.set)

    def die(self, cause: BaseException) -> None:
        """Stop on a bug, after which the node's state can't be trusted."""
        if self._end_error is None:
            log.critical("%s is stopping on an internal error", self.name, exc_info=cause)
            reason = f"{self.name} stopped on an internal error: {describe(cause)}"
            self._end_error = TransferError(ErrorCode.INTERNAL, reason)
            if self._started.done():  # at once, since another turn may never come
                self.snapshot = self.snapshot._replace(end_error=self._end_error)
        self.stop(0.0)

    # ---- Turns ----

    def _turn(self) -> None:
        node, listener = self.node, self._listener
        try:
            node.timers.now = time.monotonic()
            if listener.reconnected:
                listener.reconnected = False
                node.reconnected()
            self.mailbox.run()
            while listener.arrivals:
                node.receive(*listener.arrivals.popleft())
            node.end_turn()
            self._publish()
            self.recorder.settle()
        except Exception as error:
            self.die(error)
            return
        if self.mailbox:
            self.mailbox.wake()
        if (deadline := node.timers.next_deadline()) < self._alarm_at:
            if self._alarm:
                self._alarm.cancel()
            self._alarm_at = deadline
            self._alarm = self._loop.call_at(deadline, self._on_alarm)

    def _on_alarm(self) -> None:
        self._alarm_at = math.inf
        self._turn()

    def _publish(self) -> None:
        troubles = self._troubles
        self.snapshot = Snapshot(
            self._facts,
            self._settings,
            self.node.summary(),
            self._driver.instances,
            dict(troubles.counters),
            troubles.bus_outage,
            troubles.complaint,
            self._end_error,
            self.node.timers.now,
        )

    # ---- Starting ----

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
            self.mailbox.close()
            _close_loop(self._loop)
            self.on_stopped(self._end_error, self._links_stopped)

    async def _live(self) -> None:
        async with contextlib.AsyncExitStack() as stack:
            bus = await self._start(stack)
            self._listener.started = True
            self._started.set_result(None)

            await self._leave.wait()
            await self._drain()
            self._halt()
            # After an internal error it must look like a rank that has died.
            closed = self._end_error is not None and self._end_error.code == ErrorCode.CLOSED
            self.reporter.publish(last=closed)
            await bus.flush(PARTING_S)
            self.recorder.tracer.finish(PARTING_S)

    async def _start(self, stack: contextlib.AsyncExitStack) -> Bus:
        """Open the transports and the bus, claim the rank's seat, and start the node."""
        settings, rank, pool = self._settings, self._rank, self._pool
        access, subjects = settings.access(), Subjects(settings.cluster)
        context = startup.transport_context(pool, settings, sends=rank.role == "prefill")
        rejected = partial(self.mailbox.post, self._troubles.count, "rejected_connections")

        def complain(text: str) -> None:
            self.mailbox.post(self._troubles.complain, text)

        context = replace(context, on_fatal=self.die, on_stranger=rejected, on_trouble=complain)
        context.devices.bind()  # this thread polls callers' events, and starts the engines
        transports = Transports(settings, context)
        stack.callback(transports.close)

        patience_s = max(settings.peer_timeout / 4, 1.0)
        replies = subjects.replies(rank.incarnation)
        bus = Bus(access, f"kvbus {self.name}", replies, patience_s, self._listener, complain)
        forks.private(bus)
        stack.push_async_callback(bus.close)
        await bus.connect()
        await startup.claim(bus, subjects, rank, self.name)

        names = tuple(transports.names)
        self._facts = RankFacts(
            rank, self.name, names, transports.any_one_sided, transports.unusable
        )
        self._driver = LiveDriver(
            self._facts,
            pool,
            bus,
            transports,
            self.mailbox,
            self._troubles,
            self._publish,
        )
        config = startup.config(rank.instance, pool, settings)
        self.node = self._kind(
            config, rank.incarnation, self._driver, random.Random(), time.monotonic()
        )
        self._publish()
        self.recorder = Recorder(settings.cluster, rank, names)
        self.reporter = Reporter(lambda: self.snapshot, self.recorder, bus, context.host)
        stack.callback(self.reporter.close)
        carrier = asyncio.ensure_future(bus.run())
        carrier.add_done_callback(self._carrier_done)
        stack.callback(carrier.cancel)

        self.mailbox.post(self.node.start, settings.aliases)
        self._turn()
        self.dispatcher.listen(bus, subjects, map(subjects.control, (self._rank.instance, None)))
        self.reporter.publish()
        await bus.flush(PARTING_S)  # any refusal of a subject has arrived after this
        if complaint := self._troubles.complaint:
            raise BusError(complaint.reason)
        return bus

    def _carrier_done(self, carrier: asyncio.Future[None]) -> None:
        if not carrier.cancelled() and (error := carrier.exception()):
            self.die(error)

    # ---- Stopping ----

    async def _drain(self) -> None:
        """Let open rooms finish, fail the rest, and give peers a moment to hear of that."""
        node, post = self.node, self.mailbox.post
        if self._end_error is None:
            closed = TransferError(ErrorCode.CLOSED, f"{self.name} was closed")
            post(node.drain)
            post(lambda: node.fail_rooms(closed, only_without_input=True))
            await self._until(lambda: not node.open_rooms, lambda: self._drain_until)
            self._end_error = self._end_error or closed
        if self._end_error.code == ErrorCode.CLOSED:
            post(node.fail_rooms, self._end_error)
            parting = time.monotonic() + PARTING_S
            await self._until(lambda: node.flushed and not node.open_rooms, lambda: parting)

    async def _until(self, done: Callable[[], bool], deadline: Callable[[], float]) -> None:
        self._catch_up()
        while not done() and time.monotonic() < deadline():
            await asyncio.sleep(0.005)
            self._turn()

    def _catch_up(self) -> None:
        for _ in range(len(self.mailbox) // TURN_CALLS + 1):
            self._turn()

    def _halt(self) -> None:
        """Stop every writer, then let the rooms that waited for them end."""
        self._catch_up()
        try:
            assert self._end_error is not None
            self.node.stop(self._end_error)
        except Exception:
            log.exception("%s could not tell its peers why it stops", self.name)
        self._links_stopped = self._driver.stop_links(PARTING_S)
        self._catch_up()


def _close_loop(loop: asyncio.AbstractEventLoop) -> None:
    for task in (tasks := asyncio.all_tasks(loop)):
        task.cancel()
    if tasks:
        loop.run_until_complete(asyncio.wait(tasks, timeout=PARTING_S))
    loop.close()
