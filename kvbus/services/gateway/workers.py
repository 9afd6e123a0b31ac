"""kvbus's own workers as a gateway's backend."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncGenerator

import msgspec

from kvbus.services.gateway.announcements import Announcements
from kvbus.services.gateway.backend import Backend, ServerRefusal, beside, lost, unless_failed
from kvbus.services.gateway.calls import Call, Output
from kvbus.services.gateway.completions import Completion
from kvbus.services.gateway.pool import Member, Pair
from kvbus.services.gateway.sessions import Session
from kvbus.services.serving import jobs
from kvbus.services.serving.service import BODY_BYTES, Service
from kvbus.services.serving.settings import GatewaySettings

_lines: msgspec.json.Decoder[jobs.Line] = msgspec.json.Decoder(jobs.Line)


class Workers(Backend):
    """The backend for kvbus's own workers, which it finds by their announcements over NATS."""

    def __init__(self, settings: GatewaySettings) -> None:
        patience_s = max(settings.worker_timeout, 2 * jobs.HEARTBEAT_S)
        super().__init__(patience_s, patience_s)
        self._announcements = Announcements(self.pool, settings, ("kvbus",))

    async def start(self, service: Service) -> None:
        await super().start(service)
        await self._announcements.start(service)

    def trouble(self) -> str | None:
        return self._announcements.bus_client.trouble

    def check(self, call: Call) -> None:
        Completion(call, 0)

    async def serve(self, call: Call, pair: Pair, room: int, output: Output) -> None:
        completion = Completion(call, room)
        lora = call.model if call.model in pair.prefill.loras else None
        session = Session(completion.session, self._ask_session)
        history = await session.read(self.pool.members.values())
        job = msgspec.structs.replace(completion.job, lora=lora, history=history)
        async with contextlib.AsyncExitStack() as stack:
            stack.enter_context(pair.decode.busy())
            sending = await stack.enter_async_context(self._run(pair.prefill, job))
            accepted = await anext(sending)
            assert isinstance(accepted, jobs.Accepted)
            completion.prompt_tokens = accepted.num_tokens
            session.tokens += accepted.tokens
            sizes = accepted.num_tokens, accepted.max_tokens
            decode = jobs.DecodeJob(
                room, pair.prefill.name, *sizes, job.sampling, completion.stop, lora=lora
            )
            prefill = await stack.enter_async_context(beside(_exhaust(sending)))
            tokens = await stack.enter_async_context(self._run(pair.decode, decode))

            token: jobs.Line | None = await unless_failed(prefill, anext(tokens))
            while isinstance(token, jobs.Token):
                await session.add(token)
                if data := completion.add(token):
                    await (output.stream(data) if call.stream else output.whole(data))
                token = await anext(tokens, None)

    async def _ask_session(self, member: Member, job: jobs.SessionJob) -> list[int] | None:
        async with self._request(member, "/session", job) as response:
            found = response.status == 200
            return msgspec.json.decode(await response.read(), type=list[int]) if found else None

    def _run(self, member: Member, job: object) -> contextlib.aclosing[AsyncGenerator[jobs.Line]]:
        return contextlib.aclosing(self._read(member, job))

    async def _read(self, member: Member, job: object) -> AsyncGenerator[jobs.Line]:
        with member.busy() if member.role == "prefill" else contextlib.nullcontext():
            async with self._request(member, "/run", job) as response:
                if response.status == 413:
                    reason = f"the prompt is over the limit of {BODY_BYTES} bytes"
                    raise jobs.Refusal(413, "request_too_large", reason)
                if response.status != 200:
                    raise lost(member, f"it answered {response.status} {response.reason}")
                line = None
                async for text in response.content:
                    if text.strip():
                        if isinstance(line := _lines.decode(text), jobs.Refused):
                            member.accepting &= line.status < 500
                            raise ServerRefusal(member, line.status, line.code, line.message)
                        yield line
                if not (isinstance(line, jobs.Sent) or getattr(line, "finish", None)):
                    raise lost(member, "it stopped halfway")


async def _exhaust(lines: AsyncGenerator[jobs.Line]) -> None:
    async for _ in lines:
        pass
