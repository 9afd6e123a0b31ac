"""Fits xgmi to the stand-in for HIP in harness/hip.c, where a test's memory is the GPU's."""

import ctypes
import hashlib
import mmap
import os

import numpy as np

from kvbus.transport.device.base import Allocation
from kvbus.transport.device.emulated import EmulatedDevice
from kvbus.transport.engines.engine import Region
from kvbus.transport.engines.xgmi import XgmiEngine, XgmiTransport
from tests.rdma.cases import context
from tests.support.host import Host

os.environ.setdefault("TEST_HIP_DEVICES", "01")
SIZE = 1 << 20

hip = ctypes.CDLL("libamdhip64.so.7")
hip.testAdopt.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
hip.testDisown.argtypes = [ctypes.c_void_p]


class _EmulatedEngine(XgmiEngine):
    """Gives the stand-in the staging of a pool on "cpu:0": prefill's on GPU 0, decode's on 1."""

    def __init__(self, context, regions):
        (self._staging,) = regions
        hip.testAdopt(*self._staging[:2])
        super().__init__(context, [self._staging._replace(device=f"cuda:{int(context.receives)}")])

    def dial(self, descriptor, regions):
        return super().dial(descriptor, [region._replace(device="cuda:1") for region in regions])

    def close(self):
        super().close()
        hip.testDisown(self._staging.address)


def _own_pages(nbytes):
    return np.frombuffer(mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE), np.uint8)


XgmiTransport.engine, XgmiTransport.memory = _EmulatedEngine, frozenset({"emulated"})
EmulatedDevice.allocate = lambda device, nbytes: Allocation.of(_own_pages(nbytes))


class End:
    """Random bytes on a GPU, registered with an engine of their own."""

    def __init__(self, sends, device="cuda:0"):
        # They start inside their allocation, as a tensor of torch's does.
        self.array = _own_pages(SIZE + 512)[512:]
        self.array[:] = np.random.default_rng(sends).integers(0, 256, SIZE, np.uint8)
        self.regions = [Region(self.array.ctypes.data, SIZE, device)]
        hip.testAdopt(*self.regions[0][:2])
        self.engine = XgmiEngine(context(sends=sends), self.regions)

    def close(self):
        self.engine.close()
        hip.testDisown(self.regions[0].address)


def digest(array):
    return hashlib.sha256(array).hexdigest()


class XgmiHost(Host):
    """A process with whole ranks, or with a receiving End."""

    def offer(self, device):
        self.end = End(False, device)
        return self.end.engine.descriptor().hex(), list(self.end.regions[0])

    def digest(self):
        return digest(self.end.array)
