"""A piece that is spread over several rings."""

import contextlib
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from kvbus import TransferError
from kvbus.layout.spec import KV
from kvbus.transport import copy
from kvbus.transport.copy import fallback
from kvbus.transport.copy.span import AT, USED, Span
from kvbus.transport.shm import ShmTransport
from kvbus.transport.shm.rings import SLOT_BYTES, SPREAD_BYTES, RingInlet
from tests.support.host import PATIENCE_S, until
from tests.support.rings import RingConformance

TOKENS = 20_000


@contextlib.contextmanager
def rig_with(monkeypatch, rings):
    monkeypatch.setattr(copy, "most_threads", lambda: rings)
    with RingConformance().rig(tokens=TOKENS) as rig:
        yield rig


def expect(rig, ticket):
    source, target = rig.pages(rig.source, TOKENS), rig.pages(rig.target, TOKENS)
    rig.landings.expect(ticket, {KV: target}, range(TOKENS))
    return ticket, rig.move(range(TOKENS)), source, target


@pytest.mark.parametrize("rings", [1, 3, 4])
def test_the_receiver_uses_as_many_rings_as_the_sender_made(monkeypatch, rings):
    with rig_with(monkeypatch, rings) as rig:
        for ticket, tokens in enumerate((TOKENS, 100, 2_500, TOKENS)):
            rig.hand_off(ticket, range(tokens))
        assert rig.inlet._spread.table[:, USED].astype(bool).tolist() == [True] * rings


@pytest.mark.parametrize(("decodes_cores", "slots"), [({0, 1}, 1), ({1, 2}, 1), ({2, 3}, 2)])
def test_a_ring_has_a_second_slot_if_each_end_has_a_core(monkeypatch, decodes_cores, slots):
    def describe_on_its_cores(transport):
        with monkeypatch.context() as patch:
            patch.setattr(os, "sched_getaffinity", lambda _: decodes_cores)
            return describe(transport)

    describe = ShmTransport.describe
    monkeypatch.setattr(ShmTransport, "describe", describe_on_its_cores)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    with rig_with(monkeypatch, 2) as rig:
        for ticket, tokens in enumerate((100, TOKENS, 100)):
            rig.hand_off(ticket, range(tokens))
        assert rig.inlet._spread.slots == slots


@pytest.mark.parametrize("slots", [1, 2])
def test_small_and_large_pieces_in_a_row_never_share_a_slot(slots):
    def move(end, turn, pieces):
        for piece in pieces:
            rings, done = end._rings_for(piece.size), 0
            while done < piece.size:
                done = turn(rings, Span.flat(piece), done, piece.size)

    rng = np.random.default_rng(1)
    sizes = rng.choice([100, SLOT_BYTES + 1, SPREAD_BYTES - 1, SPREAD_BYTES + 1], 40)
    sent = [np.frombuffer(rng.bytes(size), np.uint8) for size in sizes]
    received = [np.zeros_like(piece) for piece in sent]
    near, far = socket.socketpair()
    with near, far, ThreadPoolExecutor(1) as thread:
        ends, memory = (RingInlet(near), RingInlet(far)), np.zeros((4 + slots) * SLOT_BYTES, "u1")
        for end in ends:
            end._lay_out(memory)
        putting = thread.submit(move, ends[0], copy.ring_put, sent)
        move(ends[1], copy.ring_take, received)
        putting.result(PATIENCE_S)
    assert all(map(np.array_equal, sent, received))


@pytest.mark.parametrize("nbytes", [1, 4 * SLOT_BYTES, 5 * SLOT_BYTES + 1, 7 * SLOT_BYTES])
def test_rings_of_an_unknown_size_are_refused(nbytes):
    with socket.socket() as sock, pytest.raises(TransferError, match=f"have {nbytes} bytes"):
        RingInlet(sock)._lay_out(np.zeros(nbytes, np.uint8))


def test_a_receiver_that_names_no_number_gets_one_ring(monkeypatch):
    describe = ShmTransport.describe
    monkeypatch.setattr(ShmTransport, "describe", lambda t: describe(t) if t.context.sends else b"")
    with rig_with(monkeypatch, 4) as rig:
        rig.hand_off(1, range(TOKENS))
        assert len(rig.inlet._spread.table) == 1


def test_a_room_revoked_in_mid_piece_takes_no_more_and_the_next_arrives(monkeypatch):
    def put_and_revoke(rings, span, start, stop):
        """One slot a call, so the rings are at different places."""
        if start == 5 << 20:
            rig.landings.revoke(1)
            until(lambda: landing.writers == 0)
            rig.expected = [array.copy() for array in rig.target.kv]
        return fallback.ring_put(rings, span, stop)

    with rig_with(monkeypatch, 3) as rig:
        piece, landing = expect(rig, 1), rig.landings._open[1]
        with monkeypatch.context() as patch:
            patch.setattr(copy, "ring_put", put_and_revoke)
            rig.write(*piece)
        assert landing.revoked
        rig.hand_off(2, range(3_000))


def test_one_broken_ring_breaks_the_link_at_both_ends(monkeypatch):
    with rig_with(monkeypatch, 3) as rig, ThreadPoolExecutor(1) as thread:
        rig.outlet._more[1].shutdown(socket.SHUT_RDWR)
        writing = thread.submit(rig.write, *expect(rig, 1))
        assert isinstance(writing.exception(PATIENCE_S), ConnectionError)
        assert isinstance(rig.broken.get(timeout=PATIENCE_S), ConnectionError)


def test_an_interrupt_reaches_a_receiver_that_waits_on_a_later_ring(monkeypatch):
    def fill_only_the_first(rings, span, start, stop):
        rings.table[1, AT] = stop
        return copy.loop.ring_put(rings, span, stop)

    with rig_with(monkeypatch, 2) as rig:
        monkeypatch.setattr(copy, "ring_put", fill_only_the_first)
        rig.write(*expect(rig, 1))
        until(lambda: rig.inlet._spread.table[0, AT] == rig.outlet._spread.table[0, AT])
        rig.inlet.interrupt()
        assert isinstance(rig.broken.get(timeout=PATIENCE_S), ConnectionError)
