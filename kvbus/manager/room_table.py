"""The caller's side of a manager: which rooms are open, and which have just become final."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections import OrderedDict
from typing import Any, TypeVar

from kvbus import limits
from kvbus.errors import UsageError
from kvbus.layout.pool import KVPool
from kvbus.manager.handles import KVReceiver, KVSender, RoomStatus
from kvbus.protocol.inputs import ArgumentChecks
from kvbus.protocol.states import FINAL

Handle = TypeVar("Handle", KVSender, KVReceiver)


class RoomTable(ABC):
    """Callers' threads, the actor and finalizers all come here, so each step is one atomic call."""

    def __init__(self, name: str, pool: KVPool) -> None:
        self.name = name
        self.checks = ArgumentChecks(pool.spec)
        self.unfinished: set[RoomStatus] = set()
        self._open: dict[int, RoomStatus] = {}
        self._handles: dict[RoomStatus, weakref.ref[KVSender | KVReceiver]] = {}
        self._completed: OrderedDict[RoomStatus, None] = OrderedDict()

    @abstractmethod
    def tell(self, status: RoomStatus, method: str, *args: Any) -> None: ...

    def give_way(self, *, after_input: bool = False) -> None:  # noqa: B027
        """Only a table with threads behind it has anyone to give way to."""

    def open(self, kind: type[Handle], room: int) -> tuple[Handle, RoomStatus]:
        if len(self._open) >= limits.OPEN_ROOMS:
            raise UsageError(
                f"{self.name} is at its limit of {limits.OPEN_ROOMS} open rooms; "
                "clear() those that have ended"
            )
        status = RoomStatus(room, self._finished)
        if self._open.setdefault(room, status) is not status:
            raise UsageError(f"room {room} is already open on {self.name}; clear() it first")
        handle = kind(self, status)
        self._handles[status] = weakref.ref(handle)
        self.unfinished.add(status)
        return handle, status

    def release(self, status: RoomStatus) -> None:
        self._open.pop(status.room_id, None)
        if status.poll in FINAL:
            self.forget(status)

    def forget(self, status: RoomStatus) -> None:
        self._handles.pop(status, None)
        self._completed.pop(status, None)

    def completed(self) -> list[KVSender | KVReceiver]:
        handles: list[KVSender | KVReceiver] = []
        if self.unfinished:
            self.give_way()
        while True:
            try:
                status, _ = self._completed.popitem(last=False)
            except KeyError:
                return handles
            reference = self._handles.pop(status, None)
            if reference and (handle := reference()) is not None:
                handles.append(handle)

    def _finished(self, status: RoomStatus) -> None:
        self.unfinished.discard(status)
        self._completed[status] = None
        if status not in self._handles:
            self._completed.pop(status, None)
