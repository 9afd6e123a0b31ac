import numpy as np
import pytest

import kvbus
from kvbus.transport import TransportContext, copy, registry
from kvbus.transport.conformance import TransportConformance
from kvbus.transport.copy import fallback
from kvbus.transport.shm import ShmTransport
from kvbus.transport.tcp import TcpTransport


class TestSharedPool(TransportConformance):
    transport = ShmTransport


class TestRing(TransportConformance):
    transport = ShmTransport

    def pool(self, layout, rank, pages):
        kv = [np.empty_like(array) for array in super().pool(layout, rank, pages).kv]
        return kvbus.KVPool.wrap(layout, rank, kv=kv)


class TestTcp(TransportConformance):
    transport = TcpTransport


class TestTcpOverIpv6(TestTcp):
    def context(self, pool, sends):
        return TransportContext(pool, sends, "::1", "::1")


class TestThirdParty(TransportConformance):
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
    monkeypatch.setattr(copy, "copy", lambda *a: fallback.copy(*a[:3], a[3] - 1, 1, 0))
    with pytest.raises(AssertionError, match="wrong bytes"):
        TestSharedPool().test_scattered_pages_arrive_and_nothing_else_changes()
