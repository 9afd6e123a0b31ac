"""The connector's half in each of vLLM's workers: one kvbus rank, and its rooms.

vLLM frees a request's blocks when every worker has reported it, and a worker reports only a final
room. That is all it takes to keep blocks from being reused while a peer may touch them.
"""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults

from kvbus import ErrorCode, KVManager, KVPoll, KVReceiver, KVSender, UsageError, page_count
from kvbus.integrations.vllm.cache import Cache
from kvbus.integrations.vllm.config import log, manager_options, role_of
from kvbus.integrations.vllm.orders import Orders, Transfer
from kvbus.integrations.vllm.ticket import PrefillRoom

Readiness = Callable[[], bool]


class WorkerSide:
    """A vLLM worker's `KVManager`. It carries out each step's `Orders`, and reports ended rooms."""

    def __init__(self, config: VllmConfig, cache: Cache) -> None:
        self._cache = cache
        # vLLM gives each DP rank an engine id of its own, so each is an instance.
        name = config.kv_transfer_config.engine_id
        self.manager = KVManager(role_of(config), name, cache.pool, **manager_options(config))
        # vLLM fails on a report that it does not expect. So a room is in `_request_ids` only from
        # its `Transfer` on, and one that fails in `_queued` stays there until its next order.
        self._queued: dict[PrefillRoom, KVReceiver] = {}
        self._skipped: set[KVSender | KVReceiver] = set()  # a dropped handle would abort its room
        self._request_ids: dict[KVSender | KVReceiver, str] = {}
        self._receivers: dict[str, KVReceiver] = {}
        self._unfilled: deque[tuple[Readiness, KVReceiver, Transfer]] = deque()
        self._rejected: set[str] = set()
        # Sees each room once, as it ends: loads, sends, and those that ended in the queue.
        self.on_room_end: Callable[[KVSender | KVReceiver], None] = lambda handle: None
        log.info("%s serves %s", self.manager, cache.pool)

    def carry_out(self, orders: Orders) -> None:
        self._rejected.update(orders.rejected)
        for request_id in orders.cancelled:
            if receiver := self._receivers.get(request_id):
                receiver.abort("its request ended")
        for source in orders.declined:
            self._decline(source)
        for source, tag in orders.queued.items():
            if receiver := self._open(source, tag):
                self._queued[source] = receiver
        for source, num_tokens in orders.skipped.items():
            self._skip(source, num_tokens)
        if orders.sends or orders.loads:
            # kvbus copies on a stream of its own, which does not wait for vLLM's kernels.
            kernels_done = _queued_kernels_done(self._cache.device)
            for transfer in orders.sends:
                self._send(transfer, kernels_done)
            for transfer in orders.loads:
                self._load(transfer, kernels_done)
            self._start_filling()

    def results(self) -> KVConnectorTransferResults:
        self._start_filling()
        rejected, self._rejected = self._rejected, set()
        results = KVConnectorTransferResults(finished_recving={*rejected}, failed_recving=rejected)
        for handle in self.manager.completed():
            self.on_room_end(handle)
            handle.clear()
            self._skipped.discard(handle)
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

    def close(self) -> None:
        self.manager.close()

    def _send(self, transfer: Transfer, kernels_done: Readiness) -> None:
        sender = self.manager.sender(transfer.source.room, tag=transfer.tag)
        self._request_ids[sender] = transfer.request_id
        sender.init(transfer.num_tokens)
        sender.send(self._cache.pages(transfer.blocks, transfer.num_tokens), ready=kernels_done)

    def _open(self, source: PrefillRoom, tag: str | None) -> KVReceiver | None:
        try:
            return self.manager.receiver(source.prefill, source.room, tag=tag, queued=True)
        except UsageError as error:  # the parameters came from a client
            log.warning("can't load the KV in room %d: %s", source.room, error)
            return None

    def _load(self, transfer: Transfer, kernels_done: Readiness) -> None:
        request_id = transfer.request_id
        receiver = self._queued.pop(transfer.source, None)
        if receiver is None:
            log.warning("can't load the KV of %s: its room could not be opened", request_id)
            self._rejected.add(request_id)
            return
        if receiver.poll() is KVPoll.Failed:  # in the queue, so `completed` may have passed it
            _log_end(request_id, receiver)
            receiver.clear()
            self._rejected.add(request_id)
            return
        self._request_ids[receiver] = request_id
        self._receivers[request_id] = receiver
        self._unfilled.append((kernels_done, receiver, transfer))

    def _start_filling(self) -> None:
        while self._unfilled and self._unfilled[0][0]():
            _, receiver, transfer = self._unfilled.popleft()
            pages = self._cache.pages(transfer.blocks, transfer.num_tokens)
            receiver.init(pages, transfer.num_tokens, prefix_tokens=transfer.cached_tokens)

    def _skip(self, source: PrefillRoom, num_tokens: int) -> None:
        """Ends the room as a success in which nothing moves, since nothing has gone wrong."""
        receiver = self._queued.pop(source, None)
        if receiver and receiver.poll() is not KVPoll.Failed:
            self._skipped.add(receiver)
            # A prefix's pages are never touched, so any will do.
            pages = range(page_count(num_tokens, self._cache.pool.layout.page_size))
            receiver.init(pages, num_tokens, prefix_tokens=num_tokens)

    def _decline(self, source: PrefillRoom) -> None:
        if receiver := self._queued.pop(source, None) or self._open(source, None):
            receiver.abort("its request ended")
            receiver.clear()


def _queued_kernels_done(device: torch.device) -> Readiness:
    if device.type == "cpu":
        return lambda: True
    event = torch.get_device_module(device).Event()
    event.record()
    return lambda: bool(event.query())


def _log_end(request_id: str, handle: KVSender | KVReceiver) -> None:
    if error := handle.error:
        level = logging.INFO if error.code == ErrorCode.ABORTED else logging.WARNING
        log.log(level, "the KV transfer of %s failed (%s): %s", request_id, error.code, error)
    else:
        log.debug("the KV transfer of %s is done: %s", request_id, handle.stats)
