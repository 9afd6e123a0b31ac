"""Connections between the processes of one host, which can also pass file descriptors.

The sockets are abstract: they have no file, so a SIGKILL leaves nothing behind.
"""

from __future__ import annotations

import os
import socket

from kvbus import forks
from kvbus.errors import ErrorCode, KVBusError, TransferError, describe
from kvbus.transport.auth_listener import HANDSHAKE_S, authenticate, raise_if_turned_away
from kvbus.transport.contract import OutOfReach


def listen() -> tuple[socket.socket, bytes]:
    """A listener, and its new random name."""
    name = f"kvbus-{os.urandom(16).hex()}".encode()
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(b"\0" + name)
    listener.listen(1024)
    return listener, name


def dial(name: bytes, invitation: bytes) -> socket.socket:
    """Connect and authenticate. Raises OutOfReach if nothing on this host has that name."""
    sock = forks.private(socket.socket(socket.AF_UNIX))
    try:
        sock.settimeout(HANDSHAKE_S)
        sock.connect(b"\0" + name)
        authenticate(sock, invitation)
    except Exception as error:
        sock.close()
        if isinstance(error, ConnectionRefusedError):  # nothing here has that name
            raise OutOfReach(
                f"the peer is on another host or in another network namespace ({describe(error)})"
            ) from error
        raise KVBusError(
            f"the peer is on this host, but took no connection ({describe(error)})"
        ) from error
    return sock


def receive_fds(sock: socket.socket, most: int) -> list[int]:
    """At least one descriptor, which the caller must close."""
    data, fds, flags, _ = socket.recv_fds(sock, 1, most)
    if fds and not flags & socket.MSG_CTRUNC:
        for fd in fds:
            os.set_inheritable(fd, False)
        return fds
    for fd in fds:
        os.close(fd)
    raise_if_turned_away(sock, data)
    if not data:
        raise ConnectionAbortedError("the peer hung up before sharing its memory")
    raise TransferError(
        ErrorCode.PROTOCOL, "the peer shared no memory, or this process is out of descriptors"
    )
