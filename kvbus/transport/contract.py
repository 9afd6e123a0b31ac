"""What a transport must do. `kvbus.transport.conformance` holds it to this.

A transport knows nothing of rooms, NATS or layouts. Its calls may block: kvbus gives each link a
thread of its own. An exception breaks that link alone, and its text goes into the rooms' error.
"""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import ClassVar, NamedTuple, cast

from kvbus.errors import KVBusError
from kvbus.layout.moves import Move, Pages, Sections
from kvbus.layout.pool import KVPool
from kvbus.transport.copy.span import Block, Span
from kvbus.transport.device.lane import Lane
from kvbus.transport.device.pool_devices import PoolDevices
from kvbus.transport.landings import Landings

log = logging.getLogger("kvbus")


def _reraise(error: BaseException) -> None:
    raise error


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    """Options for the RDMA engines, named as the manager's are.

    `rdma_devices` holds only this rank's own NICs.
    """

    staging_bytes: int = 128 << 20
    rdma_devices: tuple[str, ...] = ()
    mori_qp_per_transfer: int = 1
    mori_post_batch_size: int = -1
    mori_workers: int = 1
    mori_poll_mode: str = "polling"
    nixl_backend: str = "UCX"
    mooncake_protocol: str = "rdma"
    ascend_op_type: str = "device_rdma"
    ascend_store_url: str | None = None
    ascend_parallel_layers: bool = False


@dataclass(frozen=True)
class TransportContext:
    """What a transport is told of the rank that it serves: its pool, addresses and timeouts."""

    pool: KVPool
    sends: bool  # true on prefill, false on decode
    host: str = "127.0.0.1"
    advertise_host: str = "127.0.0.1"
    port: int = 0
    peer_timeout_s: float = 5.0
    fence_timeout_s: float | None = 20.0
    engines: EngineSettings = EngineSettings()
    # Call it if a thread of the transport's own dies. It fences the rank and fails its rooms.
    on_fatal: Callable[[BaseException], None] = _reraise
    on_stranger: Callable[[], None] = lambda: None  # call it for each failed authentication
    # The pool's devices, which are opened now unless they are given.
    devices: PoolDevices = field(default=cast(PoolDevices, None), repr=False)
    staging_shares: int = 1  # how many of the rank's transports take staging on the pool's device
    # Call it, with the reason, while no new peer can link. The rank is then not ready for a while.
    on_trouble: Callable[[str], None] = lambda reason: None
    both_ways: bool = False  # the rank has role "both", so `Transport.reversed` will be called

    def __post_init__(self) -> None:
        object.__setattr__(self, "devices", self.devices or PoolDevices(self.pool))

    @property
    def receives(self) -> bool:
        return self.both_ways or not self.sends

    @property
    def device_staging_bytes(self) -> int:
        """What this transport may allocate on the pool's device."""
        return self.devices.staging_bytes(self.staging_shares)


@dataclass(frozen=True)
class Link:
    """One pairing: what `describe` returned at each end, and the routes between the pools."""

    own_descriptor: bytes = field(repr=False)
    peer_descriptor: bytes = field(repr=False)
    sections: Sections


class Piece(NamedTuple):
    """A bounded share of one room, to be written in one call."""

    ticket: int  # the receiver's name for the room
    move: Move
    nbytes: int
    source: Span
    target_pages: Pages | None  # the receiver's index list; for one-sided transports only
    lane: Lane | None = None  # set where the source is not in host memory
    # One-sided transports call it just before each write. It blocks until the lease (the receiver's
    # time-limited permission to write) is valid, and raises if the link is closing.
    await_lease: Callable[[], None] = lambda: None

    def host_blocks(self) -> Iterator[Block]:
        """The source in host memory, in order. A block is valid until the next is asked for."""
        if self.lane is None:
            return iter([(self.source, 0, self.nbytes)])
        return self.lane.read(self.source, self.nbytes)


class OutOfReach(KVBusError):
    """From `connect`: the peer is on another host, which this transport never reaches.

    That is no fault, so kvbus passes the transport over without a warning and for good.
    """


class StillWriting(Exception):
    """Raised by a one-sided outlet's `close` if it can't tell that its writes have ended.

    The receiver is then never told that the link has drained, so it goes on holding its pages.
    """


class LinkEnd(ABC):
    """One end of a link, which is the data connection between a prefill and a decode rank."""

    @abstractmethod
    def interrupt(self) -> None:
        """From any thread, without blocking: make the running call, and later ones, end soon."""

    @abstractmethod
    def close(self) -> None:
        """Release everything. Called last. One-sided: return only when no write can still land."""


def interrupt(end: LinkEnd) -> None:
    """For the actor, which no link's fault may stop. The link then ends when its peer hangs up."""
    try:
        end.interrupt()
    except Exception:
        log.exception("a link could not be interrupted")


class Outlet(LinkEnd):
    """The prefill end of a link. The link's send worker calls it, with one batch at a time."""

    @abstractmethod
    def write(self, piece: Piece, progress: Callable[[], None]) -> None:
        """Return once the source is no longer read and, if one-sided, the bytes have landed.

        Call `progress` on evidence that the peer is taking bytes.
        """

    def check_open(self) -> None:
        """Called now and then while it is idle. Raise, without blocking, if the peer has gone."""

    def write_all(self, pieces: Sequence[Piece], progress: Callable[[int], None]) -> None:
        """Override it if several small pieces can share a wait. `progress` takes a ticket."""
        for piece in pieces:
            self.write(piece, partial(progress, piece.ticket))


class Inlet(LinkEnd):
    """The decode end of a link. `serve` occupies the link's thread for as long as it lives."""

    @abstractmethod
    def serve(self, landings: Landings) -> None:
        """Pass each piece that arrives to `landings.land`, until interrupted."""

    def fenced(self) -> None:
        """Called after `close`, once no write of the peer can still land. Must not block."""


class Transport(ABC):
    """One way to move pages. The constructor raises KVBusError if it can't be used here."""

    # True if the sender writes straight into the receiver's pool, so that it can't be recalled.
    one_sided: ClassVar[bool] = False
    # The kinds of pool memory that it moves as they are: "host", "cuda", "rocm", "npu", and
    # "emulated" for "cpu:0". With "host" it serves any pool, through `Piece.host_blocks`.
    memory: ClassVar[frozenset[str]] = frozenset({"host"})

    def __init__(self, context: TransportContext) -> None:
        self.context = context

    def reversed(self) -> Transport:
        """On a sending transport of a rank that also receives: the one to receive with.

        Override it to share what is costly. The two are closed together, this one last.
        """
        return type(self)(replace(self.context, sends=False))

    @abstractmethod
    def describe(self) -> bytes:
        """What a new peer needs to link with this rank. Must not block; may hold secrets."""

    @abstractmethod
    def connect(self, link: Link) -> Inlet:
        """On decode: prove that the peer can be reached this way, or raise within seconds."""

    @abstractmethod
    def accept(self, link: Link) -> Outlet:
        """On prefill, after the peer's `connect` has succeeded."""

    @abstractmethod
    def close(self) -> None:
        """Release everything. Every link has been interrupted by then."""
