"""Reads an SGLang decode's stream as whole steps, by the marks that its agent puts between them.

The marks are comments of the event stream, and no client sees them. The gateway keeps them unread.
Given them, any pair with the same weights goes on with the answer.
"""

from __future__ import annotations

import re
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from kvbus.services.gateway.calls import Call
from kvbus.services.gateway.engines import prompt_logprobs
from kvbus.services.gateway.engines.answers import Answer
from kvbus.services.gateway.members import Member
from kvbus.services.gateway.routes import CHAT, COMPLETIONS, DONE
from kvbus.services.serving.jobs import RESUME

FIELD = "kvbus_marks"
OPENING = b": kvbus-marked\n\n"
_STAYING, _LEAVING = b": kvbus-mark ", b": kvbus-move "
_CREATED = re.compile(rb'"created": ?\d+')  # in a text, these quotes would be escaped


@dataclass
class Progress:
    """The marks of all the events that the client has been given."""

    marks: list[msgspec.Raw] = field(default_factory=list)
    created: bytes | None = None

    def add(self, steps: Steps) -> bytes:
        """Their events for the client, which keep the first server's time."""
        self.marks += steps.marks
        if self.created is None and (found := _CREATED.search(steps.events)):
            self.created = found[0]
        return _CREATED.sub(self.created, steps.events) if self.created else steps.events


class Steps(NamedTuple):
    """Events up to a mark or the stream's end. With `leaving`, decode asks to be relieved."""

    events: bytes
    marks: list[msgspec.Raw]
    leaving: bool


def are_wanted(call: Call, decode: Member) -> bool:
    """Decode then marks the stream, unless the request has a field that can't be resumed."""
    able = decode.engine == "sglang" and RESUME in decode.features
    plain = call.route in (COMPLETIONS, CHAT) and not prompt_logprobs.are_wanted(call)
    return able and plain and call.stream


async def read(first: bytes, rest: Answer) -> AsyncGenerator[Steps]:
    """`first` starts with `OPENING`. If the stream breaks, what follows its last mark is lost."""
    held: list[bytes] = []
    data: bytes | None = first.removeprefix(OPENING)
    while data is not None:
        whole: list[bytes] = []
        marks, leaving = [], False
        for event in data.split(b"\n\n")[:-1]:
            if event.startswith((_STAYING, _LEAVING)):
                marks.append(msgspec.Raw(event[len(_STAYING) :]))
                whole, held, leaving = whole + held, [], event.startswith(_LEAVING)
            else:
                held.append(event + b"\n\n")
                if held[-1] == DONE:
                    whole, held, leaving = whole + held, [], False
        if whole or marks:
            yield Steps(b"".join(whole), marks, leaving)
        data = await anext(rest, None)
