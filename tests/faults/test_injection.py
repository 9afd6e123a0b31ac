"""A thread start, allocation, socket call or device call fails or stalls, and costs one link.

`python -m tests.faults.injection SEED` replays a seed.
"""

import time

import pytest

from tests.faults.injection import SIDES, TOKENS, Fault, Rigs, path_of
from tests.faults.injection_host import ACTOR, MARK
from tests.support.fleet import BRISK, succeeds
from tests.support.host import until

pytestmark = pytest.mark.xdist_group("injection")

LONG = pytest.mark.long
SEEDS = [
    *sorted(range(20), key=path_of),
    *(pytest.param(seed, marks=LONG) for seed in sorted(range(20, 150), key=path_of)),
]


@pytest.fixture(scope="module")
def rigs(nats):
    with Rigs(nats.url) as rigs:
        yield rigs


@pytest.mark.parametrize("seed", SEEDS)
def test_a_seeded_fault_costs_at_most_one_room_and_is_named(rigs, seed):
    with rigs.on(path_of(seed)) as rig:
        print(rig.path, fault := rig.draw(seed))
        rig.run(fault)


@pytest.mark.parametrize("side", SIDES)
def test_a_rank_that_can_start_no_thread_refuses_only_the_new_pairing(rigs, side):
    with rigs.on("tcp") as rig:
        site = rig.site(side, ACTOR, "manager.link_threads.start", "start")
        errors = rig.run(Fault(side, site, 1, "RuntimeError", lasting=True))
    reason = f"{side} '{side[0]}0' could not set up a link: RuntimeError: {MARK}"
    assert [error.endswith(reason) for error in errors] == [True, True]


def test_senders_hear_why_when_each_new_link_breaks_as_it_opens(rigs):
    with rigs.on("tcp") as rig:
        site = rig.site("decode", "kvbus-in", "transport.stream._receive", "read")
        assert len(rig.run(Fault("decode", site, 1, "OSError", lasting=True))) == 2


@pytest.mark.parametrize(
    ("caller", "call", "effect"),
    [
        ("_accept", "register", "OSError"),
        ("_read_hello", "recv", "MemoryError"),
        ("_admit", "modify", "OSError"),
        ("_admit", "send_fds", "OSError"),
    ],
)
def test_a_listener_tells_the_peer_why_it_took_no_connection(rigs, caller, call, effect):
    with rigs.on("ipc") as rig:
        site = rig.site("prefill", "kvbus-ipc-listener", f"transport.auth_listener.{caller}", call)
        errors = rig.run(Fault("prefill", site, 1, effect))
    assert ["the peer's listener failed" in error for error in errors] == [True, True]


def test_a_rank_whose_listener_can_accept_nothing_is_not_ready(rigs):
    with rigs.on("ipc") as rig:
        prefill, decode = rig.hosts.values()
        site = rig.site(
            "prefill", "kvbus-ipc-listener", "transport.auth_listener._accept", "accept"
        )
        prefill.arm(site, 1, "OSError", True)
        prefill.open(2)
        decode.open(2, "p0")
        until(
            lambda: f"the ipc listener can take no connection: {MARK}" in rig.troubles(), timeout=10
        )
        prefill.disarm()
        decode.init(2, TOKENS)
        prefill.send(2, TOKENS)
        succeeds(prefill, decode, 2)
        rig.unpair("decode")


@pytest.mark.parametrize("side", SIDES)
def test_a_link_that_cannot_be_interrupted_stops_no_rank(rigs, side):
    with rigs.on("ipc") as rig:
        site = rig.site(side, ACTOR, "transport.stream.interrupt", "shutdown")
        assert rig.run(Fault(side, site, 1, "MemoryError")) == []


@pytest.mark.parametrize(
    ("side", "place"),
    [
        ("decode", ("kvbus-in", "transport.ipc._map", "map_shared")),
        pytest.param(
            "prefill", ("kvbus-ipc-out", "transport.device.pool_devices.bind", "bind"), marks=LONG
        ),
    ],
    ids=SIDES[::-1],
)
def test_device_set_up_that_outlasts_peer_timeout_holds_up_only_its_link(rigs, side, place):
    states = []

    def outlast(room):
        end = time.monotonic() + 1.25 * BRISK["peer_timeout"]

        def stays_ready():
            assert not rig.troubles()
            return time.monotonic() > end

        until(stays_ready)
        states.extend(host.outcomes(room)[0]["state"] for host in rig.hosts.values())

    with rigs.on("ipc") as rig:
        until(lambda: not rig.troubles())
        assert rig.run(Fault(side, rig.site(side, *place), 1, "stall"), outlast) == []
    assert len(states) == 2
    assert not {"Success", "Failed"} & set(states)
