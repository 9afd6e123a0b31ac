"""Guesses which prompts' KV a server has cached, from the prompts that it was given.

The gateway has no tokenizer, so it compares prompts as the client's JSON text. A prompt's *marks*
are checksums of its first bytes, up to offsets that all prompts share. A wrong guess costs time.
"""

from __future__ import annotations

import bisect
import itertools
import re
import zlib
from collections import OrderedDict
from typing import NamedTuple

from kvbus.services.gateway.calls import Call

# In the order that chat templates render them.
_PROMPT_FIELDS = (
    *("tools", "system", "instructions", "messages", "input"),
    *("prompt", "text", "input_ids", "token_ids"),
)
_TOKEN_IDS = re.compile(rb"\[\s*\d")
_MEDIA = re.compile(rb'"(?:\w+_url|input_(?:image|audio)|image\w*|\w+_data|\w+_embeds|features)"')
_BYTES_PER_TOKEN = 4
_LONGEST = 4 << 20
_MARKS_PER_SERVER = 16384  # about a million tokens, as many as a large cache holds
# 32 bytes apart at first, and then a 64th of the length, so a long prompt has few.
_OFFSETS = tuple(
    itertools.takewhile(
        _LONGEST.__ge__,
        itertools.accumulate(itertools.repeat(0), lambda at, _: at + max(32, at // 64), initial=0),
    )
)


class Match(NamedTuple):
    """How many of a prompt's bytes a server has seen, and in how many earlier prompts."""

    length: int
    uses: int


class Prompt:
    """The marks of a call's prompt. `seed` stands for the mark at offset 0."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._fields = [memoryview(call.body[name]) for name in _PROMPT_FIELDS if call.has(name)]
        self._text = text = memoryview(b"".join(field[:_LONGEST] for field in self._fields))
        # Without the quote or bracket that ends it, the text is how a later turn's begins.
        ending = bytes(text[-64:])
        closed = len(ending) - len(ending[:-1].rstrip() if ending.endswith(b"]") else ending[:-1])
        self.open_length = len(text) - closed if len(text) < _LONGEST else 0
        self.seed = checksum = zlib.crc32(
            call.body.get("cache_salt", b""), zlib.crc32(ascii(call.model).encode())
        )
        self.marks: list[int] = []
        for start, end in itertools.pairwise(_OFFSETS[: bisect.bisect(_OFFSETS, len(text))]):
            checksum = zlib.crc32(text[start:end], checksum)
            self.marks.append(end << 32 | checksum)

    def mark_before(self, length: int) -> int:
        count = bisect.bisect(_OFFSETS, length) - 1
        return self.marks[count - 1] if count else self.seed

    def checksum(self, length: int) -> int:
        """Of the first `length` bytes."""
        start, checksum = divmod(self.mark_before(length), 1 << 32)
        return zlib.crc32(self._text[start:length], checksum)

    def tokens_after(self, match: Match) -> float:
        """An estimate. A picture's address says nothing of its tokens, so that has no end."""
        if any(map(_MEDIA.fullmatch, (f'"{name}"'.encode() for name in self._call.body))):
            return float("inf")
        rest = b"".join(self._fields)[match.length :]
        if _MEDIA.search(rest):
            return float("inf")
        if self._fields and _TOKEN_IDS.match(self._fields[-1]):
            return rest.count(b",") + 1
        return len(rest) / _BYTES_PER_TOKEN


class Prefixes:
    """The marks of one server's latest prompts, each with its number of uses."""

    def __init__(self) -> None:
        self._uses: OrderedDict[int, int] = OrderedDict()

    def add(self, prompt: Prompt) -> None:
        # From the end, so that a prompt is forgotten from its end, as a cache does it.
        for mark in reversed(prompt.marks):
            self._uses[mark] = self._uses.pop(mark, 0) + 1
        while len(self._uses) > _MARKS_PER_SERVER:
            self._uses.popitem(last=False)

    def match(self, prompt: Prompt) -> Match:
        known = bisect.bisect(prompt.marks, False, key=lambda mark: mark not in self._uses)
        return Match(_OFFSETS[known], self._uses[prompt.marks[known - 1]] if known else 0)
