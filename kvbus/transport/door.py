"""A listener that admits only peers who show a secret that they were given over NATS."""

from __future__ import annotations

import contextlib
import hmac
import os
import selectors
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from kvbus.errors import KVBusError
from kvbus.transport.contract import TransportContext

HANDSHAKE_S = 3.0
_MAX_STRANGERS = 256

# An invitation is a nonce, the guest's proof, and the door's proof. Both proofs derive from the
# nonce and the door's key, so invitations that are never used cost nothing.
_NONCE_BYTES = _PROOF_BYTES = 16
_KNOCK_BYTES = _NONCE_BYTES + _PROOF_BYTES


def knock(sock: socket.socket, invitation: bytes) -> None:
    """The guest's half of the handshake. It also proves that the listener is the one meant."""
    sock.settimeout(HANDSHAKE_S)
    sock.sendall(invitation[:_KNOCK_BYTES])
    answer = b""
    while len(answer) < _PROOF_BYTES and (more := sock.recv(_PROOF_BYTES - len(answer))):
        answer += more
    if not hmac.compare_digest(answer, invitation[_KNOCK_BYTES:]):
        raise KVBusError("something other than the peer listens there")
    sock.settimeout(None)


@dataclass
class _Stranger:
    deadline: float
    said: bytes = b""


class Door:
    """Owns a listening socket. Admitted guests wait in a lobby until `take` or until they leave.

    With `on_guest`, each is handed over at once instead, along with its invitation. With
    `share`, each is sent that file descriptor as it is admitted.
    """

    def __init__(
        self,
        listener: socket.socket,
        name: str,
        context: TransportContext,
        on_guest: Callable[[bytes, socket.socket], None] | None = None,
        share: int | None = None,
    ) -> None:
        self._share = share
        self._on_guest = on_guest
        self._context = context
        self._key = os.urandom(32)
        self._listener = listener
        self._strangers: dict[socket.socket, _Stranger] = {}
        self._lobby: dict[bytes, socket.socket] = {}
        self._lock = threading.Lock()
        self._closing = False
        self._selector = selectors.DefaultSelector()
        listener.setblocking(False)
        self._selector.register(listener, selectors.EVENT_READ)
        self._thread = threading.Thread(target=self._run, name=f"kvbus-{name}-door", daemon=True)
        self._thread.start()

    def invite(self) -> bytes:
        return self._invitation(os.urandom(_NONCE_BYTES))

    def take(self, invitation: bytes) -> socket.socket:
        with self._lock:
            sock = self._lobby.pop(invitation[:_NONCE_BYTES], None)
            if sock is None:
                raise ConnectionAbortedError("the peer's connection is gone")
            self._selector.unregister(sock)
        sock.setblocking(True)
        return sock

    def close(self) -> None:
        self._closing = True
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # wakes the thread
        self._thread.join()

    def _invitation(self, nonce: bytes) -> bytes:
        return nonce + hmac.digest(self._key, nonce, "sha256")

    def _run(self) -> None:
        try:
            while not self._closing:
                events = self._selector.select(HANDSHAKE_S / 4 if self._strangers else None)
                with self._lock:
                    for key, _ in events:
                        self._attend(key)
                    self._expire()
        except BaseException as error:
            self._context.on_fatal(error)
        finally:
            with self._lock:
                for sock in (self._listener, *self._strangers, *self._lobby.values()):
                    sock.close()
                self._lobby.clear()
                self._selector.close()

    def _attend(self, key: selectors.SelectorKey) -> None:
        sock = key.fileobj
        assert isinstance(sock, socket.socket)
        if sock is self._listener:
            self._accept()
        elif sock in self._strangers:
            self._hear(sock)
        elif self._lobby.get(key.data) is sock:  # a guest says nothing, so this one has left
            self._turn_away(self._lobby.pop(key.data))

    def _accept(self) -> None:
        try:
            sock, _ = self._listener.accept()
        except OSError:
            if not self._closing:
                time.sleep(0.01)  # out of descriptors, most likely: don't spin
            return
        sock.setblocking(False)
        self._strangers[sock] = _Stranger(time.monotonic() + HANDSHAKE_S)
        self._selector.register(sock, selectors.EVENT_READ)

    def _hear(self, sock: socket.socket) -> None:
        stranger = self._strangers[sock]
        with contextlib.suppress(OSError):
            more = sock.recv(_KNOCK_BYTES - len(stranger.said))
            stranger.said += more
            if more and len(stranger.said) < _KNOCK_BYTES:
                return
            nonce = stranger.said[:_NONCE_BYTES]
            invitation = self._invitation(nonce)
            invited = hmac.compare_digest(stranger.said, invitation[:_KNOCK_BYTES])
            if invited and nonce not in self._lobby:
                sock.send(invitation[_KNOCK_BYTES:])
                if self._share is not None:
                    socket.send_fds(sock, [b"\0"], [self._share])
                self._admit(sock, invitation)
                return
        self._turn_away(sock)

    def _admit(self, sock: socket.socket, invitation: bytes) -> None:
        del self._strangers[sock]
        if self._on_guest:
            self._selector.unregister(sock)
            self._on_guest(invitation, sock)
        else:
            self._lobby[invitation[:_NONCE_BYTES]] = sock
            self._selector.modify(sock, selectors.EVENT_READ, invitation[:_NONCE_BYTES])

    def _expire(self) -> None:
        now = time.monotonic()
        for sock, stranger in list(self._strangers.items()):
            if stranger.deadline > now and len(self._strangers) <= _MAX_STRANGERS:
                break
            self._turn_away(sock)

    def _turn_away(self, sock: socket.socket) -> None:
        if self._strangers.pop(sock, None):
            self._context.on_stranger()
        self._selector.unregister(sock)
        sock.close()
