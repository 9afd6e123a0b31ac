"""What the two ends of an engine's link tell each other."""

from __future__ import annotations

import socket
import struct
from typing import Annotated

import msgspec

from kvbus.errors import ErrorCode, TransferError
from kvbus.layout.spec import Count, Name, Size
from kvbus.transport.stream import receive_exactly

# On the side channel, after a piece's header: the size of its staged blocks, or 0 if it is written
# in place. The receiver grants a slot for each block. The sender rings once for each
# block that has landed, or once for a piece in place.
BLOCK_BYTES = GRANT = _LENGTH = struct.Struct("<I")
BELL = b"\0"

_MAX_NOTE_BYTES = 16 << 20


class Destination(msgspec.Struct):
    """Decode's descriptor. Its staging is the last region."""

    engine: bytes
    regions: Annotated[list[tuple[Count, Size, Name]], msgspec.Meta(min_length=1)]
    places: list[tuple[Count, Count] | None]  # each buffer's region and offset, if registered
    slot_bytes: Size
    fence_s: Annotated[float, msgspec.Meta(ge=0, le=1e9)] | None


class Probe(msgspec.Struct):
    """Asks prefill to write `nonce` to `offset` in the staging. It answers with any error."""

    destination: bytes
    offset: Count
    nonce: bytes


def send_note(sock: socket.socket, note: bytes) -> None:
    sock.sendall(_LENGTH.pack(len(note)) + note, socket.MSG_NOSIGNAL)


def receive_note(sock: socket.socket) -> bytes:
    (size,) = _LENGTH.unpack(receive_exactly(sock, _LENGTH.size))
    if size > _MAX_NOTE_BYTES:
        raise violation(f"a note of {size} bytes")
    return receive_exactly(sock, size)


def violation(what: str) -> TransferError:
    return TransferError(ErrorCode.PROTOCOL, f"the peer sent {what}")
