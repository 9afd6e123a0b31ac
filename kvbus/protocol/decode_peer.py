"""A prefill rank's end of a pairing."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kvbus import limits
from kvbus.errors import ErrorCode, TransferError
from kvbus.layout.moves import Sections
from kvbus.layout.spec import Seat
from kvbus.messages.wire import (
    Failure,
    Message,
    Open,
    Plan,
    Progress,
    Registration,
    Reset,
    Status,
    TransferInfo,
)
from kvbus.protocol.decode_group import DecodeGroup
from kvbus.protocol.pairing import BEATS_PER_TIMEOUT, Pairing, rank_name
from kvbus.protocol.peer_transfer import PeerTransfer
from kvbus.protocol.ports import Handshake, SendLink
from kvbus.protocol.states import PairingEvent, PairingState

if TYPE_CHECKING:
    from kvbus.protocol.prefill import PrefillNode


class DecodePeer(Pairing):
    """A decode rank, as the prefill rank that is paired with it sees it.

    It holds the lease for one-sided writes. Heartbeats are numbered, and the peer echoes the latest
    that it has heard. A write may start until the peer's `peer_timeout` after an echoed heartbeat
    was *sent*. That was before the peer heard it, so the peer knows on its own clock when the last
    write can have started, and no two clocks are compared. A frozen or cut-off sender gets no
    echoes, and so stops by itself.
    """

    _node: PrefillNode
    seat: Seat  # set by its Registration

    def __init__(self, node: PrefillNode, peer: int, pairing_id: int) -> None:
        super().__init__(node, peer, pairing_id, node.draw_id(), "a decode rank")
        self.transfers: dict[int, PeerTransfer] = {}
        self.link: SendLink | None = None
        self._group: DecodeGroup | None = None
        self._beat_times = {0: node.timers.now}
        self._lease_from = node.timers.now
        self._link_closed = False

    def add_transfer(self, transfer: PeerTransfer) -> None:
        self.transfers[transfer.ticket] = transfer

    def remove_transfer(self, transfer: PeerTransfer) -> None:
        self.transfers.pop(transfer.ticket, None)

    # ---- From the link ----

    def progressed(self, ticket: int) -> None:
        self.heard_at = self._timers.now
        if transfer := self.transfers.get(ticket):
            transfer.room.progress()

    def sent(self, ticket: int, nbytes: int, started: float, ended: float) -> None:
        if transfer := self.transfers.get(ticket):
            transfer.room.sent(transfer, nbytes, started, ended)

    def summed(self, ticket: int, checksum: int) -> None:
        if transfer := self.transfers.get(ticket):
            transfer.summed(checksum)

    def aux_read(self, ticket: int, data: bytes) -> None:
        if transfer := self.transfers.get(ticket):
            transfer.aux_read(data)

    def cancelled(self, ticket: int) -> None:
        if transfer := self.transfers.get(ticket):
            transfer.cancelled()

    def link_closed(self) -> None:
        self._link_closed = True
        if self.state is PairingState.FENCING:
            self._step(PairingEvent.FENCED)
            self._node.track_writes(self)
            self._reset(self.end_error, writing=False)

    # ---- From the peer ----

    def was_reset(self, reset: Reset) -> None:
        self.end(reset.failure.error(), tell=reset.writing)

    def _handle(self, message: Message) -> None:
        match message:
            case Open() if self._group and self.takes_part and message.ticket not in self.transfers:
                self._on_open(self._group, message)
            case TransferInfo(ticket):
                if (transfer := self.transfers.get(ticket)) and transfer.room.live:
                    transfer.informed(message)
                    transfer.room.advance()
            case Status(ticket):
                if transfer := self.transfers.get(ticket):
                    transfer.room.heard(transfer, message)
            case Progress(ticket):
                if transfer := self.transfers.get(ticket):
                    transfer.room.progress()
            case Registration() if self.state is PairingState.REGISTERING:
                self._on_registration(message)
            case Plan() if self.theirs and self.state is PairingState.PLANNING:
                self._on_plan(self.theirs, message)
            case _:
                raise self.violation(f"an unexpected {type(message).__name__}")

    @property
    def takes_part(self) -> bool:
        return self.plan is not None and (self.plan.routes is not None or bool(self.plan.refusal))

    def _is_needed(self) -> bool:
        return bool(self.transfers or (self._group and self._group.waits_for(self)))

    def _on_registration(self, registration: Registration) -> None:
        role = registration.serves or "decode"
        self.name = rank_name(role, registration.instance, registration.pool.position)
        self._registered(registration)
        self.seat = registration.pool.position.seat
        self.send(self.ours)
        if self._node.draining:
            self.send(self._node.leaving())

    def _on_plan(self, theirs: Registration, plan: Plan) -> None:
        self.sections = Sections(self.ours.pool, theirs.pool, plan.routes or ())
        if plan.routes and not plan.refusal:
            if plan.transport not in [offer.transport for offer in self.ours.offers]:
                raise self.violation(f"a plan for {plan.transport!r}, which was not offered")
            handshake = Handshake(self.ours, theirs, self.sections)
            self.link = self._node.driver.accept(handshake, plan, self)
        self.plan = plan
        self._step(PairingEvent.PLANNED)
        self._extend_lease()
        if not plan.refusal:
            self._node.driver.paired(self.name, plan)
        self._group = self._node.group(theirs)
        self._group.add(self, theirs, plan)

    def _on_open(self, group: DecodeGroup, opening: Open) -> None:
        self.opens += 1
        if opening.repeats and self._node.has_heard(self.peer, opening):
            return
        if len(self.transfers) < limits.OPEN_ROOMS:
            self._node.join(self, group, opening)
            return
        reason = f"{self.name} is over the limit of {limits.OPEN_ROOMS} open rooms"
        self.send(Status(opening.ticket, Failure.of(TransferError(ErrorCode.LIMIT, reason))))

    # ---- The lease ----

    def _send_beat(self, *, awake: bool) -> None:
        self._beat += 1
        self._beat_times[self._beat] = self._timers.now
        self._beat_times.pop(self._beat - 4 * BEATS_PER_TIMEOUT, None)
        super()._send_beat(awake=awake)

    def _heard_beat(self, beat: int) -> None:
        if self._beat_times.get(beat, self._lease_from) > self._lease_from:
            self._lease_from = self._beat_times[beat]
            self._extend_lease()

    def _extend_lease(self) -> None:
        if self.link and self.theirs and self.one_sided:
            self.link.extend_lease(self._lease_from + self.theirs.peer_timeout_s)

    def _ended(self, error: TransferError) -> bool:
        if self.link:
            self.link.close()
        for transfer in list(self.transfers.values()):
            transfer.room.fail(error)
        self.transfers.clear()
        if self._group:
            self._node.leave_group(self, self._group)
        if writing := self.one_sided and self.link is not None and not self._link_closed:
            self._node.track_writes(self)
        else:
            self._step(PairingEvent.FENCED)
        return writing
