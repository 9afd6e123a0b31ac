"""Puts the prompt's log-probs, which only an SGLang prefill computes, into decode's answer."""

from __future__ import annotations

from typing import Any

import msgspec

from kvbus.services.gateway.calls import Call
from kvbus.services.gateway.engines.answers import Answer
from kvbus.services.gateway.output import event
from kvbus.services.gateway.routes import COMPLETIONS, SGLANG_GENERATE


def are_wanted(call: Call) -> bool:
    if call.route is SGLANG_GENERATE:
        return call.has("return_logprob")
    return call.route is COMPLETIONS and call.has("echo") and call.has("logprobs")


async def merged(call: Call, prefilled: bytes, first: bytes, rest: Answer) -> Answer:
    """Decode's answer with them: in each event of /generate, and in a completion's first."""
    theirs = msgspec.json.decode(prefilled)
    add = _add_to_generation if call.route is SGLANG_GENERATE else _add_to_completion
    if not call.stream:
        add(ours := msgspec.json.decode(first), theirs)
        yield msgspec.json.encode(ours)
        return

    def with_them(each: bytes) -> bytes:
        if not each.startswith(b"data: {"):
            return each + b"\n\n"
        add(ours := msgspec.json.decode(each.removeprefix(b"data:")), theirs)
        return event(ours)

    events: bytes | None = first
    while events:
        yield b"".join(map(with_them, events.split(b"\n\n")[:-1]))
        events = await anext(rest, None)


def _add_to_generation(ours: Any, theirs: Any) -> None:
    """A batch's answer is a list, and its events have an index."""
    if isinstance(ours, list):
        for pair in zip(ours, theirs, strict=True):
            _add_to_generation(*pair)
        return
    info = (theirs[ours["index"]] if isinstance(theirs, list) else theirs)["meta_info"]
    ours["meta_info"] |= {name: value for name, value in info.items() if name.startswith("input_")}


def _add_to_completion(ours: Any, theirs: Any) -> None:
    """It takes them out of `theirs`. Their last is of the first token, which decode has too."""
    for choice in ours["choices"]:
        for name, values in (theirs["choices"][0].pop("logprobs", None) or {}).items():
            logprobs = choice["logprobs"] = choice.get("logprobs") or {}
            logprobs[name] = values[: theirs["usage"]["prompt_tokens"]] + logprobs.get(name, [])
