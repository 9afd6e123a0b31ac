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
from kvbus.messages.wire import Role
from kvbus.services.serving.jobs import Refusal

_turns = itertools.count(1)


@dataclass(eq=False)
class Member:
    """A prefill or decode server as the gateway knows it: its address, models and load."""

    role: Role
    name: str
    url: str
    models: tuple[str, ...] = ()
    key: str | None = field(default=None, repr=False)
    weights_version: str | None = None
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
        return sorted({model for member in self.members.values() for model in member.models})

    def pick(
        self, model: str, tried: Collection[Member] = (), full: Collection[Member] = ()
    ) -> Pair | None:
        """The least loaded pair with equal weights, of servers not yet tried as far as can be.

        Among equals it takes a decode server on prefill's host, then whoever has waited longest.
        """
        ready = [
            member
            for member in self.members.values()
            if member.accepting and model in member.models and member not in full
        ]
        versions = {member.weights_version for member in ready if member.role == "decode"}
        prefills = [m for m in ready if m.role == "prefill" and m.weights_version in versions]
        if not prefills:
            return None
        prefill = min(prefills, key=lambda m: (m in tried, m.load, m.turn))
        decode = min(
            (
                m
                for m in ready
                if (m.role, m.weights_version) == ("decode", prefill.weights_version)
            ),
            key=lambda m: (m in tried, m.load, m.host != prefill.host, m.turn),
        )
        return Pair(prefill, decode)

    def why_no_pair(self, model: str) -> Refusal:
        models = self.models()
        if models and model not in models:
            instead = hint(model, models) or f"; there is {', '.join(map(repr, models))}"
            return Refusal(404, "model_not_found", f"there is no model {model!r}{instead}", "model")
        versions = {}
        for role in ("prefill", "decode"):
            serving = [m for m in self.members.values() if m.role == role and model in m.models]
            versions[role] = {member.weights_version for member in serving if member.accepting}
            if not versions[role]:
                how = "takes requests just now" if serving else "has been found"
                return Refusal(503, "unavailable", f"no {role} server of {model!r} {how}")
        sides = (f"{role} has {sorted(found, key=str)}" for role, found in versions.items())
        return Refusal(503, "unavailable", f"the weights versions differ: {', '.join(sides)}")
