"""The servers behind a gateway, and the choice of a pair among them."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import urlsplit

from kvbus.errors import hint
from kvbus.messages import fleet
from kvbus.messages.wire import Role
from kvbus.services.serving.jobs import Refusal

_ROLES: tuple[Role, ...] = ("prefill", "decode")
_turns = itertools.count(1)


@dataclass(eq=False)
class Member:
    """A prefill or decode server as the gateway knows it: its address, models and load.

    A listed server that has not `announced` itself has an unknown weights version and unknown
    digests. It is paired with any other, and a room then refuses what does not match.
    """

    role: Role
    name: str
    url: str
    models: tuple[str, ...] = ()
    key: str | None = field(default=None, repr=False)
    engine: str = "kvbus"
    loras: dict[str, str] = field(default_factory=dict)  # each name's digest
    weights_version: str | None = None
    announced: bool = False
    reachable: bool = True  # false while a listed server fails its probes
    addresses: frozenset[str] = frozenset()  # what a listed server's host name stands for
    accepting: bool = False  # also false from a failure until it is heard from again
    bootstrap_port: int | None = None  # SGLang's
    heard_at: float = field(default_factory=time.monotonic)
    ours: int = 0  # requests from this gateway
    others: int = 0  # and from other gateways, when it last said
    turn: int = 0
    _peak: int = 0

    def __str__(self) -> str:
        return f"{self.role} {self.name!r}"

    @property
    def host(self) -> str | None:
        return urlsplit(self.url).hostname

    @property
    def load(self) -> int:
        return self.ours + self.others

    def serves(self, model: str) -> bool:
        return model in self.models or model in self.loras

    def is_at(self, server: fleet.Worker) -> bool:
        """Whether an announcement is this listed server's own."""
        ours, theirs = urlsplit(self.url), urlsplit(server.url)
        same_host = theirs.hostname in (ours.hostname, *self.addresses)
        return (self.role, ours.port) == (server.role, theirs.port) and same_host

    def follow(self, server: fleet.Worker) -> None:
        self.announced, self.heard_at = True, time.monotonic()
        self.accepting = self.reachable and server.accepting and not server.leaving
        self.engine, self.bootstrap_port = server.engine, server.bootstrap_port
        self.models, self.loras = (server.model, *server.other_models), server.loras
        self.weights_version = server.weights_version
        self.reported(server.running + server.queued)

    def reported(self, running: int) -> None:
        """The count may be old enough to hold requests of ours that have ended since."""
        self.others, self._peak = max(0, running - self._peak), self.ours

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        self.ours += 1
        self.turn, self._peak = next(_turns), max(self._peak, self.ours)
        try:
            yield
        finally:
            self.ours -= 1


class Pair(NamedTuple):
    """The prefill server and the decode server that are chosen for one request."""

    prefill: Member
    decode: Member


class Pool:
    """The servers that the gateway knows, from which it picks a pair for each request."""

    def __init__(self) -> None:
        self.members: dict[object, Member] = {}

    def models(self) -> list[str]:
        """The base models, and each LoRA that both roles have with the same content."""
        members = self.members.values()
        loras = {
            name
            for prefill, decode in itertools.product(*map(self._of_role, _ROLES))
            for name in prefill.loras.keys() & decode.loras.keys()
            if _same_lora(prefill, decode, name)
        }
        return sorted({model for member in members for model in member.models} | loras)

    def pick(
        self, model: str, tried: Collection[Member] = (), full: Collection[Member] = ()
    ) -> Pair | None:
        """The least loaded pair that fits together, of servers not yet tried as far as can be."""
        prefills = self._ready("prefill", model, full)
        for prefill in sorted(prefills, key=lambda m: (m in tried, m.load, m.turn)):
            if decode := self.decode_for(prefill, model, tried, full):
                return Pair(prefill, decode)
        return None

    def decode_for(
        self,
        prefill: Member,
        model: str,
        tried: Collection[Member] = (),
        full: Collection[Member] = (),
    ) -> Member | None:
        """Among equals: one of prefill's engine, then on its host, then the longest unused."""

        def cost(m: Member) -> tuple[int, ...]:
            return m in tried, m.load, m.engine != prefill.engine, m.host != prefill.host, m.turn

        fitting = (m for m in self._ready("decode", model, full) if fits(prefill, m, model))
        return min(fitting, key=cost, default=None)

    def why_no_pair(self, model: str) -> Refusal:
        models = self.models()
        if models and model not in models:
            instead = hint(model, models) or f"; there is {', '.join(map(repr, models))}"
            if any(model in member.loras for member in self.members.values()):
                instead = ": prefill and decode don't both have that LoRA, with the same content"
            return Refusal(404, "model_not_found", f"there is no model {model!r}{instead}", "model")
        ready = {role: self._ready(role, model, ()) for role in _ROLES}
        for role in _ROLES:
            if not ready[role]:
                serving = any(member.serves(model) for member in self._of_role(role))
                how = "takes requests just now" if serving else "has been found"
                return Refusal(503, "unavailable", f"no {role} server of {model!r} {how}")
        pairs = [pair for pair in itertools.product(*ready.values()) if _same_protocol(*pair)]
        if not pairs:
            return Refusal(503, "unavailable", "a vLLM prefill can't hand off to an SGLang decode")
        if not any(_same_lora(prefill, decode, model) for prefill, decode in pairs):
            return Refusal(503, "unavailable", f"the ready servers' copies of {model!r} differ")
        versions = {role: {member.weights_version for member in ready[role]} for role in _ROLES}
        sides = (f"{role} has {sorted(found, key=str)}" for role, found in versions.items())
        return Refusal(503, "unavailable", f"the weights versions differ: {', '.join(sides)}")

    def _of_role(self, role: Role) -> list[Member]:
        return [member for member in self.members.values() if member.role == role]

    def _ready(self, role: Role, model: str, full: Collection[Member]) -> list[Member]:
        return [m for m in self._of_role(role) if m.accepting and m.serves(model) and m not in full]


def fits(prefill: Member, decode: Member, model: str) -> bool:
    """Whether decode can take over what prefill computes, as far as the gateway knows."""
    known = prefill.announced and decode.announced
    same_weights = not known or prefill.weights_version == decode.weights_version
    return same_weights and _same_protocol(prefill, decode) and _same_lora(prefill, decode, model)


def _same_protocol(prefill: Member, decode: Member) -> bool:
    """SGLang's decode needs the first token from prefill, which vLLM's does not send."""
    return prefill.engine == decode.engine or (prefill.engine, decode.engine) == ("sglang", "vllm")


def _same_lora(prefill: Member, decode: Member, model: str) -> bool:
    known = prefill.announced and decode.announced
    return not known or prefill.loras.get(model) == decode.loras.get(model)
