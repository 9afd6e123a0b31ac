"""What differs between the SGLang releases that kvbus supports.

This imports nothing of SGLang's but its version, so `needs.py` can use it with any release.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import sglang
from packaging.version import Version

OLDEST, NEWEST = Version("0.5.23"), Version("1.0.1")
SINCE_1_0 = Version(sglang.__version__).major >= 1

# The attribute that SGLang sets on a sender, to an event that follows the kernels that may still
# write its next chunk.
WAIT_EVENT = "_next_send_wait_event" if SINCE_1_0 else "_early_send_wait_event"


class Caches(NamedTuple):
    """A scheduler's KV caches, and its table of requests, which may own Mamba state."""

    target: Any
    draft: Any
    requests: Any


def caches(arguments: dict[str, Any]) -> Caches:
    """From the arguments of SGLang's `setup_state_kv_args`, by name."""
    draft = arguments.get("draft_token_to_kv_pool")
    if SINCE_1_0:
        storage = arguments["storage"]
        return Caches(storage._allocator.get_kvcache(), draft, storage.requests)
    return Caches(arguments["token_to_kv_pool"], draft, arguments.get("req_to_token_pool"))
