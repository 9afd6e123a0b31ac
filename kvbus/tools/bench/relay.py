"""A TCP relay on loopback, through which the soak cuts one rank off the bus."""

from __future__ import annotations

import contextlib
import socket
import threading
from collections.abc import Iterator

_LOOPBACK = "127.0.0.1"


class Relay:
    """Carries connections from its own `port` to another port, until the end of its `with`."""

    def __init__(self, to_port: int) -> None:
        self._to_port = to_port
        self._listener = socket.create_server((_LOOPBACK, 0))
        self.port: int = self._listener.getsockname()[1]
        self._flowing = threading.Event()
        self._flowing.set()
        self._lock = threading.Lock()  # so that no new connection slips past a hang-up
        self._refusing = False
        self._callers: set[socket.socket] = set()
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    @contextlib.contextmanager
    def stalled(self) -> Iterator[None]:
        """As in a partition, neither end is told, and what they wrote arrives afterwards."""
        self._flowing.clear()
        try:
            yield
        finally:
            self._flowing.set()

    @contextlib.contextmanager
    def refusing(self) -> Iterator[None]:
        """As when a proxy is down, every connection ends, and new ones end at once."""
        self._refuse()
        try:
            yield
        finally:
            self._refusing = False

    def __enter__(self) -> Relay:
        return self

    def __exit__(self, *_: object) -> None:
        self._refuse()
        _hang_up(self._listener)
        self._acceptor.join()
        self._listener.close()

    def _refuse(self) -> None:
        with self._lock:
            self._refusing = True
            for caller in self._callers:
                _hang_up(caller)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                caller, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(caller,), daemon=True).start()

    def _serve(self, caller: socket.socket) -> None:
        with caller, contextlib.suppress(OSError):
            with self._lock:
                if self._refusing:
                    return
                self._callers.add(caller)
            try:
                with socket.create_connection((_LOOPBACK, self._to_port)) as server:
                    back = threading.Thread(target=self._carry, args=(server, caller), daemon=True)
                    back.start()
                    self._carry(caller, server)
                    back.join()
            finally:
                with self._lock:
                    self._callers.remove(caller)

    def _carry(self, source: socket.socket, target: socket.socket) -> None:
        with contextlib.suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(64 << 10):
                self._flowing.wait()
                target.sendall(data)
        self._flowing.wait()
        _hang_up(target)  # which ends the other direction too


def _hang_up(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
