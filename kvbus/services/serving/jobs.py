"""What a gateway asks of a worker over HTTP, and the lines of JSON that come back."""

from __future__ import annotations

from typing import Annotated, Any

import msgspec

from kvbus.errors import KVBusError
from kvbus.messages.wire import Id

# A worker with nothing to say sends an empty line this often, which shows that it is alive.
HEARTBEAT_S = 0.5

# What a server announces that a gateway may ask of it, beyond a hand-off.
TURNS = "turns"  # it returns the KV of an earlier turn, or pulls that
MIGRATION = "migration"  # it moves a running request to another decode, or takes one
RESUME = "resume"  # it goes on with an answer from its tokens so far

HELD_HEADER = "X-Held-Tokens"  # on a session's tokens: of how many the worker keeps the KV
MOVED = "moved"  # the code with which a request ends on the decode that it has left

Positive = Annotated[int, msgspec.Meta(ge=1)]
Count = Annotated[int, msgspec.Meta(ge=0)]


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

    Attributes:
        reuse: Its decode keeps KV too. Without this, no cache is used, and there is one claim.
        holder: The decode that has opened a return of the prompt's first `held_tokens`.
        claims: How many samples share the room.
        answered: How many of the prompt's last tokens are the answer so far, when it is resumed.
        first_room: The room that it had before that, by which operators know it.
    """

    room: Id
    prompt: str | list[int] = ""
    messages: tuple[Turn, ...] = ()
    max_tokens: Positive | None = None
    sampling: Sampling = Sampling()
    lora: str | None = None
    history: list[int] | None = None
    salt: str | None = None
    reuse: bool = False
    holder: str = ""
    held_tokens: Count = 0
    claims: Positive = 1
    first_room: Id | None = None
    answered: Count = 0


class DecodeJob(msgspec.Struct, frozen=True):
    """The room comes from `prefill`, and has `num_tokens`. The answer's text continues `tail`.

    Attributes:
        tokens: The prompt's, and then the `answered` ones. Without them, the request's KV can be
            neither cached nor migrated.
        first_token: The room's aux has the next token. Otherwise decode computes it.
        migration: The room in which the request comes from another decode, which is `prefill`.
    """

    room: Id
    prefill: str
    num_tokens: Positive
    max_tokens: Positive
    sampling: Sampling = Sampling()
    stop: tuple[str, ...] = ()
    lora: str | None = None
    tail: list[int] = []
    ignore_eos: bool = False
    salt: str | None = None
    session: str | None = None
    tokens: list[int] = []
    answered: Count = 0
    claim: Count = 0
    first_token: bool = True
    migration: Id | None = None
    first_room: Id | None = None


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


class Withdrawal(msgspec.Struct, frozen=True):
    """Tells a decode that nobody takes the return or the migration that it offers in this room."""

    room: Id


class Accepted(msgspec.Struct, frozen=True, tag=True, omit_defaults=True):
    """Prefill's first line. In a session it has the `tokens` that were added to the history."""

    num_tokens: int
    max_tokens: int
    tokens: list[int] = []
    tail: list[int] = []
    prompt: list[int] = []  # for a job with `reuse`
    cached_tokens: int = 0
    pulled: bool = False  # the holder's return arrived


class Sent(msgspec.Struct, frozen=True, tag=True):
    """Prefill's last line, with the hand-off's figures."""

    stats: dict[str, Any]


class Token(msgspec.Struct, frozen=True, tag="Piece"):
    """One token of the answer. The last has a `finish`: "stop" or "length"."""

    token: int
    text: str
    finish: str | None = None


class Moving(msgspec.Struct, frozen=True, tag=True):
    """Decode has paused, and offers its KV in this room. Unless that is taken, tokens follow."""

    room: Id


class Refused(msgspec.Struct, frozen=True, tag=True):
    """A worker's last line when a job fails: a `Refusal` on the wire."""

    status: int
    code: str
    message: str


Line = Accepted | Sent | Token | Moving | Refused
