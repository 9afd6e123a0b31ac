"""The two halves of a request. An engine's own integration has this shape.

Each request is a coroutine. The model runs on one thread, where requests take turns step by step.

On a GPU the model only queues its kernels, and kvbus's stream never waits for them. So `send` and
`init` are each given an event, and pages are freed only once the kernels that read them have run.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, Literal, TypeVar

import numpy as np

import kvbus
from kvbus.control import Lora
from kvbus.layout.moves import Pages
from kvbus.services import devices
from kvbus.services.serving import jobs
from kvbus.services.serving.jobs import Accepted, DecodeJob, PrefillJob, Refusal, Sent, Token
from kvbus.services.serving.settings import WorkerSettings
from kvbus.services.workers import model
from kvbus.services.workers.answer import Answer, tail_of
from kvbus.services.workers.profiler import Profile

_LONGEST_TOKEN = 32  # characters, as a mean over a prompt

T = TypeVar("T")
Handle = TypeVar("Handle", kvbus.KVSender, kvbus.KVReceiver)


@dataclass
class Request:
    """A request that a worker is running: its room, its handle, and why it was stopped."""

    room: int
    handle: kvbus.KVSender | kvbus.KVReceiver | None = None
    stopped: Refusal | None = None

    def stop(self, reason: str, code: str = "aborted") -> None:
        self.stopped = Refusal(503, code, reason)
        if self.handle:
            self.handle.abort(reason)

    def check(self) -> None:
        if self.stopped:
            raise self.stopped
        if self.handle and (error := self.handle.error):
            raise Refusal(503, error.code, error.message)


class Worker:
    """One rank: a model, its pool and its manager."""

    def __init__(
        self, role: Literal["prefill", "decode"], name: str, settings: WorkerSettings
    ) -> None:
        self.settings = settings
        self.device = devices.find(settings.device)
        self.model = model.load(settings.model, self.device)
        self.pool = kvbus.KVPool.allocate(
            self.model.layout(settings.page_size),
            pages=kvbus.page_count(settings.pool_tokens, settings.page_size),
            aux_slots=settings.max_requests,
            aux_bytes=kvbus.FirstToken.nbytes(),
            device=self.device.name,
        )
        self.pages = kvbus.PageAllocator(self.pool.pages)
        self.slots = kvbus.AuxSlots(self.pool)
        self.manager = kvbus.KVManager(role, name, self.pool, **settings.manager_options())
        self.requests: dict[int, Request] = {}
        self.pause: str | None = None  # why it takes no new requests
        self.origin: dict[str, str] = {}  # once it has been updated, a digest of its weights
        self.step_delay_s = 0.0
        self.steps = 0
        self.profile: Profile | None = None
        # One thread, so a cancelled request's last step ends before its pages are written again.
        self.model_thread = ThreadPoolExecutor(1, "model", self.device.bind)
        self._fences: set[asyncio.Future[kvbus.KVPoll]] = set()

    async def prefill(
        self, job: PrefillJob, lora: Lora | None = None
    ) -> AsyncGenerator[Accepted | Sent]:
        def open_sender(room: int) -> kvbus.KVSender:
            # With the digest as its tag, KV goes only to a decode with the same LoRA's content.
            return self.manager.sender(room, tag=lora.digest if lora else None, origin=self.origin)

        with self._admit(job.room) as request:
            tokens, max_tokens = await self._compute(request, self._read_prompt, job)
            tail = (
                [] if job.messages else tail_of(self.model, tokens)
            )  # a chat's answer starts anew
            with self._room(request, len(tokens), open_sender) as (sender, pages, slot):
                sender.init(len(tokens), aux_index=slot)
                added = [] if job.history is None else tokens[len(job.history) :]
                yield Accepted(len(tokens), max_tokens, added, tail)

                cache, size = self._new_cache(job.room, lora), self.settings.page_size
                step = kvbus.page_count(self.settings.chunk_tokens, size)
                for first in range(0, len(pages), step):
                    chunk = tokens[first * size : (first + step) * size]
                    send = partial(self._send, sender, cache, pages[first : first + step], chunk)
                    logits = await self._step(request, cache, chunk, send)

                token = model.sample(logits, job.sampling, len(tokens))
                self.slots.write(slot, kvbus.FirstToken(room=job.room, output_id=token))
                sender.send([], last=True)  # aux is read now
                computed = time.perf_counter()
                await sender
                request.check()
            yield Sent({**asdict(sender.stats), "handoff_s": time.perf_counter() - computed})

    async def decode(self, job: DecodeJob, lora: Lora | None = None) -> AsyncGenerator[Token]:
        def open_receiver(room: int) -> kvbus.KVReceiver:
            return self.manager.receiver(
                job.prefill, room, tag=lora.digest if lora else None, origin=self.origin
            )

        with self._admit(job.room) as request:
            cache = self._new_cache(job.room, lora)
            with self._room(request, job.num_tokens, open_receiver) as (receiver, pages, slot):
                receiver.init(pages, job.num_tokens, aux_index=slot, ready=self.device.event())
                await receiver
                rows = self._rows(pages, job.num_tokens)
                await self._compute(request, self._load, cache, rows)
                token = self.slots.read(slot, job.room).output_id

            answer = Answer(self.model, job)
            while not (output := answer.add(token)).finish:
                yield output
                logits = await self._step(request, cache, [token])
                token = model.sample(logits, job.sampling, job.num_tokens + len(answer.tokens))
            yield output

    def tokenize(self, job: jobs.TokenizeJob) -> list[int]:
        self._refuse_if_endless(len(job.prompt) + sum(len(t.content) + 1 for t in job.messages))
        if job.messages:
            return self.model.encode_chat(job.messages)
        return self.model.encode(job.prompt, continues=not job.add_special_tokens)

    def detokenize(self, job: jobs.DetokenizeJob) -> str:
        return self.model.decode(self._checked(job.tokens))

    async def between_steps(self, work: Callable[..., T], *args: Any) -> T:
        return await asyncio.wrap_future(self.model_thread.submit(work, *args))

    def _new_cache(self, room: int, lora: Lora | None) -> Any:
        return self.model.new_cache(room, str(lora.id) if lora else None)

    def _send(
        self, sender: kvbus.KVSender, cache: Any, pages: Pages, chunk: list[int], layer: int
    ) -> None:
        """One layer of one chunk. It moves while the next layer is computed."""
        self.model.store(cache, layer, self.pool, self._rows(pages, len(chunk)))
        sender.send(pages, layers=range(layer, layer + 1), ready=self.device.event(), last=False)

    def _load(self, cache: Any, rows: Pages) -> None:
        """Copy a room out of the pool. Its pages are freed next, so wait until they are read."""
        self.model.load(cache, self.pool, rows)
        self.device.synchronize()

    @contextlib.contextmanager
    def _admit(self, room: int) -> Iterator[Request]:
        if reason := self.pause or self.manager.health().reason:
            raise Refusal(503, "unavailable", reason)
        if len(self.requests) >= self.settings.max_requests:
            raise self._overloaded(f"it is at its limit of {self.settings.max_requests} requests")
        if self.requests.setdefault(room, request := Request(room)) is not request:
            raise Refusal(409, "room_in_use", f"room {room} is already running")
        try:
            yield request
        finally:
            del self.requests[room]

    @contextlib.contextmanager
    def _room(
        self, request: Request, num_tokens: int, open_room: Callable[[int], Handle]
    ) -> Iterator[tuple[Handle, Pages, int]]:
        """An open room with pages and an aux slot, which are freed only once it is final.

        It refuses rather than waits for pages: two sides that each wait can wait for each other.
        """
        count = kvbus.page_count(num_tokens, self.settings.page_size)
        if count > self.pool.pages:
            held = self.pool.pages * self.settings.page_size
            reason = f"the prompt has {num_tokens} tokens, and the pool holds {held}"
            raise Refusal(400, "context_length_exceeded", reason)
        if count > self.pages.available or not self.slots.available:
            raise self._overloaded("its pool is full")
        request.handle = handle = open_room(request.room)
        pages, slot = self.pages.allocate(count), self.slots.allocate()
        assert pages is not None
        assert slot is not None

        def free(_: object = None) -> None:
            self.pages.free(pages)
            self.slots.free(slot)

        try:
            yield handle, pages, slot
        finally:
            handle.abort("its request was given up")
            handle.clear()
            if handle.poll() in (kvbus.KVPoll.Success, kvbus.KVPoll.Failed):
                free()
            else:
                self._fences.add(fence := asyncio.ensure_future(handle))
                fence.add_done_callback(self._fences.discard)
                fence.add_done_callback(free)

    async def _step(self, request: Request, *args: Any) -> Any:
        began = time.monotonic()
        while time.monotonic() < began + self.step_delay_s:  # an operator may change it meanwhile
            request.check()
            await asyncio.sleep(0.01)
        return await self._compute(request, self._run_step, *args)

    def _run_step(self, *args: Any) -> Any:
        self.steps += 1
        with self.profile.step(self.steps) if self.profile else contextlib.nullcontext():
            return self.model.step(*args)

    async def _compute(self, request: Request, work: Callable[..., T], *args: Any) -> T:
        request.check()
        return await self.between_steps(work, *args)

    def _read_prompt(self, job: PrefillJob) -> tuple[list[int], int]:
        if isinstance(job.prompt, str):
            tokens = self.tokenize(jobs.TokenizeJob(job.prompt, job.messages, not job.history))
        else:
            tokens = self._checked(job.prompt)
        tokens = [*(job.history or ()), *tokens]
        if not tokens:
            raise kvbus.UsageError("the prompt has no tokens")
        left = self.model.context_tokens - len(tokens)
        if (job.max_tokens or 1) > left:
            reason = (
                f"the prompt's {len(tokens)} tokens and an answer of {job.max_tokens or 1} "
                f"don't fit in the model's context of {self.model.context_tokens}"
            )
            raise Refusal(400, "context_length_exceeded", reason)
        return tokens, job.max_tokens or left

    def _checked(self, tokens: list[int]) -> list[int]:
        self._refuse_if_endless(len(tokens))
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.model.vocabulary:
            raise kvbus.UsageError(f"token ids must be from 0 to {self.model.vocabulary - 1}")
        return tokens

    def _refuse_if_endless(self, length: int) -> None:
        if length > _LONGEST_TOKEN * self.model.context_tokens:  # too slow to even tokenize
            reason = f"the prompt is far over the model's context of {self.model.context_tokens}"
            raise Refusal(400, "context_length_exceeded", reason)

    def _rows(self, pages: Pages, num_tokens: int) -> Pages:
        size = self.settings.page_size
        return (pages[:, None] * size + np.arange(size)).ravel()[:num_tokens]

    def _overloaded(self, why: str) -> Refusal:
        return Refusal(429, "overloaded", f"{self.manager.name} is overloaded: {why}")
