"""A room on a decode rank."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvbus.errors import ErrorCode, TransferError
from kvbus.layout.moves import mismatch, pages_for
from kvbus.layout.spec import AUX, KV, Seat
from kvbus.messages.wire import Failure, Open, Progress, Status, TransferInfo
from kvbus.protocol.inputs import Target
from kvbus.protocol.ports import Lists
from kvbus.protocol.room import Request, Room, Watcher, join_names
from kvbus.protocol.states import RECEIVER, Event, State

if TYPE_CHECKING:
    from kvbus.protocol.decode import DecodeNode
    from kvbus.protocol.prefill_instance import PrefillInstance
    from kvbus.protocol.prefill_peer import PrefillPeer


@dataclass(slots=True)
class _Source:
    """What a room has had from one of its senders, and whether that one can still write to it."""

    landed_bytes: int = 0
    promised_bytes: int | None = None  # set when the sender vouches for the room
    checksum: int = 0
    promised_checksum: bytes | None = None
    writer_inside: bool = False  # a thread of ours, which has been told to leave
    exposed: bool = False  # the peer may write one-sidedly


class ReceiverRoom(Room):
    """The decode side of a room: it finds its senders, gives them its pages, and counts the bytes.

    It becomes final only when nothing can write to those pages. Two things can. One is a link
    thread of this rank: `revoke` admits no new one, and one that is inside reports when it has
    left. The other is a one-sided sender, from the moment that it is told the pages until its
    Status says that no write is left, or its pairing's fence is over.
    """

    TABLE = RECEIVER
    _node: DecodeNode

    def __init__(self, node: DecodeNode, request: Request, ticket: int, dp: int | None) -> None:
        super().__init__(node, request.room)
        self.ticket = ticket
        self.dp = dp  # the prefill DP rank, once known
        self.instance: PrefillInstance | None = None  # holds the room until it is bound
        self.opened_at: dict[Seat, PrefillPeer] = {}
        self._opening = Open(
            ticket,
            request.room,
            request.tag,
            request.weights_version,
            request.queued,
            origin=request.origin,
            kind=request.kind,
            claim=request.claim,
        )
        self._target: Target | None = None
        self._shared_at = 0.0
        self._sources: dict[PrefillPeer, _Source] = {}

    @property
    def has_input(self) -> bool:
        return self._target is not None

    @property
    def pages(self) -> int:
        return len(target.lists.get(KV, ())) if (target := self._target) else 0

    def start(self, request: Request, watcher: Watcher, instance: PrefillInstance | None) -> None:
        self.instance = instance
        self._watch(request, watcher)
        if instance:  # even if this rank has refused it: its senders must hear why
            instance.add(self)

    def init(self, target: Target) -> None:
        if self.live:
            self._target = target
            if self._opening.queued:
                self.progress()
            self.stats.input_at = self._node.timers.now
            self.stats.num_tokens, self.stats.prefix_tokens = (
                target.tokens.stop,
                target.tokens.start,
            )
            if self.state is State.WAITING:
                self._invite_when_ready()

    def located(self, dp: int) -> None:
        self.dp = dp

    def open_at(self, peer: PrefillPeer) -> None:
        """Tell one of its senders. A room that has failed goes there only to say why."""
        self.opened_at[peer.position.seat] = peer
        if self.error:
            peer.tell_failed(self._opening, self)
            return
        peer.open(self._opening, self)
        self._sources[peer] = _Source()
        peer.add_room(self)
        if peer.refusal:
            self.fail(peer.refusal)

    def bound(self) -> None:
        """All of its senders have been told."""
        self.forget()
        if self.live:
            self.stats.transport = join_names(*[peer.transport for peer in self._sources])
            self._step(Event.GATHERED)
            if self._target:
                self._invite_when_ready()

    def forget(self) -> None:
        """Stop looking for its senders."""
        if self.instance:
            self.instance.remove(self)
            self.instance, self.opened_at = None, {}
            self._node.release_failure(self.forget)

    # ---- From a source ----

    def heard(self, peer: PrefillPeer, status: Status) -> None:
        source = self._sources[peer]
        source.exposed &= status.writing
        if status.failure:
            self.fail(status.failure.error())
        elif self.live:
            early = self.state is not State.MOVING or status.writing
            if early or self._target is None or source.promised_bytes is not None:
                raise peer.violation("a Success out of turn")
            try:
                self._promised(peer, status, self._target)
            except TransferError as error:
                self.fail(error)
        self._advance()

    def landed(self, peer: PrefillPeer, nbytes: int, started: float, ended: float) -> None:
        self._sources[peer].landed_bytes += nbytes
        self.stats.count(nbytes, started, ended)
        self._advance()
        self.progressed()

    def summed(self, peer: PrefillPeer, checksum: int) -> None:
        self._sources[peer].checksum += checksum

    def progressed(self) -> None:
        """Tell the senders now and then, so that one that has finished outwaits the others."""
        self.progress()
        every_s = min(self._node.config.peer_timeout_s, self._patience_s()) / 5
        if self.live and self._progress_at - self._shared_at >= every_s:
            self._shared_at = self._progress_at
            self._tell(Progress(self.ticket))

    def revoked(self, peer: PrefillPeer) -> None:
        self._sources[peer].writer_inside = False
        self._advance()

    def exposed_to(self, peer: PrefillPeer) -> bool:
        return self._sources[peer].exposed

    def may_be_written(self, links_stopped: bool) -> bool:
        """For a driver that has had to stop without the protocol's help."""
        exposed = any(source.exposed for source in self._sources.values())
        return exposed or (bool(self._sources) and not links_stopped)

    def released(self, peer: PrefillPeer) -> None:
        """A lost one-sided peer has no write left, or its fence has run out."""
        self._sources[peer].exposed = False
        self._advance()

    def held_up_by(self) -> str | None:
        if self.state not in (State.SEALING, State.FENCING):
            return super().held_up_by()
        writers = [p.name for p, s in self._sources.items() if s.exposed or s.writer_inside]
        return f"its pages are held, because {', '.join(writers)} may still be writing"

    def waits_for(self) -> str:
        if self.instance:
            return self.instance.why_unbound(self)
        if self._target is None:
            return "the receiver's init() was not called"
        if self.state is State.WAITING:
            return (
                "the receiver's `ready` event did not fire, or its page list is still on the device"
            )
        late = [peer.name for peer, source in self._sources.items() if not _delivered(source)]
        what = f"no more after {self.stats.nbytes} bytes" if self.stats.nbytes else "nothing"
        return f"{', '.join(late)} sent {what}"

    # ---- Going on ----

    def _is_queued(self) -> bool:
        return self._opening.queued and self.state is State.WAITING and self._target is None

    def _invite_when_ready(self) -> None:
        """No sender hears of the pages, and so no byte lands in them, before `ready` has fired."""
        assert self._target is not None
        try:
            ready = self._is_ready(self._target.is_ready)
        except TransferError as error:
            self.fail(error)
            return
        if ready:
            self._node.poller.unwatch(self._invite_when_ready)
            self._invite(self._target)
        else:
            self._node.poller.watch(self._invite_when_ready)

    def _invite(self, target: Target) -> None:
        if AUX in target.lists:
            self.stats.aux_path = join_names(*[peer.aux_path for peer in self._sources])
            if self.stats.aux_path is None:
                reason = "the receiver gave an aux_index, and prefill's pool has no aux"
                self.fail(mismatch(f"aux differs in room {self.id}: {reason}"))
                return
        self._step(Event.INPUT)
        self._shared_at = self._progress_at
        for peer, source in self._sources.items():
            if peer.link:
                peer.link.expect(self.ticket, target.lists, target.tokens)
            source.exposed = peer.one_sided
            info = TransferInfo(
                self.ticket,
                num_tokens=target.tokens.stop,
                whole_pages=target.whole_pages,
                prefix_tokens=target.tokens.start,
                state_counts=target.state_counts,
                wants_aux=AUX in target.lists,
                lists=_packed(target.lists) if source.exposed else {},
            )
            peer.send(info)
        self._inject_failure()

    def _promised(self, peer: PrefillPeer, status: Status, target: Target) -> None:
        source, expected = self._sources[peer], self._expected_bytes(peer, status, target)
        if status.nbytes != expected:
            raise mismatch(
                f"the size of room {self.id} differs: {peer.name} sent {status.nbytes} bytes, "
                f"and the receiver expects {expected}"
            )
        source.promised_bytes, source.promised_checksum = expected, status.checksum
        self.stats.num_tokens = status.num_tokens
        self.progress()
        aux_bytes = _aux_bytes(peer, target)
        if aux_bytes and peer.aux_path == "status" and peer.link:
            if status.aux is None or len(status.aux) != aux_bytes:
                raise peer.violation("a Status without the room's aux")
            peer.link.put_aux(self.ticket, status.aux)

    def _expected_bytes(self, peer: PrefillPeer, status: Status, target: Target) -> int:
        pool, sections, tokens = self._node.config.pool, peer.sections, status.num_tokens
        rounded = pages_for(tokens, pool.page_size) * pool.page_size
        if (rounded if target.whole_pages else tokens) != target.tokens.stop:
            raise mismatch(
                f"num_tokens differs in room {self.id}: {peer.name} sent {tokens}, "
                f"and the receiver expects {target.tokens.stop}"
            )
        moves = list(sections.kv(range(target.tokens.start, tokens), pool.layer_range, 0))
        if sections.has_state:
            moves += sections.state(tokens, status.state_counts, target)
        return sum(map(sections.nbytes, moves)) + _aux_bytes(peer, target)

    def _advance(self) -> None:
        sources = self._sources.values()
        if self.state is State.MOVING and all(map(_delivered, sources)):
            for peer, source in self._sources.items():
                if peer.seal(source.checksum) != source.promised_checksum:
                    what = (
                        f"room {self.id} changed on its way from {peer.name} to {self._node.name}"
                    )
                    reason = f"{what} over {peer.transport}: the checksums differ"
                    self.fail(TransferError(ErrorCode.CORRUPT, reason))
                    return
            self._step(Event.COMPLETE)
            self._revoke()
        if self.state in (State.SEALING, State.FENCING) and not any(
            source.writer_inside or source.exposed for source in sources
        ):
            self._step(Event.FENCED)
            if self.error is None:
                self._tell(Status(self.ticket, wire_s=self.stats.wire_s))
            self._leave_peers()

    def _failed(self, error: TransferError) -> None:
        self._node.poller.unwatch(self._invite_when_ready)
        self._tell(Status(self.ticket, Failure.of(error)))
        if self.instance:
            self._node.hold_failure(self.forget)
        if self.state is State.FENCING:
            self._revoke()
            self._advance()
        else:
            self._leave_peers()

    def _revoke(self) -> None:
        for peer, source in self._sources.items():
            if peer.link and not peer.link.revoke(self.ticket):
                source.writer_inside = True

    def _tell(self, message: Status | Progress) -> None:
        for peer in self._sources:
            peer.send(message)

    def _leave_peers(self) -> None:
        for peer in self._sources:
            peer.remove_room(self)
        self._sources, self._target = {}, None


def _delivered(source: _Source) -> bool:
    return source.landed_bytes == source.promised_bytes


def _packed(lists: Lists) -> dict[str, bytes]:
    return {name: pages.astype("<i8").tobytes() for name, pages in lists.items()}


def _aux_bytes(peer: PrefillPeer, target: Target) -> int:
    return peer.sections.aux_bytes if AUX in target.lists else 0
