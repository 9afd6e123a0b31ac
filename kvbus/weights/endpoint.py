"""What an offer and a receiver both have: settings, a NATS client for requests, and managers."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import threading
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import CancelledError
from dataclasses import replace
from typing import Any, TypeVar

from kvbus import forks
from kvbus.config.settings import Settings
from kvbus.errors import KVBusError, UsageError
from kvbus.layout.model import KVLayout
from kvbus.layout.spec import Position
from kvbus.manager.manager import KVManager
from kvbus.messages.bus import CONNECT_S, Bus
from kvbus.messages.bus_client import BusClient
from kvbus.weights.messages import PAGE_BYTES

T = TypeVar("T")

# Plain bytes: each page is one token.
LAYOUT = KVLayout.mla(layers=1, latent_dim=PAGE_BYTES, dtype="uint8", page_size=1, model="weights")


def resolve(options: Mapping[str, Any]) -> Settings:
    """A KV rank's options and variables, less all that would make this look like one."""
    settings = Settings.resolve(options)
    return replace(
        settings,
        cluster=f"{settings.cluster}-weights",  # which `kvbus ps` and commands don't reach
        checksum=True,
        aliases=(),
        port=0,
        drain_on_sigterm=False,
        lend_gil=False,
        weights_version=None,
        failure_probability=0.0,
        metrics_interval=0.0,
        rank_metrics_port=None,
    )


class Manager(KVManager):
    """A manager with ready-made `settings`, which no variable overrides."""

    @staticmethod
    def _resolve(options: Mapping[str, Any]) -> Settings:
        settings: Settings = options["settings"]
        return settings


class Endpoint(BusClient):
    """A NATS client on a thread of its own. It uses only subjects that a rank's login may use."""

    def __init__(self, settings: Settings, name: str) -> None:
        super().__init__(settings.access(), settings.cluster, name)
        replies = self.subjects.replies(secrets.randbits(64))
        self.bus = forks.private(Bus(settings.access(), f"kvbus {name}", replies, CONNECT_S, self))
        self._answer: Callable[[bytes], bytes] | None = None
        self._stack = contextlib.AsyncExitStack()
        self._lock = threading.Lock()
        self._closed = False
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(
            target=self._loop.run_forever, name="kvbus-weights", daemon=True
        )
        self._thread.start()
        try:
            self.run(self._stack.enter_async_context, self)
        except BaseException:
            self.close()
            raise

    def subject(self, offer: str, rank: int) -> str:
        return self.subjects.seat("offer", offer, Position(0, 1, 0, 1, rank, rank + 1))

    async def serve(self, subject: str, answer: Callable[[bytes], bytes]) -> None:
        self._answer = answer
        self.bus.subscribe(subject)
        await self.settle()

    def bus_message(self, subject: str, data: bytes, reply_to: str) -> None:
        if self._answer and reply_to:
            self.bus.publish(reply_to, self._answer(data))

    def run(self, job: Callable[..., Coroutine[Any, Any, T]], *args: Any) -> T:
        """Run a coroutine on this client's loop, and wait for it. `close` or Ctrl-C cancels it."""
        with self._lock:
            if self._closed:
                raise UsageError(f"{self._name} is closed")
            future = asyncio.run_coroutine_threadsafe(job(*args), self._loop)
        try:
            return future.result()
        except CancelledError:
            raise KVBusError(f"{self._name} was closed") from None
        finally:
            future.cancel()

    def close(self) -> None:
        with self._lock:
            if self._closed:
                return
            self._closed = True
        asyncio.run_coroutine_threadsafe(self._leave(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _leave(self) -> None:
        await self._stack.aclose()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
