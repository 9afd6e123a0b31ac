"""Orders and answers that are too large for one NATS message, cut up and put together again."""

from __future__ import annotations

from kvbus import limits
from kvbus.messages.codec import Malformed
from kvbus.messages.fleet import Part

_LARGEST_PART_BYTES = 256 << 10
_UNFINISHED_BYTES = 4 * limits.COMMAND_BYTES
_UNFINISHED_MESSAGES = 2 * limits.RANKS_PER_INSTANCE


def cut(sender: int, flight: int, message: bytes, max_payload: int) -> list[Part]:
    # Half of the limit is left for `answered`. Sizes are powers of two, so that a repeat which is
    # cut for another server's limit has another count, and is not joined with the older parts.
    size = min(_LARGEST_PART_BYTES, 1 << (max_payload.bit_length() - 2))
    starts = range(0, len(message), size)
    return [
        Part(sender, flight, index, len(starts), message[start : start + size])
        for index, start in enumerate(starts)
    ]


class Joiner:
    """Reassembles Orders and Answers from their Parts.

    When it holds too much, it drops the oldest unfinished message. That is safe because an Order is
    repeated until it is answered.
    """

    def __init__(self) -> None:
        self._unfinished: dict[tuple[int, int, int], dict[int, bytes]] = {}
        self._bytes = 0

    def add(self, part: Part) -> bytes | None:
        """The whole message, if this part completes it."""
        if part.index >= part.count or not part.data:
            raise Malformed("an impossible part")
        if part.count == 1:
            return part.data
        key = part.sender, part.flight, part.count
        received = self._unfinished.setdefault(key, {})
        self._bytes += len(part.data) - len(received.get(part.index, b""))
        received[part.index] = part.data
        if len(received) == part.count:
            self._drop(key)
            return b"".join(received[index] for index in sorted(received))
        while self._bytes > _UNFINISHED_BYTES or len(self._unfinished) > _UNFINISHED_MESSAGES:
            self._drop(next(iter(self._unfinished)))
        return None

    def _drop(self, key: tuple[int, int, int]) -> None:
        self._bytes -= sum(map(len, self._unfinished.pop(key).values()))
