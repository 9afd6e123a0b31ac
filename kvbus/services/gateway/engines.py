"""SGLang's and vLLM's servers as a gateway's backend. Requests and answers pass through whole."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import itertools
import logging
from collections.abc import AsyncGenerator
from typing import Any

import msgspec

from kvbus.errors import BusError, printable
from kvbus.messages.wire import Role
from kvbus.services.gateway.announcements import Announcements
from kvbus.services.gateway.backend import Backend, ServerRefusal, beside, lost, unless_failed
from kvbus.services.gateway.calls import Call, Output, invalid
from kvbus.services.gateway.pool import Member, Pair, fits
from kvbus.services.serving.jobs import Refusal
from kvbus.services.serving.service import Service
from kvbus.services.serving.settings import GatewaySettings

log = logging.getLogger("kvbus")

_ENGINES = ("sglang", "vllm")
_PROBE_S = 0.5
_REDIAL_S = 5.0
# These servers say nothing while they compute a whole answer.
_ANSWER_S = 3600.0


class _Model(msgspec.Struct):
    """One entry of a server's /v1/models."""

    id: str
    owned_by: str | None = None
    parent: str | None = None  # a LoRA's base model


class _Models(msgspec.Struct):
    """The body of a server's answer to /v1/models."""

    data: list[_Model]


class Engines(Backend):
    """The backend for SGLang's and vLLM's servers.

    With no URLs it finds them by their announcements. Listed ones are probed, and their
    announcements are followed too while NATS can be reached.
    The pair's engines decide the hand-off.
    """

    def __init__(self, settings: GatewaySettings) -> None:
        super().__init__(settings.worker_timeout, _ANSWER_S)
        self._patience_s = settings.worker_timeout
        urls: dict[Role, tuple[str, ...]]
        urls = {"prefill": settings.prefill_urls, "decode": settings.decode_urls}
        self._listed = [
            Member(role, url, url, key=settings.engine_api_key, engine=settings.engine)
            for role in urls
            for url in urls[role]
        ]
        self.pool.members = dict(enumerate(self._listed))
        self._announcements = Announcements(self.pool, settings, _ENGINES)

    async def start(self, service: Service) -> None:
        await super().start(service)
        for member in self._listed:
            service.background(self._watch(member))
        if self._listed:
            service.background(_follow_when_possible(self._announcements, service))
        else:
            await self._announcements.start(service)

    def trouble(self) -> str | None:
        return None if self._listed else self._announcements.bus_client.trouble

    async def serve(self, call: Call, pair: Pair, room: int, output: Output) -> None:
        if pair.prefill.engine == "sglang":
            await self._both_at_once(call, pair, room, output)
        else:
            await self._one_after_the_other(call, pair, output)

    async def _both_at_once(self, call: Call, pair: Pair, room: int, output: Output) -> None:
        """SGLang's way. Both servers get the room, and prefill's bootstrap address."""
        prompt = call.body.get("prompt")
        batch = isinstance(prompt, list) and not all(isinstance(item, int) for item in prompt)
        if batch or call.body.get("n") not in (None, 1):
            raise invalid("a request has one room, so it takes one prompt and `n` of 1")
        body = _sglang_body(call, pair.prefill, room)
        decode_body = (
            body if pair.decode.engine == "sglang" else _vllm_body(call, pair.prefill, room)
        )
        with pair.decode.busy():
            async with (
                beside(self._prefill(pair.prefill, call, body)) as prefill,
                contextlib.aclosing(self._answer(pair.decode, call, decode_body)) as answer,
            ):
                await self._relay(await unless_failed(prefill, anext(answer)), answer, call, output)

    async def _prefill(self, member: Member, call: Call, body: dict[str, Any]) -> None:
        with member.busy():
            async with contextlib.aclosing(self._answer(member, call, body)) as answer:
                async for _ in answer:
                    pass

    async def _one_after_the_other(self, call: Call, pair: Pair, output: Output) -> None:
        """vLLM's way. Prefill makes one token, draws the room, and returns a ticket for decode."""
        output.room = None
        dropped = ("stream_options", "max_completion_tokens", "min_tokens")
        body = {name: value for name, value in call.body.items() if name not in dropped}
        asked = {"do_remote_decode": True, "do_remote_prefill": False}
        body |= {"stream": False, "max_tokens": 1, "kv_transfer_params": asked}
        prefill = copy.copy(pair.prefill)  # with the weights that compute this request
        with pair.decode.busy(), pair.prefill.busy():
            prefilled = await self._json(pair.prefill, call.path, body)
        ticket = prefilled.get("kv_transfer_params") or {}
        with contextlib.suppress(KeyError, TypeError, ValueError):  # another connector's
            output.room = int(ticket["remote_room"], 16)
        body = call.body | {"kv_transfer_params": ticket}

        # The chosen decode may have been drained or updated meanwhile. Any other can take the
        # ticket, which saves a second prefill, and the blocks that this one would go on holding.
        decode, refused = pair.decode, set[Member]()
        if not (decode.accepting and fits(prefill, decode, call.model)):
            decode = self.pool.decode_for(prefill, call.model) or decode
        while True:
            try:
                with decode.busy():
                    async with contextlib.aclosing(self._answer(decode, call, body)) as answer:
                        return await self._relay(await anext(answer), answer, call, output)
            except ServerRefusal as refusal:
                refused.add(decode)
                other = self.pool.decode_for(prefill, call.model, full=refused)
                if refusal.code != "unavailable" or other is None:
                    raise
                decode = other

    async def _watch(self, member: Member) -> None:
        said = ""
        while True:
            try:
                await asyncio.wait_for(self._probe(member), self._patience_s)
                member.reachable, news = True, "is up"
                member.accepting |= not member.announced
            except (ServerRefusal, msgspec.ValidationError, OSError, asyncio.TimeoutError) as error:
                member.reachable = member.accepting = False
                news = f"is down: {str(error) or 'it is silent'}"
            if news != said:
                log.info("%s %s", member, printable(said := news))
            await asyncio.sleep(_PROBE_S)

    async def _probe(self, member: Member) -> None:
        models = msgspec.convert(await self._json(member, "/v1/models"), _Models).data
        if member.announced:
            return
        member.models = tuple(model.id for model in models if not model.parent)
        member.loras = {model.id: "" for model in models if model.parent}
        member.engine = next((m.owned_by for m in models if m.owned_by in _ENGINES), member.engine)
        if not member.accepting:  # it may have restarted, or moved
            found = await asyncio.get_running_loop().getaddrinfo(member.host, None)
            member.addresses = frozenset(str(address[0]) for *_, address in found)
            if (member.role, member.engine) == ("prefill", "sglang"):
                info = await self._json(member, "/server_info")
                member.bootstrap_port = info.get("disaggregation_bootstrap_port")

    async def _json(self, member: Member, path: str, body: object = None) -> dict[str, Any]:
        async with self._request(member, path, body) as response:
            data = await response.read()
            _raise_if_error(member, response.status, data)
            return msgspec.json.decode(data, type=dict[str, Any])

    async def _answer(
        self, member: Member, call: Call, body: dict[str, Any]
    ) -> AsyncGenerator[bytes]:
        """The whole body, or its events. An error among them is raised."""
        async with self._request(member, call.path, body) as response:
            if response.status != 200 or not call.stream:
                _raise_if_error(member, response.status, data := await response.read())
                yield data
                return
            held, empty = b"", True
            async for chunk in response.content.iter_any():
                *events, held = (held + chunk).split(b"\n\n")
                for event in events:
                    if b'"error"' in event:
                        _raise_if_error(member, 200, event.removeprefix(b"data:"))
                    empty = False
                    yield event + b"\n\n"
            if empty:
                raise lost(member, "it sent an empty answer")

    async def _relay(
        self, first: bytes, rest: AsyncGenerator[bytes], call: Call, output: Output
    ) -> None:
        await (output.stream(first) if call.stream else output.whole(first))
        async for events in rest:
            await output.stream(events)
        if not output.finished:
            raise Refusal(502, "engine_error", "the engine's stream ended early")


async def _follow_when_possible(announcements: Announcements, service: Service) -> None:
    """Listed servers can be served without the bus, so its absence holds nothing up."""
    for attempt in itertools.count():
        try:
            await announcements.start(service)
            return
        except BusError as error:
            if attempt == 0:
                log.warning("drains and weights versions are not followed for now: %s", error)
            if announcements.bus_client.denial:
                return
        await asyncio.sleep(_REDIAL_S)


def _sglang_body(call: Call, prefill: Member, room: int) -> dict[str, Any]:
    body = call.body | {
        "bootstrap_host": prefill.host,
        "bootstrap_port": prefill.bootstrap_port,
        "bootstrap_room": room,
    }
    if call.model in prefill.loras:  # SGLang would take its bare name for the base model
        body |= {"lora_path": call.model}
        if ":" in call.model:  # and would split this into a model and a LoRA
            body |= {"model": prefill.models[0]}
    return body


def _vllm_body(call: Call, prefill: Member, room: int) -> dict[str, Any]:
    """For a vLLM decode, with the ticket that an SGLang prefill does not write."""
    host = f"[{prefill.host}]" if ":" in (prefill.host or "") else prefill.host
    ticket = {
        "do_remote_prefill": True,
        "remote_engine": "sglang",
        "remote_engine_id": f"{host}:{prefill.bootstrap_port}",
        "remote_room": f"{room:016x}",
    }
    return call.body | {"kv_transfer_params": ticket}


def _raise_if_error(member: Member, status: int, data: bytes) -> None:
    """Both engines also report errors inside a response whose status is 200."""
    try:
        body = msgspec.json.decode(data, type=dict[str, Any])
    except msgspec.DecodeError:
        body = {}
    error = body.get("error") or (body if body.get("object") == "error" else None)
    if status == 200 and error is None:
        return
    details = error if isinstance(error, dict) else {"message": error}
    if status == 200:
        status = code if isinstance(code := details.get("code"), int) and code >= 400 else 500
    message = details.get("message") or data[:500].decode(errors="replace")
    if (status, details.get("code")) == (503, "unavailable"):  # from its agent's gate
        member.accepting = False
        raise ServerRefusal(member, status, "unavailable", f"{member}: {message}")
    if status < 400 or status in (401, 403):  # not the client's fault
        status = 502
    raise ServerRefusal(member, status, "engine_error", f"{member}: {message}")
