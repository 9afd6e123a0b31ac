"""What prefill and decode ranks share: a name on the bus, pairings, and liveness."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from random import Random
from typing import ClassVar, Literal, NamedTuple

from kvbus import limits
from kvbus.errors import ErrorCode, TransferError
from kvbus.messages import codec, wire
from kvbus.messages.subjects import Subjects
from kvbus.protocol.instance_view import InstanceView
from kvbus.protocol.pairing import BEATS_PER_TIMEOUT, Pairing, rank_name
from kvbus.protocol.ports import Config, Driver
from kvbus.protocol.ready_poller import ReadyPoller
from kvbus.protocol.room import Request, Room
from kvbus.protocol.states import FINAL, POLL, State
from kvbus.protocol.summary import FencingRoom, NodeSummary, PairingSummary
from kvbus.protocol.timers import Timers

Phase = Literal["started", "serving", "draining", "stopped"]

# A quiet peer may learn of a restart from this announcement alone, so it is repeated.
_ANNOUNCEMENTS = 3


class EndedPairing(NamedTuple):
    """What a peer may still ask about a pairing that has ended."""

    peer: int
    failure: wire.Failure
    opens: int
    at: float


class Node(ABC):
    """All the protocol state of one side of a rank: its names, its pairings and its open rooms.

    A rank of role "both" has a node for each side. They share no state, and each has its own
    incarnation, so to a peer of any release each is an ordinary prefill or decode rank.

    Its driver works in turns: set `timers.now`, deliver events, call `end_turn`. Rooms and
    pairings read its tables, and change them only through its methods.

    Dicts stand in for sets throughout, so that a seeded run always takes the same order.
    """

    ROLE: ClassVar[wire.Role]

    def __init__(
        self, config: Config, incarnation: int, driver: Driver, random: Random, now: float
    ) -> None:
        self.config = config
        self.incarnation = incarnation
        self.driver = driver
        self.random = random
        self.timers = Timers(now)
        self.poller = ReadyPoller(self.timers)
        self.subjects = Subjects(config.cluster)
        self.counters: Counter[str] = Counter()
        self.pairings: dict[int, Pairing] = {}  # the live ones, by id
        self.instances: dict[str, InstanceView] = {}
        self.open_rooms: OrderedDict[Room, State] = OrderedDict()  # the caller's, until final
        self.draining = False
        self.stopped = False
        self.chunk_delay_s = 0.0
        self._holds: frozenset[str] = frozenset()  # why an operator wants no new rooms for now
        self._lets_migrate: set[str] = set()  # reasons for which requests may still leave
        self._ended: OrderedDict[int, EndedPairing] = OrderedDict()  # by id, oldest first
        self._announcements = _ANNOUNCEMENTS
        self._absence_s, self._absent_until = 0.0, now  # the last gap in this rank's own echoes
        self._unflushed: dict[Pairing, None] = {}
        self._room_counts: Counter[State] = Counter()
        self._pairing_summaries: dict[int, PairingSummary] = {}
        self._summarized: tuple[PairingSummary, ...] | None = None  # those, until one changes
        self._names: dict[str, None] = {}
        self._inbox = self._seat = self.subjects.inbox(incarnation)
        self._was_prefill = False
        self._pulse_s = config.peer_timeout_s / BEATS_PER_TIMEOUT
        self._echo_at = self._listening_since = now
        self._rivals: dict[str, float] = {}  # when each of our names was last claimed by another
        # Failed rooms whose reason somebody has yet to hear, oldest first, and how to forget each.
        self._unclaimed: dict[Callable[[], None], None] = {}

    # ---- Driver's calls ----

    def start(self, aliases: Iterable[str] = ()) -> None:
        self.driver.subscribe(self._inbox)
        self.reconfigure(self.config)
        for name in (self.config.instance, *aliases):
            self.answer_to(name)
        self._pulse()

    @abstractmethod
    def answer_to(self, name: str) -> None: ...

    def look_up(self, name: str) -> None:
        if view := self.view(name):
            view.refresh()

    def receive(self, data: bytes, reply_to: str = "") -> None:
        if self.stopped:
            return
        try:
            packet = codec.decode_packet(data)
        except codec.Malformed:
            self.counters["rejected_messages"] += 1
            return
        sender, body = packet.sender, packet.body
        match body:
            case wire.Frame():
                self._on_frame(sender, body)
            case wire.Reset():
                self._on_reset(sender, body)
            case wire.Pulse():
                self._on_pulse(sender, body)
            case wire.Claim() if reply_to:
                self.driver.publish(reply_to, wire.Pulse(self.draining))
            case wire.Lookup(name) if name in self._names and self._speaks():
                inbox = reply_to or self.subjects.inbox(sender)
                self.driver.publish(inbox, self._presence(name, "serving"))
            case wire.Presence():
                self._on_presence(sender, body)
            case wire.Locate() | wire.Located():
                self._on_location(sender, body)
            case wire.Missing():
                self._on_missing(body)

    def reconnected(self) -> None:
        self._listen_anew()

    def end_turn(self) -> None:
        self.timers.fire()
        while self._unflushed:
            batch, self._unflushed = self._unflushed, {}
            for pairing in batch:
                pairing.flush()

    def drain(self) -> None:
        """Take no new rooms, and let a successor have the name."""
        self.draining = True

    def set_hold(self, reason: str, held: bool, *, lets_migrate: bool = False) -> None:
        """Refuse the caller's new rooms for this reason. Unlike a drain, a hold can be lifted."""
        self._lets_migrate |= {reason} if lets_migrate else set()
        self._holds = self._holds | {reason} if held else self._holds - {reason}

    def slow_down(self, chunk_delay_s: float) -> None:
        self.chunk_delay_s = chunk_delay_s

    def reconfigure(self, config: Config) -> None:
        """A node holds its seat while its rank serves that role. Else its Pulses go to itself."""
        self.config = config
        roles, seat = wire.sides(config.serves or self.ROLE), self._inbox
        self._was_prefill |= "prefill" in roles
        if self.ROLE in roles:
            seat = self.subjects.seat(self.ROLE, config.instance, config.pool.position)
        if seat != self._seat:
            if self._seat != self._inbox:
                self.driver.unsubscribe(self._seat)
            self.driver.subscribe(seat)
            self._seat = seat

    def flush(self) -> None:
        """Forget what is cheap to learn again."""
        for view in list(self.instances.values()):
            if not view.in_use:
                view.close()

    def find_rooms(self, room_id: int | None) -> list[Room]:
        """The rooms with this id that have not ended for the caller, or all of those."""
        return [room for room in self.open_rooms if room_id in (None, room.id)]

    def fail_rooms(self, error: TransferError, *, only_without_input: bool = False) -> None:
        for room in list(self.open_rooms):
            if not (only_without_input and room.has_input):
                room.fail(error)

    def stop(self, error: TransferError) -> None:
        """Fail all that is left, and leave the bus. Link events may still finish fencing."""
        self.draining = self.stopped = True
        self.fail_rooms(error)
        self.end_turn()
        for pairing in list(self.pairings.values()):
            pairing.end(error)
        self.timers.cancel(self._pulse)
        self._announce(self._names, "stopped")

    # ---- What the driver may read ----

    @property
    def name(self) -> str:
        config = self.config
        return rank_name(config.serves or self.ROLE, config.instance, config.pool.position)

    def summary(self) -> NodeSummary:
        if self._summarized is None:
            self._summarized = tuple(self._pairing_summaries.values())
        oldest = next(iter(self.open_rooms), None)
        return NodeSummary(
            dict(self._room_counts),
            (oldest.id, oldest.stats.opened_at or self.timers.now) if oldest else None,
            self._fencing_rooms(),
            self._summarized,
            dict(self.counters),
            self.refusal or self.hold,
            self._holds,
            self.hears_itself,
        )

    @property
    def flushed(self) -> bool:
        """Every peer has acknowledged all that it was told."""
        return all(pairing.channel.idle for pairing in self.pairings.values())

    @property
    def hears_itself(self) -> bool:
        return self.timers.now - self._echo_at <= self.config.peer_timeout_s / 2

    def absence(self, since: float) -> str | None:
        """If this rank was unable to speak on the bus after that time, a clause that says so."""
        gap_s = self._absence_s if self._absent_until >= since else 0.0
        if not self.hears_itself:
            gap_s = self.timers.now - self._echo_at
        cause = f"{self.name} had been cut off from NATS, or stalled, for {gap_s:.1f} s"
        return cause if gap_s else None

    @property
    def refusal(self) -> TransferError | None:
        """Why this rank takes no new rooms."""
        if self.draining:
            return TransferError(ErrorCode.CLOSED, f"{self.name} is shutting down")
        for name in self._contested() if self._rivals else ():
            reason = f"{self.name} and another live process both answer to {name!r}; stop one"
            return TransferError(ErrorCode.NAME_CONFLICT, reason)
        return None

    @property
    def hold(self) -> TransferError | None:
        """Why the caller may open no room. Peers hear of it room by room."""
        if self._holds:
            reasons = " and ".join(sorted(self._holds))
            return TransferError(ErrorCode.CLOSED, f"{self.name} {reasons}")
        return None

    # ---- For pairings and rooms ----

    def why_not_open(self, request: Request) -> TransferError | None:
        leaves = self.ROLE == "prefill" and request.kind == "migration"
        return self.refusal or (None if leaves and self._holds <= self._lets_migrate else self.hold)

    def count(self, counter: str, times: int = 1) -> None:
        self.counters[counter] += times

    def track_room(self, room: Room) -> None:
        """Note that the caller has opened a room, or that such a room has a new state."""
        if before := self.open_rooms.get(room):
            self._room_counts[before] -= 1
        if POLL[room.state] in FINAL:
            self.open_rooms.pop(room, None)
        else:
            self.open_rooms[room] = room.state
            self._room_counts[room.state] += 1

    def track_pairing(self, pairing: Pairing) -> None:
        """Note that a pairing is new, or has a new state."""
        self._summarized = None
        if pairing.alive:
            self.pairings[pairing.id] = pairing
            summary = PairingSummary(pairing.name, pairing.plan, pairing.aux_path)
            self._pairing_summaries[pairing.id] = summary
        elif self.pairings.get(pairing.id) is pairing:
            del self.pairings[pairing.id], self._pairing_summaries[pairing.id]
            failure = wire.Failure.of(pairing.end_error)
            ended = EndedPairing(pairing.peer, failure, pairing.opens, self.timers.now)
            self._ended.setdefault(pairing.id, ended)
            if len(self._ended) > limits.PEERS:
                self._ended.popitem(last=False)

    def flush_later(self, pairing: Pairing) -> None:
        """Send its queued messages at the end of this turn, so that they share a datagram."""
        self._unflushed[pairing] = None

    def draw_id(self) -> int:
        return self.random.getrandbits(64) or 1

    def registration(self) -> wire.Registration:
        config, offers = self.config, self.driver.offers()
        return wire.Registration(
            config.instance,
            config.pool,
            config.peer_timeout_s,
            offers.pages,
            offers.aux,
            config.checksum,
            offers.unusable,
            config.features,
            serves=config.serves,
            started_as=config.started_as,
        )

    def view(self, name: str) -> InstanceView | None:
        """The view of the instance that answers to `name`, or None if there are too many."""
        if name in self.instances:
            return self.instances[name]
        if len(self.instances) >= limits.LOOKED_UP_NAMES:
            idle = next((old for old in self.instances.values() if not old.in_use), None)
            if idle is None:
                return None
            idle.close()
        view = self.instances[name] = self._new_view(name)
        return view

    def remove_view(self, name: str) -> None:
        del self.instances[name]

    def hold_failure(self, forget: Callable[[], None]) -> None:
        """Keep a failure that the other side has yet to hear, within bounds of time and number."""
        self._unclaimed[forget] = None
        self.timers.ensure(forget, self.config.bootstrap_timeout_s)
        if len(self._unclaimed) > limits.UNCLAIMED_FAILURES:
            next(iter(self._unclaimed))()

    def release_failure(self, forget: Callable[[], None]) -> None:
        self._unclaimed.pop(forget, None)
        self.timers.cancel(forget)

    # ---- Events ----

    @abstractmethod
    def _on_frame(self, sender: int, frame: wire.Frame) -> None: ...

    @abstractmethod
    def _on_reset(self, sender: int, reset: wire.Reset) -> None: ...

    @abstractmethod
    def _on_location(self, sender: int, body: wire.Locate | wire.Located) -> None: ...

    def _speaks(self) -> bool:
        """Whether it tells others of its presence."""
        return True

    def _listen_to(self, name: str) -> None:
        if name not in self._names:
            self._names[name] = None
            self.driver.subscribe(self.subjects.find(name))
            self._announce([name], "started")
            self._assert_name(name)

    def _owns(self, name: str) -> bool:
        return True

    def _stop_listening(self, name: str) -> None:
        self._announce([name], "stopped")
        del self._names[name]
        self.driver.unsubscribe(self.subjects.find(name))

    def _announce(self, names: Iterable[str], phase: Phase) -> None:
        for name in names if self._speaks() else ():
            self.driver.publish(self.subjects.news(name), self._presence(name, phase))

    def _fencing_rooms(self) -> tuple[FencingRoom, ...]:
        return ()

    def _new_view(self, name: str) -> InstanceView:
        return InstanceView(self, name)

    def _disown(self, sender: int, about: wire.Frame | wire.Reset, writing: bool = False) -> None:
        """Tell the sender that the pairing is over, and why if that is still known."""
        failure = wire.Failure(ErrorCode.PEER_LOST.value, f"{self.name} had dropped the pairing")
        if (ended := self._ended.get(about.pairing)) and ended.peer == sender:
            failure = ended.failure
        reset = wire.Reset(about.pairing, about.epoch, failure, writing)
        self.driver.publish(self.subjects.inbox(sender), reset)

    def _pulse(self) -> None:
        """Send a Pulse to this rank's own seat. Peers' silence is judged at each echo."""
        self.driver.publish(self._seat, wire.Pulse(self.draining))
        for name in self._contested():
            self._assert_name(name)
        expired = self.timers.now - self.config.bootstrap_timeout_s
        while self._ended and next(iter(self._ended.values())).at < expired:
            self._ended.popitem(last=False)
        self.timers.set(self._pulse, self._pulse_s)

    def _on_missing(self, missing: wire.Missing) -> None:
        asker = missing.instance, missing.position
        for pairing in list(self.pairings.values()):
            if (theirs := pairing.theirs) and (theirs.instance, theirs.pool.position) == asker:
                pairing.wake()

    def _contested(self) -> list[str]:
        recently = self.timers.now - self.config.peer_timeout_s / 2
        return [name for name, at in self._rivals.items() if at >= recently]

    def _assert_name(self, name: str) -> None:
        """Reaches the ranks of any other prefill instance that has the same alias."""
        if self.ROLE == "prefill":
            self.driver.publish(self.subjects.find(name), self._presence(name, "serving"))

    def _on_presence(self, sender: int, presence: wire.Presence) -> None:
        name, alike = presence.name, presence.role == self.ROLE == "prefill"
        rival = alike and presence.instance != self.config.instance and presence.phase == "serving"
        if rival and name in self._names:
            self._rivals[name] = self.timers.now
        if name in self.instances:
            self.instances[name].saw(sender, presence)

    def _on_pulse(self, sender: int, pulse: wire.Pulse) -> None:
        now = self.timers.now
        if sender != self.incarnation:
            if not pulse.draining:
                self._rivals[self.config.instance] = now
            return
        # After a gap in our own echoes, the bus or this process was at fault, not the peers.
        if not self.hears_itself:
            self._listen_anew()
        elif self._announcements and not self.refusal:  # after a gap, a rival may be unknown
            self._announcements -= 1
            self._announce(self._names, "started")
        self._echo_at = now
        for pairing in [pairing for pairing in self.pairings.values() if not pairing.quiet]:
            since = max(pairing.heard_at, pairing.awake_since, self._listening_since)
            if now - since >= self.config.peer_timeout_s:
                pairing.fell_silent()

    def _listen_anew(self) -> None:
        """A peer may have gone, or ended a quiet pairing, while this rank could not hear of it."""
        self._listening_since = self.timers.now
        if not self.hears_itself:
            self._absence_s, self._absent_until = self.timers.now - self._echo_at, self.timers.now
        for pairing in list(self.pairings.values()):
            pairing.wake()

    def _presence(self, name: str, phase: Phase) -> wire.Presence:
        if (self.draining or not self._owns(name)) and phase != "stopped":
            phase = "draining"
        config, pool = self.config, self.config.pool
        return wire.Presence(
            name,
            config.instance,
            self.ROLE,
            pool.position,
            pool.page_size,
            config.dp_follows_room,
            phase,
            config.serves,
        )
