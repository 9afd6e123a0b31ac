"""What vLLM's configuration means to kvbus, and what of it is refused."""

from __future__ import annotations

import logging
import os
from typing import Any, Literal

import vllm
from vllm.config import VllmConfig

from kvbus import UsageError

TESTED_VERSION = "0.32.0"

# Under vLLM's own logger, so that it has vLLM's handler, level and prefix.
log = logging.getLogger("vllm.kvbus")

_DEFAULTS = {
    # Decode opens a room as soon as it has the request, so this covers only the proxy's hop.
    "prefill": {"bootstrap_timeout": 25},
    # Prefill opens a room before decode hears of it, so a long silence means that it has gone.
    "decode": {"bootstrap_timeout": 15, "waiting_timeout": 60},
}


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


def check(config: VllmConfig) -> None:
    role_of(config)
    if vllm.__version__.partition("+")[0] != TESTED_VERSION:
        log.warning(
            "KVBusConnector was tested with vLLM %s, and this is %s",
            TESTED_VERSION,
            vllm.__version__,
        )
    if config.model_config.enable_sleep_mode:
        raise unsupported("sleep mode, which unmaps the KV cache while peers may use it")
