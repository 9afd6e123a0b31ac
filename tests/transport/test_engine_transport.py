"""What every RDMA engine shares, over a small real one. tests/rdma has the real libraries."""

import logging

import pytest

from kvbus import KVBusError, KVPoll
from kvbus.config.settings import Settings
from kvbus.manager import transports
from kvbus.transport import registry
from kvbus.transport.engines.outlet import EngineOutlet
from kvbus.transport.staging import SLOTS
from tests.support import direct
from tests.support.fleet import begin, fails, grid, hand_off, succeeds
from tests.support.host import until
from tests.support.layouts import PAIRS

MODEL = {"layers": 2, "heads": 8, "dim": 128, "page_size": 16, "pages": 130}  # 8 KiB a token
DIRECT = {"transports": ["direct"], "staging_bytes": 4 << 20}


@pytest.fixture(autouse=True)
def _fresh_fabric():
    yield
    direct.fabric.set()
    direct.gate.set()
    direct.late_writes.clear()


@pytest.mark.parametrize("pair", PAIRS)
@pytest.mark.parametrize("way", ["in place where possible", "packed"])
def test_every_layout(fleet, monkeypatch, pair, way):
    monkeypatch.setattr(
        "kvbus.transport.engines.fragments.MIN_FRAGMENT_BYTES", (way == "packed") << 30
    )
    prefill = fleet.start("prefill", "p0", PAIRS[pair][0], **DIRECT)
    hand_off(prefill, fleet.start("decode", "d0", PAIRS[pair][1], **DIRECT), 37, prefix=8)


@pytest.mark.parametrize(
    ("source", "target"),
    [({"page_size": 1, "pages": 2100}, {"page_size": 1, "pages": 2100}), ({"tp": 4}, {})],
    ids=["B: pages of one token", "C: TP4 to TP1"],
)
def test_small_pieces_are_packed_through_a_staging_smaller_than_the_room(fleet, source, target):
    prefill = fleet.start("prefill", "p0", grid(**{**MODEL, **source}), **DIRECT)
    decode = fleet.start("decode", "d0", grid(**{**MODEL, **target}), **DIRECT)
    direct.written.clear()
    _, (received,) = hand_off(prefill, decode, 2048, chunk_pages=4096)
    assert received["bytes"] > 4 * DIRECT["staging_bytes"]
    assert received["bytes"] / len(direct.written) >= 64 << 10


def test_large_pages_are_written_in_place_and_neighbours_are_merged(fleet):
    prefill, decode = fleet.pair(grid(**MODEL), **DIRECT)
    hand_off(prefill, decode, 1)
    source, target = {"kv": [4, 5, 6, 9, 10]}, {"kv": [0, 1, 2, 3, 7]}
    prefill.banks[0].fill(1, source, 80)
    decode.banks[0].expect(1, target, 80)
    sender, receiver = prefill.managers[0].sender(1), decode.managers[0].receiver("p0", 1)
    direct.written.clear()
    receiver.init(target["kv"])
    sender.init()
    sender.send(source["kv"])
    assert (receiver.wait(60), decode.wrong()) == (KVPoll.Success, [])
    assert direct.written == [3 * 32768, 32768, 32768] * 4


@pytest.mark.parametrize(("tokens", "prefix"), [(80, 0), (75, 0), (80, 3), (75, 19), (30, 3)])
def test_whole_head_major_pages_are_one_run_each(fleet, monkeypatch, tokens, prefix):
    monkeypatch.setattr("kvbus.transport.engines.fragments.MIN_FRAGMENT_BYTES", 0)
    prefill, decode = fleet.pair(grid(**MODEL, form="head-major"), **DIRECT)
    hand_off(prefill, decode, 1)
    direct.written.clear()
    hand_off(prefill, decode, tokens, prefix=prefix, chunk_pages=9)
    whole = tokens // 16 - -(-prefix // 16)
    assert sum(size for size in direct.written if size >= 32768) == 4 * whole * 32768


@pytest.mark.parametrize("tp", [(1, 2), (2, 1)])
def test_head_major_pages_beside_scales_that_are_not(fleet, tp):
    shape = {**MODEL, "page_size": 64, "pages": 8, "form": "head-major", "extras": ["scales"]}
    hosts = [
        fleet.start(role, f"{role[0]}0", grid(size, **shape), **DIRECT)
        for role, size in zip(("prefill", "decode"), tp, strict=True)
    ]
    hand_off(*hosts, 256, chunk_pages=8)


def test_both_writes_that_wait_for_a_lease_end_with_their_link(fleet, monkeypatch):
    def write_after_the_lease(outlet, piece, progress):
        worker = piece.await_lease.__self__
        worker._lease_end, worker.extend_lease = 0.0, lambda until: None
        waited = piece._replace(await_lease=lambda: (waiting.append(1), worker.await_lease()))
        write(outlet, waited, progress)

    shapes = grid(**{**MODEL, "page_size": 1, "pages": 1100})
    prefill, decode = fleet.pair(shapes, fence_timeout=None, **DIRECT)
    write, waiting = EngineOutlet.write, []
    monkeypatch.setattr(EngineOutlet, "write", write_after_the_lease)
    room = begin(prefill, decode, 1000, chunk_pages=1000)
    until(lambda: len(waiting) == 2)
    (pairing,) = decode.managers[0]._actor.viewer.pairings.values()
    pairing.link._inlets[0].interrupt()
    fails(room, "peer_lost", [], decode)  # which takes the sender's word that no write is left


@pytest.mark.parametrize("staging", [(1, 7), (7, 1), (3, 4)])
def test_stagings_of_unequal_size(fleet, staging):
    shapes = grid(**{**MODEL, "page_size": 1, "pages": 1100})
    hosts = [
        fleet.start(role, f"{role[0]}0", shapes, transports=["direct"], staging_bytes=size << 20)
        for role, size in zip(("prefill", "decode"), staging, strict=True)
    ]
    hand_off(*hosts, 1025, chunk_pages=1025)


def test_pages_stay_held_after_the_engine_reports_a_failure_and_writes_on(fleet):
    prefill, decode = fleet.pair(grid(**MODEL), fence_timeout=2, **DIRECT)
    hand_off(prefill, decode)
    direct.fabric.clear()
    room = begin(prefill, decode, 32)
    fails(room, "transport", ["retry count exceeded"], prefill)
    assert "retry count exceeded" in decode.await_error(room)[0]["error"]
    direct.late_writes.pop()()
    assert decode.outcomes(room)[0]["state"] == "Transferring"
    assert set(decode.wrong()) <= {"aux"}  # the bytes did land, after the failure
    fails(room, "transport", [], decode)
    assert decode.rooms[room][0][1].stats.waiting_s >= 2


def test_a_late_write_into_staging_cannot_reach_another_room(fleet):
    shape = grid(**{**MODEL, "page_size": 1, "pages": 600})
    lost, decode = fleet.pair(shape, **DIRECT)
    hand_off(lost, decode)
    direct.gate.clear()
    direct.at_gate.clear()
    room = begin(lost, decode, 100, chunk_pages=100)
    assert direct.at_gate.wait(60)
    staging = (
        decode.managers[0]._actor.viewer.driver._shared.transports._open["direct"]._state.staging
    )
    (pairing,) = decode.managers[0]._actor.viewer.pairings.values()
    pairing.link._inlets[0].interrupt()
    decode.await_error(room)
    until(lambda: not pairing.link._inlets)
    held = {slot for slot in range(SLOTS) if staging._taken[slot]}

    slots = staging._memory.host_bytes[: SLOTS * staging.slot_bytes].reshape(SLOTS, -1)
    slots[...] = 0
    direct.gate.set()
    fails(room, "peer_lost", [], decode)  # once the write has landed, and the sender has said so
    dirty = {slot for slot in range(SLOTS) if slots[slot].any()}
    assert dirty
    assert dirty <= held
    until(lambda: staging.free_slots == SLOTS)
    hand_off(lost, decode, 500, chunk_pages=500)


def test_rooms_fall_back_loudly_and_return_when_the_fabric_heals(fleet, caplog, monkeypatch):
    monkeypatch.setattr(transports, "_FIRST_REST_S", 0.1)
    prefill, decode = fleet.pair(grid(**MODEL), transports=["direct", "tcp"], fence_timeout=0.1)

    def transport_of_a_room():
        return hand_off(prefill, decode)[1][0]["transport"]

    assert transport_of_a_room() == "direct"
    direct.fabric.clear()
    fails(begin(prefill, decode), "transport", ["retry count exceeded"], prefill, decode)
    assert transport_of_a_room() == "tcp"
    for host in (prefill, decode):
        (link,) = host.health().links
        assert (link.transport, host.health().counters["transport_fallbacks"]) == ("tcp", 1)
        assert link.passed_over == "direct: the probe write failed: retry count exceeded"
    warnings = [r.getMessage() for r in caplog.records if r.levelno == logging.WARNING]
    assert sum("over tcp, passing over direct" in warning for warning in warnings) == 2

    prefill.open(1)  # it spans the return, and must not be disturbed by it
    decode.open(1, "p0")
    decode.reach(1, "WaitingForInput")
    direct.fabric.set()
    until(lambda: transport_of_a_room() == "direct")
    decode.wipe()
    decode.init(1, 20)
    prefill.send(1, 20)
    assert succeeds(prefill, decode, 1)[1][0]["transport"] == "tcp"
    until(lambda: prefill.health().peers == decode.health().peers == 1)


def test_rooms_fall_back_when_only_the_probe_gets_through(fleet, monkeypatch):
    def copy_only_probes(self, batch):
        if batch.size.max() > 16:
            raise KVBusError("remote access error")
        copy(self, batch)

    copy = direct._Writer._copy
    monkeypatch.setattr(direct._Writer, "_copy", copy_only_probes)
    monkeypatch.setattr(transports, "_FIRST_REST_S", 600)
    prefill, decode = fleet.pair(transports=["direct", "tcp"], fence_timeout=0.1)
    fails(begin(prefill, decode), "transport", ["remote access error"], prefill, decode)
    assert hand_off(prefill, decode)[1][0]["transport"] == "tcp"


def test_only_the_receivers_fence_timeout_counts(fleet):
    prefill = fleet.start("prefill", "p0", fence_timeout=0.01, **DIRECT)
    decode = fleet.start("decode", "d0", fence_timeout=None, **DIRECT)
    hand_off(prefill, decode)
    direct.fabric.clear()
    room = begin(prefill, decode)
    decode.await_error(room)
    assert decode.rooms[room][0][1].wait(1.5) is KVPoll.Transferring


def test_a_transport_named_alone_fails_and_does_not_become_another(fleet):
    prefill, decode = fleet.pair(**DIRECT)
    direct.fabric.clear()
    fails(begin(prefill, decode), "transport", ["the probe write failed"], prefill, decode)


def test_a_probe_whose_bytes_do_not_arrive_fails(fleet, monkeypatch):
    monkeypatch.setattr(direct._Writer, "_copy", lambda *_: None)
    prefill, decode = fleet.pair(**DIRECT)
    fails(begin(prefill, decode), "transport", ["bytes did not arrive"], prefill, decode)


@pytest.mark.parametrize(
    ("device", "off_loopback", "order"),
    [
        ("cpu", False, ["shm", "tcp"]),
        ("cpu", True, ["shm", "direct", "tcp"]),
        ("cpu:0", False, ["ipc", "shm", "tcp"]),
        ("cpu:0", True, ["ipc", "direct", "shm", "tcp"]),
    ],
)
def test_by_default_what_takes_the_pools_memory_comes_first(
    fleet, monkeypatch, device, off_loopback, order
):
    monkeypatch.setattr(transports.rdma, "rdma_devices", lambda: {"nic0": True})
    monkeypatch.setattr(registry, "ENGINES", ("mori", "direct"))
    monkeypatch.setattr(
        registry,
        "find",
        lambda name, find=registry.find: direct.DirectTransport if name == "direct" else find(name),
    )
    if off_loopback:
        monkeypatch.setattr(transports, "_is_loopback", lambda host: False)
    shapes = grid(form="wrapped", device=device)
    offers, *_ = fleet.start("prefill", "p0", shapes).managers[0]._actor.viewer.driver.offers()
    assert [offer.transport for offer in offers] == order


@pytest.mark.parametrize("name", registry.ENGINES)
def test_an_engine_that_is_not_installed_says_how_to_get_it(fleet, name):
    with pytest.raises(KVBusError, match=rf"transport '{name}' can't be used.*\[{name}\]"):
        fleet.start("prefill", "p0", transports=[name])


def test_each_gpu_may_have_its_own_nics():
    settings = Settings.resolve({"rdma_devices": "0=a,b; 1=c"})
    assert [settings.engines(gpu).rdma_devices for gpu in (0, 1, -1)] == [
        ("a", "b"),
        ("c",),
        ("a", "b", "c"),
    ]
    assert Settings.resolve({"rdma_devices": "a, b"}).engines(3).rdma_devices == ("a", "b")
    with pytest.raises(ValueError, match="no NIC for GPU 2"):
        settings.engines(2)
