"""Ranks' answers to one command, merged."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from kvbus.errors import KVBusError, printable
from kvbus.layout.spec import Position
from kvbus.messages.fleet import Answer, RankId
from kvbus.messages.wire import Serves
from kvbus.protocol.pairing import rank_name

T = TypeVar("T")

FIRST_RANK = Position(tp=0, tp_size=1, pp=0, pp_size=1, dp=0, dp_size=1)


@dataclass(frozen=True, kw_only=True)
class Reply:
    """One rank's outcome. `rank` is its name in words, and `value` is plain data."""

    rank: str
    role: str
    instance: str
    dp: int
    pp: int
    tp: int
    ok: bool
    message: str
    value: Any

    def value_as(self, kind: type[T]) -> T:
        """`value` as a struct, such as a Tensor."""
        try:
            return msgspec.convert(self.value, kind)
        except msgspec.ValidationError as error:
            raise KVBusError(f"{self.rank} answered with no {kind.__name__}: {error}") from None


@dataclass(frozen=True, kw_only=True)
class Result:
    """A command's outcome on all ranks. It is `ok` only if every one of them succeeded.

    `silent` names the ranks that did not answer, or did not finish, in time.
    """

    ok: bool
    message: str
    replies: tuple[Reply, ...]
    silent: tuple[str, ...]


def merge(answers: Iterable[Answer], nobody: str, others: Iterable[str] = ()) -> Result:
    """`others` names silent ranks that `answers` can't reveal. `nobody` is for no sign of any."""
    answers = sorted(answers, key=lambda answer: _order(answer.rank))
    replies = tuple(_reply(answer) for answer in answers if answer.ok is not None)
    unheard = [*missing(answer.rank for answer in answers), *others]
    unfinished = [name(answer.rank) for answer in answers if answer.ok is None]
    said = [(reply.message, reply.rank) for reply in replies if reply.message]
    said += [("did not answer", rank) for rank in unheard]
    said += [("took the command, and did not finish in time", rank) for rank in unfinished]
    speakers: dict[str, list[str]] = {}
    for message, rank in said:
        speakers.setdefault(message, []).append(rank)
    silent = (*unheard, *unfinished)
    joined = "; ".join(f"{', '.join(ranks)}: {message}" for message, ranks in speakers.items())
    return Result(
        ok=bool(replies) and not silent and all(reply.ok for reply in replies),
        message=joined if answers or silent else nobody,
        replies=replies,
        silent=silent,
    )


def missing(ranks: Iterable[RankId]) -> list[str]:
    """The other ranks of these ranks' instances. Any one rank knows the size of its grid."""
    heard: dict[tuple[str, str, tuple[int, int, int]], dict[int, RankId]] = {}
    for rank in ranks:
        key = rank.role, rank.instance, rank.position.grid
        heard.setdefault(key, {})[rank.position.index] = rank
    return [
        rank_name(role, instance, replace(next(iter(known.values())).position, dp=dp, pp=pp, tp=tp))
        for (role, instance, grid), known in heard.items()
        for index, (dp, pp, tp) in enumerate(itertools.product(*map(range, grid)))
        if index not in known
    ]


def server_id(role: Serves, name: str, incarnation: int) -> RankId:
    """An agent answers as the only rank of an instance that has the server's name."""
    return RankId(role, name, FIRST_RANK, incarnation)


def name(rank: RankId) -> str:
    return rank_name(rank.role, rank.instance, rank.position)


def _order(rank: RankId) -> tuple[bool, str, int]:
    return rank.role != "prefill", rank.instance, rank.position.index


def _reply(answer: Answer) -> Reply:
    rank = answer.rank
    return Reply(
        rank=name(rank),
        role=rank.role,
        instance=rank.instance,
        dp=rank.position.dp,
        pp=rank.position.pp,
        tp=rank.position.tp,
        ok=bool(answer.ok),
        message=printable(answer.message),
        value=answer.value,
    )
