"""A worker's running requests, and the pages and rooms that each holds."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

import kvbus
from kvbus.control import Lora
from kvbus.services.serving.jobs import Refusal

AnyHandle = kvbus.KVSender | kvbus.KVReceiver
Handle = TypeVar("Handle", kvbus.KVSender, kvbus.KVReceiver)

_FINAL = (kvbus.KVPoll.Success, kvbus.KVPoll.Failed)
_waits: set[asyncio.Future[Any]] = set()  # asyncio keeps only weak references to tasks


@dataclass(eq=False)
class Request:
    """A request that a worker is running.

    Attributes:
        first_room: The one that it had before it was resumed.
        version, origin: The weights that it began with.
        cache: Its KV, in the model's own form.
        hand_off: The room that it can't go on without. Its other `handles` may fail.
        work: Its latest job on the model's thread, which may still use its pages.
    """

    room: int
    first_room: int | None
    lora: Lora | None
    salt: str | None
    version: str | None
    origin: dict[str, str]
    cache: Any = None
    hand_off: AnyHandle | None = None
    migration: kvbus.KVSender | None = None
    handles: list[AnyHandle] = field(default_factory=list)
    work: Future[Any] | None = None
    stopped: Refusal | None = None

    @property
    def scope(self) -> tuple[str | None, ...]:
        """All but the tokens that its KV depends on."""
        lora = self.lora.digest if self.lora else None
        return lora, self.salt, self.version, self.origin.get("model")

    def labels(self, tokens: list[int], timeout_s: float | None = None) -> dict[str, Any]:
        """For a room, so that KV goes only where the LoRA, the weights and the tokens are equal."""
        digest = hashlib.sha256(ascii(self.salt).encode() + np.array(tokens, "<i8").tobytes())
        origin = self.origin | ({"tokens": digest.hexdigest()[:32]} if tokens else {})
        return {"tag": self.scope[0], "origin": origin, "timeout": timeout_s}

    def stop(self, reason: str, code: str = "aborted") -> None:
        self.stopped = Refusal(503, code, reason)
        for handle in self.handles:
            handle.abort(reason)

    def check(self) -> None:
        if self.stopped:
            raise self.stopped
        if self.hand_off and (error := self.hand_off.error):
            raise Refusal(503, error.code, error.message)

    @contextlib.contextmanager
    def holding(self, free: Callable[[], None]) -> Iterator[None]:
        """Call `free` after the block, once its rooms are final and the model's thread is done."""
        earlier = len(self.handles)
        try:
            yield
        finally:
            handles, self.handles = self.handles[earlier:], self.handles[:earlier]
            for handle in handles:
                handle.abort("its request was given up")
                handle.clear()
            users: list[Any] = [handle for handle in handles if handle.poll() not in _FINAL]
            users += [asyncio.wrap_future(self.work)] if self.work and not self.work.done() else []
            if users:
                in_background(asyncio.gather(*users, return_exceptions=True), free)
            else:
                free()

    def opened(self, handle: Handle) -> Handle:
        """Inside `holding`, which ends the room."""
        self.handles.append(handle)
        return handle


def in_background(wait: asyncio.Future[Any], then: Callable[[], None]) -> None:
    _waits.add(wait)
    wait.add_done_callback(_waits.discard)
    wait.add_done_callback(lambda _: then())


async def succeeds(handle: AnyHandle) -> bool:
    """Unlike `await handle`, it does not wait for a failed receiver's fence."""
    final = asyncio.ensure_future(handle)
    try:
        while not (final.done() or handle.error):
            await asyncio.wait([final], timeout=0.05)
    finally:
        final.cancel()
    return handle.error is None
