"""OpenAI's completion requests into jobs for kvbus's workers, and their tokens into responses."""

from __future__ import annotations

import secrets
import time
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from kvbus.errors import hint
from kvbus.services.gateway.calls import Call, invalid
from kvbus.services.gateway.output import event
from kvbus.services.gateway.routes import CHAT, DONE
from kvbus.services.serving.jobs import (
    Accepted,
    Positive,
    PrefillJob,
    Refusal,
    Sampling,
    Token,
    Turn,
)

_DEFAULT_COMPLETION_TOKENS = 16

# Fields that the workers don't implement, with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "logit_bias": ({},),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "functions": ([],),
    "modalities": (["text"],),
    # SGLang's and vLLM's own.
    "top_k": (0, -1),
    "min_p": (0,),
    "min_tokens": (0,),
    "repetition_penalty": (1,),
    "length_penalty": (1,),
    "priority": (0,),
    "stop_token_ids": ([],),
    "bad_words": ([],),
    "chat_template_kwargs": ({},),
    "use_beam_search": (False,),
    "include_stop_str_in_output": (False,),
    "no_stop_trim": (False,),
    "continue_final_message": (False,),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "skip_special_tokens": (True,),
    "spaces_between_special_tokens": (True,),
    "add_generation_prompt": (True,),
}
# `n` has been split into calls, and a prompt is found by its text, with no key.
_IGNORED = {
    *("model", "stream", "n", "user", "metadata", "store", "service_tier", "parallel_tool_calls"),
    *("safety_identifier", "prompt_cache_key"),
}
_LONGEST_NEUTRAL = 64  # bytes of JSON
# Decoding takes time and memory for each value, and there is a comma between any two.
_MOST_COMMAS = 1 << 19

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
    ignore_eos: bool = False
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=16)] = []
    stream_options: _StreamOptions | None = None
    session_params: _SessionParams | None = None
    cache_salt: Annotated[str, Meta(max_length=1024)] | None = None


class _Completion(_Request, kw_only=True):
    """The body of a request to /v1/completions."""

    prompt: str | list[int]


class _Chat(_Request, kw_only=True):
    """The body of a request to /v1/chat/completions."""

    messages: Annotated[list[_Message], Meta(min_length=1)]
    max_completion_tokens: Positive | None = None


class Completion:
    """A request: its prefill job, and its tokens as OpenAI's response."""

    def __init__(self, call: Call, room: int) -> None:
        request = _parse(call)
        seed = secrets.randbits(64) if request.seed is None else request.seed % (1 << 64)
        sampling = Sampling(request.temperature, request.top_p, seed)
        if isinstance(request, _Chat):
            turns = tuple(message.turn() for message in request.messages)
            limit = request.max_completion_tokens or request.max_tokens
            self.job = PrefillJob(room, "", turns, limit, sampling, salt=request.cache_salt)
        else:
            limit = request.max_tokens or _DEFAULT_COMPLETION_TOKENS
            self.job = PrefillJob(
                room, request.prompt, (), limit, sampling, salt=request.cache_salt
            )
        self.stop = (request.stop,) if isinstance(request.stop, str) else tuple(request.stop)
        self.session = request.session_params.id if request.session_params else None
        self.ignore_eos = request.ignore_eos
        self._room = room
        self._accepted = Accepted(0, 0)
        self._call = call
        self._chat = call.route is CHAT
        self._streams_usage = request.stream_options and request.stream_options.include_usage
        self._created = int(time.time())
        self._texts: list[str] = []

    def accept(self, room: int, accepted: Accepted) -> None:
        self._room, self._accepted = room, accepted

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
        if self._chat:
            role = {"role": "assistant"} if key == "message" or len(self._texts) == 1 else {}
            said = {key: {**role, "content": text}}
        return {"index": 0, **said, "logprobs": None, "finish_reason": finish}

    def _body(self, choices: list[dict[str, Any]]) -> dict[str, Any]:
        prefix, kind = "cmpl", "text_completion"
        if self._chat:
            prefix, kind = "chatcmpl", "chat.completion" + ".chunk" * self._call.stream
        return {
            "id": f"{prefix}-{self._room}",
            "object": kind,
            "created": self._created,
            "model": self._call.model,
            "choices": choices,
        }

    def _usage(self) -> dict[str, Any]:
        counts = {"prompt_tokens": self._accepted.num_tokens, "completion_tokens": len(self._texts)}
        details = {"prompt_tokens_details": {"cached_tokens": self._accepted.cached_tokens}}
        return {"usage": {**counts, "total_tokens": sum(counts.values()), **details}}


def _parse(call: Call) -> _Chat | _Completion:
    kind: type[_Chat | _Completion] = _Chat if call.route is CHAT else _Completion
    known = {*kind.__struct_fields__, *_IGNORED}
    given = {name: value for name, value in call.body.items() if value != msgspec.Raw(b"null")}
    for name, value in given.items():
        if name in _UNSUPPORTED:
            if len(value) > _LONGEST_NEUTRAL or not _is_neutral(name, call.get(name, Any)):
                raise invalid(f"these workers don't support `{name}`", name)
        elif name not in known:
            raise invalid(f"unknown field {name[:100]!r}{hint(name[:100], known)}", name[:100])
    text = msgspec.json.encode(given)
    if text.count(b",") > _MOST_COMMAS:
        raise Refusal(400, "context_length_exceeded", "the request is far over any model's context")
    try:
        request: _Chat | _Completion = msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise invalid(error) from None
    return request


def _is_neutral(name: str, value: object) -> bool:
    """To Python, 0 equals false. But `logprobs: 0` asks for each token's log-prob."""
    same_kind = (each for each in _UNSUPPORTED[name] if (each is False) == (value is False))
    return value in same_kind
