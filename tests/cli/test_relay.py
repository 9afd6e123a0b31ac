"""The relay through which the soak cuts one rank off the bus."""

import contextlib
import socket

import pytest

from kvbus.tools.bench.relay import Relay


@pytest.fixture
def line():
    """A relay, and a function that returns both ends of a new connection through it."""
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        relay = stack.enter_context(Relay(server.getsockname()[1]))

        def connect():
            near = stack.enter_context(socket.create_connection(("127.0.0.1", relay.port)))
            return near, stack.enter_context(server.accept()[0])

        yield relay, connect


def test_a_stall_holds_bytes_both_ways_and_then_delivers_them(line):
    relay, connect = line
    ends = connect()
    with relay.stalled():
        for end in ends:
            end.sendall(b"x")
        for end in ends:
            end.settimeout(0.05)
            with pytest.raises(TimeoutError):
                end.recv(1)
            end.settimeout(None)
    assert [end.recv(1) for end in ends] == [b"x", b"x"]


def test_a_refusal_ends_old_and_new_connections_and_then_lets_one_through(line):
    relay, connect = line
    ends = connect()
    with relay.refusing(), socket.create_connection(("127.0.0.1", relay.port)) as refused:
        assert [end.recv(1) for end in (*ends, refused)] == [b"", b"", b""]
    near, far = connect()
    near.sendall(b"x")
    assert far.recv(1) == b"x"
