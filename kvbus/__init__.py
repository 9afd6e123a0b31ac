"""The KV-cache hand-off for prefill/decode-disaggregated LLM serving."""

from kvbus import control, fake, weights
from kvbus.errors import BusError, ErrorCode, KVBusError, TransferError, UsageError
from kvbus.layout.buffer import Buffer
from kvbus.layout.model import KVLayout, Rank
from kvbus.layout.pool import KVPool
from kvbus.manager.base_manager import Health, LinkInfo
from kvbus.manager.handles import KVReceiver, KVSender, TransferStats
from kvbus.manager.manager import KVManager
from kvbus.protocol.ports import InstanceInfo
from kvbus.protocol.states import KVPoll
from kvbus.scheduling.consensus import GroupPolls, poll_and_all_reduce
from kvbus.scheduling.dynamic_cache import DynamicCacheCopier
from kvbus.scheduling.fingerprint import fingerprint
from kvbus.scheduling.first_token import AuxSlots, FirstToken
from kvbus.scheduling.page_cache import PageCache
from kvbus.scheduling.pages import PageAllocator, page_count, page_indices

__version__ = "0.1.0"

__all__ = [
    "AuxSlots",
    "Buffer",
    "BusError",
    "DynamicCacheCopier",
    "ErrorCode",
    "FirstToken",
    "GroupPolls",
    "Health",
    "InstanceInfo",
    "KVBusError",
    "KVLayout",
    "KVManager",
    "KVPoll",
    "KVPool",
    "KVReceiver",
    "KVSender",
    "LinkInfo",
    "PageAllocator",
    "PageCache",
    "Rank",
    "TransferError",
    "TransferStats",
    "UsageError",
    "control",
    "fake",
    "fingerprint",
    "page_count",
    "page_indices",
    "poll_and_all_reduce",
    "weights",
]
