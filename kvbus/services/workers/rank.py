"""What a worker's requests share: a model and its thread, a pool and its pages, and a manager."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import kvbus
from kvbus.control import Lora
from kvbus.layout.moves import Pages
from kvbus.messages.wire import Role
from kvbus.services import devices
from kvbus.services.serving.jobs import DecodeJob, PrefillJob, Refusal
from kvbus.services.serving.settings import WorkerSettings
from kvbus.services.workers import model
from kvbus.services.workers.profiler import Profile
from kvbus.services.workers.requests import Request

T = TypeVar("T")


class WorkerRank:
    """One rank, which admits requests and gives them pages and steps.

    Attributes:
        pause: Why it takes no new requests.
        migrates: Running requests are to move to other decodes.
        origin: Once it has been updated, a digest of its weights.
        offers: Its open returns, each with what ends it and frees its pages.
        sessions: Each open session's tokens, which gateways read and write.
    """

    def __init__(self, role: Role, name: str, settings: WorkerSettings) -> None:
        self.settings = settings
        self.device = devices.find(settings.device)
        self.model = model.load(settings.model, self.device)
        size, most = settings.page_size, settings.cache_tokens
        self.pool = kvbus.KVPool.allocate(
            self.model.layout(size),
            pages=kvbus.page_count(settings.pool_tokens, size),
            aux_slots=settings.max_requests,
            aux_bytes=kvbus.FirstToken.nbytes(),
            device=self.device.name,
        )
        held = None if most is None else most // size
        self.pages = kvbus.PageCache(
            self.pool.pages, size, lease=settings.cache_lease, max_held=held
        )
        self.slots = kvbus.AuxSlots(self.pool)
        options = settings.manager_options()
        self.manager = kvbus.KVManager("both", name, self.pool, serves=role, **options)
        self.requests: dict[object, Request] = {}
        self.offers: dict[kvbus.KVSender, contextlib.ExitStack] = {}
        self.sessions: dict[str, list[int]] = {}
        self.pause: str | None = None
        self.migrations = 0  # reasons to migrate: an operator's drain, and SIGTERM
        self.origin: dict[str, str] = {}
        self.step_delay_s = 0.0
        self.steps = self.computed_tokens = 0
        self.profile: Profile | None = None
        self.model_thread = ThreadPoolExecutor(1, "model", self.device.bind)

    @property
    def migrates(self) -> bool:
        return self.migrations > 0

    def new_request(self, job: PrefillJob | DecodeJob, lora: Lora | None) -> Request:
        version = self.manager.weights_version
        return Request(job.room, job.first_room, lora, job.salt, version, self.origin)

    def new_cache(self, request: Request, prompt_tokens: int, *, reuse: bool) -> None:
        lora = str(request.lora.id) if request.lora else None
        request.cache = self.model.new_cache(None if reuse else request.room, prompt_tokens, lora)

    @contextlib.contextmanager
    def admit(self, job: PrefillJob | DecodeJob, lora: Lora | None) -> Iterator[Request]:
        if reason := self.pause or self.manager.health().reason:
            raise Refusal(503, "unavailable", reason)
        if len(self.requests) >= self.settings.max_requests:
            raise self._overloaded(f"it is at its limit of {self.settings.max_requests} requests")
        key = (job.room, job.claim, job.migration) if isinstance(job, DecodeJob) else job.room
        if self.requests.setdefault(key, request := self.new_request(job, lora)) is not request:
            raise Refusal(409, "room_in_use", f"room {job.room} is already running")
        try:
            yield request
        finally:
            del self.requests[key]

    @contextlib.contextmanager
    def pages_for(
        self, request: Request, known: list[int], num_tokens: int, slots: int = 1
    ) -> Iterator[tuple[Pages, int, int]]:
        """Pages, how many of the `known` tokens they hold already, and an aux slot if `slots`.

        It refuses rather than waits for pages: two sides that each wait can wait for each other.
        """
        if num_tokens > (held := self.pool.pages * self.settings.page_size):
            reason = f"the prompt has {num_tokens} tokens, and the pool holds {held}"
            raise Refusal(400, "context_length_exceeded", reason)
        if self.slots.available < slots:
            raise self._overloaded("its pool is full")
        while (taken := self.pages.take(known, request.scope, num_tokens=num_tokens)) is None:
            unasked = (each for each in self.offers if each.poll() is kvbus.KVPoll.Bootstrapping)
            if (offer := next(unasked, None)) is None:
                raise self._overloaded("its pool is full")
            self.offers[offer].close()  # held pages yield, even these
        slot = self.slots.allocate() if slots else None

        def free() -> None:
            self.pages.free(taken.pages)
            if slot is not None:
                self.slots.free(slot)

        with request.holding(free):
            yield taken.pages, taken.cached_tokens, slot or 0

    def load(self, request: Request, pages: Pages, num_tokens: int) -> None:
        """Copy KV out of the pool. Its pages may be freed next, so wait until they are read."""
        self.model.load(request.cache, self.pool, pages, num_tokens)
        self.device.synchronize()

    async def slow_down(self, request: Request, unless: Callable[[], bool] = bool) -> bool:
        """Wait as long as an operator asks, who may change that meanwhile. True if cut short."""
        began = time.monotonic()
        while not (cut := unless()) and time.monotonic() < began + self.step_delay_s:
            request.check()
            await asyncio.sleep(0.01)
        return cut

    async def step(self, request: Request, tokens: list[int], *layer_done: Any) -> Any:
        def run() -> Any:
            self.steps += 1
            self.computed_tokens += len(tokens)
            with self.profile.step(self.steps) if self.profile else contextlib.nullcontext():
                return self.model.step(request.cache, tokens, *layer_done)

        return await self.compute(request, run)

    async def compute(self, request: Request, work: Callable[..., T], *args: Any) -> T:
        request.check()
        request.work = done = self.model_thread.submit(work, *args)
        return await asyncio.wrap_future(done)

    async def between_steps(self, work: Callable[..., T], *args: Any) -> T:
        return await asyncio.wrap_future(self.model_thread.submit(work, *args))

    def _overloaded(self, why: str) -> Refusal:
        return Refusal(429, "overloaded", f"{self.manager.name} is overloaded: {why}")
