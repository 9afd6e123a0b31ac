"""Prefill's end of an engine's link: large fragments go in place, and small ones are packed."""

from __future__ import annotations

import socket
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kvbus.errors import KVBusError
from kvbus.layout.moves import Sections, pages_for
from kvbus.layout.spec import AUX
from kvbus.transport import copy
from kvbus.transport.contract import Outlet, Piece, StillWriting
from kvbus.transport.copy.span import Spans
from kvbus.transport.engines import peer
from kvbus.transport.engines.engine import Batch, Column, Region
from kvbus.transport.engines.fragments import merged_fragments
from kvbus.transport.engines.writers import IN_FLIGHT, Writers
from kvbus.transport.staging import SLOTS, HeldRuns, Staging
from kvbus.transport.stream import StreamEnd

_TURN_S = 0.02
_IN_PLACE_WRITE_BYTES = 16 << 20
_PACKED_WRITE_BYTES = 32 << 20


@dataclass(frozen=True)
class EngineState:
    """What the links of one engine transport share. Its staging is the last of `regions`."""

    regions: list[Region]
    places: list[tuple[int, int] | None]  # each buffer's region and offset, if it is registered
    staging: Staging
    stall_s: float
    closing: threading.Event

    def between_stagings(
        self, destination: peer.Destination, offsets: Column, theirs: Column, sizes: Column
    ) -> Batch:
        """A write from these offsets of our staging to those of the peer's."""
        if (theirs + sizes).max() > destination.regions[-1][1]:
            raise peer.violation("a place outside its staging")
        zero = np.zeros_like(sizes)
        here, there = zero + len(self.regions) - 1, zero + len(destination.regions) - 1
        return Batch(zero, here, offsets, there, theirs, sizes)


class _Write(NamedTuple):
    """A write in flight, and how many LANDED bytes to send when it completes."""

    done: Future[None]
    landed: int


class EngineOutlet(StreamEnd, Outlet):
    """Prefill's end: keeps two writes in flight, and reports them to decode in order."""

    def __init__(
        self,
        sock: socket.socket,
        state: EngineState,
        writers: Writers,
        destination: peer.Destination,
        sections: Sections,
        on_close: Callable[[], None],
    ) -> None:
        super().__init__(sock)
        self._state = state
        self._writers = writers
        self._destination = destination
        self._on_close = on_close
        self._held = HeldRuns(state.staging)
        self._flying: deque[_Write] = deque()
        self._pools = _Pools(state, destination, sections) if any(state.places) else None

    def write(self, piece: Piece, progress: Callable[[], None]) -> None:
        try:
            if batch := self._pools and self._pools.batch_in_place(piece):
                self._write_in_place(piece, batch, progress)
            else:
                self._write_packed(piece, progress)
            while self._flying:
                self._finish_oldest(progress)
        finally:
            # A failed write may still read its slots, but only into slots that the peer holds.
            self._held.release_all()

    def close(self) -> None:
        """Close the link. After a failed write, also wait out the receiver's fence_timeout.

        An engine may go on writing after it reports a failure, and can't be told to stop, so the
        receiver must not yet hear that nothing can land. Raises StillWriting if there is no such
        timeout, or the transport closes first.
        """
        super().close()
        self._on_close()
        fence_s = self._destination.fence_s
        if self._writers.unaccounted and (fence_s is None or self._state.closing.wait(fence_s)):
            raise StillWriting

    def _write_in_place(self, piece: Piece, batch: Batch, progress: Callable[[], None]) -> None:
        self._send_header(piece.ticket, piece.move, peer.BLOCK_BYTES.pack(0))
        numbers = (np.cumsum(batch.size) - batch.size) // _IN_PLACE_WRITE_BYTES
        ends = [*(np.flatnonzero(np.diff(numbers)) + 1).tolist(), len(numbers)]
        for start, stop in zip([0, *ends], ends, strict=False):
            if len(self._flying) == IN_FLIGHT:
                self._finish_oldest(progress)
            part = Batch(*(column[start:stop] for column in batch))
            done = self._writers.start(part, piece.await_lease)
            self._flying.append(_Write(done, landed=int(stop == ends[-1])))

    def _write_packed(self, piece: Piece, progress: Callable[[], None]) -> None:
        """Pack the piece, and write it in blocks of the peer's slot size to the granted slots."""
        staging, block_bytes = self._state.staging, self._destination.slot_bytes
        self._send_header(piece.ticket, piece.move, peer.BLOCK_BYTES.pack(block_bytes))
        pack, start = staging.packer(piece), 0
        granted: list[int] = []
        while start < piece.nbytes:
            # The grant comes first, so that a peer that has stopped holds none of our slots.
            if start == len(granted) * block_bytes:
                granted += self._receive_grants(progress)
            stop = min(len(granted) * block_bytes, piece.nbytes)
            run = self._take_slots(min(stop - start, _PACKED_WRITE_BYTES), progress)
            stop, offset = (
                min(stop, start + len(run) * staging.slot_bytes),
                run.start * staging.slot_bytes,
            )
            pack(start, stop, offset)

            edges = _runs_of_slots(granted, block_bytes, start, stop)
            block, within = np.divmod(edges[:-1], block_bytes)
            theirs = np.array(granted)[block] * block_bytes + within
            ours = offset + edges[:-1] - start
            batch = self._state.between_stagings(self._destination, ours, theirs, np.diff(edges))
            whole = pages_for(stop, block_bytes) if stop == piece.nbytes else stop // block_bytes
            done = self._writers.start(batch, piece.await_lease)
            self._flying.append(_Write(done, landed=whole - start // block_bytes))
            start = stop

    def _receive_grants(self, progress: Callable[[], None]) -> list[int]:
        # The peer grants more only as it hears of what has landed.
        while self._flying and not self._is_readable(0.0):
            self._finish_oldest(progress)
        data = copy.read(self._sock.fileno(), SLOTS * peer.GRANT.size)
        data += self._receive(-len(data) % peer.GRANT.size)
        slots = [slot for (slot,) in peer.GRANT.iter_unpack(data)]
        if max(slots) >= SLOTS:
            raise peer.violation("a slot that does not exist")
        return slots

    def _take_slots(self, nbytes: int, progress: Callable[[], None]) -> range:
        while (run := self._held.take(nbytes, _TURN_S)) is None:
            if self._flying:
                self._finish_oldest(progress)
            else:
                self.check_open()
        return run

    def _finish_oldest(self, progress: Callable[[], None]) -> None:
        done, landed = self._flying.popleft()
        done.result()
        if self._held.runs:
            self._held.release_oldest()
        self._sock.sendall(peer.LANDED * landed, socket.MSG_NOSIGNAL)
        progress()


def _runs_of_slots(granted: list[int], block_bytes: int, start: int, stop: int) -> Column:
    """Where bytes [start, stop) of a piece must be cut, because the next slot is not adjacent."""
    blocks = range(start // block_bytes + 1, pages_for(stop, block_bytes))
    cuts = [block * block_bytes for block in blocks if granted[block] != granted[block - 1] + 1]
    return np.array([start, *cuts, stop], np.int64)


class _Pools:
    """The two registered pools of a link, for writes from one straight into the other."""

    def __init__(
        self, state: EngineState, destination: peer.Destination, sections: Sections
    ) -> None:
        theirs = _checked_places(destination, sections)
        ours = [place[0] if place else 0 for place in state.places]
        self._targets = Spans(sections, [offset for _, offset in theirs], source=False)
        self._bases = np.array([region.address for region in state.regions], np.int64)
        # For each section's routes: our region, and their region.
        source, target = sections.source.place, sections.target.place
        self._regions = [
            np.array([(ours[source(r.source)[0]], theirs[target(r.target)[0]][0]) for r in routes])
            for routes in (section.routes for section in sections.all)
        ]
        # The probe went from staging to staging. It proves nothing of a region that lies elsewhere.
        here, there = (
            np.array([device == regions[-1][2] for _, _, device in regions])
            for regions in (state.regions, destination.regions)
        )
        self._probed = [
            section.index != AUX and here[pairs[:, 0]].all() and there[pairs[:, 1]].all()
            for section, pairs in zip(sections.all, self._regions, strict=True)
        ]

    def batch_in_place(self, piece: Piece) -> Batch | None:
        """None if the piece is to be packed."""
        assert piece.target_pages is not None
        move, target = piece.move, self._targets.of(piece.move, piece.target_pages)
        if len(target.pages) * target.page_rows < target.first_row + target.rows:
            raise KVBusError(f"{move} lies outside the receiver's pages")
        if not self._probed[move.section]:
            return None
        regions = self._regions[move.section][move.first_route : move.end_route]
        fragments = merged_fragments(piece.source, target, regions)
        if fragments is None:
            return None
        route, source, offset, size = fragments
        ours, theirs = regions[route].T
        return Batch(route, ours, source - self._bases[ours], theirs, offset, size)


def _checked_places(destination: peer.Destination, sections: Sections) -> list[tuple[int, int]]:
    """Each target buffer's region and offset, checked: some engines abort on a bad address."""
    buffers, regions = sections.target.buffers, destination.regions
    if len(destination.places) != len(buffers):
        raise peer.violation("a descriptor that does not match its pool")
    for buffer, place in zip(buffers, destination.places, strict=True):
        region, offset = place or (len(regions), 0)
        inside = region < len(regions) and offset + buffer.extent <= regions[region][1]
        if not inside and buffer.index != AUX:
            raise peer.violation("a buffer that lies outside its registered memory")
    return [place or (0, 0) for place in destination.places]
