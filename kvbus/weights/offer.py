"""The sending side: holds tensors under a name, and fills the rooms that receivers ask for."""

from __future__ import annotations

import contextlib
import queue
import secrets
import threading
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec
from msgspec.structs import replace

from kvbus import limits
from kvbus.errors import KVBusError, UsageError, describe
from kvbus.layout.model import Rank
from kvbus.layout.pool import KVPool
from kvbus.manager.handles import KVSender
from kvbus.messages import codec
from kvbus.weights import boxes, endpoint, messages
from kvbus.weights.messages import PAGE_BYTES, ROOM_BYTES, Answer, Entry, List, Run, Send
from kvbus.weights.tensors import Offered

# Each receiver takes two at a time, so one that hangs leaves the others most of them.
_SLOTS = 8
_SLOT_PAGES = ROOM_BYTES // PAGE_BYTES
# A room is sent as it is packed, in chunks that are still in the cache when they are read.
_CHUNK_BYTES = 4 << 20
_WAITING_ROOMS = 2 * limits.PEERS
# A slot is given up after this many `peer_timeout`s without progress.
_PATIENCE = 6

_requests: msgspec.msgpack.Decoder[List | Send] = msgspec.msgpack.Decoder(List | Send)


class Offer:
    """Offers tensors under `name`, to any number of receivers, until it is closed.

    They are not copied, and must not change meanwhile. It takes KVManager's options.

    Args:
        tensors: By name, NumPy arrays, torch tensors on any device, DTensors or `Shard`s.
        rank, ranks: Where several processes each offer a part: which this is, and of how many.
            What two of them both offer must be equal.
        format: Marks the tensors as one engine's own, rank by rank, and not a checkpoint's. Only
            a `Source` of the same format reads them, from the one rank that it names.
    """

    def __init__(
        self,
        name: str,
        tensors: Mapping[str, Any] | Iterable[tuple[str, Any]],
        *,
        rank: int = 0,
        ranks: int = 1,
        format: str | None = None,
        **options: Any,
    ) -> None:
        self.name = limits.name("name", name)
        ranks = limits.integer("ranks", ranks, 1, limits.RANKS_PER_INSTANCE)
        rank = limits.integer("rank", rank, 0, ranks - 1)
        settings = endpoint.resolve(options)
        self._tensors = [Offered(*item) for item in dict(tensors).items()]
        total, format = len(self._tensors), limits.label("format", format)
        self._about = Answer(secrets.randbits(64), ranks, total, format)
        self._patience_s = _PATIENCE * settings.peer_timeout
        self._seen: dict[int, None] = {}  # the latest rooms, whose requests may be repeated
        self._waiting = threading.Semaphore(_WAITING_ROOMS)
        # Last in, first out: memory is committed only for as many slots as were needed at once.
        self._slots: queue.LifoQueue[int] = queue.LifoQueue()
        for slot in range(_SLOTS):
            self._slots.put(slot)
        pool = KVPool.allocate(
            endpoint.LAYOUT, Rank(dp=rank, dp_size=ranks), pages=_SLOTS * _SLOT_PAGES, aux_slots=0
        )
        with contextlib.ExitStack() as stack:
            self._packers = ThreadPoolExecutor(_SLOTS, "kvbus-weights")
            stack.callback(self._packers.shutdown, cancel_futures=True)
            self._manager = endpoint.Manager("prefill", name, pool, settings=settings)
            stack.callback(self._manager.close, 0)
            self._endpoint = endpoint.Endpoint(settings, f"offer {name!r}")
            stack.callback(self._endpoint.close)
            subject = self._endpoint.subject(name, rank)
            self._endpoint.run(self._endpoint.serve, subject, self._answer)
            self._stack = stack.pop_all()

    def close(self) -> None:
        """Withdraw the offer, which fails any fetch under way. The tensors may then change."""
        self._stack.close()
        self._tensors = []

    def __enter__(self) -> Offer:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # ---- On the endpoint's thread ----

    def _answer(self, data: bytes) -> bytes:
        answer = self._about
        try:
            request = codec.decode_with(_requests, data)
            if isinstance(request, List):
                answer = replace(answer, entries=self._list(request.first))
            elif request.offer == answer.offer and request.room not in self._seen:
                self._accept(request)
        except KVBusError as error:
            answer = replace(answer, refusal=describe(error))
        return msgspec.msgpack.encode(answer)

    def _list(self, first: int) -> tuple[Entry, ...]:
        entries, space = [], min(self._endpoint.bus.max_payload, 1 << 20) - 1024
        for tensor in self._tensors[first:]:
            if (space := space - len(msgspec.msgpack.encode(tensor.entry))) < 0:
                break
            entries.append(tensor.entry)
        return tuple(entries)

    def _accept(self, request: Send) -> None:
        if not request.runs or not all(map(self._holds, request.runs)):
            raise UsageError("it was asked for bytes that it does not hold")
        if not self._waiting.acquire(blocking=False):
            raise KVBusError(f"{_WAITING_ROOMS} rooms are waiting for it already")
        self._seen[request.room] = None
        if len(self._seen) > 2 * _WAITING_ROOMS:
            del self._seen[next(iter(self._seen))]
        self._packers.submit(self._send, request)

    def _holds(self, run: Run) -> bool:
        if run.entry >= len(self._tensors):
            return False
        tensor = self._tensors[run.entry]
        return (
            len(run.box) == len(tensor.entry.box)
            and boxes.common(run.box, tensor.entry.box) == run.box
            and run.first + run.nbytes <= boxes.count(run.box) * tensor.storage.itemsize
            and run.at + run.nbytes <= ROOM_BYTES
        )

    # ---- On a packer's thread ----

    def _send(self, request: Send) -> None:
        slot = self._slots.get()
        try:
            with self._manager.sender(request.room, timeout=self._patience_s) as sender:
                try:
                    self._pack(sender, request.runs, slot * _SLOT_PAGES)
                    sender.wait()
                except Exception as error:  # a GPU's too: the receiver is told
                    sender.abort(describe(error))
        finally:
            self._slots.put(slot)
            self._waiting.release()

    def _pack(self, sender: KVSender, runs: tuple[Run, ...], first_page: int) -> None:
        pages = range(first_page, first_page + messages.pages_of(runs))
        room = self._manager.pool.kv[0][pages.start : pages.stop].reshape(-1)
        sender.init(len(pages))
        for start in range(0, len(room), _CHUNK_BYTES):
            stop = start + _CHUNK_BYTES
            for run in runs:
                low, high = max(start, run.at), min(stop, run.at + run.nbytes)
                if low < high:
                    self._tensors[run.entry].pack(run.box, run.first + low - run.at, room[low:high])
            sender.send(pages[start // PAGE_BYTES : stop // PAGE_BYTES])
