"""SGLang's and vLLM's servers as a gateway's backend. Requests and answers pass through whole."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator
from typing import Any

import msgspec

from kvbus.errors import printable
from kvbus.services.gateway.backend import Backend, ServerRefusal, beside, lost, unless_failed
from kvbus.services.gateway.calls import Call, Output, invalid
from kvbus.services.gateway.pool import Member, Pair
from kvbus.services.serving.jobs import Refusal
from kvbus.services.serving.service import Service
from kvbus.services.serving.settings import GatewaySettings

log = logging.getLogger("kvbus")

_PROBE_S = 0.5
# These servers say nothing while they compute a whole answer.
_ANSWER_S = 3600.0


class _Model(msgspec.Struct):
    """One entry of a server's /v1/models."""

    id: str


class _Models(msgspec.Struct):
    """The body of a server's answer to /v1/models."""

    data: list[_Model]


class _Engine(Backend):
    """The base of the SGLang and vLLM backends: a fixed list of servers, each polled for health."""

    def __init__(self, settings: GatewaySettings) -> None:
        super().__init__(settings.worker_timeout, _ANSWER_S)
        self._patience_s = settings.worker_timeout
        key = settings.engine_api_key
        servers = [Member("prefill", url, url, key=key) for url in settings.prefill_urls]
        servers += [Member("decode", url, url, key=key) for url in settings.decode_urls]
        self.pool.members = dict(enumerate(servers))

    async def start(self, service: Service) -> None:
        await super().start(service)
        for member in self.pool.members.values():
            service.background(self._watch(member))

    async def _probe(self, member: Member) -> None:
        models = msgspec.convert(await self._json(member, "/v1/models"), _Models)
        member.models = tuple(model.id for model in models.data)

    async def _watch(self, member: Member) -> None:
        said = ""
        while True:
            try:
                await asyncio.wait_for(self._probe(member), self._patience_s)
                member.accepting, news = True, "is up"
            except (ServerRefusal, msgspec.ValidationError, asyncio.TimeoutError) as error:
                member.accepting, news = False, f"is down: {str(error) or 'it is silent'}"
            if news != said:
                log.info("%s %s", member, printable(said := news))
            await asyncio.sleep(_PROBE_S)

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


class SGLang(_Engine):
    """The backend for SGLang's servers.

    Both get the request at once, with the room and prefill's bootstrap address.
    """

    async def serve(self, call: Call, pair: Pair, room: int, output: Output) -> None:
        body = call.body | {
            "bootstrap_host": pair.prefill.host,
            "bootstrap_port": pair.prefill.bootstrap_port,
            "bootstrap_room": room,
        }
        with pair.decode.busy():
            async with (
                beside(self._prefill(pair.prefill, call, body)) as prefill,
                contextlib.aclosing(self._answer(pair.decode, call, body)) as answer,
            ):
                await self._relay(await unless_failed(prefill, anext(answer)), answer, call, output)

    def check(self, call: Call) -> None:
        prompt = call.body.get("prompt")
        batch = isinstance(prompt, list) and not all(isinstance(item, int) for item in prompt)
        if batch or call.body.get("n") not in (None, 1):
            raise invalid("a request has one room, so it takes one prompt and `n` of 1")

    async def _prefill(self, member: Member, call: Call, body: dict[str, Any]) -> None:
        with member.busy():
            async with contextlib.aclosing(self._answer(member, call, body)) as answer:
                async for _ in answer:
                    pass

    async def _probe(self, member: Member) -> None:
        if member.role == "prefill" and not member.accepting:
            info = await self._json(member, "/server_info")
            member.bootstrap_port = info.get("disaggregation_bootstrap_port")
        await super()._probe(member)


class VLLM(_Engine):
    """The backend for vLLM's servers, which are called one after the other.

    Prefill makes one token, draws the room itself, and returns decode's `kv_transfer_params`.
    """

    async def serve(self, call: Call, pair: Pair, room: int, output: Output) -> None:
        output.room = None
        dropped = ("stream_options", "max_completion_tokens", "min_tokens")
        body = {name: value for name, value in call.body.items() if name not in dropped}
        asked = {"do_remote_decode": True, "do_remote_prefill": False}
        body |= {"stream": False, "max_tokens": 1, "kv_transfer_params": asked}
        with pair.decode.busy():
            with pair.prefill.busy():
                prefilled = await self._json(pair.prefill, call.path, body)
            ticket = prefilled.get("kv_transfer_params") or {}
            with contextlib.suppress(KeyError, TypeError, ValueError):  # another connector's
                output.room = int(ticket["remote_room"], 16)
            body = call.body | {"kv_transfer_params": ticket}
            async with contextlib.aclosing(self._answer(pair.decode, call, body)) as answer:
                await self._relay(await anext(answer), answer, call, output)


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
    if status < 400 or status in (401, 403):  # not the client's fault
        status = 502
    raise ServerRefusal(member, status, "engine_error", f"{member}: {message}")
