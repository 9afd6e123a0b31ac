"""Starts the agent beside SGLang's HTTP server, and puts that server's routes behind it."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterator
from typing import Any

from kvbus import BusError
from kvbus.control import ServerAgent
from kvbus.integrations.gate import Gate
from kvbus.integrations.sglang.agent.rank import why_no_agent
from kvbus.integrations.sglang.agent.server import SGLangServer
from kvbus.integrations.sglang.agent.updates import OwnApi

log = logging.getLogger("kvbus")

_GENERATING = [
    *("/generate", "/encode", "/classify", "/invocations", "/v2/embed"),
    *("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"),
    *("/v1/embeddings", "/v1/classify", "/v1/score", "/v1/rerank", "/v1/audio/transcriptions"),
    *("/v1/decisions", "/v1/systemone"),
    os.environ.get("SGLANG_OLLAMA_CHAT_ROUTE", "/api/chat"),
    os.environ.get("SGLANG_OLLAMA_GENERATE_ROUTE", "/api/generate"),
    os.environ.get("AIP_PREDICT_ROUTE", "/vertex_generate"),
]
_HEALTH = ["/health", "/health_generate", "/ready"]
_RETRY_S = 2.0


def attach(app: Any, _: None, global_state: Any) -> None:
    """Runs once SGLang has its tokenizer manager, and before its FastAPI `app` starts."""
    if why_no_agent() is None:
        FrontEnd(app, global_state.tokenizer_manager)


class FrontEnd:
    """Runs the agent as a task of the app's loop. The server waits for it in nothing."""

    def __init__(self, app: Any, manager: Any) -> None:
        self._manager = manager
        self._agent: ServerAgent | None = None
        self._own_lifespan, app.router.lifespan_context = (
            app.router.lifespan_context,
            self._lifespan,
        )
        app.add_middleware(Gate, agent=lambda: self._agent, generating=_GENERATING, health=_HEALTH)

    @contextlib.asynccontextmanager
    async def _lifespan(self, app: Any) -> AsyncIterator[Any]:
        async with self._own_lifespan(app) as state:
            task = asyncio.ensure_future(self._run())
            try:
                yield state
            finally:
                task.cancel()
                await asyncio.wait([task])

    async def _run(self) -> None:
        try:
            server = SGLangServer(self._manager, lambda: agent.role_changed())
            await server.start()
            self._agent = agent = ServerAgent(server)
            OwnApi(self._manager, server.updates, agent)
            await _join(agent)
            try:
                await asyncio.Future()
            finally:
                await agent.close()
        except Exception:
            log.exception("kvbus's server agent has stopped; the server goes on without it")


async def _join(agent: ServerAgent) -> None:
    """Once it has reached NATS, the agent itself waits out any outage."""
    said = None
    while True:
        try:
            return await agent.start()
        except BusError as error:
            if said != (said := str(error)):
                log.warning("kvbus's server agent can't join the bus, and keeps trying: %s", said)
        await asyncio.sleep(_RETRY_S)
