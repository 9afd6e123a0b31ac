"""An ordered, reliable stream of messages over a bus that loses, repeats and reorders them."""

from __future__ import annotations

import math
from collections import deque
from typing import NamedTuple

import msgspec

from kvbus import limits
from kvbus.errors import ErrorCode, TransferError
from kvbus.messages import codec
from kvbus.messages.wire import Message

WINDOW_DATAGRAMS = 256
WINDOW_BYTES = 1 << 20


class Datagram(NamedTuple):
    """A numbered part of a batch of messages. With `more`, the batch goes on in the next."""

    seq: int
    data: bytes
    more: bool


class Channel:
    """Both directions of a pairing's messages. Its pairing does the sending, and keeps the timers.

    Messages queued together share a batch, and a large batch is split into numbered datagrams. Each
    is kept, and sent again, until the peer acknowledges it. The receiver hands on only the next
    number, holds those that come early, and ignores those that it has had. So each message arrives
    once and in order, for as long as the pairing lives. Numbers start anew only with a new pairing,
    whose ids differ. The window and the backlog's limit bound what a silent peer can cost.
    """

    def __init__(self, datagram_bytes: int) -> None:
        self._datagram_bytes = datagram_bytes
        self._queued: deque[msgspec.Raw] = deque()
        self._queued_bytes = 0
        self._unsent = memoryview(b"")  # the rest of the batch being split
        self._last_seq = 0
        self.sent = self.delivered = 0  # messages: how many were queued, and how many acknowledged
        self._batch_ends: deque[tuple[int, int]] = deque()  # each one's last datagram and message
        self.unacked: deque[Datagram] = deque()
        self._unacked_bytes = 0

        self.received = 0  # every datagram up to this one has arrived
        self._early: dict[int, Datagram] = {}
        self._parts: list[bytes] = []
        self._parts_bytes = 0

    @property
    def idle(self) -> bool:
        return not (self.unacked or self._queued or self._unsent)

    @property
    def overflowing(self) -> bool:
        return self._queued_bytes > limits.CHANNEL_BACKLOG_BYTES

    def send(self, message: Message) -> None:
        self._queued.append(codec.encode_message(message))
        self._queued_bytes += len(self._queued[-1])
        self.sent += 1

    def take_datagrams(self) -> list[Datagram]:
        """New datagrams, as far as the window allows."""
        fresh = []
        while (
            (self._unsent or self._queued)
            and len(self.unacked) < WINDOW_DATAGRAMS
            and self._unacked_bytes < WINDOW_BYTES
        ):
            batch = self._unsent or self._next_batch()
            data, self._unsent = batch[: self._datagram_bytes], batch[self._datagram_bytes :]
            self._last_seq += 1
            fresh.append(Datagram(self._last_seq, bytes(data), bool(self._unsent)))
            self.unacked.append(fresh[-1])
            self._unacked_bytes += len(data)
        return fresh

    def acknowledge(self, ack: int) -> bool:
        """Forget the datagrams up to `ack`. True if there were any."""
        before = len(self.unacked)
        while self.unacked and self.unacked[0].seq <= ack:
            self._unacked_bytes -= len(self.unacked.popleft().data)
        while self._batch_ends and self._batch_ends[0][0] <= ack:
            self.delivered = self._batch_ends.popleft()[1]
        return len(self.unacked) < before

    def receive(self, datagram: Datagram) -> list[bytes]:
        """The batches that `datagram` completes, in order."""
        if self.received < datagram.seq <= self.received + WINDOW_DATAGRAMS:
            self._early[datagram.seq] = datagram
        batches = []
        while (due := self._early.pop(self.received + 1, None)) is not None:
            self.received += 1
            self._parts.append(due.data)
            self._parts_bytes += len(due.data)
            if self._parts_bytes > limits.MESSAGE_BYTES:
                raise TransferError(
                    ErrorCode.LIMIT, f"a message is over the limit of {limits.MESSAGE_BYTES} bytes"
                )
            if not due.more:
                batches.append(b"".join(self._parts))
                self._parts, self._parts_bytes = [], 0
        return batches

    def _next_batch(self) -> memoryview:
        batch, size = [], 0
        while self._queued and size < self._datagram_bytes:
            batch.append(self._queued.popleft())
            size += len(batch[-1])
        self._queued_bytes -= size
        encoded = memoryview(codec.encode_batch(batch))
        last_seq = self._last_seq + math.ceil(len(encoded) / self._datagram_bytes)
        self._batch_ends.append((last_seq, self.sent - len(self._queued)))
        return encoded
