"""The conformance suite on shm with wrapped memory, which goes through rings."""

import numpy as np

import kvbus
from kvbus.transport.conformance import TransportConformance
from kvbus.transport.shm import ShmTransport


class RingConformance(TransportConformance):
    transport = ShmTransport

    def pool(self, layout, rank, pages):
        kv = [np.empty_like(array) for array in super().pool(layout, rank, pages).kv]
        return kvbus.KVPool.wrap(layout, rank, kv=kv)
