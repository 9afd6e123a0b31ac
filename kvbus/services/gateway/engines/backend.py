"""The backend for both engines. Requests and answers pass through as they are."""

from __future__ import annotations

import asyncio
from typing import TypeVar

import msgspec

from kvbus.services.gateway.attempt import Attempt
from kvbus.services.gateway.backend import Backend
from kvbus.services.gateway.client import Client
from kvbus.services.gateway.engines import answers, sglang, vllm
from kvbus.services.gateway.members import Member, ServerRefusal
from kvbus.services.gateway.pool import Pair, Pool
from kvbus.services.gateway.routes import ENGINES

T = TypeVar("T")

# With this header, a server's agent answers 503 for as long as it would refuse a request.
_PROBE = {"X-KVBus-Probe": "1"}


class _Model(msgspec.Struct, omit_defaults=True):
    """One entry of a server's /v1/models."""

    id: str
    owned_by: str | None = None
    root: str | None = None
    parent: str | None = None  # a LoRA's base model
    max_model_len: int | None = None


class _Models(msgspec.Struct):
    """The body of a server's answer to /v1/models."""

    data: list[_Model]


class _ServerInfo(msgspec.Struct):
    """The field of SGLang's /server_info that a router needs."""

    disaggregation_bootstrap_port: int | None = None


class Engines(Backend):
    """Prefill's engine decides how a pair hands off."""

    def __init__(self, pool: Pool, client: Client, local_prefill_tokens: int) -> None:
        self._pool = pool
        self._client = client
        self._local_tokens = local_prefill_tokens
        self._vllm = vllm.HandOff(pool, client)

    def needs_prefill(self, attempt: Attempt, decode: Member) -> bool:
        """Only vLLM's decode can compute a prompt."""
        if decode.engine != "vllm":
            return True
        if vllm.decode_computes(attempt.call):
            return False
        prompt, limit = attempt.search.prompt, self._local_tokens
        return not limit or prompt.tokens_after(decode.loaded.match(prompt)) > limit

    async def serve(self, attempt: Attempt, pair: Pair) -> None:
        resumes_on_vllm = attempt.resumes and pair.decode.engine == "vllm"
        if pair.prefill.engine == "sglang" and not resumes_on_vllm:
            await sglang.hand_off(self._pool, self._client, attempt, pair)
        else:
            await self._vllm.serve(attempt, pair)
        self._note_loaded(attempt)

    async def pass_on(self, attempt: Attempt, member: Member) -> None:
        call = attempt.call
        if call.route.generates:  # only vLLM's decode does that alone
            await self._vllm.serve_alone(attempt, member)
            self._note_loaded(attempt)
            return
        attempt.output.room = None
        async with answers.of(self._client, member, attempt, call.body, stream=False) as rest:
            await answers.relay(await anext(rest), rest, member, attempt)

    async def probe(self, member: Member) -> str | None:
        try:
            models = (await self._get(member, "/v1/models", _Models)).data
            member.cards = {model.id: msgspec.to_builtins(model) for model in models}
            if member.listed and not member.announced:
                await self._learn(member, models)
        except ServerRefusal as refusal:
            if refusal.code == "server_lost":
                raise
            return str(refusal).removeprefix(f"{member}: ")
        return None

    def _note_loaded(self, attempt: Attempt) -> None:
        if self._local_tokens:
            attempt.servers[-1].loaded.add(attempt.search.prompt)

    async def _learn(self, member: Member, models: list[_Model]) -> None:
        """What an announcement would have said."""
        member.models = tuple(model.id for model in models if not model.parent)
        member.loras = {model.id: "" for model in models if model.parent}
        member.engine = next((m.owned_by for m in models if m.owned_by in ENGINES), member.engine)
        if member.trouble:  # it may have restarted, or moved
            try:
                found = await asyncio.get_running_loop().getaddrinfo(member.host, None)
            except OSError:
                raise member.lost("its host's name can't be looked up") from None
            member.addresses = frozenset(str(address[0]) for *_, address in found)
            if (member.role, member.engine) == ("prefill", "sglang"):
                info = await self._get(member, "/server_info", _ServerInfo)
                member.bootstrap_port = info.disaggregation_bootstrap_port

    async def _get(self, member: Member, path: str, kind: type[T]) -> T:
        status, data = await self._client.ask(member, "GET", path, _PROBE)
        answers.raise_if_error(member, status, data)
        return answers.decode(member, data, kind)
