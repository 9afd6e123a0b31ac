"""What the scheduler tells each of its workers in one step."""

from __future__ import annotations

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorMetadata

from kvbus.integrations.vllm.ticket import PrefillRoom, Prompt


@dataclass(frozen=True)
class Transfer:
    """A prompt's blocks, to send or to fill. Each worker reports its end exactly once."""

    request_id: str
    source: PrefillRoom
    prompt: Prompt
    blocks: tuple[list[int], ...]  # for each KV cache group
    num_tokens: int
    cached_tokens: int = 0


@dataclass
class Orders(KVConnectorMetadata):
    """The connector metadata of one step: the rooms that workers must open, fill or end."""

    sends: list[Transfer] = field(default_factory=list)
    # Rooms whose request has joined decode's queue, with their prompts. While one is open, prefill
    # holds its blocks. Each is named once more, in `loads`, `skipped` or `declined`.
    queued: dict[PrefillRoom, Prompt] = field(default_factory=dict)
    loads: list[Transfer] = field(default_factory=list)
    # Requests that wait for a load which can't be tried.
    rejected: list[str] = field(default_factory=list)
    # Requests that ended in the middle of their load.
    cancelled: list[str] = field(default_factory=list)
    # Rooms whose prompt decode computes by itself, with the tokens in the room.
    skipped: dict[PrefillRoom, int] = field(default_factory=dict)
    # Rooms whose request ended before its load. One that ended at once was never `queued`.
    declined: list[PrefillRoom] = field(default_factory=list)
    # Loans whose blocks are wanted back, by their id in `sends`, and why.
    recalled: dict[str, str] = field(default_factory=dict)
