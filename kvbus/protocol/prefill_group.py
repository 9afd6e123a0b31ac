"""A prefill DP group, as one decode rank knows it: a pairing for each seat, and the plan."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from kvbus import limits
from kvbus.errors import ErrorCode, TransferError
from kvbus.layout.planner import plan, uses_other_forms
from kvbus.layout.spec import Position, Seat
from kvbus.messages.wire import FORMS, Failure, Open
from kvbus.protocol.instance_view import RankInfo
from kvbus.protocol.prefill_peer import PrefillPeer, Share
from kvbus.protocol.receiver import ReceiverRoom

if TYPE_CHECKING:
    from kvbus.protocol.decode import DecodeNode
    from kvbus.protocol.prefill_instance import PrefillInstance

_MOST_REPEATS = 8  # of one Open, each on a pairing that ended before it was acknowledged


class _Untold(NamedTuple):
    """An Open to repeat, the process that may have missed it, and how to give up on that."""

    incarnation: int
    opening: Open
    room: ReceiverRoom
    forget: Callable[[], None]


class PrefillGroup:
    """Pairs with each rank of a prefill DP group, plans the routes, and binds rooms to senders.

    A lost member keeps its seat until it is replaced, so rooms that don't need it go on.

    A room's failure must not end with its pairing. If the pairing's Open may have been lost, the
    sender knows nothing, and would hold its pages until its timeout. So such a room is *untold*:
    the group pairs again, and repeats the Open with the reason.
    """

    def __init__(self, node: DecodeNode, instance: PrefillInstance, position: Position) -> None:
        self.position = position
        self.waiting: dict[int, ReceiverRoom] = {}
        self._node = node
        self._instance = instance
        self._members: dict[Seat, PrefillPeer] = {}
        self._retiring: list[PrefillPeer] = []  # draining, and already replaced
        self._shares: dict[Seat, Share] = {}
        self._dissolved = False
        self._untold: dict[tuple[Seat, int], _Untold] = {}  # by seat and ticket
        self._used_at = node.timers.now

    @property
    def idle(self) -> bool:
        return not (self.waiting or self._untold or any(peer.usable for peer in self._peers()))

    @property
    def active(self) -> bool:
        """Whether rooms need it now, or did a moment ago."""
        awake = any(peer.usable and not peer.quiet for peer in self._peers())
        return bool(self.waiting or self._untold or awake)

    @property
    def vacant(self) -> list[Seat]:
        return [seat for seat in self.position.seats if not _serving(self._members.get(seat))]

    def add(self, room: ReceiverRoom) -> None:
        self.waiting[room.ticket] = room
        self._used_at = self._node.timers.now
        self._bind(room)

    def remove(self, room: ReceiverRoom) -> None:
        self.waiting.pop(room.ticket, None)

    def bind_waiting(self) -> None:
        for room in list(self.waiting.values()):
            self._bind(room)

    def seek_if_vacant(self) -> None:
        if self.vacant and not self._dissolved:
            self._instance.seek()

    def keep_untold(self, peer: PrefillPeer, opening: Open, room: ReceiverRoom) -> None:
        if self._dissolved or self._node.stopped or len(opening.repeats) > _MOST_REPEATS:
            return
        seat = peer.position.seat
        forget = partial(self._forget_untold, (seat, room.ticket))
        self._untold[seat, room.ticket] = _Untold(peer.peer, opening, room, forget)
        self._node.hold_failure(forget)
        if successor := self._members.get(seat):
            self.tell_untold(successor)

    def tell_untold(self, peer: PrefillPeer) -> None:
        if not (peer.usable and peer.plan and peer.share):
            return
        for key in [key for key in self._untold if key[0] == peer.position.seat]:
            incarnation, opening, room, forget = self._untold[key]
            forget()
            # A successor never had the room, and would fail the next use of its id instead.
            if peer.share.takes_part and peer.peer == incarnation:
                peer.tell_failed(opening, room)

    def fail_waiting(self, peer: PrefillPeer, error: TransferError) -> None:
        if peer.last_rooms is None:  # rooms that a draining rank won't serve wait for its successor
            for room in list(self.waiting.values()):
                room.fail(error)

    def rank_found(self, rank: RankInfo) -> None:
        """Pair with a rank, unless its seat is held by one with a better claim."""
        phase, seat = rank.presence.phase, rank.presence.position.seat
        holder = self._members.get(seat)
        if any(peer.usable and peer.peer == rank.incarnation for peer in self._peers()):
            return
        if holder and holder.usable and phase == "draining":
            return
        # A holder that has not registered may be one that was remembered, and has died since.
        settled = holder and _serving(holder) and holder.theirs
        if (settled and phase != "started") or self._node.stopped:
            return
        self.pair_with(rank)

    def pair_with(self, rank: RankInfo) -> None:
        seat = rank.presence.position.seat
        holder = self._members.get(seat)
        if len(self._node.pairings) >= limits.PEERS:
            reason = f"{self._node.name} is at its limit of {limits.PEERS} peers"
            for room in list(self.waiting.values()):
                room.fail(TransferError(ErrorCode.LIMIT, reason))
            return
        known = self._instance.recall(rank.incarnation)
        self._members[seat] = PrefillPeer(self._node, self, rank, known=known)
        self._node.timers.ensure(self._end_if_idle, self._node.config.idle_timeout_s)
        if holder and holder.usable:
            self._retiring.append(holder)
            self._drop_unless_draining(holder)

    def lost(self, peer: PrefillPeer) -> None:
        """`peer` takes no more new rooms."""
        if self._dissolved:
            return
        self._retiring = [other for other in self._retiring if other.usable]
        if not any(other.usable for other in self._peers()):
            self._members, self._shares = {}, {}
            self._node.timers.cancel(self._end_if_idle)
        self._instance.lost(self, peer.peer)

    def dissolve(self) -> None:
        self._dissolved = True
        self._node.timers.cancel(self._end_if_idle)
        for key in list(self._untold):
            self._forget_untold(key)
        for peer in self._peers():
            self._drop_unless_draining(peer)
        for room in list(self.waiting.values()):
            if room.opened_at:
                room.fail(self._plan_changed(next(iter(room.opened_at.values()))))
                room.forget()
        self.waiting = {}

    def replan(self) -> None:
        pools = {seat: peer.theirs.pool for seat, peer in self._members.items() if peer.theirs}
        if len(pools) < len(self.position.seats):
            return
        try:
            for peer in self._members.values():
                peer.check_needs()
            routes, refusal = plan(pools, ours := self._node.config.pool), None
            for seat in routes:
                if uses_other_forms(pools[seat], ours, routes[seat]):
                    self._members[seat].check_needs(FORMS)
        except TransferError as error:
            pair = f"{self._node.name} can't pair with {self._instance}"
            routes, refusal = {}, Failure.of(TransferError(error.code, f"{pair}: {error}"))
        shares = self._shares = {seat: Share(routes.get(seat), refusal) for seat in pools}
        for peer in self._peers():
            share = shares[peer.position.seat]
            if peer.share == share:
                peer.renew(share)
            elif peer.usable and peer is self._members.get(peer.position.seat):
                if peer.share is None:
                    peer.assign(share)
                else:
                    peer.end(self._plan_changed(peer))
        self.bind_waiting()

    def why_unbound(self) -> str:
        name, name_seat = self._instance, self.position.name_seat
        if vacant := self.vacant:
            draining = any(peer.usable and peer.last_rooms is not None for peer in self._peers())
            what = "is shutting down, with no successor" if draining else "did not answer"
            return f"{name} {', '.join(map(name_seat, vacant))} {what}"
        late = [seat for seat, peer in self._members.items() if peer.plan is None]
        return f"{name} {', '.join(map(name_seat, late))} did not finish pairing"

    def _peers(self) -> list[PrefillPeer]:
        return [*self._retiring, *self._members.values()]

    def _forget_untold(self, key: tuple[Seat, int]) -> None:
        self._node.release_failure(self._untold.pop(key).forget)

    def _end_if_idle(self) -> None:
        """End all pairings together, since a plan needs each of them. The next room pairs again."""
        timers, patience_s = self._node.timers, self._node.config.idle_timeout_s
        peers = [peer for peer in self._peers() if peer.usable]
        if self._untold or not all(peer.idle for peer in peers):
            self._used_at = timers.now
        if (left_s := self._used_at + patience_s - timers.now) > 1e-6:
            timers.set(self._end_if_idle, left_s)
            return
        reason = f"{self._node.name} has had no room for it in {patience_s:g} s"
        for peer in peers:
            if peer.theirs and peer.last_rooms is None:
                self._instance.remember(peer.peer)
            peer.end(TransferError(ErrorCode.CLOSED, reason))

    def _bind(self, room: ReceiverRoom) -> None:
        """Open `room` at each source that can hear, so that failures cross while one is missing."""
        missing = not self._shares
        for seat, share in self._shares.items():
            if room.instance is None:  # it was forgotten meanwhile
                return
            if source := room.opened_at.get(seat):
                if source.share is not share:
                    room.fail(self._plan_changed(source))
            elif share.takes_part:
                candidates = (*self._retiring, self._members[seat])
                current = (p for p in candidates if p.share is share and p.take(room.id))
                if source := next(current, None):
                    room.open_at(source)
                missing |= source is None
        if not missing:
            room.bound()

    def _plan_changed(self, peer: PrefillPeer) -> TransferError:
        reason = f"the plan between {self._node.name} and {peer.name} changed"
        return TransferError(ErrorCode.PEER_LOST, reason)

    def _drop_unless_draining(self, peer: PrefillPeer) -> None:
        if peer.last_rooms is None:
            reason = f"{self._node.name} lost {peer.name}: another process has taken its place"
            peer.end(TransferError(ErrorCode.PEER_LOST, reason))


def _serving(peer: PrefillPeer | None) -> bool:
    return peer is not None and peer.usable and peer.last_rooms is None
