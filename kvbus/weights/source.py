"""The receiving side: lists an offer's tensors, and fetches slices of them."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import threading
import time
from collections.abc import Coroutine, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import msgspec

from kvbus import limits
from kvbus.config.options import seconds
from kvbus.errors import BusError, ErrorCode, TransferError, UsageError, hint
from kvbus.layout.pool import KVPool
from kvbus.manager.manager import KVManager
from kvbus.messages import fleet
from kvbus.weights import boxes, endpoint, messages
from kvbus.weights.messages import Answer, Entry, List, Send
from kvbus.weights.plan import Catalog, Plan, Room
from kvbus.weights.tensors import TensorInfo, to_torch

_ROOMS_PER_RANK = 2  # one is packed while the other is copied
_ROOMS_AT_ONCE = 8
_ASK_AGAIN_S = 1.0


class Source:
    """A receiver's view of the offer called `name`. It takes KVManager's options.

    Its calls block. Closing it from another thread fails the one that is under way.

    Args:
        timeout: Seconds for all that is done with it, counted from now.
        format, rank: If the offer has this format, only this rank of it is read. An offer with no
            format is always read from all of its ranks, and one with another is refused.

    Attributes:
        tensors: Each whole tensor's shape and dtype, by name, in the order offered.
        format: The offer's.
    """

    def __init__(
        self,
        name: str,
        *,
        timeout: float = 600.0,
        format: str | None = None,
        rank: int = 0,
        **options: Any,
    ) -> None:
        self.name = limits.name("name", name)
        self._timeout_s = seconds("timeout", timeout)
        self._deadline = time.monotonic() + self._timeout_s
        self._settings = endpoint.resolve(options)
        self._offers: dict[int, int] = {}  # the id that each rank first answered with
        wanted = limits.label("format", format), limits.integer("rank", rank)
        self._endpoint = endpoint.Endpoint(self._settings, f"the receiver of {name!r}")
        try:
            with self._naming_the_offer():
                self.format, entries = self._endpoint.run(self._list, *wanted)
                self._catalog = Catalog(entries)
        except BaseException:
            self.close()
            raise
        self.tensors: Mapping[str, TensorInfo] = MappingProxyType(self._catalog.tensors)

    def fetch(
        self, names: Iterable[str] | None = None, *, as_torch: bool = False
    ) -> dict[str, Any]:
        """Whole tensors by name, or all of them. Otherwise like `fetch_slices`."""
        listed = list(
            self.tensors if names is None else [names] if isinstance(names, str) else names
        )
        arrays = self.fetch_slices([(name, ()) for name in listed], as_torch=as_torch)
        return dict(zip(listed, arrays, strict=True))

    def fetch_slices(
        self, wanted: Iterable[tuple[str, slice | Sequence[slice]]], *, as_torch: bool = False
    ) -> list[Any]:
        """`tensor[slices]` for each name and its slices, once all have arrived and been checked.

        They are contiguous NumPy arrays in new host memory, with unsigned integers for a dtype
        that NumPy lacks; or with `as_torch`, tensors in their true dtypes. That memory is one
        block, which is freed with the last of them. Raises TransferError if the transfer fails.
        """
        asked = [(name, boxes.of_slices(name, self._shape(name), part)) for name, part in wanted]
        with self._naming_the_offer():
            plan = Plan(self._catalog, asked)
            if plan.rooms:
                pool = KVPool.wrap(endpoint.LAYOUT, kv=[plan.block])
                name = f"receiver-{secrets.token_hex(8)}"
                manager = endpoint.Manager("decode", name, pool, settings=self._settings)
                try:
                    self._endpoint.run(self._receive_all, manager, plan.rooms)
                finally:  # its farewells take a while, and the caller need not wait for them
                    threading.Thread(target=manager.close, args=[0], name="kvbus-weights").start()
        dtypes = [self.tensors[name].dtype for name, _ in asked]
        return list(map(to_torch, plan.arrays(), dtypes)) if as_torch else plan.arrays()

    def close(self) -> None:
        self._endpoint.close()

    def __enter__(self) -> Source:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _shape(self, name: str) -> tuple[int, ...]:
        if name not in self.tensors:
            known = hint(str(name), self.tensors)
            raise UsageError(f"the weights {self.name!r} have no tensor {name!r}{known}")
        return self.tensors[name].shape

    @contextlib.contextmanager
    def _naming_the_offer(self) -> Iterator[None]:
        try:
            yield
        except TransferError as error:
            reason = f"can't fetch the weights {self.name!r}: {error}"
            raise TransferError(error.code, reason) from None

    # ---- On the endpoint's thread ----

    async def _list(
        self, format: str | None, rank: int
    ) -> tuple[str | None, dict[int, list[Entry]]]:
        first = await self._ask(0, List(0))
        if first.format not in (None, format):
            mine = "a checkpoint's tensors" if format is None else repr(format)
            reason = f"they are in the format {first.format!r}, and this receiver takes {mine}"
            raise TransferError(ErrorCode.INCOMPATIBLE, reason)
        if first.format and rank >= first.ranks:
            raise TransferError(ErrorCode.INCOMPATIBLE, f"they have no rank {rank}")
        entries: dict[int, list[Entry]] = {
            r: [] for r in ([rank] if first.format else range(first.ranks))
        }

        async def list_rank(rank: int, listed: list[Entry]) -> None:
            answer = first if rank == 0 else await self._ask(rank, List(0))
            if (answer.ranks, answer.format) != (first.ranks, first.format):
                reason = f"ranks 0 and {rank} differ in `ranks` or `format`"
                raise TransferError(ErrorCode.INCOMPATIBLE, reason)
            listed += answer.entries
            while len(listed) < answer.total:
                listed += (await self._ask(rank, List(len(listed)))).entries

        await _all(list_rank(*item) for item in entries.items())
        return first.format, entries

    async def _receive_all(self, manager: KVManager, rooms: list[Room]) -> None:
        waiting = iter(rooms)

        async def receive_some() -> None:
            for room in waiting:
                await self._receive(manager, room)

        ranks = len({room.rank for room in rooms})
        await _all(receive_some() for _ in range(min(_ROOMS_PER_RANK * ranks, _ROOMS_AT_ONCE)))

    async def _receive(self, manager: KVManager, room: Room) -> None:
        request = Send(self._offers[room.rank], secrets.randbits(64), tuple(room.runs))
        async with manager.receiver(
            self.name, request.room, dp_rank=room.rank, timeout=self._timeout_s
        ) as receiver:
            receiver.init(range(room.page, room.page + messages.pages_of(request.runs)))
            landed = asyncio.ensure_future(receiver)
            asking = asyncio.ensure_future(self._keep_asking(room.rank, request))
            try:
                await asyncio.wait([landed, asking], return_when=asyncio.FIRST_COMPLETED)
            finally:
                landed.cancel()
                asking.cancel()
            if error := (asking.exception() if asking.done() else receiver.error):
                raise error

    async def _keep_asking(self, rank: int, request: Send) -> None:
        """Asking again shows the death of a rank that has yet to pair with this one."""
        while True:
            await self._ask(rank, request)
            await asyncio.sleep(_ASK_AGAIN_S)

    async def _ask(self, rank: int, request: List | Send) -> Answer:
        """Repeat a request until it is answered, or the rank has been away for `peer_timeout`."""
        subject, data = self._endpoint.subject(self.name, rank), msgspec.msgpack.encode(request)
        lost_at = time.monotonic() + self._settings.peer_timeout
        while time.monotonic() < self._deadline:
            try:
                if reply := await self._endpoint.bus.request(subject, data, _ASK_AGAIN_S):
                    return self._checked(rank, fleet.decode(Answer, reply))
                why = f"their rank {rank} is not on offer, or its process has died"
            except TimeoutError:
                why = f"their rank {rank} does not answer"
            except BusError as error:
                why = str(error)
            else:
                if not self._offers:
                    cluster = self._settings.cluster.removesuffix("-weights")
                    reason = f"nobody offers that name in cluster {cluster!r}"
                    raise TransferError(ErrorCode.PEER_LOST, reason)
            if self._endpoint.denial:
                raise BusError(self._endpoint.denial)
            if time.monotonic() > lost_at:
                raise TransferError(ErrorCode.PEER_LOST, why)
            await asyncio.sleep(_ASK_AGAIN_S / 10)
        reason = f"they did not all arrive within {self._timeout_s:g} s"
        raise TransferError(ErrorCode.WAITING_TIMEOUT, reason)

    def _checked(self, rank: int, answer: Answer) -> Answer:
        if self._offers.setdefault(rank, answer.offer) != answer.offer:
            raise TransferError(ErrorCode.MISMATCH, "that name was withdrawn, and offered anew")
        if answer.refusal:
            raise TransferError(ErrorCode.LIMIT, f"their rank {rank} refuses: {answer.refusal}")
        return answer


async def _all(jobs: Iterable[Coroutine[Any, Any, None]]) -> None:
    """Run them together. The first failure is raised once it has cancelled the others."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
