"""Prefill's end of a link: the protocol's SendLink, on a real transport and threads."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from kvbus.errors import ErrorCode, TransferError
from kvbus.layout.moves import Move
from kvbus.layout.spec import KV
from kvbus.manager.link_threads import LinkContext
from kvbus.messages.wire import Plan
from kvbus.protocol.ports import Handshake, Lists, SendEvents
from kvbus.transport import Outlet, Piece, Span, Spans, copy
from kvbus.transport.checksums import Checksums
from kvbus.transport.send_worker import BATCH_BYTES, SendWorker

# Large, because a link's thread needs the GIL between pieces, and a busy scheduler is slow to
# give it up. Bounded, because rooms take turns by the piece.
PIECE_BYTES = 64 << 20
ONE_SIDED_PIECE_BYTES = 32 << 20
DEVICE_PIECE_BYTES = 256 << 20  # a link between devices runs dry at each piece's end, and is faster


class _Events:
    """A pairing's events, for a send worker's thread to call. Each is posted to the actor."""

    def __init__(self, shared: LinkContext, events: SendEvents) -> None:
        self.progressed = shared.posted(events.progressed)
        self.sent = shared.posted(events.sent)
        self.summed = shared.posted(events.summed)
        self.cancelled = shared.posted(events.cancelled)
        self.link_closed = shared.posted(events.link_closed)
        self.link_broken = partial(shared.threads.report_break, events)


class _AuxEvents(_Events):
    """Aux has no one-sided writes, so its worker has no say in when a room's writes have ended."""

    def __init__(self, shared: LinkContext, events: SendEvents) -> None:
        super().__init__(shared, events)
        self.cancelled = lambda ticket: None
        self.link_closed = lambda: None


class _StatusOutlet(Outlet):
    """Reads aux for the final Status, where the ranks share no memory."""

    def __init__(self, aux_read: Callable[[int, bytes], None]) -> None:
        self._aux_read = aux_read

    def write(self, piece: Piece, progress: Callable[[], None]) -> None:
        packed = np.empty(piece.nbytes, np.uint8)
        for block in piece.host_blocks():
            copy.copy(Span.flat(packed), *block)
        self._aux_read(piece.ticket, packed.tobytes())

    def interrupt(self) -> None:
        pass

    def close(self) -> None:
        pass


class BrokenOutbound:
    """Stands for a link that could not be set up, and reports that in the actor's next turn.

    By then the pairing has read the Opens that came with its Plan, so their senders fail too.
    """

    def __init__(self, shared: LinkContext, events: SendEvents, error: TransferError) -> None:
        shared.threads.report_break(events, error)
        shared.mailbox.post(events.link_closed)

    def ship(
        self, ticket: int, moves: Sequence[Move], source: Lists, target: Lists, priority: int
    ) -> None:
        pass

    def cancel(self, ticket: int) -> bool:
        return True

    def extend_lease(self, until: float) -> None:
        pass

    def close(self) -> None:
        pass


class Outbound:
    """A prefill rank's end of one link: a send worker for pages, and one if aux goes apart."""

    def __init__(
        self, shared: LinkContext, handshake: Handshake, plan: Plan, events: SendEvents
    ) -> None:
        assert plan.transport is not None
        if plan.one_sided != shared.transports.one_sided(plan.transport):
            reason = f"the two ends disagree on whether {plan.transport!r} is one-sided"
            raise TransferError(ErrorCode.PROTOCOL, reason)
        self._sections = handshake.sections
        self._spans = Spans(self._sections, shared.pool.addresses, source=True)
        self._lanes = shared.transports.devices.lanes()
        accept = partial(shared.transports.accept, plan.transport, handshake)
        checksums = Checksums(self._sections) if handshake.checksum else None
        self._piece_bytes = ONE_SIDED_PIECE_BYTES if plan.one_sided else PIECE_BYTES
        if shared.transports.stays_on_device(plan.transport):
            self._piece_bytes = DEVICE_PIECE_BYTES
        elif checksums and KV not in self._lanes:
            # A piece that fits in the cache is summed and moved for one read of memory.
            self._piece_bytes = BATCH_BYTES
        # An engine may work on all of a piece's buffers at once.
        self._split = self._sections.split_rows if plan.one_sided else self._sections.split
        new_worker = partial(SendWorker, checksums=checksums)
        self._pages = self._aux = new_worker(accept, _Events(shared, events), leased=plan.one_sided)
        if self._sections.aux and not (plan.transport == "shm" and plan.aux_over_shm):
            in_status = partial(_StatusOutlet, shared.posted(events.aux_read))
            over_shm = partial(shared.transports.accept_aux, handshake)
            accept_aux = over_shm if plan.aux_over_shm else in_status
            self._aux = new_worker(accept_aux, _AuxEvents(shared, events), leased=False)
        try:
            shared.threads.start(f"{plan.transport}-out", self._pages.run, events)
            if self._aux is not self._pages:
                shared.threads.start("aux-out", self._aux.run, events)
        except BaseException:
            self.close()
            raise

    def ship(
        self, ticket: int, moves: Sequence[Move], source: Lists, target: Lists, priority: int
    ) -> None:
        aux = self._sections.aux
        apart = self._aux is not self._pages and moves[-1] in aux
        pages = moves[: -len(aux)] if apart else moves
        if pages:
            self._pages.submit(ticket, self._pieces(ticket, pages, source, target), priority)
        if apart:
            self._aux.submit(ticket, self._pieces(ticket, aux, source, target), priority)

    def cancel(self, ticket: int) -> bool:
        if self._aux is not self._pages:
            self._aux.cancel(ticket)
        return self._pages.cancel(ticket)

    def extend_lease(self, until: float) -> None:
        self._pages.extend_lease(until)

    def close(self) -> None:
        self._pages.close()
        if self._aux is not self._pages:
            self._aux.close()

    def _pieces(
        self, ticket: int, moves: Sequence[Move], source: Lists, target: Lists
    ) -> Iterator[Piece]:
        sections, lease = self._sections, self._pages.await_lease
        for move in moves:
            index = sections.all[move.section].index
            lane = self._lanes.get(index)
            for part in self._split(move, self._piece_bytes):
                nbytes, span = sections.nbytes(part), self._spans.of(part, source[index])
                yield Piece(ticket, part, nbytes, span, target.get(index), lane, lease)
