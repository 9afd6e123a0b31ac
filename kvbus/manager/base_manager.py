"""A manager's public calls and their checks, shared by the real one and the fake."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import TracebackType
from typing import TYPE_CHECKING, Any, TypeVar, get_args

from kvbus import limits
from kvbus.config.settings import Settings
from kvbus.errors import UsageError
from kvbus.layout.pool import KVPool
from kvbus.manager.handles import KVReceiver, KVSender
from kvbus.manager.room_table import RoomTable
from kvbus.messages.commands import BUILT_IN, Command, name_of
from kvbus.messages.wire import HANDOFF, Serves, sides
from kvbus.messages.wire import Kind as RoomKind
from kvbus.protocol.pairing import rank_name
from kvbus.protocol.ports import InstanceInfo
from kvbus.protocol.room import Request

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

Self = TypeVar("Self", bound="BaseManager")
Kind = TypeVar("Kind", bound=Command)

_KINDS = get_args(RoomKind)

# Stands for prometheus_client's REGISTRY, which is imported only when a rank joins it.
DEFAULT_REGISTRY: Any = object()


@dataclass(frozen=True, kw_only=True)
class LinkInfo:
    """A pairing's transport. `passed_over` says why not each better one, and is empty if none."""

    peer: str
    transport: str
    aux_path: str | None
    passed_over: str


@dataclass(frozen=True, kw_only=True)
class Health:
    """A rank's condition. `reason` says why it is not ready, and `counters` only ever rise.

    `alive` is false once the rank has closed, or has stopped on an internal error. It is also false
    while the rank's thread has not run for `peer_timeout`.
    """

    reason: str | None
    open_rooms: int
    alive: bool = True
    fencing_rooms: int = 0
    peers: int = 0
    links: tuple[LinkInfo, ...] = ()
    counters: Mapping[str, int] = field(default_factory=dict)

    @property
    def ready(self) -> bool:
        return self.reason is None


class BaseManager(ABC):
    """The calls of one rank. It checks their arguments, and a subclass carries them out."""

    _table: RoomTable

    def __init__(
        self, role: Serves, name: str, pool: KVPool, *, serves: Serves | None = None, **options: Any
    ) -> None:
        if role not in get_args(Serves):
            raise UsageError(f"role must be 'prefill', 'decode' or 'both', not {role!r}")
        if serves not in (None, role, *sides(role)):
            raise UsageError(f"a manager of role {role!r} can't serve as {serves!r}")
        if not isinstance(pool, KVPool):
            raise UsageError(f"pool must be a KVPool, not {type(pool).__name__}")
        if role != "prefill" and not all(part.memory.writable for part in pool.placed):
            raise UsageError("a decode pool must be writable, and this one has a read-only array")
        self.role = role
        self._serves = serves or role
        self.name = limits.name("name", name)
        self.pool = pool
        self._settings = self._resolve(options)
        self._weights_version = self._settings.weights_version
        self._aliases = set(self._settings.aliases)
        limits.integer("the number of aliases", len(self._aliases), 0, limits.ALIASES)
        self._closed = False

    @property
    def serves(self) -> Serves:
        """What operators and metrics take it for. Only a rank of role "both" has a choice.

        Such a rank can send and receive whatever it serves, and an operator may change this.
        """
        return self._serves

    @property
    def weights_version(self) -> str | None:
        """Compared between the two sides for each room, as it stood when the room was opened."""
        return self._weights_version

    @weights_version.setter
    def weights_version(self, version: str | int | None) -> None:
        self._weights_version = limits.label("weights_version", version)

    @property
    def settings(self) -> Mapping[str, Any]:
        """The options in force, less those that may hold a secret."""
        return {**self._settings.shown(), "weights_version": self._weights_version}

    @property
    def max_fence_s(self) -> float:
        """How long a failed receiver holds its pages for a sender that has fallen silent.

        It is 0 unless one of this rank's transports lets a peer write straight into the pool.
        """
        return 0.0

    def sender(
        self,
        room: int,
        *,
        timeout: float | None = None,
        tag: str | int | None = None,
        priority: int = 0,
        origin: Mapping[str, str] | None = None,
        kind: RoomKind = HANDOFF,
        claims: int | None = None,
        keep: float | None = None,
    ) -> KVSender:
        """Open a room to send from. `timeout` replaces both long timeouts for it.

        On each link, rooms of a higher `priority` go first, and equal ones take turns.

        `tag` must be equal on both sides. `origin` says what the KV is computed from, such as
        `{"model": ..., "tokens": ...}`, and each key that both sides give must be equal.

        `kind` is "return" or "migration" for KV that comes from a decode. Both sides give the same.

        With `claims`, it serves so many receivers, each of which gives its own `claim` number. With
        `keep`, it waits so many seconds after each claim for another, unless `claims` have
        succeeded. Either way it is final, and its pages are free, only after the last.
        """
        keep_s = limits.seconds("keep", keep) if keep else 0.0
        if claims is not None or not keep_s:
            claims = limits.integer("claims", 1 if claims is None else claims, 1, limits.OPEN_ROOMS)
        priority = limits.integer("priority", priority, -(1 << 63), (1 << 63) - 1)
        request = self._request("prefill", "sender", room, timeout, tag, origin, kind)
        return self._open_sender(request._replace(priority=priority, claims=claims, keep_s=keep_s))

    def receiver(
        self,
        prefill: str,
        room: int,
        *,
        dp_rank: int | None = None,
        timeout: float | None = None,
        tag: str | int | None = None,
        queued: bool = False,
        origin: Mapping[str, str] | None = None,
        kind: RoomKind = HANDOFF,
        claim: int = 0,
    ) -> KVReceiver:
        """Open a room to receive into, from the instance that answers to `prefill`.

        For a `kind` other than a hand-off, that is the name of the decode that holds the KV.
        `claim` tells apart the receivers of a sender that serves several.

        Without `dp_rank`, the prefill DP rank is `room % dp_size`, or is found over the bus if
        that instance picks its own.

        With `queued`, the request waits in this engine's queue. Once its senders are found, no
        timeout runs on either side until `init`, so prefill holds its pages for as long as needed.
        """
        request = self._request("decode", "receiver", room, timeout, tag, origin, kind)
        claim = limits.integer("claim", claim, 0, limits.OPEN_ROOMS)
        request = request._replace(queued=bool(queued), claim=claim)
        dp = None if dp_rank is None else limits.integer("dp_rank", dp_rank)
        return self._open_receiver(request, limits.name("prefill", prefill), dp)

    def completed(self) -> list[KVSender | KVReceiver]:
        """The handles that became final since the last call, less those cleared since then."""
        return self._table.completed()

    def add_alias(self, alias: str) -> None:
        """Answer to one more name."""
        if limits.name("alias", alias) not in self._aliases:
            limits.integer("the number of aliases", len(self._aliases) + 1, 0, limits.ALIASES)
            self._aliases.add(alias)
            self._answer_to(alias)

    def on_command(self, kind: type[Kind], handler: Callable[[Kind, float], object]) -> None:
        """Answer operators' commands of this kind; for a built-in one, beside what kvbus does.

        `handler(command, deadline)` runs on a thread of kvbus, with `deadline` on the clock of
        `time.monotonic`. It returns a message, a value, or a concurrent future of one. If it
        raises, the command fails with that text.
        """
        if not (isinstance(kind, type) and issubclass(kind, Command)):
            raise UsageError(f"kind must be a subclass of kvbus.control.Command, not {kind!r}")
        if kind not in BUILT_IN and name_of(kind) in map(name_of, BUILT_IN):
            raise UsageError(f"{name_of(kind)!r} is the name of a built-in command")
        if not callable(handler) or inspect.iscoroutinefunction(handler):
            raise UsageError(f"handler must be a plain function, not {handler!r}")
        self._handle(kind, handler)

    @abstractmethod
    def join_registry(self, registry: CollectorRegistry = DEFAULT_REGISTRY) -> None:
        """Add this rank's metrics to `registry` (or the default registry) until it closes."""

    @abstractmethod
    def drain(self) -> None:
        """Fail rooms opened from now on, let open ones finish, and let a successor start."""

    @abstractmethod
    def lookup(self, name: str) -> InstanceInfo | None:
        """What is known of an instance so far. It also asks, so a later call knows more."""

    @abstractmethod
    def health(self) -> Health: ...

    @abstractmethod
    def close(self, timeout: float | None = None) -> list[int]:
        """Drain for up to `timeout` (default `drain_timeout`), then fence and fail what is left.

        Returns the rooms that could not be fenced. Their pages must never be reused.
        """

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close(None if error is None else 0)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._rank_name}>"

    @abstractmethod
    def _open_sender(self, request: Request) -> KVSender: ...

    @abstractmethod
    def _open_receiver(self, request: Request, prefill: str, dp: int | None) -> KVReceiver: ...

    @abstractmethod
    def _answer_to(self, alias: str) -> None: ...

    @abstractmethod
    def _handle(self, kind: type[Command], handler: Callable[[Any, float], object]) -> None: ...

    @property
    def _rank_name(self) -> str:
        return rank_name(self.serves, self.name, self.pool.spec.position)

    @staticmethod
    def _resolve(options: Mapping[str, Any]) -> Settings:
        return Settings.resolve(options)

    def _request(
        self, role: str, call: str, room: Any, timeout: Any, tag: Any, origin: Any, kind: Any
    ) -> Request:
        if self.role not in (role, "both"):
            raise UsageError(
                f"{call}() belongs to a {role} manager, and this is {self._rank_name}; "
                "one of role 'both' has both calls"
            )
        if kind not in _KINDS:
            raise UsageError(f"kind must be one of {', '.join(map(repr, _KINDS))}, not {kind!r}")
        if self._closed:
            raise UsageError(f"{self._rank_name} is closed")
        return Request(
            limits.integer("room", room, 0, limits.ROOM_ID),
            None if timeout is None else limits.seconds("timeout", timeout),
            limits.label("tag", tag),
            self._weights_version,
            limits.origin(origin),
            kind=kind,
        )
