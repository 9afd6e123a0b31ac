"""Sessions on kvbus's own workers, each of which keeps a session's tokens, and perhaps its KV.

A turn's prompt is on prefill and its answer on decode, so the gateway carries the history. It
reads that from the workers where the session is open, and writes the new one back before the
client sees the turn's end. So any pair can serve any turn.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from kvbus.services.gateway.attempt import Attempt
from kvbus.services.gateway.client import Client
from kvbus.services.gateway.members import Member, ServerRefusal
from kvbus.services.serving.jobs import HELD_HEADER, Refusal, SessionJob


class _Kept(NamedTuple):
    """A session on one worker: its tokens, and for how many of them the KV is there."""

    tokens: list[int]
    held: int


class Session:
    """One turn's view of a session. With no id the request is in none, and this does nothing.

    Attributes:
        tokens: Its history, to which the turn adds its prompt.
        held: For the URL of each worker where it is open, how many tokens' KV that one keeps.
    """

    def __init__(self, id: str | None) -> None:
        self.tokens: list[int] = []
        self.held: dict[str, int] = {}
        self._id = id
        self._open_on: list[Member] = []

    async def read(
        self, members: Iterable[Member], client: Client, attempt: Attempt
    ) -> list[int] | None:
        if self._id is None:
            return None
        self._open_on = list(members)
        kept = await self._ask_all(SessionJob(self._id), client, attempt)
        # A worker that missed a turn has a shorter history.
        self.tokens = max((each.tokens for each in kept), key=len)
        return list(self.tokens)

    async def write(self, answer: list[int], client: Client, attempt: Attempt) -> None:
        """A turn that never reaches its last token leaves no trace.

        One that has moved may outlive its session's workers, and is an answer all the same.
        """
        if self._id is not None:
            with contextlib.suppress(ServerRefusal):
                await self._ask_all(SessionJob(self._id, self.tokens + answer), client, attempt)

    async def _ask_all(self, job: SessionJob, client: Client, attempt: Attempt) -> list[_Kept]:
        async def ask(member: Member) -> _Kept | None:
            async with client.post(member, attempt, "/session", job) as reply:
                if reply.status != 200:
                    return None
                tokens = msgspec.json.decode(await reply.read(), type=list[int])
                return _Kept(tokens, int(reply.headers.get(HELD_HEADER, 0)))

        members = self._open_on
        answers = await asyncio.gather(*map(ask, members), return_exceptions=True)
        kept = {m: a for m, a in zip(members, answers, strict=True) if isinstance(a, _Kept)}
        if not kept:
            for error in answers:
                if isinstance(error, BaseException):
                    raise error
            reason = f"no worker has an open session {self._id!r}"
            raise Refusal(404, "session_not_found", reason, "session_params")
        self._open_on, self.held = list(kept), {m.url: each.held for m, each in kept.items()}
        return list(kept.values())
