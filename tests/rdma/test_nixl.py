"""The real NIXL library, over verbs in the guest or over TCP."""

import numpy as np
import pytest

from kvbus.errors import KVBusError
from kvbus.transport.engines.engine import Region
from kvbus.transport.engines.nixl import NixlEngine, NixlTransport
from tests.rdma import cases


class TestConformance(cases.Conformance):
    transport = NixlTransport


class TestHandOff(cases.HandOff):
    name = "nixl"


def test_a_nic_that_is_absent_is_an_error():
    with pytest.raises(KVBusError, match="rdma_devices has absent0"):
        cases.Memory(NixlEngine, True, rdma_devices=("absent0",))


def test_npu_memory_is_refused():
    with pytest.raises(KVBusError, match="not npu:1"):
        NixlEngine(cases.context(), [Region(4096, 4096, "npu:1")])


def test_memory_that_is_not_on_the_gpu_that_it_names_is_an_error():
    array = np.zeros(4096, np.uint8)
    with pytest.raises(KVBusError, match="could not register 4096 bytes of GPU memory"):
        NixlEngine(cases.context(), [Region(array.ctypes.data, array.size, "cuda:0")])


if not cases.VERBS:

    class TestAdapter(cases.Adapter):
        engine = NixlEngine

    class TestFaults(cases.Faults):
        name = "nixl"
