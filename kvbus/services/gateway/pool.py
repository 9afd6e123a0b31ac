"""The servers behind a gateway, and which of them can serve a call together."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kvbus.errors import hint
from kvbus.messages.wire import Role
from kvbus.services.gateway import choice
from kvbus.services.gateway.holders import Holders
from kvbus.services.gateway.members import Member
from kvbus.services.gateway.prefixes import Prompt
from kvbus.services.gateway.routes import Route
from kvbus.services.serving.jobs import RESUME, Refusal

_ROLES: tuple[Role, ...] = ("prefill", "decode")
_LOST_KEPT_S = 120.0


class Pair(NamedTuple):
    """The prefill server and the decode server that are chosen for one request."""

    prefill: Member
    decode: Member


@dataclass
class Search:
    """What a call needs of its servers, and what it has learnt of them.

    Attributes:
        tried: Those of failed attempts, which are chosen only if there is no other.
        full: Those that have no place for it.
        holder: The decode that may hold the KV of the prompt's earlier turns.
        like: For an answer that is resumed, its first decode as that was then.
    """

    model: str
    route: Route
    prompt: Prompt
    tried: set[Member] = field(default_factory=set)
    full: set[Member] = field(default_factory=set)
    holder: Member | None = None
    like: Member | None = None

    def takes(self, member: Member) -> bool:
        able = member.serves(self.model) and member.engine in self.route.engines
        return able and not member.trouble and member not in self.full and self._resumes(member)

    def best(self, members: Iterable[Member], tie: Callable[[Member], object]) -> Member | None:
        doubts = {member: (member.suspect, member in self.tried) for member in members}
        least = min(doubts.values(), default=None)
        sound = [member for member in doubts if doubts[member] == least]
        return choice.best(sound, self.prompt, tie, self.holder) if sound else None

    def _resumes(self, member: Member) -> bool:
        """No answer comes from two versions of the weights."""
        if (like := self.like) is None:
            return True
        if member.engine != like.engine:
            return member.role == "prefill"
        if (member.engine, member.role) == ("vllm", "prefill"):  # or decode computes it all
            return fits(like, member, self.model)
        return RESUME in member.features and fits(like, member, self.model)


class Pool:
    """The servers that the gateway knows, from which it picks a pair for each request.

    Attributes:
        lost: When each server went that had not said that it would leave.
    """

    def __init__(self) -> None:
        self.members: dict[object, Member] = {}
        self.lost: dict[tuple[Role, str], float] = {}
        self.holders = Holders()

    def remove(self, key: object) -> None:
        member, now = self.members.pop(key), time.monotonic()
        member.unreachable = "it has gone"  # for those that remember it as a holder
        if not member.leaving:
            self.lost = {name: at for name, at in self.lost.items() if at > now - _LOST_KEPT_S}
            self.lost[member.role, member.name] = now

    def lately_lost(self) -> list[tuple[Role, str]]:
        since = time.monotonic() - _LOST_KEPT_S
        return [name for name, at in list(self.lost.items()) if at > since]

    def of_role(self, role: Role) -> list[Member]:
        return [member for member in self.members.values() if member.role == role]

    def base_models(self) -> set[str]:
        return {model for member in self.members.values() for model in member.models}

    def models(self) -> list[str]:
        """The base models, and each LoRA that both roles have with the same content."""
        loras = {
            name
            for prefill, decode in itertools.product(*map(self.of_role, _ROLES))
            for name in prefill.loras.keys() & decode.loras.keys()
            if _same_lora(prefill, decode, name)
        }
        return sorted(self.base_models() | loras)

    def cards(self) -> dict[str, dict[str, Any]]:
        """What the servers' /v1/models say of each model."""
        return {n: card for m in self.members.values() for n, card in (m.cards or {}).items()}

    def served_from(self, root: str | None) -> str | None:
        """The model with these files. `vllm bench serve` names its tokenizer's model that way."""
        cards = self.cards()
        named = (name for name in cards if root and cards[name].get("root") == root)
        return None if root in cards else next(named, None)

    def has_pair(self, model: str) -> bool:
        ready = (self._ready(role, model) for role in _ROLES)
        return any(fits(p, d, model) for p, d in itertools.product(*ready))

    def pick(self, search: Search) -> Pair | Member | None:
        return self._pick_pair(search) if search.route.generates else self._pick_one(search)

    def _pick_pair(self, search: Search) -> Pair | None:
        decodes = list(filter(search.takes, self.of_role("decode")))
        prefills = (
            prefill
            for prefill in filter(search.takes, self.of_role("prefill"))
            if any(fits(prefill, decode, search.model) for decode in decodes)
        )
        prefill = search.best(prefills, lambda _: 0)
        decode = prefill and self.decode_for(prefill, search)
        return Pair(prefill, decode) if prefill and decode else None

    def decode_for(self, prefill: Member, search: Search) -> Member | None:
        """Among equals: one of prefill's engine, and then one on its host.

        A server of role "both" hands off to itself only if there is no other.
        """
        decodes = filter(search.takes, self.of_role("decode"))
        fitting = [decode for decode in decodes if fits(prefill, decode, search.model)]
        fitting = [decode for decode in fitting if decode.url != prefill.url] or fitting
        host = prefill.host
        return search.best(fitting, lambda m: (m.engine != prefill.engine, m.host != host))

    def _pick_one(self, search: Search) -> Member | None:
        """For a call that runs no model. A prefill's front end has no tokens to stream."""
        return search.best(
            filter(search.takes, self.members.values()), lambda m: m.role == "decode"
        )

    def note(self, member: Member, search: Search) -> None:
        """`member` is given the prompt."""
        choice.note(member, self.of_role(member.role), search.prompt)

    def why_never(self, model: str, route: Route) -> Refusal | None:
        """Why no wait would bring a pair."""
        serving = [member for member in self.members.values() if member.serves(model)]
        if not any(model in member.models for member in serving):
            models = self.models()
            if models and model not in models:
                instead = hint(model, models) or f"; there is {', '.join(map(repr, models))}"
                if serving:
                    instead = (
                        ": prefill and decode don't both have that LoRA, with the same content"
                    )
                reason = f"there is no model {model!r}{instead}"
                return Refusal(404, "model_not_found", reason, "model")
        if serving and not any(member.engine in route.engines for member in serving):
            reason = f"can't POST {route.path}: only {' and '.join(route.engines)} servers have it"
            return Refusal(404, "no_route", reason)
        return None

    def why_no_pair(self, model: str | None) -> Refusal:
        """`model` is None if no server has said which it has."""
        unfound = f"no server has been found{_troubles(self.members.values())}"
        return Refusal(503, "unavailable", unfound if model is None else self._why_no_pair(model))

    def _why_no_pair(self, model: str) -> str:
        ready = {role: self._ready(role, model) for role in _ROLES}
        for role in _ROLES:
            if not ready[role]:
                others = [m for m in self.of_role(role) if m.serves(model) or not m.models]
                how = f"takes requests just now{_troubles(others)}" if others else "has been found"
                return f"no {role} server of {model!r} {how}"
        pairs = [pair for pair in itertools.product(*ready.values()) if _same_protocol(*pair)]
        if not pairs:
            return "a vLLM prefill can't hand off to an SGLang decode"
        if not any(_same_lora(prefill, decode, model) for prefill, decode in pairs):
            return f"the ready servers' copies of {model!r} differ"
        if any(fits(prefill, decode, model) for prefill, decode in pairs):
            return f"no ready pair of {model!r} has this route"
        versions = {role: {member.weights_version for member in ready[role]} for role in _ROLES}
        sides = (f"{role} has {sorted(found, key=str)}" for role, found in versions.items())
        return f"the weights versions differ: {', '.join(sides)}"

    def _ready(self, role: Role, model: str) -> list[Member]:
        return [m for m in self.of_role(role) if m.serves(model) and not m.trouble]


def fits(prefill: Member, decode: Member, model: str) -> bool:
    """Whether decode can take over what prefill computes, as far as the gateway knows."""
    known = prefill.announced and decode.announced
    same_weights = not known or prefill.weights_version == decode.weights_version
    return same_weights and _same_protocol(prefill, decode) and _same_lora(prefill, decode, model)


def _troubles(members: Iterable[Member]) -> str:
    reasons = "; ".join(f"{member}: {member.trouble}" for member in itertools.islice(members, 3))
    return f" ({reasons})" if reasons else ""


def _same_protocol(prefill: Member, decode: Member) -> bool:
    """SGLang's decode needs the first token from prefill, which vLLM's does not send."""
    return prefill.engine == decode.engine or (prefill.engine, decode.engine) == ("sglang", "vllm")


def _same_lora(prefill: Member, decode: Member, model: str) -> bool:
    known = prefill.announced and decode.announced
    return not known or prefill.loras.get(model) == decode.loras.get(model)
