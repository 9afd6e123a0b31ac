"""Reads the notes that kvbus's agent puts into a vLLM decode's answer. No client sees them.

A note is a list of the tokens that the events before it stand for, or an object of facts. The
lists are kept unread. Given them, any server with the same weights goes on with the answer.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

import msgspec

from kvbus.services.gateway.calls import Call
from kvbus.services.gateway.engines import answers
from kvbus.services.gateway.members import Member

NOTE = b":\tkvbus "  # JSON holds no tab, so no text can pass for a note
_CREATED = re.compile(rb'"created":\d+')  # in a text, the quotes would be escaped


class Facts(msgspec.Struct):
    """Decode has its first token. With a `ticket`, it has stopped, and that room has its KV."""

    cached: int
    stored: int | None = None
    unshown: list[int] = []
    ticket: dict[str, Any] | None = None


@dataclass
class Progress:
    """What the client has been given of an answer.

    Attributes:
        created: That field of its first event, which later servers' events get too.
    """

    shown: list[msgspec.Raw] = field(default_factory=list)
    cached: int | None = None
    stored: int | None = None
    created: bytes | None = None

    def wish(self, room: int | None, **more: object) -> dict[str, Any]:
        """The part of `kv_transfer_params` with which a server goes on from here."""
        known_as = None if room is None else f"{room:016x}"
        counts = {"cached": self.cached, "stored": self.stored}
        return {"kvbus": {"shown": self.shown, "room": known_as, **counts, **more}}


class Reader:
    """Takes one decode's answer apart. It gives out only events whose note has come.

    Attributes:
        facts: The latest, or None while the decode has sent no note.
    """

    def __init__(self, decode: Member, call: Call, progress: Progress) -> None:
        self.facts: Facts | None = None
        self._decode = decode
        self._call = call
        self._progress = progress
        self._is_later = progress.created is not None
        self._held = b""

    def read(self, data: bytes) -> bytes:
        """What the client gets of these whole events. They then count as shown."""
        if self.facts is None and NOTE not in data:
            return data
        held, *noted = (self._held + data).split(NOTE)
        events = b""
        for part in noted:
            events += held
            note, _, held = part.partition(b"\n\n")
            if note.startswith(b"["):
                self._progress.shown.append(msgspec.Raw(note))
            else:
                self.facts = answers.decode(self._decode, note, Facts)
                self._progress.cached, self._progress.stored = self.facts.cached, self.facts.stored
        if not self._call.stream:
            self._held = b""
            return held.removeprefix(b"data: ").rstrip()
        if held and (b"data:" not in held or self._call.route.ends_stream(held)):
            events, held = events + held, b""  # a keep-alive, or the end
        self._held = held
        return self._dated(events)

    def _dated(self, events: bytes) -> bytes:
        progress = self._progress
        if progress.created is None and b"data:" in events:
            progress.created = found[0] if (found := _CREATED.search(events)) else b""
        return (
            _CREATED.sub(progress.created, events)
            if self._is_later and progress.created
            else events
        )
