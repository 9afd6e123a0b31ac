"""The reference worker on a real model, with its link paced by the kernel."""

from __future__ import annotations

import socket
import time
from typing import Any

import kvbus
from kvbus.services.workers.single import SingleWorker
from kvbus.transport import tcp

_SO_MAX_PACING_RATE = 47


class PacedPrefill(SingleWorker):
    def __init__(self, options: dict[str, Any]) -> None:
        self._sockets: list[socket.socket] = []
        accept = tcp.TcpTransport.accept

        def accept_and_note(transport: tcp.TcpTransport, link: Any) -> Any:
            outlet: Any = accept(transport, link)
            self._sockets.append(outlet._sock)
            return outlet

        tcp.TcpTransport.accept = accept_and_note
        super().__init__("prefill", "paced", options)

    def pace(self, bytes_per_s: int) -> None:
        for sock in self._sockets:
            sock.setsockopt(socket.SOL_SOCKET, _SO_MAX_PACING_RATE, bytes_per_s)

    def layout(self) -> dict[str, Any]:
        names = ("layers", "kv_heads", "head_dim", "dtype", "page_size", "model")
        return {name: getattr(self.worker.pool.layout, name) for name in names}

    def timed(self, room: int, prompt: str) -> Any:
        """Yields the prompt's length, and then the figures."""
        lines = self.prefill(room, prompt, 1)
        yield next(lines).num_tokens
        started = time.perf_counter()
        [stats] = [line.stats for line in lines]
        yield {**stats, "compute_s": time.perf_counter() - started - stats["handoff_s"]}


def receive(manager: kvbus.KVManager, room: int, num_tokens: int) -> kvbus.KVReceiver:
    receiver = manager.receiver("paced", room)
    receiver.init(range(kvbus.page_count(num_tokens, 16)), num_tokens, 0)
    return receiver
