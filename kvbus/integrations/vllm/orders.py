"""What the scheduler tells each of its workers in one step."""

from __future__ import annotations

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorMetadata

from kvbus.integrations.vllm.ticket import Ticket


@dataclass(frozen=True)
class Transfer:
    """A prompt's blocks, to send or to fill. Each worker reports its end exactly once."""

    request_id: str
    ticket: Ticket
    tag: str
    blocks: list[int]
    num_tokens: int
    cached_tokens: int = 0


@dataclass
class Orders(KVConnectorMetadata):
    """The connector metadata of one step: the rooms that workers must open, abort or decline."""

    sends: list[Transfer] = field(default_factory=list)
    loads: list[Transfer] = field(default_factory=list)
    # Requests that wait for a load which can't be tried.
    rejected: list[str] = field(default_factory=list)
    # Requests that ended in the middle of their load.
    cancelled: list[str] = field(default_factory=list)
    # Rooms that no load will ever open, so that prefill need not hold their blocks.
    declined: list[Ticket] = field(default_factory=list)
