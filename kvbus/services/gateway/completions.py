"""OpenAI's completion requests into jobs for kvbus's workers, and their tokens into responses."""

from __future__ import annotations

import secrets
import time
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from kvbus.errors import hint
from kvbus.services.gateway.calls import DONE, Call, event, invalid
from kvbus.services.serving.jobs import Positive, PrefillJob, Sampling, Token, Turn

_DEFAULT_COMPLETION_TOKENS = 16

# Fields that the workers don't implement, with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "logprobs": (),
    "top_logprobs": (0,),
    "logit_bias": ({},),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "response_format": ({"type": "text"},),
}
_IGNORED = {"model", "stream", "user", "metadata", "store", "service_tier", "parallel_tool_calls"}

_Stop = Annotated[str, Meta(min_length=1, max_length=1024)]


class _StreamOptions(msgspec.Struct):
    """OpenAI's `stream_options`."""

    include_usage: bool | None = None


class _SessionParams(msgspec.Struct, forbid_unknown_fields=True):
    """SGLang's `session_params`, of which the workers take only the id."""

    id: Annotated[str, Meta(max_length=1024)]


class _Text(msgspec.Struct):
    """A text part of a chat message's content."""

    type: Literal["text"]
    text: str


class _Message(msgspec.Struct):
    """One message of a chat request."""

    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Text]

    def turn(self) -> Turn:
        role, content = "system" if self.role == "developer" else self.role, self.content
        return Turn(role, content if isinstance(content, str) else "".join(p.text for p in content))


class _Request(msgspec.Struct, kw_only=True):
    """The fields that completion and chat requests share."""

    max_tokens: Positive | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] = 1.0
    top_p: Annotated[float, Meta(ge=0, le=1)] = 1.0
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=16)] = []
    stream_options: _StreamOptions | None = None
    session_params: _SessionParams | None = None


class _Completion(_Request, kw_only=True):
    """The body of a request to /v1/completions."""

    prompt: str | list[int | str | list[int]]


class _Chat(_Request, kw_only=True):
    """The body of a request to /v1/chat/completions."""

    messages: Annotated[list[_Message], Meta(min_length=1)]
    max_completion_tokens: Positive | None = None


class Completion:
    """One attempt at a request: its prefill job, and its tokens as OpenAI's response."""

    def __init__(self, call: Call, room: int) -> None:
        request = _parse(call)
        seed = secrets.randbits(64) if request.seed is None else request.seed % (1 << 64)
        sampling = Sampling(request.temperature, request.top_p, seed)
        if isinstance(request, _Chat):
            turns = tuple(message.turn() for message in request.messages)
            limit = request.max_completion_tokens or request.max_tokens
            self.job = PrefillJob(room, "", turns, limit, sampling)
        else:
            limit = request.max_tokens or _DEFAULT_COMPLETION_TOKENS
            self.job = PrefillJob(room, _one_prompt(request.prompt), (), limit, sampling)
        self.stop = (request.stop,) if isinstance(request.stop, str) else tuple(request.stop)
        self.session = request.session_params.id if request.session_params else None
        self.prompt_tokens = 0
        self._call = call
        self._streams_usage = request.stream_options and request.stream_options.include_usage
        self._created = int(time.time())
        self._texts: list[str] = []

    def add(self, token: Token) -> bytes:
        """What to send for it: events if the client streams, or with the last token the body."""
        self._texts.append(token.text)
        if not self._call.stream:
            if not token.finish:
                return b""
            choice = self._choice("message", "".join(self._texts), token.finish)
            return msgspec.json.encode(self._body([choice]) | self._usage())
        events = b""
        if token.text or token.finish or len(self._texts) == 1:
            events += event(self._body([self._choice("delta", token.text, token.finish)]))
        if token.finish and self._streams_usage:
            events += event(self._body([]) | self._usage())
        return events + DONE if token.finish else events

    def _choice(self, key: str, text: str, finish: str | None) -> dict[str, Any]:
        said: dict[str, Any] = {"text": text}
        if self._call.chat:
            role = {"role": "assistant"} if key == "message" or len(self._texts) == 1 else {}
            said = {key: {**role, "content": text}}
        return {"index": 0, **said, "logprobs": None, "finish_reason": finish}

    def _body(self, choices: list[dict[str, Any]]) -> dict[str, Any]:
        prefix, kind = "cmpl", "text_completion"
        if self._call.chat:
            prefix, kind = "chatcmpl", "chat.completion" + ".chunk" * self._call.stream
        return {
            "id": f"{prefix}-{self.job.room}",
            "object": kind,
            "created": self._created,
            "model": self._call.model,
            "choices": choices,
        }

    def _usage(self) -> dict[str, Any]:
        counts = {"prompt_tokens": self.prompt_tokens, "completion_tokens": len(self._texts)}
        return {"usage": {**counts, "total_tokens": sum(counts.values())}}


def _parse(call: Call) -> _Chat | _Completion:
    kind: type[_Chat | _Completion] = _Chat if call.chat else _Completion
    known = {*kind.__struct_fields__, *_IGNORED}
    given = {name: value for name, value in call.body.items() if value is not None}
    for name, value in given.items():
        if name in _UNSUPPORTED:
            if value is not False and value not in _UNSUPPORTED[name]:
                raise invalid(f"these workers don't support `{name}`", name)
        elif name not in known:
            raise invalid(f"unknown field {name[:100]!r}{hint(name[:100], known)}", name[:100])
    try:
        return msgspec.convert(given, kind)
    except msgspec.ValidationError as error:
        raise invalid(error) from None


def _one_prompt(prompt: str | list[Any]) -> str | list[int]:
    if isinstance(prompt, str) or all(isinstance(item, int) for item in prompt):
        return prompt
    if len(prompt) > 1:
        raise invalid("these workers take one `prompt` a request", "prompt")
    return _one_prompt(prompt[0])
