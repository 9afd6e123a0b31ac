"""The two processes of a speed run. Each holds all of its side's TP ranks."""

from __future__ import annotations

import socket
import time
from typing import Any, ClassVar, Literal

import numpy as np

import kvbus
from kvbus.layout.moves import Pages
from kvbus.services import devices
from kvbus.tools.bench.pattern import PatternPool

_WAIT_S = 120.0


class _Side:
    """One process of a speed benchmark: a pool and a manager for each of its TP ranks."""

    ROLE: ClassVar[Literal["prefill", "decode"]]

    def __init__(
        self,
        name: str,
        layout: dict[str, Any],
        tp: int,
        pages: int,
        block_bytes: int,
        wrapped: bool,
        device: str = devices.HOST,
    ) -> None:
        shape = kvbus.KVLayout.attention(**layout)
        ranks = [kvbus.Rank(tp=index, tp_size=tp) for index in range(tp)]
        self._name = name
        self._device = devices.find(device)
        self._pools = [
            PatternPool(shape, rank, pages, 1, wrapped=wrapped, device=self._device)
            for rank in ranks
        ]
        self._managers: list[kvbus.KVManager] = []
        self._block = np.ones(block_bytes, np.uint8)
        self._random = np.random.default_rng()

    def join(self, options: dict[str, Any]) -> None:
        self.close()
        for each in self._pools:
            self._managers.append(kvbus.KVManager(self.ROLE, self._name, each.pool, **options))

    def close(self) -> None:
        while self._managers:
            self._managers.pop().close(0)

    def _scattered(self, num_tokens: int) -> Pages:
        pool = self._pools[0].pool
        count = kvbus.page_count(num_tokens, pool.layout.page_size)
        return self._random.permutation(pool.pages)[:count]


class PrefillSide(_Side):
    """The sending process: offers rooms of patterned pages, and feeds the plain TCP baseline."""

    ROLE = "prefill"

    def offer(self, room: int, num_tokens: int) -> None:
        self._senders = [manager.sender(room) for manager in self._managers]
        for each, sender in zip(self._pools, self._senders, strict=True):
            pages = self._scattered(num_tokens)
            each.fill(room, pages, 0, num_tokens)
            sender.init(num_tokens, aux_index=0)
            sender.send(pages)

    def finish(self) -> None:
        _succeed(self._senders)

    def stream(self, port: int) -> None:
        with socket.create_connection(("127.0.0.1", port), _WAIT_S) as sock:
            sock.settimeout(None)
            while sock.recv(1):
                sock.sendall(self._block.data)


class DecodeSide(_Side):
    """The receiving process: times each room and checks its bytes, and times the baselines."""

    ROLE = "decode"

    def receive(self, prefill: str, room: int, num_tokens: int) -> dict[str, Any]:
        receivers = [manager.receiver(prefill, room) for manager in self._managers]
        lists = [self._scattered(num_tokens) for _ in receivers]
        started = time.perf_counter()
        for receiver, pages in zip(receivers, lists, strict=True):
            receiver.init(pages, num_tokens, aux_index=0)
        _succeed(receivers)
        seconds = time.perf_counter() - started

        for each, pages in zip(self._pools, lists, strict=True):
            intact = each.holds(room, pages, 0, num_tokens)
            each.wipe(pages, 0)
            if not (intact and each.is_clean()):
                raise kvbus.KVBusError(f"room {room} arrived with wrong bytes")
        return {
            "seconds": seconds,
            "bytes": sum(receiver.stats.bytes for receiver in receivers),
            "transport": receivers[0].stats.transport,
        }

    def time_memcpy(self) -> float:
        """One contiguous copy of a room's size, within this side's device."""
        if not hasattr(self, "_copy"):
            self._original = self._device.upload(self._block)
            self._copy = self._device.upload(self._block.copy())
            self._device.synchronize()
        started = time.perf_counter()
        self._copy[...] = self._original
        self._device.synchronize()
        return time.perf_counter() - started

    def listen(self) -> int:
        self._listener = socket.create_server(("127.0.0.1", 0))
        return int(self._listener.getsockname()[1])

    def time_stream(self) -> float:
        """The second of two blocks, so that the connection's buffers have grown."""
        with self._listener, self._listener.accept()[0] as sock:
            for _ in range(2):
                started = time.perf_counter()
                sock.send(b"\0")
                rest = self._block.data
                while rest:
                    if not (count := sock.recv_into(rest)):
                        raise kvbus.KVBusError("the plain TCP stream ended early")
                    rest = rest[count:]
        return time.perf_counter() - started


def _succeed(handles: list[kvbus.KVSender] | list[kvbus.KVReceiver]) -> None:
    for handle in handles:
        if handle.wait(_WAIT_S) is not kvbus.KVPoll.Success:
            handle.failure_exception()
        handle.clear()
