import pytest

import kvbus
from kvbus.transport import TransportContext, copy, registry
from kvbus.transport.conformance import TransportConformance
from kvbus.transport.copy import fallback
from kvbus.transport.device.pool_devices import DeviceSettings, PoolDevices
from kvbus.transport.shm import ShmTransport
from kvbus.transport.tcp import TcpTransport
from tests.support.rings import RingConformance


class TestSharedPool(TransportConformance):
    transport = ShmTransport


class TestRing(RingConformance):
    pass


class TestTcp(TransportConformance):
    transport = TcpTransport


class TestTcpOverIpv6(TestTcp):
    def context(self, pool, sends):
        return TransportContext(pool, sends, "::1", "::1")


class TestThirdParty(TransportConformance):
    transport = registry.find("direct")


class OnDevice(TransportConformance):
    """With the kernel, in the interpreter."""

    large_tokens = 7000  # more than the staging holds

    def context(self, pool, sends):
        devices = PoolDevices(pool, DeviceSettings(device_bytes=16 << 20))
        assert devices.passed_over == {}
        return TransportContext(pool, sends, devices=devices)

    def pool(self, layout, rank, pages):
        return kvbus.KVPool.allocate(layout, rank, pages=pages, aux_slots=0, device="cpu:0")


@pytest.mark.long
class TestIpc(OnDevice):
    transport = registry.find("ipc")


@pytest.mark.long
class TestThirdPartyOnDevice(OnDevice):
    transport = registry.find("direct")


class WithoutACompiler:
    @pytest.fixture(autouse=True)
    def _numpy_loop(self, monkeypatch):
        monkeypatch.setattr(copy, "loop", fallback)
        for name in ("send", "read", "checksum"):
            monkeypatch.setattr(copy, name, getattr(fallback, name))


class TestSharedPoolInNumpy(WithoutACompiler, TestSharedPool):
    pass


class TestRingInNumpy(WithoutACompiler, TestRing):
    pass


class TestTcpInNumpy(WithoutACompiler, TestTcp):
    pass


def test_the_suite_catches_a_transport_that_drops_a_byte(monkeypatch):
    whole = copy.copy
    monkeypatch.setattr(copy, "copy", lambda *a, **options: whole(*a[:3], a[3] - 1, **options))
    with pytest.raises(AssertionError, match="wrong bytes"):
        TestSharedPool().test_scattered_pages_arrive_and_nothing_else_changes()
