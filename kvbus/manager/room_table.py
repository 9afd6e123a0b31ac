"""The caller's side of a manager: which rooms are open, and which have just become final."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeVar

from kvbus import limits
from kvbus.errors import UsageError
from kvbus.layout.pool import KVPool
from kvbus.manager.handles import KVReceiver, KVSender
from kvbus.manager.room_status import RoomStatus
from kvbus.protocol.inputs import ArgumentChecks
from kvbus.protocol.room import Request

Handle = TypeVar("Handle", KVSender, KVReceiver)
_Key = tuple[int, bool, str, int]


class RoomTable:
    """The rooms that a manager's caller has opened, by id, and those that have just become final.

    Callers' threads, the actor and finalizers all come here, and a finalizer can run in the middle
    of any of the others. So it has no lock. Each step is instead one call on a dict or a set, which
    the GIL makes atomic. `setdefault` decides which of two openers gets an id. `_finished` adds to
    the completed rooms before it looks for the handle, and `forget` removes the handle first, so a
    room whose handle is gone never stays there.

    Attributes:
        post: `post(call, *args)` has the rank's actor make that call, in order.
    """

    def __init__(self, name: str, pool: KVPool, post: Callable[..., None]) -> None:
        self.name = name
        self.post = post
        self.unfenced: set[RoomStatus[Any]] = set()  # left by a stopped actor: never to be final
        self.forked = False  # true in a child, where there is no actor
        self.checks = ArgumentChecks(pool.spec)
        self.unfinished: set[RoomStatus[Any]] = set()
        self._open: dict[_Key, RoomStatus[Any]] = {}
        self._handles: dict[RoomStatus[Any], weakref.ref[KVSender | KVReceiver]] = {}
        self._completed: OrderedDict[RoomStatus[Any], None] = OrderedDict()

    def lend_gil(self, *, after_input: bool = False) -> None:
        """Lend the GIL to kvbus's threads, if there are any and the caller never does."""

    def check_not_forked(self) -> None:
        if self.forked:
            raise UsageError(f"{self.name} belongs to the parent of this forked process")

    def open(self, kind: type[Handle], request: Request) -> tuple[Handle, RoomStatus[Any]]:
        self.check_not_forked()
        if len(self._open) >= limits.OPEN_ROOMS:
            raise UsageError(
                f"{self.name} is at its limit of {limits.OPEN_ROOMS} open rooms; "
                "clear() those that have ended"
            )
        status: RoomStatus[Any] = RoomStatus(request.room, self._finished)
        stats = status.stats
        stats.sends, stats.kind = issubclass(kind, KVSender), request.kind
        stats.claim, stats.counted = None if request.shared else request.claim, not request.shared
        if self._open.setdefault(_key(status), status) is not status:
            room = f"claim {request.claim} of room" if request.claim else "room"
            raise UsageError(
                f"{room} {request.room} is already open on {self.name}; clear() it first"
            )
        handle = kind(self, status)
        self._handles[status] = weakref.ref(handle)
        self.unfinished.add(status)
        return handle, status

    def release(self, status: RoomStatus[Any]) -> None:
        """Free the room's id."""
        self._open.pop(_key(status), None)

    def forget(self, status: RoomStatus[Any]) -> None:
        """Its handle is gone, or will not be asked for."""
        self._handles.pop(status, None)
        self._completed.pop(status, None)

    def completed(self) -> list[KVSender | KVReceiver]:
        self.check_not_forked()
        handles: list[KVSender | KVReceiver] = []
        if self.unfinished:
            self.lend_gil()
        while True:
            try:
                status, _ = self._completed.popitem(last=False)
            except KeyError:
                return handles
            reference = self._handles.pop(status, None)
            if reference and (handle := reference()) is not None:
                handles.append(handle)

    def _finished(self, status: RoomStatus[Any]) -> None:
        self.unfinished.discard(status)
        self._completed[status] = None
        if status not in self._handles:
            self._completed.pop(status, None)


def _key(status: RoomStatus[Any]) -> _Key:
    """Rooms that differ in any of these may be open together."""
    return status.room_id, status.stats.sends, status.stats.kind, status.stats.claim or 0
