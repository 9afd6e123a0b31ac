"""Messages for metrics, operators' commands and gateways. They evolve by wire.py's rules."""

from __future__ import annotations

from typing import Annotated, Any, TypeVar

import msgspec

from kvbus.layout.spec import Count, Name, Position
from kvbus.messages.codec import decode_with
from kvbus.messages.wire import Features, Id, Seconds, Serves

T = TypeVar("T")


class _Message(msgspec.Struct, frozen=True, omit_defaults=True):
    """The base of these messages. They have no tag: a subject's reader knows what to expect."""


class RankId(_Message, frozen=True):
    """Which rank sent a Report or an Answer. `incarnation` changes at each restart."""

    role: Serves
    instance: Name
    position: Position
    incarnation: Id


class Series(_Message, frozen=True, array_like=True):
    """One metric with one set of labels.

    A histogram's `value` is its sum, and `buckets` has each bucket's own count, not cumulative.
    """

    metric: Name
    labels: tuple[Name, ...]
    value: float
    buckets: tuple[Count, ...] = ()


class Report(_Message, frozen=True):
    """A rank's metrics, all counted from its start, so that any report replaces the last."""

    rank: RankId
    number: Count
    interval_s: Seconds
    series: Annotated[tuple[Series, ...], msgspec.Meta(max_length=1024)]
    last: bool = False


class Part(_Message, frozen=True):
    """A slice of an Order or an Answer."""

    sender: Id
    flight: Id  # the operator's number for the command
    index: Count
    count: Count
    data: bytes
    seconds_left: Seconds = 0.0
    answered: tuple[Id, ...] = ()  # incarnations that need not answer again


class Order(_Message, frozen=True):
    """A command for every rank that hears it. It is repeated until each has answered."""

    command: Name
    arguments: dict[str, Any] = {}
    as_text: bool = False  # the arguments are command-line text, for the rank to convert
    role: Serves | None = None  # of two instances that share a name, only this one is meant
    agents: tuple[Serves, ...] = ()  # roles whose server agent does the engine's part


class Answer(_Message, frozen=True):
    """A rank's outcome of an Order, or with `ok` unset only a receipt."""

    rank: RankId
    ok: bool | None = None
    message: str = ""
    value: Any = None


class Worker(_Message, frozen=True, kw_only=True):
    """A server's announcement: its agent tells gateways where it is, what it serves and how busy.

    Only kvbus's own workers have a `secret`. Released gateways require one, and so they pass over
    the engines' servers, which they could not call.
    """

    id: Id
    role: Serves
    name: Name
    model: str
    url: str
    secret: str | None = None
    accepting: bool
    running: Count
    weights_version: Name | None = None
    leaving: bool = False
    engine: Name = "kvbus"
    host: str = ""
    instances: tuple[Name, ...] = ()  # its ranks' instance names
    other_models: tuple[str, ...] = ()  # more names for `model`
    loras: dict[str, str] = {}  # each name's digest
    reason: str | None = None  # why it is not accepting
    drained: bool = False
    queued: Count = 0
    kv_usage: float | None = None
    bootstrap_port: Count | None = None
    stalled_s: float = 0.0  # for how long its engine has not answered its front end
    features: Features = ()  # what a gateway may ask of it beyond a hand-off

    def __repr__(self) -> str:
        return f"Worker({self.name!r})"


class ServerName(_Message, frozen=True):
    """What tells a server from the others."""

    role: Serves
    name: Name


class Introduction(_Message, frozen=True):
    """Agents tell each other this, so that one can name another that has frozen or died."""

    server: ServerName
    leaving: bool = False


class Description(_Message, frozen=True):
    """An agent's answer to Describe."""

    server: Worker
    others: tuple[ServerName, ...] = ()


encode = msgspec.msgpack.encode


def decode(kind: type[T], data: bytes) -> T:
    return decode_with(msgspec.msgpack.Decoder(kind), data)
