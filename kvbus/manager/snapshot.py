"""What the actor publishes after each turn. Other threads read this, and never the node."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from kvbus.config.settings import Settings
from kvbus.errors import TransferError
from kvbus.manager.troubles import Complaint
from kvbus.messages.fleet import RankId
from kvbus.messages.wire import Role
from kvbus.protocol.ports import InstanceInfo
from kvbus.protocol.summary import NodeSummary, merged


class RankFacts(NamedTuple):
    """What is settled when a rank starts. Only an operator's set-role changes any of it."""

    id: RankId  # its role is the one that the rank serves
    name: str  # in words, for messages
    transports: tuple[str, ...]
    one_sided: bool  # whether any of those lets a peer write straight into the pool
    unusable: Mapping[str, str]  # the paths that could not start, and why
    incarnations: Mapping[Role, int]  # of its nodes


class Snapshot(NamedTuple):
    """A rank at the end of one turn. Nothing in it changes afterwards, so it needs no lock."""

    rank: RankFacts
    settings: Settings
    sides: Mapping[Role, NodeSummary]
    instances: Mapping[str, InstanceInfo]
    counters: Mapping[str, int]  # beside the node's
    bus_outage: str | None
    complaint: Complaint | None
    end_error: TransferError | None  # set once the rank is going down
    taken_at: float

    @property
    def node(self) -> NodeSummary:
        return merged(self.sides.values())
