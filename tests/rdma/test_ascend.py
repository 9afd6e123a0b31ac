"""What can be shown of the Ascend adapter without an NPU. No byte goes through MemFabric here.

The library refuses to start without Ascend's driver. So its calls are checked against the real
bindings, and the address-list writer, which is kvbus's own code, is checked by itself.
"""

import contextlib
import dataclasses
import threading

import numpy as np
import pytest

from kvbus.errors import KVBusError
from kvbus.transport.engines.addresses import AddressWriter
from kvbus.transport.engines.ascend import AscendEngine, AscendTransport
from kvbus.transport.engines.engine import Batch, Region
from tests.rdma.cases import context
from tests.support.host import PATIENCE_S, until

LOCAL = [Region(0x10000, 4096, "npu:3"), Region(0x20000, 4096, "cpu")]
REMOTE = [Region(0x50000, 4096, "npu:0"), Region(0x60000, 4096, "cpu")]


def layers(count, fragments=2):
    rows = np.arange(count * fragments)
    zeros = np.zeros_like(rows)
    return Batch(rows // fragments, zeros, 8 * rows, zeros + 1, 16 * rows, zeros + 4)


@pytest.mark.parametrize("op_type", ["sdma", "device_rdma", "host_rdma"])
@pytest.mark.parametrize("sends", [True, False])
def test_without_an_npu_it_says_so(op_type, sends):
    with pytest.raises(KVBusError, match=r"could not start on NPU 0 .* needs an Ascend NPU"):
        AscendTransport(context(sends=sends, ascend_op_type=op_type))


def test_a_rank_of_role_both_is_refused():
    with pytest.raises(KVBusError, match="can't serve 'both'"):
        AscendEngine(dataclasses.replace(context(), both_ways=True), LOCAL)


def test_an_unknown_op_type_lists_the_real_ones():
    with pytest.raises(KVBusError, match=r"'pigeon'.* device_rdma, .*host_rdma, sdma"):
        AscendEngine(context(ascend_op_type="pigeon"), LOCAL)


@pytest.mark.parametrize("devices", [("npu:0", "npu:1"), ("cuda:0", "cpu")])
def test_a_pool_must_be_on_one_npu(devices):
    with pytest.raises(KVBusError, match="a pool on one NPU"):
        AscendEngine(context(), [Region(4096, 1, device) for device in devices])


@pytest.fixture
def calls(monkeypatch):
    """Makes each call on the real class, which checks its arguments, and then reports success."""
    library, made = AscendEngine.load(), []

    class Excused:
        def __init__(self, real=library.TransferEngine):
            self._real = real()

        def __getattr__(self, name):
            def call(*args, **kwargs):
                getattr(self._real, name)(*args, **kwargs)
                made.append((name, args or kwargs))
                return 7000 if name == "get_rpc_port" else 0

            return call

    monkeypatch.setattr(library, "TransferEngine", Excused)
    return made


@pytest.mark.parametrize("parallel", [False, True])
def test_every_call_binds_to_the_real_signatures(calls, parallel):
    settings = {"ascend_store_url": "tcp://127.0.0.1:7001", "ascend_parallel_layers": parallel}
    with contextlib.closing(AscendEngine(context(**settings), LOCAL)) as engine:
        assert engine.descriptor() == b"127.0.0.1:7000"
        with contextlib.closing(engine.dial(b"127.0.0.1:7002", REMOTE)) as writer:
            writer.write(layers(2, 1), lambda: False)
    (_, start), _, register, *writes, (destroy, _), (shut_down, _) = calls
    assert start == {
        "store_url": "tcp://127.0.0.1:7001",
        "session_id": "127.0.0.1:0",
        "role": "Prefill",
        "device_id": 3,
        "data_op_type": AscendEngine.load().TransDataOpType.DEVICE_RDMA,
    }
    assert register == ("batch_register_memory", ([0x10000, 0x20000], [4096, 4096]))
    apart = [([0x10000], [0x60000], [4]), ([0x10008], [0x60010], [4])]
    together = [([0x10000, 0x10008], [0x60000, 0x60010], [4, 4])]
    assert sorted(writes) == [
        ("batch_transfer_sync_write", ("127.0.0.1:7002", *lists))
        for lists in (apart if parallel else together)
    ]
    assert (destroy, shut_down) == ("destroy", "unInitialize")


def test_the_library_stays_up_until_the_last_engine_closes(calls):
    first, second = (AscendEngine(context(), LOCAL) for _ in range(2))
    first.close()
    assert "unInitialize" not in dict(calls)
    second.close()
    assert "unInitialize" in dict(calls)


def writer(send, **how):
    return contextlib.closing(AddressWriter(send, LOCAL, REMOTE, label="It", **how))


@pytest.mark.parametrize(("lanes", "sizes"), [(1, [2, 4, 4]), (3, [1, 1, 4, 4])])
def test_calls_are_cut_at_the_limit_and_in_parallel_at_each_layer(lanes, sizes):
    sent = []
    with writer(sent.append, limit=4, lanes=lanes) as cutter:
        cutter.write(layers(2, 5), lambda: False)
    assert sorted(len(lists.sizes) for lists in sent) == sizes
    pairs = sorted(pair for lists in sent for pair in zip(*lists, strict=True))
    assert pairs == [(0x10000 + 8 * row, 0x60000 + 16 * row, 4) for row in range(10)]


def test_the_first_error_cancels_the_rest_and_waits_for_those_that_started():
    started, ended, looks = [], [], []
    both = threading.Barrier(2, timeout=PATIENCE_S)

    def send(lists):
        started.append(lists)
        if both.wait():
            raise KVBusError("the first error")
        seen = len(looks)
        until(lambda: len(looks) > seen + 2, "the write to go on waiting")
        ended.append(lists)

    with writer(send, limit=100, lanes=2) as parallel:
        with pytest.raises(KVBusError, match="the first error"):
            parallel.write(layers(20), lambda: looks.append(None))
        assert (len(started), len(ended)) == (2, 1)


def test_an_overdue_write_raises_and_close_waits_for_its_call():
    started, gate = [], threading.Event()

    def send(lists):
        started.append(lists)
        gate.wait(PATIENCE_S)

    with writer(send, limit=1) as stuck:
        with pytest.raises(KVBusError, match="did not finish a write in time"):
            stuck.write(layers(3), lambda: bool(started))
        closing = threading.Thread(target=stuck.close)
        closing.start()
        closing.join(0.2)
        assert closing.is_alive()
        gate.set()
        closing.join(PATIENCE_S)
    assert len(started) == 1
