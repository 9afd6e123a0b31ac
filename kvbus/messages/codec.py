"""Messages to bytes and back. Anything that doesn't decode raises Malformed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar, get_args

import msgspec

from kvbus.errors import KVBusError
from kvbus.messages.wire import VERSION, Body, Message, Packet

T = TypeVar("T")


class _Tagged(msgspec.Struct):
    """Only a message's type tag, read to tell an unknown kind from a malformed known one."""

    type: str


_KNOWN = {kind.__name__ for kind in get_args(Message)}
_tags = msgspec.msgpack.Decoder(_Tagged)
_encode = msgspec.msgpack.Encoder().encode
_packets = msgspec.msgpack.Decoder(Packet)
_batches = msgspec.msgpack.Decoder(list[msgspec.Raw])
_messages: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)


class Malformed(KVBusError):
    """Bytes from the bus are not a valid message of this wire version."""


def encode_packet(sender: int, body: Body) -> bytes:
    return _encode(Packet(VERSION, sender, body))


def decode_packet(data: bytes) -> Packet:
    packet = decode_with(_packets, data)
    if packet.version != VERSION:
        raise Malformed(f"wire version {packet.version}, where this rank speaks {VERSION}")
    return packet


def encode_message(message: Message) -> msgspec.Raw:
    return msgspec.Raw(_encode(message))


def encode_batch(messages: Sequence[msgspec.Raw]) -> bytes:
    return _encode(messages)


def decode_batch(data: bytes) -> list[msgspec.Raw]:
    """Split a batch without decoding its messages, so that an unknown one can be skipped."""
    return decode_with(_batches, data)


def decode_message(data: msgspec.Raw) -> Message | None:
    """None for a kind of message that a later release added."""
    try:
        return decode_with(_messages, data)
    except Malformed:
        if decode_with(_tags, data).type in _KNOWN:
            raise
        return None


def decode_with(decoder: msgspec.msgpack.Decoder[T], data: bytes | msgspec.Raw) -> T:
    try:
        return decoder.decode(data)
    except (msgspec.DecodeError, ValueError, RecursionError, OverflowError) as error:
        raise Malformed(str(error)[:200]) from None
