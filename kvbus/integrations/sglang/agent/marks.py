"""Marks: the comments in a decode's stream from which another pair of servers can go on with it.

A gateway asks for them with the body's field `kvbus_marks`. The stream then starts with `OPENING`,
and a mark follows the events of each step after which the answer may be cut. The gateway passes on
only whole steps, and keeps the marks unread. To resume, it sends the same request with them.
"""

from __future__ import annotations

from typing import Annotated

import msgspec

OPENING = b": kvbus-marked\n\n"
_STAYING, _LEAVING = b": kvbus-mark ", b": kvbus-move "

_Count = Annotated[int, msgspec.Meta(ge=0)]


class Step(msgspec.Struct, array_like=True):
    """One output of the engine. `reasoning_tokens` counts from the answer's start."""

    tokens: list[_Count]
    text: str
    reasoning_tokens: _Count


class Head(msgspec.Struct):
    """What a resumed stream takes over from its first server.

    Attributes:
        parsers: Names the code that decides which text has been passed on, and which is held back.
    """

    id: str
    prompt_tokens: _Count
    cached_tokens: _Count
    parsers: str


class Mark(msgspec.Struct, omit_defaults=True):
    """The steps since the last mark. Only the first has a `head`."""

    steps: list[Step]
    head: Head | None = None

    def comment(self, *, leaving: bool) -> bytes:
        """With `leaving`, it asks the gateway to go on elsewhere."""
        return (_LEAVING if leaving else _STAYING) + msgspec.json.encode(self) + b"\n\n"


class _Body(msgspec.Struct):
    kvbus_marks: list[Mark] | None = None


def given_in(body: bytes) -> list[Mark] | None:
    """None if the request asks for no marks. Raises ValueError if they are malformed."""
    if b'"kvbus_marks"' not in body:
        return None
    try:
        marks = msgspec.json.decode(body, type=_Body).kvbus_marks
    except msgspec.DecodeError as error:
        raise ValueError(f"`kvbus_marks`: {error}") from None
    if marks and not (marks[0].head and any(step.tokens for step in marks[0].steps)):
        raise ValueError("`kvbus_marks` must start with the stream's first mark")
    return marks
