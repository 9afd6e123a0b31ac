"""Named tensors over kvbus's data plane, from a trainer or an instance. See docs/weights.md.

An `Offer` answers stateless requests, each for one room's worth of bytes, out of a small staging
pool. A `Source` plans those rooms, and lands them straight in the memory that it returns.
"""

from kvbus.weights.offer import Offer
from kvbus.weights.source import Source
from kvbus.weights.tensors import Shard, TensorInfo

__all__ = ["Offer", "Shard", "Source", "TensorInfo"]
