"""A request whose answer may begin on one server and end on another.

The engine runs it in *legs*. In a later leg the earlier tokens are a part of the prompt, so the
engine needs only their KV. The API server still sees the client's own request: its detokenizer and
its route are given the earlier tokens first, and what they write of those that the client has is
dropped. So stop strings, parsers and usage come out as if nothing had happened.

The gateway gets three kinds of note:

    {"cached": 64, "stored": 32}         the first token is here, with these figures for `usage`
    [17, 4]                              the events before this note are of these tokens
    {..., "unshown": [], "ticket": {}}   it has stopped, and this room has its KV

After the last, the gateway hangs up if another server has taken the request. If it says no, or
nothing, the next leg runs here.
"""

from __future__ import annotations

import asyncio
import contextlib
import copy
from collections.abc import AsyncGenerator, Callable
from contextvars import ContextVar
from typing import Any

from vllm.exceptions import GenerationError
from vllm.sampling_params import RequestOutputKind

from kvbus.integrations.vllm.agent import wishes
from kvbus.integrations.vllm.agent.channel import Channel
from kvbus.integrations.vllm.loans import LEASE_S

Outputs = AsyncGenerator[Any]
# The passage whose leg vLLM is adding just now, in this task.
starting: ContextVar[Passage | None] = ContextVar("kvbus_starting", default=None)

_STEPS_AT_ONCE = 32  # of a replay, before other requests get the event loop


class Passage:
    """`generate` is vLLM's, with all of its arguments but the prompt and the parameters.

    Attributes:
        engine_id: The engine's id for the present leg.
        answering: That leg has given a token.
        stopping: The latest call that asked the cores to stop it.
        ticket: From that call on, until it stays: the parameters with which another loads its KV.
        stay: Set it, and the next leg runs here.
        refusals: How often it has stayed in this drain.
        aborted: An operator has ended it, so no gateway must resume it.
    """

    def __init__(
        self,
        generate: Callable[[Any, Any], Outputs],
        channel: Channel,
        prompt: dict[str, Any],
        params: Any,
        wish: wishes.Wish,
        *,
        has_parser: bool,
    ) -> None:
        self.engine_id: str | None = None
        self.answering = False
        self.stopping: asyncio.Future[None] | None = None
        self.ticket: dict[str, Any] | None = None
        self.stay = asyncio.Event()
        self.refusals = 0
        self.has_stayed = self.aborted = False
        self.room = int(wish.room, 16) if wish.room else None
        self._generate = generate
        self._channel = channel
        self._prompt, self._params = prompt, params
        self._streams = params.output_kind == RequestOutputKind.DELTA
        self._shown = [token for step in wish.shown for token in step]
        self._unshown = wish.unshown
        # What the route has yet to see of `_shown`. A parser's output depends on the steps.
        self._unseen = wish.shown if has_parser or not wish.shown else [list(self._shown)]
        self._cached, self._stored = wish.cached, wish.stored
        self._prefills_cached: int | None = None
        self._owes_greeting = self._streams or bool(self._shown or self._unshown)
        self._state: Any = None
        self._replayed: list[Any] = []  # an output for each step of `_unseen`, and for `_unshown`

    async def run(self, transfer: dict[str, Any] | None) -> Outputs:
        if transfer and type(count := transfer.pop("remote_prefill_cached_tokens", None)) is int:
            self._prefills_cached = count
        while True:
            async with contextlib.aclosing(self._leg(transfer)) as outputs:
                async for output in outputs:
                    yield output
            if not (self.ticket and self.engine_id):  # a stop string may have beaten the ticket
                return
            await self._note_facts(unshown=self._unshown, ticket=self.ticket)
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self.stay.wait(), LEASE_S)
            self._raise_if_aborted()
            self.stay.clear()
            self.has_stayed, self.refusals = True, self.refusals + 1
            self.ticket = self.engine_id = transfer = None

    def adopt(self, processor: Any, add_request: Callable[[Any], None], request: Any) -> None:
        """In place of the output processor's `add_request`. The engine gets `request` as it is."""
        self.engine_id = request.request_id
        if not (answered := len(self._shown) + len(self._unshown)):
            add_request(request)
            return
        own = copy.copy(request)
        own.prompt_token_ids = request.prompt_token_ids[:-answered]
        own.sampling_params = params = copy.copy(request.sampling_params)
        params.max_tokens, params.min_tokens = params.max_tokens + answered, self._params.min_tokens
        add_request(own)
        self._state = processor.request_states[request.request_id]
        # Or vLLM's metrics would take the answer for cached prompt, and count below zero.
        self._state.remote_prefill_cached_tokens = len(own.prompt_token_ids) - 1
        self._replayed = _feed(self._state, [*(self._unseen or [self._shown]), self._unshown])
        if not self._streams:  # for one output, which says that it has arrived
            self._state.output_kind = RequestOutputKind.CUMULATIVE

    async def _leg(self, transfer: dict[str, Any] | None) -> Outputs:
        """It ends when the request is over, which clears `engine_id`, or has been stopped."""
        answer, self.answering = self._shown + self._unshown, False
        params = wishes.with_transfer(self._params, transfer, len(answer))
        starting.set(self)
        outputs = self._generate(wishes.with_answer(self._prompt, answer), params)
        async with contextlib.aclosing(outputs):
            async for output in outputs:
                [completion] = output.outputs
                self._raise_if_aborted()
                self._count_cached(output)
                if completion.finish_reason == "abort" and await self._was_stopped():
                    new = completion.token_ids[0 if self._streams else len(answer) :]
                    self._unshown = [*self._unshown, *new]
                    return
                if not self.answering and completion.finish_reason not in ("abort", "error"):
                    async for earlier in self._catch_up():
                        yield earlier
                if output.finished:
                    self.engine_id = None
                    self._channel.hold()  # so that the end comes whole, or not at all
                    yield output
                elif self._streams:
                    self._channel.hold()
                    yield output
                    await self._note_shown(completion.token_ids)

    async def _catch_up(self) -> Outputs:
        """At a leg's first token. A route has written an output when it asks for the next."""
        self.answering = True
        if self._owes_greeting:
            self._owes_greeting = False
            await self._note_facts()
        if self._state:
            self._state.output_kind = self._params.output_kind
        replayed, self._replayed = self._replayed, []
        if not self._streams:
            return
        for output in replayed:
            self._count_cached(output)
        for number, output in enumerate(replayed[: len(self._unseen)], 1):
            self._channel.hold()
            yield output
            self._channel.drop()
            if number % _STEPS_AT_ONCE == 0:
                await asyncio.sleep(0)
        self._unseen = []
        if unshown := self._unshown:
            self._channel.hold()
            yield replayed[-1]
            self._unshown = []
            await self._note_shown(unshown)

    def _raise_if_aborted(self) -> None:
        if self.aborted:
            raise GenerationError("an operator aborted the request")

    async def _note_facts(self, **more: object) -> None:
        await self._channel.note({"cached": self._cached, "stored": self._stored, **more})

    async def _note_shown(self, tokens: list[int]) -> None:
        self._shown += tokens
        await self._channel.note(tokens)

    async def _was_stopped(self) -> bool:
        """The core ends the request before it answers the call that stopped it."""
        if self.stopping:
            await asyncio.shield(self.stopping)
        return self.ticket is not None

    def _count_cached(self, output: Any) -> None:
        """The prompt's tokens that neither prefill nor the first decode computed."""
        if self._cached is None:
            own = output.num_cached_tokens or 0
            self._cached = own if self._prefills_cached is None else min(own, self._prefills_cached)
            self._stored = output.num_cache_creation_tokens
        output.num_cached_tokens, output.num_cache_creation_tokens = self._cached, self._stored


def _feed(state: Any, steps: list[list[int]]) -> list[Any]:
    """Passes tokens through a request's detokenizer, and gives an output for each step with any."""
    interval, state.stream_interval, outputs = state.stream_interval, 1, []
    for tokens in filter(None, steps):
        state.detokenizer.update(tokens, False)
        outputs.append(state.make_request_output(list(tokens), None, None, None))
        state.sent_tokens_offset += len(tokens)
    state.stream_interval = interval
    return outputs
