"""An answer's tokens into text, up to its end."""

from __future__ import annotations

from kvbus.services.serving.jobs import DecodeJob, Token
from kvbus.services.workers.model import Model

_BROKEN = "\N{REPLACEMENT CHARACTER}"
_LONGEST_TAIL = 16


def tail_of(model: Model, prompt: list[int]) -> list[int]:
    """The fewest last tokens that are a whole text.

    An answer is decoded after them, because some tokenizers drop the space that starts a text.
    """
    tails = (prompt[-count:] for count in range(1, _LONGEST_TAIL + 1))
    return next((t for t in tails if (text := model.decode(t)) and _BROKEN not in text), [])


class Answer:
    """Detokenizes one request's output as it grows, and ends it at a stop or at `max_tokens`."""

    def __init__(self, model: Model, job: DecodeJob, so_far: list[int]) -> None:
        """`so_far` has been shown by another decode, which held back what this one would."""
        self.tokens: list[int] = []
        self._model = model
        self._job = job
        self._shown = len(model.decode(job.tail))
        if so_far:
            self.tokens = so_far[:-1]
            self.add(so_far[-1])

    def add(self, token: int) -> Token:
        self.tokens.append(token)
        text, finish = self._model.decode(self._job.tail + self.tokens), None
        if found := [at for stop in self._job.stop if (at := text.find(stop, self._shown)) >= 0]:
            text, finish = text[: min(found)], "stop"
        elif token in self._model.stop_tokens and not self._job.ignore_eos:
            finish = "stop"
        elif len(self.tokens) >= self._job.max_tokens:
            finish = "length"
        else:
            text = self._certain(text)
        output = Token(token, text[self._shown :], finish)
        self._shown += len(output.text)
        return output

    def _certain(self, text: str) -> str:
        """Hold back half a character, and what may turn out to begin a stop string."""
        text = text.rstrip(_BROKEN)
        for at in range(self._shown, len(text)):
            if any(stop.startswith(text[at:]) for stop in self._job.stop):
                return text[:at]
        return text
