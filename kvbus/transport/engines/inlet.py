"""Decode's end of an engine's link: counts what is written in place, and unpacks the rest."""

from __future__ import annotations

import socket
import time

from kvbus.errors import KVBusError
from kvbus.layout.moves import pages_for
from kvbus.transport import copy
from kvbus.transport.contract import Inlet
from kvbus.transport.copy.span import Span
from kvbus.transport.engines import peer
from kvbus.transport.landings import Landings
from kvbus.transport.staging import HeldRuns, Staging
from kvbus.transport.stream import StreamEnd

_TURN_S = 0.02
_RUN_BYTES = 24 << 20  # less than the sender packs at once, so that it fills a run in one go


class EngineInlet(StreamEnd, Inlet):
    """Decode's end of an engine's link.

    For a packed piece it grants runs of staging slots, and unpacks each run when all of its blocks
    have landed. For a piece written in place it only waits for the sender's LANDED.
    """

    def __init__(self, sock: socket.socket, staging: Staging, stall_s: float, spared: int) -> None:
        super().__init__(sock)
        self._staging = staging
        self._stall_s = stall_s
        self._starved_since: float | None = None
        self._held = HeldRuns(staging, spared)
        # Of the piece under way: its size, its blocks' size, and how many have no slot yet.
        self._nbytes = self._block_bytes = self._ungranted = 0
        # Of the oldest run: where in the piece it starts, and how many of its blocks have landed.
        self._first = self._landed = 0

    def serve(self, landings: Landings) -> None:
        while True:
            ticket, move = self._receive_header()
            (self._block_bytes,) = peer.BLOCK_BYTES.unpack(self._receive(peer.BLOCK_BYTES.size))
            if self._block_bytes > self._staging.slot_bytes:
                raise peer.violation("blocks that are larger than a slot")
            if self._block_bytes:
                self._nbytes, self._first = landings.size(move), 0
                self._ungranted = pages_for(self._nbytes, self._block_bytes)
                on_device = self._staging.copier is not None
                landings.land(ticket, move, self._unpack, in_place=on_device)
            else:
                landings.land(ticket, move, self._await_in_place, in_place=True)

    def fenced(self) -> None:
        """Release the granted slots. Until now, a late write could have reached them."""
        self._held.release_all()

    def _await_in_place(self, target: Span | None, start: int, stop: int) -> int:
        return stop if self._read_landed(1, _TURN_S) else start

    def _unpack(self, target: Span | None, start: int, stop: int) -> int:
        self._grant()
        if not self._held.runs:
            if self._read_landed(1, 0.0):
                raise peer.violation("a block that had no slot")
            return start
        run = self._held.runs[0]
        if self._landed < len(run):
            self._landed += self._read_landed(len(run) - self._landed, _TURN_S)
        if self._landed < len(run):
            return start
        end = min(self._first + len(run) * self._block_bytes, self._nbytes)
        stop = min(stop, end)
        if target is not None:
            offset = run.start * self._staging.slot_bytes + start - self._first
            self._staging.unpack(target, start, stop, offset)
        if stop == end:
            self._held.release_oldest()
            self._first, self._landed = end, 0
        return stop

    def _grant(self) -> None:
        slot_bytes = self._staging.slot_bytes
        # Blocks that don't fill their slots would leave gaps in a run.
        longest = max(1, _RUN_BYTES // slot_bytes) if self._block_bytes == slot_bytes else 1
        while self._ungranted:
            run = self._held.take(min(self._ungranted, longest) * slot_bytes, _TURN_S)
            if run is None:
                self._check_starved()
                return
            self._starved_since = None
            self._ungranted -= len(run)
            self._sock.sendall(b"".join(map(peer.GRANT.pack, run)), socket.MSG_NOSIGNAL)

    def _check_starved(self) -> None:
        if not self._held.runs:
            self._starved_since = self._starved_since or time.monotonic()
            if time.monotonic() - self._starved_since > self._stall_s:
                raise KVBusError(
                    "all of the receiver's staging is held for peers that have stopped"
                )

    def _read_landed(self, most: int, timeout_s: float) -> int:
        """Read up to `most` LANDED bytes, and return how many came within `timeout_s`."""
        return len(copy.read(self._sock.fileno(), most)) if self._is_readable(timeout_s) else 0
