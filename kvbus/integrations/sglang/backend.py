"""The classes that SGLang asks a transfer backend for."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from sglang.srt.disaggregation.base.conn import BaseKVBootstrapServer, BaseKVManager, KVArgs
from sglang.srt.disaggregation.utils import KVClassType
from sglang.srt.environ import envs

import kvbus
from kvbus import control
from kvbus.integrations.recent_rooms import RecentRooms
from kvbus.integrations.sglang import names, options, pools
from kvbus.integrations.sglang.first_token import FirstTokenRows
from kvbus.integrations.sglang.origins import Origins
from kvbus.integrations.sglang.recompute import Recomputer
from kvbus.integrations.sglang.rooms import Receiver, Sender

log = logging.getLogger("kvbus")

_managers: list[Manager] = []
_SETTABLE = control.Set.__struct_fields__


def managers() -> list[Manager]:
    """Those that have started in this process: one in a scheduler, and none elsewhere."""
    return _managers


class Args(KVArgs):
    """SGLang's list of what to transfer. It is the first thing that a scheduler asks for."""

    def __init__(self) -> None:
        options.check_support()  # before SGLang sets up a feature that is to be refused


class _AnyPrefill:
    """A stand-in for SGLang's table of prefill instances, which says each has one DP rank.

    SGLang reads it only to pick a DP rank, and kvbus finds that by itself.
    """

    def get(self, bootstrap_addr: str) -> SimpleNamespace:
        return SimpleNamespace(dp_size=1)


class Manager(BaseKVManager):
    """SGLang's KV manager for one scheduler process, over a kvbus `KVManager`, which is `bus`."""

    supports_deferred_decode_kv_release = True
    supports_role_switch = True
    prefill_info_table = _AnyPrefill()
    deferred_bootstrap = None  # a feature of the `prefill_complete` allocation policy
    # SGLang is not to divide a request's pages among ranks: kvbus's plan says who sends what.
    enable_all_cp_ranks_for_transfer = False
    kv_shard_size = 1
    _carried: dict[str, Any] | None = None  # the options that outlive a role, once that has ended

    def __new__(cls, *_: Any, **__: Any) -> Manager:
        """After a role switch it is the same object, which the agent's parts hold."""
        ended = (manager for manager in _managers if manager._carried is not None)
        return next(ended, None) or super().__new__(cls)

    def __init__(
        self,
        args: Args,
        disaggregation_mode: Any,
        server_args: Any,
        is_mla_backend: bool | None = False,
    ) -> None:
        self.kv_args = args
        self.is_hybrid_mla_backend: bool = args.is_hybrid_mla_backend
        self.enable_deferred_decode_kv_release = (
            envs.SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE.get()
        )
        self.transfer_limit_s = envs.SGLANG_MORI_TRANSFER_TIMEOUT_MS.get() / 1000
        self.receiving: dict[int, kvbus.KVReceiver] = {}  # rooms that hold SGLang's pages
        self._role = disaggregation_mode.value
        self._state_names = pools.state_names(args)

    def start(self, queue: Any) -> None:
        """Join the bus. `queue` made this manager, and has the caches behind `kv_args`."""
        args, role = self.kv_args, self._role
        self.scheduler = queue.scheduler
        carried, self._carried = self._carried, None
        if carried is None:
            self.origins = Origins(self.scheduler.tp_worker.model_runner)
        self.first_token = FirstTokenRows(queue.metadata_buffers)
        caches = pools.Caches(
            queue.token_to_kv_pool, queue.draft_token_to_kv_pool, self.scheduler.req_to_token_pool
        )
        pool = pools.describe(args, caches, self.first_token.buffers())
        self.device: str = str(caches.target.device)

        name, http_port = names.of_instance(role)
        given = options.manager_options(args) | (carried or {})
        self.bus = kvbus.KVManager(role, name, pool, **given)
        self.names = names.Names(self.bus)
        self.recent = RecentRooms(self.bus)
        try:
            options.check_direct_writes(role, self.bus.max_fence_s)
        except kvbus.UsageError:
            self.bus.close(0)
            raise
        if role == "prefill":
            self.first_token.write_port(http_port)
        self._recomputer = Recomputer(self.bus.settings["waiting_timeout"])
        if carried is None:
            _managers.append(self)
        log.info("kvbus serves as %s %r", role, name)

    def teardown(self) -> None:
        """For a role switch. The next role has other first-token buffers, and so another pool."""
        settings = self.bus.settings
        self._carried = {name: settings[name] for name in _SETTABLE if name in settings}
        if unfenced := self.bus.close(0):
            raise kvbus.KVBusError(f"a peer may still write to the pages of rooms {unfenced}")

    def state(self, state_indices: Sequence[Any] | None) -> dict[str, Any]:
        """SGLang's index lists by name. Its Mamba list is a list of one array."""
        lists = zip(self._state_names, state_indices or (), strict=False)
        return {
            name: (indices[0] if isinstance(indices, list) else indices).reshape(-1)
            for name, indices in lists
            if name
        }

    def register_to_bootstrap(self) -> None:
        """There is no registry: ranks answer look-ups on the bus themselves."""

    def is_abort_release_safe(self, bootstrap_room: int, required_acks: int) -> bool:
        receiver = self.receiving.get(bootstrap_room)
        return receiver is None or receiver.poll() in (kvbus.KVPoll.Success, kvbus.KVPoll.Failed)

    def clear_deferred_abort_state(self, bootstrap_room: int) -> None:
        """SGLang clears the receiver too, and that is all the state there is."""

    def submit_prefill_recompute(self, kv_receiver: Receiver, payload: dict[str, Any]) -> None:
        rank = self.bus.pool.rank
        if rank.tp == rank.pp == 0:  # every rank is asked, and one request feeds them all
            body = payload | kv_receiver.request_fields
            self._recomputer.submit(body, kv_receiver.prefill_port, kv_receiver.fail)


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
