"""One actor a rank: the thread that owns its nodes, from start to stop."""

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
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from msgspec import structs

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
from kvbus.manager.subscriptions import Subscriptions
from kvbus.manager.transports import Transports
from kvbus.manager.troubles import BusListener, Troubles
from kvbus.messages.bus import Bus
from kvbus.messages.fleet import RankId
from kvbus.messages.subjects import Subjects
from kvbus.messages.wire import Role, Serves, sides
from kvbus.protocol.decode import DecodeNode
from kvbus.protocol.node import Node
from kvbus.protocol.pairing import rank_name
from kvbus.protocol.ports import Config
from kvbus.protocol.prefill import PrefillNode

log = logging.getLogger("kvbus")

T = TypeVar("T")

# After the drain, each of these gets so long: peers' acknowledgements, link threads, the bus.
PARTING_S = 1.0


class Actor:
    """A thread with an asyncio loop, which alone touches the rank's nodes: one for each side.

    It works in turns: run what was posted to its mailbox, hand the nodes what came over the bus,
    fire their timers, and publish a snapshot. Other threads act on the nodes through `mailbox` or
    `ask`, and learn about them from `snapshot`.

    `snapshot`, `recorder` and `reporter` exist once `start` has returned.
    """

    snapshot: Snapshot
    recorder: Recorder
    reporter: Reporter
    _facts: RankFacts
    _subscriptions: Subscriptions

    def __init__(
        self, role: Serves, serves: Serves, instance: str, pool: KVPool, settings: Settings
    ) -> None:
        self.name = rank_name(serves, instance, pool.spec.position)
        self.nodes: dict[Role, Node] = {}  # for calls that run on this thread
        self._drivers: dict[Role, LiveDriver] = {}
        self._by_incarnation: dict[int, Node] = {}
        self.selector = Selector()
        self._loop = asyncio.SelectorEventLoop(forks.private(self.selector))
        for held in vars(self._loop).values():
            if isinstance(held, socket.socket):  # the pair by which the loop wakes itself
                forks.private(held)
        self.mailbox = Mailbox(self._loop, self._turn)
        self.on_renamed: Callable[[str], None] = lambda name: None
        # Called last, with why it stopped and whether every link thread has.
        self.on_stopped: Callable[[TransferError | None, bool], None] = lambda *_: None
        self.thread = threading.Thread(target=self._run, name="kvbus-actor", daemon=True)
        self._role, self._started_as = role, serves
        self._rank = RankId(serves, instance, pool.spec.position, secrets.randbits(64))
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

    @property
    def viewer(self) -> Node:
        """The node that looks other instances up."""
        return self.nodes.get("decode") or self.nodes["prefill"]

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

    def ask(self, call: Callable[[Node], T]) -> list[T]:
        """Run `call` on each node, and wait for the results. The snapshot then shows its effect."""
        result: Future[list[T]] = Future()

        def run() -> None:
            values = [call(node) for node in self.nodes.values()]
            self._publish()
            result.set_result(values)

        self.mailbox.post(run)
        return self._result_of(result)

    def change_settings(self, settings: Settings) -> None:
        """Take the settings that may change while the rank runs, and wait until they hold."""

        async def adopt() -> None:
            self._settings = settings
            self._reconfigure()

        self._await(adopt())

    def serve_as(self, serves: Serves) -> None:
        """For a rank of both sides: take this role's seats, or raise if another holds one."""

        async def switch() -> None:
            await self._claim(set(sides(serves)) - set(sides(self._rank.role)))
            self.reporter.leave_role()
            self._rank = structs.replace(self._rank, role=serves)
            self.name = rank_name(serves, self._rank.instance, self._rank.position)
            self._facts = self._facts._replace(id=self._rank, name=self.name)
            for driver in self._drivers.values():
                driver.name = self.name
            self.dispatcher.rename(self._rank, self.name)
            self.on_renamed(self.name)
            self.recorder.serve_as(self._rank)
            self._reconfigure()
            await self._subscriptions.bus.flush(PARTING_S)  # so that a roll call finds the seats

        self._await(switch())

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

    def _await(self, job: Coroutine[Any, Any, None]) -> None:
        try:
            result = asyncio.run_coroutine_threadsafe(job, self._loop)
        except RuntimeError:  # the loop has closed
            job.close()
            result = Future()
        self._result_of(result)

    def _result_of(self, result: Future[T]) -> T:
        while not wait([result], PARTING_S).done:
            if not self.thread.is_alive():
                raise KVBusError(f"{self.name} has stopped")
        return result.result()

    # ---- Turns ----

    def _turn(self) -> None:
        nodes, listener, now = self.nodes.values(), self._listener, time.monotonic()
        try:
            for node in nodes:
                node.timers.now = now
                if listener.reconnected:
                    node.reconnected()
            if listener.reconnected:
                listener.reconnected = False
                self._troubles.count("bus_reconnects")
            self.mailbox.run()
            while listener.arrivals:
                subject, data, reply_to = listener.arrivals.popleft()
                for incarnation in self._subscriptions.of(subject):
                    self._by_incarnation[incarnation].receive(data, reply_to)
            deadline = math.inf
            for node in nodes:
                node.end_turn()
                deadline = min(deadline, node.timers.next_deadline())
            self._publish()
            self.recorder.settle()
        except Exception as error:
            self.die(error)
            return
        if self.mailbox:
            self.mailbox.wake()
        if deadline < self._alarm_at:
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
            {side: node.summary() for side, node in self.nodes.items()},
            self._drivers[self.viewer.ROLE].instances,
            dict(troubles.counters),
            troubles.bus_outage,
            troubles.complaint,
            self._end_error,
            self.viewer.timers.now,
        )

    def _config(self) -> Config:
        config = startup.config(self._rank.instance, self._pool, self._settings)
        if self._role == "both":
            return replace(config, serves=self._rank.role, started_as=self._started_as)
        return config

    def _reconfigure(self) -> None:
        for node in self.nodes.values():
            self.mailbox.post(node.reconfigure, self._config())
        self._catch_up()
        self.reporter.publish()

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
        """Open the transports and the bus, claim the rank's seat, and start the nodes."""
        settings, rank, pool = self._settings, self._rank, self._pool
        access, subjects = settings.access(), Subjects(settings.cluster)
        context = startup.transport_context(pool, settings, sends=self._role != "decode")
        if self._role == "both":
            port = settings.decode_port if rank.role == "decode" else settings.port
            context = replace(context, both_ways=True, port=port)
        rejected = partial(self.mailbox.post, self._troubles.count, "rejected_connections")

        def complain(text: str) -> None:
            self.mailbox.post(self._troubles.complain, text)

        context = replace(context, on_fatal=self.die, on_stranger=rejected, on_trouble=complain)
        context.devices.bind()  # this thread polls callers' events, and starts the engines
        transports = Transports(settings, context)
        stack.callback(transports.close)
        of_side = dict.fromkeys(sides(self._role), transports)
        if self._role == "both":
            of_side["decode"] = transports.reversed()
            stack.callback(of_side["decode"].close)

        patience_s = max(settings.peer_timeout / 4, 1.0)
        replies = subjects.replies(rank.incarnation)
        bus = Bus(access, f"kvbus {self.name}", replies, patience_s, self._listener, complain)
        forks.private(bus)
        stack.push_async_callback(bus.close)
        await bus.connect()
        self._subscriptions = Subscriptions(bus)
        await self._claim(sides(rank.role))

        for side in dict.fromkeys((*sides(rank.role), *of_side)):
            self._add_node(side, of_side[side])
        names = tuple(transports.names)
        incarnations = {side: node.incarnation for side, node in self.nodes.items()}
        self._facts = RankFacts(
            rank, self.name, names, transports.any_one_sided, transports.unusable, incarnations
        )
        self._publish()
        self.recorder = Recorder(settings.cluster, self._role, rank, names)
        self.reporter = Reporter(lambda: self.snapshot, self.recorder, bus, context.host)
        stack.callback(self.reporter.close)
        carrier = asyncio.ensure_future(bus.run())
        carrier.add_done_callback(self._carrier_done)
        stack.callback(carrier.cancel)

        for node in self.nodes.values():
            self.mailbox.post(node.start, settings.aliases)
        self._turn()
        self.dispatcher.listen(bus, subjects, map(subjects.control, (self._rank.instance, None)))
        self.reporter.publish()
        await bus.flush(PARTING_S)  # any refusal of a subject has arrived after this
        if complaint := self._troubles.complaint:
            raise BusError(complaint.reason)
        return bus

    async def _claim(self, roles: Iterable[Role]) -> None:
        subjects = Subjects(self._settings.cluster)
        for role in roles:
            await startup.claim(self._subscriptions.bus, subjects, self._rank, role)

    def _add_node(self, side: Role, transports: Transports) -> None:
        incarnation = secrets.randbits(64) if self.nodes else self._rank.incarnation
        driver = self._drivers[side] = LiveDriver(
            *(self.name, incarnation, self._pool, self._subscriptions, transports),
            *(self.mailbox, self._troubles, self._publish),
        )
        kind = PrefillNode if side == "prefill" else DecodeNode
        node = kind(self._config(), incarnation, driver, random.Random(), time.monotonic())
        self.nodes[side] = self._by_incarnation[incarnation] = node

    def _carrier_done(self, carrier: asyncio.Future[None]) -> None:
        if not carrier.cancelled() and (error := carrier.exception()):
            self.die(error)

    # ---- Stopping ----

    async def _drain(self) -> None:
        """Let open rooms finish, fail the rest, and give peers a moment to hear of that."""
        nodes, post = self.nodes.values(), self.mailbox.post
        if self._end_error is None:
            closed = TransferError(ErrorCode.CLOSED, f"{self.name} was closed")
            for node in nodes:
                post(node.drain)
                post(partial(node.fail_rooms, closed, only_without_input=True))
            await self._until(lambda node: not node.open_rooms, lambda: self._drain_until)
            self._end_error = self._end_error or closed
        if self._end_error.code == ErrorCode.CLOSED:
            for node in nodes:
                post(node.fail_rooms, self._end_error)
            parting = time.monotonic() + PARTING_S
            await self._until(lambda node: node.flushed and not node.open_rooms, lambda: parting)

    async def _until(self, done: Callable[[Node], bool], deadline: Callable[[], float]) -> None:
        self._catch_up()
        while not all(map(done, self.nodes.values())) and time.monotonic() < deadline():
            await asyncio.sleep(0.005)
            self._turn()

    def _catch_up(self) -> None:
        for _ in range(len(self.mailbox) // TURN_CALLS + 1):
            self._turn()

    def _halt(self) -> None:
        """Stop every writer, then let the rooms that waited for them end."""
        self._catch_up()
        assert self._end_error is not None
        for node in self.nodes.values():
            try:
                node.stop(self._end_error)
            except Exception:
                log.exception("%s could not tell its peers why it stops", self.name)
        stopped = [each.stop_links(PARTING_S / len(self.nodes)) for each in self._drivers.values()]
        self._links_stopped = all(stopped)
        self._catch_up()


def _close_loop(loop: asyncio.AbstractEventLoop) -> None:
    for task in (tasks := asyncio.all_tasks(loop)):
        task.cancel()
    if tasks:
        loop.run_until_complete(asyncio.wait(tasks, timeout=PARTING_S))
    loop.close()
