"""A server's agent: its front end's presence on the bus."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import math
import socket
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from msgspec.structs import replace

from kvbus import limits
from kvbus.config.settings import Settings
from kvbus.control import agent_commands, results
from kvbus.control.admission import DRAINED, Admission
from kvbus.control.agent_commands import AgentCommands, Job
from kvbus.control.loras import Lora
from kvbus.control.roster import Roster
from kvbus.control.server import Server, ServerStatus
from kvbus.control.steps import agent_name
from kvbus.control.weights_update import WeightsState, WeightsUpdate, next_version
from kvbus.errors import UsageError, describe, printable
from kvbus.manager.base_manager import BaseManager
from kvbus.manager.dispatcher import CommandDispatcher, call
from kvbus.messages import commands, fleet
from kvbus.messages.bus_client import BusClient
from kvbus.messages.commands import Command

ANNOUNCE_S = 0.25
_ANNOUNCEMENTS_PER_REPORT = 4


class ServerAgent:
    """Announces a `Server` on the bus, and turns operators' commands into calls of it.

    It takes the options of the server's `KVManager`s, and uses their NATS login. It runs on the
    front end's event loop, between `start` and `close` or inside `async with`, and every call
    belongs there. Put each generating request inside `admit`.
    """

    def __init__(self, server: Server, **options: Any) -> None:
        self.server = server
        self._settings = settings = Settings.resolve(options)
        info = server.info
        limits.name("name", info.name)
        self._bus_client = BusClient(settings.access(), settings.cluster, self._name)
        self._roster = Roster(self._bus_client, fleet.ServerName(info.role, info.name))
        self._admission = Admission(info.name, self._unfinished, self.announce)
        self._weights = WeightsState(server, self._admission, settings.weights_version)
        self._commands = AgentCommands(
            server, self._admission, self._weights, options, self._take_role
        )
        self._subjects: set[str] = set()  # those that name it
        self._stack = contextlib.AsyncExitStack()
        self._url: str | None = None  # known while it is on the bus

    @property
    def weights_version(self) -> str | None:
        return self._weights.version

    @property
    def refusal(self) -> str | None:
        """Why `admit` refuses requests just now, or None."""
        return self._admission.refusal

    @property
    def bus_trouble(self) -> str | None:
        """Why it can't use NATS just now, or None."""
        return self._bus_client.trouble

    async def start(self) -> None:
        """Join the bus. Raises BusError if NATS is away now, but waits out later outages."""
        self._loop = asyncio.get_running_loop()
        async with contextlib.AsyncExitStack() as stack:
            await stack.enter_async_context(self._bus_client)
            stack.push_async_callback(self._commands.close)
            self._url = await asyncio.to_thread(_reachable, self.server.info.url, self._settings)
            stack.callback(self._leave)
            self._listen()
            self.announce()
            await self._bus_client.settle()
            stack.callback(asyncio.ensure_future(self._keep_announcing()).cancel)
            self._stack = stack.pop_all()

    async def close(self) -> None:
        """Tell gateways that the server has left, and hang up."""
        await self._stack.aclose()

    async def __aenter__(self) -> ServerAgent:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @contextlib.asynccontextmanager
    async def admit(self, model: str | None = None) -> AsyncIterator[Lora | None]:
        """Count one request as running, or raise `Unavailable` while drained or updating.

        If `model` names a LoRA of the server's `lora_table`, it gives that, loaded for the block.
        """
        table = self.server.lora_table
        with self._admission.admit():
            async with table.use(model) if table else contextlib.nullcontext() as lora:
                yield lora

    def updating_weights(self, version: str | None = None, *, wait: bool = True) -> WeightsUpdate:
        """For an update through the engine's own API: put it inside `async with` this.

        Without a version it takes the next. Pass `wait=False` if the engine itself waits for its
        running requests, or aborts them. Don't use it inside a command, which has an `update`.
        """
        version = limits.label("version", version) or next_version(self.weights_version)
        return WeightsUpdate(self._weights, version, math.inf, wait=wait)

    async def set_weights_version(self, version: str | None) -> None:
        """For a new version that came through the engine's own API, with no new weights."""
        await self._weights.set_version(limits.label("version", version))
        self.announce()

    def answer_through(self, manager: BaseManager) -> None:
        """Also take the commands that reach only this rank, as those of released clients do.

        It is for a server whose one rank is in the front end's process. Call it after `start`.
        """
        for kind in agent_commands.KINDS:
            manager.on_command(kind, partial(self._submit, self._commands.job(kind)))

    def role_changed(self) -> None:
        """For a switch that came through the engine's own API. `server.info` has the new role."""
        if self._url is not None:
            self._take_role()
            self.announce()

    def announce(self) -> None:
        """Tell gateways of a change now, ahead of the next of the regular announcements."""
        if self._url is not None:
            self._publish(self._announcement())

    def _listen(self) -> None:
        dispatcher = self._dispatcher = CommandDispatcher(self._identity, self._name, self._post)
        kinds = (*agent_commands.KINDS, *agent_commands.STEPS)
        jobs = {kind: self._commands.job(kind) for kind in kinds}
        jobs[commands.Describe] = self._describe
        for kind, job in jobs.items():
            dispatcher.connect(kind, partial(call, partial(self._submit, job)))
        self._take_role()
        self._roster.listen()

    def _take_role(self) -> None:
        """Answer under the server's present role, and under no earlier one."""
        info, bus, subjects = self.server.info, self._bus_client.bus, self._bus_client.subjects
        named = {subjects.agent(info.role, name) for name in (info.name, *info.instances)}
        for subject in self._subjects - named:
            bus.unsubscribe(subject)
        self._subjects = named
        self._dispatcher.rename(self._identity, self._name)
        self._dispatcher.listen(bus, subjects, (*named, subjects.agents()))
        self._roster.rename(fleet.ServerName(info.role, info.name))

    @property
    def _name(self) -> str:
        return agent_name(self.server.info.role, self.server.info.name)

    @property
    def _identity(self) -> fleet.RankId:
        return results.server_id(self.server.info.role, self.server.info.name, self._bus_client.id)

    def _submit(self, job: Job, command: Command, deadline: float) -> Future[object]:
        """From a dispatcher's thread: run a command on the loop."""

        async def run() -> object:
            try:
                return await job(command, deadline)
            finally:
                if commands.changes_state(command):
                    self.announce()  # ahead of the answer, so gateways know before the operator

        return asyncio.run_coroutine_threadsafe(run(), self._loop)

    def _post(self, job: Callable[[], None]) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(job)

    async def _describe(self, query: commands.Describe, deadline: float) -> fleet.Description:
        return fleet.Description(replace(self._announcement(), secret=None), self._roster.others())

    async def _keep_announcing(self) -> None:
        for number in itertools.count():
            self._publish(announcement := self._announcement())
            if announcement.leaving or number % _ANNOUNCEMENTS_PER_REPORT == 0:
                self._report(announcement)
            self._roster.tick(time.monotonic(), leaving=announcement.leaving)
            await asyncio.sleep(ANNOUNCE_S)

    def _leave(self) -> None:
        self._publish(announcement := replace(self._announcement(), leaving=True))
        self._report(announcement)
        self._roster.tick(time.monotonic(), leaving=True)
        self._url = None

    def _report(self, announcement: fleet.Worker) -> None:
        subject = self._bus_client.subjects.server_reports()
        self._bus_client.bus.publish(subject, fleet.encode(replace(announcement, secret=None)))

    def _publish(self, announcement: fleet.Worker) -> None:
        self._bus_client.bus.publish(
            self._bus_client.subjects.workers(), fleet.encode(announcement)
        )

    def _announcement(self) -> fleet.Worker:
        info = self.server.info
        try:
            status, loras = self.server.status(), self._commands.served_loras()
        except Exception as error:  # or gateways would lose the server with no reason given
            status, loras = ServerStatus(trouble=f"its status raised {describe(error)}"), {}
        reason = self.refusal or status.trouble
        return fleet.Worker(
            id=self._bus_client.id,
            role=info.role,
            name=info.name,
            model=info.models[0],
            url=self._url or info.url,
            secret=info.secret,
            accepting=reason is None,
            running=max(self._admission.running - status.queued, status.running),
            weights_version=self.weights_version,
            engine=info.engine,
            host=socket.gethostname(),
            instances=info.instances,
            other_models=info.models[1:],
            loras={name: lora.digest for name, lora in loras.items()},
            reason=reason and printable(reason[: limits.REASON_CHARS]),
            drained=DRAINED in self._admission.holds,
            queued=status.queued,
            kv_usage=status.kv_usage,
            bootstrap_port=info.bootstrap_port,
            leaving=status.leaving,
            stalled_s=status.stalled_s,
            features=info.features,
        )

    def _unfinished(self) -> int:
        status = self.server.status()
        return status.running + status.queued


def refuse_without_agent(manager: BaseManager) -> None:
    """Have a rank inside an engine refuse the commands that would be only half done there.

    They reach it without the agent's part if the agent is not running, or from a released client.
    """

    def refuse(command: Command, deadline: float) -> None:
        raise UsageError(
            f"{commands.name_of(type(command))} needs the server's agent, and did not pass through "
            "one: either the agent is not running, or this client is older than the server's kvbus"
        )

    for kind in (commands.SetRole, commands.Drain, commands.Resume, commands.Flush):
        manager.on_command(kind, refuse)


def _reachable(url: str, settings: Settings) -> str:
    """The URL of a server that listens on every address, with the one that its peers use."""
    parts = urlsplit(url)
    if parts.hostname not in ("0.0.0.0", "::", None):
        return url
    host = (settings.advertise_host or settings.access().local_address()).strip("[]")
    return parts._replace(netloc=f"{f'[{host}]' if ':' in host else host}:{parts.port}").geturl()
