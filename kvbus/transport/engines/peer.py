"""The side channel's messages: what the two ends of an engine's link tell each other over TCP."""

from __future__ import annotations

import socket
import struct
from typing import Annotated

import msgspec

from kvbus.errors import ErrorCode, TransferError
from kvbus.layout.spec import Count, Name, Size
from kvbus.transport.stream import receive_exactly

# After a piece's header comes BLOCK_BYTES: the size of its staged blocks, or 0 if it is written in
# place. The receiver sends a GRANT, a slot's number, for each block. The sender sends one LANDED
# for each block whose write has completed, or one for a whole piece written in place.
BLOCK_BYTES = GRANT = _LENGTH = struct.Struct("<I")
LANDED = b"\0"

_MAX_NOTE_BYTES = 16 << 20


class Destination(msgspec.Struct):
    """Decode's descriptor: its engine and registered regions. Its staging is the last region."""

    engine: bytes
    regions: Annotated[list[tuple[Count, Size, Name]], msgspec.Meta(min_length=1)]
    places: list[tuple[Count, Count] | None]  # each buffer's region and offset, if registered
    slot_bytes: Size
    fence_s: Annotated[float, msgspec.Meta(ge=0, le=1e9)] | None


class Probe(msgspec.Struct):
    """Decode's request that prefill write `nonce` to `offset` in decode's staging.

    Prefill answers with a note that holds the error, or is empty on success.
    """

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
