"""`kvbus serve gateway`: admits a request, and tries pairs until one answers."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Iterator

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import Counter

from kvbus.services.gateway.backend import Backend, ServerRefusal, unless_failed
from kvbus.services.gateway.calls import Call, HungUp, Output
from kvbus.services.gateway.engines import Engines
from kvbus.services.gateway.pool import Member, Pair
from kvbus.services.gateway.workers import Workers
from kvbus.services.serving.jobs import Refusal
from kvbus.services.serving.service import Service, shows_key, until
from kvbus.services.serving.settings import GatewaySettings

log = logging.getLogger("kvbus")

_HUNG_UP = 499
# Long enough for every live server to have been heard from again.
_PAIR_WAIT_S = 1.5


class Gateway(Service):
    """The OpenAI-compatible HTTP service that routes each request to a prefill-decode pair."""

    _settings: GatewaySettings

    def __init__(self, settings: GatewaySettings) -> None:
        super().__init__(settings)
        self._backend: Backend = (
            Workers(settings) if settings.engine == "kvbus" else Engines(settings)
        )
        self._pool = self._backend.pool
        self._running = 0
        self._started_at = int(time.time())
        self._requests = Counter(
            "kvbus_gateway_requests", "Completions, by status.", ["status"], registry=self.registry
        )
        self._retries = Counter(
            "kvbus_gateway_retries", "Hand-offs that were tried again.", registry=self.registry
        )
        for status in (200, 400, 429, _HUNG_UP, 500, 503):
            self._requests.labels(status)
        self.app.middlewares.append(self._guard)
        self.app.router.add_get("/v1/models", self._models)
        self.app.router.add_post("/v1/completions", self._complete)
        self.app.router.add_post("/v1/chat/completions", self._complete)

    async def start(self) -> None:
        self._closing: asyncio.Future[None] = asyncio.Future()
        await self._backend.start(self)

    def trouble(self) -> str | None:
        if trouble := self._backend.trouble():
            return trouble
        models = self._pool.models()
        if any(map(self._pool.pick, models)):
            return None
        return str(self._pool.why_no_pair(models[0])) if models else "no server has been found"

    async def drain(self, deadline: float) -> None:
        if not await until(lambda: not self._running, deadline):
            self._closing.set_exception(Refusal(503, "closed", "the gateway is shutting down"))
            await until(lambda: not self._running, time.monotonic() + 1)

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Check the key, and put every error under /v1 into OpenAI's form."""
        if not request.path.startswith("/v1/"):
            return await handler(request)
        key = self._settings.api_key
        if key and not shows_key(request, key):
            refusal = Refusal(401, "invalid_api_key", "the API key is missing or wrong")
        elif error := request.match_info.http_exception:
            refusal = Refusal(error.status, "no_route", f"can't {request.method} {request.path}")
        else:
            return await handler(request)
        return await Output(request).refuse(refusal)

    async def _models(self, request: web.Request) -> web.Response:
        facts = {"object": "model", "created": self._started_at, "owned_by": "kvbus"}
        models = [{"id": model, **facts} for model in self._pool.models()]
        return web.json_response({"object": "list", "data": models})

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        output, started = Output(request), time.monotonic()
        status, code, outcome = _HUNG_UP, "hung_up", "the client hung up"
        try:
            with self._admit():
                self._backend.check(call := await Call.read(request))
                await unless_failed(self._closing, self._try_pairs(call, output))
        except Refusal as refusal:
            status, code, outcome = refusal.status, refusal.code, str(refusal)
            await output.refuse(refusal)
        except HungUp:
            pass
        except Exception:
            status, code, outcome = 500, "internal", "the gateway failed"
            raise
        finally:
            if output.finished:  # a client may well hang up as soon as it has all
                status, code, outcome = 200, "ok", "done"
            self._requests.labels(status).inc()
            seconds = round(time.monotonic() - started, 6)
            facts = {"room": output.room, "status": status, "code": code, "seconds": seconds}
            log.info("%s: %s", request.path, outcome, extra=facts)
        assert output.response is not None
        return output.response

    @contextlib.contextmanager
    def _admit(self) -> Iterator[None]:
        if self.phase:
            raise Refusal(503, "unavailable", f"the gateway takes no requests: {self.phase}")
        if self._running >= (limit := self._settings.max_requests):
            raise Refusal(429, "overloaded", f"the gateway is at its limit of {limit} requests")
        self._running += 1
        try:
            yield
        finally:
            self._running -= 1

    async def _try_pairs(self, call: Call, output: Output) -> None:
        tried: set[Member] = set()
        full: set[Member] = set()
        paused: set[Member] = set()
        retries = self._settings.retries
        refusal: Refusal | None = None
        while pair := await self._pick(call.model, tried, full):
            output.room = secrets.randbits(63)  # some engines keep it in a signed integer
            try:
                return await self._backend.serve(call, pair, output.room, output)
            except ServerRefusal as error:
                refusal = error
                if output.started or error.code == "aborted":
                    raise
                # In these two cases it never began, so they cost no retry.
                if error.code == "unavailable" and error.member not in paused:
                    paused.add(error.member)  # it may be back soon, as from a weights update
                    continue
                if error.status == 429 or error.code == "unavailable":
                    full.add(error.member)
                    continue
                if error.status < 500 or not retries:
                    raise
            retries -= 1
            tried.update(pair)
            self._retries.inc()
            facts = {"room": output.room, "code": refusal.code}
            log.warning("trying another pair: %s", refusal, extra=facts)
        raise refusal or self._pool.why_no_pair(call.model)

    async def _pick(self, model: str, tried: set[Member], full: set[Member]) -> Pair | None:
        if pair := self._pool.pick(model, tried, full):
            return pair
        models = self._pool.models()
        hopeless = full or (models and model not in models)
        deadline = time.monotonic() + (0 if hopeless else _PAIR_WAIT_S)
        await until(lambda: self._pool.pick(model, tried, full), deadline)
        return self._pool.pick(model, tried, full)
