"""A piece that is spread over several rings."""

import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvbus.layout.spec import KV
from kvbus.transport import copy
from kvbus.transport.copy import fallback
from kvbus.transport.copy.span import AT, USED
from kvbus.transport.shm import ShmTransport
from tests import test_conformance
from tests.support.host import PATIENCE_S, until

TOKENS = 20_000


@contextlib.contextmanager
def rig_with(monkeypatch, rings):
    monkeypatch.setattr(copy, "most_threads", lambda: rings)
    with test_conformance.TestRing().rig(tokens=TOKENS) as rig:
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
        assert rig.inlet._rings.table[:, USED].astype(bool).tolist() == [True] * rings


def test_a_receiver_that_names_no_number_gets_one_ring(monkeypatch):
    describe = ShmTransport.describe
    monkeypatch.setattr(ShmTransport, "describe", lambda t: describe(t) if t.context.sends else b"")
    with rig_with(monkeypatch, 4) as rig:
        rig.hand_off(1, range(TOKENS))
        assert (len(rig.inlet._rings.table), rig.inlet._rings.slots) == (1, 8)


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
        until(lambda: rig.inlet._rings.table[0, AT] == rig.outlet._rings.table[0, AT])
        rig.inlet.interrupt()
        assert isinstance(rig.broken.get(timeout=PATIENCE_S), ConnectionError)
