"""The real MoRI library's XGMI backend, over the stand-in for HIP. No GPU takes part.

Run it through `tests/rdma/isolated`, which has no NIC.
"""

import contextlib
import dataclasses
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import numpy as np
import pytest

from kvbus.errors import KVBusError
from kvbus.transport import tcp
from kvbus.transport.contract import Link, OutOfReach
from kvbus.transport.engines.engine import Batch, Region
from kvbus.transport.engines.xgmi import XgmiEngine, XgmiTransport
from tests.rdma.cases import context, watch_writes
from tests.rdma.xgmi_host import SIZE, End, digest, hip
from tests.support.fleet import Remote, both_ways, grid, hand_off
from tests.support.host import PATIENCE_S, until
from tests.support.oracle import Bank, Shape


def new_process(stack, sees="01"):
    remote = Remote(("env", f"TEST_HIP_DEVICES={sees}"), "tests.rdma.xgmi_host:XgmiHost")
    stack.callback(remote.child.stop)
    return remote


class Receiver:
    """An End in another process, and what it should hold."""

    def __init__(self, stack, device="cuda:1", sees="01"):
        self.process = new_process(stack, sees)
        descriptor, region = self.process.offer(device)
        self.descriptor, self.regions = bytes.fromhex(descriptor), [Region(*region)]
        self.expected = np.random.default_rng(False).integers(0, 256, SIZE, np.uint8)

    def is_right(self):
        return self.process.digest() == digest(self.expected)

    def kill(self):
        self.process.signal(signal.SIGKILL)
        self.process.child.wait(PATIENCE_S)

    def change(self, part, field, value):
        """Replaces one field of MoRI's own descriptor of the engine, or of the memory."""
        whole = msgspec.msgpack.decode(self.descriptor)
        holder, key = (whole, "engine") if part == "engine" else (whole["memories"], 0)
        fields = msgspec.msgpack.decode(holder[key])
        fields[field] = value
        holder[key] = msgspec.msgpack.encode(fields)
        self.descriptor = msgspec.msgpack.encode(whole)


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack
        hip.testHold(False)
        hip.testFail(False)
    assert (hip.testMappings(), hip.testStreams()) == (0, 0)


@pytest.fixture
def sender(stack):
    return stack.enter_context(contextlib.closing(End(True)))


@pytest.fixture
def dial(stack, sender):
    def dial(receiver):
        writer = sender.engine.dial(receiver.descriptor, receiver.regions)
        stack.callback(writer.close)
        return writer

    return dial


def patience():
    deadline = time.monotonic() + PATIENCE_S
    return lambda: time.monotonic() > deadline


def scatter(sender, receiver, fragments=4, first=0):
    """A batch of scattered fragments, to half of the receiver. Notes what it will then hold."""
    rng, size = np.random.default_rng(fragments), 100
    here, there = (rng.permutation(5000)[:fragments] * size for _ in range(2))
    there += first
    for start, target in zip(here, there, strict=True):
        receiver.expected[target : target + size] = sender.array[start : start + size]
    zeros = np.zeros(fragments, np.int64)
    return Batch(zeros, zeros, here, zeros, there, zeros + size)


@pytest.mark.parametrize(
    ("device", "sees"), [("cuda:0", "01"), ("cuda:1", "01"), ("cuda:0", "1"), ("cuda:2", "321")]
)
def test_bytes_reach_another_process_however_it_numbers_its_gpu(stack, sender, dial, device, sees):
    receiver, exports = Receiver(stack, device, sees), hip.testExports()
    dial(receiver).write(scatter(sender, receiver, 3000), patience())
    assert receiver.is_right()
    assert hip.testExports() == exports, "prefill exported its own memory"


def test_bytes_reach_a_rank_of_the_same_process(stack, sender, dial):
    receiver = stack.enter_context(contextlib.closing(End(False, "cuda:1")))
    receiver.descriptor, receiver.expected = receiver.engine.descriptor(), receiver.array.copy()
    dial(receiver).write(scatter(sender, receiver), patience())
    assert np.array_equal(receiver.array, receiver.expected)


def test_two_writers_write_at_once_through_one_mapping(stack, sender, dial):
    receiver = Receiver(stack)

    def write(writer, first):
        for fragments in range(1, 100):
            writer.write(scatter(sender, receiver, fragments, first), patience())

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(write, [dial(receiver), dial(receiver)], [0, SIZE // 2]))
    assert receiver.is_right()
    assert hip.testMappings() == 1


def test_a_dead_peers_mapping_goes_with_its_last_writer_and_others_stay(stack, sender, dial):
    doomed, other = Receiver(stack), Receiver(stack)
    first, second, third = dial(doomed), dial(doomed), dial(other)
    first.write(scatter(sender, doomed), patience())
    third.write(scatter(sender, other), patience())
    doomed.kill()
    first.close()
    second.write(scatter(sender, doomed), patience())
    assert hip.testMappings() == 2
    second.close()
    assert hip.testMappings() == 1
    third.write(scatter(sender, other, 6), patience())
    assert other.is_right()


def test_close_waits_for_a_write_that_was_given_up_on(stack, sender, dial):
    receiver = Receiver(stack)
    writer, batch = dial(receiver), scatter(sender, receiver)
    hip.testHold(True)
    with pytest.raises(KVBusError, match="in time"):
        writer.write(batch, lambda: True)
    assert not receiver.is_right()
    hip.testHold(False)
    writer.close()  # the stand-in aborts on a copy that outlives its mapping
    assert receiver.is_right()


def test_a_failed_copy_is_in_moris_words_and_the_next_dial_works(stack, sender, dial):
    receiver = Receiver(stack)
    writer = dial(receiver)
    hip.testFail(True)
    with pytest.raises(KVBusError, match="could not write: XGMI: hipEventQuery failed"):
        writer.write(scatter(sender, receiver), patience())
    hip.testFail(False)
    writer.close()
    dial(receiver).write(scatter(sender, receiver, 6), patience())
    assert receiver.is_right()


def test_a_peer_in_a_container_with_another_host_name_is_reached(stack, sender, dial):
    receiver = Receiver(stack)
    for field in (1, 2):
        receiver.change("engine", field, "other")
    dial(receiver).write(scatter(sender, receiver), patience())
    assert receiver.is_right()


def test_a_handle_that_wont_open_is_an_error_even_if_the_peer_has_our_pid(stack, sender, dial):
    receiver = Receiver(stack)
    receiver.change("engine", 5, os.getpid())
    receiver.kill()
    with pytest.raises(KVBusError, match="Failed to create session"):
        dial(receiver).write(scatter(sender, receiver), patience())


def test_a_hidden_gpu_outside_our_hive_is_an_error(stack, sender, dial):
    receiver = Receiver(stack, "cuda:0", sees="7")
    with pytest.raises(KVBusError, match="no path between the two GPUs"):
        dial(receiver).write(scatter(sender, receiver), patience())


def test_bad_descriptors_and_batches_are_refused_and_harm_nothing(stack, sender, dial):
    receiver = Receiver(stack)
    for garbled in (b"", receiver.descriptor[:-1]):
        with pytest.raises(KVBusError, match="garbled"):
            sender.engine.dial(garbled, receiver.regions)
    with pytest.raises(KVBusError, match="not the one that the peer announced"):
        sender.engine.dial(receiver.descriptor, [receiver.regions[0]._replace(size=2 * SIZE)])
    writer, batch = dial(receiver), scatter(sender, receiver)
    with pytest.raises(KVBusError, match="outside its region"):
        writer.write(batch._replace(remote_offset=batch.remote_offset + SIZE), patience())
    writer.write(batch, patience())
    assert receiver.is_right()


@pytest.mark.parametrize(
    ("device", "words"),
    [
        ("cpu", "not that of cpu"),
        ("cuda:5", "ROCm doesn't know cuda:5"),
        ("cuda:0", "can't export memory of cuda:0"),
    ],
)
def test_memory_that_cannot_be_shared_is_refused_at_start(device, words):
    array = np.zeros(4096, np.uint8)
    with pytest.raises(KVBusError, match=words):
        XgmiEngine(context(sends=False), [Region(array.ctypes.data, array.size, device)])


# ---- Whole ranks, with pools on "cpu:0" ----

SHAPE = {"layers": 2, "dim": 128, "page_size": 64, "pages": 4, "form": "wrapped", "device": "cpu:0"}
OPTIONS = {"transports": ["xgmi"], "device_bytes": "16MiB", "peer_timeout": 2, "fence_timeout": 1}


@pytest.mark.parametrize("prefill_tp", [1, 2])
def test_rooms_go_from_staging_to_staging_and_a_killed_peer_leaves_no_mapping(
    stack, fleet, monkeypatch, prefill_tp
):
    prefill = fleet.start("prefill", "p0", grid(tp=prefill_tp, **SHAPE), **OPTIONS)
    writes = watch_writes(monkeypatch)
    for _ in range(2):
        writes.clear()
        decode = fleet.start("decode", "d0", grid(**SHAPE), on=new_process(stack), **OPTIONS)
        sent, received = hand_off(prefill, decode, 128)
        assert {result["transport"] for result in sent + received} == {"xgmi"}
        assert writes == {("cpu:0", "cpu:0", "staging"): 128 * 4096}
        assert hip.testMappings() == prefill_tp
        decode.signal(signal.SIGKILL)
        until(lambda: not hip.testMappings(), "the dead peer's staging to be unmapped")


def test_one_staging_sends_and_receives(stack, fleet):
    on = None, new_process(stack)
    assert both_ways(fleet, grid(**SHAPE), OPTIONS, on, num_tokens=128) == {"xgmi"}


def transport(stack, sends):
    everywhere = {"host": "0.0.0.0", "advertise_host": "127.0.0.9"}
    given = dataclasses.replace(context(Bank(Shape(**SHAPE)).pool, sends), **everywhere)
    return stack.enter_context(contextlib.closing(XgmiTransport(given)))


def listeners():
    tables = [path.read_text().splitlines()[1:] for path in Path("/proc/net").glob("tcp*")]
    return {row[1] for table in tables for row in map(str.split, table) if row[3] == "0A"}


def test_the_only_port_is_on_loopback_whatever_the_ranks_host(stack):
    before = listeners()
    prefill, _ = transport(stack, True), transport(stack, False)
    address = msgspec.msgpack.decode(prefill.describe(), type=tcp.ListenerAddress)
    assert address.host == "127.0.0.1"
    assert listeners() - before == {f"0100007F:{address.port:04X}"}


def test_a_peer_with_another_loopback_is_out_of_reach_before_any_dial(stack, monkeypatch):
    script = "from kvbus.transport.engines import xgmi; print(xgmi._host_id().hex())"
    elsewhere = subprocess.check_output(["unshare", "--net", sys.executable, "-c", script])
    prefill, decode = transport(stack, True), transport(stack, False)
    address = msgspec.msgpack.decode(prefill.describe())
    moved = msgspec.msgpack.encode(address | {"host_id": bytes.fromhex(elsewhere.decode())})
    monkeypatch.setattr(tcp, "dial", lambda *_: pytest.fail("it dialled"))
    with pytest.raises(OutOfReach):
        decode.connect(Link(decode.describe(), moved, None))
