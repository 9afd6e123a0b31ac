"""The real Mooncake library, over verbs in the guest or over TCP."""

import os

import pytest

from kvbus.errors import KVBusError
from kvbus.transport.engines.engine import Region
from kvbus.transport.engines.mooncake import MooncakeEngine, MooncakeTransport
from tests.rdma import cases


class TestConformance(cases.Conformance):
    transport = MooncakeTransport


class TestHandOff(cases.HandOff):
    name = "mooncake"


def test_rdma_on_a_nic_that_is_absent_never_becomes_tcp():
    with pytest.raises(KVBusError, match="can't use absent0"):
        cases.Memory(MooncakeEngine, True, mooncake_protocol="rdma", rdma_devices=("absent0",))


def test_a_variable_that_would_force_tcp_is_refused(monkeypatch):
    monkeypatch.setenv("MC_FORCE_TCP", "1")
    with pytest.raises(KVBusError, match="MC_FORCE_TCP would override"):
        cases.Memory(MooncakeEngine, True, mooncake_protocol="rdma")


@pytest.mark.parametrize("name", ["MC_FORCE_MNNVL", "MC_INTRANODE_NVLINK"])
def test_a_variable_that_would_force_nvlink_is_refused_by_a_build_that_has_it(monkeypatch, name):
    monkeypatch.setenv(name, "0")
    cases.Memory(MooncakeEngine, True).engine.close()
    monkeypatch.setattr(MooncakeEngine.load(), "SUPPORT_MNNVL", True)
    with pytest.raises(KVBusError, match=f"{name} would override"):
        cases.Memory(MooncakeEngine, True, mooncake_protocol="rdma")


def test_tcp_is_forced_only_while_the_engine_starts(capfd):
    cases.Memory(MooncakeEngine, True, mooncake_protocol="tcp").engine.close()
    assert "using TCP transport only" in capfd.readouterr().err
    assert "MC_FORCE_TCP" not in os.environ


def test_a_build_without_cuda_refuses_gpu_memory_over_tcp():
    with pytest.raises(KVBusError, match="can't reach cuda:1 memory"):
        MooncakeEngine(cases.context(mooncake_protocol="tcp"), [Region(4096, 4096, "cuda:1")])


if cases.VERBS:

    def test_tcp_stays_tcp_beside_a_nic_and_does_not_pair_with_rdma():
        sender = cases.Memory(MooncakeEngine, True, mooncake_protocol="tcp")
        over_tcp = cases.Memory(MooncakeEngine, False, mooncake_protocol="tcp")
        over_rdma = cases.Memory(MooncakeEngine, False, rdma_devices=())
        try:
            before = cases.fabric_bytes()
            with sender.dial(over_tcp) as writer:
                sender.copy(writer, over_tcp)
            assert cases.fabric_bytes() == before
            with pytest.raises(KVBusError, match="'tcp' on prefill, 'rdma' on decode"):
                sender.dial(over_rdma)
        finally:
            for end in (sender, over_tcp, over_rdma):
                end.engine.close()

else:

    def test_rdma_with_no_nic_never_becomes_tcp():
        with pytest.raises(KVBusError, match="no usable RDMA device"):
            cases.Memory(MooncakeEngine, True, mooncake_protocol="rdma")

    class TestDeviceStaging(cases.DeviceStaging):
        name = "mooncake"

    class TestAdapter(cases.Adapter):
        engine = MooncakeEngine

    class TestFaults(cases.Faults):
        name = "mooncake"
