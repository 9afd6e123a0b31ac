"""What NIXL and Mooncake are both held to, on the real libraries.

Run them through `tests/rdma/guest` or `tests/rdma/isolated`: the engines listen on every interface.
"""

import collections
import contextlib
import os
import signal
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest

from kvbus.errors import KVBusError
from kvbus.layout.model import KVLayout, Rank
from kvbus.layout.pool import KVPool
from kvbus.transport.conformance import TransportConformance
from kvbus.transport.contract import EngineSettings, TransportContext
from kvbus.transport.device.kernel_copier import KernelCopier
from kvbus.transport.device.self_check import SelfCheck
from kvbus.transport.engines.engine import Batch, Region
from kvbus.transport.engines.outlet import EngineOutlet
from kvbus.transport.engines.writers import Writers
from tests.support.fleet import Remote, begin, both_ways, fails, grid, hand_off, succeeds
from tests.support.host import PATIENCE_S, Host, until

FABRIC, HOST = os.environ["TEST_FABRIC"], os.environ["TEST_HOST"]
VERBS = FABRIC == "verbs"
SETTINGS = {
    "staging_bytes": 1 << 20,
    "mooncake_protocol": "rdma" if VERBS else "tcp",
    "rdma_devices": (os.environ["TEST_DEVICE"],) if VERBS else (),
}
NEW_OWNER = 0x3C
# Pages of 128 KiB in each buffer, which go straight into the pool and not through staging.
DIRECT = {"layers": 2, "dim": 256, "page_size": 64, "pages": 40}
TOKENS = 2048

if not VERBS:
    os.environ["UCX_TLS"] = "tcp"  # or UCX would use shared memory


def context(pool=None, sends=True, **settings):
    layout = KVLayout.attention(layers=1, kv_heads=1, head_dim=8, dtype="float16", page_size=1)
    return TransportContext(
        pool or KVPool.allocate(layout, Rank(), pages=1),
        sends,
        host=HOST,
        advertise_host=HOST,
        peer_timeout_s=30 if VERBS else 5,
        engines=EngineSettings(**{**SETTINGS, **settings}),
    )


def options(name, **more):
    where = {"host": HOST, "advertise_host": HOST, "peer_timeout": 30 if VERBS else 2}
    return {"transports": [name], **SETTINGS, **where, **more}


class Conformance(TransportConformance):
    large_tokens = 1200 if VERBS else 10_000

    def context(self, pool, sends):
        return context(pool, sends)


class HandOff:
    name: ClassVar[str]

    def test_unequal_tp_with_aux_between_processes(self, fleet):
        shape = {"layers": 2, "dim": 64, "page_size": 16, "pages": 20}
        settings = options(self.name)
        decode = fleet.start("decode", "d0", grid(**shape), on=fleet.remote(), **settings)
        prefill = fleet.start("prefill", "p0", grid(tp=2, **shape), **settings)
        before = fabric_bytes()
        sent, received = hand_off(prefill, decode, 300, chunk_pages=8)
        assert {result["transport"] for result in sent + received} == {self.name}
        assert fabric_bytes() - before >= 300 * 2048, f"the pages did not go over {FABRIC}"

    def test_one_engine_sends_and_receives(self, fleet):
        assert both_ways(fleet, grid(), options(self.name), (None, fleet.remote())) == {self.name}


class DeviceStaging:
    """Pools on "cpu:0", whose pages the kernel packs in Triton's interpreter."""

    name: ClassVar[str]

    @pytest.mark.parametrize(
        ("prefill_tp", "shape", "packed"),
        [
            pytest.param(2, {"dim": 64, "page_size": 16, "pages": 12}, True, id="small runs"),
            pytest.param(1, {"dim": 128, "page_size": 64, "pages": 4}, False, id="large runs"),
        ],
    )
    def test_device_pages_go_from_device_to_device(
        self, fleet, monkeypatch, prefill_tp, shape, packed
    ):
        if VERBS:  # the interpreter would take half a minute over it, for each rank in the guest
            monkeypatch.setattr(SelfCheck, "run", lambda check, copier: None)
        shape = {**shape, "layers": 1, "form": "wrapped", "device": "cpu:0"}
        settings = options(self.name, device_bytes="16MiB")
        decode = fleet.start("decode", "d0", grid(**shape), **settings)
        prefill = fleet.start("prefill", "p0", grid(tp=prefill_tp, **shape), **settings)
        writes, before = watch_writes(monkeypatch), fabric_bytes()
        sent, received = hand_off(prefill, decode, 128, chunk_pages=8)  # it compares the pools
        assert {result["transport"] for result in sent + received} == {self.name}
        nbytes = 128 * 2 * 4 * shape["dim"] * 2
        assert fabric_bytes() - before >= nbytes, f"the pages did not go over {FABRIC}"
        assert writes == {("cpu:0", "cpu:0", "staging" if packed else "pool"): nbytes}


def watch_writes(monkeypatch):
    """Counts the bytes that this process's engines write, other than probes.

    The key is the device of the source, that of the target, and what the target is.
    """
    counts, lock = collections.Counter(), threading.Lock()
    write = EngineOutlet.write
    start = Writers.start
    ends = {}

    def write_piece(outlet, *args):
        assert isinstance(outlet._state.staging.copier, KernelCopier)
        ends[outlet._writers] = outlet._state.regions, outlet._destination.regions
        write(outlet, *args)

    def start_batch(writers, batch, *args):
        if writers in ends:
            ours, theirs = ends[writers]
            rows = zip(batch.local_region, batch.remote_region, batch.size, strict=True)
            for local, remote, size in rows:
                target = "staging" if remote == len(theirs) - 1 else "pool"
                with lock:
                    counts[ours[local].device, theirs[remote][2], target] += int(size)
        return start(writers, batch, *args)

    monkeypatch.setattr(EngineOutlet, "write", write_piece)
    monkeypatch.setattr(Writers, "start", start_batch)
    return counts


class Memory:
    """Two arrays, registered with an engine of their own."""

    def __init__(self, kind, sends, **settings):
        rng = np.random.default_rng(sends)
        self.arrays = [rng.integers(0, 256, 1 << 20, np.uint8) for _ in range(2)]
        self.regions = [Region(array.ctypes.data, array.size, "cpu") for array in self.arrays]
        self.engine = kind(context(sends=sends, **settings), self.regions)
        self.descriptor = self.engine.descriptor()

    def dial(self, peer):
        return contextlib.closing(self.engine.dial(peer.descriptor, peer.regions))

    def copy(self, writer, peer, fragments=4):
        """Write scattered fragments, from each array to the peer's other, and check all of both."""
        rng, size = np.random.default_rng(fragments), 100
        region = np.repeat([0, 1], fragments // 2)
        here, there = (rng.permutation(10_000)[:fragments] * size for _ in range(2))
        expected = [array.copy() for array in peer.arrays]
        for number, start, target in zip(region, here, there, strict=True):
            expected[1 - number][target : target + size] = self.arrays[number][start : start + size]
        deadline = time.monotonic() + PATIENCE_S
        batch = Batch(region, region, here, 1 - region, there, np.full(fragments, size))
        writer.write(batch, lambda: time.monotonic() > deadline)
        assert all(map(np.array_equal, peer.arrays, expected))


class Adapter:
    """The engine contract, below EngineTransport."""

    engine: ClassVar[type]

    @pytest.fixture
    def ends(self):
        ends = Memory(self.engine, True), Memory(self.engine, False)
        yield ends
        for end in ends:
            end.engine.close()

    def test_more_fragments_than_the_engine_takes_at_once(self, ends):
        sender, receiver = ends
        with sender.dial(receiver) as writer:
            sender.copy(writer, receiver, 5000)

    def test_writers_to_one_peer_outlive_each_other(self, ends):
        sender, receiver = ends
        with sender.dial(receiver) as first:
            with sender.dial(receiver) as second:
                sender.copy(second, receiver, 2)
            sender.copy(first, receiver, 4)
        with sender.dial(receiver) as third:
            sender.copy(third, receiver, 6)

    def test_two_links_write_on_two_writers_each_at_once(self, ends):
        sender, receiver = ends

        def write(number):
            offsets, zeros = np.arange(number * 64, 1 << 20, 256), np.zeros(4096, np.int64)
            batch = Batch(zeros, zeros, offsets, zeros, offsets, zeros + 64)
            deadline = time.monotonic() + PATIENCE_S
            with sender.dial(receiver) as writer:
                writer.write(batch, lambda: time.monotonic() > deadline)

        with ThreadPoolExecutor(4) as threads:
            list(threads.map(write, range(4)))
        assert np.array_equal(receiver.arrays[0], sender.arrays[0])

    def test_a_peer_is_dialled_again_after_its_connections_were_reset(self, ends):
        sender, receiver = ends
        others = _connections()
        with sender.dial(receiver) as idle, sender.dial(receiver) as writer:
            sender.copy(idle, receiver, 2)
            _shut_down(_connections() - others)
            with contextlib.suppress(KVBusError):  # an engine may reconnect by itself
                sender.copy(writer, receiver, 4)

            def works():
                with contextlib.suppress(KVBusError), sender.dial(receiver) as again:
                    # The same bytes first, since some of the failed write's may still land.
                    sender.copy(again, receiver, 4)
                    sender.copy(again, receiver, 6)
                    return True

            until(works, "a write on a new connection", 10)

    def test_a_write_to_an_engine_that_has_closed_raises(self, ends):
        sender, receiver = ends
        with sender.dial(receiver) as writer:
            sender.copy(writer, receiver, 2)
            receiver.engine.close()
            with pytest.raises(KVBusError, match="could not write to"):
                sender.copy(writer, receiver, 4)

    def test_a_malformed_descriptor_is_an_error(self, ends):
        sender, receiver = ends
        for descriptor in (b"", b"nonsense", receiver.descriptor[:20]):
            with pytest.raises(KVBusError):
                sender.engine.dial(descriptor, receiver.regions)

    def test_idle_engines_leave_the_processor_alone(self, ends):
        sender, receiver = ends
        with sender.dial(receiver) as writer:
            sender.copy(writer, receiver)
            before = time.process_time()
            time.sleep(0.5)  # the span that is measured
            assert time.process_time() - before < 0.05


class Reuser(Host):
    def reuse(self, room):
        """Give the pages away at the instant of Failed. Says whether any had changed by then."""
        bank, receiver = self.rooms[room][0]
        assert receiver.wait(PATIENCE_S).name == "Failed"
        before = [tracked.view[:, 0, 0, :8].copy() for tracked in bank.tracked]
        self.wipe(NEW_OWNER)
        return any(len(np.unique(firsts)) > 1 for firsts in before)

    def state_after(self, room, seconds):
        return self.rooms[room][0][1].wait(seconds).name


class Faults:
    """Over TCP, where a write can be held up and then land late."""

    name: ClassVar[str]

    @pytest.fixture
    def start(self, fleet):
        def start(role, **more):
            remote = Remote(kind=f"{__name__}:Reuser")
            fleet.callback(remote.child.stop)
            settings = options(self.name, **{"fence_timeout": 1, **more})
            return fleet.start(role, f"{role[0]}0", grid(**DIRECT), on=remote, **settings)

        return start

    @pytest.mark.parametrize("victim", ["prefill", "decode"])
    def test_a_peer_is_killed_in_mid_write_and_restarted(self, start, victim):
        hosts = {role: start(role) for role in ("prefill", "decode")}
        hand_off(*hosts.values())
        with _stalled_path():
            room = _begin_stuck(*hosts.values())
            hosts.pop(victim).signal(signal.SIGKILL)
        (survivor,) = hosts.values()
        (result,) = survivor.wait(room)
        assert result["state"] == "Failed"
        assert result["code"] in ("peer_lost", "transport")
        hosts[victim] = start(victim)
        hand_off(hosts["prefill"], hosts["decode"], TOKENS)

    @pytest.mark.parametrize("ending", ["receiver aborts", "write times out"])
    def test_a_stalled_write_holds_the_pages_until_it_has_landed(self, start, ending):
        prefill, decode = start("prefill"), start("decode")
        hand_off(prefill, decode)
        with _stalled_path():
            room = _begin_stuck(prefill, decode)
            if ending == "receiver aborts":
                decode.abort(room)
            code = "aborted" if ending == "receiver aborts" else "transport"
            fails(room, code, ["in time"] * (code == "transport"), prefill)
            assert decode.await_error(room)[0]["code"] == code
            # Longer than fence_timeout: the sender is alive, and knows that its write is still out.
            assert decode.state_after(room, 1.5) == "Transferring"
        assert decode.reuse(room), "no byte landed late, so this shows nothing"
        _assert_new_owner_intact(prefill, decode)

    def test_a_receiver_that_thaws_after_its_fence_ran_out_still_holds_the_pages(self, start):
        prefill, decode = start("prefill"), start("decode")
        hand_off(prefill, decode)
        with _stalled_path():
            room = _begin_stuck(prefill, decode)
            decode.signal(signal.SIGSTOP)
            fails(room, "peer_lost", [], prefill)
            time.sleep(2)  # the freeze must outlast the lease and fence_timeout together
            decode.signal(signal.SIGCONT)
            assert decode.await_error(room)[0]["code"] == "peer_lost"
            assert decode.state_after(room, 0.5) == "Transferring"
        assert decode.reuse(room), "no byte landed late, so this shows nothing"
        _assert_new_owner_intact(prefill, decode)


def _begin_stuck(prefill, decode):
    room = begin(prefill, decode, TOKENS, chunk_pages=1 << 20)
    until(lambda: _queued_bytes() > 32 << 10, "the write to back up")
    return room


def _assert_new_owner_intact(prefill, decode):
    """Another room, which drives the engine again, changes only its own bytes. No queue is left."""
    prefill.open(1)
    decode.open(1, "p0")
    decode.init(1, 5)
    prefill.send(1, 5)
    succeeds(prefill, decode, 1)
    until(lambda: _queued_bytes() == 0, "every socket to drain")
    assert decode.wrong() == []


@contextlib.contextmanager
def _stalled_path():
    """Drop large packets on loopback. Pages wait to be sent again, and control messages pass."""
    interfaces = [name for _, name in socket.if_nameindex()]
    assert interfaces == ["lo"], "run this through tests/rdma/isolated"
    # The kernel tries a packet that it dropped itself twice a second, and gives up after 15.
    Path("/proc/sys/net/ipv4/tcp_retries2").write_text("200")  # in this namespace only
    bucket = ["tbf", "rate", "10gbit", "burst", "4000", "limit", "1000000"]
    subprocess.run(["tc", "qdisc", "add", "dev", "lo", "root", *bucket], check=True)
    try:
        yield
    finally:
        subprocess.run(["tc", "qdisc", "del", "dev", "lo", "root"], check=True)


def _established():
    """The kernel's row for each open TCP connection in this network namespace."""
    tables = [path.read_text().splitlines()[1:] for path in Path("/proc/net").glob("tcp*")]
    return [row for table in tables for row in map(str.split, table) if row[3] == "01"]


def _queued_bytes():
    return sum(int(count, 16) for row in _established() for count in row[4].split(":"))


def _connections():
    return {f"socket:[{row[9]}]" for row in _established()}


def _shut_down(connections):
    """Break these connections of this process under their owner."""
    broken = 0
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{fd}") in connections:
                with socket.socket(fileno=os.dup(int(fd))) as sock:
                    sock.shutdown(socket.SHUT_RDWR)
                broken += 1
    assert broken


def fabric_bytes():
    """What the fabric has carried so far. Over verbs, an upper bound."""
    if VERBS:
        port = Path("/sys/class/infiniband", os.environ["TEST_DEVICE"], "ports/1")
        return int((port / "hw_counters/sent_pkts").read_text()) * 4096  # the largest MTU
    (row,) = [row for row in Path("/proc/net/dev").read_text().splitlines() if "lo:" in row]
    return int(row.split(":")[1].split()[0])
