"""One use of a room id on a prefill rank, from whichever side opens it first."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kvbus.errors import TransferError
from kvbus.layout.moves import mismatch, pages_for
from kvbus.layout.spec import AUX, KV, Seat
from kvbus.messages.wire import HANDOFF, Open, Status
from kvbus.protocol.decode_group import DecodeGroup
from kvbus.protocol.inputs import Chunk
from kvbus.protocol.peer_transfer import PeerTransfer
from kvbus.protocol.ports import Lists
from kvbus.protocol.room import Request, Room, Watcher, join_names
from kvbus.protocol.states import SENDER, Event, State

if TYPE_CHECKING:
    from kvbus.protocol.decode_peer import DecodePeer
    from kvbus.protocol.prefill import PrefillNode


class SenderRoom(Room):
    """The prefill side of a room: it gathers its receivers, and then ships each chunk to each.

    It exists from the first word of either side. The caller's `sender()` claims it, and each
    receiver's Open joins it. After a failure it stays until all of those have heard why.
    """

    TABLE = SENDER
    _node: PrefillNode

    def __init__(self, node: PrefillNode, room_id: int, kind: str, claim: int) -> None:
        super().__init__(node, room_id)
        self.stats.sends, self.stats.kind, self.stats.claim = True, kind, claim
        self.group: DecodeGroup | None = None
        self.transfers: dict[Seat, PeerTransfer] = {}
        self._declared: tuple[int | None, Lists] | None = None
        self._chunks: list[Chunk] = []
        self._covered = 0
        self._confirmed = 0  # how many receivers have
        self._slowed_since: float | None = None
        self._forgotten = False

    @property
    def has_input(self) -> bool:
        return bool(self._chunks) or self.state > State.WAITING

    # ---- From the caller ----

    def claim(self, request: Request, watcher: Watcher, *, shared: bool = False) -> None:
        self._is_claim = shared
        self._watch(request, watcher)
        self.advance()

    def init(self, num_tokens: int | None, aux: Lists) -> None:
        self._declared = num_tokens, aux
        if self.state is not State.GATHERING:
            self.progress()
        self.advance()

    def send(self, chunk: Chunk) -> None:
        if self.live:
            self.stats.input_at = self.stats.input_at or self._node.timers.now
            self._chunks.append(chunk)
            self.advance()

    # ---- From receivers ----

    def admits(self, peer: DecodePeer, group: DecodeGroup) -> bool:
        """Whether this is the use of the id that `peer`'s next Open belongs to."""
        same_group = self.group is None or self.group.key == group.key
        unstarted = self.state in (State.GATHERING, State.FAILED)
        return same_group and unstarted and peer.seat not in self.transfers

    def join(self, peer: DecodePeer, group: DecodeGroup, opening: Open) -> None:
        if self.group is not group:
            self._leave_group()
            self.group = group
            group.add_room(self)
        self.stats.asked_at = self.stats.asked_at or self._node.timers.now
        transfer = self.transfers[peer.seat] = PeerTransfer(self, peer, opening)
        if self.error:
            transfer.fail(self.error)
        self.advance()

    def heard(self, transfer: PeerTransfer, status: Status) -> None:
        if status.failure:
            self.fail(status.failure.error())
        elif self.live:
            if self.state is not State.CONFIRMING or transfer.pending_bytes:
                raise transfer.peer.violation("a Success for a room that was not yet sent")
            # Receivers time the wire better: a sender's writes end in a socket buffer.
            self.stats.wire_s = max(status.wire_s, self.stats.wire_s if self._confirmed else 0.0)
            self._confirmed += 1
            transfer.confirm()
            self.progress()
            if self._confirmed == len(self.transfers):
                self._step(Event.COMPLETE)
                self.forget()

    def sent(self, transfer: PeerTransfer, nbytes: int, started: float, ended: float) -> None:
        if self.live:
            self.stats.count(nbytes, started, ended)
            self.progress()
            transfer.count_sent(nbytes)

    # ---- Going on ----

    def advance(self) -> None:
        """Go as far as what is known allows."""
        if not self.live:
            self._forget_if_all_know()
            return
        try:
            if self.state is State.GATHERING:
                self._gather()
            if self.live and self.state is not State.GATHERING and self._declared:
                self._send_chunks(*self._declared)
        except TransferError as error:
            self.fail(error)

    def forget(self) -> None:
        self._forgotten = True
        self.transfers = {}  # they refer back to it, and a cycle would wait for the collector
        self._node.remove_room(self)
        self._leave_group()
        self._node.release_failure(self.forget)

    def withdraw(self) -> None:
        """End a claim that no receiver has joined, as if it had never been opened."""
        self.live, self._watcher = False, None
        self._node.timers.cancel(self._check_deadline)
        self.forget()

    def waits_for(self) -> str:
        if self.request is None:
            handoff, kind = self.stats.kind == HANDOFF, f"no sender of kind {self.stats.kind!r}"
            return "prefill's scheduler did not open a sender" if handoff else f"{kind} was opened"
        if self.state is State.GATHERING:
            return self._who_is_missing()
        if self._declared is None:
            return "the sender's init() was not called"
        if self._chunks and self._is_slowed():
            return "an operator has slowed this rank down"
        if self._chunks:
            return "a chunk's `ready` event did not fire, or its page list is still on the device"
        if late := [
            transfer.peer.name for transfer in self.transfers.values() if transfer.pending_bytes
        ]:
            return f"{', '.join(late)} took no more bytes"
        if self.state is State.CONFIRMING:
            late = [
                transfer.peer.name for transfer in self.transfers.values() if not transfer.confirmed
            ]
            return f"{', '.join(late)} did not confirm"
        return f"send() gave only {self._covered} of {self.stats.num_tokens} tokens in every layer"

    def _gather(self) -> None:
        group = self.group
        if group and group.refusal:
            self.fail(group.refusal)
        if self.request is None or group is None or not self.live:
            return
        infos = []
        for transfer in self.transfers.values():
            transfer.check_labels(self.request)
            if transfer.info:
                infos.append(transfer.info)
        if len(infos) < len(self.transfers) or not self._has_every_transfer():
            return
        peers = [transfer.peer for transfer in self.transfers.values()]
        self.stats.prefix_tokens = min([info.prefix_tokens for info in infos])
        self.stats.transport = join_names(*[peer.transport for peer in peers])
        self.stats.aux_path = join_names(
            *[peer.aux_path for peer, info in zip(peers, infos, strict=True) if info.wants_aux]
        )
        self._step(Event.GATHERED)

    def _send_chunks(self, declared_tokens: int | None, aux: Lists) -> None:
        if self.stats.num_tokens is None:
            self.stats.num_tokens = self._agree(declared_tokens, AUX in aux)
        if self._chunks and self.state is State.WAITING:
            self._step(Event.INPUT)
            self._inject_failure()
        while self._chunks:
            if self._is_slowed() or not self._is_ready(self._chunks[0].is_ready):
                self._node.poller.watch(self.advance)
                return
            self._slowed_since = None
            self._node.poller.unwatch(self.advance)
            self._dispatch(self._chunks.pop(0), declared_tokens, aux)

    def _agree(self, num_tokens: int | None, has_aux: bool) -> int:
        if num_tokens is None:  # take the most exact count that a receiver gave
            infos = [transfer.info for transfer in self.transfers.values() if transfer.info]
            num_tokens = min((info.whole_pages, info.num_tokens) for info in infos)[1]
        for transfer in self.transfers.values():
            transfer.check_counts(num_tokens, has_aux)
        return num_tokens

    def _is_queued(self) -> bool:
        return any(each.opening.queued and not each.info for each in self.transfers.values())

    def _is_slowed(self) -> bool:
        """Only a hand-off is, so that a slowed decode can still be emptied."""
        if not (delay_s := self._node.chunk_delay_s) or self.stats.kind != HANDOFF:
            return False
        now = self._node.timers.now
        self._slowed_since = self._slowed_since or now
        return now < self._slowed_since + delay_s

    def _dispatch(self, chunk: Chunk, declared_tokens: int | None, aux: Lists) -> None:
        num_tokens = self.stats.num_tokens or 0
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
            num_tokens = self.stats.num_tokens = self._agree(self._covered, AUX in aux)

        shipments = [
            (transfer, transfer.moves(chunk, num_tokens, last=last))
            for transfer in self.transfers.values()
        ]
        self.progress()
        priority = self.request.priority if self.request else 0
        for transfer, moves in shipments:
            transfer.ship(moves, {KV: chunk.pages, **chunk.state, **aux}, priority)
        if last:
            self._step(Event.LAST_CHUNK)
            for transfer in self.transfers.values():
                transfer.finish(chunk, num_tokens)

    def _needs_no_pages(self, num_tokens: int) -> bool:
        cached = (self.stats.prefix_tokens or 0) >= num_tokens
        return cached or not any(
            transfer.peer.sections.has_kv for transfer in self.transfers.values()
        )

    def _miscount(self, sent: int, expected: int) -> TransferError:
        return mismatch(
            f"num_tokens differs in room {self.id}: the sender's pages hold {sent}, "
            f"and the receiver expects {expected}"
        )

    def _failed(self, error: TransferError) -> None:
        self._chunks.clear()
        self._node.poller.unwatch(self.advance)
        for transfer in self.transfers.values():
            if not transfer.confirmed:
                transfer.fail(error)
        self._node.hold_failure(self.forget)
        self._forget_if_all_know()

    def _forget_if_all_know(self) -> None:
        if not self._forgotten and self.request is not None and self._has_every_transfer():
            self.forget()

    def _has_every_transfer(self) -> bool:
        receivers = self.group.receivers if self.group else None
        return receivers is not None and all(map(self.transfers.__contains__, receivers))

    def _leave_group(self) -> None:
        if self.group:
            self.group.remove_room(self)

    def _who_is_missing(self) -> str:
        group = self.group
        if group is None:
            handoff, kind = self.stats.kind == HANDOFF, f"receiver of kind {self.stats.kind!r}"
            return f"no {'decode rank' if handoff else kind} opened it"
        seats, did = group.unpaired, "did not pair"
        if not seats:
            seats = [seat for seat in group.receivers or () if seat not in self.transfers]
            did = "did not open it"
        if not seats:
            seats = [seat for seat, transfer in self.transfers.items() if transfer.info is None]
            did = "did not call init(), or its `ready` event did not fire"
        return f"{group.name} {', '.join(map(group.position.name_seat, seats))} {did}"
