"""Calls from the front end to every scheduler process, with an answer from each.

SGLang takes a control request to all ranks, but only the first rank of a DP replica can reply, and
it can't wait for the others: a later PP stage gets the request only after that rank has returned.
So each rank leaves its answer in torch.distributed's store, and the front end polls the first rank
until all are there. No rank waits for another, and a call may run on beside the scheduler.
"""

from __future__ import annotations

import asyncio
import logging
import secrets
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial
from typing import Any

import msgspec
from sglang.srt.managers.io_struct import BaseReq, hook_custom_types, wrap_as_pickle
from sglang.srt.runtime_context import get_parallel

from kvbus import KVBusError

log = logging.getLogger("kvbus")

_FIRST_POLL_S, _SLOWEST_POLL_S = 0.01, 0.25


class RankCall(BaseReq, kw_only=True):  # type: ignore[call-arg]
    """Runs the method of this qualified name on every rank. With no method, it only polls."""

    id: str
    method: str | None = None
    arguments: tuple[Any, ...] = ()


class RankAnswers(BaseReq, kw_only=True):  # type: ignore[call-arg]
    """An encoded `_Answer` from each rank of one DP replica."""

    id: str
    replica: int
    answers: list[bytes]


class _Answer(msgspec.Struct):
    value: Any = None
    error: str | None = None


hook_custom_types(RankCall, RankAnswers)


def add_handlers(dispatcher: Any, handlers: dict[type, Callable[[Any], Any]]) -> Any:
    """A copy of one of SGLang's dispatchers, in which `handlers` go before its own."""
    extended = type(dispatcher)(list(handlers.items()))
    extended += dispatcher
    return extended


class Ranks:
    """The front end's side. `manager` is SGLang's TokenizerManager."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager
        self._waiting: dict[str, tuple[dict[int, list[bytes]], asyncio.Event]] = {}
        manager._result_dispatcher = add_handlers(
            manager._result_dispatcher, {RankAnswers: self._take}
        )

    async def call(self, method: Callable[..., Any], *arguments: Any) -> list[Any]:
        """Each rank's result, replica by replica. If any raised, so does this, once all are done.

        `method` belongs to the class of an object that `Answerer` was given. Arguments and results
        are values that msgpack can hold.
        """
        self._manager.auto_create_handle_loop()
        call = RankCall(id=secrets.token_hex(8), method=method.__qualname__, arguments=arguments)
        replicas, complete = self._waiting[call.id] = {}, asyncio.Event()
        completion, pause = asyncio.ensure_future(complete.wait()), _FIRST_POLL_S
        try:
            while not complete.is_set():
                # Pickled, it brings this module, and so its class, into SGLang's DP controller.
                await self._manager._async_dispatch_to_scheduler(wrap_as_pickle(call))
                await asyncio.wait([completion], timeout=pause)
                call, pause = RankCall(id=call.id), min(2 * pause, _SLOWEST_POLL_S)
        finally:
            completion.cancel()
            del self._waiting[call.id]
        answers = [
            msgspec.msgpack.decode(data, type=_Answer)
            for replica in sorted(replicas)
            for data in replicas[replica]
        ]
        if errors := [answer.error for answer in answers if answer.error is not None]:
            raise KVBusError("; ".join(dict.fromkeys(errors)))
        return [answer.value for answer in answers]

    def _take(self, message: RankAnswers) -> None:
        if waiting := self._waiting.get(message.id):
            replicas, complete = waiting
            replicas[message.replica] = message.answers
            if len(replicas) == get_parallel().dp_size:  # attention DP is one replica
                complete.set()


class Answerer:
    """A rank's side. It runs the methods of `owners` on the scheduler's thread.

    One that would take long returns a `concurrent.futures.Future`.
    """

    def __init__(self, owners: Iterable[object]) -> None:
        self._owners = {type(owner).__name__: owner for owner in owners}
        parallel = get_parallel()
        world = parallel.world_group
        self._store = world.cpu_group.get_group_store()
        self._rank, self._ranks = world.rank_in_group, world.world_size
        self._replica = parallel.dp_rank or 0

    def handle(self, call: RankCall) -> RankAnswers | None:
        keys = [f"kvbus/{call.id}/{rank}" for rank in range(self._ranks)]
        if call.method is not None:
            result = self._run(call.method, call.arguments)
            result.add_done_callback(partial(self._leave_answer, keys[self._rank]))
        if self._rank != 0 or not self._store.check(keys):
            return None
        answers = [self._store.get(key) for key in keys]
        for key in keys:
            self._store.delete_key(key)
        return RankAnswers(id=call.id, replica=self._replica, answers=answers)

    def _run(self, method: str, arguments: tuple[Any, ...]) -> Future[Any]:
        owner, _, name = method.partition(".")
        done: Future[Any] = Future()
        try:
            result = getattr(self._owners[owner], name)(*arguments)
        except Exception as error:  # it would end the scheduler
            done.set_exception(error)
            return done
        done.set_result(result)
        return result if isinstance(result, Future) else done

    def _leave_answer(self, key: str, result: Future[Any]) -> None:
        try:
            answer = msgspec.msgpack.encode(_Answer(result.result()))
        except KVBusError as error:
            answer = msgspec.msgpack.encode(_Answer(error=str(error)))
        except Exception as error:
            log.exception("a command failed on this rank")
            answer = msgspec.msgpack.encode(_Answer(error=f"{type(error).__name__}: {error}"))
        self._store.set(key, answer)
