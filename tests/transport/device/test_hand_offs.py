"""Whole ranks in two processes, with pools on TEST_DEVICE."""

import signal

import pytest

import kvbus
from tests.support.fleet import Remote, begin, both_ways, fails, grid, hand_off, succeeds
from tests.support.layouts import PAIRS
from tests.support.oracle import DEVICE

pytestmark = [pytest.mark.gpu, pytest.mark.long, pytest.mark.xdist_group("device")]
on_a_real_gpu = pytest.mark.skipif(DEVICE == "cpu:0", reason="it needs TEST_DEVICE to be a GPU")

# The interpreter is slow, so it takes the pairs that differ most.
HARD = [
    "TP2 to TP3",
    "head-major on both",
    "opaque heads",
    "tiles of 8 to 4",
    "all state, and all sizes differ",
]


def new_process():
    return Remote(kind="tests.transport.device.mirrored:MirroredHost")


def on_device(shapes):
    return [{**shape, "device": DEVICE, "form": _form(shape)} for shape in shapes]


def _form(shape):
    return "wrapped" if shape.get("form", "raw") == "raw" else shape["form"]


@pytest.fixture(scope="module")
def two_processes():
    remotes = new_process(), new_process()
    yield remotes
    for remote in remotes:
        remote.child.stop()


@pytest.mark.parametrize("pair", HARD if DEVICE == "cpu:0" else PAIRS)
def test_ipc_is_chosen_and_converts_any_layout(across, pair):
    prefill, decode = across(*map(on_device, PAIRS[pair]), device_bytes="16MiB")
    _, received = hand_off(prefill, decode, 48, chunk_pages=100, prefix=20)
    assert {result["transport"] for result in received} == {"ipc"}


@pytest.mark.parametrize("transport", ["ipc", "shm", "tcp"])
def test_with_the_checksum_and_aux_on_the_device(across, transport):
    shapes = map(on_device, PAIRS["FP8 with scales"])
    options = {"transports": [transport], "aux_over_shm": transport != "tcp", "checksum": True}
    hand_off(*across(*shapes, device_bytes="16MiB", **options), chunk_pages=100)


@pytest.mark.parametrize("host_side", [0, 1], ids=["from the host", "to the host"])
def test_between_host_and_device_the_checksums_agree(fleet, two_processes, host_side):
    hosts = []
    for side, role in enumerate(("prefill", "decode")):
        shapes, on = (grid(), None) if side == host_side else (on_device(grid()), two_processes[0])
        hosts.append(fleet.start(role, f"{role[0]}0", shapes, on=on, checksum=True))
    assert hand_off(*hosts, chunk_pages=100)[1][0]["transport"] == "shm"
    two_processes[0].close()


@on_a_real_gpu
@pytest.mark.parametrize("transport", ["ipc", "shm", "tcp"])
def test_a_large_room_allocates_nothing_and_breaks_no_capture(across, transport):
    shapes = on_device(grid(layers=8, heads=8, dim=128, page_size=16, pages=260))
    hosts = prefill, decode = across(shapes, shapes, transports=[transport], checksum=True)
    prefill.open(1)
    prefill.send(1, 4096)
    for host in hosts:
        host.begin_capture()
    before = [host.allocations() for host in hosts]
    decode.open(1, "p0")
    decode.init(1, 4096)
    prefill.reach(1, "Success")
    assert [host.allocations() for host in hosts] == before
    assert [host.end_capture() for host in hosts] == [1, 1]
    succeeds(prefill, decode, 1)


@on_a_real_gpu
@pytest.mark.parametrize("victim", [0, 1], ids=["prefill", "decode"])
def test_a_killed_peer_does_not_fault_the_survivor(fleet, victim):
    shapes = on_device(grid(layers=8, heads=8, dim=128, page_size=16, pages=260))

    def start(role):
        fleet.callback((remote := new_process()).child.stop)
        return fleet.start(role, f"{role[0]}0", shapes, on=remote, transports=["ipc"])

    hosts = prefill, decode = [start("prefill"), start("decode")]
    decode.hold_unpacking(True)
    room = begin(prefill, decode, 4096, chunk_pages=4096)
    decode.await_held_unpacking()
    hosts[victim].signal(signal.SIGKILL)
    hosts[victim].child.wait(60)
    hosts[1 - victim].hold_unpacking(False)
    fails(room, "peer_lost", [], hosts[1 - victim])
    hosts[victim] = start(("prefill", "decode")[victim])
    hand_off(*hosts, 4096, chunk_pages=4096)


@on_a_real_gpu
def test_a_room_waits_for_the_engines_kernels_and_the_caller_does_not(fleet):
    import torch

    layout = kvbus.KVLayout.mla(layers=2, latent_dim=512, dtype="bfloat16", page_size=16)
    source, target = (kvbus.KVPool.allocate(layout, pages=64, device=DEVICE) for _ in range(2))
    sender = fleet.manager("prefill", "p0", source).sender(1)
    receiver = fleet.manager("decode", "d0", target).receiver("p0", 1)
    here, there = (torch.randperm(64, device=DEVICE)[:40] for _ in range(2))
    sent, received = source.tensors(), target.tensors()
    sent[0].normal_(), sent[0].zero_(), here.to("cpu", non_blocking=True)  # loading these blocks
    with torch.cuda.device(DEVICE):
        torch.cuda._sleep(2_000_000_000)  # about a second
        for ours, theirs in zip(sent, received, strict=True):
            ours.normal_()
            theirs.zero_()
        (computed := torch.cuda.Event()).record()
    receiver.init(there, ready=computed)
    sender.init()
    sender.send(here, ready=computed)
    assert not computed.query()
    assert (receiver.wait(60), receiver.error) == (kvbus.KVPoll.Success, None)
    assert all(torch.equal(a[here], b[there]) for a, b in zip(sent, received, strict=True))


@pytest.mark.parametrize("path", ["ipc", "direct"])
def test_ranks_of_role_both_send_and_receive_on_their_devices(fleet, two_processes, path):
    for remote in two_processes:
        fleet.callback(remote.close)
    assert both_ways(fleet, on_device(grid()), {"transports": [path]}, two_processes) == {path}
