"""One use of a room id on a prefill rank, from whichever side opens it first."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kvbus.errors import TransferError
from kvbus.layout.moves import mismatch, pages_for
from kvbus.layout.spec import AUX, KV, Seat
from kvbus.messages.wire import Open, Status
from kvbus.protocol.inputs import Chunk
from kvbus.protocol.leg import Leg
from kvbus.protocol.ports import Lists
from kvbus.protocol.room import READY_POLL_S, Request, Room, Watcher, join_names
from kvbus.protocol.roster import Roster
from kvbus.protocol.states import SENDER, Event, State

if TYPE_CHECKING:
    from kvbus.protocol.decode_peer import DecodePeer
    from kvbus.protocol.prefill import PrefillNode


class SenderRoom(Room):
    TABLE = SENDER
    _node: PrefillNode

    def __init__(self, node: PrefillNode, room_id: int) -> None:
        super().__init__(node, room_id)
        self.roster: Roster | None = None
        self.legs: dict[Seat, Leg] = {}
        self._declared: tuple[int | None, Lists] | None = None
        self._chunks: list[Chunk] = []
        self._covered = 0
        self._confirmed = 0  # legs
        self._slowed_since: float | None = None
        self._forgotten = False
        node.rooms.setdefault(room_id, []).append(self)

    @property
    def has_input(self) -> bool:
        return bool(self._chunks) or self.state > State.WAITING

    # ---- From the caller ----

    def claim(self, request: Request, watcher: Watcher) -> None:
        self._watch(request, watcher)
        self.advance()

    def init(self, num_tokens: int | None, aux: Lists) -> None:
        self._declared = num_tokens, aux
        if self.state is not State.GATHERING:
            self.progress()
        self.advance()

    def send(self, chunk: Chunk) -> None:
        if self.live:
            self.tally.input_at = self.tally.input_at or self._node.timers.now
            self._chunks.append(chunk)
            self.advance()

    # ---- From receivers ----

    def admits(self, peer: DecodePeer, roster: Roster) -> bool:
        """Whether this is the use of the id that `peer`'s next Open belongs to."""
        same_group = self.roster is None or self.roster.key == roster.key
        unstarted = self.state in (State.GATHERING, State.FAILED)
        return same_group and unstarted and peer.seat not in self.legs

    def join(self, peer: DecodePeer, roster: Roster, opening: Open) -> None:
        if self.roster is not roster:
            self._leave_roster()
            self.roster = roster
            roster.rooms[self] = None
        self.tally.asked_at = self.tally.asked_at or self._node.timers.now
        leg = self.legs[peer.seat] = Leg(self, peer, opening)
        if self.error:
            leg.fail(self.error)
        self.advance()

    def heard(self, leg: Leg, status: Status) -> None:
        if status.failure:
            self.fail(status.failure.error())
        elif self.live:
            if self.state is not State.CONFIRMING or leg.pending_bytes:
                raise leg.peer.violation("a Success for a room that was not yet sent")
            # Receivers time the wire better: a sender's writes end in a socket buffer.
            self.tally.wire_s = max(status.wire_s, self.tally.wire_s if self._confirmed else 0.0)
            self._confirmed += 1
            leg.confirmed = True
            leg.close()
            self.progress()
            if self._confirmed == len(self.legs):
                self._step(Event.COMPLETE)
                self.forget()

    def sent(self, leg: Leg, nbytes: int, started: float, ended: float) -> None:
        if self.live:
            self.tally.count(nbytes, started, ended)
            self.progress()
            leg.count_sent(nbytes)

    # ---- Going on ----

    def advance(self) -> None:
        """Go as far as what is known allows."""
        if not self.live:
            self._forget_if_all_know()
            return
        try:
            if self.state is State.GATHERING:
                self._gather()
            if self.state is not State.GATHERING and self._declared:
                self._send_chunks(*self._declared)
        except TransferError as error:
            self.fail(error)

    def forget(self) -> None:
        self._forgotten = True
        self.legs = {}  # they refer back to it, and a cycle would wait for the collector
        uses = self._node.rooms[self.id]
        uses.remove(self)
        if not uses:
            del self._node.rooms[self.id]
        self._leave_roster()
        self._node.release_failure(self.forget)

    def waits_for(self) -> str:
        if self.request is None:
            return "prefill's scheduler did not open a sender"
        if self.state is State.GATHERING:
            return self._who_is_missing()
        if self._declared is None:
            return "the sender's init() was not called"
        if self._chunks and self._is_slowed():
            return "an operator has slowed this rank down"
        if self._chunks:
            return "a chunk's `ready` event did not fire, or its page list is still on the device"
        if late := [leg.peer.name for leg in self.legs.values() if leg.pending_bytes]:
            return f"{', '.join(late)} took no more bytes"
        if self.state is State.CONFIRMING:
            late = [leg.peer.name for leg in self.legs.values() if not leg.confirmed]
            return f"{', '.join(late)} did not confirm"
        return f"send() gave only {self._covered} of {self.tally.num_tokens} tokens in every layer"

    def _gather(self) -> None:
        roster = self.roster
        if roster and roster.refusal:
            raise roster.refusal
        if self.request is None or roster is None:
            return
        infos = []
        for leg in self.legs.values():
            leg.check_labels(self.request)
            if leg.info:
                infos.append(leg.info)
        if len(infos) < len(self.legs) or not self._has_every_leg():
            return
        peers = [leg.peer for leg in self.legs.values()]
        self.tally.prefix_tokens = min([info.prefix_tokens for info in infos])
        self.tally.transport = join_names(*[peer.transport for peer in peers])
        self.tally.aux_path = join_names(
            *[peer.aux_path for peer, info in zip(peers, infos, strict=True) if info.wants_aux]
        )
        self._step(Event.GATHERED)

    def _send_chunks(self, declared_tokens: int | None, aux: Lists) -> None:
        if self.tally.num_tokens is None:
            self.tally.num_tokens = self._agree(declared_tokens, AUX in aux)
        if self._chunks and self.state is State.WAITING:
            self._step(Event.INPUT)
            self._inject_failure()
        while self._chunks:
            if self._is_slowed() or not self._is_ready(self._chunks[0].is_ready):
                self._node.timers.ensure(self.advance, READY_POLL_S)
                return
            self._slowed_since = None
            self._dispatch(self._chunks.pop(0), declared_tokens, aux)

    def _agree(self, num_tokens: int | None, has_aux: bool) -> int:
        if num_tokens is None:  # take the most exact count that a receiver gave
            infos = [leg.info for leg in self.legs.values() if leg.info]
            num_tokens = min((info.whole_pages, info.num_tokens) for info in infos)[1]
        for leg in self.legs.values():
            leg.check_counts(num_tokens, has_aux)
        return num_tokens

    def _is_slowed(self) -> bool:
        if not (delay_s := self._node.chunk_delay_s):
            return False
        now = self._node.timers.now
        self._slowed_since = self._slowed_since or now
        return now < self._slowed_since + delay_s

    def _dispatch(self, chunk: Chunk, declared_tokens: int | None, aux: Lists) -> None:
        num_tokens = self.tally.num_tokens or 0
        page_size = self._node.config.pool.page_size
        if chunk.tokens and chunk.tokens.stop > pages_for(num_tokens, page_size) * page_size:
            raise self._miscount(chunk.tokens.stop, num_tokens)
        if self.state is State.CONFIRMING:
            return
        self._covered = max(chunk.covered, 0)
        last = chunk.last
        if last is None:
            # Even with no pages needed, only an empty send ends it early: aux may be unwritten.
            empty = not chunk.tokens and chunk.covered >= 0
            last = chunk.covered >= num_tokens or (empty and self._needs_no_pages(num_tokens))
        if last and self._covered < num_tokens and not self._needs_no_pages(num_tokens):
            if declared_tokens is not None:
                raise self._miscount(self._covered, num_tokens)
            num_tokens = self.tally.num_tokens = self._agree(self._covered, AUX in aux)

        shipments = [(leg, leg.moves(chunk, num_tokens, last=last)) for leg in self.legs.values()]
        self.progress()
        priority = self.request.priority if self.request else 0
        for leg, moves in shipments:
            leg.ship(moves, {KV: chunk.pages, **chunk.state, **aux}, priority)
        if last:
            self._step(Event.LAST_CHUNK)
            for leg in self.legs.values():
                leg.finish(chunk, num_tokens)

    def _needs_no_pages(self, num_tokens: int) -> bool:
        cached = (self.tally.prefix_tokens or 0) >= num_tokens
        return cached or not any(leg.peer.sections.has_kv for leg in self.legs.values())

    def _miscount(self, sent: int, expected: int) -> TransferError:
        return mismatch(
            f"num_tokens differs in room {self.id}: the sender's pages hold {sent}, "
            f"and the receiver expects {expected}"
        )

    def _failed(self, error: TransferError) -> None:
        self._chunks.clear()
        self._node.timers.cancel(self.advance)
        for leg in self.legs.values():
            if not leg.confirmed:
                leg.fail(error)
        self._node.hold_failure(self.forget)
        self._forget_if_all_know()

    def _forget_if_all_know(self) -> None:
        if not self._forgotten and self.request is not None and self._has_every_leg():
            self.forget()

    def _has_every_leg(self) -> bool:
        receivers = self.roster.receivers if self.roster else None
        return receivers is not None and all(map(self.legs.__contains__, receivers))

    def _leave_roster(self) -> None:
        if self.roster:
            self.roster.rooms.pop(self, None)

    def _who_is_missing(self) -> str:
        roster = self.roster
        if roster is None:
            return "no decode rank opened it"
        seats, did = roster.unpaired, "did not pair"
        if not seats:
            seats = [seat for seat in roster.receivers or () if seat not in self.legs]
            did = "did not open it"
        if not seats:
            seats = [seat for seat, leg in self.legs.items() if leg.info is None]
            did = "did not call init(), or its `ready` event did not fire"
        return f"{roster.name} {', '.join(map(roster.position.name_seat, seats))} {did}"
