"""The two halves of a request. An engine's own integration has this shape."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any, ClassVar, Literal

import kvbus
from kvbus.apps.workers.model import Model, load, store
from kvbus.layout.moves import Pages


class _Worker:
    ROLE: ClassVar[Literal["prefill", "decode"]]

    def __init__(
        self, name: str, model: str, page_size: int, pool_tokens: int, options: dict[str, Any]
    ) -> None:
        self.model = Model(model)
        self.pool = kvbus.KVPool.allocate(
            self.model.layout(page_size),
            pages=kvbus.page_count(pool_tokens, page_size),
            aux_bytes=kvbus.FirstToken.nbytes(),
        )
        self.pages = kvbus.PageAllocator(self.pool.pages)
        self.slots = kvbus.AuxSlots(self.pool)
        self.manager = kvbus.KVManager(self.ROLE, name, self.pool, **options)

    def close(self) -> None:
        self.manager.close(0)

    @contextlib.contextmanager
    def _memory_for(
        self, handle: kvbus.KVSender | kvbus.KVReceiver, num_tokens: int
    ) -> Iterator[tuple[Pages, int]]:
        """Pages and an aux slot, which are freed only once the room is final."""
        page_size = self.pool.layout.page_size
        pages = self.pages.allocate(kvbus.page_count(num_tokens, page_size))
        if pages is None:
            reason = (
                f"the prompt has {num_tokens} tokens, "
                f"and the {self.ROLE} pool holds {self.pool.pages * page_size}"
            )
            handle.abort(reason)
            raise kvbus.UsageError(reason)
        slot = self.slots.allocate()
        assert slot is not None, "one request at a time can't use up the slots"
        try:
            yield pages, slot
        finally:
            handle.clear()
            handle.wait()
            self.pages.free(pages)
            self.slots.free(slot)


class PrefillWorker(_Worker):
    ROLE = "prefill"

    def encode(self, prompt: str, max_tokens: int) -> list[int]:
        tokens, context = self.model.encode(prompt), self.model.context_tokens
        if not tokens:
            raise kvbus.UsageError("the prompt has no tokens")
        if len(tokens) > (held := self.pool.pages * self.pool.layout.page_size):
            raise kvbus.UsageError(
                f"the prompt has {len(tokens)} tokens, and the pool holds {held}"
            )
        if context and len(tokens) + max_tokens > context:
            raise kvbus.UsageError(
                f"the prompt's {len(tokens)} tokens and an answer of {max_tokens} "
                f"don't fit in the model's context of {context}"
            )
        return tokens

    def prefill(self, room: int, tokens: list[int]) -> dict[str, Any]:
        """Compute the prompt's cache and hand it off. Returns the hand-off's figures."""
        sender = self.manager.sender(room)
        with self._memory_for(sender, len(tokens)) as (pages, slot):
            sender.init(len(tokens), aux_index=slot)
            first, cache = self.model.step(tokens, None)
            store(cache, self.pool, pages, len(tokens))
            self.slots.write(slot, kvbus.FirstToken(room=room, output_id=first))
            started = time.perf_counter()
            sender.send(pages)
            if sender.wait() is not kvbus.KVPoll.Success:
                sender.failure_exception()
            return {**asdict(sender.stats), "handoff_s": time.perf_counter() - started}

    def reference(self, tokens: list[int], max_tokens: int) -> list[int]:
        return self.model.generate(tokens, max_tokens)


class DecodeWorker(_Worker):
    ROLE = "decode"

    def decode(
        self, prefill: str, room: int, num_tokens: int, max_tokens: int
    ) -> Iterator[tuple[int, str]]:
        """Yield each token of the answer with its text. Of the prompt it knows only the length."""
        receiver = self.manager.receiver(prefill, room)
        with self._memory_for(receiver, num_tokens) as (pages, slot):
            receiver.init(pages, num_tokens, aux_index=slot)
            if receiver.wait() is not kvbus.KVPoll.Success:
                receiver.failure_exception()
            answer = [self.slots.read(slot, room).output_id]
            cache = load(self.pool, pages, num_tokens)

        shown = ""
        while True:
            last = answer[-1] in self.model.stop_tokens or len(answer) == max_tokens
            text = self.model.tokenizer.decode(answer, skip_special_tokens=True)
            if not last:
                text = text.rstrip("\N{REPLACEMENT CHARACTER}")  # half a character: wait for more
            yield answer[-1], text[len(shown) :]
            if last:
                return
            shown = text
            token, cache = self.model.step(answer[-1:], cache)
            answer.append(token)
