"""Calls from the API server to its engine cores, and from a core to its workers.

vLLM calls a core's or a worker's method by name, so each class gets one more, named `kvbus`. An
error comes back as a value. When a worker raises, vLLM leaves the other workers' answers unread,
and takes them for the answers to its next step.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

import msgspec

from kvbus import KVBusError, UsageError
from kvbus.integrations.vllm.config import log

METHOD = "kvbus"
Answer = tuple[Literal["ok", "refused", "failed"], Any]
# "written": a command has changed them, and has yet to give their version.
# "changing": an update through vLLM's own API is under way. "damaged": one stopped halfway.
WeightsState = Literal["whole", "written", "changing", "damaged"]

_parts: weakref.WeakKeyDictionary[object, tuple[Any, ...]] = weakref.WeakKeyDictionary()


class Report(msgspec.Struct):
    """How one engine core is doing.

    Attributes:
        loading: Those of the `waiting` requests whose KV is on its way.
        ended: Requests that have ended, and loans, whose blocks are held until their rooms end.
        released: The tags of the memory that sleeps.
        own_updates: How often vLLM's own API has given it new weights or a new version.
        idle_followers: How many of the other API processes refuse requests, and run none.
    """

    dp_rank: int
    running: int
    waiting: int
    loading: int
    ended: int
    blocks: int
    free_blocks: int
    kv_usage: float
    paused: bool
    released: list[str]
    weights: WeightsState
    version: str | None
    own_updates: int
    idle_followers: int


class Cores:
    """The engine cores of one API process. Each call goes to all, and gives a list of results."""

    def __init__(self, engine: Any) -> None:
        self._client = engine.engine_core

    async def call(self, name: str, *args: Any) -> list[Any]:
        return results(await self._client.call_utility_all_async(METHOD, name, args))

    async def workers(self, name: str, *args: Any) -> list[Any]:
        return [result for core in await self.call("workers", name, *args) for result in core]

    async def read_weights(self, name: str, *args: Any) -> list[Any]:
        """As `workers`, but refused while the weights are released or half written."""
        return [result for core in await self.call("read_weights", name, *args) for result in core]


def answer(commands: object, name: str, args: Sequence[Any]) -> Answer:
    try:
        return "ok", getattr(commands, name)(*args)
    except UsageError as error:
        return "refused", str(error)
    except KVBusError as error:
        return "failed", str(error)
    except Exception as error:
        log.exception("%s failed", name)
        return "failed", f"{type(error).__name__}: {error}"


def results(answers: Sequence[Answer]) -> list[Any]:
    """Raises if any failed. It is a UsageError, which says that nothing changed, if all refused."""
    if reasons := dict.fromkeys(value for kind, value in answers if kind != "ok"):
        refused = all(kind == "refused" for kind, _ in answers)
        raise (UsageError if refused else KVBusError)("; ".join(reasons))
    return [value for _, value in answers]


def connectors(outermost: Any) -> Iterator[Any]:
    """A connector, or all those inside a MultiConnector."""
    inner: Iterable[Any] | None = getattr(outermost, "sub_connectors", None)
    if inner is not None:
        yield from (connector for each in inner for connector in connectors(each))
    elif outermost is not None:
        yield outermost


def lend(connector: object, *parts: Any) -> None:
    """Keep these for the agent, which comes from a core or a worker, and not from the connector."""
    _parts[connector] = parts


def parts_of(outermost: Any) -> tuple[Any, ...]:
    """What the `KVBusConnector` among these has lent, or nothing."""
    return next((_parts[each] for each in connectors(outermost) if each in _parts), ())
