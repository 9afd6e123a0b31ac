"""KVManager: one rank's door to kvbus."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

from prometheus_client import REGISTRY, CollectorRegistry

from kvbus import limits
from kvbus.errors import ErrorCode, TransferError
from kvbus.layout.pool import KVPool
from kvbus.manager import exits
from kvbus.manager.actor import PARTING_S, Actor
from kvbus.manager.base_manager import BaseManager, Health
from kvbus.manager.builtin_commands import BuiltinCommands
from kvbus.manager.dispatcher import Handler
from kvbus.manager.gil_yield import GilYield
from kvbus.manager.handles import KVReceiver, KVSender, RoomStatus
from kvbus.manager.room_table import RoomTable
from kvbus.messages.commands import Command
from kvbus.observability import exposition, tracing
from kvbus.protocol.decode import DecodeNode
from kvbus.protocol.pairing import BEATS_PER_TIMEOUT
from kvbus.protocol.ports import InstanceInfo
from kvbus.protocol.prefill import PrefillNode
from kvbus.protocol.receiver import ReceiverRoom
from kvbus.protocol.room import Request, Room
from kvbus.protocol.states import KVPoll

log = logging.getLogger("kvbus")

# Pools that a peer may still write to. Freeing one would hand its memory to someone else.
_never_freed: list[KVPool] = []


class KVManager(BaseManager):
    """One rank of a prefill or decode instance.

    The constructor connects to NATS, and raises BusError if it can't. After that only `close`
    and a handle's `wait` ever block. Options are listed in docs/settings.md.
    """

    _table: _LiveRoomTable

    def __init__(
        self, role: Literal["prefill", "decode"], name: str, pool: KVPool, **options: Any
    ) -> None:
        super().__init__(role, name, pool, **options)
        kind = PrefillNode if role == "prefill" else DecodeNode
        self._actor = Actor(kind, name, pool, self._settings)
        self._table = _LiveRoomTable(self._actor, pool)
        self._commands = BuiltinCommands(self, self._actor)
        self._actor.start()
        exits.watch(self._actor)

    @property
    def settings(self) -> Mapping[str, Any]:
        return {**self._actor.settings.shown(), "weights_version": self.weights_version}

    @property
    def max_fence_s(self) -> float:
        if not self._actor.driver.transports.any_one_sided:
            return 0.0
        silence_s = self._settings.peer_timeout * (1 + 1 / BEATS_PER_TIMEOUT)
        return silence_s + (self._settings.fence_timeout or math.inf)

    def lookup(self, name: str) -> InstanceInfo | None:
        self._actor.post(self._actor.node.look_up, limits.name("name", name))
        return self._actor.driver.instances.get(name)

    def drain(self) -> None:
        self._actor.post(self._actor.node.drain)

    def health(self) -> Health:
        return self._actor.vitals.health(len(self._table.unfinished))

    def join_registry(self, registry: CollectorRegistry = REGISTRY) -> None:
        exposition.join(registry, self._actor.vitals.report)

    def close(self, timeout: float | None = None) -> list[int]:
        drain_s = self._actor.settings.drain_timeout if timeout is None else timeout
        drain_s = drain_s and limits.seconds("timeout", drain_s)
        self._closed = True
        self._commands.close()
        self._actor.stop(drain_s)
        self._actor.thread.join(drain_s + 6 * PARTING_S)
        return sorted(status.room_id for status in self._table.unfinished.copy())

    def _open_sender(self, request: Request) -> KVSender:
        sender, status = self._table.open(KVSender, request.room)
        node = self._actor.node
        assert isinstance(node, PrefillNode)
        self._table.start(status, node.open, request, status)
        return sender

    def _open_receiver(self, request: Request, prefill: str, dp: int | None) -> KVReceiver:
        receiver, status = self._table.open(KVReceiver, request.room)
        node = self._actor.node
        assert isinstance(node, DecodeNode)
        self._table.start(status, node.open, request, status, prefill, dp)
        return receiver

    def _handle(self, kind: type[Command], handler: Handler) -> None:
        self._commands.add(kind, handler)

    def _answer_to(self, alias: str) -> None:
        self._actor.post(self._actor.node.answer_to, alias)


class _LiveRoomTable(RoomTable):
    def __init__(self, actor: Actor, pool: KVPool) -> None:
        super().__init__(actor.name, pool)
        self._actor = actor
        self._pool = pool
        self._stopped = False
        self._gil = GilYield(actor.selector)
        actor.on_stopped = self._end_the_rest

    def start(self, status: RoomStatus, open_room: Callable[..., Room], *args: Any) -> None:
        status.caller_span = tracing.current_span()
        self._actor.post(_open, status, open_room, args)
        if self._stopped:
            status.update(KVPoll.Failed, self._end_error())

    def tell(self, status: RoomStatus, method: str, *args: Any) -> None:
        self._actor.post(_call, status, method, args)

    def give_way(self, *, after_input: bool = False) -> None:
        (self._gil.on_input if after_input else self._gil.on_poll)()

    def _finished(self, status: RoomStatus) -> None:
        self._actor.recorder.ended(status)
        super()._finished(status)

    def _end_the_rest(self) -> None:
        """The actor has gone, perhaps on a bug. No handle may be left waiting for it."""
        self._stopped = True
        for status in self.unfinished.copy():
            status.set_error(self._end_error())
            room = status.room
            if not isinstance(room, ReceiverRoom) or not room.may_be_written(
                self._actor.links_stopped
            ):
                status.update(KVPoll.Failed, None)
        if held := sorted(status.room_id for status in self.unfinished.copy()):
            _never_freed.append(self._pool)
            log.error("%s could not fence rooms %s; their pages stay in use", self.name, held[:20])

    def _end_error(self) -> TransferError:
        return self._actor.end_error or TransferError(ErrorCode.CLOSED, f"{self.name} was closed")


def _open(status: RoomStatus, open_room: Callable[..., Room], args: tuple[Any, ...]) -> None:
    status.room = open_room(*args)


def _call(status: RoomStatus, method: str, args: tuple[Any, ...]) -> None:
    if status.room is not None:
        getattr(status.room, method)(*args)
