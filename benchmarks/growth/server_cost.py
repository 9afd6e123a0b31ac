"""What a message of kvbus's real size costs a real nats-server."""

from __future__ import annotations

import asyncio
import json
import socket
import statistics
import time
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import urlsplit

import nats
from nats.aio.msg import Msg

from benchmarks import cpu_seconds
from benchmarks.growth.fleet import Fleet, Load
from kvbus import KVBusError
from kvbus.messages.subjects import Subjects
from kvbus.tools.local.nats_server import NatsServer

BURST = 16
CONNECTIONS = 256
_END = b"\xff"  # of a payload, and in nothing else that the server sends
_TAPPED_ROOMS = 10
_REPORT_S = 0.1
_MEASURE_S = 1.0
_WAIT_S = 30.0


class Rate(NamedTuple):
    per_s: float  # with the client on the same machine
    server_cpu_s: float  # for each message


@dataclass(frozen=True)
class ServerCost:
    version: str
    message_bytes: int
    report_bytes: int
    messages: dict[int, Rate]  # by how many are written at once
    reports: dict[int, Rate]


async def measure(server: NatsServer) -> ServerCost:
    message_bytes, report_bytes = await _real_sizes(server)
    client = await nats.connect(server.url)
    version = client.connected_server_version
    await client.close()
    return ServerCost(
        f"{version.major}.{version.minor}.{version.patch}",
        message_bytes,
        report_bytes,
        {burst: _rate(server, message_bytes, burst) for burst in (1, BURST)},
        {burst: _rate(server, report_bytes, burst) for burst in (1, BURST)},
    )


async def _real_sizes(server: NatsServer) -> tuple[int, int]:
    """The mean message between two live ranks, and their largest metrics report."""
    messages: list[int] = []
    reports: list[int] = []

    async def note(message: Msg) -> None:
        (reports if ".metrics." in message.subject else messages).append(len(message.data))

    tap = await nats.connect(server.url)
    with ExitStack() as stack:
        fleet = await asyncio.to_thread(Fleet, stack, Load(), server, metrics_interval=_REPORT_S)
        subjects = Subjects(fleet.cluster)
        await tap.subscribe(subjects.inbox(0).rpartition(".")[0] + ".*", cb=note)
        await tap.subscribe(subjects.metrics(), cb=note)
        for _ in range(_TAPPED_ROOMS):
            await asyncio.to_thread(fleet.round)
        await asyncio.sleep(5 * _REPORT_S)
        await tap.close()
    return round(statistics.mean(messages)), max(reports)


def _rate(server: NatsServer, nbytes: int, burst: int) -> Rate:
    """Every connection writes a burst to its neighbour, and then each reads its own."""
    inboxes = [Subjects("growth").inbox(number).encode() for number in range(CONNECTIONS)]
    payload = bytes(nbytes - 1) + _END
    writes = [burst * (b"PUB %b %d\r\n%b\r\n" % (to, nbytes, payload)) for to in inboxes]
    with ExitStack() as stack:
        sockets = [stack.enter_context(_subscriber(server, inbox)) for inbox in inboxes]
        heard, cpu_before, started = 0, cpu_seconds([server.pid]), time.perf_counter()
        while time.perf_counter() - started < _MEASURE_S:
            for number, sock in enumerate(sockets):
                sock.sendall(writes[number - 1])
            heard += sum(_hear(sock, burst) for sock in sockets)
        seconds, cpu_s = time.perf_counter() - started, cpu_seconds([server.pid]) - cpu_before
    return Rate(heard / seconds, cpu_s / heard)


def _subscriber(server: NatsServer, inbox: bytes) -> socket.socket:
    """A bare socket, because nats-py is too slow to keep a server busy."""
    sock = socket.create_connection(("127.0.0.1", server.port), _WAIT_S)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    login = json.dumps({"verbose": False, "auth_token": urlsplit(server.url).username})
    sock.sendall(b"CONNECT %b\r\nSUB %b 1\r\nPING\r\n" % (login.encode(), inbox))
    said = b""
    while b"PONG" not in said:
        said += _read(sock)
    return sock


def _hear(sock: socket.socket, messages: int) -> int:
    heard = 0
    while heard < messages:
        heard += _read(sock).count(_END)
    return heard


def _read(sock: socket.socket) -> bytes:
    if not (data := sock.recv(1 << 16)):
        raise KVBusError("nats-server hung up")
    return data
