"""Takes operators' orders off the bus, runs each once, and answers."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent import futures
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from kvbus import limits
from kvbus.errands import Errands
from kvbus.errors import KVBusError, UsageError, describe, hint, printable
from kvbus.messages import arguments, fleet, parts
from kvbus.messages.bus import Bus
from kvbus.messages.codec import Malformed
from kvbus.messages.commands import Abort, Command, Query, name_of
from kvbus.messages.fleet import Answer, Order, Part

if TYPE_CHECKING:
    from kvbus.manager.actor import Actor

log = logging.getLogger("kvbus")

Handler = Callable[[Any, float], object]

# Repeats of an order may still be on their way when its time is up.
_LINGER_S = 5.0


class _Line(NamedTuple):
    kind: type[Command]
    handler: Handler
    errands: Errands


class _Flight(NamedTuple):
    operator: int
    number: int


def call(handler: Handler, command: Command, deadline: float) -> object:
    """Run a handler, and wait for its future if it returns one."""
    result = handler(command, deadline)
    if not isinstance(result, futures.Future):
        return result
    # Even past the deadline, so that the next command can't overtake this one.
    return result.result()


class Switchboard:
    def __init__(self, actor: Actor) -> None:
        self._actor = actor
        self._lines: dict[str, _Line] = {}
        self._changes = Errands("commands", limits.WAITING_COMMANDS)
        self._joiner = parts.Joiner()
        self._answers: dict[_Flight, bytes] = {}

    def connect(self, kind: type[Command], handler: Handler) -> None:
        """From any thread. Each kind of query has its own queue, so a slow one delays no other.

        So has Abort, which is what frees a drain that waits for a stuck room.
        """
        passes = issubclass(kind, Query) or kind is Abort
        errands = Errands(name_of(kind), limits.WAITING_COMMANDS) if passes else self._changes
        self._lines[name_of(kind)] = _Line(kind, handler, errands)

    def listen(self, bus: Bus) -> None:
        self._bus, self._max_payload = bus, bus.max_payload
        self._receipt = fleet.encode(Answer(self._actor.rank))
        for instance in (self._actor.rank.instance, None):
            bus.subscribe(self._actor.node.subjects.control(instance), self._hear)

    def _hear(self, data: bytes) -> None:
        if not data:  # an operator is finding out whether anybody listens
            return
        try:
            part = fleet.decode(Part, data)
            flight = _Flight(part.sender, part.flight)
            if self._actor.rank.incarnation in part.answered:
                return
            if flight in self._answers:
                if part.index == 0:
                    self._send(flight, self._answers[flight])
            elif (whole := self._joiner.add(part)) is not None:
                self._take(flight, fleet.decode(Order, whole), part.seconds_left)
        except Malformed:
            self._actor.counters["rejected_messages"] += 1

    def _take(self, flight: _Flight, order: Order, seconds_left: float) -> None:
        try:
            if (line := self._lines.get(order.command)) is None:
                known = hint(order.command, self._lines.copy())
                raise UsageError(f"there is no handler for {order.command!r}{known}")
            command = arguments.build(line.kind, order)
            run = partial(self._run, flight, line, command, time.monotonic() + seconds_left)
            if not line.errands.add(run):
                raise UsageError(
                    f"it has no thread for it, or {limits.WAITING_COMMANDS} are waiting"
                )
        except KVBusError as error:
            self._send(flight, self._outcome(False, describe(error)))
            return
        self._answers[flight] = self._receipt
        self._send(flight, self._receipt)

    def _run(self, flight: _Flight, line: _Line, command: Command, deadline: float) -> None:
        name, changes = name_of(line.kind), not isinstance(command, Query)
        try:
            if time.monotonic() > deadline:
                raise KVBusError("its time ran out behind earlier commands, so it was not run")
            if changes:
                log.warning("%s runs an operator's %s", self._actor.name, name)
            answer = self._outcome(True, call(line.handler, command, deadline))
        except BaseException as error:  # asyncio's cancellation is no Exception
            if not isinstance(error, KVBusError):
                log.error("%s's handler for %s raised", self._actor.name, name, exc_info=error)
            answer = self._outcome(False, describe(error))
        self._actor.post(self._finish, flight, answer, deadline if changes else None)

    def _finish(self, flight: _Flight, answer: bytes, keep_until: float | None) -> None:
        self._send(flight, answer)
        if keep_until is None:
            del self._answers[flight]
        else:
            self._answers[flight] = answer
            keep_s = max(0.0, keep_until - time.monotonic()) + _LINGER_S
            asyncio.get_running_loop().call_later(keep_s, self._answers.pop, flight)

    def _outcome(self, ok: bool, result: object) -> bytes:
        if isinstance(result, str):
            message = printable(result[: limits.REASON_CHARS])
            return fleet.encode(Answer(self._actor.rank, ok, message))
        answer = fleet.encode(Answer(self._actor.rank, ok, value=result))
        limits.integer("the answer's size in bytes", len(answer), 0, limits.COMMAND_BYTES)
        return answer

    def _send(self, flight: _Flight, answer: bytes) -> None:
        subject = self._actor.node.subjects.operator(flight.operator)
        incarnation = self._actor.rank.incarnation
        for part in parts.cut(incarnation, flight.number, answer, self._max_payload):
            self._bus.publish(subject, fleet.encode(part))
