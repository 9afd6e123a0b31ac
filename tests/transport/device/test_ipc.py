"""ipc, through the production driver calls: when it is chosen, and what a lost peer leaves."""

import signal

import pytest

from tests.support.fleet import begin, fails, grid, hand_off
from tests.support.host import until
from tests.support.oracle import CANARY

pytestmark = pytest.mark.xdist_group("deferred")

SMALL = {"device_bytes": "16MiB"}
LARGE = grid(layers=4, dim=256, page_size=16, pages=70)  # 1,024 tokens are more than the staging
FAST = {"fast": True}


def link_of(host):
    (link,) = host.health()["links"]
    return link["transport"], link["passed_over"]


@pytest.mark.parametrize("visible", [[0, 1], [1, 0]], ids=["same numbers", "other numbers"])
def test_it_is_chosen_unasked(on_gpus, visible):
    prefill, decode = on_gpus(decode_gpu={"visible": visible}, **SMALL)
    hand_off(prefill, decode)
    assert link_of(prefill) == link_of(decode) == ("ipc", "")
    assert prefill.misdeeds() == decode.misdeeds() == []


@pytest.mark.parametrize(
    ("gpu", "why"),
    [
        ({"visible": [1]}, "can't see prefill's GPU-00000000-0000-0000-0000-000000000000; list it"),
        ({"peer_access": False}, "000000000001 has no peer access to prefill's GPU-"),
    ],
)
def test_a_gpu_out_of_reach_is_passed_over_loudly(on_gpus, gpu, why):
    prefill, decode = on_gpus(decode_gpu=gpu, **SMALL)
    hand_off(prefill, decode)
    for host in (prefill, decode):
        transport, passed_over = link_of(host)
        assert (transport, why in passed_over) == ("shm", True)
        assert host.health()["counters"]["transport_fallbacks"] == 1
    assert (decode.driver_holds(), decode.misdeeds()) == (0, [])


def test_closing_gives_back_all_of_the_shared_memory(on_gpus):
    prefill, decode = on_gpus(**SMALL)
    hand_off(prefill, decode)
    assert min(prefill.driver_holds(), decode.driver_holds()) > 0
    prefill.close()
    until(lambda: prefill.driver_holds() == decode.driver_holds() == 0)


@pytest.mark.parametrize("victim", [0, 1], ids=["prefill", "decode"])
def test_a_peer_killed_in_mid_room_leaves_nothing_held(fleet, on_gpus, new_process, victim):
    hosts = list(on_gpus())
    healthy, hosts[victim] = hosts[victim], new_process()
    fleet.callback(hosts[victim].child.stop)
    healthy.close()
    prefill, decode = on_gpus(LARGE, LARGE, FAST, on=hosts, **SMALL)
    survivor = hosts[1 - victim]
    held = survivor.driver_holds()
    hand_off(prefill, decode)

    decode.hold_unpacking(True)
    room = begin(prefill, decode, 1024, chunk_pages=64)
    decode.await_held_unpacking()
    hosts[victim].signal(signal.SIGKILL)
    hosts[victim].child.wait(60)
    survivor.hold_unpacking(False)  # on decode, its kernel now reads a dead process's staging
    fails(room, "peer_lost", [], survivor)
    until(lambda: survivor.driver_holds() == held and survivor.slots_taken() == 0)
    assert survivor.misdeeds() == []

    role = ("prefill", "decode")[victim]
    shapes = [{**LARGE[0], "form": "wrapped", "device": f"cuda:{victim}"}]
    healthy.configure(FAST)
    hosts[victim] = fleet.start(role, f"{role[0]}0", shapes, on=healthy, **SMALL)
    assert hand_off(*hosts, 1024, chunk_pages=64)[1][0]["transport"] == "ipc"


@pytest.mark.parametrize("aborter", [0, 1], ids=["sender", "receiver"])
def test_after_an_abort_in_mid_room_no_byte_lands(on_gpus, aborter):
    hosts = prefill, decode = on_gpus(LARGE, LARGE, FAST, **SMALL)
    hand_off(prefill, decode)
    decode.hold_unpacking(True)
    room = begin(prefill, decode, 1024, chunk_pages=64)
    decode.await_held_unpacking()
    hosts[aborter].abort(room, "no longer wanted")
    assert decode.await_error(room)[0]["state"] == "Transferring"  # a kernel may still write
    decode.hold_unpacking(False)
    fails(room, "aborted", ["no longer wanted"], decode, prefill)
    decode.wipe(CANARY ^ 0xFF)
    prefill.open(1)  # it follows the rest of the aborted room, and may change only its own pages
    decode.open(1, "p0")
    decode.init(1, 5)
    prefill.send(1, 5)
    assert [(r["state"], r["wrong"]) for r in decode.wait(1)] == [("Success", [])]


def test_a_stuck_peer_holds_up_no_other(fleet, on_gpus, new_process):
    prefill, stuck = on_gpus(LARGE, LARGE, FAST, **SMALL)
    other = new_process()
    fleet.callback(other.child.stop)
    other.configure(FAST)
    shapes = [{**LARGE[0], "form": "wrapped", "device": "cuda:1"}]
    fleet.start("decode", "d1", shapes, on=other, **SMALL)
    stuck.hold_unpacking(True)
    begin(prefill, stuck, 1024, chunk_pages=64)
    stuck.await_held_unpacking()
    hand_off(prefill, other, 1024, chunk_pages=64)
    assert prefill.slots_taken()
    stuck.hold_unpacking(False)
