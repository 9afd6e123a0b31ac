"""Sessions on kvbus's own workers, which keep a session's tokens and not its KV.

A turn's prompt is on prefill and its answer on decode, so the gateway carries the history. It
reads that from the workers where the session is open, and writes the new one back before the
client sees the turn's end. So any pair can serve any turn.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterable

from kvbus.services.gateway.members import Member
from kvbus.services.serving.jobs import Refusal, SessionJob, Token

# Gives the session's tokens on one worker, or None if it is not open there.
Ask = Callable[[Member, SessionJob], Awaitable[list[int] | None]]


class Session:
    """One turn's view of a session. With no id the request is in none, and this does nothing.

    Attributes:
        tokens: Its history, to which the turn adds.
    """

    def __init__(self, id: str | None, ask: Ask) -> None:
        self.tokens: list[int] = []
        self._id = id
        self._ask = ask
        self._holders: list[Member] = []

    async def read(self, members: Iterable[Member]) -> list[int] | None:
        if self._id is None:
            return None
        # A worker that missed a turn has a shorter history.
        self.tokens = max(await self._ask_all(list(members), SessionJob(self._id)), key=len)
        return list(self.tokens)

    async def add(self, token: Token) -> None:
        """One token of the answer. A turn that never reaches its last leaves no trace."""
        if self._id is not None:
            self.tokens.append(token.token)
            if token.finish:
                await self._ask_all(self._holders, SessionJob(self._id, self.tokens))

    async def _ask_all(self, members: list[Member], job: SessionJob) -> list[list[int]]:
        asked = (self._ask(member, job) for member in members)
        answers = await asyncio.gather(*asked, return_exceptions=True)
        held = {m: a for m, a in zip(members, answers, strict=True) if isinstance(a, list)}
        if not held:
            for error in answers:
                if isinstance(error, BaseException):
                    raise error
            reason = f"no worker has an open session {self._id!r}"
            raise Refusal(404, "session_not_found", reason, "session_params")
        self._holders = list(held)
        return list(held.values())
