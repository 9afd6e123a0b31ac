"""Two hosts in network namespaces, with one wire for the bus and another for the pages."""

import contextlib
import secrets
import shutil
import subprocess

import pytest

from kvbus.tools.local.nats_server import NatsServer
from tests.support.fleet import BRISK, Fleet, begin, fails, hand_off, succeeds

WIRES = {"bus": "10.213.0", "data": "10.213.1"}


class Hosts:
    """NATS and prefill live in the first namespace, and decode in the second."""

    def __init__(self, stack):
        self.names = [f"kvbus-{secrets.token_hex(4)}" for _ in range(2)]
        for name in self.names:
            self._ip("netns", "add", name)
            stack.callback(self._ip, "netns", "delete", name)
            self._ip("-n", name, "link", "set", "lo", "up")
        first, second = self.names
        for wire, network in WIRES.items():
            self._ip(
                "-n", first, "link", "add", wire, "type", "veth", "peer", wire, "netns", second
            )
            for number, name in enumerate(self.names, 1):
                self._ip("-n", name, "address", "add", f"{network}.{number}/24", "dev", wire)
                self._ip("-n", name, "link", "set", wire, "up")

    def inside(self, number):
        return ["ip", "netns", "exec", self.names[number]]

    def set(self, state, *wires):
        for wire in wires:
            self._ip("-n", self.names[1], "link", "set", wire, state)

    def _ip(self, *arguments):
        subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True)


@pytest.fixture
def two_hosts(server_binary, tmp_path):
    if not shutil.which("ip"):
        pytest.skip("network namespaces need iproute2")
    with contextlib.ExitStack() as stack:
        try:
            hosts = Hosts(stack)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"can't make network namespaces: {error.stderr.strip()}")
        wrapper, address = tmp_path / "nats-server", f"{WIRES['bus']}.1"
        wrapper.write_text(
            f'#!/bin/sh\nexec {" ".join(hosts.inside(0))} "{server_binary}" "$@" -a {address}\n'
        )
        wrapper.chmod(0o755)
        server = stack.enter_context(NatsServer(wrapper))
        fleet = stack.enter_context(Fleet(server.url.replace("127.0.0.1", address)))

        def start(host=f"{WIRES['data']}.1", **options):
            remotes = [fleet.remote(hosts.inside(number)) for number in (0, 1)]
            prefill = fleet.start("prefill", "p0", on=remotes[0], host=host, **options)
            return hosts, prefill, fleet.start("decode", "d0", on=remotes[1], **options)

        yield start


def waiting_room(prefill, decode):
    prefill.open(1)
    decode.open(1, "p0")
    decode.init(1, 20)
    prefill.reach(1, "WaitingForInput")


def test_between_hosts_the_probe_picks_tcp_and_aux_goes_in_the_status(two_hosts):
    _, prefill, decode = two_hosts(host="auto")
    _, (received,) = hand_off(prefill, decode)
    assert (received["transport"], received["aux_path"]) == ("tcp", "status")


def test_a_listener_left_on_loopback_is_explained_on_both_sides(two_hosts):
    _, prefill, decode = two_hosts(host="127.0.0.1")
    words = ["another host", "127.0.0.1", "advertise_host"]
    fails(begin(prefill, decode), "transport", words, decode, prefill)


def test_a_transport_asked_for_by_name_does_not_become_another(two_hosts):
    _, prefill, decode = two_hosts(transports=["shm"])
    fails(
        begin(prefill, decode), "transport", ["shm: the peer is on another host"], decode, prefill
    )


def test_a_partitioned_host_is_lost_and_pairs_again_when_it_heals(two_hosts):
    hosts, prefill, decode = two_hosts(**BRISK)
    waiting_room(prefill, decode)
    hosts.set("down", "bus", "data")
    fails(1, "peer_lost", ["decode 'd0'"], prefill)
    # Without its own echo, decode can't tell who is at fault, so it waits.
    assert decode.outcomes(1)[0]["state"] == "Transferring"
    hosts.set("up", "bus", "data")
    fails(1, "peer_lost", [], decode)
    hand_off(prefill, decode)


def test_a_short_partition_loses_nothing(two_hosts):
    hosts, prefill, decode = two_hosts(peer_timeout=60)
    waiting_room(prefill, decode)
    hosts.set("down", "bus", "data")
    prefill.send(1, 20)
    prefill.reach(1, "Transferring")
    hosts.set("up", "bus", "data")
    succeeds(prefill, decode, 1)


@pytest.mark.long
def test_a_dead_data_path_under_a_live_bus_is_named_long_before_the_timeouts(two_hosts):
    hosts, prefill, decode = two_hosts(**BRISK)
    waiting_room(prefill, decode)
    hosts.set("down", "data")
    prefill.send(1, 20)
    fails(1, "transport", ["the link between", "broke"], decode, prefill)
    hosts.set("up", "data")
    hand_off(prefill, decode)
