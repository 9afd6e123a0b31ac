"""A listener that admits only peers who show a secret that they were given over NATS."""

from __future__ import annotations

import contextlib
import errno
import hmac
import os
import selectors
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from kvbus import forks
from kvbus.errors import KVBusError, describe, printable
from kvbus.transport.contract import TransportContext

HANDSHAKE_S = 3.0
_MAX_PENDING = 256

# An invitation is a nonce, the peer's proof, and the listener's proof. Both proofs derive from the
# nonce and the listener's key, so invitations that are never used cost nothing.
_NONCE_BYTES = _PROOF_BYTES = 16
_HELLO_BYTES = _NONCE_BYTES + _PROOF_BYTES
# In place of the proof, from a listener that can't take the connection.
_NO_DESCRIPTORS = b"no descriptors".ljust(_PROOF_BYTES)
# In place of the proof or of the shared descriptor, and followed by the reason as text.
_TURNED_AWAY = b"turned away".ljust(_PROOF_BYTES)
_REASON_BYTES = 200

_SHORTAGES = (OSError, MemoryError)  # these cost one connection, and anything else the rank


def authenticate(sock: socket.socket, invitation: bytes) -> None:
    """The peer's half of the handshake. It also proves that the listener is the one meant."""
    sock.settimeout(HANDSHAKE_S)
    with contextlib.suppress(ConnectionError):  # it may have answered and hung up already
        sock.sendall(invitation[:_HELLO_BYTES])
    answer = b""
    while len(answer) < _PROOF_BYTES and (more := sock.recv(_PROOF_BYTES - len(answer))):
        answer += more
    if answer == _NO_DESCRIPTORS:
        raise KVBusError("the peer is out of file descriptors; raise its `ulimit -n`")
    raise_if_turned_away(sock, answer)
    if not answer:
        raise KVBusError("the listener hung up during the handshake")
    if not hmac.compare_digest(answer, invitation[_HELLO_BYTES:]):
        raise KVBusError("something other than the peer listens there")
    sock.settimeout(None)


def raise_if_turned_away(sock: socket.socket, received: bytes) -> None:
    """Raise the listener's reason, if `received` is the start of one."""
    if received and _TURNED_AWAY.startswith(received):
        reason = (received + sock.recv(_PROOF_BYTES + _REASON_BYTES))[_PROOF_BYTES:]
        text = printable(reason.decode(errors="replace"))
        raise KVBusError(f"the peer's listener failed: {text}")


@dataclass
class _Pending:
    """A connection that has not finished its handshake, and the bytes it has sent so far."""

    deadline: float
    received: bytes = b""


class AuthListener:
    """Accepts connections on a thread of its own, and keeps those that authenticate.

    An authenticated connection is held until `take` claims it or its peer hangs up. With `on_peer`,
    it is instead passed to that callback at once, on the listener's thread, along with its
    invitation. With `share`, each authenticated peer is sent that file descriptor.
    """

    def __init__(
        self,
        listener: socket.socket,
        name: str,
        context: TransportContext,
        on_peer: Callable[[bytes, socket.socket], None] | None = None,
        share: int | None = None,
    ) -> None:
        self._name = name
        self._share = share
        self._on_peer = on_peer
        self._context = context
        self._key = os.urandom(32)
        self._socket = forks.private(listener)
        self._spare: int | None = None  # a descriptor to give up, to tell a peer that none is left
        self._pending: dict[socket.socket, _Pending] = {}
        self._admitted: dict[bytes, socket.socket] = {}
        self._lock = threading.Lock()
        self._closing = False
        self._selector = forks.private(selectors.DefaultSelector())
        listener.setblocking(False)
        self._selector.register(listener, selectors.EVENT_READ)
        self._thread = threading.Thread(
            target=self._run, name=f"kvbus-{name}-listener", daemon=True
        )
        self._keep_a_spare()
        try:
            self._thread.start()
        except BaseException:
            self._release()
            raise

    def invite(self) -> bytes:
        """A new secret, to be sent over NATS to the peer that will connect."""
        return self._invitation(os.urandom(_NONCE_BYTES))

    def take(self, invitation: bytes) -> socket.socket:
        """Claim the connection that authenticated with this invitation. It does not wait."""
        with self._lock:
            sock = self._admitted.pop(invitation[:_NONCE_BYTES], None)
            if sock is None:
                raise ConnectionAbortedError("the peer's connection is gone")
            self._selector.unregister(sock)
        sock.setblocking(True)
        return sock

    def close(self) -> None:
        self._closing = True
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # wakes the thread
        self._thread.join()

    def _invitation(self, nonce: bytes) -> bytes:
        return nonce + hmac.digest(self._key, nonce, "sha256")

    def _run(self) -> None:
        try:
            while not self._closing:
                events = self._selector.select(HANDSHAKE_S / 4 if self._pending else None)
                with self._lock:
                    for key, _ in events:
                        self._on_readable(key)
                    self._expire()
        except BaseException as error:
            self._context.on_fatal(error)
        finally:
            self._release()

    def _release(self) -> None:
        with self._lock:
            for sock in (self._socket, *self._pending, *self._admitted.values()):
                sock.close()
            self._admitted.clear()
            self._selector.close()
            if self._spare is not None:
                os.close(self._spare)

    def _on_readable(self, key: selectors.SelectorKey) -> None:
        sock = key.fileobj
        assert isinstance(sock, socket.socket)
        if sock is self._socket:
            self._accept()
        elif sock in self._pending:
            self._read_hello(sock)
        elif self._admitted.get(key.data) is sock:  # admitted peers send nothing: it hung up
            self._reject(self._admitted.pop(key.data))

    def _accept(self) -> None:
        sock = None
        try:
            sock = forks.private(self._socket.accept()[0])
            sock.setblocking(False)
            self._selector.register(sock, selectors.EVENT_READ)
        except (BlockingIOError, ConnectionAbortedError):  # the peer has left already
            pass
        except _SHORTAGES as error:
            none_left = isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)
            if sock is not None:
                self._turn_away(sock, error)
            elif none_left and self._spare is not None:
                self._say_no_descriptors(self._spare)
            elif not self._closing:
                reason = f"the {self._name} listener can take no connection: {describe(error)}"
                self._context.on_trouble(reason)
                time.sleep(0.01)  # the connection is still there, so don't spin on it
        else:
            self._pending[sock] = _Pending(time.monotonic() + HANDSHAKE_S)
        self._keep_a_spare()

    def _keep_a_spare(self) -> None:
        if self._spare is None:
            with contextlib.suppress(OSError):
                self._spare = os.open(os.devnull, os.O_RDONLY)

    def _say_no_descriptors(self, spare: int) -> None:
        self._spare = None
        os.close(spare)
        with contextlib.suppress(OSError), self._socket.accept()[0] as sock:
            sock.send(_NO_DESCRIPTORS, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)

    def _read_hello(self, sock: socket.socket) -> None:
        pending = self._pending[sock]
        try:
            more = sock.recv(_HELLO_BYTES - len(pending.received))
            pending.received += more
            if more and len(pending.received) < _HELLO_BYTES:
                return
            nonce = pending.received[:_NONCE_BYTES]
            invitation = self._invitation(nonce)
            invited = hmac.compare_digest(pending.received, invitation[:_HELLO_BYTES])
            if invited and nonce not in self._admitted:
                self._admit(sock, invitation)
                return
        except (ConnectionError, TimeoutError):
            pass
        except _SHORTAGES as error:
            self._turn_away(sock, error)
            return
        self._reject(sock)

    def _admit(self, sock: socket.socket, invitation: bytes) -> None:
        """The answer comes after all else that can fail, since the peer then counts on a link."""
        if self._on_peer:
            self._selector.unregister(sock)
        else:
            self._selector.modify(sock, selectors.EVENT_READ, invitation[:_NONCE_BYTES])
        sock.send(invitation[_HELLO_BYTES:], socket.MSG_NOSIGNAL)
        if self._share is not None:
            socket.send_fds(sock, [b"\0"], [self._share])
        if self._on_peer:
            self._on_peer(invitation, sock)
        else:
            self._admitted[invitation[:_NONCE_BYTES]] = sock
        del self._pending[sock]

    def _turn_away(self, sock: socket.socket, error: BaseException) -> None:
        """Hang up for a fault of this rank's own, and tell the peer which."""
        self._pending.pop(sock, None)  # so that it is not counted as a stranger
        with contextlib.suppress(*_SHORTAGES):
            reason = describe(error).encode(errors="replace")[:_REASON_BYTES]
            sock.send(_TURNED_AWAY + reason, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
        self._reject(sock)

    def _expire(self) -> None:
        now = time.monotonic()
        for sock, pending in list(self._pending.items()):
            if pending.deadline > now and len(self._pending) <= _MAX_PENDING:
                break
            self._reject(sock)

    def _reject(self, sock: socket.socket) -> None:
        if self._pending.pop(sock, None):
            self._context.on_stranger()
        with contextlib.suppress(KeyError):  # a failed change has taken it out already
            self._selector.unregister(sock)
        sock.close()
