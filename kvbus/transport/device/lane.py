"""Device spans on their way through host memory, for transports that carry only that."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from kvbus.transport.copy.span import Block, Fill, Span
from kvbus.transport.device.base import Allocation, Work
from kvbus.transport.device.copier import Copier

BLOCK_BYTES = 16 << 20


class Lane:
    """A link's double buffer of pinned host memory, between a device pool and the transport.

    One block is packed or unpacked while the other is on the wire. Each link has its own lanes,
    used on its own thread, so that a stuck peer holds up no other. The blocks grow with the link's
    pieces, up to BLOCK_BYTES.
    """

    def __init__(self, copier: Copier) -> None:
        self.copier = copier
        self._blocks = [Allocation(0, 0), Allocation(0, 0)]
        self._work = [Work(), Work()]

    def read(self, span: Span, nbytes: int) -> Iterator[Block]:
        """Yield a device span as host blocks. Each is valid until the next is asked for."""
        with self._in_use():
            self._pack(span, 0, nbytes)
            for first in range(0, nbytes, BLOCK_BYTES):
                self._pack(span, first + BLOCK_BYTES, nbytes)
                block = self._block(first, nbytes)
                yield Span.window(block.host_bytes, first), first, first + block.size

    @contextlib.contextmanager
    def writing(self, fill: Fill) -> Iterator[Fill]:
        """Let `fill` work on host memory. On leaving, all that it brought is on the device."""

        def fill_by_blocks(target: Span | None, start: int, stop: int) -> int:
            assert target is not None
            first = start - start % BLOCK_BYTES
            block = self._block(first, stop)
            end = first + block.size
            if (reached := fill(Span.window(block.host_bytes, first), start, end)) == end:
                self._work[_block_index(first)] = self.copier.unpack(target, first, block)
            return reached

        with self._in_use():
            yield fill_by_blocks

    @contextlib.contextmanager
    def _in_use(self) -> Iterator[None]:
        """On leaving, even by an error, wait until no kernel uses the pages or the blocks."""
        try:
            yield
        finally:
            for work in self._work:
                work.finish()

    def _pack(self, span: Span, first: int, nbytes: int) -> None:
        if first < nbytes:
            self._work[_block_index(first)] = self.copier.pack(
                span, first, self._block(first, nbytes)
            )

    def _block(self, first: int, nbytes: int) -> Allocation:
        """The block for a piece's bytes from `first` on, once the device has finished with it."""
        index, size = _block_index(first), min(BLOCK_BYTES, nbytes - first)
        self._work[index].finish()
        if self._blocks[index].size < size:
            self.copier.device.bind()
            self._blocks[index] = self.copier.device.allocate_pinned(1 << (size - 1).bit_length())
        return self._blocks[index].part(0, size)


def _block_index(first: int) -> int:
    return first // BLOCK_BYTES % 2
