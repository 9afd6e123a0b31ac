"""The real MoRI library on Soft-RoCE. `make test-rdma` runs this in the guest."""

import contextlib
import mmap
import os
import signal
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest

from kvbus.errors import KVBusError
from kvbus.layout.model import KVLayout, Rank
from kvbus.layout.pool import KVPool
from kvbus.transport.conformance import TransportConformance
from kvbus.transport.contract import EngineSettings, TransportContext
from kvbus.transport.engines import mori, mori_calls, mori_peer, mori_setup
from kvbus.transport.engines.devices import rdma_devices
from kvbus.transport.engines.engine import Batch, Region
from kvbus.transport.engines.mori import MoriEngine, MoriTransport
from kvbus.transport.engines.mori_verbs import RegistrationTrial
from tests.rdma import cases
from tests.rdma.mori_host import MoriHost
from tests.support.fleet import Remote, begin, both_ways, fails, grid, hand_off, succeeds
from tests.support.host import PATIENCE_S, until
from tests.support.oracle import CANARY

HOST, DEVICE = os.environ["TEST_HOST"], os.environ["TEST_DEVICE"]
MIB = 1 << 20
OPTIONS = {
    "transports": ["mori"],
    "host": HOST,
    "staging_bytes": MIB,
    "peer_timeout": 10,
    "fence_timeout": 2,
}
# Pages of 128 KiB in each buffer, which go straight into the pool and not through staging.
DIRECT = {"form": "wrapped", "layers": 2, "dim": 256, "page_size": 64, "pages": 5}
TOKENS = 256
NEW_OWNER = 0x3C


def context(pool=None, sends=True, host=HOST, advertise_host=HOST, **settings):
    layout = KVLayout.attention(layers=1, kv_heads=1, head_dim=8, dtype="float16", page_size=1)
    return TransportContext(
        pool or KVPool.allocate(layout, Rank(), pages=1),
        sends,
        host=host,
        advertise_host=advertise_host,
        peer_timeout_s=30,
        engines=EngineSettings(staging_bytes=MIB, **settings),
    )


def packets_sent():
    return int(Path("/sys/class/infiniband", DEVICE, "ports/1/hw_counters/sent_pkts").read_text())


def run(*command):
    subprocess.run(command, check=True)


@contextlib.contextmanager
def port_down():
    run("ip", "link", "set", "fabric", "down")
    try:
        until(lambda: not rdma_devices()[DEVICE], "the port to go down")
        yield
    finally:
        run("ip", "link", "set", "fabric", "up")
        until(lambda: rdma_devices()[DEVICE] and mori_setup.has_gid(DEVICE), "the port to come up")


class TestConformance(TransportConformance):
    transport = MoriTransport
    large_tokens = 1200

    def context(self, pool, sends):
        return context(pool, sends)


# ---- The adapter ----


class End:
    """Two arrays, registered with an engine of their own."""

    def __init__(self, seed, nbytes=MIB, **settings):
        rng = np.random.default_rng(seed)
        self.arrays = [np.frombuffer(bytearray(rng.bytes(n)), np.uint8) for n in (nbytes, MIB)]
        self.regions = [Region(array.ctypes.data, array.size, "cpu") for array in self.arrays]
        self.engine = MoriEngine(context(**settings), self.regions)
        self.descriptor = self.engine.descriptor()

    def dial(self, peer):
        return self.engine.dial(peer.descriptor, peer.regions)

    def scatter(self, writer, peer, fragments=4):
        """Write from each array to the peer's other, and compare all of both."""
        rng, size = np.random.default_rng(fragments), 100
        region = np.repeat([0, 1], fragments // 2)
        here, there = (rng.permutation(10_000)[:fragments] * size for _ in range(2))
        expected = [array.copy() for array in peer.arrays]
        for number, start, target in zip(region, here, there, strict=True):
            expected[1 - number][target : target + size] = self.arrays[number][start : start + size]
        batch = Batch(region, region, here, 1 - region, there, np.full(fragments, size))
        writer.write(batch, patience())
        assert all(map(np.array_equal, peer.arrays, expected))


def patience():
    deadline = time.monotonic() + PATIENCE_S
    return lambda: time.monotonic() > deadline


def batch_of(*rows):
    """From rows of local region, local offset, remote region, remote offset and size."""
    return Batch(np.zeros(len(rows), np.int64), *np.array(rows, np.int64).T)


def changed(packed, field, value):
    """One of MoRI's own descriptors, with one field replaced."""
    fields = msgspec.msgpack.decode(packed)
    fields[field] = value
    return msgspec.msgpack.encode(fields)


@pytest.fixture
def ends():
    with contextlib.ExitStack() as stack:

        def start(**settings):
            both = End(0, **settings), End(1, **settings)
            for end in both:
                stack.callback(end.engine.close)
            return both

        yield start


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"mori_qp_per_transfer": 2, "mori_workers": 2, "mori_post_batch_size": 16},
        {"mori_poll_mode": "event", "rdma_devices": (DEVICE,), "host": "0.0.0.0"},
    ],
)
def test_more_fragments_than_a_queue_holds(ends, settings):
    sender, receiver = ends(**settings)
    sender.scatter(sender.dial(receiver), receiver, 2000)
    assert queue_pairs() == 2 * settings.get("mori_qp_per_transfer", 1)


def queue_pairs():
    listed = subprocess.check_output(["rdma", "resource", "show", "qp"], text=True)
    return listed.count("type RC")


def test_a_run_above_the_devices_message_size(ends):
    sender, receiver = ends(nbytes=10 * MIB)
    last = receiver.arrays[0][-1]
    adjacent = batch_of((0, 0, 0, 0, 9 * MIB + 1), (0, 9 * MIB + 1, 0, 9 * MIB + 1, MIB - 2))
    sender.dial(receiver).write(adjacent, patience())
    assert np.array_equal(receiver.arrays[0], np.append(sender.arrays[0][:-1], last))


def test_writers_to_one_peer_share_queue_pairs_and_outlive_each_other(ends):
    sender, receiver = ends()
    first, second = sender.dial(receiver), sender.dial(receiver)
    sender.scatter(second, receiver, 2)
    second.close()
    sender.scatter(first, receiver, 4)
    first.close()
    sender.scatter(sender.dial(receiver), receiver, 6)
    assert queue_pairs() == 2


def test_writers_that_write_at_once_never_overfill_their_shared_queue(ends, monkeypatch):
    sender, receiver = ends()
    writers = [sender.dial(receiver) for _ in range(3)]
    sender.scatter(writers[0], receiver, 2)
    real, posted, most, lock = mori_calls.post, [], [], threading.Lock()

    def post(engine, local, remote, call):
        with lock:
            # Soft-RoCE is quick, so count what the writers have not yet seen to end.
            flying = sum(n for status, n in posted if status not in sender.engine._succeeded)
            most.append(flying + len(call.sizes))
            posted.append((real(engine, local, remote, call), len(call.sizes)))
            return posted[-1][0]

    def write(number):
        offsets = range(number * 64, 600 * 256, 256)
        ready.wait(PATIENCE_S)
        writers[number].write(batch_of(*((0, at, 0, at, 64) for at in offsets)), patience())

    monkeypatch.setattr(mori_calls, "post", post)
    expected, ready = receiver.arrays[0].copy(), threading.Barrier(3)
    expected.reshape(-1, 256)[:600, :192] = sender.arrays[0].reshape(-1, 256)[:600, :192]
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(write, range(3)))
    assert np.array_equal(receiver.arrays[0], expected)
    assert max(most) == mori_setup.queue_depth()
    assert queue_pairs() == 2


def test_a_queue_serves_in_turn_and_takes_back_abandoned_room():
    queue, status = mori_peer.SendQueue(4), SimpleNamespace(InProgress=lambda: True)
    assert queue.reserve("first", 3, 0)
    assert not queue.reserve("second", 2, 0)
    assert not queue.reserve("first", 1, 0), "it would fit, but it is the second's turn"
    queue.abandon("first", [(status, 3)])
    assert not queue.reserve("second", 2, 0)
    status.InProgress = lambda: False
    assert queue.reserve("second", 2, 0)
    assert queue.reserve("third", 2, 0)


def test_a_failure_is_in_moris_words_and_the_next_dial_works(ends):
    sender, receiver = ends()
    writer = sender.dial(receiver)
    sender.scatter(writer, receiver, 2)
    with port_down():
        with pytest.raises(KVBusError, match=r"MoRI could not write: \w+"):
            sender.scatter(writer, receiver, 4)
        with pytest.raises(KVBusError, match="no active port"):
            sender.dial(receiver)
    sender.scatter(sender.dial(receiver), receiver, 6)


def test_a_write_that_is_given_up_on_may_still_complete(ends):
    sender, receiver = ends()
    answers = iter([False, True])
    with pytest.raises(KVBusError, match="in time"):
        sender.dial(receiver).write(batch_of((0, 0, 0, 0, MIB), (1, 0, 1, 0, 1)), answers.__next__)
    (status,) = sender.engine._abandoned
    until(status.Succeeded)
    assert np.array_equal(receiver.arrays[0], sender.arrays[0])
    sender.scatter(sender.dial(receiver), receiver)


def test_a_silent_peer_holds_up_only_its_own_writer(ends):
    sender, receiver = ends()
    with socket.create_server((HOST, 0)) as silent, ThreadPoolExecutor(1) as thread:
        moved = msgspec.msgpack.decode(receiver.descriptor)
        moved["engine"] = changed(moved["engine"], 4, silent.getsockname()[1])
        writer = sender.engine.dial(msgspec.msgpack.encode(moved), receiver.regions)
        stuck = thread.submit(sender.scatter, writer, receiver, 2)
        with silent.accept()[0]:
            sender.scatter(sender.dial(receiver), receiver)
            assert not stuck.done()
        with pytest.raises(KVBusError, match="MoRI could not write"):
            stuck.result(PATIENCE_S)


def test_a_peer_that_keeps_failing_is_dialled_less_often(ends, monkeypatch):
    sender, receiver = ends()
    receiver.engine.close()

    def fail():
        with pytest.raises(KVBusError, match="Connection refused"):
            sender.scatter(until(dial), receiver)

    def dial():
        with contextlib.suppress(KVBusError):
            return sender.dial(receiver)

    for _ in range(5):
        fail()
    with pytest.raises(KVBusError, match="5 times in a row"):
        sender.dial(receiver)
    fail()
    monkeypatch.setattr(mori_peer, "_MOST_FAILURES", 6)
    with pytest.raises(KVBusError, match="restart the peer"):
        sender.dial(receiver)


# ---- Guards ----


def refused(words, region=None, **settings):
    memory = np.zeros(4096, np.uint8)
    with pytest.raises(KVBusError, match=words):
        MoriEngine(context(**settings), [region or Region(memory.ctypes.data, 4096, "cpu")])
    assert MoriEngine._to_be_pinned == {}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"rdma_devices": (DEVICE, "mlx5_9")}, "'mlx5_9' is not on this host"),
        ({"host": "::1"}, "IPv4"),
        ({"advertise_host": "::1"}, "IPv4"),
        ({"host": "10.77.0.2"}, "can't listen on 10.77.0.2"),
        ({"mori_qp_per_transfer": 0}, "mori_qp_per_transfer"),
        ({"mori_workers": 0}, "mori_workers"),
        ({"mori_post_batch_size": 0}, "mori_post_batch_size"),
        ({"mori_poll_mode": "often"}, "mori_poll_mode"),
    ],
)
def test_bad_settings_are_refused(settings, words):
    refused(words, **settings)


def test_hosts_without_a_usable_device_are_refused(monkeypatch, tmp_path):
    with port_down():
        refused("has no active port")
    monkeypatch.setenv("MORI_RDMA_DEVICES", f"^{DEVICE}")
    refused("excludes them all")
    monkeypatch.setattr("kvbus.transport.engines.devices._SYSFS", tmp_path)
    refused("this host has none")


def test_a_port_without_an_address_is_not_dialled_from(ends, monkeypatch, tmp_path):
    sender, receiver = ends()
    table = tmp_path / DEVICE / "ports/1/gids"
    table.mkdir(parents=True)
    (table / "0").write_text(":".join(["0000"] * 8))
    monkeypatch.setattr(mori_setup, "_SYSFS", tmp_path)
    with pytest.raises(KVBusError, match="no active port with an address"):
        sender.dial(receiver)


def test_a_device_that_is_not_on_pci_is_refused_by_name_and_otherwise_passed_over(ends):
    run("ip", "link", "add", "spare", "up", "type", "dummy")
    try:
        run("rdma", "link", "add", "soft0", "type", "rxe", "netdev", "spare")
        refused("'soft0' is not a PCI device", rdma_devices=("soft0",))
        sender, receiver = ends()
        sender.scatter(sender.dial(receiver), receiver)
        assert "MORI_RDMA_DEVICES" not in os.environ
    finally:
        run("ip", "link", "delete", "spare")
        until(lambda: "soft0" not in rdma_devices())


def test_a_host_without_a_gpu_is_refused(monkeypatch):
    monkeypatch.setattr(mori_setup, "_SMI_LIBRARIES", ())
    refused("needs ROCm's librocm_smi64")
    monkeypatch.setenv("MORI_ROCM_SMI_PATH", "libm.so.6")
    refused("reports none")


def test_memory_that_cannot_be_pinned_is_refused(monkeypatch):
    read_only = np.frombuffer(mmap.mmap(-1, 4096, prot=mmap.PROT_READ), np.uint8)
    refused(r"can't register 4096 bytes .* cpu \(Bad", Region(read_only.ctypes.data, 4096, "cpu"))
    refused(r"can't register .* cuda:3 .* needs peer memory", Region(1 << 40, 4096, "cuda:3"))
    on_host = np.zeros(4096, np.uint8)
    refused("ROCm doesn't know cuda:3", Region(on_host.ctypes.data, 4096, "cuda:3"))
    refused("not that of npu:0", Region(1 << 40, 4096, "npu:0"))
    refused("can't register", Region(4096, 4096, "cpu"))
    monkeypatch.setattr(mori, "lockable_bytes", lambda: 8 * MIB)
    refused("the limit is 8 MiB; raise it with `ulimit -l")


def test_the_trial_registration_has_moris_dma_buf_export_and_leaves_nothing():
    trial, memory = RegistrationTrial(MoriEngine.load()), np.zeros(4096, np.uint8)
    assert trial._export is not None
    good, before = Region(memory.ctypes.data, 4096, "cpu"), resources()
    assert trial.flaw(DEVICE, [good]) is None
    assert "can't register" in trial.flaw(DEVICE, [good, Region(4096, 4096, "cuda:0")])
    assert "can't be opened" in trial.flaw("absent0", [good])
    assert resources() == before


def resources():
    return subprocess.check_output(["rdma", "resource", "show"], text=True)


@pytest.fixture
def second_rail(monkeypatch):
    """Another NIC, which reaches only itself."""
    name = "0000:00:1f.6"
    monkeypatch.setenv("MORI_IO_RAIL_AFFINITY", "")  # so that it is restored afterwards
    monkeypatch.delenv("MORI_IO_RAIL_AFFINITY")
    run("ip", "link", "add", "rail", "up", "type", "dummy")
    try:
        run("ip", "address", "add", "10.78.0.1/24", "dev", "rail")
        run("rdma", "link", "add", name, "type", "rxe", "netdev", "rail")
        until(lambda: rdma_devices().get(name) and mori_setup.has_gid(name))
        yield name
    finally:
        run("ip", "link", "delete", "rail")
        until(lambda: name not in rdma_devices())


def test_host_memory_stays_on_one_rail(second_rail):
    with contextlib.ExitStack() as stack:
        senders, receiver = [End(0), End(2)], End(1, sends=False)
        for end in (*senders, receiver):
            stack.callback(end.engine.close)
        # If each side took its NICs in turn, one of these writes would cross rails, and fail.
        for sender in senders:
            sender.scatter(sender.dial(receiver), receiver)
        assert os.environ["MORI_IO_RAIL_AFFINITY"] == "1"


def test_a_users_own_rail_setting_wins(second_rail, monkeypatch):
    monkeypatch.setenv("MORI_IO_RAIL_AFFINITY", "0")
    End(1, sends=False).engine.close()
    assert os.environ["MORI_IO_RAIL_AFFINITY"] == "0"


def test_a_nic_that_cannot_register_is_left_out_unless_it_was_named(
    second_rail, monkeypatch, caplog
):
    real = RegistrationTrial.flaw

    def flaw(trial, nic, regions):
        return real(trial, nic, [Region(4096, 4096, "cpu")] if nic == second_rail else regions)

    monkeypatch.setattr(RegistrationTrial, "flaw", flaw)
    refused(f"'{second_rail}' can't register", rdma_devices=(DEVICE, second_rail))
    with contextlib.closing(End(0).engine) as engine:
        assert engine._nics == [DEVICE]
    assert f"leaves out the RDMA device '{second_rail}'" in caplog.text


def test_bad_batches_are_refused_and_harm_nothing(ends):
    sender, receiver = ends()
    writer, good = sender.dial(receiver), batch_of((0, 0, 0, 0, 8), (0, 8, 0, 8, 8))
    for bad in (
        good._replace(remote_offset=good.remote_offset[:1]),
        Batch(*(column[:0] for column in good)),
        batch_of((2, 0, 0, 0, 8)),
        batch_of((0, 0, -1, 0, 8)),
        batch_of((0, -8, 0, 0, 8)),
        batch_of((0, 0, 0, MIB - 7, 8)),
        batch_of((0, 0, 0, 0, 0)),
        batch_of((0, 0, 0, 0, 1 << 32)),
    ):
        with pytest.raises(KVBusError, match=r"columns|fragment"):
            writer.write(bad, patience())
    sender.scatter(writer, receiver)


def test_garbled_descriptors_are_refused_and_harm_nothing(ends):
    sender, receiver = ends()
    decode, encode = msgspec.msgpack.decode, msgspec.msgpack.encode
    good = decode(receiver.descriptor)
    first, second = good["memories"]

    changes = [{"host": host} for host in ("", "::1", "localhost")]
    changes += [{"engine": engine} for engine in (b"", encode([]), encode(["key", 1, 2, 3]))]
    changes += [{"engine": changed(good["engine"], 4, port)} for port in (0, 1, 1 << 16, "x")]
    changes += [{"memories": memories} for memories in ([], [first], [second, first])]
    changes += [
        {"memories": [changed(first, field, value), second]}
        for field, value in ((0, "other"), (1, 9), (2, 7), (4, 0), (5, 1 << 40), (6, 99), (7, 5))
    ]
    for garbled in (b"", receiver.descriptor[:-1], *(encode(good | each) for each in changes)):
        with pytest.raises(KVBusError, match="garbled"):
            sender.engine.dial(garbled, receiver.regions)
    sender.scatter(sender.dial(receiver), receiver)


# ---- Whole ranks, with a real nats-server ----


def new_process():
    return Remote(kind="tests.rdma.mori_host:MoriHost")


@pytest.fixture(scope="module")
def other_process():
    remote = new_process()
    yield remote
    remote.child.stop()


@pytest.fixture
def there(other_process):
    yield other_process
    other_process.hold_writes(False)
    other_process.close()


@pytest.fixture
def here():
    with contextlib.closing(MoriHost()) as host:
        yield host
        host.hold_writes(False)


def transports_of(*outcomes):
    return {result["transport"] for results in outcomes for result in results}


@pytest.mark.parametrize(("prefill_tp", "decode_tp"), [(2, 1), (1, 2)])
def test_unequal_tp_with_aux_between_processes(fleet, here, there, prefill_tp, decode_tp):
    shape = {"layers": 2, "dim": 64, "page_size": 16, "pages": 20, "form": "wrapped"}
    prefill = fleet.start("prefill", "p0", grid(tp=prefill_tp, **shape), on=there, **OPTIONS)
    decode = fleet.start("decode", "d0", grid(tp=decode_tp, **shape), on=here, **OPTIONS)
    before = packets_sent()
    assert transports_of(*hand_off(prefill, decode, 300, chunk_pages=8)) == {"mori"}
    assert (packets_sent() - before) * 4096 >= 300 * 2048, "the pages did not go over verbs"
    assert all((bank.aux != CANARY).any() for bank in decode.banks)


def test_one_engine_sends_and_receives(fleet, here, there):
    assert both_ways(fleet, grid(), OPTIONS, (here, there)) == {"mori"}


class TestDeviceStaging(cases.DeviceStaging):
    name = "mori"


def begin_held(prefill, decode):
    prefill.hold_writes(True)
    room = begin(prefill, decode, TOKENS, chunk_pages=TOKENS)
    prefill.await_held_write()
    decode.reach_bytes(room)
    return room


def buffers_written(host):
    return sum(bool((tracked.view != CANARY).any()) for tracked in host.banks[0].tracked)


def assert_new_owner_intact(prefill, decode):
    """One more room, which follows all that was left in the queues, changes only its own bytes."""
    prefill.open(1)
    decode.open(1, "p0")
    decode.init(1, 64)
    prefill.send(1, 64)
    succeeds(prefill, decode, 1)


@pytest.mark.parametrize("aborter", ["receiver", "sender"])
def test_an_abort_in_mid_write_holds_the_pages_until_it_has_landed(fleet, here, there, aborter):
    prefill = fleet.start("prefill", "p0", grid(**DIRECT), on=there, **OPTIONS)
    decode = fleet.start("decode", "d0", grid(**DIRECT), on=here, **OPTIONS)
    hand_off(prefill, decode, 1)
    room = begin_held(prefill, decode)
    (decode if aborter == "receiver" else prefill).abort(room)
    assert decode.await_error(room)[0]["code"] == "aborted"
    assert decode.rooms[room][0][1].wait(3).name == "Transferring"  # beyond fence_timeout
    assert buffers_written(decode) == 1

    prefill.hold_writes(False)
    fails(room, "aborted", [], decode)
    assert buffers_written(decode) > 1, "no byte landed after the abort, so this shows nothing"
    decode.wipe(NEW_OWNER)
    fails(room, "aborted", [], prefill)
    assert_new_owner_intact(prefill, decode)


@pytest.mark.parametrize("victim", ["prefill", "decode"])
def test_a_peer_is_killed_in_mid_write_and_restarted(fleet, here, there, victim):
    def start(role, on):
        return fleet.start(role, f"{role[0]}0", grid(**DIRECT), on=on, **OPTIONS)

    doomed = new_process()
    fleet.callback(doomed.child.stop)
    hosts = {
        role: start(role, doomed if role == victim else here) for role in ("prefill", "decode")
    }
    hand_off(*hosts.values(), 1)
    room = begin_held(*hosts.values())
    doomed.signal(signal.SIGKILL)
    doomed.child.wait(PATIENCE_S)
    here.hold_writes(False)
    (result,) = here.wait(room)
    assert result["state"] == "Failed"
    assert result["code"] in ("peer_lost", "transport")

    hosts[victim] = start(victim, there)
    assert transports_of(*hand_off(*hosts.values(), TOKENS)) == {"mori"}


def test_rooms_fall_back_to_tcp_while_rdma_is_broken_and_then_return(fleet, here, there, caplog):
    # On loopback, only RDMA needs the interface that goes down.
    options = {**OPTIONS, "transports": ["mori", "tcp"], "host": "127.0.0.1"}
    prefill = fleet.start("prefill", "p0", on=there, **options)
    decode = fleet.start("decode", "d0", on=here, **options)
    assert transports_of(*hand_off(prefill, decode)) == {"mori"}
    with port_down():
        fails(begin(prefill, decode), "transport", ["MoRI could not write"], prefill, decode)
        assert transports_of(*hand_off(prefill, decode)) == {"tcp"}
        assert "passing over mori" in caplog.text
        caplog.clear()
        caplog.set_level("INFO", "kvbus")
    until(lambda: "'p0' over mori" in caplog.text, "a new pairing")
    assert transports_of(*hand_off(prefill, decode)) == {"mori"}
