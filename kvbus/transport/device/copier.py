"""Packs spans of a device's memory into contiguous bytes, and unpacks them."""

from __future__ import annotations

import contextlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator

from kvbus.transport.copy.span import Span
from kvbus.transport.device.base import Allocation, Device, Work

_MAILBOX_BYTES = 64 << 10


class Copier(ABC):
    """Gathers a span into contiguous bytes (pack), and scatters them back (unpack).

    There is one for each device of a rank, shared by all its links, and any of kvbus's threads may
    call it. `packed` holds the span's bytes from `start` on, on the device or in pinned host
    memory. Both calls return a `Work` to wait on.
    """

    def __init__(self, device: Device) -> None:
        self.device = device
        device.bind()
        # Pinned memory for small results, such as a probe's bytes or a checksum.
        self._mailbox = device.allocate_pinned(_MAILBOX_BYTES)
        self._mailbox_lock = threading.Lock()

    def pack(self, span: Span, start: int, packed: Allocation) -> Work:
        with self._queuing():
            return self._pack(span, start, packed)

    def unpack(self, span: Span, start: int, packed: Allocation) -> Work:
        with self._queuing():
            return self._unpack(span, start, packed)

    def read(self, source: Allocation) -> bytes:
        """A few bytes of device memory."""
        with self._mailbox_lock, self._queuing():
            mailbox = self._mailbox.part(0, source.size)
            self._move(mailbox, source).finish()
            return mailbox.host_bytes.tobytes()

    def write(self, target: Allocation, data: bytes) -> None:
        with self._mailbox_lock, self._queuing():
            mailbox = self._mailbox.part(0, target.size)
            mailbox.host_bytes.data[:] = data
            self._move(target, mailbox).finish()

    @abstractmethod
    def _pack(self, span: Span, start: int, packed: Allocation) -> Work: ...

    @abstractmethod
    def _unpack(self, span: Span, start: int, packed: Allocation) -> Work: ...

    @abstractmethod
    def _move(self, target: Allocation, source: Allocation) -> Work: ...

    @contextlib.contextmanager
    def _queuing(self) -> Iterator[None]:
        """Bind the device. On an error, wait for queued work: the caller will free the pages."""
        self.device.bind()
        try:
            yield
        except BaseException:
            self.device.queued().finish()
            raise
