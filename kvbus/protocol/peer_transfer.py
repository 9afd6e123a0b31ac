"""A sender's share of a room for one of its receivers."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from kvbus.errors import TransferError
from kvbus.layout.moves import Move, mismatch, pages_for
from kvbus.layout.spec import AUX, KV
from kvbus.messages.wire import HANDOFF, Failure, Open, Status, TransferInfo
from kvbus.protocol.inputs import Chunk
from kvbus.protocol.ports import Lists
from kvbus.protocol.room import Request

if TYPE_CHECKING:
    from kvbus.protocol.decode_peer import DecodePeer
    from kvbus.protocol.sender import SenderRoom


class PeerTransfer:
    """Turns a room's chunks into moves for one decode rank, and vouches for them when all are out.

    To vouch is to send a Status without a failure, and a receiver needs one to succeed. It is sent
    only after the last byte has been read, and only if the room is still live. An abort is queued
    before its pages are given back, so bytes read after that are never vouched for.
    """

    def __init__(self, room: SenderRoom, peer: DecodePeer, opening: Open) -> None:
        self.room = room
        self.peer = peer
        self.opening = opening
        self.ticket = opening.ticket
        self.info: TransferInfo | None = None
        self.confirmed = False
        self._checksum = 0
        self._aux: bytes | None = None
        self._target: Lists = {}
        self._shipped_bytes = self._sent_bytes = 0
        self._final: tuple[int, dict[str, int]] | None = None
        self._failure: Failure | None = None
        peer.add_transfer(self)

    @property
    def pending_bytes(self) -> int:
        return self._shipped_bytes - self._sent_bytes

    def informed(self, info: TransferInfo) -> None:
        if self.info is not None or info.prefix_tokens > info.num_tokens:
            raise self.peer.violation("a second or impossible TransferInfo")
        if self.peer.one_sided:
            self._target = self._read_lists(info)
        self.info = info
        if self.opening.queued:
            self.room.progress()

    def check_labels(self, request: Request) -> None:
        for field in ("tag", "weights_version"):
            ours, theirs = getattr(request, field), getattr(self.opening, field)
            # A receiver with no label may have opened the room only to abort it.
            if ours != theirs and (theirs is not None or self.info):
                raise self._differs(field, ours, theirs)
        for key, theirs in self.opening.origin.items():
            if (ours := request.origin.get(key, theirs)) != theirs:
                raise self._differs(key, ours, theirs)

    def _differs(self, what: str, ours: str | None, theirs: str | None) -> TransferError:
        handoff = self.opening.kind == HANDOFF
        here, there = ("prefill", "decode") if handoff else ("the sender", "the receiver")
        return mismatch(
            f"{what} differs in room {self.room.id}: {here} has {ours!r}, {there} has {theirs!r}"
        )

    def check_counts(self, num_tokens: int, has_aux: bool) -> None:
        assert self.info is not None
        info, page_size = self.info, self.peer.sections.target.page_size
        ours = pages_for(num_tokens, page_size) * page_size if info.whole_pages else num_tokens
        if ours != info.num_tokens:
            raise mismatch(
                f"num_tokens differs in room {self.room.id}: the sender has {num_tokens}, "
                f"and {self.peer.name} expects {info.num_tokens}"
            )
        if info.wants_aux and self.peer.sections.aux and not has_aux:
            raise mismatch(
                f"aux differs in room {self.room.id}: {self.peer.name} gave an aux_index, "
                "and the sender gave none"
            )

    def moves(self, chunk: Chunk, num_tokens: int, *, last: bool) -> list[Move]:
        """What `chunk` means for this receiver. Raises if it leaves the receiver short."""
        assert self.info is not None
        sections, prefix = self.peer.sections, self.info.prefix_tokens
        tokens = range(max(chunk.tokens.start, prefix), min(chunk.tokens.stop, num_tokens))
        if chunk.tokens and (had := max(chunk.follows, prefix)) < chunk.tokens.start:
            raise mismatch(
                f"tokens {had} to {chunk.tokens.start} of room {self.room.id} were skipped, "
                f"but {self.peer.name} has a prefix of only {prefix}"
            )
        first_page = chunk.tokens.start // sections.source.page_size
        moves = list(sections.kv(tokens, chunk.layers, first_page))
        if last and sections.has_state:
            moves += sections.state(num_tokens, _counts(chunk), self.info)
        if last and self.info.wants_aux:
            moves += sections.aux
        return moves

    def ship(self, moves: list[Move], source: Lists, priority: int) -> None:
        if moves and self.peer.link:
            self._shipped_bytes += sum(map(self.peer.sections.nbytes, moves))
            self.peer.link.ship(self.ticket, moves, source, self._target, priority)

    def finish(self, chunk: Chunk, num_tokens: int) -> None:
        self._final = num_tokens, _counts(chunk) if chunk.state else {}
        self.count_sent(0)

    def summed(self, checksum: int) -> None:
        self._checksum += checksum

    def aux_read(self, data: bytes) -> None:
        self._aux = (self._aux or b"") + data

    def count_sent(self, nbytes: int) -> None:
        self._sent_bytes += nbytes
        if self._final and not self.pending_bytes:
            num_tokens, state_counts = self._final
            status = Status(
                self.ticket,
                num_tokens=num_tokens,
                state_counts=state_counts,
                nbytes=self._sent_bytes,
                aux=self._aux,
                checksum=self.peer.seal(self._checksum),
            )
            self.peer.send(status)

    def fail(self, error: TransferError) -> None:
        self._failure = Failure.of(error)
        link = self.peer.link
        stopped = link is None or not self.pending_bytes or link.cancel(self.ticket)
        if stopped or not self.peer.one_sided:
            self.cancelled()
        else:
            self.peer.send(Status(self.ticket, self._failure, writing=True))

    def cancelled(self) -> None:
        """No write of the failed room is left, so the receiver may free its pages."""
        self.peer.send(Status(self.ticket, self._failure))
        self.peer.remove_transfer(self)

    def confirm(self) -> None:
        """The receiver has it all."""
        self.confirmed = True
        self.peer.remove_transfer(self)

    def _read_lists(self, info: TransferInfo) -> Lists:
        """A one-sided sender turns these into addresses, so they must fit the peer's pool."""
        target = self.peer.sections.target
        counts = {KV: pages_for(info.num_tokens, target.page_size), **info.state_counts}
        counts[AUX] = int(info.wants_aux)
        if any(len(info.lists.get(name, b"")) != 8 * count for name, count in counts.items()):
            raise self.peer.violation("index lists of the wrong length")
        lists = {name: np.frombuffer(info.lists.get(name, b""), "<i8") for name in counts}
        for name, capacity in target.capacity().items():
            if len(lists.get(name, ())) and lists[name].view("<u8").max() >= capacity:
                raise self.peer.violation("a page that lies outside its pool")
        return lists


def _counts(chunk: Chunk) -> dict[str, int]:
    return {name: len(indices) for name, indices in chunk.state.items()}
