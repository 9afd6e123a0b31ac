"""`kvbus serve prefill` and `kvbus serve decode`: a worker behind HTTP, announced over NATS."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import AsyncGenerator

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from kvbus import control
from kvbus.errors import UsageError, describe
from kvbus.messages.wire import Role
from kvbus.services.serving import jobs
from kvbus.services.serving.jobs import Refusal
from kvbus.services.serving.ports import http_url
from kvbus.services.serving.service import Service, shows_key, until
from kvbus.services.serving.settings import WorkerSettings
from kvbus.services.workers import prompts
from kvbus.services.workers.server import WorkerServer
from kvbus.services.workers.worker import Worker

log = logging.getLogger("kvbus")

Job = jobs.PrefillJob | jobs.DecodeJob


class _AnyJob(msgspec.Struct):
    """The field that only a decode's job has."""

    prefill: str | None = None


class WorkerService(Service):
    """The service around one `Worker`: takes jobs over HTTP, and announces itself over NATS."""

    _settings: WorkerSettings

    def __init__(self, role: Role, name: str, settings: WorkerSettings) -> None:
        super().__init__(settings)
        self._role: Role = role
        self._name = name
        self._secret = secrets.token_hex(16)  # only those who can hear the bus may give it work
        self.app.middlewares.append(self._guard)
        self.app.router.add_post("/run", self._run)
        self.app.router.add_post("/tokenize", self._tokenize)
        self.app.router.add_post("/detokenize", self._detokenize)
        self.app.router.add_post("/session", self._session)
        self.app.router.add_post("/offer", self._offer)
        self.app.router.add_post("/withdraw", self._withdraw)

    async def start(self) -> None:
        self._worker = await asyncio.to_thread(Worker, self._role, self._name, self._settings)
        self.stack.push_async_callback(asyncio.to_thread, self._worker.manager.close, 0)
        self._worker.manager.join_registry(self.registry)
        url = http_url(self._settings.http_host, self.port)
        self._server = WorkerServer(self._worker, url, self._secret, lambda: self.why_not_ready)
        self._agent = control.ServerAgent(self._server, **self._settings.manager_options())
        await self.stack.enter_async_context(self._agent)
        self._agent.answer_through(self._worker.manager)

    def trouble(self) -> str | None:
        worker, agent = self._worker, self._agent
        return worker.pause or worker.manager.health().reason or agent.refusal or agent.bus_trouble

    def fault(self) -> str | None:
        health = self._worker.manager.health()
        return None if health.alive else health.reason

    async def drain(self, deadline: float) -> None:
        worker = self._worker
        worker.pause = f"{self._name} is shutting down"
        worker.migrations += 1
        self._agent.announce()
        # Not the manager's drain: that would refuse the rooms of requests that were just admitted.
        if not await until(lambda: not worker.requests, deadline):
            await asyncio.to_thread(worker.manager.close, 0)
            for request in worker.requests.values():
                request.stop(worker.pause, "closed")
            await until(lambda: not worker.requests, time.monotonic() + 1)

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.method == "POST" and not shows_key(request, self._secret):
            return web.Response(status=401, text="only a gateway may call this\n")
        try:
            return await handler(request)
        except (msgspec.DecodeError, UnicodeError, UsageError, Refusal) as error:
            return web.Response(status=400, text=f"{error}\n")

    async def _tokenize(self, request: web.Request) -> web.Response:
        job = msgspec.json.decode(await request.read(), type=jobs.TokenizeJob)
        tokens = await self._worker.between_steps(prompts.tokenize, self._worker.model, job)
        context = self._worker.model.context_tokens
        return web.json_response({"count": len(tokens), "max_model_len": context, "tokens": tokens})

    async def _detokenize(self, request: web.Request) -> web.Response:
        job = msgspec.json.decode(await request.read(), type=jobs.DetokenizeJob)
        text = await self._worker.between_steps(prompts.detokenize, self._worker.model, job)
        return web.json_response({"prompt": text})

    async def _run(self, request: web.Request) -> web.StreamResponse:
        body = await request.read()
        role = "prefill" if msgspec.json.decode(body, type=_AnyJob).prefill is None else "decode"
        kind: type[Job] = jobs.PrefillJob if role == "prefill" else jobs.DecodeJob
        job = msgspec.json.decode(body, type=kind)
        response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
        await response.prepare(request)
        started, code, outcome = time.monotonic(), "hung_up", "the gateway hung up"
        heartbeat = asyncio.ensure_future(_beat(response))
        try:
            async with contextlib.aclosing(self._lines(job)) as lines:
                async for line in lines:
                    await _write(response, line)
            code, outcome = "ok", "done"
        except ConnectionError:
            pass
        except Exception as error:
            refusal = _as_refusal(error, job.room)
            code, outcome = refusal.code, str(refusal)
            with contextlib.suppress(ConnectionError):
                await _write(response, jobs.Refused(refusal.status, code, outcome))
        finally:
            heartbeat.cancel()
            facts = {
                "room": job.room,
                "code": code,
                "request_id": request.headers.get("X-Request-Id"),
                "traceparent": request.headers.get("traceparent"),
                "seconds": round(time.monotonic() - started, 6),
            }
            log.info("%s: %s", role, outcome, extra=facts)
        return response

    async def _lines(self, job: Job) -> AsyncGenerator[jobs.Line]:
        async with self._agent.admit(job.lora) as lora:
            if job.lora and not lora:  # it was unloaded a moment ago, and another may have it
                raise Refusal(503, "unavailable", f"{self._name} has no LoRA {job.lora!r}")
            if isinstance(job, jobs.PrefillJob):
                lines: AsyncGenerator[jobs.Line] = self._worker.prefill(job, lora)
            else:
                lines = self._worker.decode(job, lora)
            async with contextlib.aclosing(lines):
                async for line in lines:
                    yield line

    async def _session(self, request: web.Request) -> web.Response:
        job = msgspec.json.decode(await request.read(), type=jobs.SessionJob)
        sessions = self._server.sessions
        if job.id not in sessions:
            return web.Response(status=404)
        if job.tokens is not None:
            sessions[job.id] = job.tokens
        held = {jobs.HELD_HEADER: str(self._worker.pages.session_tokens(job.id))}
        return web.json_response(sessions[job.id], headers=held)

    async def _offer(self, request: web.Request) -> web.Response:
        job = msgspec.json.decode(await request.read(), type=jobs.PrefillJob)
        assert self._server.lora_table is not None
        lora = next(
            (each for each in self._server.lora_table.served if each.name == job.lora), None
        )
        return web.json_response(
            0 if job.lora and not lora else await self._worker.offer(job, lora)
        )

    async def _withdraw(self, request: web.Request) -> web.Response:
        self._worker.withdraw(msgspec.json.decode(await request.read(), type=jobs.Withdrawal).room)
        return web.Response()


def _as_refusal(error: Exception, room: int) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, control.Unavailable):
        return Refusal(503, "unavailable", str(error))
    if isinstance(error, UsageError):
        return Refusal(400, "invalid_request", str(error))
    log.error("a request failed", exc_info=error, extra={"room": room})
    return Refusal(500, "internal", describe(error))


async def _write(response: web.StreamResponse, line: jobs.Line) -> None:
    await response.write(msgspec.json.encode(line) + b"\n")


async def _beat(response: web.StreamResponse) -> None:
    with contextlib.suppress(ConnectionError):
        while True:
            await asyncio.sleep(jobs.HEARTBEAT_S)
            await response.write(b"\n")
