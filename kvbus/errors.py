"""The exceptions that kvbus raises, and the codes that say why a room failed."""

from __future__ import annotations

import difflib
import enum
from collections.abc import Iterable


class KVBusError(Exception):
    """The base of every kvbus exception."""


class UsageError(KVBusError, ValueError):
    """A caller's mistake. The call changed nothing."""


class BusError(KVBusError, ConnectionError):
    """NATS could not be reached, or refused this rank."""


class ErrorCode(str, enum.Enum):
    """Why a room failed. The values are stable, and travel on the wire."""

    ABORTED = "aborted"
    BOOTSTRAP_TIMEOUT = "bootstrap_timeout"
    WAITING_TIMEOUT = "waiting_timeout"
    PEER_LOST = "peer_lost"
    CLOSED = "closed"
    INCOMPATIBLE = "incompatible"
    MISMATCH = "mismatch"
    TRANSPORT = "transport"
    CORRUPT = "corrupt"
    READY_FAILED = "ready_failed"
    BAD_INDICES = "bad_indices"
    NAME_CONFLICT = "name_conflict"
    LIMIT = "limit"
    PROTOCOL = "protocol"
    INTERNAL = "internal"
    INJECTED = "injected"


class TransferError(KVBusError):
    """Why a room failed: a stable `code` for programs and a sentence for people."""

    def __init__(self, code: str, message: str) -> None:
        # A plain string, because a newer peer may send a code that this release doesn't list.
        self.code: str = code.value if isinstance(code, ErrorCode) else printable(code)
        self.message = printable(message)
        super().__init__(self.code, self.message)

    def __str__(self) -> str:
        return self.message


def printable(text: str) -> str:
    """Escape control characters, so that outside text can't forge a log line or drive a tty."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def hint(word: str, known: Iterable[str]) -> str:
    """A "did you mean" suffix for an error about a misspelt word, or "" if nothing is close."""
    close = difflib.get_close_matches(word, list(known), 1)
    return f"; did you mean {close[0]!r}?" if close else ""


def describe(error: BaseException) -> str:
    """Any exception as one phrase, for use inside an error message."""
    if isinstance(error, KVBusError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
