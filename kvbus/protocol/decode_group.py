"""A decode DP group, as one prefill rank knows it: which of its ranks will open each room."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from kvbus.errors import ErrorCode, TransferError
from kvbus.layout import compat
from kvbus.layout.spec import Seat
from kvbus.messages.wire import Plan, Registration
from kvbus.protocol.pairing import instance_name

if TYPE_CHECKING:
    from kvbus.protocol.decode_peer import DecodePeer
    from kvbus.protocol.sender import SenderRoom

GroupKey = tuple[str, bool, int, tuple[int, int, int]]


class _Entry(NamedTuple):
    """What one decode rank has told us: its plan, and the layers that it holds."""

    plan: Plan
    layers: range


def group_key(registration: Registration) -> GroupKey:
    position = registration.pool.position
    return registration.instance, registration.started_as == "prefill", position.dp, position.grid


class DecodeGroup:
    """Collects the Plan of each rank of a decode DP group, to know whom a room must wait for.

    A seat's entry outlives its pairing: a rank that needs nothing from us may leave early.
    """

    def __init__(self, registration: Registration, layers: int) -> None:
        self.key = group_key(registration)
        self.instance = registration.instance
        self.name = instance_name(registration.serves or "decode", registration.instance)
        self.position = registration.pool.position
        self.peers: dict[DecodePeer, None] = {}
        self.rooms: dict[SenderRoom, None] = {}
        self.receivers: list[Seat] | None = None  # None until every rank has sent its plan
        self.refusal: TransferError | None = None
        self._layers = layers
        self._entries: dict[Seat, _Entry] = {}

    @property
    def unpaired(self) -> list[Seat]:
        return [seat for seat in self.position.seats if seat not in self._entries]

    def add(self, peer: DecodePeer, registration: Registration, plan: Plan) -> None:
        for other in self.peers:
            if other.seat == peer.seat:
                other.wake()  # it has probably died
        self.peers[peer] = None
        self._entries[peer.seat] = _Entry(plan, registration.pool.layer_range)
        self._review()

    def remove(self, peer: DecodePeer) -> None:
        del self.peers[peer]
        vacated = all(other.seat != peer.seat for other in self.peers)
        if vacated and peer.takes_part and peer.end_error.code != ErrorCode.CLOSED:
            for room in [room for room in self.rooms if peer.seat not in room.transfers]:
                room.fail(peer.end_error)
        entry = self._entries.get(peer.seat)
        if entry and entry.plan is peer.plan and self.refusal and self.peers:
            del self._entries[peer.seat]  # its successor may be set up better
            self._review()

    def add_room(self, room: SenderRoom) -> None:
        self.rooms[room] = None
        for peer in self.peers:
            if peer.quiet and peer.takes_part:
                peer.wake()

    def waits_for(self, peer: DecodePeer) -> bool:
        """Whether a room that another rank has opened waits for this one to open it too."""
        live = (room for room in self.rooms if room.live)
        return peer.takes_part and any(peer.seat not in room.transfers for room in live)

    def remove_room(self, room: SenderRoom) -> None:
        self.rooms.pop(room, None)

    def _review(self) -> None:
        refusals = (entry.plan.refusal for entry in self._entries.values())
        refusal = next(filter(None, refusals), None)
        self.refusal = refusal.error() if refusal else None
        self.receivers = None
        if not self.unpaired:
            self.receivers = [
                seat
                for seat, (plan, _) in sorted(self._entries.items())
                if plan.routes is not None or plan.refusal
            ]
            stages = {pp: entry.layers for (pp, _), entry in self._entries.items()}
            try:
                compat.check_layer_coverage("decode", self._layers, stages.values())
            except TransferError as error:
                self.refusal = self.refusal or error
        for room in list(self.rooms):
            room.advance()
