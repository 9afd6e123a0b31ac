"""The two halves of a request. An engine's own integration has this shape.

Each request is a coroutine. The model runs on one thread, where requests take turns step by step.

On a GPU the model only queues its kernels, and kvbus's stream never waits for them. So `send` and
`init` are each given an event, and pages are freed only once the kernels that read them have run.
"""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncGenerator
from dataclasses import asdict
from functools import partial

import kvbus
from kvbus.control import Lora
from kvbus.layout.moves import Pages
from kvbus.services.serving import jobs
from kvbus.services.serving.jobs import Accepted, DecodeJob, Moving, PrefillJob, Sent, Token
from kvbus.services.workers import model, prompts
from kvbus.services.workers.answer import Answer, tail_of
from kvbus.services.workers.rank import WorkerRank
from kvbus.services.workers.requests import Request, in_background, succeeds

_KEEP_S = 2.0  # for a gateway to bring another decode, after it has lost one
_FIRST_MOVE_PAUSE_S, _LAST_MOVE_PAUSE_S = 0.25, 4.0  # between a request's tries to migrate


class Worker(WorkerRank):
    """Runs either half, whichever role it serves. So a change of role disturbs no request."""

    async def prefill(
        self, job: PrefillJob, lora: Lora | None = None
    ) -> AsyncGenerator[Accepted | Sent]:
        with self.admit(job, lora) as request, contextlib.ExitStack() as stack:
            tokens, max_tokens = await self.compute(request, prompts.read, self.model, job)
            known = tokens if job.reuse else []
            self.new_cache(request, len(tokens) - job.answered, reuse=job.reuse)
            with contextlib.ExitStack() as pulling:
                earlier = known[:-1][: job.held_tokens]
                pulled = bool(earlier) and await self._pull(request, job, earlier, pulling)
                # The last token is always computed, for its logits.
                pages, cached, slot = stack.enter_context(
                    self.pages_for(request, known[:-1], len(tokens))
                )
            sender = self.manager.sender(
                job.room, claims=job.claims, keep=_KEEP_S * job.reuse, **request.labels(known)
            )
            request.hand_off = request.opened(sender)
            sender.init(len(tokens), aux_index=slot)
            added = [] if job.history is None else tokens[len(job.history) :]
            tail = (
                [] if job.messages else tail_of(self.model, tokens)
            )  # a chat's answer starts anew
            yield Accepted(len(tokens), max_tokens, added, tail, known, cached, pulled)

            size = self.settings.page_size
            if cached:
                sender.send(pages[: cached // size], ready=self.device.event(), last=False)
                await self.compute(request, self.load, request, pages, cached)
            step = kvbus.page_count(self.settings.chunk_tokens, size) * size
            for start in range(cached, len(tokens), step):
                send = partial(self._send, request, sender, pages, range(start, start + step))
                await self.slow_down(request)
                logits = await self.step(request, tokens[start : start + step], send)
            self.pages.keep(known, pages, request.scope)

            token = model.sample(logits, job.sampling, len(tokens))
            self.slots.write(slot, kvbus.FirstToken(room=job.room, output_id=token))
            sender.send([], last=True)  # aux is read now
            computed = time.perf_counter()
            await sender
            request.check()
        yield Sent({**asdict(sender.stats), "handoff_s": time.perf_counter() - computed})

    async def decode(
        self, job: DecodeJob, lora: Lora | None = None
    ) -> AsyncGenerator[Token | Moving]:
        with self.admit(job, lora) as request:
            tokens, start = list(job.tokens), (len(job.tokens) or job.num_tokens) - job.answered
            self.new_cache(request, start, reuse=bool(tokens))
            token = await self._receive(request, job)
            answer, last = Answer(self.model, job, tokens[start:]), tokens[-1:]
            room = job.room if job.first_token or not job.claim else None
            move_at, move_pause_s = 0.0, _FIRST_MOVE_PAUSE_S

            def must_move() -> bool:
                return self.migrates and bool(job.tokens) and time.monotonic() >= move_at

            while True:
                if token is None:
                    logits = await self.step(request, last)
                    token = model.sample(logits, job.sampling, start + len(answer.tokens))
                output, last, token = answer.add(token), [token], None
                if output.finish:
                    break
                tokens += last
                yield output
                while await self.slow_down(request, unless=must_move):
                    async with contextlib.aclosing(self._migrate(request, tokens, room)) as move:
                        async for line in move:
                            yield line
                    room, move_at = None, time.monotonic() + move_pause_s
                    move_pause_s = min(2 * move_pause_s, _LAST_MOVE_PAUSE_S)
            if job.tokens:  # ahead of the last token, which the next turn may follow at once
                with contextlib.ExitStack() as stack:
                    await self._store(request, tokens, stack, job.session)
            yield output

    async def offer(self, job: PrefillJob, lora: Lora | None) -> int:
        """Open a return of what it holds of this prompt, and say how many tokens that is."""
        tokens, _ = await asyncio.to_thread(prompts.read, self.model, job)
        request = self.new_request(job, lora)
        with contextlib.ExitStack() as stack:
            pages, held = self.pages.find(tokens[:-1], request.scope)
            stack.enter_context(request.holding(partial(self.pages.free, pages)))
            if not held or self.manager.health().reason:
                return 0
            labels = request.labels(tokens[:held], 4 * self.settings.peer_timeout)
            sender = request.opened(self.manager.sender(job.room, kind="return", **labels))
            sender.init(held)
            sender.send(pages, ready=self.device.event())
            stack.callback(self.offers.pop, sender)
            self.offers[sender] = offer = stack.pop_all()
            in_background(asyncio.ensure_future(sender), offer.close)
        return held

    def withdraw(self, room: int) -> None:
        for sender in (*self.offers, *(request.migration for request in self.requests.values())):
            if sender and sender.room == room:
                sender.abort("nobody takes it")

    async def _pull(
        self, request: Request, job: PrefillJob, tokens: list[int], stack: contextlib.ExitStack
    ) -> bool:
        """Fetch an earlier turn's KV into the page cache, for as long as `stack` is open."""
        with self.pages_for(request, tokens, len(tokens), 0) as (pages, cached, _):
            labels = request.labels(tokens, self.settings.peer_timeout)
            receiver = self.manager.receiver(job.holder, job.room, kind="return", **labels)
            request.opened(receiver)
            receiver.init(pages, len(tokens), prefix_tokens=cached, ready=self.device.event())
            if await succeeds(receiver):
                self.pages.keep(tokens, pages, request.scope)
                stack.callback(self.pages.free, self.pages.find(tokens, request.scope).pages)
            return receiver.error is None

    async def _receive(self, request: Request, job: DecodeJob) -> int | None:
        """Load the room, and return the first token. Without one, the last is left to a step."""
        count, known = job.num_tokens, job.tokens[: job.num_tokens]
        with self.pages_for(request, known, count) as (pages, cached, slot):
            receiver = self.manager.receiver(
                job.prefill,
                job.room if job.migration is None else job.migration,
                **({"claim": job.claim} if job.migration is None else {"kind": "migration"}),
                **request.labels(known),
            )
            request.hand_off = request.opened(receiver)
            aux = slot if job.first_token else None
            receiver.init(pages, count, aux, prefix_tokens=cached, ready=self.device.event())
            await receiver
            loaded = count if job.first_token else len(job.tokens) - 1
            await self.compute(request, self.load, request, pages, loaded)
            self.pages.keep(known, pages, request.scope)
            return self.slots.read(slot, job.room).output_id if job.first_token else None

    async def _migrate(
        self, request: Request, tokens: list[int], room: int | None
    ) -> AsyncGenerator[Moving]:
        """Offer the KV of all tokens but the last. It raises once another decode has that.

        A first try takes the request's own room id, under which `kvbus why` then shows it.
        """
        room, known = room or secrets.randbits(62), tokens[:-1]
        with contextlib.ExitStack() as stack:
            if (pages := await self._store(request, known, stack)) is None:
                return
            labels = request.labels(known, self.settings.peer_timeout)
            sender = self.manager.sender(room, kind="migration", **labels)
            request.migration = request.opened(sender)
            sender.init(len(known))
            sender.send(pages, ready=self.device.event())
            yield Moving(room)
            if await succeeds(sender):
                raise jobs.Refusal(503, jobs.MOVED, f"{self.manager.name} has moved the request")

    async def _store(
        self,
        request: Request,
        tokens: list[int],
        stack: contextlib.ExitStack,
        session: str | None = None,
    ) -> Pages | None:
        """Put the request's KV into the page cache, unless the pool is too full or too small."""
        try:
            pages, cached, _ = stack.enter_context(self.pages_for(request, tokens, len(tokens), 0))
        except jobs.Refusal:
            return None
        await self.compute(request, self.model.store, request.cache, self.pool, pages, cached)
        self.pages.keep(
            tokens, pages, request.scope, session=session if session in self.sessions else None
        )
        return pages

    def _send(
        self, request: Request, sender: kvbus.KVSender, pages: Pages, tokens: range, layer: int
    ) -> None:
        """One layer of one chunk. It moves while the next layer is computed."""
        size, layers = self.settings.page_size, range(layer, layer + 1)
        self.model.store(request.cache, self.pool, pages, tokens.start, layers)
        chunk = pages[tokens.start // size : tokens.stop // size]
        sender.send(chunk, layers=layers, ready=self.device.event(), last=False)
