"""tests/golden/v1.txt holds what version 1 put on the wire. Never change a line of it."""

import typing
from pathlib import Path

import msgspec
import numpy as np
import pytest

from kvbus.layout.moves import Move, Sections
from kvbus.layout.planner import Route
from kvbus.layout.spec import BufferSpec, PoolSpec, Position
from kvbus.messages import codec, fleet, wire
from kvbus.messages.subjects import Subjects
from kvbus.observability.timeline import RankTimeline
from kvbus.transport import auth_listener, shm, staging, stream, tcp
from kvbus.transport.checksums import Checksums
from kvbus.transport.copy.span import Span
from kvbus.transport.engines import peer

POSITION = Position(tp=1, tp_size=2, pp=0, pp_size=3, dp=4, dp_size=5)
POOL = PoolSpec(
    "llama", ("k", "v"), 6, 8, 128, "bfloat16", 16, POSITION, 0, 2,
    (
        BufferSpec("kv", "k", 1, "bfloat16", 4, 4, 8, 99, 16, 256, 16384, 1024, 256),
        BufferSpec("kv", "k", 0, "bfloat16", 4, 4, 8, 99, 16, 256, 16384, 1024, 256),
        BufferSpec("swa", "k", 0, "bfloat16", 4, 4, 8, 9, 16, 256, 16384, 1024, 256, window=32),
        BufferSpec("aux", "0", 0, "uint8", 0, 1, 1, 64, 1, 24, 24, 24, 24, False, False),
    ),
)  # fmt: skip
FAILURE = wire.Failure("aborted", "the client left")
ROUTES = (Route(0, 0, 1, 2, 2), Route(1, 1, 0, 0, 4), Route(2, 2, 0, 0, 4), Route(3, 3, 0, 0, 1))
DESTINATION = peer.Destination(b"engine", [(4096, 99, "cuda:0")], [(0, 8), None], 4096, 20.0)
PROBE = peer.Probe(b"destination", 16, b"nonce")
BIG = (1 << 64) - 1

IN_A_CHANNEL = [
    wire.Registration("p0", POOL, 5.0, (wire.Offer("tcp", b"\1"),), wire.Offer("shm", b"\2"), True),
    wire.Plan(ROUTES, "tcp", True, True, FAILURE, "mori: no route", True),
    wire.Leaving((1, BIG)),
    wire.Open(1, BIG, "lora", "7"),
    wire.TransferInfo(1, 32, True, 16, {"swa": 2}, True, {"kv": bytes(16)}),
    wire.Progress(1),
    wire.Status(1, FAILURE, True, 32, {"swa": 2}, 4096, 0.25, b"aux", bytes(16)),
]
ON_THE_BUS = [
    wire.Lookup("p0"),
    wire.Presence("alias", "p0", "prefill", POSITION, 16, False, "draining"),
    wire.Locate("p0", ((1, BIG),)),
    wire.Located("p0", 4, (1,)),
    wire.Missing("d0", POSITION),
    wire.Claim(),
    wire.Pulse(True),
    wire.Frame(BIG, 2, 3, 4, b"batch", True, 5),
    wire.Reset(BIG, 2, FAILURE, True),
]
RANK = fleet.RankId("prefill", "p0", POSITION, BIG)
OF_THE_FLEET = [
    fleet.Report(RANK, 1, 2.0, (fleet.Series("kvbus_wire_seconds", ("a",), 0.5, (1, 2)),), True),
    fleet.Part(BIG, 1, 2, 3, b"slice", 4.0, (BIG,)),
    fleet.Order("abort", {"room": "1"}, True),
    fleet.Answer(RANK, False, "no", [1]),
    fleet.Worker(
        id=BIG,
        role="decode",
        name="d0",
        model="model",
        url="http://[::1]:80",
        secret="secret",
        accepting=True,
        running=3,
        weights_version="7",
        leaving=True,
    ),
    RankTimeline([(0.5, "opened the room")], 4096, "tcp", FAILURE, "a chunk"),
]


def golden(name):
    lines = (Path(__file__).parents[1] / "golden" / "v1.txt").read_text().splitlines()
    return bytes.fromhex(dict(line.split() for line in lines)[name])


def name_of(message):
    return {"RankTimeline": "Story"}.get(name := type(message).__name__, name)  # it has no tag


@pytest.mark.parametrize("message", IN_A_CHANNEL, ids=name_of)
def test_a_version_1_channel_message_is_read(message):
    (raw,) = codec.decode_batch(golden(name_of(message)))
    assert codec.decode_message(raw) == message


@pytest.mark.parametrize("body", ON_THE_BUS, ids=name_of)
def test_a_version_1_packet_is_read(body):
    assert codec.decode_packet(golden(name_of(body))) == wire.Packet(1, BIG, body)


@pytest.mark.parametrize("message", IN_A_CHANNEL + ON_THE_BUS, ids=name_of)
def test_what_is_sent_today_still_has_all_that_version_1_reads(message):
    def contains(new, old):
        if isinstance(old, dict):
            return all(key in new and contains(new[key], old[key]) for key in old)
        if isinstance(old, list):
            return len(new) >= len(old) and all(map(contains, new, old))
        return new == old

    if message in ON_THE_BUS:
        today = codec.encode_packet(BIG, message)
    else:
        today = codec.encode_batch([codec.encode_message(message)])
    assert contains(*map(msgspec.msgpack.decode, (today, golden(name_of(message)))))


@pytest.mark.parametrize("message", OF_THE_FLEET, ids=name_of)
def test_a_version_1_fleet_message_is_read(message):
    assert fleet.decode(type(message), golden(name_of(message))) == message


def test_a_checksum_is_as_in_version_1():
    data = np.arange(3 * 1536).astype(np.uint8) // 3
    checksum = Checksums(Sections(POOL, POOL, ROUTES)).of(
        Move(1, 0, 2, 0, 5, 3), Span.flat(data), None
    )
    assert checksum.to_bytes(16, "little") == golden("checksum")


def test_every_message_has_a_golden_copy():
    kinds = {*typing.get_args(wire.Message), *typing.get_args(wire.Body)}
    assert kinds == set(map(type, IN_A_CHANNEL + ON_THE_BUS))


def test_a_field_from_a_later_release_is_ignored():
    packet = msgspec.msgpack.decode(golden("Lookup"))
    packet["body"]["later"] = packet["later"] = [1]
    assert codec.decode_packet(msgspec.msgpack.encode(packet)).body == wire.Lookup("p0")


def test_the_data_plane_is_as_in_version_1():
    decode = msgspec.msgpack.decode
    assert stream.HEADER.pack(stream.MAGIC, BIG, 1, 2, 3, 4, 5, 6) == golden("header")
    assert decode(golden("tcp"), type=tcp.ListenerAddress) == tcp.ListenerAddress(
        "::1", 80, b"secret"
    )
    assert decode(golden("shm"), type=shm._Descriptor) == shm._Descriptor(b"n", b"secret", [0, 64])
    assert decode(golden("shm-guest"), type=shm._DecodeDescriptor) == shm._DecodeDescriptor(
        4, [0, 1]
    )
    assert decode(golden("destination"), type=peer.Destination) == DESTINATION
    assert decode(golden("probe"), type=peer.Probe) == PROBE
    assert (peer.BLOCK_BYTES.format, peer.GRANT.format, staging.SLOTS) == ("<I", "<I", 32)
    assert (shm.rings.SLOT_BYTES, shm.rings.SPREAD_BYTES) == (1 << 20, 4 << 20)
    assert (shm.rings.SMALL_SLOTS, shm.rings.MOST_RINGS, shm.rings.MOST_SLOTS) == (4, 8, 2)
    assert auth_listener._HELLO_BYTES == 32
    # Headers name sections and routes by number, so both ends must order them alike.
    order = [
        (s.index, [route.target for route in s.routes]) for s in Sections(POOL, POOL, ROUTES).all
    ]
    assert order == [("aux", [3]), ("kv", [1, 0]), ("swa", [2])]


def test_subjects_are_as_in_version_1():
    subjects = Subjects("a.b")
    assert [subjects.inbox(255), subjects.find("10.0.0.5:8"), subjects.news("é*")] == [
        "kvbus.a%2Eb.rank.00000000000000ff",
        "kvbus.a%2Eb.find.10%2E0%2E0%2E5%3A8",
        "kvbus.a%2Eb.news.%C3%A9%2A",
    ]
    assert subjects.seat("prefill", "p0", POSITION) == "kvbus.a%2Eb.seat.prefill.p0.4-0-1"
    assert [subjects.metrics(1), subjects.control("*"), subjects.control(None)] == [
        "kvbus.a%2Eb.metrics.0000000000000001",
        "kvbus.a%2Eb.control.named.%2A",
        "kvbus.a%2Eb.control.all",
    ]
