"""A bus that loses, garbles, restarts and freezes."""

import asyncio
import contextlib
import gc
import os
import random
import signal
import socket

import msgspec
import nats as nats_py
import numpy as np
import psutil
import pytest

from kvbus import KVPoll
from kvbus.messages import codec, wire
from kvbus.tools.local.nats_server import NatsServer
from kvbus.transport.stream import StreamEnd
from tests.support.fleet import BRISK, Fleet, begin, fails, grid, hand_off, succeeds
from tests.support.host import until


def node_of(host):
    return host.managers[0]._actor.viewer


def assert_drained(prefill, decode):
    nodes = node_of(prefill), node_of(decode)

    def drained():
        pairings = [pairing for node in nodes for pairing in list(node.pairings.values())]
        rooms = [getattr(p, "transfers", None) or getattr(p, "rooms", None) for p in pairings]
        idle = all(pairing.channel.idle for pairing in pairings)
        return idle and not any([*rooms, nodes[0].rooms, *(node.open_rooms for node in nodes)])

    until(drained, "the tables to drain")


def carries(body, kind):
    if isinstance(body, wire.Frame):
        return kind.encode() in body.data or (kind == "ack" and not body.seq)
    return type(body).__name__ == kind


KINDS = ["Lookup", "Presence", "Locate", "Located", "Registration", "Plan", "Open"]


@pytest.mark.parametrize("mishap", ["dropped", "duplicated", "delayed past the next"])
@pytest.mark.parametrize("kind", [*KINDS, "TransferInfo", "Status", "ack"])
def test_each_message_may_be_lost_repeated_or_reordered(fleet, kind, mishap):
    prefill = fleet.start("prefill", "p0", grid(dp=2)[:1], dp_follows_room=False)
    decode = fleet.start("decode", "d0")
    struck = []

    def tamper(driver):
        publish, held = driver.publish, []

        def tampered(subject, body):
            if driver not in struck and carries(body, kind):
                struck.append(driver)
                held.extend([(subject, body)] * (mishap != "dropped"))
                if mishap != "duplicated":
                    return
            publish(subject, body)
            while held:
                publish(*held.pop())

        driver.publish = tampered

    for host in (prefill, decode):
        tamper(host.managers[0]._actor.viewer.driver)
    hand_off(prefill, decode)
    assert_drained(prefill, decode)
    assert struck


def test_malformed_messages_are_counted_and_dropped(fleet):
    prefill, decode = fleet.pair()
    hand_off(prefill, decode)
    good = codec.encode_packet(1, wire.Lookup("p0"))
    pack = msgspec.msgpack.encode
    junk = [
        b"",
        good[:-3],
        random.Random(0).randbytes(200),
        pack([1, 2, 3]),
        pack({"version": 1, "sender": "me", "body": {"type": "Lookup", "name": "p0"}}),
        pack({"version": 1, "sender": 1, "body": {"type": "Nonsense"}}),
        pack({"version": 2, "sender": 1, "body": {"type": "Lookup", "name": "p0"}}),
        b"\x91" * 100_000,
    ]
    subjects = {
        host: list(host.managers[0]._actor.viewer.driver._bus._subjects)
        for host in (prefill, decode)
    }

    async def send():
        client = await nats_py.connect(fleet.options["nats"])
        for subject in set().union(*subjects.values()):
            for data in junk:
                await client.publish(subject, data)
        await client.drain()

    asyncio.run(send())
    for host, own in subjects.items():
        probes = sum(".control." in subject for subject in own)  # where b"" is no mistake
        count = len(own) * len(junk) - probes
        until(lambda: host.health().counters["rejected_messages"] == count)  # noqa: B023
    hand_off(prefill, decode)


def test_an_unknown_message_in_a_channel_costs_only_itself(fleet):
    class FromTheFuture(msgspec.Struct, tag=True):
        news: str

    prefill, decode = fleet.pair()
    hand_off(prefill, decode)
    (pairing,) = node_of(decode).pairings.values()
    decode.managers[0]._actor.mailbox.post(pairing.send, FromTheFuture("hello"))
    hand_off(prefill, decode)
    assert prefill.health().counters["rejected_messages"] == 1
    assert pairing.alive


@pytest.mark.parametrize(
    "said", [b"", b"GET / HTTP/1.0\r\n\r\n", bytes(32), os.urandom(5000)], ids=len
)
def test_strangers_on_a_data_socket_are_turned_away(fleet, transport, said):
    prefill, decode = fleet.pair(transports=[transport])
    listener = (
        prefill.managers[0]._actor.viewer.driver._shared.transports._open[transport]._listener
    )
    with socket.socket(listener._socket.family) as stranger:
        stranger.settimeout(60)
        stranger.connect(listener._socket.getsockname())
        stranger.sendall(said)
        hand_off(prefill, decode)  # even while it stands there
        with contextlib.suppress(ConnectionResetError):
            assert stranger.recv(100) == b""
    until(lambda: prefill.health().counters["rejected_connections"] == 1)


FOREIGN = {
    "rows past the room": lambda ticket, move: (ticket, move._replace(target_row=8)),
    "rows in the cached prefix": lambda ticket, move: (ticket, move._replace(target_row=0)),
    "a route outside the plan": lambda ticket, move: (ticket, move._replace(end_route=999)),
    "a section outside the plan": lambda ticket, move: (ticket, move._replace(section=9)),
}


@pytest.mark.parametrize("lie", FOREIGN)
def test_a_foreign_write_is_refused(fleet, monkeypatch, transport, lie):
    prefill, decode = fleet.pair(grid(aux_slots=0), transports=[transport])
    send = StreamEnd._header
    with monkeypatch.context() as patch:
        lying = lambda self, t, m, *a, **k: send(self, *FOREIGN[lie](t, m), *a, **k)  # noqa: E731
        patch.setattr(StreamEnd, "_header", lying)
        fails(begin(prefill, decode, 8, prefix=4, below_layer=0), "protocol", ["peer sent"], decode)
    assert decode.wrong() == []
    hand_off(prefill, decode)


def test_a_peer_cannot_write_to_another_peers_room(fleet, monkeypatch):
    liar, decode = fleet.pair(grid(aux_slots=0), transports=["tcp"])
    fleet.start("prefill", "p1", grid(aux_slots=0))
    decode.open(1, "p1")
    decode.init(1, 8, below_layer=0)
    decode.reach(1, "Transferring")
    victim, send = decode.rooms[1][0][1]._status.room.ticket, StreamEnd._header
    with monkeypatch.context() as patch:
        patch.setattr(StreamEnd, "_header", lambda s, _, *a, **k: send(s, victim, *a, **k))
        room = begin(liar, decode, 8, below_layer=0)
        until(lambda: liar.outcomes(room)[0]["bytes"])
    hand_off(liar, decode)  # behind the lie on the same link; it compares the whole pool
    assert decode.outcomes(1)[0]["bytes"] == 0


def test_a_one_sided_sender_refuses_a_page_outside_the_receivers_pool(fleet):
    prefill, decode = fleet.pair(transports=["direct"])
    decode.managers[0]._table.checks._capacity["kv"] = 1 << 40
    prefill.open(1)
    decode.open(1, "p0")
    decode.rooms[1][0][1].init([1 << 30], 4)
    prefill.send(1, 4)
    fails(1, "protocol", ["outside its pool"], prefill, decode)
    assert decode.wrong() == []


@pytest.mark.parametrize("transport", ["tcp", "direct"])
def test_a_million_tokens_and_an_aux_row_over_the_payload_limit(fleet, transport):
    tokens = 1 << 20
    shape = grid(
        layers=1, heads=0, dim=1, page_size=1, pages=tokens, aux_slots=1, aux_bytes=3 << 20
    )
    prefill, decode = fleet.pair(shape, transports=[transport], aux_over_shm=False)
    _, (received,) = hand_off(prefill, decode, tokens, chunk_pages=tokens)
    assert received["aux_path"] == "status"


def test_a_small_payload_limit_is_respected(server_binary):
    with NatsServer(server_binary, "max_payload: 16KB") as server, Fleet(server.url) as fleet:
        hand_off(*fleet.pair(grid(layers=200, aux_bytes=100_000), aux_over_shm=False))


@pytest.mark.long
def test_abort_completion_and_clear_race_on_reused_ids(fleet):
    prefill, decode = fleet.pair()
    (p,), (d,) = prefill.managers, decode.managers
    source, target = p.pool.kv[0], d.pool.kv[0]
    rng = random.Random(0)
    for use in range(500):
        rooms = []
        for room in range(20):
            source[room] = use
            sender, receiver = p.sender(room), d.receiver("p0", room)
            sender.init(4)
            steps = [lambda: sender.send([room]), lambda: receiver.init([room], 4)]  # noqa: B023
            steps += rng.choice(
                [[], [], [sender.abort], [receiver.abort], [sender.clear, receiver.clear]]
            )
            rng.shuffle(steps)
            for step in steps:
                step()
            rooms.append((sender, receiver, len(steps) > 2))
        for sender, receiver, aborted in rooms:
            for handle in (sender, receiver):
                if handle.wait(60) is not KVPoll.Success:
                    assert (aborted, handle.error.code) == (True, "aborted"), handle
                handle.clear()
            if receiver.poll() is KVPoll.Success:
                assert np.all(target[receiver.room] == use)
    assert_drained(prefill, decode)


def in_flight(prefill, decode):
    """A room that has begun, whose last chunk is sent by the returned function."""
    prefill.open(1)
    decode.open(1, "p0")
    decode.init(1, 40)
    prefill.send(1, 40, 5, 1)
    prefill.reach(1, "Transferring")
    bank, sender = prefill.rooms[1][0]
    return lambda: sender.send(bank.lists_for(40, 1)["kv"][5:])


@pytest.mark.parametrize("outage", ["restart", "freeze"])
@pytest.mark.parametrize("transport", ["shm", "direct"])
def test_rooms_outlast_a_bus_outage_longer_than_peer_timeout(own_nats, outage, transport):
    with Fleet(own_nats.url) as fleet:
        prefill, decode = fleet.pair(transports=[transport], **BRISK)
        finish = in_flight(prefill, decode)
        own_nats.stop() if outage == "restart" else os.kill(own_nats.pid, signal.SIGSTOP)
        until(lambda: not (prefill.health().ready or decode.health().ready))
        assert decode.rooms[1][0][1].wait(1.5 * BRISK["peer_timeout"]) is KVPoll.Transferring
        finish()
        own_nats.start() if outage == "restart" else os.kill(own_nats.pid, signal.SIGCONT)
        succeeds(prefill, decode, 1)
        hand_off(prefill, decode)
        until(lambda: prefill.health().ready and decode.health().counters["bus_reconnects"])


def test_rooms_outlast_one_of_three_clustered_servers(server_binary):
    def route_port(server):
        listening = (c for c in psutil.Process(server.pid).net_connections() if not c.raddr)
        return next((c.laddr.port for c in listening if c.laddr.port != server.port), None)

    with contextlib.ExitStack() as stack:
        servers, routes = [], ""
        for _ in range(3):
            config = f"cluster {{ name: c, listen: '127.0.0.1:-1', routes: [{routes}] }}"
            servers.append(stack.enter_context(NatsServer(server_binary, config)))
            routes += f"'nats://127.0.0.1:{until(lambda: route_port(servers[-1]))}',"
        fleet = stack.enter_context(Fleet(servers[2].url))
        prefill = fleet.start("prefill", "p0")
        decode = fleet.start("decode", "d0", nats=servers[1].url)  # the rest it must discover
        finish = in_flight(prefill, decode)
        servers[1].stop()
        finish()
        succeeds(prefill, decode, 1)
        assert decode.health().counters["bus_reconnects"] == 1


def test_a_connection_that_is_reset_leaves_no_task_and_no_traceback(own_nats, caplog):
    with Fleet(own_nats.url) as fleet:
        prefill = fleet.start("prefill", "p0", peer_timeout=60)
        actor = prefill.managers[0]._actor

        def readers():
            gc.collect()  # which logs any task that was left behind
            return sum("_wait_for_msgs" in repr(task) for task in asyncio.all_tasks(actor._loop))

        os.kill(own_nats.pid, signal.SIGSTOP)
        until(lambda: psutil.Process(own_nats.pid).status() == psutil.STATUS_STOPPED)
        prefill.managers[0].add_alias("unread")  # a server that dies with unread bytes resets
        until(lambda: not actor.mailbox and not actor.viewer.driver._bus._queue)
        own_nats.stop()
        own_nats.start()
        until(lambda: prefill.health().counters["bus_reconnects"])
        until(lambda: readers() == len(actor.viewer.driver._bus._subjects))
    assert [record.getMessage() for record in caplog.records if record.name == "asyncio"] == []
