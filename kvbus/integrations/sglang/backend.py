"""The classes that SGLang asks a transfer backend for."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from sglang.srt.disaggregation.base.conn import BaseKVBootstrapServer, BaseKVManager, KVArgs
from sglang.srt.disaggregation.utils import KVClassType, setup_state_kv_args
from sglang.srt.environ import envs

import kvbus
from kvbus.integrations.sglang import names, options, pools, versions
from kvbus.integrations.sglang.rooms import Receiver, Sender

log = logging.getLogger("kvbus")


class Args(KVArgs):
    """SGLang's list of what to transfer, and the caches that it was made from."""

    def __init__(self) -> None:
        options.check_support()  # before SGLang sets up a feature that is to be refused

    def remember_caches(self, *args: Any, **kwargs: Any) -> None:
        arguments = inspect.signature(setup_state_kv_args).bind(self, *args, **kwargs).arguments
        self.cache, self.draft_cache, self.request_table = versions.caches(arguments)


class _AnyPrefill:
    """A stand-in for SGLang's table of prefill instances, which says each has one DP rank.

    SGLang reads it only to pick a DP rank, and kvbus finds that by itself.
    """

    def get(self, bootstrap_addr: str) -> SimpleNamespace:
        return SimpleNamespace(dp_size=1)


class Manager(BaseKVManager):
    """SGLang's KV manager for one scheduler process, over a kvbus `KVManager`."""

    supports_deferred_decode_kv_release = True
    deferred_bootstrap = None
    prefill_info_table = _AnyPrefill()

    def __init__(
        self,
        args: Args,
        disaggregation_mode: Any,
        server_args: Any,
        is_mla_backend: bool | None = False,
    ) -> None:
        role, pool = disaggregation_mode.value, pools.describe(args)
        self.kv_args = args
        self.enable_deferred_decode_kv_release = (
            envs.SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE.get()
        )
        self.transfer_limit_s = envs.SGLANG_MORI_TRANSFER_TIMEOUT_MS.get() / 1000
        self.receiving: dict[int, kvbus.KVReceiver] = {}  # rooms that hold SGLang's pages
        self._state_names = pools.state_names(args)

        name = names.instance_name(role)
        self.bus = kvbus.KVManager(role, name, pool, **options.manager_options(args))
        self.names = names.Names(self.bus)
        if role == "decode":
            try:
                options.check_deferred_release(self.bus.max_fence_s)
            except kvbus.UsageError:
                self.bus.close(0)
                raise
        log.info("kvbus serves as %s %r", role, name)

    def state(self, state_indices: Sequence[Any] | None) -> dict[str, Any]:
        """SGLang's index lists by name. Its Mamba list is a list of arrays."""
        lists = zip(self._state_names, state_indices or (), strict=False)
        return {name: np.ravel(indices) for name, indices in lists if name}

    def register_to_bootstrap(self) -> None:
        """There is no registry: ranks answer look-ups on the bus themselves."""

    def is_abort_release_safe(self, bootstrap_room: int, required_acks: int) -> bool:
        receiver = self.receiving.get(bootstrap_room)
        return receiver is None or receiver.poll() in (kvbus.KVPoll.Success, kvbus.KVPoll.Failed)

    def clear_deferred_abort_state(self, bootstrap_room: int) -> None:
        """SGLang clears the receiver next, and that is all the state there is."""

    def submit_prefill_recompute(self, kv_receiver: Receiver, payload: Any) -> None:
        kv_receiver.fail("kvbus can't have prefill recompute a request that a pause retracted")


class BootstrapServer(BaseKVBootstrapServer):
    """A stub for SGLang's bootstrap server, whose work NATS does.

    Nothing listens on the port, which only names the instance.
    """

    def __init__(self, host: str, port: int) -> None:
        pass


CLASSES = {
    KVClassType.KVARGS: Args,
    KVClassType.MANAGER: Manager,
    KVClassType.SENDER: Sender,
    KVClassType.RECEIVER: Receiver,
    KVClassType.BOOTSTRAP_SERVER: BootstrapServer,
}
