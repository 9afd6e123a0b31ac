"""`kvbus serve gateway`: its routes, and each request from its admission to its line in the log."""

from __future__ import annotations

import contextlib
import gc
import logging
import time
from collections.abc import Iterator
from functools import partial
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.typedefs import Handler

from kvbus import limits
from kvbus.messages import addresses
from kvbus.messages.wire import Role
from kvbus.services.gateway import parts
from kvbus.services.gateway.announcements import Announcements
from kvbus.services.gateway.backend import Backend
from kvbus.services.gateway.calls import Call, Reader, request_id_of
from kvbus.services.gateway.client import Client
from kvbus.services.gateway.dispatch import Dispatcher
from kvbus.services.gateway.engines.backend import Engines
from kvbus.services.gateway.health import Health
from kvbus.services.gateway.members import Member, ServerRefusal
from kvbus.services.gateway.metrics import HUNG_UP, Metrics
from kvbus.services.gateway.output import HungUp, Response
from kvbus.services.gateway.pool import Pool
from kvbus.services.gateway.routes import ENGINES, ROUTES, Route
from kvbus.services.gateway.workers.backend import Workers
from kvbus.services.serving.jobs import Refusal
from kvbus.services.serving.service import Service, shows_key, until
from kvbus.services.serving.settings import GatewaySettings

log = logging.getLogger("kvbus")

_OPEN_PATHS = ("/health", "/healthz", "/readyz", "/metrics")


class Gateway(Service):
    """The OpenAI-compatible HTTP service that routes each request to a prefill-decode pair."""

    _settings: GatewaySettings

    def __init__(self, settings: GatewaySettings) -> None:
        super().__init__(settings)
        self._pool = pool = Pool()
        pool.members |= enumerate(_listed(settings))
        self._client = Client(settings.worker_timeout)
        engines = Engines(pool, self._client, settings.local_prefill_tokens)
        self._backends: dict[str, Backend] = dict.fromkeys(ENGINES, engines)
        if settings.engine == "kvbus":
            self._backends["kvbus"] = Workers(pool, self._client)
        self._announcements = Announcements(pool, settings, self._backends)
        self._reader = Reader(settings.client_timeout, settings.body_memory)
        self._running: set[Response] = set()
        self._counts = Metrics(self.registry, pool, self._running)
        self._dispatcher = Dispatcher(pool, self._backends, self._counts, settings.retries)
        self._started_at = int(time.time())
        self.app.middlewares.append(self._guard)
        self.app.router.add_get("/health", self.readiness)
        self.app.router.add_get("/v1/models", self._models)
        for route in ROUTES:
            self.app.router.add_post(route.path, partial(self._answer, route))

    async def start(self) -> None:
        await self.stack.enter_async_context(self._client)
        await self._announcements.start(self)
        health = Health(self._pool, self._backends, self._settings.worker_timeout)
        self.background(health.watch())
        gc.freeze()  # or each full collection holds every stream up to walk the imported modules

    def trouble(self) -> str | None:
        pool = self._pool
        if trouble := self._announcements.trouble:
            return addresses.hide(trouble, ())
        if any(map(pool.has_pair, models := sorted(pool.base_models()))):
            return None
        return self._for_clients(pool.why_no_pair(models[0] if models else None))

    async def drain(self, deadline: float) -> None:
        if not await until(lambda: not self._running, deadline):
            self._dispatcher.close(Refusal(503, "closed", "the gateway is shutting down"))
            await until(lambda: not self._running, time.monotonic() + 1)

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Check the key, and put every error into OpenAI's form."""
        key = self._settings.api_key
        if key and request.path not in _OPEN_PATHS and not shows_key(request, key):
            refusal = Refusal(401, "invalid_api_key", "the API key is missing or wrong")
        elif error := request.match_info.http_exception:
            refusal = Refusal(error.status, "no_route", f"can't {request.method} {request.path}")
        else:
            return await handler(request)
        return await Response(request, request_id_of(request)).refuse(refusal, str(refusal))

    async def _models(self, request: web.Request) -> web.Response:
        cards = self._pool.cards()
        ours = {"object": "model", "created": self._started_at, "owned_by": "kvbus"}
        models = [{"id": n, "root": n, **cards.get(n, {}), **ours} for n in self._pool.models()]
        return web.json_response({"object": "list", "data": models})

    async def _answer(self, route: Route, request: web.Request) -> web.StreamResponse:
        request_id, timeout_s = request_id_of(request), self._settings.client_timeout
        response = Response(request, request_id, route, timeout_s, self._counts.streamed)
        status, code, outcome = HUNG_UP, "hung_up", "the client hung up"
        try:
            self._need_a_place()  # early, to save reading the body; a slow body takes no place
            async with self._reader.read(request, route, request_id) as call:
                with self._admit(response):
                    await parts.serve(self._split(call), response, self._dispatcher.serve)
        except Refusal as refusal:
            status, code, outcome = refusal.status, refusal.code, _text_of(refusal)
            await response.refuse(refusal, self._for_clients(refusal))
        except HungUp:
            pass
        except Exception:
            status, code, outcome = 500, "internal", "the gateway failed"
            raise
        finally:
            if response.finished:  # a client may well hang up as soon as it has all
                status, code, outcome = 200, "ok", "done"
            if route.generates:
                self._counts.requests.labels(status).inc()
            seconds = round(time.monotonic() - response.began_at, 6)
            facts = {"room": response.room, "request_id": request_id, "status": status}
            log.info(
                "%s: %s", route.path, outcome, extra=facts | {"code": code, "seconds": seconds}
            )
        return web.Response() if response.http is None else response.http

    def _split(self, call: Call) -> list[parts.Part]:
        """Only vLLM's decode lets a request's samples share one room."""
        engines = {m.engine for m in self._pool.members.values() if m.serves(call.model or "")}
        return parts.split(call, by_sample=engines != {"vllm"})

    def _need_a_place(self) -> None:
        if self.phase:
            raise Refusal(503, "unavailable", f"the gateway takes no requests: {self.phase}")
        if len(self._running) >= (limit := self._settings.max_requests):
            raise Refusal(429, "overloaded", f"the gateway is at its limit of {limit} requests")

    @contextlib.contextmanager
    def _admit(self, response: Response) -> Iterator[None]:
        self._need_a_place()
        self._running.add(response)
        try:
            yield
        finally:
            self._running.remove(response)

    def _for_clients(self, refusal: Refusal) -> str:
        """An error of the client's own may quote an address that it gave, which then stays."""
        names = {member.name for member in self._pool.members.values()}
        names |= {refusal.member.name} if isinstance(refusal, ServerRefusal) else set()
        return addresses.hide(_text_of(refusal), names, others=refusal.status >= 429)


def _text_of(refusal: Refusal) -> str:
    """An error may quote all of a request."""
    return str(refusal)[: limits.REASON_CHARS]


def _listed(settings: GatewaySettings) -> Iterator[Member]:
    """Until it announces its own name, each goes by its host and port."""
    urls: dict[Role, tuple[str, ...]]
    urls = {"prefill": settings.prefill_urls, "decode": settings.decode_urls}
    for role in urls:
        for url in urls[role]:
            address = urlsplit(url)
            port = "" if address.port else ":443" if address.scheme == "https" else ":80"
            name, key = address.netloc + port, settings.engine_api_key
            yield Member(role, name, url, key, settings.engine, listed=True)
