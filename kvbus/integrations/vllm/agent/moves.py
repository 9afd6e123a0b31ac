"""Stops a server's passages, a few at a time, so that their gateways move them elsewhere."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Coroutine, Iterator
from typing import Any

from kvbus.integrations.vllm.agent.calls import Cores
from kvbus.integrations.vllm.agent.passage import Passage
from kvbus.integrations.vllm.config import log

_AT_ONCE = 8  # more would only wait longer for the link, with their streams paused
_LONGEST_MOVE_S = 10.0  # one that takes longer, as behind a slow client, holds up no other
_ROUND_S = 0.02
_FIRST_RETRY_S = 1.0  # then four times as long, since each try pauses the stream


class Moves:
    """One API process's passages."""

    def __init__(self, cores: Cores) -> None:
        self._cores = cores
        self._stopped_at: dict[Passage, float | None] = {}  # in this drain
        self._tasks: set[asyncio.Future[None]] = set()

    @contextlib.contextmanager
    def tracking(self, passage: Passage) -> Iterator[None]:
        self._stopped_at[passage] = None
        try:
            yield
        finally:
            del self._stopped_at[passage]
            if passage.stopping:
                self._spawn(self._recall_its_loan(passage, passage.stopping))

    @contextlib.asynccontextmanager
    async def migrating(self) -> AsyncIterator[None]:
        for passage in self._stopped_at:
            if not passage.ticket:
                self._stopped_at[passage], passage.refusals = None, 0
        stopping = asyncio.ensure_future(self._keep_stopping())
        try:
            yield
        finally:
            stopping.cancel()

    async def leave(self, seconds: float) -> None:
        """Returns when each passage has gone, or has been refused and runs here again."""
        deadline = time.monotonic() + seconds
        async with self.migrating():
            while time.monotonic() < deadline and not all(
                passage.refusals and passage.answering and not passage.ticket
                for passage in self._stopped_at
            ):
                await asyncio.sleep(_ROUND_S)

    async def call_off(self, room: int) -> None:
        """Ends a return or a migration that no server will claim."""
        await self._cores.call("recall", room)
        for passage in self._stopped_at:
            if passage.ticket and int(passage.ticket["remote_room"], 16) == room:
                passage.stay.set()

    def abort(self, room: int | None) -> tuple[list[str], int]:
        """Marks the passages that a client knows by this room, or all.

        Gives the engine's ids of those that the cores must end, and how many others were paused.
        """
        chosen = [passage for passage in self._stopped_at if room in (None, passage.room)]
        for passage in chosen:
            passage.aborted = True
            passage.stay.set()
        running = [each.engine_id for each in chosen if each.engine_id and not each.ticket]
        return running, len(chosen) - len(running)

    async def _keep_stopping(self) -> None:
        while True:
            now = time.monotonic()
            moving = sum(
                bool(passage.ticket and at and now < at + _LONGEST_MOVE_S)
                for passage, at in self._stopped_at.items()
            )
            due = [passage for passage in self._stopped_at if self._is_due(passage, now)]
            if due and moving < _AT_ONCE:
                call = self._spawn(self._stop(due, _AT_ONCE - moving))
                for passage in due:
                    passage.stopping = call
                await asyncio.shield(call)
            await asyncio.sleep(_ROUND_S)

    def _is_due(self, passage: Passage, now: float) -> bool:
        asked = passage.stopping and not passage.stopping.done()
        if asked or passage.ticket or not passage.engine_id:
            return False
        at = self._stopped_at[passage]
        return at is None or now > at + _FIRST_RETRY_S * 4 ** (passage.refusals - 1)

    async def _stop(self, passages: list[Passage], most: int) -> None:
        by_id = {passage.engine_id: passage for passage in passages}
        for tickets in await self._cores.call("depart", list(by_id), most):
            for engine_id, ticket in tickets.items():
                by_id[engine_id].ticket = ticket
                if by_id[engine_id] in self._stopped_at:
                    self._stopped_at[by_id[engine_id]] = time.monotonic()

    async def _recall_its_loan(self, passage: Passage, stopping: asyncio.Future[None]) -> None:
        """After a move the room has ended. It is still open if the client has hung up."""
        await stopping
        if passage.ticket:
            await self._cores.call("recall", int(passage.ticket["remote_room"], 16))

    def _spawn(self, job: Coroutine[Any, Any, None]) -> asyncio.Future[None]:
        async def run() -> None:
            try:
                await job
            except Exception as error:  # vLLM raises a plain one, as while it shuts down
                log.debug("the engine did not answer a call for a migration: %r", error)

        self._tasks.add(task := asyncio.ensure_future(run()))
        task.add_done_callback(self._tasks.discard)
        return task
