"""A manager with no bus, no peer and no bytes, for warm-up requests and for unit tests.

It takes the same calls as the real one, makes the same checks, and goes through the same states,
one for each `poll()`. `wait()`, `await` and `completed()` skip ahead. Nothing ever chooses it for
you: use `kvbus.fake.KVManager` where you would use `kvbus.KVManager`.
"""

from __future__ import annotations

import random
from collections import deque
from typing import TYPE_CHECKING, Any

from kvbus.errors import ErrorCode, TransferError
from kvbus.layout.pool import KVPool
from kvbus.manager import handles
from kvbus.manager.base_manager import DEFAULT_REGISTRY, BaseManager, Health
from kvbus.manager.dispatcher import Handler
from kvbus.manager.room_status import RoomStatus
from kvbus.manager.room_table import Handle, RoomTable
from kvbus.messages.commands import Command
from kvbus.messages.wire import Serves
from kvbus.protocol.inputs import Chunk, Target
from kvbus.protocol.ports import InstanceInfo
from kvbus.protocol.room import Request
from kvbus.protocol.states import KVPoll

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

__all__ = ["KVManager", "KVReceiver", "KVSender"]


class _Room:
    """Stands for the protocol's room: it queues the states that a real one would go through."""

    def __init__(self, status: RoomStatus[Any], injected: TransferError | None) -> None:
        self._status = status
        self._injected = injected
        self._ahead = deque([KVPoll.WaitingForInput])
        self._awaited = False
        self._num_tokens: int | None = None

    def step(self) -> None:
        if self._ahead:
            state = self._ahead.popleft()
            self._status.update(state, self._injected if state is KVPoll.Success else None)

    def catch_up(self, *, awaited: bool = False) -> None:
        self._awaited |= awaited
        while self._ahead:
            self.step()

    def init(self, declared: Target | int | None, aux: object = None) -> None:
        if isinstance(declared, Target):
            self._expect(KVPoll.Transferring, KVPoll.Success)
        else:
            self._num_tokens = declared

    def send(self, chunk: Chunk) -> None:
        # With no count of its own and no receiver to ask, it takes any chunk for the last.
        last = chunk.covered >= (self._num_tokens or 0) if chunk.last is None else chunk.last
        self._expect(KVPoll.Transferring, *[KVPoll.Success] * last)

    def fail(self, error: TransferError) -> None:
        self._status.update(KVPoll.Failed, error)

    def _expect(self, *states: KVPoll) -> None:
        reached = self._ahead[-1] if self._ahead else self._status.poll
        self._ahead.extend(state for state in states if state > reached)
        if self._awaited:
            self.catch_up()


def _room_of(status: RoomStatus[Any]) -> _Room:
    assert isinstance(status.room, _Room)
    return status.room


class _Stepping(handles._Handle[Any]):
    """Moves its room on as it is polled or awaited, since no actor does."""

    _polled = False

    @property
    def _room(self) -> _Room:
        return _room_of(self._status)

    def poll(self) -> KVPoll:
        if self._polled:
            self._room.step()
        self._polled = True
        return super().poll()

    def wait(self, timeout: float | None = None) -> KVPoll:
        self._room.catch_up(awaited=True)
        return super().wait(timeout)

    async def _until_final(self, timeout_s: float | None = None) -> KVPoll:
        self._room.catch_up(awaited=True)
        return await super()._until_final(timeout_s)


class KVSender(_Stepping, handles.KVSender):
    """A sender that moves no bytes."""


class KVReceiver(_Stepping, handles.KVReceiver):
    """A receiver that gets no bytes."""


class KVManager(BaseManager):
    """Takes the place of `kvbus.KVManager`. Every room succeeds, unless it is made to fail."""

    def __init__(
        self, role: Serves, name: str, pool: KVPool, *, serves: Serves | None = None, **options: Any
    ) -> None:
        super().__init__(role, name, pool, serves=serves, **options)
        self._table = RoomTable(self._rank_name, pool, lambda call, *args: call(*args))
        self._refusal: TransferError | None = None

    def completed(self) -> list[handles.KVSender | handles.KVReceiver]:
        for status in self._table.unfinished.copy():
            _room_of(status).catch_up()
        return super().completed()

    def lookup(self, name: str) -> InstanceInfo:
        """Any name is a prefill instance of one rank."""
        return InstanceInfo(
            name=name,
            role="prefill",
            dp_size=1,
            pp_size=1,
            tp_size=1,
            page_size=self.pool.layout.page_size,
            dp_follows_room=True,
            ranks=frozenset({(0, 0, 0)}),
        )

    def join_registry(self, registry: CollectorRegistry = DEFAULT_REGISTRY) -> None:
        """It has no metrics, so that warm-up requests don't count."""

    def drain(self) -> None:
        self._refusal = TransferError(ErrorCode.CLOSED, f"{self._rank_name} is shutting down")

    def health(self) -> Health:
        reason = self._refusal.message if self._refusal else None
        return Health(reason=reason, open_rooms=len(self._table.unfinished), alive=not self._closed)

    def close(self, timeout: float | None = None) -> list[int]:
        self._closed = True
        self.drain()
        assert self._refusal is not None
        for status in self._table.unfinished.copy():
            _room_of(status).catch_up()
            _room_of(status).fail(self._refusal)
        return []

    def _open_sender(self, request: Request) -> handles.KVSender:
        return self._open(KVSender, request)

    def _open_receiver(self, request: Request, prefill: str, dp: int | None) -> handles.KVReceiver:
        return self._open(KVReceiver, request)

    def _answer_to(self, alias: str) -> None:
        pass

    def _handle(self, kind: type[Command], handler: Handler) -> None:
        pass

    def _open(self, kind: type[Handle], request: Request) -> Handle:
        handle, status = self._table.open(kind, request)
        injected = None
        if random.random() < self._settings.failure_probability:
            reason = f"{self._rank_name} failed room {request.room}, as failure_probability asks"
            injected = TransferError(ErrorCode.INJECTED, reason)
        status.room = _Room(status, injected)
        status.stats.transport, status.stats.prefix_tokens = "fake", 0
        if self._refusal:
            _room_of(status).fail(self._refusal)
        return handle
