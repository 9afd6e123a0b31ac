"""All that the protocol can do to the world, and all that the world tells a pairing.

No port call may re-enter the node. Results come back later as events, in one queue with the
caller's own calls. That order is what lets a sender's pages go free when `abort()` returns: any
read that ends after that is reported behind the abort.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from kvbus.errors import TransferError
from kvbus.layout.moves import Move, Pages, Sections
from kvbus.layout.spec import PoolSpec
from kvbus.messages.wire import FEATURES, Body, Offer, Plan, Registration, Serves

Lists = Mapping[str, Pages]


@dataclass(frozen=True, kw_only=True)
class Config:
    """The manager's settings that the protocol needs."""

    cluster: str
    instance: str
    pool: PoolSpec
    bootstrap_timeout_s: float
    waiting_timeout_s: float
    peer_timeout_s: float
    fence_timeout_s: float | None
    datagram_bytes: int
    dp_follows_room: bool = True
    failure_probability: float = 0.0
    checksum: bool = False
    idle_timeout_s: float = 300.0
    features: tuple[str, ...] = FEATURES
    serves: Serves | None = None  # set if the rank has a node for each side
    started_as: Serves | None = None  # what it served at first


@dataclass(frozen=True, kw_only=True)
class InstanceInfo:
    """What is known of an instance so far. `ranks` holds (dp, pp, tp) of those that answered."""

    name: str
    role: str
    dp_size: int
    pp_size: int
    tp_size: int
    page_size: int
    dp_follows_room: bool
    ranks: frozenset[tuple[int, int, int]]

    @property
    def complete(self) -> bool:
        return len(self.ranks) == self.dp_size * self.pp_size * self.tp_size


class Offers(NamedTuple):
    """A rank's transports, for one new pairing."""

    pages: tuple[Offer, ...]
    aux: Offer | None
    unusable: dict[str, str]


class Handshake(NamedTuple):
    """What a link is made from."""

    own: Registration
    peer: Registration
    sections: Sections

    @property
    def checksum(self) -> bool:
        return self.own.checksum or self.peer.checksum


class LinkEvents(Protocol):
    """What either end of a link reports to its pairing. Rooms go by their tickets."""

    def progressed(self, ticket: int) -> None:
        """The peer is moving bytes."""

    def summed(self, ticket: int, checksum: int) -> None:
        """A share of the room's checksum. It comes before the bytes are counted."""

    def link_broken(self, error: BaseException) -> None: ...


class SendEvents(LinkEvents, Protocol):
    """What prefill's end of a link reports."""

    def sent(self, ticket: int, nbytes: int, started: float, ended: float) -> None:
        """These bytes are no longer read. If one-sided, they have landed."""

    def aux_read(self, ticket: int, data: bytes) -> None:
        """The next part of the aux that is to travel in the Status. `sent` follows."""

    def cancelled(self, ticket: int) -> None:
        """The write that was out when the room was cancelled has ended."""

    def link_closed(self) -> None:
        """No write of this link can still land."""


class ReceiveEvents(LinkEvents, Protocol):
    """What decode's end of a link reports."""

    def link_opened(self, choice: Plan) -> None:
        """`choice` is a plan without its routes."""

    def better_link(self) -> None:
        """A transport that was passed over now passes its probe."""

    def link_refused(self, reasons: str) -> None: ...
    def landed(self, ticket: int, nbytes: int, started: float, ended: float) -> None: ...
    def revoked(self, ticket: int) -> None: ...


class SendLink(Protocol):
    """Prefill's end of a link, as its pairing drives it. No call blocks."""

    def ship(
        self, ticket: int, moves: Sequence[Move], source: Lists, target: Lists, priority: int
    ) -> None:
        """There is at least one move, and those of aux come last."""

    def cancel(self, ticket: int) -> bool:
        """Start no more of a room. If False, a write is out, and `cancelled` will follow."""

    def extend_lease(self, until: float) -> None: ...
    def close(self) -> None: ...


class ReceiveLink(Protocol):
    """Decode's end of a link, as its pairing drives it. No call blocks."""

    def expect(self, ticket: int, lists: Lists, tokens: range) -> None: ...

    def put_aux(self, ticket: int, data: bytes) -> None:
        """Write aux that came in a Status. `landed` will follow."""

    def revoke(self, ticket: int) -> bool:
        """Admit no more of a room. If False, a writer is inside, and `revoked` will follow."""

    def close(self, error: TransferError) -> None: ...

    def fenced(self) -> None:
        """After `close`: no write of the peer can still land."""


class Driver(Protocol):
    """The bus and the transports, as a node uses them. `LiveDriver` is the real one."""

    def publish(self, subject: str, body: Body) -> None: ...
    def subscribe(self, subject: str) -> None: ...
    def unsubscribe(self, subject: str) -> None: ...

    def offers(self) -> Offers: ...

    def connect(self, handshake: Handshake, events: ReceiveEvents) -> ReceiveLink:
        """Probe the transports. `link_opened` or `link_refused` will follow, unless it raises."""

    def accept(self, handshake: Handshake, plan: Plan, events: SendEvents) -> SendLink: ...

    def show_state(self) -> None:
        """Publish the node's summary now, in the middle of a turn."""

    def listed(self, name: str, info: InstanceInfo | None) -> None: ...
    def paired(self, peer: str, plan: Plan) -> None: ...
    def unpaired(self, peer: str, error: TransferError) -> None: ...
