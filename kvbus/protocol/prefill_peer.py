"""A decode rank's end of a pairing."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from kvbus import limits
from kvbus.errors import ErrorCode, TransferError
from kvbus.layout.moves import Sections
from kvbus.layout.planner import Routes
from kvbus.messages.wire import (
    Failure,
    Frame,
    Leaving,
    Message,
    Open,
    Plan,
    Registration,
    Reset,
    Status,
)
from kvbus.protocol.instance_view import RankInfo
from kvbus.protocol.pairing import Pairing, rank_name
from kvbus.protocol.ports import Handshake, ReceiveLink
from kvbus.protocol.receiver import ReceiverRoom
from kvbus.protocol.states import PairingEvent, PairingState

if TYPE_CHECKING:
    from kvbus.protocol.decode import DecodeNode
    from kvbus.protocol.prefill_group import PrefillGroup

# A failed probe may be a passing thing, so a pairing without a transport is soon made anew.
REPROBE_S = 1.0

# Reasons for which a peer would end the next pairing too.
_LASTING = (ErrorCode.LIMIT, ErrorCode.PROTOCOL, ErrorCode.INCOMPATIBLE)


class Share(NamedTuple):
    """One prefill rank's part of a plan."""

    routes: Routes | None
    refusal: Failure | None

    @property
    def takes_part(self) -> bool:
        return self.routes is not None or self.refusal is not None


class _Unacknowledged(NamedTuple):
    """An Open that the peer may not have got."""

    message: int  # its number among the channel's messages
    number: int  # and among the pairing's Opens
    opening: Open
    room: ReceiverRoom


class PrefillPeer(Pairing):
    """A prefill rank, as the decode rank that is paired with it sees it.

    It holds the fence. A one-sided write can't be recalled, so when the pairing ends, the rooms
    whose pages the peer knows stay held until it says that no write is left. If it is silent, they
    stay held until its lease must have run out, and then for `fence_timeout`. The lease runs for at
    most `peer_timeout` from the last frame that this end heard, because only frames that it heard
    can have been echoed. So the fence is safe unless a write lands later than `fence_timeout` after
    its lease was checked.
    """

    _node: DecodeNode

    def __init__(
        self, node: DecodeNode, group: PrefillGroup, rank: RankInfo, *, known: bool
    ) -> None:
        """`known` says that the two were paired before, until that ended for being idle."""
        self.position = rank.presence.position
        name = rank_name(rank.presence.serves or "prefill", rank.presence.instance, self.position)
        super().__init__(node, rank.incarnation, node.draw_id(), 0, name)
        self.share: Share | None = None
        self.link: ReceiveLink | None = None
        self.rooms: dict[int, ReceiverRoom] = {}
        self.last_rooms: set[int] | None = None  # set once it is draining
        self._group = group
        self._rank = rank
        self._known = known
        self._unacknowledged: deque[_Unacknowledged] = deque()
        self.send(self.ours)

    @property
    def idle(self) -> bool:
        return not self.rooms and self.channel.idle and not self._group.waiting

    @property
    def refusal(self) -> TransferError | None:
        return self.plan.refusal.error() if self.plan and self.plan.refusal else None

    def take(self, room: int) -> bool:
        """Whether it will serve this room. A draining rank serves each that it listed, once."""
        if self.state not in (PairingState.PAIRED, PairingState.QUIET):
            return False
        if self.last_rooms is None:
            return True
        listed = room in self.last_rooms
        self.last_rooms.discard(room)
        return listed

    def open(self, opening: Open, room: ReceiverRoom) -> None:
        self.send(opening)
        self.opens += 1
        self._unacknowledged.append(_Unacknowledged(self.channel.sent, self.opens, opening, room))

    def tell_failed(self, opening: Open, room: ReceiverRoom) -> None:
        """Open a room that has failed, only to say why."""
        assert room.error is not None
        self.open(opening, room)
        self.send(Status(opening.ticket, Failure.of(room.error)))

    def add_room(self, room: ReceiverRoom) -> None:
        self.rooms[room.ticket] = room

    def remove_room(self, room: ReceiverRoom) -> None:
        del self.rooms[room.ticket]

    def renew(self, share: Share) -> None:
        """Take an equal share of a newer plan, so that identity tells that it is current."""
        self.share = share

    def assign(self, share: Share) -> None:
        assert self.theirs is not None
        self.share = share
        self.sections = Sections(self.theirs.pool, self.ours.pool, share.routes or ())
        if share.routes:
            handshake = Handshake(self.ours, self.theirs, self.sections)
            try:
                self.link = self._node.driver.connect(handshake, self)
            except TransferError as error:
                self._refuse(error)
        else:
            self._settle(Plan(share.routes, refusal=share.refusal))

    # ---- From the link ----

    def link_opened(self, choice: Plan) -> None:
        if self.alive and self.share:
            self._settle(replace(choice, routes=self.share.routes))
            self._group.bind_waiting()

    def better_link(self) -> None:
        """New rooms go to a new pairing, and this one ends after its last room."""
        if self.usable and self.last_rooms is None and not self._node.draining:
            self.last_rooms = set()
            self._group.pair_with(self._rank)
            self._end_when_idle()

    def link_refused(self, reasons: str) -> None:
        if self.alive:
            reason = f"{self._node.name} has no transport that reaches {self.name}: {reasons}"
            self._refuse(TransferError(ErrorCode.TRANSPORT, reason))
            self._group.bind_waiting()

    def link_broken(self, error: BaseException) -> None:
        was_usable = self.usable
        super().link_broken(error)
        if was_usable and self._link_error:
            self._group.fail_waiting(self, self._link_error)
            self._group.lost(self)

    def progressed(self, ticket: int) -> None:
        self._show_life()
        if room := self.rooms.get(ticket):
            room.progressed()

    def landed(self, ticket: int, nbytes: int, started: float, ended: float) -> None:
        self._show_life()
        if room := self.rooms.get(ticket):
            room.landed(self, nbytes, started, ended)

    def summed(self, ticket: int, checksum: int) -> None:
        if room := self.rooms.get(ticket):
            room.summed(self, checksum)

    def revoked(self, ticket: int) -> None:
        if room := self.rooms.get(ticket):
            room.revoked(self)

    # ---- From the peer ----

    def receive(self, frame: Frame) -> None:
        super().receive(frame)
        while self._unacknowledged and self._unacknowledged[0].message <= self.channel.delivered:
            self._unacknowledged.popleft()
        if not self.alive and self.theirs is None:  # it refused the Registration, and would again
            self._group.fail_waiting(self, self.end_error)

    def fell_silent(self) -> None:
        had_paired = self.usable and (self._known or self.theirs is not None)
        super().fell_silent()
        if had_paired:
            self._group.fail_waiting(self, self.end_error)

    def was_reset(self, reset: Reset) -> None:
        super().was_reset(reset)
        if reset.failure.code in _LASTING:
            self._group.fail_waiting(self, reset.failure.error())
        if not reset.writing:
            self._release()
        elif (
            self.state is PairingState.FENCING
        ):  # the timer is for a silent sender, and this one spoke
            self._start_fence(self._timers.now)

    def _handle(self, message: Message) -> None:
        match message:
            case Status(ticket):
                if room := self.rooms.get(ticket):
                    room.heard(self, message)
            case Registration() if self._awaits(message):
                self._registered(message)
                self._group.replan()
            case Leaving(rooms):
                self._on_leaving(rooms)
            case _:
                raise self.violation(f"an unexpected {type(message).__name__}")

    def _awaits(self, registration: Registration) -> bool:
        registering = self.state is PairingState.REGISTERING
        return registering and registration.pool.position == self.position

    def _on_leaving(self, rooms: tuple[int, ...]) -> None:
        if self.last_rooms is None:
            self.last_rooms = set(rooms)
            self._group.lost(self)
        elif len(self.last_rooms) < 2 * limits.OPEN_ROOMS:
            self.last_rooms.update(rooms)
        self._group.bind_waiting()

    def _heard_beat(self, beat: int) -> None:
        self._beat = max(self._beat, beat)

    def _is_needed(self) -> bool:
        return bool(self.rooms or (self._group.waiting and self.share and self.share.takes_part))

    def _woke(self) -> None:
        self._group.seek_if_vacant()

    def _refuse(self, error: TransferError) -> None:
        self._settle(Plan(refusal=Failure.of(error)))
        self._timers.set(self._reprobe, REPROBE_S)

    def _show_life(self) -> None:
        """Bytes on the link count as a heartbeat."""
        if self.alive:
            self.heard_at = self._timers.now

    def _settle(self, plan: Plan) -> None:
        self.plan = plan
        self._step(PairingEvent.PLANNED)
        self.send(plan)
        if not plan.refusal:
            self._node.driver.paired(self.name, plan)
        self._group.tell_untold(self)

    def _end_when_idle(self) -> None:
        if self.rooms or not self.channel.idle:
            self._timers.set(self._end_when_idle, self._beat_s)
        else:
            self.end(TransferError(ErrorCode.CLOSED, "a better transport has come back"))

    def _reprobe(self) -> None:
        if not self.channel.idle:  # the peer has yet to hear why its rooms failed
            self._timers.set(self._reprobe, REPROBE_S)
        elif self.refusal:
            self.end(self.refusal)

    # ---- The fence ----

    def _ended(self, error: TransferError) -> bool:
        self._timers.cancel(self._reprobe)
        self._timers.cancel(self._end_when_idle)
        for room in list(self.rooms.values()):
            room.fail(error)
        if self.link:
            self.link.close(error)
        for message, number, opening, room in self._unacknowledged:
            if message > self.channel.delivered:
                again = replace(opening, repeats=(*opening.repeats, (self.id, number)))
                self._group.keep_untold(self, again, room)
        self._unacknowledged.clear()
        self._group.lost(self)
        if not any(room.exposed_to(self) for room in self.rooms.values()):
            self._release()
            return False
        self._node.add_fence(self)
        self._timers.set(self._ask_if_still_writing, self._beat_s)
        self._start_fence(self.heard_at)
        return True

    def _start_fence(self, heard_at: float) -> None:
        config = self._node.config
        if config.fence_timeout_s is not None:
            lease_left_s = heard_at + config.peer_timeout_s - self._timers.now
            self._timers.set(self._release, lease_left_s + config.fence_timeout_s)

    def _ask_if_still_writing(self) -> None:
        self._reset(self.end_error, writing=True)
        self._timers.set(self._ask_if_still_writing, self._beat_s)

    def _release(self) -> None:
        """No write of the peer can land any more."""
        if self.state is PairingState.FENCING:
            self._step(PairingEvent.FENCED)
        self._node.remove_fence(self)
        self._timers.cancel(self._ask_if_still_writing)
        self._timers.cancel(self._release)
        if self.link:
            self.link.fenced()
        for room in list(self.rooms.values()):
            room.released(self)
