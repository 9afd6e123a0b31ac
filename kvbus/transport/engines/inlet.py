"""Decode's end of an engine's link: counts what is written in place, and unpacks the rest."""

from __future__ import annotations

import select
import socket
import time
from collections import deque

from kvbus.errors import KVBusError
from kvbus.layout.moves import pages_for
from kvbus.transport import copy
from kvbus.transport.contract import Inlet
from kvbus.transport.copy.span import Span
from kvbus.transport.engines import peer
from kvbus.transport.engines.staging import SLOTS, Staging
from kvbus.transport.landings import Landings
from kvbus.transport.stream import StreamEnd

_TURN_S = 0.02
_SLOTS_AHEAD = 2  # one being written and one being unpacked; also all that a stuck peer can hold


class EngineInlet(StreamEnd, Inlet):
    def __init__(self, sock: socket.socket, staging: Staging, stall_s: float) -> None:
        super().__init__(sock)
        self._staging = staging
        self._stall_s = stall_s
        self._starved_since: float | None = None
        self._granted: deque[int] = deque()
        self._arrived: int | None = None
        self._nbytes = self._block_bytes = self._ungranted = 0
        self._readable = select.poll()
        self._readable.register(sock, select.POLLIN)

    def serve(self, landings: Landings) -> None:
        while True:
            ticket, move = self._receive_header()
            (self._block_bytes,) = peer.BLOCK_BYTES.unpack(self._receive(peer.BLOCK_BYTES.size))
            if self._block_bytes > self._staging.slot_bytes:
                raise peer.violation("blocks that are larger than a slot")
            if self._block_bytes:
                self._nbytes = landings.size(move)
                self._ungranted = pages_for(self._nbytes, self._block_bytes)
                landings.land(ticket, move, self._unpack)
            else:
                landings.land(ticket, move, self._witness, in_place=True)

    def close(self) -> None:
        super().close()
        if self._arrived is not None:
            self._staging.release(self._arrived)

    def fenced(self) -> None:
        """Until now, a late write could have reached a slot that was granted."""
        while self._granted:
            self._staging.release(self._granted.pop())

    def _witness(self, target: Span | None, start: int, stop: int) -> int:
        return stop if self._bell_rang(_TURN_S) else start

    def _unpack(self, target: Span | None, start: int, stop: int) -> int:
        if self._arrived is None:
            self._grant()
            if not self._bell_rang(_TURN_S if self._granted else 0.0):
                return start
            if not self._granted:
                raise peer.violation("a block that had no slot")
            self._arrived = self._granted.popleft()
        first = start - start % self._block_bytes
        end = min(first + self._block_bytes, self._nbytes)
        stop = min(stop, end)
        if target is not None:
            copy.copy(target, Span.window(self._staging.slot(self._arrived), first), start, stop)
        if stop == end:
            self._staging.release(self._arrived)
            self._arrived = None
        return stop

    def _grant(self) -> None:
        while self._ungranted and len(self._granted) < _SLOTS_AHEAD:
            if self._granted and self._staging.free <= SLOTS // 2:
                return  # the rest are for other peers' first slots
            if (slot := self._staging.acquire(0.0 if self._granted else _TURN_S)) is None:
                self._check_starved()
                return
            self._starved_since = None
            self._granted.append(slot)
            self._ungranted -= 1
            self._sock.sendall(peer.GRANT.pack(slot), socket.MSG_NOSIGNAL)

    def _check_starved(self) -> None:
        self._starved_since = self._starved_since or time.monotonic()
        if not self._granted and time.monotonic() - self._starved_since > self._stall_s:
            raise KVBusError("all of the receiver's staging is held for peers that have stopped")

    def _bell_rang(self, timeout_s: float) -> bool:
        return bool(self._readable.poll(timeout_s * 1000) and self._receive(len(peer.BELL)))
