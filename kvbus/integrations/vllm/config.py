"""What vLLM's configuration means to kvbus, and what of it is refused."""

from __future__ import annotations

import logging
import os
import re
from typing import Any, Literal

from vllm.config import KVTransferConfig, VllmConfig

from kvbus import UsageError

# Under vLLM's own logger, so that it has vLLM's handler, level and prefix.
log = logging.getLogger("vllm.kvbus")

_DEFAULTS = {
    # Decode opens a room as soon as it has the request, so this covers only the proxy's hop.
    "prefill": {"bootstrap_timeout": 25},
    # Prefill opens a room before decode hears of it, so a long silence means that it has gone.
    "decode": {"bootstrap_timeout": 15, "waiting_timeout": 60},
}
# These copy pages through memory of their own, and show the KV cache to no peer or NIC.
_COPYING_TRANSPORTS = {"ipc", "xgmi", "shm", "tcp"}


def unsupported(what: str) -> UsageError:
    return UsageError(f"KVBusConnector does not support {what}")


def share_vllms_log() -> None:
    """Shows kvbus's own lines, such as which transport a pairing took, unless they have a home."""
    ours, theirs = logging.getLogger("kvbus"), logging.getLogger("vllm")
    if not ours.hasHandlers():
        ours.setLevel(theirs.getEffectiveLevel())
        for handler in theirs.handlers:
            ours.addHandler(handler)


def role_of(config: VllmConfig) -> Literal["prefill", "decode"]:
    kv_role = config.kv_transfer_config.kv_role
    if kv_role not in ("kv_producer", "kv_consumer"):
        raise unsupported(f"kv_role={kv_role!r}; use kv_producer or kv_consumer")
    return "prefill" if kv_role == "kv_producer" else "decode"


def manager_options(config: VllmConfig) -> dict[str, Any]:
    unset = {
        name: value
        for name, value in _DEFAULTS[role_of(config)].items()
        if not os.environ.get(f"KVBUS_{name.upper()}")
    }
    return {**unset, **config.kv_transfer_config.kv_connector_extra_config}


def may_register_cache(transfer: KVTransferConfig) -> bool:
    """Whether a rank with these options may start an RDMA engine, which registers the KV cache.

    vLLM asks before there is a rank, and perhaps on another host. So only the options can say no.
    """

    def option(name: str) -> Any:
        return transfer.kv_connector_extra_config.get(name) or os.getenv(f"KVBUS_{name.upper()}")

    if named := set(re.findall(r"[\w.-]+", str(option("transports") or ""))):
        return not named <= _COPYING_TRANSPORTS
    return option("host") not in (None, "", "localhost", "127.0.0.1", "::1")
