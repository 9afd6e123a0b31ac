"""Garbled messages between live nodes, in the simulator. No message may make a node raise."""

import contextlib
import random
from unittest import mock

import msgspec

from kvbus.messages import codec
from tests.sim import links
from tests.sim.callers import ReceiverPart, SenderPart
from tests.sim.episode import Episode

ODD = [None, True, -1, 0, 1, 2, 3, 255, 1 << 24, 1 << 62, (1 << 64) - 1, 0.5, float("nan")]
ODD += [
    "",
    "kv",
    "aux",
    "x" * 600,
    "Plan",
    "Status",
    "Registration",
    "prefill",
    "decode",
    "started",
]
ODD += [b"", b"\xff" * 8, [], [[0] * 5], {}, {"x": 1}, {"code": "", "message": ""}]


def mutate(value, rng):
    """Change one thing, somewhere inside."""
    if isinstance(value, dict | list) and value and rng.random() < 0.97:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if rng.random() < 0.1:
            del value[key]
        else:
            value[key] = mutate(value[key], rng)
        return value
    if type(value) is int and rng.random() < 0.6:
        return min(abs(value + rng.choice([-1, 1, 2, 1000])), (1 << 64) - 1)
    return rng.choice(ODD)


def garble(data, rng):
    if rng.random() < 0.15:
        at = rng.randrange(len(data))
        return data[:at] + rng.choice([b"", rng.randbytes(1) + data[at + 1 :]])
    return msgspec.msgpack.encode(mutate(msgspec.msgpack.decode(data), rng))


def fuzz(seed):
    """Returns how many messages the nodes rejected."""
    rng = random.Random(seed)
    encode_packet, encode_message = codec.encode_packet, codec.encode_message

    def packet(sender, body):
        data = encode_packet(sender, body)
        return garble(data, rng) if rng.random() < 0.03 else data

    def message(original):
        raw = encode_message(original)
        return msgspec.Raw(garble(bytes(raw), rng) or b"\0") if rng.random() < 0.05 else raw

    with contextlib.ExitStack() as patches:
        for owner, name, stand_in in (
            (codec, "encode_packet", packet),
            (codec, "encode_message", message),
            # A peer that lies can misplace its own data, so the simulator's checks of it are off.
            (links, "cells_of", lambda *_, **__: [None]),
            (links.Inlet, "store", lambda *_: None),
            (SenderPart, "_check_success", lambda _: None),
            (ReceiverPart, "_check_success", lambda _: None),
        ):
            patches.enter_context(mock.patch.object(owner, name, stand_in))
        episode = Episode(seed, rooms=150)
        episode.storm()
        if episode.mode == "revocable":  # a one-sided room whose messages lied can't be drained
            episode.settle()
    return sum(p.node.counters["rejected_messages"] for p in episode.world.processes.values())
