"""A service's life: listen, start, serve until told to stop, drain."""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import logging
import resource
import signal
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from typing import Any

from aiohttp import web
from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder

from kvbus.errors import KVBusError, describe
from kvbus.services.serving import scrapes
from kvbus.services.serving.ports import http_url
from kvbus.services.serving.settings import ServiceSettings

log = logging.getLogger("kvbus")

BODY_BYTES = 16 << 20
# Also the time for a request's headers. Load balancers close their idle connections sooner.
_IDLE_CONNECTION_S = 650.0
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class Service(ABC):
    """The base of each `kvbus serve` service: probes, /metrics, and a drain on a signal.

    `run` calls `start` once HTTP is up, and `drain` after the first SIGTERM or SIGINT.
    """

    def __init__(self, settings: ServiceSettings) -> None:
        self.app = web.Application(client_max_size=BODY_BYTES)
        self.registry = CollectorRegistry()
        self.stack = contextlib.AsyncExitStack()  # unwound after the drain
        self.port = 0
        self._settings = settings
        self.phase: str | None = "it is starting"  # None while it serves

    @abstractmethod
    async def start(self) -> None: ...

    @abstractmethod
    def trouble(self) -> str | None:
        """Why a service that has started is not ready."""

    def fault(self) -> str | None:
        """Why a service that has started will never be ready again."""
        return None

    async def drain(self, deadline: float) -> None:  # noqa: B027
        """Let running requests end. The service already says that it is not ready."""

    def render_metrics(self, accept: str) -> tuple[bytes, str]:
        """The body of /metrics and its content type. It runs on a thread of its own."""
        encode, content_type = choose_encoder(accept)
        return encode(self.registry), content_type

    @property
    def why_not_ready(self) -> str | None:
        return self.phase or self.trouble()

    def background(self, job: Coroutine[Any, Any, None]) -> None:
        """Run `job` until the service stops. If it raises, so does the service."""
        task = asyncio.ensure_future(job)
        task.add_done_callback(self._job_ended)
        self.stack.callback(task.cancel)

    async def run(self) -> None:
        self._stop: asyncio.Future[None] = asyncio.Future()
        for number in _STOP_SIGNALS:  # while it starts, there is nothing to drain
            signal.signal(number, signal.SIG_DFL)
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)  # a request takes up to three
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        async with self.stack:
            await self._listen()
            await self.start()
            for number in _STOP_SIGNALS:
                asyncio.get_running_loop().add_signal_handler(number, self._on_signal)
            self.phase = None
            log.info("serving on %s", http_url(self._settings.http_host, self.port))
            await self._stop
            self.phase = "it is shutting down"
            log.info("draining for at most %g s", self._settings.grace_period)
            await self.drain(time.monotonic() + self._settings.grace_period)
        log.info("stopped")

    def _on_signal(self) -> None:
        for number in _STOP_SIGNALS:  # a second one ends the process at once
            signal.signal(number, signal.SIG_DFL)
        if not self._stop.done():
            self._stop.set_result(None)

    def _job_ended(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()) and not self._stop.done():
            self._stop.set_exception(error)

    async def _listen(self) -> None:
        self.app.router.add_get("/healthz", self._liveness)
        self.app.router.add_get("/readyz", self.readiness)
        self.app.router.add_get("/metrics", self._metrics)
        runner = web.AppRunner(
            self.app,
            access_log=None,
            handler_cancellation=True,
            shutdown_timeout=1.0,
            keepalive_timeout=_IDLE_CONNECTION_S,
        )
        await runner.setup()
        self.stack.push_async_callback(runner.cleanup)
        host, port = self._settings.http_host.strip("[]"), self._settings.http_port
        try:
            await web.TCPSite(runner, host, port, backlog=1024).start()
        except (OSError, UnicodeError) as error:
            raise KVBusError(f"can't serve HTTP on {host} port {port}: {describe(error)}") from None
        self.port = runner.addresses[0][1]

    async def _liveness(self, request: web.Request) -> web.Response:
        return _verdict(None if self.phase else self.fault())

    async def readiness(self, request: web.Request) -> web.Response:
        return _verdict(self.why_not_ready)

    async def _metrics(self, request: web.Request) -> web.Response:
        body, headers = await asyncio.to_thread(
            scrapes.answer, self.render_metrics, request.headers
        )
        return web.Response(body=body, headers=headers)


def shows_key(request: web.Request, key: str) -> bool:
    """As a bearer token, or in the header that Anthropic's clients use."""
    given = request.headers.get("Authorization") or f"Bearer {request.headers.get('X-Api-Key', '')}"
    scheme, _, shown = given.partition(" ")
    ours, theirs = (text.strip().encode(errors="surrogateescape") for text in (key, shown))
    return scheme.lower() == "bearer" and hmac.compare_digest(ours, theirs)


async def until(done: Callable[[], object], deadline: float) -> bool:
    while not done():
        if time.monotonic() >= deadline:
            return False
        await asyncio.sleep(0.01)
    return True


def _verdict(trouble: str | None) -> web.Response:
    return web.Response(status=503 if trouble else 200, text=f"{trouble or 'ok'}\n")
