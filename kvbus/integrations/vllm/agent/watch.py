"""What the API server knows of its engine cores.

vLLM sends a front end no figures under --disable-log-stats, and only some of them to each of
several. So the agent asks the cores, which answer between two steps.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from typing import Any

import msgspec

from kvbus import KVBusError
from kvbus.control import ServerAgent, ServerStatus
from kvbus.integrations.vllm.agent.calls import Cores, Report

POLL_S = 0.25
_SILENT_S = 30.0  # far longer than any step


class Watch:
    """The cores' latest reports. It tells the agent what vLLM's own API did to the weights."""

    def __init__(self, engine: Any, cores: Cores) -> None:
        self._engine = engine
        self._cores = cores
        self._followers: int = engine.vllm_config.parallel_config._api_process_count - 1
        self._agent: ServerAgent | None = None
        self._reports: list[Report] = []
        self._read_at = time.monotonic()
        self._error: str | None = None
        self._refusal: str | None = None  # as the cores have it, for the other API processes
        self._refusal_changed = asyncio.Event()
        self._idle_followers = 0
        self._own_updates = 0  # those that the agent knows of
        self._telling: asyncio.Task[Any] | None = None

    def status(self) -> ServerStatus:
        """The agent also asks whenever its refusal changes, which makes a poll due."""
        reports, refusal = self._reports, self._agent.refusal if self._agent else None
        if refusal != self._refusal:
            self._refusal_changed.set()
        queued = sum(report.waiting for report in reports)
        here = self._engine.get_num_unfinished_requests()  # newer than the reports
        running = max(sum(report.running for report in reports), here - queued)
        if refusal:  # until a follower refuses too, it may run one
            running = max(running, self._followers - self._idle_followers)
        return ServerStatus(
            trouble=self._trouble(),
            running=running,
            queued=queued,
            kv_usage=sum(r.kv_usage for r in reports) / len(reports) if reports else None,
            paused=bool(reports) and all(report.paused for report in reports),
            stalled_s=max(time.monotonic() - self._read_at - 2 * POLL_S, 0.0),
        )

    async def read(self) -> list[Report]:
        self._refusal = refusal = self._agent.refusal if self._agent else None
        self._refusal_changed.clear()
        if refusal is None:
            self._idle_followers = 0
        reports = msgspec.convert(await self._cores.call("report", refusal), list[Report])
        self._reports, self._read_at = reports, time.monotonic()
        self._idle_followers = reports[0].idle_followers
        return reports

    async def until_due(self) -> None:
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._refusal_changed.wait(), POLL_S)

    async def poll(self, agent: ServerAgent) -> None:
        self._agent = agent
        try:
            await self._tell(agent, await self.read())
            self._error = None
        except Exception as error:  # vLLM raises a plain one, as while it shuts down
            self._error = f"its engine does not answer: {error}"

    async def set_version(self, version: str | None) -> None:
        if asyncio.current_task() is not self._telling:  # or the cores have it, or a newer one
            await self._cores.call("set_version", version)
            await self.read()

    async def _tell(self, agent: ServerAgent, reports: list[Report]) -> None:
        """The agent learns of an update as an empty one of its own, which ends in the same way."""
        own_updates = sum(report.own_updates for report in reports)
        if any(report.weights == "damaged" for report in reports):
            with contextlib.suppress(KVBusError):
                async with agent.updating_weights(wait=False):
                    await self._cores.call("keep_version")  # the agent now refuses requests
                    raise KVBusError("an update through vLLM's own API failed halfway")
        elif own_updates != self._own_updates and not _weights_trouble(reports):
            self._telling = asyncio.current_task()
            with contextlib.suppress(KVBusError):  # a command has the weights: tell it later
                async with agent.updating_weights(wait=False) as update:
                    update.version = reports[0].version
                self._own_updates = own_updates
                agent.announce()

    def _trouble(self) -> str | None:
        reports = self._reports
        if self._engine.errored:
            return "its engine has died"
        if self._error:
            return self._error
        if (silent_s := time.monotonic() - self._read_at) > _SILENT_S:
            return f"its engine has not answered for {silent_s:.0f} s"
        if any(report.released for report in reports):
            return "it is asleep"
        if any(report.paused for report in reports):
            return "it is paused"
        return _weights_trouble(reports)


def _weights_trouble(reports: list[Report]) -> str | None:
    if any(report.weights != "whole" for report in reports):
        return "an update of its weights has not ended"
    if len({report.version for report in reports}) > 1:
        return "its DP ranks have different weights versions"
    return None
