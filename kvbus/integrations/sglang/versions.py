"""What differs between the SGLang releases that kvbus supports.

This imports nothing of SGLang's but its version, so `needs.py` can use it with any release.
"""

from __future__ import annotations

import sglang
from packaging.version import Version

OLDEST, NEWEST = "0.5.23", "1.0.1"
SUPPORTED = f"{OLDEST} to {NEWEST}"
SINCE_1_0 = Version(sglang.__version__).major >= 1

# The attribute that SGLang sets on a sender, to an event that follows the kernels that may still
# write its next chunk.
WAIT_EVENT = "_next_send_wait_event" if SINCE_1_0 else "_early_send_wait_event"

# The module of SGLang's `Req`, and its attribute that holds the cache salt as the client gave it.
REQUESTS = "sglang.srt.managers." + ("req" if SINCE_1_0 else "schedule_batch")
SALT = "_user_cache_salt" if SINCE_1_0 else "cache_salt"

# The module that defines MM_PAD_SHIFT_VALUE, the lowest token id that stands for media.
MEDIA_IDS = "sglang.srt.managers." + ("req_types" if SINCE_1_0 else "schedule_batch")

# Settings with which a rank holds only a part of a prompt's KV, or of its layers.
SHARDING = (
    "enable_kv_cache_sharding",
    "enable_dsa_cache_layer_split",
    *(["cp_kv_layout"] if SINCE_1_0 else []),
)


def is_tested(version: str) -> bool:
    return Version(OLDEST) <= Version(Version(version).base_version) <= Version(NEWEST)
