"""What the actor and a caller share of one room."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from kvbus.errors import TransferError
from kvbus.protocol.room import Room, RoomStats
from kvbus.protocol.states import FINAL, KVPoll

R = TypeVar("R", bound=Room)


class RoomStatus(Generic[R]):
    """A room's state and error, as its handle reads them. The actor writes it, and so does `abort`.

    Reading takes no lock. The first error stands, and a final state never changes.
    """

    def __init__(self, room_id: int, on_final: Callable[[RoomStatus[R]], None]) -> None:
        self.room_id = room_id
        self.room: R | None = None  # the protocol's room, once the actor has opened it
        self.poll = KVPoll.Bootstrapping
        self.error: TransferError | None = None
        self.stats = RoomStats()
        self.caller_span: Any = None
        self._on_final = on_final
        self._waiters: tuple[Callable[[], object], ...] = ()
        self._lock = threading.RLock()

    def update(self, poll: KVPoll, error: TransferError | None) -> None:
        with self._lock:
            if self.poll in FINAL:
                return
            self.error = self.error or error
            if poll not in FINAL:
                self.poll = self.poll if self.error else poll
                return
            self.poll = KVPoll.Failed if self.error else poll
            self._on_final(self)
            for wake in self._waiters:
                wake()

    def claim_ended(self, stats: RoomStats, error: TransferError | None) -> None:
        """A shared sender's claim is accounted for as a room of its own."""
        claim: RoomStatus[R] = RoomStatus(self.room_id, self._on_final)
        claim.stats, claim.caller_span = stats, self.caller_span
        claim.update(KVPoll.Success, error)

    def set_error(self, error: TransferError) -> bool:
        """True if the room was live."""
        with self._lock:
            if live := self.error is None and self.poll not in FINAL:
                self.error = error
            return live

    def add_waiter(self, wake: Callable[[], object]) -> bool:
        """False if the room is final, and `wake` will not be called."""
        with self._lock:
            self._waiters += (wake,)
            return self.poll not in FINAL

    def remove_waiter(self, wake: Callable[[], object]) -> None:
        with self._lock:
            self._waiters = tuple(other for other in self._waiters if other is not wake)

    def attach(self, open_room: Callable[[], R]) -> None:
        """On the actor: open the protocol's room."""
        self.room = open_room()

    def with_room(self, call: Callable[[R], object]) -> None:
        """On the actor. There is no room if it died before it could open one."""
        if self.room is not None:
            call(self.room)
