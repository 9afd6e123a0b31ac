"""The routes that a gateway serves, and how their requests and streams differ."""

from __future__ import annotations

from typing import NamedTuple

ENGINES = ("sglang", "vllm")
DONE = b"data: [DONE]\n\n"


class Route(NamedTuple):
    """One path that takes a POST of JSON.

    Attributes:
        engines: Those whose servers have it. "kvbus" stands for the reference workers.
        generates: It runs the model, and so needs a pair. Otherwise any one server will do.
        splits: A request may have several prompts or samples, whose choices can be merged.
        limit: The field that bounds the answer's tokens.
        stateful: Fields that need a later request to reach the same server, and are refused.
        preamble: How the events begin that a server sends before it has a token.
        endings: How the event begins that ends a good stream.
    """

    path: str
    engines: tuple[str, ...]
    generates: bool = True
    splits: bool = False
    limit: str = "max_tokens"
    stateful: tuple[str, ...] = ()
    preamble: tuple[bytes, ...] = ()
    endings: tuple[bytes, ...] = (DONE,)

    @property
    def names_events(self) -> bool:
        """Whether each event has an `event:` line, as in Anthropic's API and OpenAI's Responses."""
        return bool(self.preamble)

    def ends_stream(self, events: bytes) -> bool:
        """JSON holds no line break, so a text that looks like an ending is not taken for one."""
        return events.startswith(self.endings) or any(b"\n" + end in events for end in self.endings)


_ALL = ("kvbus", *ENGINES)
COMPLETIONS = Route("/v1/completions", _ALL, splits=True)
CHAT = Route("/v1/chat/completions", _ALL, splits=True)
SGLANG_GENERATE = Route("/generate", ("sglang",))
VLLM_GENERATE = Route("/inference/v1/generate", ("vllm",))
TOKENIZE = Route("/tokenize", _ALL, generates=False)
DETOKENIZE = Route("/detokenize", _ALL, generates=False)

ROUTES = (
    *(COMPLETIONS, CHAT, SGLANG_GENERATE, VLLM_GENERATE, TOKENIZE, DETOKENIZE),
    Route(
        "/v1/responses",
        ENGINES,
        limit="max_output_tokens",
        stateful=("previous_response_id", "background"),
        preamble=(b"event: response.created", b"event: response.in_progress"),
        endings=(b"event: response.completed", b"event: response.incomplete"),
    ),
    Route(
        "/v1/messages",
        ENGINES,
        preamble=(b"event: message_start", b"event: ping"),
        endings=(b"event: message_stop",),
    ),
    Route("/v1/messages/count_tokens", ENGINES, generates=False),
)
