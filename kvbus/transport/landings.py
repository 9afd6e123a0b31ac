"""Decode's table of the rooms that a peer may write to, and the checks on each arriving piece.

A piece names only a ticket and some rows. Its addresses come from the receiver's own page list,
never from the wire.

Why revoking is safe: `land` writes a room's pages only between `_enter` and `_leave`,
which count it as a writer under the lock that `revoke` takes. If `revoke` finds no writer, none can
enter afterwards, so it returns True and the pages are free at once. If a writer is inside, it
returns False. The writer sees the flag when its current `fill` call returns, which is within tens
of milliseconds, and finishes any device work before it leaves. The last writer out reports
`revoked`, and only then may the pages be reused. The rest of the piece is read and discarded, so
the link stays in step for the other rooms.

This covers the writes that decode makes itself. A one-sided sender's writes bypass this table, and
are fenced by its lease.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from kvbus.errors import ErrorCode, TransferError
from kvbus.layout.moves import Move, Pages, Sections
from kvbus.layout.pool import KVPool
from kvbus.layout.spec import KV
from kvbus.transport.checksums import Checksums
from kvbus.transport.copy.span import Fill, Span, Spans
from kvbus.transport.device.pool_devices import PoolDevices

_MAX_PIECE_BYTES = 1 << 40


class LandingEvents(Protocol):
    """What `Landings` reports about each room, on the thread that called `land`."""

    def progressed(self, ticket: int) -> None:
        """Part of a piece has arrived."""

    def landed(self, ticket: int, nbytes: int, started: float, ended: float) -> None:
        """A whole piece is in the pool."""

    def summed(self, ticket: int, checksum: int) -> None:
        """A piece's share of the room's checksum. It comes before that piece's `landed`."""

    def revoked(self, ticket: int) -> None:
        """The last writer has left a room for which `revoke` returned False."""


@dataclass
class _Landing:
    """One open room: its index lists, the tokens that may be written, and its writers."""

    lists: Mapping[str, Pages]
    tokens: range
    writers: int = 0
    revoked: bool = False


class Landings:
    """The rooms that one peer may write to, by ticket.

    The actor calls `expect` and `revoke`. The inlet calls `land`, on the link's thread. Aux that
    came over the bus is landed by the actor, or by a thread of its own if it goes to a device.
    """

    def __init__(
        self,
        pool: KVPool,
        sections: Sections,
        events: LandingEvents,
        checksums: Checksums | None = None,
        devices: PoolDevices | None = None,
    ) -> None:
        self._checksums = checksums
        self.summed = checksums is not None  # then each piece is read again once it has landed
        self._pool = pool  # spans hold bare addresses, so this keeps their memory alive
        self._sections = sections
        self._spans = Spans(sections, pool.addresses, source=False)
        self._lanes = (devices or PoolDevices(pool)).lanes()
        self._events = events
        self._open: dict[int, _Landing] = {}
        self._lock = threading.Lock()

    def expect(self, ticket: int, lists: Mapping[str, Pages], tokens: range) -> None:
        """Let the peer write `tokens` of a room, into the pages of these index lists."""
        self._open[ticket] = _Landing(lists, tokens)

    def revoke(self, ticket: int) -> bool:
        """Stop a room's writes. False means that a writer is inside, and `revoked` will follow."""
        with self._lock:
            landing = self._open.pop(ticket, None)
            if landing is None:
                return True
            landing.revoked = True
            return landing.writers == 0

    def land(self, ticket: int, move: Move, fill: Fill, *, in_place: bool = False) -> None:
        """Check a piece that a peer announced, and call `fill` until all of it has arrived.

        `fill` gets host memory, whatever the pool's device. With `in_place` it gets the pool's own
        span: it then writes device memory itself, or waits for word that the peer has.
        """
        started = time.monotonic()
        nbytes = self.size(move)
        landing = self._open.get(ticket)
        done = 0
        if landing is not None:
            target = self._target(landing, move)
            if self._enter(landing):
                try:
                    lane = self._lanes.get(self._sections.all[move.section].index)
                    if lane and not in_place:
                        with lane.writing(fill) as write:
                            done = self._fill(ticket, landing, write, target, nbytes)
                    else:
                        done = self._fill(ticket, landing, fill, target, nbytes)
                    if self._checksums and done == nbytes:  # of the pool itself, end to end
                        self._events.summed(ticket, self._checksums.of(move, target, lane))
                finally:
                    self._leave(ticket, landing)
        if done == nbytes:
            self._events.landed(ticket, nbytes, started, time.monotonic())
        while done < nbytes:
            done = self._turn(ticket, fill, None, done, nbytes)

    def size(self, move: Move) -> int:
        """The bytes in a move that came from a peer. Raises if it isn't part of the plan."""
        sections = self._sections.all
        if (
            move.section < len(sections)
            and move.first_route < move.end_route <= len(sections[move.section].routes)
            and 0 < (nbytes := self._sections.nbytes(move)) <= _MAX_PIECE_BYTES
        ):
            return nbytes
        raise TransferError(ErrorCode.PROTOCOL, f"the peer sent {move}, which is not in the plan")

    def _fill(self, ticket: int, landing: _Landing, fill: Fill, target: Span, nbytes: int) -> int:
        done = 0
        while done < nbytes and not landing.revoked:
            done = self._turn(ticket, fill, target, done, nbytes)
        return done

    def _turn(self, ticket: int, fill: Fill, target: Span | None, done: int, nbytes: int) -> int:
        reached = fill(target, done, nbytes)
        if done < reached < nbytes:
            self._events.progressed(ticket)
        return reached

    def _target(self, landing: _Landing, move: Move) -> Span:
        section = self._sections.all[move.section]
        pages = landing.lists.get(section.index)
        if pages is not None:
            first, end = 0, len(pages) * section.target_rows
            if section.index == KV and section.per_token:
                first, end = landing.tokens.start, landing.tokens.stop
            elif section.index == KV:
                first = -(-landing.tokens.start // self._sections.target.page_size)
            if first <= move.target_row and move.target_row + move.rows <= end:
                return self._spans.of(move, pages)
        raise TransferError(
            ErrorCode.PROTOCOL, f"the peer sent {move}, which lies outside the room's pages"
        )

    def _enter(self, landing: _Landing) -> bool:
        with self._lock:
            landing.writers += not landing.revoked
            return not landing.revoked

    def _leave(self, ticket: int, landing: _Landing) -> None:
        with self._lock:
            landing.writers -= 1
            last_out = landing.revoked and landing.writers == 0
        if last_out:
            self._events.revoked(ticket)
