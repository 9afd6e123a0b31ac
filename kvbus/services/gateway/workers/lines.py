"""Calls to a worker: a job that is answered with lines of JSON, and short questions."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncGenerator

import msgspec

from kvbus.services.gateway.attempt import Attempt
from kvbus.services.gateway.calls import invalid
from kvbus.services.gateway.client import Client, Reply
from kvbus.services.gateway.members import Member, ServerRefusal
from kvbus.services.serving import jobs
from kvbus.services.serving.service import BODY_BYTES

Lines = AsyncGenerator[jobs.Line]

_ASK_S = 1.0
_lines: msgspec.json.Decoder[jobs.Line] = msgspec.json.Decoder(jobs.Line)


def of(client: Client, member: Member, attempt: Attempt, job: object) -> contextlib.aclosing[Lines]:
    """They end with the job's last line, or raise."""
    return contextlib.aclosing(_read(client, member, attempt, job))


async def withdraw(client: Client, member: Member, room: int) -> None:
    """Nobody will take its return or migration. If it does not hear that, the room times out."""
    with contextlib.suppress(jobs.Refusal, asyncio.TimeoutError):
        await asyncio.wait_for(
            client.ask(member, "POST", "/withdraw", body=jobs.Withdrawal(room)), _ASK_S
        )


async def need_ok(member: Member, reply: Reply) -> None:
    if reply.status == 413:
        reason = f"the prompt is over the limit of {BODY_BYTES} bytes"
        raise jobs.Refusal(413, "request_too_large", reason)
    if reply.status == 400:
        raise invalid((await reply.read()).decode(errors="replace").strip())
    if reply.status != 200:
        raise member.lost(f"it answered with status {reply.status}")


async def _read(client: Client, member: Member, attempt: Attempt, job: object) -> Lines:
    async with client.post(member, attempt, "/run", job, streams=True) as reply:
        await need_ok(member, reply)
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
