"""kvbus's own workers as a gateway's backend."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncGenerator
from functools import partial

import msgspec

from kvbus.services.gateway.attempt import Attempt, beside, unless_failed
from kvbus.services.gateway.backend import Backend
from kvbus.services.gateway.calls import invalid
from kvbus.services.gateway.client import Client, Reply
from kvbus.services.gateway.completions import Completion
from kvbus.services.gateway.members import Member, ServerRefusal
from kvbus.services.gateway.pool import Pair, Pool
from kvbus.services.gateway.sessions import Session
from kvbus.services.serving import jobs
from kvbus.services.serving.service import BODY_BYTES

_lines: msgspec.json.Decoder[jobs.Line] = msgspec.json.Decoder(jobs.Line)


class Workers(Backend):
    """The backend for kvbus's own workers, which answer a job with lines of JSON."""

    def __init__(self, pool: Pool, client: Client) -> None:
        self._pool = pool
        self._client = client

    async def probe(self, member: Member) -> str | None:
        status, reason = await self._client.ask(member, "GET", "/readyz")
        member.cards = {}
        return None if status == 200 else reason.decode(errors="replace").strip()

    async def pass_on(self, attempt: Attempt, member: Member) -> None:
        call = attempt.call
        async with self._client.post(member, attempt, call.route.path, call.body) as reply:
            await _need_ok(member, reply)
            body = await reply.read()
        await attempt.output.whole(body)

    async def serve(self, attempt: Attempt, pair: Pair) -> None:
        call, output, room = attempt.call, attempt.output, attempt.room
        completion = Completion(call, room)
        output.room = room
        lora = call.model if call.model in pair.prefill.loras else None
        session = Session(completion.session, partial(self._ask_session, attempt))
        history = await session.read(
            m for m in self._pool.members.values() if m.engine == "kvbus" and not m.unreachable
        )
        job = msgspec.structs.replace(completion.job, lora=lora, history=history)
        async with contextlib.AsyncExitStack() as stack:
            sending = await stack.enter_async_context(self._run(attempt, pair.prefill, job))
            accepted = await anext(sending)
            assert isinstance(accepted, jobs.Accepted)
            completion.prompt_tokens = accepted.num_tokens
            session.tokens += accepted.tokens
            decode = jobs.DecodeJob(
                *(room, pair.prefill.name, accepted.num_tokens, accepted.max_tokens, job.sampling),
                stop=completion.stop,
                lora=lora,
                tail=accepted.tail,
                ignore_eos=completion.ignore_eos,
            )

            async def finish_prefill() -> None:
                async for _ in sending:
                    pass
                attempt.prefilled(pair.prefill)

            prefill = await stack.enter_async_context(beside(finish_prefill()))
            tokens = await stack.enter_async_context(self._run(attempt, pair.decode, decode))

            token: jobs.Line | None = await unless_failed(prefill, anext(tokens))
            while isinstance(token, jobs.Token):
                await session.add(token)
                if data := completion.add(token):
                    await (output.stream(data) if call.stream else output.whole(data))
                token = await anext(tokens, None)

    async def _ask_session(
        self, attempt: Attempt, member: Member, job: jobs.SessionJob
    ) -> list[int] | None:
        async with self._client.post(member, attempt, "/session", job) as reply:
            found = reply.status == 200
            return msgspec.json.decode(await reply.read(), type=list[int]) if found else None

    def _run(
        self, attempt: Attempt, member: Member, job: object
    ) -> contextlib.aclosing[AsyncGenerator[jobs.Line]]:
        return contextlib.aclosing(self._read(attempt, member, job))

    async def _read(
        self, attempt: Attempt, member: Member, job: object
    ) -> AsyncGenerator[jobs.Line]:
        async with self._client.post(member, attempt, "/run", job, streams=True) as reply:
            await _need_ok(member, reply)
            line = None
            async for text in reply.pieces(b"\n"):
                for line in _lines.decode_lines(text):
                    if isinstance(line, jobs.Refused):
                        if line.code == "unavailable":
                            member.refused(line.message)
                        raise ServerRefusal(member, line.status, line.code, line.message)
                    yield line
            if not (isinstance(line, jobs.Sent) or getattr(line, "finish", None)):
                raise member.lost("it stopped halfway")


async def _need_ok(member: Member, reply: Reply) -> None:
    if reply.status == 413:
        reason = f"the prompt is over the limit of {BODY_BYTES} bytes"
        raise jobs.Refusal(413, "request_too_large", reason)
    if reply.status == 400:
        raise invalid((await reply.read()).decode(errors="replace").strip())
    if reply.status != 200:
        raise member.lost(f"it answered with status {reply.status}")
