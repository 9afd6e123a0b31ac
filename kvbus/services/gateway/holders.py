"""Finds the decode that answered a conversation's last turn, and so may hold its KV."""

from __future__ import annotations

import weakref
from collections import Counter, OrderedDict

from kvbus.services.gateway.members import Member
from kvbus.services.gateway.prefixes import Prompt

_MOST_TURNS = 1 << 16


class Holders:
    """Who answered each of the latest prompts. A later turn begins with all of an earlier one.

    Marks lie too far apart to tell two conversations with one system prompt from each other. So a
    prompt is known by its exact length and checksum, and its last mark says which lengths to try.
    """

    def __init__(self) -> None:
        self._answered: OrderedDict[tuple[int, int], tuple[int, weakref.ref[Member]]] = (
            OrderedDict()
        )
        self._lengths: dict[int, Counter[int]] = {}  # by the mark before them

    def add(self, prompt: Prompt, decode: Member) -> None:
        if not (length := prompt.open_length):
            return
        key, mark = (length, prompt.checksum(length)), prompt.mark_before(length)
        if self._answered.pop(key, None) is None:
            self._lengths.setdefault(mark, Counter())[length] += 1
        self._answered[key] = mark, weakref.ref(decode)
        if len(self._answered) > _MOST_TURNS:
            (length, _), (mark, _) = self._answered.popitem(last=False)
            self._lengths[mark] -= Counter([length])
            if not self._lengths[mark]:
                del self._lengths[mark]

    def find(self, prompt: Prompt) -> Member | None:
        """That of the longest earlier prompt which this one continues, if it can be reached."""
        for mark in (*reversed(prompt.marks), prompt.seed):
            for length in sorted(self._lengths.get(mark, ()), reverse=True):
                if length < prompt.open_length:
                    known = self._answered.get((length, prompt.checksum(length)))
                    if known and (decode := known[1]()) and not decode.unreachable:
                        return decode
        return None
