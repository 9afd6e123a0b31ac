"""kvbus's handles, as the senders and receivers that SGLang's schedulers drive.

An exception here would end the scheduler. So a mistake fails its own request, and nothing else.
"""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar

import numpy as np
import torch
from sglang.srt.disaggregation.base.conn import BaseKVReceiver, BaseKVSender, KVTransferMetric
from sglang.srt.disaggregation.common.conn import KVTransferError

from kvbus import KVPoll, KVReceiver, KVSender, UsageError
from kvbus.integrations.sglang.versions import SALT, WAIT_EVENT

if TYPE_CHECKING:
    from kvbus.integrations.sglang.backend import Manager

log = logging.getLogger("kvbus")

Handle = TypeVar("Handle", KVSender, KVReceiver)

# SGLang keeps the id in a tensor: 0 there means "not yet written", and 2**63 overflows.
_ROOMS = range(1, 2**63)
_FINAL = (KVPoll.Success, KVPoll.Failed)
_ABORTED = "SGLang aborted the request"


def _all_fired(*events: Any) -> Callable[[], bool] | None:
    """A `ready` for those of these device events that are not None."""
    given = [event for event in events if event is not None]
    return (lambda: all(event.query() for event in given)) if given else None


class _Room(Generic[Handle]):
    """What `Sender` and `Receiver` share: a kvbus handle, and failure in SGLang's form."""

    def __init__(self, mgr: Manager, bootstrap_addr: str, bootstrap_room: int) -> None:
        self.kv_mgr: Manager = mgr
        self.bootstrap_addr: str = bootstrap_addr
        self.bootstrap_room: int = bootstrap_room
        self._page_size = mgr.bus.pool.layout.page_size
        self._handle: Handle | None = None  # None before `open`, or if that has failed
        self._reason: str | None = None  # outranks a Success that SGLang has not yet seen

    def fail(self, reason: str) -> None:
        self._reason = self._reason or reason
        if self._handle:
            self._handle.abort(reason)

    def abort(self) -> None:
        self.fail(_ABORTED)

    def failure_exception(self) -> NoReturn:
        """SGLang calls this on every rank once any has failed."""
        elsewhere = not (self._reason or (self._handle and self._handle.error))
        self.fail("the request failed on another rank")
        reason = str((self._handle and self._handle.error) or self._reason)
        raise KVTransferError(self.bootstrap_room, reason, is_from_another_rank=elsewhere)

    def _room_id(self) -> int:
        if not isinstance(self.bootstrap_room, int) or self.bootstrap_room not in _ROOMS:
            raise UsageError(
                f"bootstrap_room must be from 1 to {_ROOMS[-1]}, not {self.bootstrap_room!r}"
            )
        return self.bootstrap_room

    @contextlib.contextmanager
    def _failing_on_mistakes(self) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            self.fail(str(error))


class Sender(_Room[KVSender], BaseKVSender):
    """SGLang's KV sender for one request, over a `KVSender`. The prefill scheduler calls it."""

    def __init__(
        self,
        mgr: Manager,
        bootstrap_addr: str,
        bootstrap_room: int,
        req_has_disagg_prefill_dp_rank: bool = False,
    ) -> None:
        super().__init__(mgr, bootstrap_addr, bootstrap_room)
        setattr(self, WAIT_EVENT, None)
        # With this, SGLang does not wait for a chunk's page list to reach the host.
        self.supports_host_tensor_indices = mgr.device.startswith("cuda")
        self._host_lists: list[Any] = []  # pinned memory that a queued copy may still read
        self._next_page = 0
        self._end_page: int | None = None
        self._sent_all = False
        self._deadline: float | None = None

    def open(self, req: Any, token_ids: Sequence[int]) -> None:
        mgr = self.kv_mgr
        with self._failing_on_mistakes():
            self._handle = mgr.bus.sender(self._room_id(), origin=mgr.origins.of(req, token_ids))
            mgr.recent.note(self._handle.room).request_id = req.rid
            mgr.names.expect(self.bootstrap_addr, self._handle)

    def pop_decode_prefix_len(self) -> int:
        """A later PP stage may not have heard yet. It offers all, and kvbus skips the prefix."""
        prefix_tokens = self._handle.prefix_tokens if self._handle else None
        self._next_page = (prefix_tokens or 0) // self._page_size
        return self._next_page * self._page_size

    def init(self, num_kv_indices: int, aux_index: int | None = None) -> None:
        self._end_page = self._next_page + num_kv_indices
        if num_kv_indices < 0:
            self.fail("decode's cached prefix is longer than prefill's prompt")
        elif self._handle:
            with self._failing_on_mistakes():
                self._handle.init(None, aux_index)

    def should_send_kv_chunk(self, num_pages: int, last_chunk: bool) -> bool:
        return num_pages > 0 or last_chunk  # after a full prefix hit, aux is still to go

    def send(
        self,
        kv_indices: Any,
        state_indices: Sequence[Any] | None = None,
        num_kv_tokens: int | None = None,
        indices_event: Any = None,
        send_aux: bool = True,
    ) -> None:
        """`send_aux` is False on a PP stage that leaves aux to the last, as kvbus always does."""
        last = state_indices is not None  # a list, even if empty, comes with the last chunk alone
        start = self._next_page * self._page_size
        self._next_page += len(kv_indices)
        ready = _all_fired(getattr(self, WAIT_EVENT), indices_event)
        setattr(self, WAIT_EVENT, None)
        rank = self.kv_mgr.bus.pool.rank
        if last and self._next_page != self._end_page:
            self.fail(f"SGLang sent up to page {self._next_page} of {self._end_page}")
        elif last and not send_aux and rank.pp == rank.pp_size - 1:
            self.fail("SGLang's last PP stage sent no first token")
        elif self._handle:
            with self._failing_on_mistakes():
                state = self.kv_mgr.state(state_indices)
                if indices_event is not None:
                    kv_indices = self._behind_its_copy(kv_indices)
                    state = {name: self._behind_its_copy(rows) for name, rows in state.items()}
                self._handle.send(kv_indices, start=start, state=state, ready=ready, last=last)
        self._sent_all = last
        if last and self.kv_mgr.transfer_limit_s > 0:
            self._deadline = time.monotonic() + self.kv_mgr.transfer_limit_s

    def _behind_its_copy(self, indices: Any) -> Any:
        """A pinned list is still being filled, by a copy on the current stream.

        kvbus reads a list in host memory at once, but one on the device only in that stream's
        order. So it goes back there, behind the copy, and nothing waits.
        """
        tensor = torch.as_tensor(indices)
        if not tensor.is_pinned():
            return indices
        self._host_lists.append(tensor)
        return tensor.to(self.kv_mgr.device, non_blocking=True)

    def poll(self) -> KVPoll:
        if self._reason or not self._handle:
            return KVPoll.Failed
        if self._deadline and time.monotonic() > self._deadline:
            self._handle.abort("the transfer took longer than SGLANG_MORI_TRANSFER_TIMEOUT_MS")
        state = self._handle.poll()
        # The first PP stage ends Bootstrapping for all, and SGLang can't take it from then on.
        behind = state is KVPoll.Bootstrapping and self._end_page is not None
        return KVPoll.WaitingForInput if behind else state

    def poll_pp_consensus(self) -> KVPoll:
        """The other stages need not be asked: kvbus queues the calls of one that is behind."""
        return self.poll()

    def poll_pp_release(self) -> KVPoll:
        """The first stage ends the request for all. One that is behind catches up in `clear`."""
        return self.poll()

    def failed_by_requested_abort(self) -> bool:
        """Whether a client's abort came first, which SGLang does not count as a failure."""
        error = self._handle and self._handle.error
        return self._reason == _ABORTED and (not error or error.message.endswith(_ABORTED))

    def get_transfer_metric(self) -> KVTransferMetric:
        if not self._handle:
            return KVTransferMetric()
        stats = self._handle.stats
        return KVTransferMetric(transfer_latency_s=stats.wire_s, transfer_total_bytes=stats.bytes)

    def fail(self, reason: str) -> None:
        super().fail(reason)
        self.clear()  # SGLang frees the pages next, and may never come back to the sender

    def clear(self) -> None:
        if not self._handle:
            return
        if self._sent_all and not self._reason:
            # A later PP stage, which SGLang took for done once the first was. It has freed the
            # pages, and clearing the room now would abort it. `waiting_timeout` limits this.
            self._handle.wait()
        self._handle.clear()


class Receiver(_Room[KVReceiver], BaseKVReceiver):
    """SGLang's KV receiver for one request, over a `KVReceiver`. The decode scheduler calls it."""

    require_staging = False
    bootstrap_infos = ()  # SGLang counts acknowledgements by these; kvbus does its own counting

    def __init__(self, mgr: Manager, bootstrap_addr: str, bootstrap_room: int) -> None:
        super().__init__(mgr, bootstrap_addr, bootstrap_room)
        self.abort_notified = False
        # For a recompute: prefill's HTTP port, and what SGLang leaves out of the request's body.
        self.prefill_port = 0
        self.request_fields: dict[str, Any] = {}
        self._aux_index: int | None = None
        self._queued_kernels: Callable[[], bool] | None = None
        self._has_pages = False

    def open(self, req: Any, token_ids: Sequence[int]) -> None:
        mgr, self.bootstrap_room = self.kv_mgr, req.bootstrap_room
        lora = mgr.origins.adapter_name(req.lora_id)
        self.request_fields = {"lora_path": lora, "cache_salt": getattr(req, SALT)}
        with self._failing_on_mistakes():
            room, origin = self._room_id(), mgr.origins.of(req, token_ids)
            self._handle = mgr.bus.receiver(self.bootstrap_addr, room, origin=origin)
            mgr.recent.note(room).request_id = req.rid

    def note_queued_kernels(self) -> None:
        """SGLang has just given the request its pages. Nothing lands before these kernels end.

        Under the overlap scheduler a finished request has one more forward queued, which writes
        to pages that it has already given back.
        """
        scheduler = self.kv_mgr.scheduler
        streams = scheduler.forward_stream, scheduler.device_module.current_stream()
        self._queued_kernels = _all_fired(*(stream.record_event() for stream in streams))

    def init(self, prefill_dp_rank: int) -> None:
        """kvbus asks the bus which DP rank has the room."""

    def send_metadata(
        self,
        kv_indices: Any,
        aux_index: int | None = None,
        state_indices: Sequence[Any] | None = None,
        decode_prefix_len: int | None = None,
    ) -> None:
        if not self._handle:
            return
        prefix = decode_prefix_len or 0
        cached_pages, odd_tokens = divmod(prefix, self._page_size)
        if odd_tokens:
            self.fail(f"decode's cached prefix of {prefix} tokens ends inside a page")
            return
        # kvbus counts from token 0, but never touches the prefix's pages. Any numbers will do.
        pages = np.pad(kv_indices, (cached_pages, 0))
        with self._failing_on_mistakes():
            if aux_index is not None:
                self.kv_mgr.first_token.clear_hidden_state(aux_index)
            state, ready = self.kv_mgr.state(state_indices), self._queued_kernels
            self._handle.init(
                pages, None, aux_index, prefix_tokens=prefix, state=state, ready=ready
            )
            self._has_pages, self._aux_index = True, aux_index
            self.kv_mgr.receiving[self.bootstrap_room] = self._handle

    def poll(self) -> KVPoll:
        if not self._handle:
            return KVPoll.Failed
        state = self._handle.poll()
        # Where SGLang holds the pages back, the client need not wait for the fence.
        may_tell = state is KVPoll.Success or self.kv_mgr.enable_deferred_decode_kv_release
        return KVPoll.Failed if may_tell and (self._reason or self._handle.error) else state

    def ensure_abort_notified(self, *, force_arm: bool = False) -> None:
        """Has SGLang hold the pages until the manager's `is_abort_release_safe`."""
        self.abort()
        self.abort_notified = self._has_pages

    def clear(self) -> None:
        """SGLang has just freed the pages, and may hand them out as soon as this returns."""
        if not self._handle:
            return
        self._handle.clear()
        if self._has_pages:
            self._has_pages = False
            del self.kv_mgr.receiving[self.bootstrap_room]
            # This waits only if deferred release is off or has given up, for a copy under way.
            while self._handle.wait(timeout=1) not in _FINAL:
                log.warning("waiting for the last write to room %d", self.bootstrap_room)
            if self._aux_index is not None and not self._handle.error:
                self.prefill_port = self.kv_mgr.first_token.read_port(self._aux_index)
