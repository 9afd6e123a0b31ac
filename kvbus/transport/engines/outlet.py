"""Prefill's end of an engine's link: large runs go in place, and small ones through staging."""

from __future__ import annotations

import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kvbus.errors import KVBusError
from kvbus.layout.moves import Sections
from kvbus.layout.spec import AUX
from kvbus.transport import copy
from kvbus.transport.contract import Outlet, Piece, StillWriting
from kvbus.transport.copy.span import Span, Spans
from kvbus.transport.engines import peer
from kvbus.transport.engines.engine import Batch, Region, Writer
from kvbus.transport.engines.runs import Segments, merged_runs
from kvbus.transport.engines.staging import SLOTS, Staging
from kvbus.transport.stream import StreamEnd

_TURN_S = 0.02


@dataclass(frozen=True)
class Home:
    """What the links of one transport share. Its staging is the last region."""

    regions: list[Region]
    places: list[tuple[int, int] | None]
    staging: Staging
    stall_s: float
    closing: threading.Event


class Wire:
    """A writer to one destination."""

    def __init__(self, home: Home, writer: Writer, destination: peer.Destination) -> None:
        self.home = home
        self.writer = writer
        self.destination = destination
        self.unaccounted = False  # a write has not been seen to end

    def write(self, batch: Batch) -> None:
        deadline = time.monotonic() + self.home.stall_s
        self.unaccounted = True
        self.writer.write(batch, lambda: time.monotonic() > deadline or self.home.closing.is_set())
        self.unaccounted = False

    def write_staging(self, local_offset: int, remote_offset: int, size: int) -> None:
        regions = self.destination.regions
        if remote_offset + size > regions[-1][1]:
            raise peer.violation("a place outside its staging")
        row = (0, len(self.home.regions) - 1, local_offset, len(regions) - 1, remote_offset, size)
        self.write(Batch(*(np.array([value], np.int64) for value in row)))


class EngineOutlet(StreamEnd, Outlet):
    def __init__(
        self, sock: socket.socket, wire: Wire, sections: Sections, on_close: Callable[[], None]
    ) -> None:
        super().__init__(sock)
        self._wire = wire
        self._home = wire.home
        self._on_close = on_close
        self._sections = sections
        places = _checked_places(wire.destination, sections)
        self._targets = Spans(sections, [offset for _, offset in places], source=False)
        ours = [place[0] if place else 0 for place in self._home.places]
        # For each section's routes: our region, its address, and their region.
        self._regions = [
            np.array(
                [
                    (
                        ours[r.source],
                        self._home.regions[ours[r.source]].address,
                        places[r.target][0],
                    )
                    for r in section.routes
                ],
                np.int64,
            )
            for section in sections.all
        ]
        self._interrupted = False

    def write(self, piece: Piece, progress: Callable[[], None]) -> None:
        assert piece.target_pages is not None
        target = self._targets.of(piece.move, piece.target_pages)
        if len(target.pages) * target.page_rows < target.first_row + target.rows:
            raise KVBusError(f"{piece.move} lies outside the receiver's pages")
        if (segments := merged_runs(piece.source, target)) is None:
            self._write_staged(piece, progress)
        else:
            self._write_in_place(piece, segments)
            progress()

    def interrupt(self) -> None:
        self._interrupted = True
        super().interrupt()

    def close(self) -> None:
        """Engines go on writing after they report a failure, and can't be told to stop.

        So the receiver's own fence_timeout must pass before it hears that nothing can land.
        """
        super().close()
        self._on_close()
        fence_s = self._wire.destination.fence_s
        if self._wire.unaccounted and (fence_s is None or self._home.closing.wait(fence_s)):
            raise StillWriting

    def _write_in_place(self, piece: Piece, segments: Segments) -> None:
        move, runs = piece.move, segments.size.shape[1]
        ours, base, theirs = self._regions[move.section][move.first_route : move.end_route].T
        batch = Batch(
            buffer=np.arange(len(ours)).repeat(runs),
            local_region=ours.repeat(runs),
            local_offset=(segments.source - base[:, None]).ravel(),
            remote_region=theirs.repeat(runs),
            remote_offset=segments.target.ravel(),
            size=segments.size.ravel(),
        )
        self._send_header(piece.ticket, move, peer.BLOCK_BYTES.pack(0))
        piece.await_lease()
        self._wire.write(batch)
        self._sock.sendall(peer.BELL, socket.MSG_NOSIGNAL)

    def _write_staged(self, piece: Piece, progress: Callable[[], None]) -> None:
        staging, theirs = self._home.staging, self._wire.destination.slot_bytes
        block_bytes = min(staging.slot_bytes, theirs)
        self._send_header(piece.ticket, piece.move, peer.BLOCK_BYTES.pack(block_bytes))
        blocks = piece.host_blocks()
        source, _, readable = next(blocks)
        for first in range(0, piece.nbytes, block_bytes):
            end = min(first + block_bytes, piece.nbytes)
            # The grant comes first, so that a peer that has stopped holds none of our slots.
            (granted,) = peer.GRANT.unpack(self._receive(peer.GRANT.size))
            if granted >= SLOTS:
                raise peer.violation("a slot that does not exist")
            slot = self._acquire()
            try:
                packed, at = Span.window(staging.slot(slot), first), first
                while at < end:
                    if at == readable:
                        source, _, readable = next(blocks)
                    copy.copy(packed, source, at, at := min(end, readable))
                piece.await_lease()
                self._wire.write_staging(slot * staging.slot_bytes, granted * theirs, end - first)
            finally:
                staging.release(slot)
            self._sock.sendall(peer.BELL, socket.MSG_NOSIGNAL)
            progress()

    def _acquire(self) -> int:
        while (slot := self._home.staging.acquire(_TURN_S)) is None:
            if self._interrupted:
                raise ConnectionAbortedError("interrupted")
        return slot


def _checked_places(destination: peer.Destination, sections: Sections) -> list[tuple[int, int]]:
    """Some engines abort the process on a segment outside its region."""
    buffers, regions = sections.target.buffers, destination.regions
    if len(destination.places) != len(buffers):
        raise peer.violation("a descriptor that does not match its pool")
    for buffer, place in zip(buffers, destination.places, strict=True):
        region, offset = place or (len(regions), 0)
        inside = region < len(regions) and offset + buffer.extent <= regions[region][1]
        if not inside and buffer.index != AUX:
            raise peer.violation("a buffer that lies outside its registered memory")
    return [place or (0, 0) for place in destination.places]
