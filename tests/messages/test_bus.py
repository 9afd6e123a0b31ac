"""A Bus on real servers whose limits, logins and addresses change under it."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import time

import pytest
import trustme
from nats.aio.client import Client

import kvbus
from kvbus import control
from kvbus.messages import bus as bus_module
from kvbus.messages import parts
from kvbus.messages.access import Access
from kvbus.messages.bus import Bus
from kvbus.messages.bus_client import BusClient
from kvbus.tools.local.nats_server import NatsServer
from tests.support.engine_commands import LoadAdapter, handle
from tests.support.fleet import Fleet, grid, hand_off
from tests.support.host import PATIENCE_S, until


class Owner:
    """Notes all that its Bus tells it."""

    def __init__(self):
        self.messages, self.lost, self.complaints = [], [], []
        self.back = self.dropped = 0

    def bus_message(self, subject, data, reply_to):
        self.messages.append(data)

    def bus_lost(self, reason):
        self.lost.append(reason)

    def bus_back(self):
        self.back += 1

    def bus_denied(self, reason):
        raise AssertionError(reason)

    def bus_dropped(self):
        self.dropped += 1


@contextlib.asynccontextmanager
async def running(url, **login):
    owner = Owner()
    bus = Bus(Access.parse(url, **login), "test", "replies", 10, owner, owner.complaints.append)
    await bus.connect()
    carrier = asyncio.ensure_future(bus.run())
    try:
        bus.subscribe("echo")
        await bus.flush(PATIENCE_S)
        yield bus, owner
    finally:
        carrier.cancel()
        await bus.close()


async def soon(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        await asyncio.sleep(0.002)


def restart(server, config):
    server.stop()
    server._config = config
    server.start()


def test_an_aux_row_crosses_a_server_that_came_back_with_a_lower_limit(server_binary):
    with NatsServer(server_binary, "") as server, Fleet(server.url) as fleet:
        prefill, decode = fleet.pair(grid(aux_bytes=40_000), aux_over_shm=False)
        hand_off(prefill, decode)
        restart(server, "max_payload: 32KB")
        hand_off(prefill, decode)


def test_a_large_command_and_its_answer_are_cut_for_the_current_server(server_binary):
    with NatsServer(server_binary, "") as server, Fleet(server.url) as fleet:
        handle(fleet.start("decode", "d0"), LoadAdapter, lambda _, command: [command.name])
        with control.Client(nats=server.url, cluster=fleet.options["cluster"]) as operator:
            restart(server, "max_payload: 32KB")
            name = os.urandom(50_000).hex()
            result = until(lambda: (r := operator.send("d0", LoadAdapter(name), 5)).ok and r)
            assert result.replies[0].value == [name]


@pytest.mark.parametrize("limits", [(60_000, 50_000), (64 << 10, 32 << 10), (32 << 10, 64 << 10)])
def test_parts_that_were_cut_for_two_limits_are_never_mixed(limits):
    message, joiner = os.urandom(70_000), parts.Joiner()
    before, after = (parts.cut(1, 1, message, limit) for limit in limits)
    joined = [joiner.add(part) for part in before[1:] + after]
    assert [whole for whole in joined if whole] == [message]


def test_a_message_over_the_limit_is_counted_and_logged_once_and_costs_no_connection(
    server_binary, caplog
):
    async def main(server):
        async with running(server.url) as (bus, owner):
            restart(server, "max_payload: 32KB")
            await soon(lambda: owner.lost)
            assert bus.max_payload in (1 << 20, 32 << 10)  # and it does not raise in the outage
            await soon(lambda: owner.back)
            assert bus.max_payload == 32 << 10
            for size in (32769, 40_000, 32768):
                bus.publish("echo", bytes(size))
            await soon(lambda: owner.messages or owner.back > 1)
            assert (owner.messages, owner.dropped, owner.back) == ([bytes(32768)], 2, 1)

    with NatsServer(server_binary, "") as server:
        asyncio.run(main(server))
    assert caplog.text.count("max_payload is 32768") == 1


def test_an_accounts_own_limit_is_the_limit(server_binary):
    async def main(url):
        async with running(url, user="u", password="p") as (bus, _):
            return bus.max_payload

    config = "accounts { A { users: [{user: u, password: p}], limits { max_payload: 20000 } } }"
    with NatsServer(server_binary, config) as server:
        assert asyncio.run(main(server.url)) == 20000


@pytest.mark.long
@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("max_payload: 8KB", "max_payload is 8192, and kvbus needs 16384"),
        ('authorization { token: "renewed" }', "Authorization Violation"),
    ],
)
def test_a_server_that_comes_back_unusable_is_named_until_it_is_mended(
    server_binary, caplog, monkeypatch, config, cause
):
    monkeypatch.setattr(bus_module, "REFUSED_PAUSE_S", 0.01)
    dials, dial = [], Bus._dial
    monkeypatch.setattr(Bus, "_dial", lambda *args: dials.append(1) or dial(*args))
    with NatsServer(server_binary, "") as server, Fleet(server.url) as fleet:
        prefill = fleet.start("prefill", "p0")
        restart(server, config)
        until(lambda: cause in (prefill.health().reason or ""))
        enough = len(dials) + 10
        until(lambda: len(dials) > enough)
        assert cause in prefill.health().reason
        assert caplog.text.count(cause) == 1
        restart(server, "")
        until(lambda: prefill.health().ready)
        hand_off(prefill, fleet.start("decode", "d0"))


def test_a_listener_that_raises_is_logged_once_and_told_each_time(nats, caplog):
    async def main():
        async with running(nats.url) as (bus, owner):
            bus.subscribe("broken", lambda data: {}["no such key"])
            for _ in range(50):
                bus.publish("broken", b"")
            await soon(lambda: owner.dropped == 50)
            return owner

    owner = asyncio.run(main())
    assert owner.complaints == ["the listener on broken raised KeyError: 'no such key'"] * 50
    assert [(r.levelno, r.exc_info[0]) for r in caplog.records] == [(logging.ERROR, KeyError)]


def test_a_service_client_whose_carrier_dies_says_so(own_nats, caplog):
    async def main():
        async with BusClient(Access.parse(own_nats.url), "c", "metrics") as client:
            client.bus_lost = lambda reason: 1 / 0
            connection = client.bus._client
            own_nats.stop()
            await soon(lambda: client.trouble)
            await connection.discard()
            return client.trouble

    assert "ZeroDivisionError" in asyncio.run(main())
    assert "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize("second_is_for", ["localhost", "127.0.0.1", "elsewhere.test"])
def test_failing_over_under_tls_to_a_member_advertised_by_address(
    server_binary, tmp_path, second_is_for
):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")

    def member(name, route_port, routes=""):
        pem = tmp_path / f"{route_port}.pem"
        authority.issue_cert(name).private_key_and_cert_chain_pem.write_to_path(pem)
        return NatsServer(
            server_binary,
            f'tls {{ cert_file: "{pem}", key_file: "{pem}" }}\n'
            f'cluster {{ name: c, listen: "127.0.0.1:{route_port}", routes: [{routes}] }}',
        )

    async def main(first, route_port):
        url, ca = f"tls://localhost:{first.port}", str(tmp_path / "ca.pem")
        async with running(url, ca_file=ca) as (bus, owner):
            with member(second_is_for, -1, f'"nats://127.0.0.1:{route_port}"'):
                await soon(lambda: bus._client.discovered_servers)
                first.stop()
                await soon(lambda: owner.back or "certificate" in "".join(owner.lost))
                return owner.back

    with socket.create_server(("127.0.0.1", 0)) as free:
        route_port = free.getsockname()[1]
    with member("localhost", route_port) as first:
        assert asyncio.run(main(first, route_port)) == (second_is_for != "elsewhere.test")


def test_a_nats_py_that_lacks_a_private_name_is_refused_at_start(fleet, monkeypatch):
    init = Client.__init__

    def renamed(client):
        init(client)
        client._flush_task = vars(client).pop("_flusher_task")

    monkeypatch.setattr(Client, "__init__", renamed)
    with pytest.raises(kvbus.BusError, match=r"can't use nats-py .*_flusher_task.*pip install"):
        fleet.start("prefill", "p0")


def test_fileno_is_the_socket_to_nats_from_the_login_to_the_close(own_nats):
    async def main():
        bus = Bus(Access.parse(own_nats.url), "test", "replies", 10, Owner())
        os.kill(own_nats.pid, signal.SIGSTOP)
        try:
            connecting = asyncio.ensure_future(bus.connect())
            await soon(bus.fileno)
            during_login = bus.fileno()
        finally:
            os.kill(own_nats.pid, signal.SIGCONT)
        await connecting
        assert bus.fileno() == during_login
        with socket.socket(fileno=os.dup(bus.fileno())) as copy:
            assert copy.getpeername()[1] == own_nats.port
        await bus.close()
        assert bus.fileno() is None

    asyncio.run(main())
