"""One end of a pairing: its channel, its heartbeat, and its end."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from kvbus import limits
from kvbus.errors import ErrorCode, TransferError, describe
from kvbus.layout.moves import Sections
from kvbus.layout.spec import Position
from kvbus.messages import codec
from kvbus.messages.wire import QUIET, Failure, Frame, Message, Plan, Registration, Reset
from kvbus.protocol.channel import Channel, Datagram
from kvbus.protocol.states import PAIRING, PairingEvent, PairingState

if TYPE_CHECKING:
    from kvbus.protocol.node import Node

BEATS_PER_TIMEOUT = 5
ACK_DELAY_S = 0.02
FIRST_REPEAT_S = 0.2
QUIET_AFTER_S = 5.0

# A peer that ends a pairing says why over the bus, which may be slower than its socket closing.
LINK_GRACE_S = 0.25


def instance_name(role: str, instance: str) -> str:
    return f"{role if role in ('prefill', 'decode') else 'instance'} {instance!r}"


def rank_name(role: str, instance: str, position: Position) -> str:
    place = f" {position.name_seat(position.seat)}" if position.grid != (1, 1, 1) else ""
    return f"{instance_name(role, instance)}{place}"


class Pairing(ABC):
    """One rank's end of its relationship with one rank of the other role.

    It carries their messages in order over a `Channel`, and owns the link that carries their pages.
    `states.PAIRING` has its transitions. Both ends name it by two random numbers, `id` from decode
    and `epoch` from prefill, so no message of an earlier pairing is taken for one of this.

    An end is *awake* while it needs its peer: it then sends heartbeats, and ends the pairing if the
    peer falls silent. Soon after its last room it goes quiet, and only answers the other end's
    heartbeats. Each end decides that alone, so no lost message can leave the two at odds.
    """

    sections: Sections  # set once there are routes
    end_error: TransferError  # set once it is not alive

    def __init__(self, node: Node, peer: int, pairing_id: int, epoch: int, name: str) -> None:
        self.peer = peer
        self.id = pairing_id
        self.epoch = epoch
        self.name = name
        self.state = PairingState.REGISTERING
        self.heard_at = self.awake_since = self._used_at = node.timers.now
        self.opens = 0  # how many Opens it has carried
        self.channel = Channel(node.config.datagram_bytes)
        self.theirs: Registration | None = None
        self.ours = node.registration()
        self.plan: Plan | None = None
        self._node = node
        self._timers = node.timers
        self._inbox = node.subjects.inbox(peer)
        self._beat = 0
        self._beat_s = node.config.peer_timeout_s / BEATS_PER_TIMEOUT
        self._repeat_s = FIRST_REPEAT_S
        self._link_error: TransferError | None = None
        node.track_pairing(self)
        self._timers.set(self._heartbeat, self._beat_s)

    @property
    def alive(self) -> bool:
        return self.state < PairingState.FENCING

    @property
    def usable(self) -> bool:
        """Alive, with no broken link."""
        return self.state < PairingState.BREAKING

    @property
    def quiet(self) -> bool:
        return self.state is PairingState.QUIET

    @property
    def transport(self) -> str | None:
        return self.plan.transport if self.plan else None

    @property
    def one_sided(self) -> bool:
        return self.plan is not None and self.plan.one_sided

    @property
    def aux_path(self) -> str | None:
        if self.plan is None or self.plan.transport is None or not self.sections.aux:
            return None
        return "shm" if self.plan.aux_over_shm else "status"

    def seal(self, checksum: int) -> bytes | None:
        """A room's checksum as it travels, or None if neither side wants one."""
        wanted = self.ours.checksum or (self.theirs and self.theirs.checksum)
        return (checksum % (1 << 128)).to_bytes(16, "little") if wanted else None

    def send(self, message: Message) -> None:
        if self.alive:
            self._use()
            self.channel.send(message)
            self._node.flush_later(self)

    def both_have(self, feature: str) -> bool:
        theirs = self.theirs.features if self.theirs else ()
        return feature in self.ours.features and feature in theirs

    def check_needs(self, *for_the_plan: str) -> None:
        """Raise if either end needs a feature that the other lacks, or both do and one lacks it."""
        assert self.theirs is not None
        ends = (self._node.name, self.ours), (self.name, self.theirs)
        for (needer, wants), (other, has) in (ends, ends[::-1]):
            needs = (*wants.needs, *for_the_plan)
            if lacking := ", ".join(name for name in needs if name not in has.features):
                reason = f"{needer} needs {lacking}, which {other} lacks; upgrade its kvbus"
                raise TransferError(ErrorCode.INCOMPATIBLE, reason)

    def wake(self) -> None:
        """Check on the peer. Unless a room needs the pairing, an answer makes it quiet again."""
        if self.state is PairingState.QUIET:
            self._step(PairingEvent.NEEDED)
            self.awake_since = self._timers.now
            self._timers.cancel(self.wake)
            self._send_beat(awake=True)
            self._timers.set(self._heartbeat, self._beat_s)
            self._woke()

    def flush(self) -> None:
        if self.channel.overflowing:
            limit = f"over the limit of {limits.CHANNEL_BACKLOG_BYTES} bytes"
            self.end(TransferError(ErrorCode.LIMIT, f"messages for {self.name} are {limit}"))
        if self.alive and (datagrams := self.channel.take_datagrams()):
            for datagram in datagrams:
                self._transmit(datagram)
            self._timers.ensure(self._repeat, self._repeat_s)

    def receive(self, frame: Frame) -> None:
        self.epoch = self.epoch or frame.epoch
        silence_s, self.heard_at = self._timers.now - self.heard_at, self._timers.now
        self._heard_beat(frame.beat)
        # Just after either end has woken, the answer goes at once too: a lease waits for it.
        woke = silence_s > 1.5 * self._beat_s or self.heard_at - self.awake_since < self._beat_s
        if frame.awake and (self.quiet or woke):
            self._send_beat(awake=False)
        if self.channel.acknowledge(frame.ack):
            self._repeat_s = FIRST_REPEAT_S
            self._timers.cancel(self._repeat)
            if not self.channel.idle:
                self._timers.set(self._repeat, self._repeat_s)
                self._node.flush_later(self)
        if frame.seq:
            self._timers.ensure(self._acknowledge, ACK_DELAY_S)
            try:
                for batch in self.channel.receive(Datagram(frame.seq, frame.data, frame.more)):
                    self._deliver(batch)
            except codec.Malformed as error:
                self.end(self.violation(f"an unreadable message ({error})"))
            except TransferError as error:
                self.end(error)

    def was_reset(self, reset: Reset) -> None:
        self.end(reset.failure.error(), tell=False)

    def end(self, error: TransferError, *, tell: bool = True) -> None:
        """Fail this pairing's rooms, and let go of all that it holds."""
        if not self.alive:
            return
        self.end_error = error.with_traceback(None)
        self._step(PairingEvent.END)
        for timer in (self._heartbeat, self._repeat, self._acknowledge, self._give_up_on_link):
            self._timers.cancel(timer)
        self._timers.cancel(self.wake)
        self._node.driver.unpaired(self.name, error)
        writing = self._ended(error)
        if tell:
            self._reset(error, writing)

    def fell_silent(self) -> None:
        silence = f"it was silent for {self._node.config.peer_timeout_s:g} s"
        self.end(self._link_error or self._lost(silence))

    def link_broken(self, error: BaseException) -> None:
        if not self.usable:
            return
        self._step(PairingEvent.LINK_BROKE)
        if hung_up := isinstance(error, ConnectionError):
            self._link_error = self._lost(self._why_hung_up(error))
        else:
            code = error.code if isinstance(error, TransferError) else ErrorCode.TRANSPORT
            link = f"the link between {self._node.name} and {self.name}"
            self._link_error = TransferError(code, f"{link} broke: {describe(error)}")
        self._timers.set(self._give_up_on_link, LINK_GRACE_S if hung_up else 0.0)

    def violation(self, what: str) -> TransferError:
        self._node.count("rejected_messages")
        return TransferError(ErrorCode.PROTOCOL, f"{self.name} sent {self._node.name} {what}")

    @abstractmethod
    def _is_needed(self) -> bool:
        """Whether a room depends on this peer."""

    def _woke(self) -> None:  # noqa: B027
        """It is no longer quiet."""

    @abstractmethod
    def _handle(self, message: Message) -> None:
        """Act on a message. Raise TransferError to end the pairing."""

    @abstractmethod
    def _heard_beat(self, beat: int) -> None: ...

    @abstractmethod
    def _ended(self, error: TransferError) -> bool:
        """Clean up. Return whether one-sided writes may still land, and else step on to CLOSED."""

    def _step(self, event: PairingEvent) -> None:
        self.state = PAIRING[self.state][event]
        self._node.track_pairing(self)

    def _registered(self, registration: Registration) -> None:
        self.theirs = registration
        self._step(PairingEvent.REGISTERED)
        self._beat_s = min(self._beat_s, registration.peer_timeout_s / BEATS_PER_TIMEOUT)
        self._timers.set(self._heartbeat, self._beat_s)

    def _use(self) -> None:
        self._used_at = self._timers.now
        if self.state is PairingState.QUIET:
            self.wake()

    def _deliver(self, batch: bytes) -> None:
        self._use()
        for raw in codec.decode_batch(batch):
            if (message := codec.decode_message(raw)) is None:
                self._node.count("rejected_messages")
            elif self.alive:
                self._handle(message)

    def _transmit(self, datagram: Datagram, *, awake: bool = False) -> None:
        self._timers.cancel(self._acknowledge)
        frame = Frame(self.id, self.epoch, self.channel.received, *datagram, self._beat, awake)
        self._node.driver.publish(self._inbox, frame)

    def _acknowledge(self) -> None:
        self._transmit(Datagram(0, b"", False))

    def _send_beat(self, *, awake: bool) -> None:
        self._transmit(Datagram(0, b"", False), awake=awake and self.both_have(QUIET))

    def _heartbeat(self) -> None:
        now = self._timers.now
        # A refusal stands for as long as its pairing does, so a dead peer's must be noticed.
        settled = self.state is PairingState.PAIRED and not (self.plan and self.plan.refusal)
        if not settled or not self.channel.idle or self._is_needed():
            self._used_at = now
        answered = self.heard_at >= self.awake_since
        if now - self._used_at >= QUIET_AFTER_S and answered and self.both_have(QUIET):
            self._step(PairingEvent.IDLE)
            # Decode ends an idle pairing long before this. If it has not, it may be dead.
            self._timers.set(self.wake, 2 * self._node.config.idle_timeout_s)
        else:
            self._send_beat(awake=True)
            self._timers.set(self._heartbeat, self._beat_s)

    def _repeat(self) -> None:
        self._node.count("repeated_messages", len(self.channel.unacked))
        for datagram in self.channel.unacked:
            self._transmit(datagram)
        self._repeat_s = min(2 * self._repeat_s, max(self._beat_s, FIRST_REPEAT_S))
        self._timers.set(self._repeat, self._repeat_s)

    def _reset(self, error: TransferError, writing: bool) -> None:
        reset = Reset(self.id, self.epoch, Failure.of(error), writing)
        self._node.driver.publish(self._inbox, reset)

    def _why_hung_up(self, error: BaseException) -> str:
        """A peer also hangs up on a rank that has fallen silent, and then it is not at fault."""
        if absence := self._node.absence(since=self._timers.now - self._beat_s):
            return f"it hung up after {absence}"
        return f"it died or hung up ({describe(error)})"

    def _lost(self, why: str) -> TransferError:
        return TransferError(ErrorCode.PEER_LOST, f"{self._node.name} lost {self.name}: {why}")

    def _give_up_on_link(self) -> None:
        assert self._link_error is not None
        self.flush()  # else a link that breaks as it opens would keep every Open from the peer
        self.end(self._link_error)
