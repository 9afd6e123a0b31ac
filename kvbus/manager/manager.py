"""KVManager: one rank of an instance."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from kvbus import forks, limits
from kvbus.errors import ErrorCode, TransferError
from kvbus.layout.pool import KVPool
from kvbus.manager import exits, health
from kvbus.manager.actor import PARTING_S, Actor
from kvbus.manager.base_manager import DEFAULT_REGISTRY, BaseManager, Health
from kvbus.manager.builtin_commands import BuiltinCommands
from kvbus.manager.dispatcher import Handler
from kvbus.manager.gil_yield import GilYield
from kvbus.manager.handles import KVReceiver, KVSender
from kvbus.manager.room_status import R, RoomStatus
from kvbus.manager.room_table import RoomTable
from kvbus.messages.commands import Command
from kvbus.messages.wire import Serves
from kvbus.observability import tracing
from kvbus.protocol.decode import DecodeNode
from kvbus.protocol.pairing import BEATS_PER_TIMEOUT
from kvbus.protocol.ports import InstanceInfo
from kvbus.protocol.prefill import PrefillNode
from kvbus.protocol.receiver import ReceiverRoom
from kvbus.protocol.room import Request
from kvbus.protocol.states import KVPoll

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

log = logging.getLogger("kvbus")

# Pools that a peer may still write to. Freeing one would hand its memory to someone else.
_never_freed: list[KVPool] = []


class KVManager(BaseManager):
    """One rank of an instance. Role "prefill" sends, "decode" receives, and "both" does either.

    The constructor connects to NATS, and raises BusError if it can't. After that only `close`
    and a handle's `wait` ever block. Options are listed in docs/settings.md.
    """

    _table: _LiveRoomTable

    def __init__(
        self, role: Serves, name: str, pool: KVPool, *, serves: Serves | None = None, **options: Any
    ) -> None:
        super().__init__(role, name, pool, serves=serves, **options)
        self._actor = Actor(role, self._serves, name, pool, self._settings)
        self._table = _LiveRoomTable(self._actor, pool, lend_gil=self._settings.lend_gil)
        self._commands = BuiltinCommands(self, self._actor)
        self._actor.start()
        exits.watch(self._actor)

    @property
    def serves(self) -> Serves:
        return self._actor.snapshot.rank.id.role

    @property
    def settings(self) -> Mapping[str, Any]:
        return {**self._actor.snapshot.settings.shown(), "weights_version": self.weights_version}

    @property
    def max_fence_s(self) -> float:
        if not self._actor.snapshot.rank.one_sided:
            return 0.0
        silence_s = self._settings.peer_timeout * (1 + 1 / BEATS_PER_TIMEOUT)
        return silence_s + (self._settings.fence_timeout or math.inf)

    def lookup(self, name: str) -> InstanceInfo | None:
        self._table.post(self._actor.viewer.look_up, limits.name("name", name))
        return self._actor.snapshot.instances.get(name)

    def drain(self) -> None:
        for node in self._actor.nodes.values():
            self._table.post(node.drain)

    def health(self) -> Health:
        self._table.check_not_forked()
        return health.health(self._actor.snapshot, len(self._table.unfinished))

    def join_registry(self, registry: CollectorRegistry = DEFAULT_REGISTRY) -> None:
        self._actor.reporter.join(None if registry is DEFAULT_REGISTRY else registry)

    def close(self, timeout: float | None = None) -> list[int]:
        if self._table.forked:  # so that a child can leave the parent's `with` block
            return []
        drain_s = self._actor.snapshot.settings.drain_timeout if timeout is None else timeout
        drain_s = drain_s and limits.seconds("timeout", drain_s)
        self._closed = True
        self._commands.close()
        self._actor.stop(drain_s)
        self._actor.thread.join(drain_s + 6 * PARTING_S)
        exits.unwatch(self._actor)
        return sorted(status.room_id for status in self._table.unfinished.copy())

    def _open_sender(self, request: Request) -> KVSender:
        sender, status = self._table.open(KVSender, request)
        node = self._actor.nodes["prefill"]
        assert isinstance(node, PrefillNode)
        self._table.start(status, lambda: node.open(request, status))
        return sender

    def _open_receiver(self, request: Request, prefill: str, dp: int | None) -> KVReceiver:
        receiver, status = self._table.open(KVReceiver, request)
        node = self._actor.nodes["decode"]
        assert isinstance(node, DecodeNode)
        self._table.start(status, lambda: node.open(request, status, prefill, dp))
        return receiver

    def _handle(self, kind: type[Command], handler: Handler) -> None:
        self._commands.add(kind, handler)

    def _answer_to(self, alias: str) -> None:
        for node in self._actor.nodes.values():
            self._table.post(node.answer_to, alias)


class _LiveRoomTable(RoomTable):
    """A room table with an actor behind it. It ends the rooms that the actor leaves behind."""

    def __init__(self, actor: Actor, pool: KVPool, *, lend_gil: bool) -> None:
        super().__init__(actor.name, pool, actor.mailbox.post)
        self._actor = actor
        self._pool = pool
        self._end_error: TransferError | None = None  # set once the actor has stopped
        self._gil = GilYield(actor.selector) if lend_gil else None
        forks.in_child(self, _LiveRoomTable._disown)
        actor.on_renamed = partial(setattr, self, "name")
        actor.on_stopped = self._end_the_rest

    def start(self, status: RoomStatus[R], open_room: Callable[[], R]) -> None:
        status.caller_span = tracing.current_span()
        self.post(status.attach, open_room)
        if self._end_error:
            status.update(KVPoll.Failed, self._end_error)

    def lend_gil(self, *, after_input: bool = False) -> None:
        if self._gil:
            (self._gil.on_input if after_input else self._gil.on_poll)()

    def _disown(self) -> None:
        self.forked, self.post = True, lambda *_: self.check_not_forked()

    def _finished(self, status: RoomStatus[Any]) -> None:
        self._actor.recorder.ended(status)
        super()._finished(status)

    def _end_the_rest(self, error: TransferError | None, links_stopped: bool) -> None:
        """The actor has gone, perhaps on a bug. No handle may be left waiting for it."""
        self._end_error = error or TransferError(ErrorCode.CLOSED, f"{self.name} was closed")
        for status in self.unfinished.copy():
            status.set_error(self._end_error)
            room = status.room
            if not (isinstance(room, ReceiverRoom) and room.may_be_written(links_stopped)):
                status.update(KVPoll.Failed, None)
            else:
                self.unfenced.add(status)
        if held := sorted(status.room_id for status in self.unfenced):
            _never_freed.append(self._pool)
            log.error("%s could not fence rooms %s; their pages stay in use", self.name, held[:20])
