"""The caller's side of a manager: which rooms are open, and which have just become final."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections import OrderedDict
from typing import Any, TypeVar

from kvbus import limits
from kvbus.errors import UsageError
from kvbus.layout.pool import KVPool
from kvbus.manager.handles import Cell, KVReceiver, KVSender
from kvbus.protocol.inputs import Rules
from kvbus.protocol.states import FINAL

Handle = TypeVar("Handle", KVSender, KVReceiver)


class RoomDesk(ABC):
    """Callers' threads, the actor and finalizers all come here, so each step is one atomic call."""

    def __init__(self, name: str, pool: KVPool) -> None:
        self.name = name
        self.rules = Rules(pool.spec)
        self.unfinished: set[Cell] = set()
        self._open: dict[int, Cell] = {}
        self._handles: dict[Cell, weakref.ref[KVSender | KVReceiver]] = {}
        self._completed: OrderedDict[Cell, None] = OrderedDict()

    @abstractmethod
    def tell(self, cell: Cell, method: str, *args: Any) -> None: ...

    def give_way(self, *, after_input: bool = False) -> None:  # noqa: B027
        """Only a desk with threads behind it has anyone to give way to."""

    def open(self, kind: type[Handle], room: int) -> tuple[Handle, Cell]:
        if len(self._open) >= limits.OPEN_ROOMS:
            raise UsageError(
                f"{self.name} is at its limit of {limits.OPEN_ROOMS} open rooms; "
                "clear() those that have ended"
            )
        cell = Cell(room, self._finished)
        if self._open.setdefault(room, cell) is not cell:
            raise UsageError(f"room {room} is already open on {self.name}; clear() it first")
        handle = kind(self, cell)
        self._handles[cell] = weakref.ref(handle)
        self.unfinished.add(cell)
        return handle, cell

    def release(self, cell: Cell) -> None:
        self._open.pop(cell.room_id, None)
        if cell.poll in FINAL:
            self.forget(cell)

    def forget(self, cell: Cell) -> None:
        self._handles.pop(cell, None)
        self._completed.pop(cell, None)

    def completed(self) -> list[KVSender | KVReceiver]:
        handles: list[KVSender | KVReceiver] = []
        if self.unfinished:
            self.give_way()
        while True:
            try:
                cell, _ = self._completed.popitem(last=False)
            except KeyError:
                return handles
            reference = self._handles.pop(cell, None)
            if reference and (handle := reference()) is not None:
                handles.append(handle)

    def _finished(self, cell: Cell) -> None:
        self.unfinished.discard(cell)
        self._completed[cell] = None
        if cell not in self._handles:
            self._completed.pop(cell, None)
