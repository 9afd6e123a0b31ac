"""Hooks a `Stream` into each completion or chat whose body asks for marks. Others go untouched."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import sglang
from sglang.srt.entrypoints.openai.serving_chat import OpenAIServingChat
from sglang.srt.entrypoints.openai.serving_completions import OpenAIServingCompletion
from sglang.srt.runtime_context import get_serving

from kvbus.integrations.sglang.agent import marks
from kvbus.integrations.sglang.agent.stream import Context, Stream

_IN_SCOPE = "kvbus.stream"


class Streams:
    """One for a front end. `manager` is SGLang's TokenizerManager, which must have a tokenizer."""

    def __init__(self, manager: Any, think_end_ids: list[int]) -> None:
        self._manager = manager
        self._context = Context(manager, _parsers(), frozenset(think_end_ids), self._is_leaving)
        self._moves = 0
        self._tokenizing: dict[int, Stream] = {}  # by the id of SGLang's request
        for layer in (OpenAIServingChat, OpenAIServingCompletion):
            _around(layer, "handle_request", self._handle)
        _around(manager, "generate_request", self._generate)
        _around(manager, "_tokenize_one_request", self._tokenize)

    @contextlib.contextmanager
    def leaving(self) -> Iterator[None]:
        """During the block, each mark asks the gateway to go on elsewhere."""
        self._moves += 1
        try:
            yield
        finally:
            self._moves -= 1

    def _is_leaving(self) -> bool:
        return bool(self._moves or self._manager.gracefully_exit)

    async def _handle(self, handle: Callable[..., Any], layer: Any, request: Any, raw: Any) -> Any:
        try:
            given = None if raw is None else marks.given_in(await raw.body())
        except ValueError as error:
            return layer.create_error_response(str(error))
        if given is None:
            return await handle(layer, request, raw)
        stream = raw.scope[_IN_SCOPE] = Stream(self._context, given, bool(request.stream))
        response = await handle(layer, request, raw)
        if stream.is_marked and hasattr(response, "body_iterator"):
            response.body_iterator = stream.body(response.body_iterator)
        return response

    def _generate(self, generate: Callable[..., Any], obj: Any, request: Any = None) -> Any:
        stream = getattr(request, "scope", {}).pop(_IN_SCOPE, None)
        if stream is None:
            return generate(obj, request)

        async def live() -> Any:
            self._tokenizing[id(obj)] = stream
            try:
                async with contextlib.aclosing(generate(obj, request)) as outputs:
                    async for output in outputs:
                        yield output
            finally:
                self._tokenizing.pop(id(obj), None)

        return stream.outputs(live())

    async def _tokenize(self, tokenize: Callable[..., Any], obj: Any) -> Any:
        """A batch, or several samples, is tokenized as copies, and so stays unmarked."""
        tokenized = await tokenize(obj)
        if stream := self._tokenizing.pop(id(obj), None):
            stream.prepare(tokenized)
        return tokenized


def _around(owner: Any, method: str, hook: Callable[..., Any]) -> None:
    original = getattr(owner, method)

    @functools.wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    setattr(owner, method, hooked)


def _parsers() -> str:
    """With no parser, all text is passed on at once, so any release can go on."""
    serving = get_serving()
    names = [name for name in (serving.reasoning_parser, serving.tool_call_parser) if name]
    return f"SGLang {sglang.__version__}'s parsers {', '.join(names)}" if names else "no parser"
