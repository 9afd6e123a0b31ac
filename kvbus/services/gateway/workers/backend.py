"""The backend for the workers. It takes a request as far as a prefill that has accepted it."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import itertools

import msgspec
from msgspec.structs import replace

from kvbus.services.gateway.attempt import Attempt, beside
from kvbus.services.gateway.backend import Backend
from kvbus.services.gateway.client import Client
from kvbus.services.gateway.members import Member, ServerRefusal
from kvbus.services.gateway.pool import Pair, Pool, Search, fits
from kvbus.services.gateway.workers import lines
from kvbus.services.gateway.workers.completions import Completion
from kvbus.services.gateway.workers.decoding import Decoding, HandOff, Progress
from kvbus.services.gateway.workers.sessions import Session
from kvbus.services.serving import jobs

_OFFER_S = 2.0  # a holder that is slower than this counts as lost, and the turn is computed


class Workers(Backend):
    """The backend for kvbus's own workers, which answer a job with lines of JSON."""

    def __init__(self, pool: Pool, client: Client) -> None:
        self._pool = pool
        self._client = client
        self._tasks: set[asyncio.Task[None]] = set()

    async def probe(self, member: Member) -> str | None:
        status, reason = await self._client.ask(member, "GET", "/readyz")
        member.cards = {}
        return None if status == 200 else reason.decode(errors="replace").strip()

    async def pass_on(self, attempt: Attempt, member: Member) -> None:
        call = attempt.call
        async with self._client.post(member, attempt, call.route.path, call.body) as reply:
            await lines.need_ok(member, reply)
            body = await reply.read()
        await attempt.output.whole(body)

    async def serve(self, attempt: Attempt, pair: Pair) -> None:
        progress: Progress = attempt.tries.progress or await self._begin(attempt, pair)
        pair = Pair(pair.prefill, decode := self._decode_of(progress.session, attempt, pair))
        async with contextlib.AsyncExitStack() as stack:
            hand_off = await self._share(attempt, pair, progress, stack)
            if not attempt.resumes:
                attempt.output.room = hand_off.room
                progress.accept(hand_off)
            decoding = Decoding(self._pool, self._client, attempt, progress, stack)
            if hand_off.accepted.prompt:
                decode = decoding.choose(hand_off, decode)
            await decoding.run(hand_off, decode)

    async def _begin(self, attempt: Attempt, pair: Pair) -> Progress:
        call = attempt.call
        completion = Completion(call, attempt.room)
        attempt.output.room = attempt.room
        session = Session(completion.session)
        known = {member.url: member for member in self._pool.members.values()}.values()
        workers = (m for m in known if m.engine == "kvbus" and not m.unreachable)
        history = await session.read(workers, self._client, attempt)
        lora = call.model if call.model in pair.prefill.loras else None
        return Progress(completion, session, replace(completion.job, lora=lora, history=history))

    def _decode_of(self, session: Session, attempt: Attempt, pair: Pair) -> Member:
        """A session stays on the decodes where it is open, and among those where its KV is."""
        search, decodes = attempt.search, self._pool.of_role("decode")
        opened = [m for m in decodes if m.url in session.held and m not in search.tried]
        opened.sort(key=lambda m: (-session.held[m.url], m is not pair.decode, m.load))
        if opened and session.held[opened[0].url]:
            search.holder = opened[0]
        usable = (m for m in opened if search.takes(m) and fits(pair.prefill, m, search.model))
        attempt.swap(pair.decode, decode := next(usable, pair.decode))
        return decode

    async def _share(
        self, attempt: Attempt, pair: Pair, progress: Progress, stack: contextlib.AsyncExitStack
    ) -> HandOff:
        """The first of a prompt's samples has it computed, and the others claim the same room."""
        samples = attempt.call.samples if attempt.is_first else None
        if samples and samples.shared is None and _reuses(pair):
            samples.shared, own = asyncio.Future(), None
            try:
                own = await self._prefill(attempt, pair, progress, samples.count, samples.stack)
                return own
            finally:
                samples.shared.set_result(own)
        if samples and samples.shared and (first := await asyncio.shield(samples.shared)):
            attempt.swap(pair.prefill, None)
            shared: HandOff = first._replace(owned=False)
            return shared
        if samples:
            samples.count -= 1  # so that a later one's room does not wait for this
        return await self._prefill(attempt, pair, progress, 1, stack)

    async def _prefill(
        self,
        attempt: Attempt,
        pair: Pair,
        progress: Progress,
        claims: int,
        stack: contextlib.AsyncExitStack,
    ) -> HandOff:
        job = replace(progress.prefill_job(), room=attempt.room, reuse=_reuses(pair), claims=claims)
        holder, prefill = attempt.search.holder, pair.prefill
        if (
            job.reuse
            and holder
            and holder.url != prefill.url
            and holder not in attempt.search.tried
        ):
            held_tokens = await self._offer(holder, job, attempt.search)
            job = replace(job, holder=holder.name, held_tokens=held_tokens)
        as_it_was = copy.copy(prefill)  # with the weights that compute this request
        sending = await stack.enter_async_context(lines.of(self._client, prefill, attempt, job))
        try:
            accepted = await anext(sending)
        except BaseException:
            if holder and job.held_tokens:
                self._tasks.add(
                    task := asyncio.ensure_future(lines.withdraw(self._client, holder, job.room))
                )
                task.add_done_callback(self._tasks.discard)
            raise
        assert isinstance(accepted, jobs.Accepted)
        if job.holder:
            attempt.tries.metrics.reused("turn", accepted.pulled)

        async def finish() -> None:
            try:
                await attempt.unless_lost(prefill, anext(sending))
            except ServerRefusal as refusal:
                # Of several claims, each hears its own outcome from its decode.
                if claims == 1 or refusal.code == "server_lost":
                    raise
            await anext(sending, None)
            attempt.prefilled(prefill)

        sent = await stack.enter_async_context(beside(finish()))
        return HandOff(as_it_was, attempt.room, accepted, sent, itertools.count())

    async def _offer(self, holder: Member, job: jobs.PrefillJob, search: Search) -> int:
        """Have it open a return of what it holds of the prompt. Gives how many tokens that is."""
        if jobs.TURNS not in holder.features:
            return 0
        try:
            asking = self._client.ask(holder, "POST", "/offer", body=job)
            status, data = await asyncio.wait_for(asking, _OFFER_S)
            return msgspec.json.decode(data, type=int) if status == 200 else 0
        except (jobs.Refusal, asyncio.TimeoutError):
            search.tried.add(holder)  # so that another decode answers, if there is one
            return 0


def _reuses(pair: Pair) -> bool:
    return all(jobs.TURNS in member.features for member in pair)
