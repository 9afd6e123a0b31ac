"""A prefill rank: matches its caller's senders with the receivers that peers open.

Room ids may be reused while messages about the last use are still on their way. So each id has a
queue of uses, and the nth sender meets the nth Open from each decode rank. Uses of another
kind, or of another claim's number, are passed over.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Container
from random import Random
from typing import NamedTuple

from kvbus import limits
from kvbus.errors import ErrorCode, TransferError
from kvbus.layout.moves import mismatch
from kvbus.messages import wire
from kvbus.messages.wire import HANDOFF
from kvbus.protocol.decode_group import DecodeGroup, GroupKey, group_key
from kvbus.protocol.decode_peer import DecodePeer
from kvbus.protocol.instance_view import HOLDER
from kvbus.protocol.node import Node
from kvbus.protocol.ports import Config, Driver
from kvbus.protocol.room import Request, Room, Watcher
from kvbus.protocol.sender import SenderRoom
from kvbus.protocol.shared_sender import SharedSender
from kvbus.protocol.states import PairingState

# How long a Locate is remembered. Decode repeats it sooner than this.
SEEKER_S = 2.0


class _Unshared(NamedTuple):
    """A shared sender that has ended: what to tell a late claim, and those that were not late."""

    error: TransferError
    failed: bool
    served: Container[int | None]
    at: float


class PrefillNode(Node):
    """The node of a rank that sends. It only answers: receiving ranks start all pairings.

    It *owns* the names of the roles that its rank serves. It also answers to the other role's if it
    had that role before, or has opened a sender of it, since receivers must find those senders. But
    it does so as a draining rank would, and stops when it hears of a rank that owns the name.
    """

    ROLE = "prefill"

    def __init__(
        self, config: Config, incarnation: int, driver: Driver, random: Random, now: float
    ) -> None:
        super().__init__(config, incarnation, driver, random, now)
        self.rooms: dict[int, list[SenderRoom]] = {}
        self.shared: dict[tuple[int, str], SharedSender] = {}  # by id and kind
        self._unshared: OrderedDict[tuple[int, str], _Unshared] = OrderedDict()  # oldest first
        self._aliases: dict[str, None] = {}  # its instance's name too
        self.groups: dict[GroupKey, DecodeGroup] = {}
        self.still_writing: set[int] = set()  # epochs of ended pairings with a write still out
        # Who asked where a room is: (room, from a decode) -> (incarnation, name, ticket) -> when.
        self._seekers: dict[tuple[int, bool], dict[tuple[int, str, int], float]] = {}

    def answer_to(self, name: str) -> None:
        self._aliases[name] = None
        for each in (*self._aliases, HOLDER + self.config.instance):
            if self._owns(each):
                self._listen_to(each)

    def reconfigure(self, config: Config) -> None:
        super().reconfigure(config)
        self.answer_to(config.instance)

    def open(self, request: Request, watcher: Watcher) -> SenderRoom | SharedSender:
        self._be_found_for(request.kind)
        self._unshared.pop(key := (request.room, request.kind), None)
        waiting = [use for use in self._uses(*key) if use.request is None]
        unasked = not any(use.transfers for use in waiting)
        room: SenderRoom | SharedSender
        if request.shared:
            room = self.shared[key] = SharedSender(self, request)
            room.start(watcher, waiting or [self._new_room(*key, 0)])
        else:
            first = next((use for use in waiting if not use.stats.claim), None)
            room = first = first or self._new_room(*key, 0)
            first.claim(request, watcher)
            for use in [use for use in waiting if use.stats.claim]:
                use.fail(self._one_claim(use.id))
        if self.draining and unasked:  # refused: let its receivers come and hear why
            self._tell_peers(wire.Leaving((room.id,)))
        for seeker, name, ticket in self._seekers.pop((room.id, request.kind != HANDOFF), ()):
            self._tell_location(seeker, name, [ticket])
        return room

    def join(self, peer: DecodePeer, group: DecodeGroup, opening: wire.Open) -> None:
        key = opening.room, opening.kind
        shared, uses = self.shared.get(key), self._uses(*key)
        alike = [use for use in uses if use.stats.claim == opening.claim]
        room = next((use for use in alike if use.admits(peer, group)), None)
        if room is None:
            if refusal := self._why_no_new_use(opening, group, uses):
                peer.send(wire.Status(opening.ticket, wire.Failure.of(refusal)))
                return
            room = self._new_room(*key, opening.claim)
            if shared:
                shared.add(room)
        room.join(peer, group, opening)
        if shared and shared.live and self.draining:  # the peer has struck the room off its list
            peer.send(wire.Leaving((room.id,)))

    def end_sharing(self, request: Request, error: TransferError, served: set[int | None]) -> None:
        failed = self.shared.pop(key := (request.room, request.kind)).error is not None
        self._unshared[key] = _Unshared(error, failed, served, self.timers.now)
        if len(self._unshared) > limits.REMEMBERED_ROOMS:
            self._unshared.popitem(last=False)

    def has_heard(self, sender: int, opening: wire.Open) -> bool:
        """Whether a repeated Open had come before, on a pairing that its sender has ended since."""
        for pairing_id, number in opening.repeats:
            if (earlier := self.pairings.get(pairing_id)) and earlier.peer == sender:
                reason = f"{self.name} lost {earlier.name}: it had dropped the pairing"
                earlier.end(TransferError(ErrorCode.PEER_LOST, reason), tell=False)
            if (ended := self._ended.get(pairing_id)) and ended.opens >= number:
                return True
        return False

    def cancel(self, room_id: int, error: TransferError, *, early: bool) -> bool:
        """Fail a room unless a receiver has opened it. With `early`, also if no sender has yet."""
        if shared := self.shared.get((room_id, HANDOFF)):
            if unclaimed := not (shared.is_claimed or shared.stats.claims):
                shared.fail(error)
            return unclaimed
        uses = self._uses(room_id, HANDOFF)
        uses = uses or ([self._new_room(room_id, HANDOFF, 0)] if early else [])
        unasked = [use for use in uses if use.live and not use.transfers]
        for use in unasked:
            use.fail(error)
        return bool(unasked)

    def remove_room(self, room: SenderRoom) -> None:
        uses = self.rooms[room.id]
        uses.remove(room)
        if not uses:
            del self.rooms[room.id]

    def track_writes(self, peer: DecodePeer) -> None:
        """Note whether an ended pairing may still be writing, which its peer will ask."""
        if peer.state is PairingState.FENCING:
            self.still_writing.add(peer.epoch)
        else:
            self.still_writing.discard(peer.epoch)

    def group(self, registration: wire.Registration) -> DecodeGroup:
        key = group_key(registration)
        if key not in self.groups:
            self.groups[key] = DecodeGroup(registration, self.config.pool.layers)
        return self.groups[key]

    def leave_group(self, peer: DecodePeer, group: DecodeGroup) -> None:
        group.remove(peer)
        if not group.peers:
            del self.groups[group.key]

    def drain(self) -> None:
        if self.draining:
            return
        super().drain()
        assert self.refusal is not None
        for room in [room for uses in self.rooms.values() for room in uses]:
            if room.request is None:
                room.fail(self.refusal)
        self._stop_keeping()
        self._tell_peers(self.leaving())

    def set_hold(self, reason: str, held: bool, *, lets_migrate: bool = False) -> None:
        super().set_hold(reason, held, lets_migrate=lets_migrate)
        if held:
            self._stop_keeping()

    def find_rooms(self, room_id: int | None) -> list[Room]:
        """Those too that only decode has opened so far."""
        ids = self.rooms if room_id is None else [room_id]
        unclaimed = [use for key in ids for use in self.rooms.get(key, ()) if use.request is None]
        return [*super().find_rooms(room_id), *unclaimed]

    def leaving(self) -> wire.Leaving:
        claimed = (key for key, uses in self.rooms.items() if any(use.request for use in uses))
        return wire.Leaving(tuple(dict.fromkeys([*claimed, *(key for key, _ in self.shared)])))

    def _stop_keeping(self) -> None:
        """A drain waits for the claims that senders were opened for, and for no others."""
        for shared in list(self.shared.values()):
            if shared.request and shared.request.claims is None:
                shared.release()

    def _owns(self, name: str) -> bool:
        role = "decode" if name.startswith(HOLDER) else "prefill"
        return role in wire.sides(self.config.serves or self.ROLE)

    def _be_found_for(self, kind: str) -> None:
        for name in self._aliases if kind == HANDOFF else [HOLDER + self.config.instance]:
            if name not in self._names:
                self._listen_to(name)
                self.driver.publish(self.subjects.find(name), wire.Lookup(name))  # for its owner

    def _on_presence(self, sender: int, presence: wire.Presence) -> None:
        ours, theirs, name = self.config.pool.position, presence.position, presence.name
        sibling = presence.instance == self.config.instance and theirs.grid == ours.grid
        owner = presence.role == self.ROLE and presence.phase in ("started", "serving")
        if owner and name in self._names and not self._owns(name):
            if theirs == ours or not sibling:  # which may only be slower to switch its role
                self._stop_listening(name)
        else:
            super()._on_presence(sender, presence)

    def _uses(self, room_id: int, kind: str) -> list[SenderRoom]:
        return [use for use in self.rooms.get(room_id, ()) if use.stats.kind == kind]

    def _new_room(self, room_id: int, kind: str, claim: int) -> SenderRoom:
        self.rooms.setdefault(room_id, []).append(room := SenderRoom(self, room_id, kind, claim))
        return room

    def _why_no_new_use(
        self, opening: wire.Open, group: DecodeGroup, uses: list[SenderRoom]
    ) -> TransferError | None:
        key = opening.room, opening.kind
        if shared := self.shared.get(key):
            reason = f"{self.name} no longer keeps room {opening.room}"
            return TransferError(ErrorCode.CLOSED, reason) if shared.is_closed else None
        if (ended := self._unshared.get(key)) and opening.claim not in ended.served:
            return ended.error
        if opening.claim and any(use.request for use in uses):
            return self._one_claim(opening.room)
        alike = [use for use in uses if use.stats.claim == opening.claim]
        return self.refusal or _conflict(alike, group)

    def _one_claim(self, room_id: int) -> TransferError:
        return mismatch(f"{self.name} opened room {room_id} for one claim; see `claims` and `keep`")

    def _has_sender(self, room_id: int, from_decode: bool) -> bool:
        """One that has failed counts, so that its receivers come here and hear why."""
        for kind in ("return", "migration") if from_decode else (HANDOFF,):
            ended = self._unshared.get(key := (room_id, kind))
            shared = key in self.shared or (ended and ended.failed)
            if shared or any(use.request for use in self._uses(*key)):
                return True
        return False

    def _pulse(self) -> None:
        super()._pulse()
        expired = self.timers.now - self.config.bootstrap_timeout_s
        while self._unshared and next(iter(self._unshared.values())).at < expired:
            self._unshared.popitem(last=False)
        # A decode rank with nothing to get from this one sends it no Open. So if its pairing has
        # ended unnoticed while quiet, only this tells it that a room needs its plan.
        for group in self.groups.values():
            waiting = group.receivers is None and any(room.live for room in group.rooms)
            if waiting and any(peer.both_have(wire.QUIET) for peer in group.peers):
                missing = wire.Missing(self.config.instance, self.config.pool.position)
                self.driver.publish(self.subjects.find(group.instance), missing)

    def _tell_peers(self, message: wire.Message) -> None:
        for pairing in self.pairings.values():
            if pairing.theirs:
                pairing.send(message)

    def _on_frame(self, sender: int, frame: wire.Frame) -> None:
        pairing = self.pairings.get(frame.pairing)
        if pairing is None and not frame.epoch:
            if len(self.pairings) >= limits.PEERS:
                self._refuse(sender, frame)
                return
            pairing = DecodePeer(self, sender, frame.pairing)
        if pairing and pairing.peer == sender and frame.epoch in (0, pairing.epoch):
            pairing.receive(frame)
        else:
            self._disown(sender, frame, frame.epoch in self.still_writing)

    def _on_reset(self, sender: int, reset: wire.Reset) -> None:
        pairing = self.pairings.get(reset.pairing)
        if pairing and pairing.peer == sender and reset.epoch in (0, pairing.epoch):
            pairing.was_reset(reset)
        elif reset.writing:
            self._disown(sender, reset, reset.epoch in self.still_writing)

    def _refuse(self, sender: int, frame: wire.Frame) -> None:
        reason = f"{self.name} is at its limit of {limits.PEERS} peers"
        reset = wire.Reset(frame.pairing, 0, wire.Failure(ErrorCode.LIMIT.value, reason))
        self.driver.publish(self.subjects.inbox(sender), reset)

    def _on_location(self, sender: int, body: wire.Locate | wire.Located) -> None:
        if not isinstance(body, wire.Locate):
            return
        # Every rank answers, because only the asker's own senders are sure to still have the room.
        here, from_decode = [], body.name.startswith(HOLDER)
        for ticket, room in body.rooms:
            if self._has_sender(room, from_decode):
                here.append(ticket)
            elif len(self._seekers) < limits.OPEN_ROOMS:
                seekers = self._seekers.setdefault((room, from_decode), {})
                seekers[sender, body.name, ticket] = self.timers.now
                self.timers.ensure(self._forget_seekers, SEEKER_S)
        if here:
            self._tell_location(sender, body.name, here)

    def _tell_location(self, seeker: int, name: str, tickets: list[int]) -> None:
        located = wire.Located(name, self.config.pool.position.dp, tuple(tickets))
        self.driver.publish(self.subjects.inbox(seeker), located)

    def _forget_seekers(self) -> None:
        since = self.timers.now - SEEKER_S
        self._seekers = {
            room: recent
            for room, seekers in self._seekers.items()
            if (recent := {seeker: at for seeker, at in seekers.items() if at > since})
        }
        if self._seekers:
            self.timers.set(self._forget_seekers, SEEKER_S)


def _conflict(uses: list[SenderRoom], group: DecodeGroup) -> TransferError | None:
    for use in uses:
        if use.live and use.group and use.group.key != group.key:
            return mismatch(f"room {use.id} is already open for another group of {use.group.name}")
    return None
