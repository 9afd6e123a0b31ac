"""A worker for one request at a time, in plain calls that can cross a pipe. The demo uses it."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Iterator
from typing import Any

from kvbus.messages.wire import Role
from kvbus.services.serving.jobs import DecodeJob, Line, PrefillJob, Turn
from kvbus.services.serving.settings import WorkerSettings
from kvbus.services.workers.worker import Worker


class SingleWorker:
    """A synchronous wrapper of `Worker`, which runs each request on a private event loop."""

    def __init__(self, role: Role, name: str, options: dict[str, Any]) -> None:
        self.worker = Worker(role, name, WorkerSettings.resolve(options))
        self._loop = asyncio.new_event_loop()

    def prefill(self, room: int, prompt: str, max_tokens: int) -> Iterator[Line]:
        job = PrefillJob(room, messages=(Turn("user", prompt),), max_tokens=max_tokens)
        yield from self._lines(self.worker.prefill(job))

    def decode(self, room: int, prefill: str, num_tokens: int, max_tokens: int) -> Iterator[Line]:
        yield from self._lines(self.worker.decode(DecodeJob(room, prefill, num_tokens, max_tokens)))

    def reference(self, prompt: str, max_tokens: int) -> list[int]:
        """The answer of the model by itself, with no kvbus involved."""
        model = self.worker.model
        return model.generate(model.encode_chat([Turn("user", prompt)]), max_tokens)

    def close(self) -> None:
        self.worker.manager.close(0)

    def _lines(self, lines: AsyncGenerator[Line]) -> Iterator[Line]:
        while line := self._loop.run_until_complete(anext(lines, None)):
            yield line
