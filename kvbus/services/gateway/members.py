"""One server, as a gateway knows it."""

from __future__ import annotations

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal
from urllib.parse import urlsplit

from kvbus.messages import fleet
from kvbus.messages.wire import Role, sides
from kvbus.services.gateway.prefixes import Prefixes
from kvbus.services.serving.jobs import Refusal

_SLOW_PROBE_S = 0.5
_turns = itertools.count(1)


class ServerRefusal(Refusal):
    """A refusal that came from one server, and may not come from another."""

    def __init__(self, member: Member, status: int, code: str, message: str) -> None:
        super().__init__(status, code, message)
        self.member = member

    @property
    def never_began(self) -> bool:
        """The server turned the request away, and so has not opened its room."""
        return self.status == 429 or self.code == "unavailable"


@dataclass(eq=False)
class Wait:
    """A request's wait for a server: for its next token, a whole answer, or the KV that it holds.

    Attributes:
        give_up: Called if the server is lost.
        heard_at: When the server last sent something for this request.
    """

    kind: Literal["token", "whole", "kv"]
    give_up: Callable[[ServerRefusal], None]
    began_at: float = field(default_factory=time.monotonic)
    heard_at: float | None = None


@dataclass(eq=False)
class Member:
    """A prefill or decode server: its address, models, health and load.

    A server of role "both" is two members, with one URL.

    A `listed` server that has not `announced` itself has an unknown weights version and unknown
    digests. It is paired with any other, and a room then refuses what does not match.
    """

    role: Role
    name: str
    url: str
    key: str | None = field(default=None, repr=False)
    engine: str = "kvbus"
    listed: bool = False

    models: tuple[str, ...] = ()
    cards: dict[str, dict[str, Any]] | None = None  # what its /v1/models says of each
    loras: dict[str, str] = field(default_factory=dict)  # each name's digest
    weights_version: str | None = None
    instances: tuple[str, ...] = ()  # its ranks' names
    addresses: frozenset[str] = frozenset()  # what a listed server's host name stands for
    bootstrap_port: int | None = None  # SGLang's
    features: tuple[str, ...] = ()

    announced: bool = False
    leaving: bool = False  # it has said so
    refusal: str | None = "it has not been heard from"  # why it takes no requests
    unreachable: str | None = None  # why a call failed, until a probe gets through
    stalled_s: float = 0.0  # for how long its engine has not answered its front end
    stall: str | None = None  # why it is passed over for that
    announced_at: float = -math.inf
    heard_at: float = field(default_factory=time.monotonic)  # over HTTP
    probe_due_at: float = 0.0
    probed_since: float | None = None

    ours: int = 0  # requests from this gateway
    others: int = 0  # and from other gateways, when it last said
    share: float = 0.0  # of this gateway's recent requests
    turn: int = 0
    waits: set[Wait] = field(default_factory=set)
    prefixes: Prefixes = field(default_factory=Prefixes)  # of the prompts that it was given
    loaded: Prefixes = field(default_factory=Prefixes)  # of those that it went on to answer
    _peak: int = 0

    def __str__(self) -> str:
        return f"{self.role} {self.name!r}"

    @property
    def host(self) -> str | None:
        return urlsplit(self.url).hostname

    @property
    def load(self) -> int:
        return self.ours + self.others

    @property
    def trouble(self) -> str | None:
        return self.unreachable or self.refusal or self.stall

    @property
    def suspect(self) -> bool:
        """It is slow to answer a probe, and may be frozen."""
        since = self.probed_since
        return since is not None and time.monotonic() - max(since, self.heard_at) > _SLOW_PROBE_S

    @property
    def silent_since(self) -> float:
        """Announcements speak for an idle server. A request that waits needs a sign over HTTP."""
        waiting_since = min((wait.began_at for wait in self.waits), default=math.inf)
        return max(self.heard_at, min(self.announced_at, waiting_since))

    def serves(self, model: str) -> bool:
        return model in self.models or model in self.loras

    def is_at(self, server: fleet.Worker) -> bool:
        """Whether an announcement is this listed server's own."""
        ours, theirs = urlsplit(self.url), urlsplit(server.url)
        same_host = theirs.hostname in (ours.hostname, *self.addresses)
        return ours.port == theirs.port and same_host and self.role in sides(server.role)

    def follow(self, server: fleet.Worker) -> None:
        if (server.weights_version, server.instances) != (self.weights_version, self.instances):
            self.prefixes, self.loaded = Prefixes(), Prefixes()
        self.announced, self.leaving = True, server.leaving
        self.announced_at = time.monotonic()
        refusal = None if server.accepting else server.reason or "it takes no requests"
        self.refusal = "it is shutting down" if server.leaving else refusal
        self.name, self.instances, self.stalled_s = server.name, server.instances, server.stalled_s
        self.engine, self.bootstrap_port = server.engine, server.bootstrap_port
        self.models, self.loras = (server.model, *server.other_models), server.loras
        self.weights_version, self.features = server.weights_version, server.features
        # Its count may be old enough to hold requests of ours that have ended since.
        self.others, self._peak = max(0, server.running + server.queued - self._peak), self.ours

    def lost(self, how: str) -> ServerRefusal:
        """It gets no requests until it has answered a probe."""
        self.unreachable, self.probe_due_at = how, min(self.probe_due_at, time.monotonic() + 0.1)
        return ServerRefusal(self, 503, "server_lost", f"the gateway lost {self}: {how}")

    def refused(self, reason: str) -> None:
        """It gets no requests until it announces itself again, or passes a probe."""
        self.refusal, self.probe_due_at = reason, min(self.probe_due_at, time.monotonic() + 0.1)

    def add_request(self) -> None:
        self.ours += 1
        self.turn, self._peak = next(_turns), max(self._peak, self.ours)

    @contextlib.contextmanager
    def awaited(self, wait: Wait) -> Iterator[Wait]:
        self.waits.add(wait)
        try:
            yield wait
        finally:
            self.waits.discard(wait)
