"""Runs the agent in vLLM's API server, for as long as that serves.

vLLM may start several API processes on one port, as it does for DP. The first runs the agent. The
others follow: they learn through the engine cores when to refuse requests.
"""

from __future__ import annotations

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any

from kvbus import BusError
from kvbus.control import ServerAgent, ServerInfo, Unavailable
from kvbus.integrations.gate import Gate
from kvbus.integrations.vllm.agent import room_route
from kvbus.integrations.vllm.agent.calls import Cores
from kvbus.integrations.vllm.agent.channel import Channels
from kvbus.integrations.vllm.agent.server import VllmServer
from kvbus.integrations.vllm.agent.watch import POLL_S
from kvbus.integrations.vllm.config import log, share_vllms_log
from kvbus.integrations.vllm.features import MIGRATION

if TYPE_CHECKING:
    from kvbus.integrations.vllm.agent.moves import Moves

_JOIN_AGAIN_S = 5.0
_GENERATING = (
    *("/v1/completions", "/v1/chat/completions", "/v1/chat/completions/batch", "/v1/responses"),
    *("/v1/messages", "/v1/audio/transcriptions", "/v1/audio/translations", "/v1/decisions"),
    *("/inference/v1/generate", "/invocations", "/cohere/v2/chat", "/generative_scoring"),
    "/v1/systemone",
)
# Not /v1/responses, whose events hold ids that each server draws at random.
_MOVABLE = ("/v1/completions", "/v1/chat/completions", "/v1/messages", "/inference/v1/generate")


def attach(app: Any) -> None:
    """Call it while vLLM builds its FastAPI app, so the gate lies inside vLLM's middleware."""
    front_end, lifespan = FrontEnd(), app.router.lifespan_context

    @contextlib.asynccontextmanager
    async def with_agent(served: Any) -> AsyncIterator[Any]:
        async with lifespan(served) as state:
            task = asyncio.ensure_future(front_end.run(app.state))
            try:
                yield state
            finally:
                task.cancel()
                await asyncio.wait([task])

    app.router.lifespan_context = with_agent
    room_route.add(app, lambda: front_end.moves)
    app.add_middleware(Channels, paths=_MOVABLE)
    app.add_middleware(Gate, agent=lambda: front_end.admitting, generating=_GENERATING)


class FrontEnd:
    """kvbus's part in one API process. Nothing that fails here stops the server."""

    def __init__(self) -> None:
        self.admitting: Any = None  # the agent, or a follower in its place
        self.moves: Moves | None = None

    async def run(self, state: Any) -> None:
        share_vllms_log()
        try:
            parallel = state.engine_client.vllm_config.parallel_config
            cores = await Cores(state.engine_client).call("describe")
            obstacles = cores[0]["obstacles"]
            if parallel._api_process_count > 1:  # a gateway's answer could reach another process
                obstacles[MIGRATION] = obstacles[MIGRATION] or "with --api-server-count above 1"
            features = tuple(name for name, obstacle in obstacles.items() if not obstacle)
            with self._reusing(state, features):
                if index := parallel._api_process_rank:
                    self.admitting = follower = Follower(Cores(state.engine_client), index)
                    await follower.follow()
                else:
                    await self._lead(state, cores, features, obstacles[MIGRATION] or self.moves)
        except Exception:
            log.exception("the server goes on without its agent, so fleet commands will fail")
        finally:
            self.admitting = None

    def _reusing(
        self, state: Any, features: tuple[str, ...]
    ) -> contextlib.AbstractContextManager[None]:
        if not features:
            return contextlib.nullcontext()
        from kvbus.integrations.vllm.agent.reuse import Reuse  # only now are its needs known met

        reuse = Reuse(state, features)
        self.moves = reuse.moves
        return reuse.installed()

    async def _lead(
        self, state: Any, cores: list[dict[str, Any]], features: tuple[str, ...], moves: Any
    ) -> None:
        while not state.server.started:  # uvicorn listens once the lifespan has begun
            await asyncio.sleep(0.01)
        name, url = _name_and_url(state)
        models = state.openai_serving_models
        info = ServerInfo(
            name=name,
            role=cores[0]["role"],
            engine="vllm",
            url=url,
            instances=tuple(core["instance"] for core in cores),
            models=tuple(model.name for model in models.base_model_paths),
            features=features,
        )
        server = VllmServer(
            info, state.engine_client, models, lambda: getattr(state, "draining", False), moves
        )
        self.admitting = agent = ServerAgent(server, **cores[0]["options"])
        await server.watch(agent)
        joining = asyncio.ensure_future(_join(agent))
        try:
            await server.keep_watching(agent)
        finally:
            joining.cancel()
            await agent.close()


class Follower:
    """Stands in for the agent at the gate of an API process that is not the first."""

    lora_table = bus_trouble = None

    def __init__(self, cores: Cores, index: int) -> None:
        self.server = self
        self.refusal: str | None = None
        self._cores = cores
        self._index = index
        self._running = 0
        self._asking = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def admit(self, model: str | None = None) -> AsyncIterator[None]:
        if self.refusal:  # which may have ended just now
            await self._ask()
        if self.refusal:
            raise Unavailable(self.refusal)
        self._running += 1
        try:
            yield
        finally:
            self._running -= 1

    async def follow(self) -> None:
        while True:
            await self._ask()
            await asyncio.sleep(POLL_S)

    async def _ask(self) -> None:
        async with self._asking:  # or an earlier answer could admit a request after "idle" is sent
            idle = self.refusal is not None and not self._running
            with contextlib.suppress(Exception):  # the first process announces an engine's trouble
                self.refusal, *_ = await self._cores.call("follow", self._index, idle)


async def _join(agent: ServerAgent) -> None:
    while True:
        try:
            await agent.start()
        except BusError as error:
            log.warning("the server's agent will try NATS again: %s", error)
            await asyncio.sleep(_JOIN_AGAIN_S)
        else:
            info = agent.server.info
            log.info("kvbus ctl knows this server as %s, of role %s", info.name, info.role)
            return


def _name_and_url(state: Any) -> tuple[str, str]:
    """The name is host:port, with this machine's name for a server on all of its addresses."""
    args = state.args
    if args.uds:
        return f"{socket.gethostname()}:{args.uds}", f"unix://localhost{args.uds}"
    address, port = args.host or "0.0.0.0", args.port
    for listener in state.server.servers[:1]:  # none, where vLLM accepts connections by itself
        address, port, *_ = listener.sockets[0].getsockname()
    host = args.host or address
    host = f"[{host}]" if ":" in host else host
    scheme = "https" if args.ssl_certfile else "http"
    named = socket.gethostname() if address in ("0.0.0.0", "::") else host
    return f"{named}:{port}", f"{scheme}://{host}:{port}"
