"""The tests that every transport must pass. To run them on yours with pytest:

    class TestMine(TransportConformance):
        transport = MyTransport

Both ends run in this process, with no bus.
"""

from __future__ import annotations

import contextlib
import gc
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np

from kvbus.layout.model import KVLayout, Rank
from kvbus.layout.moves import Move, Pages, Sections, pages_for
from kvbus.layout.planner import plan
from kvbus.layout.pool import KVPool
from kvbus.layout.spec import KV
from kvbus.transport.contract import Link, Piece, StillWriting, Transport, TransportContext
from kvbus.transport.copy.span import Spans
from kvbus.transport.landings import Landings

_CANARY = 0xA5A5
_PATIENCE_S = 60.0


class Rig:
    """A test fixture: two pools and one link between them, with both ends in this process.

    The source pool holds all four heads, and the target only its TP share. The rig also receives
    the `LandingEvents`.
    """

    def __init__(
        self,
        kind: type[Transport],
        context: Callable[[KVPool, bool], TransportContext],
        source: KVPool,
        target: KVPool,
    ) -> None:
        self.source, self.target = source, target
        self.random = np.random.default_rng(0)
        for array in source.kv:
            array[...] = self.random.integers(0, 1 << 16, array.shape, np.uint16)
        for array in target.kv:
            array[...] = _CANARY
        self.expected = [array.copy() for array in target.kv]
        self.broken: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
        self._arrivals: queue.SimpleQueue[tuple[int, int]] = queue.SimpleQueue()

        routes = plan({(0, 0): source.spec}, target.spec)[0, 0]
        self.sections = Sections(source.spec, target.spec, routes)
        sending, receiving = context(source, True), context(target, False)
        self.landings = Landings(target, self.sections, self, devices=receiving.devices)
        self._spans = Spans(self.sections, source.addresses, source=True)
        self._lanes = sending.devices.lanes()
        self.sender, self.receiver = kind(sending), kind(receiving)
        ours, theirs = self.sender.describe(), self.receiver.describe()
        self.inlet = self.receiver.connect(Link(theirs, ours, self.sections))
        self._serving = threading.Thread(target=self._serve, daemon=True)
        self._serving.start()
        self.outlet = self.sender.accept(Link(ours, theirs, self.sections))

    def pages(self, pool: KVPool, tokens: int) -> Pages:
        return self.random.permutation(pool.pages)[: pages_for(tokens, pool.layout.page_size)]

    def write(self, ticket: int, move: Move, source: Pages, target: Pages) -> None:
        given = target if self.sender.one_sided else None
        piece = Piece(
            ticket,
            move,
            self.sections.nbytes(move),
            self._spans.of(move, source),
            given,
            self._lanes.get(KV),
        )
        self.outlet.write(piece, lambda: None)

    def move(self, tokens: range) -> Move:
        return next(self.sections.kv(tokens, self.source.layers, 0))

    def hand_off(self, ticket: int, tokens: range, piece_bytes: int = 32 << 20) -> None:
        """Move `tokens` between scattered pages, and compare the whole target at once."""
        source, target = (self.pages(pool, tokens.stop) for pool in (self.source, self.target))
        self.landings.expect(ticket, {KV: target}, tokens)
        whole = self.move(tokens)
        for move in self.sections.split(whole, piece_bytes):
            self.write(ticket, move, source, target)
        missing = self.sections.nbytes(whole)
        while missing:
            landed_ticket, nbytes = self._arrivals.get(timeout=_PATIENCE_S)
            assert landed_ticket == ticket, "bytes were counted for another room"
            missing -= nbytes
        self._expect(np.array(tokens), source, target)
        self.check_target()

    def check_target(self) -> None:
        for number, (array, expected) in enumerate(zip(self.target.kv, self.expected, strict=True)):
            assert np.array_equal(array, expected), f"buffer {number} holds wrong bytes"

    def close(self) -> None:
        self.outlet.interrupt()
        self.inlet.interrupt()
        self._serving.join(_PATIENCE_S)
        assert not self._serving.is_alive(), "serve() ignored interrupt()"
        with contextlib.suppress(StillWriting):
            self.outlet.close()
        self.inlet.fenced()
        self.sender.close()
        self.receiver.close()

    def landed(self, ticket: int, nbytes: int, started: float, ended: float) -> None:
        self._arrivals.put((ticket, nbytes))

    def progressed(self, ticket: int) -> None:
        pass

    def summed(self, ticket: int, checksum: int) -> None:
        pass

    def revoked(self, ticket: int) -> None:
        pass

    def _serve(self) -> None:
        try:
            self.inlet.serve(self.landings)
            self.broken.put(None)
        except Exception as error:
            self.broken.put(error.with_traceback(None))
        finally:
            self.inlet.close()

    def _expect(self, tokens: Pages, source: Pages, target: Pages) -> None:
        here, there = self.source.layout.page_size, self.target.layout.page_size
        heads = self.target.spec.buffers[0].head_range
        for sent, expected in zip(self.source.kv, self.expected, strict=True):
            rows = sent[source[tokens // here], tokens % here, heads.start : heads.stop]
            expected[target[tokens // there], tokens % there] = rows


class TransportConformance:
    """A pytest base class that checks a transport against the contract.

    Set `transport`. Override `context` or `pool` if yours needs other settings or memory.
    """

    transport: ClassVar[type[Transport]]
    large_tokens: ClassVar[int] = 20_000  # at 2 KiB each

    def context(self, pool: KVPool, sends: bool) -> TransportContext:
        return TransportContext(pool, sends)

    def pool(self, layout: KVLayout, rank: Rank, pages: int) -> KVPool:
        return KVPool.allocate(layout, rank, pages=pages, aux_slots=0)

    @contextlib.contextmanager
    def rig(
        self, page_sizes: tuple[int, int] = (16, 16), tokens: int = 256, **rank: Any
    ) -> Iterator[Rig]:
        pools = [
            self.pool(
                KVLayout.attention(
                    layers=2, kv_heads=4, head_dim=64, dtype="bfloat16", page_size=size
                ),
                holder,
                pages_for(tokens, size) + 3,
            )
            for size, holder in zip(page_sizes, (Rank(), Rank(**rank)), strict=True)
        ]
        with contextlib.closing(Rig(self.transport, self.context, *pools)) as rig:
            yield rig

    def test_scattered_pages_arrive_and_nothing_else_changes(self) -> None:
        with self.rig() as rig:
            rig.hand_off(1, range(128))

    def test_a_prefix_and_the_tail_of_the_last_page_are_left_alone(self) -> None:
        with self.rig() as rig:
            rig.hand_off(1, range(21, 100))

    def test_page_sizes_are_converted(self) -> None:
        for page_sizes in ((1, 16), (16, 1), (6, 10)):
            with self.rig(page_sizes) as rig:
                rig.hand_off(1, range(3, 251), piece_bytes=50_000)

    def test_a_slice_of_the_heads_arrives(self) -> None:
        with self.rig(tp=2, tp_size=4) as rig:
            rig.hand_off(1, range(200))

    def test_a_room_larger_than_any_buffer_arrives(self) -> None:
        with self.rig(tokens=self.large_tokens) as rig:
            rig.hand_off(1, range(self.large_tokens))

    def test_one_link_carries_many_rooms(self) -> None:
        with self.rig(tokens=64) as rig:
            for ticket in range(1, 65):
                rig.hand_off(ticket, range(ticket))

    def test_a_revoked_room_is_skipped_and_the_next_arrives(self) -> None:
        with self.rig(tokens=2048) as rig:
            source, target = rig.pages(rig.source, 2048), rig.pages(rig.target, 2048)
            rig.landings.expect(1, {KV: target}, range(2048))
            assert rig.landings.revoke(1)
            if not self.transport.one_sided:  # a one-sided write can't be skipped
                rig.write(1, rig.move(range(2048)), source, target)
            rig.hand_off(2, range(40))

    def test_a_write_outside_the_room_is_refused(self) -> None:
        with self.rig() as rig:
            source, target = rig.pages(rig.source, 64), rig.pages(rig.target, 32)
            rig.landings.expect(1, {KV: target}, range(32))
            if not _raises(lambda: rig.write(1, rig.move(range(64)), source, target)):
                assert rig.broken.get(timeout=_PATIENCE_S) is not None
            rig.check_target()

    def test_a_write_to_a_peer_that_has_gone_raises(self) -> None:
        with self.rig() as rig:
            source, target = rig.pages(rig.source, 256), rig.pages(rig.target, 256)
            rig.inlet.interrupt()
            rig.broken.get(timeout=_PATIENCE_S)
            move = rig.move(range(256))
            assert any(_raises(lambda: rig.write(1, move, source, target)) for _ in range(1000))

    def test_connecting_to_a_closed_transport_raises(self) -> None:
        with self.rig() as rig:
            other = self.transport(self.context(rig.source, True))
            link = Link(rig.receiver.describe(), other.describe(), rig.sections)
            other.close()
            assert _raises(lambda: rig.receiver.connect(link))

    def test_closing_gives_back_threads_and_descriptors(self) -> None:
        def use() -> None:
            with self.rig() as rig:
                rig.hand_off(1, range(16))

        use()  # a library may keep some things for the life of the process
        before = _held()
        for _ in range(3):
            use()
        deadline = time.monotonic() + _PATIENCE_S
        while any(now > then for now, then in zip(_held(), before, strict=True)):
            assert time.monotonic() < deadline, f"(threads, descriptors): {before} to {_held()}"
            time.sleep(0.01)


def _raises(call: Callable[[], object]) -> bool:
    try:
        call()
    except Exception:
        return True
    return False


def _held() -> tuple[int, int]:
    gc.collect()
    return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))
