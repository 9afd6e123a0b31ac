"""Senders and receivers: a caller's side of a room. No call here waits, except `wait`."""

from __future__ import annotations

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar

from kvbus import limits
from kvbus.errors import ErrorCode, KVBusError, TransferError, UsageError
from kvbus.manager.room_status import R, RoomStatus
from kvbus.protocol.inputs import Chunker
from kvbus.protocol.receiver import ReceiverRoom
from kvbus.protocol.sender import SenderRoom
from kvbus.protocol.shared_sender import SharedSender
from kvbus.protocol.states import FINAL, KVPoll

if TYPE_CHECKING:
    from kvbus.manager.room_table import RoomTable

Self = TypeVar("Self")

_LOOK_S = 0.5  # how often a wait without an end asks whether the manager has stopped


@dataclass(frozen=True, kw_only=True)
class TransferStats:
    """A room's figures so far. Times are in seconds.

    Attributes:
        transport: What carries the pages; several are joined by "+".
        aux_path: "shm", "status", or None where no aux moves.
        bytes: KV, state and aux that this rank has moved.
        bootstrap_s: Time spent Bootstrapping.
        wire_s: Time in which this room's bytes were moving.
        waiting_s: The rest of the time after Bootstrapping.
    """

    transport: str | None
    aux_path: str | None
    bytes: int
    num_tokens: int | None
    prefix_tokens: int | None
    bootstrap_s: float
    wire_s: float
    waiting_s: float

    @property
    def total_s(self) -> float:
        return self.bootstrap_s + self.wire_s + self.waiting_s

    @property
    def bytes_per_s(self) -> float:
        """The rate on the wire, leaving out all waiting."""
        return self.bytes / self.wire_s if self.wire_s else 0.0


class _Handle(Generic[R]):
    """What senders and receivers share. `R` is the protocol's room that stands behind it.

    As a context manager, with `with` or `async with`: leaving the block aborts the room if it is
    live, waits until its pages may be reused, and clears it. An interrupt or a cancellation during
    that wait is raised only after it.
    """

    def __init__(self, table: RoomTable, status: RoomStatus[R]) -> None:
        self._table = table
        self._status = status
        self._cleared = False

    @property
    def room(self) -> int:
        return self._status.room_id

    @property
    def error(self) -> TransferError | None:
        """Why the room failed. On a receiver it may be set before `poll` says Failed."""
        return self._status.error

    @property
    def stats(self) -> TransferStats:
        stats = self._status.stats
        bootstrap_s, waiting_s = stats.waits(time.monotonic())
        return TransferStats(
            transport=stats.transport,
            aux_path=stats.aux_path,
            bytes=stats.nbytes,
            num_tokens=stats.num_tokens,
            prefix_tokens=stats.prefix_tokens,
            bootstrap_s=bootstrap_s,
            wire_s=stats.wire_s,
            waiting_s=waiting_s,
        )

    def poll(self) -> KVPoll:
        """The room's state. Once it is Success or Failed, its pages and aux slot may be reused."""
        if self._status.poll not in FINAL:
            self._table.check_not_forked()
            self._table.lend_gil()
        return self._status.poll

    def wait(self, timeout: float | None = None) -> KVPoll:
        """Wait for a final state, for at most `timeout` seconds, and return the state."""
        if self._status.poll in FINAL:
            return self._status.poll
        self._table.check_not_forked()
        (final := threading.Lock()).acquire()
        wake = final.release
        try:
            if self._status.add_waiter(wake):
                wait_s = -1 if timeout is None else min(max(timeout, 0), threading.TIMEOUT_MAX)
                final.acquire(timeout=wait_s)
        finally:
            self._status.remove_waiter(wake)
        return self._status.poll

    def __await__(self) -> Generator[Any, None, KVPoll]:
        return self._until_final().__await__()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        interrupt: BaseException | None = None
        while True:
            try:
                if self._may_leave():
                    break
                self.wait(_LOOK_S)
            except KVBusError:
                raise
            except BaseException as error:  # from a signal's handler
                interrupt = error
        if interrupt:
            raise interrupt

    async def __aenter__(self: Self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        cancellation: asyncio.CancelledError | None = None
        while not self._may_leave():
            try:
                await self._until_final(_LOOK_S)
            except asyncio.CancelledError as error:
                cancellation = error
        if cancellation:
            raise cancellation

    def abort(self, reason: object = None) -> None:
        """Fail the room on both sides. Does nothing to one that has already failed or ended."""
        self._fail(self._aborted(reason))

    def failure_exception(self) -> NoReturn:
        """Abort the room if it is live, then raise `error`."""
        self.abort()
        if self.error is None:
            raise UsageError(f"room {self.room} succeeded, so it has no failure to raise")
        raise TransferError(self.error.code, self.error.message)

    def clear(self) -> None:
        """Let go of the room id. A live room is aborted, and can be polled until it is final."""
        if not self._cleared:
            self._cleared = True
            if self._status.poll in FINAL:
                self._table.forget(self._status)
            else:  # first, so that the actor ends this use of the id before it opens the next
                self.abort("its handle was cleared")
            self._table.release(self._status)

    def __del__(self) -> None:
        if not (self._cleared or self._table.forked):
            if self._status.poll not in FINAL:
                error = self._aborted("its handle was dropped")
                self._post(lambda room: room.fail(error))
            self._table.release(self._status)
        self._table.forget(self._status)

    def __repr__(self) -> str:
        error = f": {self.error}" if self.error else ""
        return f"<{type(self).__name__} of room {self.room}, {self._status.poll.name}{error}>"

    def _may_leave(self) -> bool:
        """Abort a live room, and clear a final one. Raises if it can never become final."""
        if self._table.forked:  # the room is the parent's to end
            return True
        self.abort("its `with` block was left")
        if self._status.poll in FINAL:
            self.clear()
            return True
        if self._status in self._table.unfenced:
            raise KVBusError(f"room {self.room} could not be fenced; never reuse its pages")
        return False

    def _post(self, call: Callable[[R], object]) -> None:
        """Have the actor call this with the protocol's room, behind all that was posted before."""
        self._table.post(self._status.with_room, call)

    def _fail(self, error: TransferError) -> None:
        if self._status.set_error(error):
            self._post(lambda room: room.fail(error))

    def _fail_with_group(self, error: TransferError) -> None:
        """A sibling rank failed. If this one had already succeeded, it only takes the reason."""
        self._fail(error)
        self._status.error = self._status.error or error

    def _aborted(self, reason: object) -> TransferError:
        why = f": {str(reason)[: limits.REASON_CHARS]}" if reason else ""
        return TransferError(ErrorCode.ABORTED, f"{self._table.name} aborted room {self.room}{why}")

    async def _until_final(self, timeout_s: float | None = None) -> KVPoll:
        self._table.check_not_forked()
        loop, final = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # the caller's loop has closed
                loop.call_soon_threadsafe(final.set)

        timer = timeout_s and loop.call_later(timeout_s, final.set)
        try:
            if self._status.add_waiter(wake):
                await final.wait()
        finally:
            if timer:
                timer.cancel()
            self._status.remove_waiter(wake)
        return self._status.poll


class KVSender(_Handle[SenderRoom | SharedSender]):
    """The sending side of one room. Get one from `KVManager.sender`."""

    _chunker: Chunker | None = None

    @property
    def prefix_tokens(self) -> int | None:
        """How many leading tokens every receiver already has. None while Bootstrapping."""
        return self._status.stats.prefix_tokens

    @property
    def claims(self) -> int:
        """How many claims have succeeded so far."""
        status = self._status
        return status.stats.claims or int(status.poll is KVPoll.Success)

    def release(self) -> None:
        """Take no further claim, and end once the open ones have. It still waits for a first."""
        self._post(lambda room: room.release() if isinstance(room, SharedSender) else None)

    def init(self, num_tokens: int | None = None, aux_index: int | None = None) -> None:
        """Declare the whole prompt's length (None: whole pages) and the slot that holds its aux."""
        if self.error:
            return
        if self._chunker is not None:
            raise UsageError(f"init() was already called for room {self.room}")
        aux = self._table.checks.aux(aux_index)
        self._chunker = Chunker(self._table.checks, num_tokens)
        declared = self._chunker.num_tokens
        self._post(lambda room: room.init(declared, aux))

    def send(
        self,
        pages: Any,
        *,
        start: int | None = None,
        layers: range | None = None,
        state: Mapping[str, Any] | None = None,
        ready: Any = None,
        last: bool | None = None,
    ) -> None:
        """Queue the next chunk. Its pages must stay as they are until the room is final.

        Args:
            pages: Page numbers in token order. The list is copied.
            start: The chunk's first token, which lies in `pages[0]`. By default the chunk
                follows the previous one.
            layers: The global layers that are ready; by default all of this rank's.
            state: Each state's indices. State and aux are read with the last chunk.
            ready: A CUDA event, threading.Event, future or function. Nothing of the chunk is
                read until it fires.
            last: Whether this ends the room. By default the chunk that completes it does.
        """
        if self.error:
            return
        if self._chunker is None:
            raise UsageError(f"call init() before send() for room {self.room}")
        if self._status.poll is KVPoll.Success:
            raise UsageError(f"room {self.room} has already ended")
        chunk = self._chunker.cut(pages, start, layers, state, ready, last)
        self._post(lambda room: room.send(chunk))
        self._table.lend_gil(after_input=True)

    def _fail(self, error: TransferError) -> None:
        # Post the failure before publishing Failed. The caller may then overwrite the pages, and
        # any read that ends later queues behind the failure, so no Success goes out for it.
        self._status.set_error(error)
        if self._status.poll not in FINAL:
            first = self._status.error or error
            self._post(lambda room: room.fail(first))
            self._status.update(KVPoll.Failed, error)


class KVReceiver(_Handle[ReceiverRoom]):
    """The receiving side of one room. Get one from `KVManager.receiver`."""

    _initialized = False

    def init(
        self,
        pages: Any,
        num_tokens: int | None = None,
        aux_index: int | None = None,
        *,
        prefix_tokens: int = 0,
        state: Mapping[str, Any] | None = None,
        ready: Any = None,
    ) -> None:
        """Say where the room is to land. Those pages belong to kvbus until the room is final.

        Args:
            pages: Page numbers for the whole prompt, from token 0. The list is copied.
            num_tokens: The whole prompt's length; None means whole pages.
            aux_index: The slot for the room's aux, if it is wanted.
            prefix_tokens: How many leading tokens are already here, and are left alone.
            state: Each state's indices.
            ready: As for `send`. Nothing is written until it fires, so give the event of any
                queued kernel that still uses these pages.
        """
        if self.error:
            return
        if self._initialized:
            raise UsageError(f"init() was already called for room {self.room}")
        target = self._table.checks.target(
            pages, num_tokens, aux_index, prefix_tokens, state, ready
        )
        self._initialized = True
        self._post(lambda room: room.init(target))
        self._table.lend_gil(after_input=True)
