"""What vLLM's configuration means to kvbus, and what of it is refused."""

from __future__ import annotations

import logging
import os
import re
from typing import Any, Literal, get_args

from vllm.config import KVTransferConfig, VllmConfig

from kvbus import UsageError

# Under vLLM's own logger, so that it has vLLM's handler, level and prefix.
log = logging.getLogger("vllm.kvbus")

Role = Literal["prefill", "decode", "both"]

_ROLES: dict[str, Role] = {"kv_producer": "prefill", "kv_consumer": "decode", "kv_both": "both"}
_SERVES = "serves"  # the one setting in `kv_connector_extra_config` that is no kvbus option
_DEFAULTS = {
    # Decode opens a room as soon as it has the request, so this covers only the proxy's hop.
    "prefill": {"bootstrap_timeout": 25},
    # Prefill opens a room before decode hears of it, so a long silence means that it has gone.
    "decode": {"bootstrap_timeout": 15, "waiting_timeout": 60},
    "both": {"bootstrap_timeout": 25, "waiting_timeout": 60},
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


def role_of(config: VllmConfig) -> Role:
    """Which rooms its ranks can open."""
    if (kv_role := config.kv_transfer_config.kv_role) not in _ROLES:
        raise unsupported(f"kv_role={kv_role!r}; use {', '.join(_ROLES)}")
    return _ROLES[kv_role]


def serves_of(config: VllmConfig) -> Role:
    """The role that it announces at first."""
    role, transfer = role_of(config), config.kv_transfer_config
    serves: Role = transfer.kv_connector_extra_config.get(_SERVES, role)
    if serves not in get_args(Role):
        raise UsageError(f"`{_SERVES}` must be 'prefill', 'decode' or 'both', not {serves!r}")
    if role not in (serves, "both"):
        raise UsageError(f"a {transfer.kv_role} can't serve as {serves!r}; use kv_role='kv_both'")
    return serves


def manager_options(config: VllmConfig) -> dict[str, Any]:
    unset = {
        name: value
        for name, value in _DEFAULTS[role_of(config)].items()
        if not os.environ.get(f"KVBUS_{name.upper()}")
    }
    options = {**unset, **config.kv_transfer_config.kv_connector_extra_config}
    return {name: value for name, value in options.items() if name != _SERVES}


def may_register_cache(transfer: KVTransferConfig) -> bool:
    """Whether a rank with these options may start an RDMA engine, which registers the KV cache.

    vLLM asks before there is a rank, and perhaps on another host. So only the options can say no.
    """

    def option(name: str) -> Any:
        return transfer.kv_connector_extra_config.get(name) or os.getenv(f"KVBUS_{name.upper()}")

    if named := set(re.findall(r"[\w.-]+", str(option("transports") or ""))):
        return not named <= _COPYING_TRANSPORTS
    return option("host") not in (None, "", "localhost", "127.0.0.1", "::1")
