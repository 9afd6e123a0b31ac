"""What a node knows of the ranks that answer to one name."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from kvbus.messages.wire import HANDOFF, Lookup, Presence
from kvbus.protocol.ports import InstanceInfo

if TYPE_CHECKING:
    from kvbus.protocol.node import Node

FIRST_ASK_S = 0.05
LAST_ASK_S = 1.0
IDLE_S = 60.0


class RankInfo(NamedTuple):
    """A rank that has answered to a name: which process it is, and what it said."""

    incarnation: int
    presence: Presence


# A prefill and a decode instance may share a name. So a rank answers to its name with this before
# it for the rooms that come from a decode, and to the bare name for hand-offs.
HOLDER = "%decode:"


def prefix_for(kind: str) -> str:
    return "" if kind == HANDOFF else HOLDER


def identity(presence: Presence) -> tuple[object, ...]:
    """Ranks that differ in this can't belong to one instance."""
    return presence.role, presence.instance, presence.position.grid


class InstanceView:
    """The ranks that are known to answer to one name, from their Presence messages.

    It lives while somebody uses it. `PrefillInstance` adds the rooms that wait on the name.
    """

    def __init__(self, node: Node, name: str) -> None:
        self.name = name
        self.ranks: dict[tuple[int, int, int], RankInfo] = {}
        self.latest: Presence | None = None
        self._node = node
        self._ask_s = FIRST_ASK_S
        self._asked_at = -math.inf
        self._unanswered: dict[int, float] = {}  # by incarnation: since when
        node.driver.subscribe(node.subjects.news(name))
        node.timers.set(self._expire, IDLE_S)

    def refresh(self) -> None:
        """For a caller who is watching the name."""
        self._node.timers.set(self._expire, IDLE_S)
        now = self._node.timers.now
        if now - self._asked_at < LAST_ASK_S / 4:
            return
        known = (seen.incarnation for seen in self.ranks.values())
        self._unanswered = {rank: self._unanswered.get(rank, now) for rank in known}
        for rank, since in self._unanswered.items():
            if now - since > self._node.config.peer_timeout_s:
                self.forget(rank)
        self._ask()

    def seek(self) -> None:
        """Ask now, and again until nobody is missing."""
        self._ask_s = FIRST_ASK_S
        since_s = self._node.timers.now - self._asked_at
        self._node.timers.set(self._keep_asking, max(0.0, FIRST_ASK_S - since_s))

    def saw(self, incarnation: int, presence: Presence) -> None:
        self._unanswered.pop(incarnation, None)
        if presence.phase == "stopped":
            self.forget(incarnation)
            return
        if self.latest and identity(presence) != identity(self.latest):
            yields = presence.phase == "draining" or presence.role == "decode"
            if self.ranks and yields and self.latest.role == "prefill":
                return
            self.ranks.clear()
            self._replaced()
        position = presence.position
        place = position.dp, position.pp, position.tp
        known = self.ranks.get(place)
        if known and known.incarnation != incarnation and presence.phase == "draining":
            return
        self.latest = presence
        self.ranks[place] = RankInfo(incarnation, presence)
        self._publish()
        self._rank_found(self.ranks[place])

    def forget(self, incarnation: int) -> None:
        self.ranks = {
            place: seen for place, seen in self.ranks.items() if seen.incarnation != incarnation
        }
        self._publish()

    def close(self) -> None:
        self._node.timers.cancel(self._keep_asking)
        self._node.timers.cancel(self._expire)
        self._node.driver.unsubscribe(self._node.subjects.news(self.name))
        self._node.driver.listed(self.name, None)
        self._node.remove_view(self.name)

    @property
    def in_use(self) -> bool:
        return False

    @property
    def _worth_keeping(self) -> bool:
        return False

    @property
    def _missing_someone(self) -> bool:
        return False

    def _rank_found(self, rank: RankInfo) -> None:
        pass

    def _replaced(self) -> None:
        """The name now belongs to another instance, or to one of another shape."""

    def _ask(self) -> None:
        self._asked_at = self._node.timers.now
        self._node.driver.publish(self._node.subjects.find(self.name), Lookup(self.name))

    def _keep_asking(self) -> None:
        if self._missing_someone:
            self._ask()
            self._node.timers.set(self._keep_asking, self._ask_s)
            self._ask_s = min(2 * self._ask_s, LAST_ASK_S)

    def _expire(self) -> None:
        if self._worth_keeping:
            self._node.timers.set(self._expire, IDLE_S)
        else:
            self.close()

    def _publish(self) -> None:
        info = None
        if self.latest and self.ranks:
            dp_size, pp_size, tp_size = self.latest.position.grid
            info = InstanceInfo(
                name=self.latest.instance,
                role=self.latest.serves or self.latest.role,
                dp_size=dp_size,
                pp_size=pp_size,
                tp_size=tp_size,
                page_size=self.latest.page_size,
                dp_follows_room=self.latest.dp_follows_room,
                ranks=frozenset(self.ranks),
            )
        self._node.driver.listed(self.name, info)
