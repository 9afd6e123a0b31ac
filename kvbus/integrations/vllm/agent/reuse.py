"""Carries out the gateway's wishes in a `kv_both` server's API process.

Every route of vLLM's renders its prompt and then calls the engine's `generate`. So that call is
wrapped, and a request with no wish goes straight through.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import math
import threading
import time
from collections.abc import Collection, Iterator
from typing import Any

from vllm.outputs import CompletionOutput, RequestOutput

from kvbus import KVBusError
from kvbus.integrations.vllm.agent import channel, passage, wishes
from kvbus.integrations.vllm.agent.calls import Cores
from kvbus.integrations.vllm.agent.moves import Moves
from kvbus.integrations.vllm.agent.passage import Outputs, Passage
from kvbus.integrations.vllm.features import MIGRATION

_LEAVING_S = 10.0


class Reuse:
    """`state` is that of vLLM's app, and `features` what the server announces."""

    def __init__(self, state: Any, features: Collection[str]) -> None:
        self._state = state
        self._features = features
        self._engine = engine = state.engine_client
        self._cores = Cores(engine)
        self._generate, self._shutdown = engine.generate, engine.shutdown
        self._check_admission = engine.check_admission
        self._processor = engine.output_processor
        self._add_request = self._processor.add_request
        self._loop, self._thread = asyncio.get_running_loop(), threading.current_thread()
        chat = getattr(state, "openai_serving_chat", None)
        self._chat_has_parser = getattr(chat, "parser_cls", True) is not None
        self.moves = Moves(self._cores)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        engine = self._engine
        engine.generate, self._processor.add_request = self._generate_as_wished, self._add_or_adopt
        engine.check_admission = self._admit_what_stays
        if MIGRATION in self._features:
            engine.shutdown = self._move_and_shut_down
        try:
            yield
        finally:
            engine.shutdown = self._shutdown

    def _generate_as_wished(
        self, prompt: Any, sampling_params: Any, request_id: str, **options: Any
    ) -> Outputs:
        transfer = (sampling_params.extra_args or {}).get("kv_transfer_params")
        if isinstance(transfer, dict) and wishes.KEY in transfer:
            return self._follow(prompt, sampling_params, request_id, options, transfer)
        outputs: Outputs = self._generate(prompt, sampling_params, request_id, **options)
        return outputs

    async def _follow(
        self,
        prompt: Any,
        params: Any,
        request_id: str,
        options: dict[str, Any],
        transfer: dict[str, Any],
    ) -> Outputs:
        wish, transfer = wishes.take(transfer)
        generate = functools.partial(self._generate, request_id=request_id, **options)
        if wish.offer:
            yield await self._offer(prompt, request_id, options.get("lora_request"), wish.offer)
            return
        way, why = channel.current.get(), wishes.why_unmovable(prompt, params)
        if not why and (way is None or way.taken):
            why = "it has several prompts, or this route's answers can't move"
        if why and wish.answer:
            raise wishes.refusal(why)
        with contextlib.ExitStack() as stack:
            if why or way is None or transfer.get("do_remote_decode"):
                whole_prompt = wishes.with_answer(prompt, wish.answer)
                outputs = generate(whole_prompt, wishes.with_transfer(params, transfer))
            else:
                way.taken = True
                has_parser = self._chat_has_parser and way.path != "/v1/completions"
                its = Passage(generate, way, prompt, params, wish, has_parser=has_parser)
                stack.enter_context(self.moves.tracking(its))
                outputs = its.run(transfer)
            async with contextlib.aclosing(outputs):
                async for output in outputs:
                    yield output

    async def _offer(self, prompt: Any, request_id: str, lora: Any, room: str) -> Any:
        """An empty answer, whose `kv_transfer_params` are the return's if there is one."""
        tokens, ticket = [0], None
        if wishes.is_text(prompt):
            tokens = [*map(int, prompt["prompt_token_ids"])]
            asked, best = (tokens, lora, prompt.get("cache_salt")), None
            try:
                if self._engine.vllm_config.parallel_config.data_parallel_size > 1:
                    _, best = max(await self._cores.call("held", asked))
                tickets = await self._cores.call("offer", int(room, 16), asked, best)
            except KVBusError as error:
                raise wishes.refusal(str(error)) from None
            ticket = next(filter(None, tickets), None)
        nothing = CompletionOutput(0, "", [], None, [], finish_reason="length")
        facts = {"num_cached_tokens": 0, "kv_transfer_params": ticket}
        return RequestOutput(request_id, None, tokens, None, [nothing], True, **facts)

    def _admit_what_stays(self, *args: Any, **kwargs: Any) -> None:
        """The queue's limits are for new requests, and one that could not move is none."""
        if not ((its := passage.starting.get()) and its.has_stayed):
            self._check_admission(*args, **kwargs)

    def _add_or_adopt(self, request: Any, *args: Any, **kwargs: Any) -> None:
        def add_request(own: Any) -> None:
            self._add_request(own, *args, **kwargs)

        if its := passage.starting.get():
            passage.starting.set(None)
            its.adopt(self._processor, add_request, request)
        else:
            add_request(request)

    def _move_and_shut_down(self, timeout: float | None = None) -> None:
        """After SIGTERM, vLLM calls this on a thread. From then on its cores answer no call."""
        if threading.current_thread() != self._thread:
            self._state.draining = True  # so gateways send no more; vLLM 0.32 has no such flag
            began_at, seconds = time.monotonic(), min(timeout or _LEAVING_S, _LEAVING_S)
            leaving = asyncio.run_coroutine_threadsafe(self.moves.leave(seconds), self._loop)
            with contextlib.suppress(Exception):  # whatever happens, it must shut down
                leaving.result(seconds + 1)
            if timeout:
                timeout = max(1, math.ceil(timeout - (time.monotonic() - began_at)))
        self._shutdown(timeout=timeout)
