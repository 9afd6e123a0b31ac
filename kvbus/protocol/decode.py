"""A decode rank: opens receivers, and pairs with the prefill ranks that they name."""

from __future__ import annotations

import itertools
from random import Random

from kvbus import limits
from kvbus.errors import ErrorCode, TransferError
from kvbus.messages import wire
from kvbus.protocol.instance_view import prefix_for
from kvbus.protocol.node import Node
from kvbus.protocol.ports import Config, Driver
from kvbus.protocol.prefill_instance import PrefillInstance
from kvbus.protocol.prefill_peer import PrefillPeer
from kvbus.protocol.receiver import ReceiverRoom
from kvbus.protocol.room import Request, Room, Watcher
from kvbus.protocol.states import State
from kvbus.protocol.summary import FencingRoom

# How long a closing rank keeps trying to tell a prefill rank that it has not met of a failure.
FAREWELL_S = 0.5


class DecodeNode(Node):
    """The node of a decode rank. It finds prefill ranks by name, and plans each pairing."""

    ROLE = "decode"

    def __init__(
        self, config: Config, incarnation: int, driver: Driver, random: Random, now: float
    ) -> None:
        super().__init__(config, incarnation, driver, random, now)
        self.fences: dict[int, PrefillPeer] = {}  # ended pairings that may still be writing
        self.fencing_rooms: dict[Room, FencingRoom] = {}
        self._tickets = itertools.count(1)

    def answer_to(self, name: str) -> None:
        self._listen_to(name)

    def open(
        self, request: Request, watcher: Watcher, prefill: str, dp: int | None
    ) -> ReceiverRoom:
        room = ReceiverRoom(self, request, next(self._tickets), dp)
        instance = self.view(prefix_for(request.kind) + prefill)
        assert isinstance(instance, PrefillInstance | None)
        room.start(request, watcher, instance)
        if instance is None:
            reason = f"{self.name} is at its limit of {limits.LOOKED_UP_NAMES} prefill names"
            room.fail(TransferError(ErrorCode.LIMIT, reason))
        return room

    def add_fence(self, peer: PrefillPeer) -> None:
        self.fences[peer.id] = peer

    def remove_fence(self, peer: PrefillPeer) -> None:
        self.fences.pop(peer.id, None)

    def track_room(self, room: Room) -> None:
        super().track_room(room)
        if room.state is State.FENCING and isinstance(room, ReceiverRoom):
            self.fencing_rooms[room] = FencingRoom(self.timers.now, room.pages)
        elif self.fencing_rooms:
            self.fencing_rooms.pop(room, None)

    def flush(self) -> None:
        """Idle pairings too, so that the next room probes the transports anew."""
        for pairing in list(self.pairings.values()):
            assert isinstance(pairing, PrefillPeer)
            if pairing.idle:
                pairing.end(TransferError(ErrorCode.CLOSED, f"an operator flushed {self.name}"))
        super().flush()

    @property
    def flushed(self) -> bool:
        recently = self.timers.now - FAREWELL_S
        return super().flushed and not any(
            (room.stats.opened_at or 0.0) > recently
            for instance in self.instances.values()
            if isinstance(instance, PrefillInstance)
            for room in instance.unbound.values()
        )

    def _speaks(self) -> bool:
        """In a rank that has been a prefill, the other node answers look-ups."""
        return not self._was_prefill

    def _fencing_rooms(self) -> tuple[FencingRoom, ...]:
        return tuple(self.fencing_rooms.values())

    def _new_view(self, name: str) -> PrefillInstance:
        return PrefillInstance(self, name)

    def _on_frame(self, sender: int, frame: wire.Frame) -> None:
        pairing = self.pairings.get(frame.pairing)
        if pairing and pairing.peer == sender and pairing.epoch in (0, frame.epoch):
            pairing.receive(frame)
        else:
            self._disown(sender, frame)

    def _on_reset(self, sender: int, reset: wire.Reset) -> None:
        pairing = self.pairings.get(reset.pairing) or self.fences.get(reset.pairing)
        if pairing and pairing.peer == sender and pairing.epoch in (0, reset.epoch):
            pairing.was_reset(reset)

    def _on_location(self, sender: int, body: wire.Locate | wire.Located) -> None:
        instance = self.instances.get(body.name)
        if isinstance(body, wire.Located) and isinstance(instance, PrefillInstance):
            instance.located(body)
