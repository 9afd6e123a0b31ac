"""What senders and receivers share: a state, an error, a deadline and figures."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Protocol

from kvbus.errors import ErrorCode, TransferError, describe
from kvbus.messages.wire import HANDOFF
from kvbus.protocol.inputs import Readiness
from kvbus.protocol.states import FINAL, POLL, Event, KVPoll, State, Table

if TYPE_CHECKING:
    from kvbus.protocol.node import Node


class Request(NamedTuple):
    """A caller's opening of a room."""

    room: int
    timeout_s: float | None = None
    tag: str | None = None
    weights_version: str | None = None
    origin: dict[str, str] = {}  # noqa: RUF012 - never changed
    priority: int = 0
    queued: bool = False
    kind: str = HANDOFF
    claim: int = 0  # a receiver's number among those of one sender
    claims: int | None = 1  # how many a sender is for; None is any number
    keep_s: float = 0.0  # how long a sender waits for another claim

    @property
    def shared(self) -> bool:
        return self.claims != 1 or bool(self.keep_s)


@dataclass(slots=True)
class RoomStats:
    """A room's running figures. Times are on the node's clock."""

    sends: bool = False
    kind: str = HANDOFF
    claim: int | None = 0  # None for a shared sender, whose claims have figures of their own
    counted: bool = True  # false for a shared sender, unless its failure is no claim's
    claims: int = 0  # a shared sender's: how many have succeeded
    transport: str | None = None
    aux_path: str | None = None
    nbytes: int = 0
    num_tokens: int | None = None
    prefix_tokens: int | None = None
    asked_at: float | None = None  # a sender's: when its first receiver was heard of
    opened_at: float | None = None
    input_at: float | None = None
    gathered_at: float | None = None
    ended_at: float | None = None
    wire_s: float = 0.0
    wire_from: float | None = None
    wire_until: float = 0.0
    steps: dict[State, float] = field(default_factory=dict)  # when each state was entered

    def waits(self, now: float) -> tuple[float, float]:
        """Seconds spent Bootstrapping, and seconds after that with no byte moving."""
        end = self.ended_at or now
        opened, gathered = self.opened_at or end, self.gathered_at or end
        return gathered - opened, max(0.0, end - gathered - self.wire_s)

    def count(self, nbytes: int, started: float, ended: float) -> None:
        """Add a piece. Time that several links spent together counts once."""
        self.nbytes += nbytes
        self.wire_from = self.wire_from or started
        self.wire_s += max(0.0, ended - max(started, self.wire_until))
        self.wire_until = max(self.wire_until, ended)


@functools.lru_cache(maxsize=256)
def join_names(*names: str | None) -> str | None:
    """For a room's stats: the paths that a room's pairings use, such as "shm+tcp"."""
    return "+".join(sorted(set(filter(None, names)))) or None


class Watcher(Protocol):
    """The caller's view of a room."""

    stats: RoomStats

    def update(self, poll: KVPoll, error: TransferError | None) -> None: ...

    def claim_ended(self, stats: RoomStats, error: TransferError | None) -> None:
        """For a shared sender."""


class Room(ABC):
    """One rank's side of one hand-off. `TABLE` has its transitions.

    Once the caller has opened it, each change of state is published to its `Watcher`.
    """

    TABLE: ClassVar[Table]

    def __init__(self, node: Node, room_id: int) -> None:
        self.id = room_id
        self.state = State.GATHERING
        self.live = True  # neither failed nor done
        self.error: TransferError | None = None
        self.request: Request | None = None  # None until the local caller has opened it
        self.stats = RoomStats()
        self._node = node
        self._is_claim = False  # of a shared sender, which stands for it among the open rooms
        self._watcher: Watcher | None = None
        self._progress_at = node.timers.now

    @property
    @abstractmethod
    def has_input(self) -> bool:
        """Whether the caller has given it any pages."""

    def fail(self, error: TransferError) -> None:
        """Fail a live room. The first reason stands."""
        if self.live:
            # Its own copy: one error can fail many rooms, and a raise adds frames to an exception.
            self.error = error = TransferError(error.code, error.message)
            self._step(Event.FAIL)
            self._failed(error)

    def progress(self) -> None:
        self._progress_at = self._node.timers.now

    def held_up_by(self) -> str | None:
        """What keeps it from a final state."""
        return self.waits_for() if self.live else None

    @abstractmethod
    def waits_for(self) -> str:
        """What keeps a live room from going on."""

    @abstractmethod
    def _is_queued(self) -> bool:
        """Whether its request waits in decode's queue, where no timeout runs."""

    @abstractmethod
    def _failed(self, error: TransferError) -> None:
        """Stop the data, and tell the other side."""

    def _watch(self, request: Request, watcher: Watcher) -> None:
        earlier = self.stats  # of the time in which only decode knew the room
        self.request, self._watcher, self.stats = request, watcher, watcher.stats
        self.stats.asked_at, self.stats.steps = earlier.asked_at, earlier.steps
        self.stats.opened_at = self._node.timers.now
        self.progress()
        self._publish()
        if self.live:
            self._node.timers.set(self._check_deadline, self._patience_s())
        if not self._is_claim and (refusal := self._node.why_not_open(request)):
            self.fail(refusal)

    def _step(self, event: Event) -> None:
        state = self.state = self.TABLE[self.state][event]
        self.live = self.error is None and state is not State.SUCCEEDED
        self.stats.steps[state] = self._progress_at = self._node.timers.now
        if event is Event.GATHERED:
            self.stats.gathered_at = self._progress_at
            self._node.timers.set(self._check_deadline, self._patience_s())
        self._publish()

    def _publish(self) -> None:
        if self._watcher is None:
            return
        if not self._is_claim:
            self._node.track_room(self)
        poll, watcher = POLL[self.state], self._watcher
        if poll in FINAL:
            self.stats.ended_at = self._node.timers.now
            self._node.timers.cancel(self._check_deadline)
            self._watcher = None
        if self.error:
            self._node.driver.show_state()  # so that a caller who sees this finds it in health too
        watcher.update(poll, self.error)

    def _patience_s(self) -> float:
        config = self._node.config
        gathering = self.state is State.GATHERING
        usual = config.bootstrap_timeout_s if gathering else config.waiting_timeout_s
        return (self.request and self.request.timeout_s) or usual

    def _check_deadline(self) -> None:
        if not self.live:
            return
        if self._is_queued():
            self.progress()
        # Progress is frequent and timeouts are rare, so the timer is moved only when it fires.
        patience_s = self._patience_s()
        left_s = self._progress_at + patience_s - self._node.timers.now
        if left_s > 1e-6:
            self._node.timers.set(self._check_deadline, left_s)
            return
        gathering = self.state is State.GATHERING
        absence = self._node.absence(since=self._progress_at)
        self.fail(
            TransferError(
                ErrorCode.BOOTSTRAP_TIMEOUT if gathering else ErrorCode.WAITING_TIMEOUT,
                f"{self._node.name} gave up on room {self.id} after {patience_s:g} s: "
                f"{self.waits_for()}{f'; but {absence}' if absence else ''}",
            )
        )

    def _is_ready(self, readiness: Readiness) -> bool:
        """Raises the TransferError that is to fail the room."""
        try:
            return readiness is None or bool(readiness())
        except BaseException as error:  # a cancelled future raises one that is no Exception
            where = f"room {self.id} on {self._node.name}"
            if isinstance(error, TransferError) and error.code == ErrorCode.BAD_INDICES:
                raise TransferError(error.code, f"a list of {where} is wrong: {error}") from None
            reason = f"a `ready` event of {where} raised {describe(error)}"
            raise TransferError(ErrorCode.READY_FAILED, reason) from None

    def _inject_failure(self) -> None:
        chance = self._node.config.failure_probability
        if chance and self._node.random.random() < chance:
            reason = f"{self._node.name} failed room {self.id}, as failure_probability is {chance}"
            self.fail(TransferError(ErrorCode.INJECTED, reason))
