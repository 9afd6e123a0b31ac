"""A sender whose KV several receivers may claim."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from kvbus.errors import ErrorCode, TransferError
from kvbus.protocol.inputs import Chunk, Readiness
from kvbus.protocol.ports import Lists
from kvbus.protocol.room import Request, Room, RoomStats, Watcher, join_names
from kvbus.protocol.sender import SenderRoom
from kvbus.protocol.states import FINAL, SHARED, Event, KVPoll, State

if TYPE_CHECKING:
    from kvbus.protocol.prefill import PrefillNode


class SharedSender(Room):
    """Keeps its caller's chunks, and repeats them to each claim.

    A *claim* is one decode group's receivers. It is served by an ordinary `SenderRoom`, so it is
    counted, fenced and failed like any room, and its failure harms no other. This room is final
    only when every claim is, so its pages are free then.

    If no receiver has come yet, claim 0 is opened for it. That stands for the wait for a first one,
    and keeps a failure for one that comes late. It is withdrawn if another claim comes first.
    """

    TABLE = SHARED
    _node: PrefillNode
    _caller: Watcher  # also told of the claims that end after this room has

    def __init__(self, node: PrefillNode, request: Request) -> None:
        super().__init__(node, request.room)
        self.claims: dict[SenderRoom, None] = {}  # the live ones
        self._released = False
        self._terms = request
        self._declared: tuple[int | None, Lists] | None = None
        self._chunks: list[Chunk] = []
        self._ended = 0
        self._served: set[int | None] = set()  # the numbers of those
        self._last_error: TransferError | None = None

    @property
    def has_input(self) -> bool:
        return bool(self._chunks)

    @property
    def is_claimed(self) -> bool:
        """Whether any receiver is being served."""
        return any(claim.transfers for claim in self.claims)

    @property
    def is_closed(self) -> bool:
        """Whether it takes no further claim."""
        return self._released and bool(self._ended or self.is_claimed)

    # ---- From the caller ----

    def start(self, watcher: Watcher, waiting: list[SenderRoom]) -> None:
        """`waiting` has the claims that came before the sender, or else an empty claim 0."""
        self._caller = watcher
        self._watch(self._terms, watcher)
        for claim in waiting:
            if claim.error and not claim.transfers:  # it was cancelled ahead of its sender
                self.fail(claim.error)
        self.claims = dict.fromkeys(waiting)  # all at once, so that none ends it before the others
        for claim in waiting:
            self._serve(claim)

    def init(self, num_tokens: int | None, aux: Lists) -> None:
        self._declared = num_tokens, aux
        for claim in list(self.claims):
            claim.init(num_tokens, aux)

    def send(self, chunk: Chunk) -> None:
        if self.live:
            self._chunks.append(chunk := chunk._replace(is_ready=_latched(chunk.is_ready)))
            for claim in list(self.claims):
                claim.send(chunk)

    def release(self) -> None:
        self._released = True
        self._review()

    # ---- From claims ----

    def add(self, claim: SenderRoom) -> None:
        for empty in [each for each in self.claims if not each.transfers]:
            del self.claims[empty]
            empty.withdraw()
        self.claims[claim] = None
        self._serve(claim)

    def claim_changed(self, claim: SenderRoom, poll: KVPoll) -> None:
        if poll in FINAL:
            self._count(claim)
        elif self.live:
            if poll > KVPoll.Bootstrapping and self.state is State.GATHERING:
                self.stats.prefix_tokens = 0  # a later claim may have nothing cached
                self._step(Event.GATHERED)
            if poll is KVPoll.Transferring and self.state is not State.MOVING:
                self._step(Event.INPUT)
        self._review()

    def _review(self) -> None:
        """End, or start to wait for another claim, once the last open one has ended."""
        timers, terms = self._node.timers, self._terms
        if not self.live or self.claims:
            timers.cancel(self._finish)
            return
        enough = self.stats.claims if terms.keep_s else self._ended
        if self._released or (terms.claims and enough >= terms.claims):
            self._finish()
            return
        if self.state is State.MOVING:
            self._step(Event.IDLE)
        if terms.keep_s:
            timers.ensure(self._finish, terms.keep_s)

    def waits_for(self) -> str:
        if claim := next(iter(self.claims), None):
            return claim.waits_for()
        if self._terms.keep_s:
            return f"it is kept for another claim, for {self._terms.keep_s:g} s after the last"
        return f"only {self._ended} of its {self._terms.claims} claims came"

    def _is_queued(self) -> bool:
        """Each claim has its own timeouts, and so has keeping."""
        return bool(self.claims or self._terms.keep_s)

    def _serve(self, claim: SenderRoom) -> None:
        claim.claim(self._terms, _ClaimWatcher(self, claim), shared=True)
        if self.error:
            claim.fail(self.error)
        if self._declared:
            claim.init(*self._declared)
        for chunk in list(self._chunks):
            claim.send(chunk)

    def _count(self, claim: SenderRoom) -> None:
        self.claims.pop(claim, None)
        self._ended += 1
        self._served.add(claim.stats.claim)
        self.progress()
        self._caller.claim_ended(claim.stats, claim.error)
        if claim.error:
            self._last_error = claim.error
        else:
            self.stats.claims += 1
            self.stats.nbytes += claim.stats.nbytes
            self.stats.wire_s += claim.stats.wire_s
            self.stats.num_tokens = claim.stats.num_tokens
            self.stats.aux_path = self.stats.aux_path or claim.stats.aux_path
            earlier = (self.stats.transport or "").split("+")
            self.stats.transport = join_names(*earlier, *(claim.stats.transport or "").split("+"))

    def _finish(self) -> None:
        name, wanted = self._node.name, self._terms.claims or 1
        if self.stats.claims >= wanted:
            self._step(Event.COMPLETE)
            reason = f"{name} no longer keeps room {self.id}"
            self._close(TransferError(ErrorCode.CLOSED, reason))
            return
        code = ErrorCode.ABORTED if self._released else ErrorCode.WAITING_TIMEOUT
        reason = f"{name} gave up on room {self.id} after {self.stats.claims} of {wanted} claims"
        self.fail(self._last_error or TransferError(code, reason))

    def _failed(self, error: TransferError) -> None:
        unmet = self._ended and self.stats.claims < (self._terms.claims or 1)
        if unmet and not (self.claims or self._last_error):
            self._caller.claim_ended(replace(self.stats, counted=True), error)
        self._close(error)

    def _close(self, error: TransferError) -> None:
        self._chunks = []
        self._node.timers.cancel(self._finish)
        self._node.end_sharing(self._terms, error, self._served)
        for claim in list(self.claims):
            claim.fail(error)


class _ClaimWatcher:
    """Stands in for the caller of one claim's `SenderRoom`."""

    def __init__(self, sender: SharedSender, claim: SenderRoom) -> None:
        self.stats = RoomStats(sends=True, kind=claim.stats.kind, claim=claim.stats.claim)
        self._sender = sender
        self._claim = claim

    def update(self, poll: KVPoll, error: TransferError | None) -> None:
        self._sender.claim_changed(self._claim, poll)

    def claim_ended(self, stats: RoomStats, error: TransferError | None) -> None:
        raise AssertionError("a claim has no claims")


def _latched(readiness: Readiness) -> Readiness:
    """Once it has fired, its owner may reuse the event. So later claims must not ask again."""
    if readiness is None:
        return None
    fired = False

    def is_ready() -> bool:
        nonlocal fired
        fired = fired or bool(readiness())
        return fired

    return is_ready
