"""The connector's half in each of vLLM's workers: one kvbus rank, and its rooms.

vLLM frees a request's blocks when every worker has reported it, and a worker reports only a final
room. That is all it takes to keep blocks from being reused while a peer may touch them.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults

from kvbus import ErrorCode, KVManager, KVPoll, KVReceiver, KVSender, TransferError, UsageError
from kvbus.integrations.recent_rooms import RecentRooms
from kvbus.integrations.vllm.cache import Cache, Place
from kvbus.integrations.vllm.config import Role, log, manager_options, role_of
from kvbus.integrations.vllm.orders import Orders, Transfer
from kvbus.integrations.vllm.origins import Origins
from kvbus.integrations.vllm.ticket import HANDOFF, PrefillRoom, Prompt

_GIVEN_UP = "the proxy gave its request up"
# A return or a migration only saves time, so neither side waits long for the other.
_LENDER_WAITS_S = 10.0
_BORROWER_WAITS_S = 5.0


class _Queued(NamedTuple):
    """A room whose request waits in decode's queue, and the origin that it was opened with."""

    receiver: KVReceiver
    origin: dict[str, str]


class WorkerSide:
    """A vLLM worker's `KVManager`. It carries out each step's `Orders`, and reports ended rooms."""

    def __init__(self, config: VllmConfig, cache: Cache, origins: Origins, serves: Role) -> None:
        self._cache = cache
        self._origins = origins
        # vLLM gives each DP rank an engine id of its own, so each is an instance.
        name = config.kv_transfer_config.engine_id
        options = manager_options(config)
        self.manager = KVManager(role_of(config), name, cache.pool, serves=serves, **options)
        self.recent = RecentRooms(self.manager)
        # vLLM fails on a report that it does not expect. So a room is in `_request_ids` only from
        # its `Transfer` on, and one that fails in `_queued` stays there until its next order.
        self._queued: dict[PrefillRoom, _Queued] = {}
        self._live: set[KVSender | KVReceiver] = set()  # a dropped handle would abort its room
        self._request_ids: dict[KVSender | KVReceiver, str] = {}
        self._receivers: dict[str, KVReceiver] = {}
        self._rejected: set[str] = set()
        self._unsent: set[str] = set()
        self._lent: set[KVSender | KVReceiver] = set()  # either side of a return or a migration
        # Sees each hand-off once, as it ends: loads, sends, and those that ended in the queue.
        self.on_room_end: Callable[[KVSender | KVReceiver], None] = lambda handle: None
        log.info("%s serves %s", self.manager, cache.pool)

    def carry_out(self, orders: Orders) -> None:
        self._rejected.update(orders.rejected)
        for request_id in orders.cancelled:
            if receiver := self._receivers.get(request_id):
                receiver.abort("its request ended")
        for source in orders.declined:
            self._decline(source)
        for source, prompt in orders.queued.items():
            self._queue(source, prompt)
        for source, num_tokens in orders.skipped.items():
            self._skip(source, num_tokens)
        if orders.sends or orders.loads:
            # kvbus copies on a stream of its own, which does not wait for vLLM's kernels. They may
            # still be writing a prompt's blocks, or, on decode, zeroing them or using them for a
            # request that has ended.
            kernels_done = _after_queued_kernels(self._cache.device)
            for transfer in orders.sends:
                self._send(transfer, kernels_done)
            for transfer in orders.loads:
                self._load(transfer, kernels_done)
        for handle, loan_id in self._request_ids.items() if orders.recalled else ():
            if loan_id in orders.recalled:
                handle.abort(orders.recalled[loan_id])

    def results(self) -> KVConnectorTransferResults:
        rejected, self._rejected = self._rejected, set()
        results = KVConnectorTransferResults(finished_recving={*rejected}, failed_recving=rejected)
        results.finished_sending, self._unsent = self._unsent, set()
        for handle in self.manager.completed():
            if handle in self._lent:
                self._lent.remove(handle)
            else:
                self.on_room_end(handle)
                self.recent.ended(handle.room, handle.error)
            handle.clear()
            self._live.discard(handle)
            if (request_id := self._request_ids.pop(handle, None)) is None:
                continue
            _log_end(request_id, handle)
            if isinstance(handle, KVSender):
                results.finished_sending.add(request_id)
            else:
                del self._receivers[request_id]
                results.finished_recving.add(request_id)
                if handle.poll() is KVPoll.Failed:
                    results.failed_recving.add(request_id)
        return results

    def cancel(self, room: int) -> None:
        """On prefill. vLLM answers a step before it has its sender opened, so this may be first."""
        if self.manager.role != "decode" and self.recent.note(room).state == "open":
            self.recent.ended(room, TransferError(ErrorCode.ABORTED, _GIVEN_UP))
            for sender in self._request_ids:
                if sender.room == room and sender not in self._lent:
                    sender.abort(_GIVEN_UP)

    def close(self) -> None:
        self.manager.close()

    def _send(self, transfer: Transfer, kernels_done: Any) -> None:
        source, prompt = transfer.source, transfer.prompt
        labels: dict[str, Any] = {"tag": prompt.tag, "origin": self._origins.of(prompt)}
        try:
            sender = self.manager.sender(source.room, **labels, **_terms(source, _LENDER_WAITS_S))
        except UsageError as error:  # a client may have chosen the id
            log.warning("can't send the KV of %s: %s", transfer.request_id, error)
            self._unsent.add(transfer.request_id)
            return
        self._request_ids[sender] = transfer.request_id
        if source.kind != HANDOFF:
            self._lent.add(sender)
        else:
            note = self.recent.note(source.room)
            note.request_id = transfer.request_id
            if note.state == "failed":
                sender.abort(note.reason)
                return
        try:
            place = self._cache.place(transfer.blocks, transfer.num_tokens, 0)
            sender.init(transfer.num_tokens)
            sender.send(place.pages, state=place.state, ready=kernels_done)
        except UsageError as error:
            sender.abort(f"vLLM's blocks can't be sent: {error}")

    def _queue(self, source: PrefillRoom, prompt: Prompt) -> None:
        origin = self._origins.of(prompt)
        tag = prompt.tag if source.engine == "vllm" else None  # SGLang gives only the origin
        if receiver := self._open(source, tag=tag, origin=origin):
            self._queued[source] = _Queued(receiver, origin)

    def _open(self, source: PrefillRoom, **labels: Any) -> KVReceiver | None:
        labels |= _terms(source, _BORROWER_WAITS_S)
        try:
            receiver = self.manager.receiver(source.prefill, source.room, queued=True, **labels)
        except UsageError as error:  # the parameters came from a client
            log.warning("can't load the KV in room %d: %s", source.room, error)
            return None
        self._live.add(receiver)
        if source.kind == HANDOFF:
            self.recent.note(source.room)
        else:
            self._lent.add(receiver)
        return receiver

    def _load(self, transfer: Transfer, kernels_done: Any) -> None:
        request_id = transfer.request_id
        if transfer.source.kind == HANDOFF:
            self.recent.note(transfer.source.room).request_id = request_id
        if transfer.source not in self._queued:
            log.warning("can't load the KV of %s: its room could not be opened", request_id)
            self._rejected.add(request_id)
            return
        receiver, origin = self._queued.pop(transfer.source)
        if receiver not in self._live:  # it failed in the queue, and `completed` has passed it
            _log_end(request_id, receiver)
            self._rejected.add(request_id)
            return
        self._request_ids[receiver] = request_id
        self._receivers[request_id] = receiver
        if origin != self._origins.of(transfer.prompt):
            receiver.abort("decode loaded other weights while the request waited")
            return
        try:
            place = self._cache.place(transfer.blocks, transfer.num_tokens, transfer.cached_tokens)
            _fill(receiver, place, transfer.num_tokens, kernels_done)
        except UsageError as error:
            receiver.abort(f"vLLM's blocks can't be filled: {error}")

    def _skip(self, source: PrefillRoom, num_tokens: int) -> None:
        """Ends the room as a success in which nothing moves, since nothing has gone wrong."""
        queued = self._queued.pop(source, None)
        if queued and queued.receiver.poll() is not KVPoll.Failed:
            _fill(queued.receiver, self._cache.nowhere(num_tokens), num_tokens, None)

    def _decline(self, source: PrefillRoom) -> None:
        queued = self._queued.pop(source, None)
        if receiver := queued.receiver if queued else self._open(source):
            receiver.abort("its request ended")


def _terms(source: PrefillRoom, loan_timeout: float) -> dict[str, Any]:
    return {} if source.kind == HANDOFF else {"kind": source.kind, "timeout": loan_timeout}


def _fill(receiver: KVReceiver, place: Place, num_tokens: int, ready: Any) -> None:
    pages, prefix_tokens, state = place
    receiver.init(pages, num_tokens, prefix_tokens=prefix_tokens, state=state, ready=ready)


def _after_queued_kernels(device: torch.device) -> Any:
    """An event that fires once all that vLLM has queued so far is done. A CPU queues nothing."""
    if device.type == "cpu":
        return None
    return torch.get_device_module(device).current_stream(device).record_event()


def _log_end(request_id: str, handle: KVSender | KVReceiver) -> None:
    if error := handle.error:
        level = logging.INFO if error.code == ErrorCode.ABORTED else logging.WARNING
        log.log(level, "the KV transfer of %s failed (%s): %s", request_id, error.code, error)
    else:
        log.debug("the KV transfer of %s is done: %s", request_id, handle.stats)
