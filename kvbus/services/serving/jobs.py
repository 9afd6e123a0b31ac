"""What a gateway asks of a worker over HTTP, and the lines of JSON that come back."""

from __future__ import annotations

from typing import Annotated, Any

import msgspec

from kvbus.errors import KVBusError
from kvbus.messages.wire import Id

# A worker with nothing to say sends an empty line this often, which shows that it is alive.
HEARTBEAT_S = 0.5

Positive = Annotated[int, msgspec.Meta(ge=1)]


class Refusal(KVBusError):
    """Why a request can't be served, with the HTTP status that says so."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param


class Sampling(msgspec.Struct, frozen=True):
    """How the next token is drawn. A temperature of 0 takes the likeliest."""

    temperature: float = 0.0
    top_p: float = 1.0
    seed: Id = 0


class Turn(msgspec.Struct, frozen=True):
    """One message of a chat."""

    role: str
    content: str


class PrefillJob(msgspec.Struct, frozen=True):
    """The prompt is `messages` if there are any. Without `max_tokens`, the context is the limit.

    In a session, the prompt follows `history`, which is that session's tokens so far.
    """

    room: Id
    prompt: str | list[int] = ""
    messages: tuple[Turn, ...] = ()
    max_tokens: Positive | None = None
    sampling: Sampling = Sampling()
    lora: str | None = None
    history: list[int] | None = None


class DecodeJob(msgspec.Struct, frozen=True):
    """Of the prompt, decode learns only the length, and the `tail` that its text continues."""

    room: Id
    prefill: str
    num_tokens: Positive
    max_tokens: Positive
    sampling: Sampling = Sampling()
    stop: tuple[str, ...] = ()
    lora: str | None = None
    tail: list[int] = []
    ignore_eos: bool = False


class TokenizeJob(msgspec.Struct, frozen=True):
    """vLLM's body for /tokenize: `messages` if there are any, and otherwise `prompt`."""

    prompt: str = ""
    messages: tuple[Turn, ...] = ()
    add_special_tokens: bool = True


class DetokenizeJob(msgspec.Struct, frozen=True):
    """vLLM's body for /detokenize."""

    tokens: list[int]


class SessionJob(msgspec.Struct, frozen=True):
    """Asks for a session's tokens, after replacing them if `tokens` is given."""

    id: str
    tokens: list[int] | None = None


class Accepted(msgspec.Struct, frozen=True, tag=True, omit_defaults=True):
    """Prefill's first line. In a session it has the `tokens` that were added to the history."""

    num_tokens: int
    max_tokens: int
    tokens: list[int] = []
    tail: list[int] = []


class Sent(msgspec.Struct, frozen=True, tag=True):
    """Prefill's last line, with the hand-off's figures."""

    stats: dict[str, Any]


class Token(msgspec.Struct, frozen=True, tag="Piece"):
    """One token of the answer. The last has a `finish`: "stop" or "length"."""

    token: int
    text: str
    finish: str | None = None


class Refused(msgspec.Struct, frozen=True, tag=True):
    """A worker's last line when a job fails: a `Refusal` on the wire."""

    status: int
    code: str
    message: str


Line = Accepted | Sent | Token | Refused
