"""Chooses among the servers of one role: a cached prefix, weighed against load.

Load is measured twice. A server's running requests keep a queue from forming. Its share of recent
requests keeps light traffic, where all are idle, from ending up on one server's cache.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from statistics import fmean

from kvbus.services.gateway.members import Member
from kvbus.services.gateway.prefixes import Prompt

# A prefix that ended the match of more prompts than this is common, such as a system prompt. Every
# server should have that. A rarer one is a conversation's own, and is worth some imbalance.
_RARE_USES = 4
_RARE_OVER_MEAN = 1.6
_RARE_SLACK = 4  # requests, since a few say little about balance
_COMMON_SLACK = 1
_RECENT_PER_SERVER = 64  # a share fades over about so many requests for each server


def best(
    members: Collection[Member],
    prompt: Prompt,
    tie: Callable[[Member], object] = lambda _: 0,
    holder: Member | None = None,
) -> Member:
    """The one with the longest prefix that is not too busy for it, or else the least loaded.

    The `holder` answered the last turn, so it has the longest.
    """
    mean_load, mean_share = fmean(m.load for m in members), fmean(m.share for m in members)

    def worth(member: Member) -> int:
        length, uses = (1 << 32, 0) if member is holder else member.prefixes.match(prompt)
        over, slack = (_RARE_OVER_MEAN, _RARE_SLACK) if uses <= _RARE_USES else (1, _COMMON_SLACK)
        fair = member.load <= over * mean_load + slack and member.share <= over * mean_share + slack
        return length if fair else 0

    return min(members, key=lambda m: (-worth(m), m.load, tie(m), m.turn))


def note(chosen: Member, members: Collection[Member], prompt: Prompt) -> None:
    """`members` is all of its role, whether they could have been chosen or not."""
    kept = 1 - 1 / (_RECENT_PER_SERVER * max(len(members), 1))
    for member in members:
        member.share *= kept
    chosen.share += 1
    chosen.prefixes.add(prompt)
