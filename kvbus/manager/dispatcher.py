"""Takes operators' orders off the bus, runs each once, and answers."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from concurrent import futures
from functools import partial
from typing import Any, NamedTuple

from kvbus import limits
from kvbus.errors import KVBusError, UsageError, describe, hint, printable
from kvbus.messages import arguments, fleet, parts
from kvbus.messages.bus import Bus
from kvbus.messages.codec import Malformed
from kvbus.messages.commands import Abort, CancelRoom, Command, Query, changes_state, name_of
from kvbus.messages.fleet import Answer, Order, Part, RankId
from kvbus.messages.subjects import Subjects
from kvbus.serial_executor import SerialExecutor

log = logging.getLogger("kvbus")

Handler = Callable[[Any, float], object]

# Repeats of an order may still be on their way when its time is up.
_LINGER_S = 5.0


class Terms(NamedTuple):
    """What comes with a command: its deadline, and whether an agent does the engine's part."""

    deadline: float
    agent: bool


Runner = Callable[[Any, Terms], object]


class _Entry(NamedTuple):
    """A kind of command, its handler, and the queue that it runs in."""

    kind: type[Command]
    runner: Runner
    executor: SerialExecutor


class _OrderId(NamedTuple):
    """The same for every repeat of one order."""

    operator: int
    number: int


def call(handler: Handler, command: Command, terms: Terms) -> object:
    """Run a handler, and wait for its future if it returns one."""
    result = handler(command, terms.deadline)
    if not isinstance(result, futures.Future):
        return result
    # Even past the deadline, so that the next command can't overtake this one.
    return result.result()


class CommandDispatcher:
    """Hears orders on the bus's event loop, and runs their handlers on other threads.

    An order is repeated until it is answered, so the answer to each is kept for its repeats.
    A rank has one, and so has a server's agent.

    Args:
        post: Runs a call on that loop, from any thread.
        rejected: Told on that loop of each malformed order.
    """

    def __init__(
        self,
        rank: RankId,
        name: str,
        post: Callable[[Callable[[], None]], object],
        rejected: Callable[[], None] = lambda: None,
    ) -> None:
        self.rename(rank, name)
        self._post = post
        self._rejected = rejected
        self._entries: dict[str, _Entry] = {}
        self._changes = SerialExecutor("commands", limits.WAITING_COMMANDS)
        self._joiner = parts.Joiner()
        self._answers: dict[_OrderId, bytes] = {}

    def rename(self, rank: RankId, name: str) -> None:
        """Answer as this from now on."""
        self._rank, self._name, self._receipt = rank, name, fleet.encode(Answer(rank))

    def connect(self, kind: type[Command], runner: Runner) -> None:
        """From any thread. Each kind of query has its own queue, so a slow one delays no other.

        So have Abort and CancelRoom, which free a drain that waits for a stuck room.
        """
        passes = issubclass(kind, Query) or kind in (Abort, CancelRoom)
        executor = (
            SerialExecutor(name_of(kind), limits.WAITING_COMMANDS) if passes else self._changes
        )
        self._entries[name_of(kind)] = _Entry(kind, runner, executor)

    def listen(self, bus: Bus, subjects: Subjects, on: Iterable[str]) -> None:
        self._bus, self._subjects = bus, subjects
        for subject in on:
            bus.subscribe(subject, self._hear)

    def _hear(self, data: bytes) -> None:
        if not data:  # an operator is finding out whether anybody listens
            return
        try:
            part = fleet.decode(Part, data)
            order_id = _OrderId(part.sender, part.flight)
            if self._rank.incarnation in part.answered:
                return
            if order_id in self._answers:
                if part.index == 0:
                    self._send(order_id, self._answers[order_id])
            elif (whole := self._joiner.add(part)) is not None:
                self._take(order_id, fleet.decode(Order, whole), part.seconds_left)
        except Malformed:
            self._post(self._rejected)

    def _take(self, order_id: _OrderId, order: Order, seconds_left: float) -> None:
        if order.role not in (None, self._rank.role):
            return
        terms = Terms(time.monotonic() + seconds_left, self._rank.role in order.agents)
        try:
            if (entry := self._entries.get(order.command)) is None:
                known = hint(order.command, self._entries.copy())
                raise UsageError(f"there is no handler for {order.command!r}{known}")
            command = arguments.build(entry.kind, order)
            run = partial(self._run, order_id, entry, command, terms)
            if not entry.executor.add(run):
                raise UsageError(
                    f"it has no thread for it, or {limits.WAITING_COMMANDS} are waiting"
                )
        except KVBusError as error:
            self._send(order_id, self._outcome(False, describe(error)))
            return
        self._answers[order_id] = self._receipt
        self._send(order_id, self._receipt)

    def _run(self, order_id: _OrderId, entry: _Entry, command: Command, terms: Terms) -> None:
        name, changes = name_of(entry.kind), changes_state(command)
        try:
            if time.monotonic() > terms.deadline:
                raise KVBusError("its time ran out behind earlier commands, so it was not run")
            if changes and not isinstance(command, CancelRoom):  # a router's, and routine
                log.warning("%s runs an operator's %s", self._name, name)
            answer = self._outcome(True, entry.runner(command, terms))
        except BaseException as error:  # asyncio's cancellation is no Exception
            if not isinstance(error, KVBusError):
                log.error("%s's handler for %s raised", self._name, name, exc_info=error)
            answer = self._outcome(False, describe(error))
        self._post(partial(self._finish, order_id, answer, terms.deadline if changes else None))

    def _finish(self, order_id: _OrderId, answer: bytes, keep_until: float | None) -> None:
        self._send(order_id, answer)
        if keep_until is None:
            del self._answers[order_id]
        else:
            self._answers[order_id] = answer
            keep_s = max(0.0, keep_until - time.monotonic()) + _LINGER_S
            asyncio.get_running_loop().call_later(keep_s, self._answers.pop, order_id)

    def _outcome(self, ok: bool, result: object) -> bytes:
        if isinstance(result, str):
            message = printable(result[: limits.REASON_CHARS])
            return fleet.encode(Answer(self._rank, ok, message))
        answer = fleet.encode(Answer(self._rank, ok, value=result))
        limits.integer("the answer's size in bytes", len(answer), 0, limits.COMMAND_BYTES)
        return answer

    def _send(self, order_id: _OrderId, answer: bytes) -> None:
        subject = self._subjects.operator(order_id.operator)
        incarnation = self._rank.incarnation
        for part in parts.cut(incarnation, order_id.number, answer, self._bus.max_payload):
            self._bus.publish(subject, fleet.encode(part))
