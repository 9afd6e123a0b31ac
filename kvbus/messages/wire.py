"""Every message of wire protocol version 1.

A later release may add messages, and fields with defaults. It may not rename, retype or remove
anything here: tests/golden holds messages that every release must read.
"""

from __future__ import annotations

from typing import Annotated, Final, Literal

import msgspec

from kvbus import limits
from kvbus.errors import TransferError
from kvbus.layout.planner import Routes
from kvbus.layout.spec import Count, Name, PoolSpec, Position, Size

VERSION = 1

# What a rank can do beyond the first release. Its Registration lists them.
QUIET = "quiet"  # it answers heartbeats on an idle pairing, and does not expect any
FORMS = "other forms"  # it can plan with parts of buffers, and items that are not contiguous
FEATURES = (QUIET, FORMS)

# The two sides of a pairing: prefill sends, and decode receives. A rank may have both.
Role = Literal["prefill", "decode"]
Serves = Literal["prefill", "decode", "both"]  # what a rank or a server does in its fleet
# A hand-off goes from prefill to decode. The others come from a decode that holds the KV.
Kind = Literal["handoff", "return", "migration"]
HANDOFF: Final = "handoff"
Id = Annotated[int, msgspec.Meta(ge=0)]  # any unsigned 64-bit number
Tokens = Annotated[int, msgspec.Meta(ge=0, le=2 * limits.TOKENS_PER_ROOM)]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e9)]
Features = Annotated[tuple[Name, ...], msgspec.Meta(max_length=64)]
Origin = Annotated[dict[Name, Name], msgspec.Meta(max_length=limits.ORIGIN_KEYS)]
Reasons = Annotated[dict[Name, Name], msgspec.Meta(max_length=64)]


def sides(serves: Serves) -> tuple[Role, ...]:
    return ("prefill", "decode") if serves == "both" else (serves,)


class Failure(msgspec.Struct, frozen=True):
    """A TransferError on the wire: its code and its sentence."""

    code: Name
    message: Annotated[str, msgspec.Meta(max_length=2 * limits.REASON_CHARS)]

    @classmethod
    def of(cls, error: TransferError) -> Failure:
        return cls(error.code[: limits.NAME_BYTES], error.message[: 2 * limits.REASON_CHARS])

    def error(self) -> TransferError:
        return TransferError(self.code, self.message)


class _Message(msgspec.Struct, frozen=True, tag=True, omit_defaults=True):
    """The base of every message. A subclass's name is its wire tag, so it must not change."""


# ---- Inside a pairing's channel: delivered once, in order ----


class Offer(msgspec.Struct, frozen=True):
    """A transport that a rank can use, with what its `describe` returned for this peer."""

    transport: Name
    descriptor: bytes

    def __repr__(self) -> str:
        return f"Offer({self.transport!r})"  # a descriptor may hold a secret


class Registration(_Message, frozen=True):
    """Each side's first message: who it is, what it holds, and how it can be reached."""

    instance: Name
    pool: PoolSpec
    peer_timeout_s: Annotated[float, msgspec.Meta(ge=0.01, le=1e9)]
    offers: tuple[Offer, ...]  # in order of preference
    aux_offer: Offer | None = None
    checksum: bool = False  # either side may ask for it
    unusable: Reasons = {}  # default paths that the rank could not start, and why
    features: Features = ()
    needs: Features = ()  # if the peer lacks one of these, decode's Plan is a refusal that names it
    serves: Name | None = None  # set by a rank that has both sides, for messages about it
    started_as: Name | None = None  # its first role, which tells it from a namesake


class Plan(_Message, frozen=True):
    """Decode's second message: what it wants from this rank, and over which transport.

    With neither `routes` nor `refusal`, this prefill rank has no part in the decode rank's rooms.
    """

    routes: Routes | None = None
    transport: Name | None = None
    one_sided: bool = False
    aux_over_shm: bool = False
    refusal: Failure | None = None
    # The better transports that decode did not use, and why, as text.
    passed_over: Annotated[str, msgspec.Meta(max_length=2 * limits.REASON_CHARS)] = ""
    degraded: bool = False  # one of those failed, and was not merely out of reach
    reasons: Reasons = {}  # the same reasons, by each transport's name


class Leaving(_Message, frozen=True):
    """This prefill rank is draining, and serves only these rooms. Another may add to them."""

    rooms: tuple[Id, ...]


class Open(_Message, frozen=True):
    """A receiver exists. From here on the room goes by `ticket`, which is never used again."""

    ticket: Id
    room: Id
    tag: Name | None = None
    weights_version: Name | None = None
    queued: bool = False  # its request waits in a queue: no timeout runs until its TransferInfo
    # Earlier sendings that were never acknowledged: each one's pairing, and its number among that
    # pairing's Opens. If prefill did get one of them, it ignores this.
    repeats: Annotated[tuple[tuple[Id, Count], ...], msgspec.Meta(max_length=64)] = ()
    origin: Origin = {}  # what the KV is computed from; prefill compares the keys that it has too
    kind: Name = HANDOFF  # rooms of one id and two kinds have nothing to do with each other
    claim: Count = 0  # tells apart the receivers that one sender serves


class TransferInfo(_Message, frozen=True):
    """The receiver has its pages, and bytes may flow."""

    ticket: Id
    num_tokens: Tokens
    whole_pages: bool = False  # `num_tokens` is rounded up to the receiver's page size
    prefix_tokens: Tokens = 0
    state_counts: dict[Name, Tokens] = {}
    wants_aux: bool = False
    lists: dict[Name, bytes] = {}  # little-endian int64 index lists; for one-sided transports


class Progress(_Message, frozen=True):
    """A slow room's bytes are still reaching its receiver."""

    ticket: Id


class Status(_Message, frozen=True):
    """A side's outcome. With no `failure`, a sender has sent it all, and a receiver has it all."""

    ticket: Id
    failure: Failure | None = None
    writing: bool = False  # one-sided writes may still land; another Status follows
    num_tokens: Tokens = 0
    state_counts: dict[Name, Tokens] = {}
    nbytes: Count = 0
    wire_s: Seconds = 0.0
    aux: bytes | None = None
    checksum: bytes | None = None


Message = Registration | Plan | Leaving | Open | TransferInfo | Progress | Status


# ---- Straight on the bus: may be lost, repeated or reordered ----


class Lookup(_Message, frozen=True):
    """Asks the ranks that answer to a name for their Presence."""

    name: Name


class Presence(_Message, frozen=True):
    """A rank's answer to a Lookup, also announced when it starts and when it has stopped."""

    name: Name
    instance: Name  # differs from `name` where that is an alias
    role: Role
    position: Position
    page_size: Size
    dp_follows_room: bool = True
    phase: Literal["started", "serving", "draining", "stopped"] = "serving"
    serves: Name | None = None  # set by a rank that has both sides; `role` is the one that speaks


class Locate(_Message, frozen=True):
    """Asks which prefill DP rank has these rooms, each as (ticket, room)."""

    name: Name
    rooms: tuple[tuple[Id, Id], ...]


class Located(_Message, frozen=True):
    """The answer to a Locate, sent as soon as a sender is open."""

    name: Name
    dp: Count
    tickets: tuple[Id, ...]


class Missing(_Message, frozen=True):
    """A room waits for a decode rank to pair. One that thinks it has should check."""

    instance: Name
    position: Position


class Claim(_Message, frozen=True):
    """A starting rank asks whether its seat is taken. The holder answers with a Pulse."""


class Pulse(_Message, frozen=True):
    """Sent to a rank's own seat: its echo shows that the bus works, another's shows a twin."""

    draining: bool = False


class Frame(_Message, frozen=True):
    """A pairing's channel: a datagram, or with `seq` 0 only a heartbeat and acknowledgement."""

    pairing: Id  # drawn by decode
    epoch: Id = 0  # drawn by prefill; 0 until decode has heard it
    ack: Count = 0
    seq: Count = 0
    data: bytes = b""
    more: bool = False  # the batch goes on in the next datagram
    beat: Count = 0  # prefill's latest heartbeat number, or the latest that decode has heard
    awake: bool = False  # a heartbeat that a quiet peer must answer

    def __repr__(self) -> str:
        return f"Frame({self.pairing:x}, seq={self.seq}, ack={self.ack})"


class Reset(_Message, frozen=True):
    """The pairing is over, or unknown."""

    pairing: Id
    epoch: Id
    failure: Failure
    # From prefill: one-sided writes may still land. From decode: it assumes that they may.
    writing: bool = False


Body = Lookup | Presence | Locate | Located | Missing | Claim | Pulse | Frame | Reset


class Packet(msgspec.Struct, frozen=True):
    """The envelope of every `Body` that is published on the bus."""

    version: int
    sender: Id  # its incarnation, which also names its inbox
    body: Body
