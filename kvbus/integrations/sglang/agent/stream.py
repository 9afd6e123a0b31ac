"""One request's stream, which is marked as it goes, and may go on from another server's marks.

It stands between the engine and SGLang's OpenAI layer, which turns outputs into events. The engine
gets the answer so far as more prompt. The OpenAI layer gets the earlier outputs again, step by
step, and its events for those are dropped. So its parsers of reasoning and tool calls are in the
state that they had, and it counts usage as for one answer.
"""

from __future__ import annotations

import asyncio
import contextlib
from array import array
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

from kvbus.integrations.sglang.agent import resumable
from kvbus.integrations.sglang.agent.marks import OPENING, Head, Mark, Step

Output = dict[str, Any]

# SGLang decodes an answer's text behind so many of the prompt's last tokens.
_PROMPT_TAIL = 5
_ERROR = 'data: {"error"'


@dataclass(frozen=True)
class Context:
    """What a server's streams share. `manager` is SGLang's TokenizerManager."""

    manager: Any
    parsers: str
    think_end_ids: Collection[int]
    is_leaving: Callable[[], bool]


class Stream:
    """`marks` are those of the answer so far, and are empty for a new request.

    Prefill's request is not `streamed`, and only has its prompt made longer.
    """

    def __init__(self, context: Context, marks: list[Mark], streamed: bool) -> None:
        self._context = context
        self._head = marks[0].head if marks else None
        self._earlier = [step for mark in marks for step in mark.steps]
        self._tokens = [token for step in self._earlier for token in step.tokens]
        self._answered = len(self._tokens)
        self._reasoned = self._earlier[-1].reasoning_tokens if self._earlier else 0
        self._incremental: bool = context.manager.incremental_streaming_output
        self._earlier_text = "".join(step.text for step in self._earlier)
        self._characters = 0  # of this server's own text, unless its outputs are incremental
        self.is_marked = streamed and bool(marks)  # for a new request, `prepare` decides
        self._prepared = False
        self._replaying = False
        self._events: list[bytes] = []  # since the last mark, as are the steps
        self._steps: list[Step] = []
        self._pieces: asyncio.Queue[bytes] = asyncio.Queue(1)

    # ---- Toward the engine ----

    def prepare(self, tokenized: Any) -> None:
        """Make the answer so far part of the prompt. SGLang reports a ValueError as a 400."""
        manager, obstacle = self._context.manager, resumable.obstacle(tokenized)
        if self._head is None:
            self.is_marked = tokenized.stream and obstacle is None
            return
        sampling, ids = tokenized.sampling_params, array("q", tokenized.input_ids or ())
        if obstacle:
            raise ValueError(f"an answer with {obstacle} can't be resumed")
        if tokenized.stream and self._head.parsers != self._context.parsers:
            raise ValueError(
                f"the answer began with {self._head.parsers}, and this server has "
                f"{self._context.parsers}"
            )
        if max(self._tokens, default=0) >= manager.model_config.vocab_size:
            raise ValueError("the answer so far has a token that is not in the vocabulary")
        left = None if sampling.max_new_tokens is None else sampling.max_new_tokens - self._answered
        spent = left is not None and left < 1
        if spent or len(ids) + self._answered >= manager.max_req_input_len:
            raise ValueError(f"after {self._answered} tokens, the answer is too long to be resumed")
        tokenized.input_ids = ids + array("q", self._tokens)
        tokenized.require_reasoning = self._is_reasoning
        sampling.max_new_tokens = left
        sampling.min_new_tokens = max(0, sampling.min_new_tokens - self._answered)
        self._prepared = True

    @property
    def _is_reasoning(self) -> bool:
        """Whether the answer so far is all reasoning, which SGLang counts up to its end token."""
        return self._reasoned == self._answered

    # ---- Toward the OpenAI layer ----

    async def outputs(self, live: AsyncGenerator[Output]) -> AsyncGenerator[Output]:
        """When the layer asks for an output, it has given all its events for the one before.

        The engine starts only after the replay. Its first steps would otherwise pile up into one,
        and some of SGLang's parsers lose text from a long step.
        """
        async with contextlib.aclosing(live):
            if self._head and self.is_marked:
                self._replaying = True
                for again in self._again(self._head):
                    yield again
                    await asyncio.sleep(0)
                self._replaying = False
            async for output in live:
                if self._answered and not self._prepared:
                    raise ValueError("only a request for one sequence can be resumed")
                whole = self._as_one_answer(output) if self.is_marked else output
                yield whole
                meta = whole["meta_info"]
                if self.is_marked and not meta["finish_reason"] and self._may_be_cut():
                    await self._mark(meta)

    def _again(self, head: Head) -> Iterator[Output]:
        text, count = "", 0
        ids: list[int] = []
        for step in self._earlier:
            if self._incremental:
                text, ids = "", []
            text, count = text + step.text, count + len(step.tokens)
            ids += step.tokens
            meta = _meta(head, count, step.reasoning_tokens) | {"finish_reason": None}
            yield {"text": text, "output_ids": ids, "meta_info": meta}

    def _as_one_answer(self, output: Output) -> Output:
        """Notes the step, and gives the output as if this server had made the whole answer."""
        meta, text, ids = output["meta_info"], output["text"], output["output_ids"]
        count, output = meta.get("completion_tokens", 0), dict(output)
        if not self._incremental:  # and then the list may have grown ahead of the text
            output |= {"text": self._earlier_text + text, "output_ids": self._tokens}
            ids = ids[len(self._tokens) - self._answered : count]
            text, self._characters = text[self._characters :], len(text)
        if self._head and self._answered:
            reasoning = meta.get("reasoning_tokens", 0) if self._is_reasoning else 0
            meta = meta | _meta(self._head, self._answered + count, self._reasoned + reasoning)
            if "prompt_token_ids" in output:
                output["prompt_token_ids"] = output["prompt_token_ids"][: -self._answered]
        self._tokens += ids
        self._steps.append(Step(ids, text, meta.get("reasoning_tokens", 0)))
        return output | {"meta_info": meta}

    def _may_be_cut(self) -> bool:
        """Not inside a character, nor where the next server could miss the end of the reasoning."""
        tail = self._tokens[-_PROMPT_TAIL:]
        text = self._context.manager.tokenizer.decode(tail, skip_special_tokens=True)
        whole = not text.endswith("\N{REPLACEMENT CHARACTER}")
        return bool(tail) and whole and tail[-1] not in self._context.think_end_ids

    async def _mark(self, meta: Output) -> None:
        mark = Mark(self._steps)
        if self._head is None:
            counts = meta["prompt_tokens"], meta["cached_tokens"]
            self._head = mark.head = Head(meta["id"], *counts, self._context.parsers)
        piece = b"".join([*self._events, mark.comment(leaving=self._context.is_leaving())])
        self._events, self._steps = [], []
        await self._pieces.put(piece)

    # ---- Toward the gateway ----

    async def body(self, events: AsyncGenerator[str]) -> AsyncIterator[bytes]:
        """The layer's events, with the marks. A task reads them, or a mark would come late."""
        reading = asyncio.ensure_future(self._read(events))
        try:
            opening = OPENING
            while piece := await self._pieces.get():
                yield opening + piece
                opening = b""
            await reading
        finally:
            reading.cancel()

    async def _read(self, events: AsyncGenerator[str]) -> None:
        try:
            async with contextlib.aclosing(events):
                async for event in events:
                    # The layer may refuse a step that it is given again, and end the stream.
                    if not self._replaying or event.startswith(_ERROR):
                        self._events.append(event.encode())
            await self._pieces.put(b"".join(self._events))
        except Exception:
            await self._pieces.put(b"")
            raise
        await self._pieces.put(b"")


def _meta(head: Head, completion_tokens: int, reasoning_tokens: int) -> Output:
    return {
        "id": head.id,
        "prompt_tokens": head.prompt_tokens,
        "cached_tokens": head.cached_tokens,
        "completion_tokens": completion_tokens,
        "reasoning_tokens": reasoning_tokens,
    }
