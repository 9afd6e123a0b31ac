"""Sets up a shm link: prefill passes a read-only segment, and any extra sockets, to decode."""

from __future__ import annotations

import os
import socket

from kvbus import forks
from kvbus.errors import ErrorCode, TransferError
from kvbus.layout.segment import Segment
from kvbus.transport.local_socket import receive_fds


def share(sock: socket.socket, segment: Segment, sockets: list[socket.socket]) -> None:
    read_only = os.open(f"/proc/self/fd/{segment.fd}", os.O_RDONLY | os.O_CLOEXEC)
    try:
        socket.send_fds(sock, [b"\0"], [read_only, *(other.fileno() for other in sockets)])
    finally:
        os.close(read_only)


def receive_shared(sock: socket.socket, most_sockets: int) -> tuple[Segment, list[socket.socket]]:
    fds = receive_fds(sock, 1 + most_sockets)
    sockets: list[socket.socket] = []
    try:
        segment = Segment(fds.pop(0), writable=False)
        while fds:
            sockets.append(socket.socket(socket.AF_UNIX, fileno=fds[0]))
            del fds[0]
        return segment, [forks.private(each) for each in sockets]
    except BaseException:
        for each in sockets:
            each.close()
        for fd in fds:
            os.close(fd)
        raise


def violation(message: str) -> TransferError:
    return TransferError(ErrorCode.PROTOCOL, message)
