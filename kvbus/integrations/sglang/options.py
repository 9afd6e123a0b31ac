"""SGLang's flags and variables: those that become kvbus options, and those that are refused."""

from __future__ import annotations

import logging
import os
from typing import Any

import sglang
from sglang.srt.distributed.device_communicators.mooncake_transfer_engine import (
    get_ib_devices_for_gpu,
)
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_disagg, get_exec, get_memory, get_parallel, get_serving

from kvbus import UsageError
from kvbus.integrations.sglang import versions

log = logging.getLogger("kvbus")

_OPTIONS = {
    "bootstrap_timeout": envs.SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT,
    "waiting_timeout": envs.SGLANG_DISAGGREGATION_WAITING_TIMEOUT,
    "mori_qp_per_transfer": envs.SGLANG_MORI_QP_PER_TRANSFER,
    "mori_post_batch_size": envs.SGLANG_MORI_POST_BATCH_SIZE,
    "mori_workers": envs.SGLANG_MORI_NUM_WORKERS,
}
# These tune parts of SGLang's own MoRI backend that kvbus does not have.
_WITHOUT_EFFECT = (
    envs.SGLANG_MORI_SEND_AUX_RDMA,
    envs.SGLANG_MORI_TRANSFER_SHARDS,
    envs.SGLANG_MORI_WAIT_POLL_MS,
)


def check_support() -> None:
    """Refuse what would give wrong answers, and warn of what is untested or ignored."""
    if not versions.is_tested(sglang.__version__):
        log.warning(
            "kvbus was tested with SGLang %s, and this is %s",
            versions.SUPPORTED,
            sglang.__version__,
        )
    for variable in _WITHOUT_EFFECT:
        if variable.is_set():
            log.warning("%s has no effect on kvbus", variable.name)
    parallel, disagg, memory = get_parallel(), get_disagg(), get_memory()
    in_use = {
        "KV that is sharded by token (--dcp-size)": parallel.attn_dcp_size > 1,
        **{
            f"KV that is sharded over ranks (--{name.replace('_', '-')})": getattr(parallel, name)
            for name in versions.SHARDING
        },
        # As a decode, it would leak the pages of each prompt that it has seen before, and die.
        "role switching with a prefix cache for prefill alone (add --disable-radix-cache or "
        "--disaggregation-decode-enable-radix-cache to --enable-pd-role-switch)": (
            disagg.enable_pd_role_switch
            and not (memory.disable_radix_cache or disagg.disaggregation_decode_enable_radix_cache)
        ),
        "host destinations (--disaggregation-decode-host-receive-threshold)": (
            disagg.disaggregation_decode_host_receive_threshold < 1
        ),
        "HiSparse (--enable-hisparse)": memory.enable_hisparse,
        "Mooncake's memory pools (SGLANG_MOONCAKE_CUSTOM_MEM_POOL)": (
            envs.SGLANG_MOONCAKE_CUSTOM_MEM_POOL.get()
        ),
    }
    if refused := [feature for feature, used in in_use.items() if used]:
        raise UsageError(f"kvbus does not support {', or '.join(refused)}")


def manager_options(args: Any) -> dict[str, Any]:
    """What SGLang's own settings ask of a KVManager. A KVBUS_* variable wins over them."""
    options = {name: variable.get() for name, variable in _OPTIONS.items() if variable.is_set()}
    interval = envs.SGLANG_DISAGGREGATION_HEARTBEAT_INTERVAL
    misses = envs.SGLANG_DISAGGREGATION_HEARTBEAT_MAX_FAILURE
    if interval.is_set() or misses.is_set():
        options["peer_timeout"] = interval.get() * misses.get()
    options["rdma_devices"] = get_ib_devices_for_gpu(args.ib_device, args.gpu_id)
    # --host is only the HTTP address. Nodes other than the first leave it at its default.
    loopback = get_serving().host in ("127.0.0.1", "::1", "localhost")
    local_only = loopback and get_parallel().nnodes == 1
    options["host"] = os.environ.get("SGLANG_HOST_IP") or (None if local_only else "auto")
    for name in list(options):
        if os.environ.get(f"KVBUS_{name.upper()}"):
            del options[name]
    # A router or SGLang's balancer may put a room on any DP rank, so decode always asks.
    return {**options, "dp_follows_room": False}


def check_direct_writes(role: str, max_fence_s: float) -> None:
    """What an RDMA engine asks of SGLang. Without one, `max_fence_s` is 0."""
    if not max_fence_s:
        return
    if get_exec().features.enable_memory_saver:
        raise UsageError(
            "kvbus does not support --enable-memory-saver with an RDMA engine, "
            "because a cache that is unmapped loses its registration"
        )
    if role == "decode":
        _check_deferred_release(max_fence_s)


def _check_deferred_release(max_fence_s: float) -> None:
    """A direct write may land up to `max_fence_s` after a failure. Its pages must be held."""
    switch = envs.SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE
    timeout = envs.SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE_TIMEOUT
    danger = f"a direct write may land up to {max_fence_s:g} s after its request has failed"
    if not switch.get():
        raise UsageError(f"{switch.name} must be on, because {danger}")
    if timeout.get() <= max_fence_s:
        raise UsageError(
            f"{timeout.name} is {timeout.get():g} s, but {danger}. "
            "Raise it, or lower KVBUS_FENCE_TIMEOUT"
        )
