"""Fleet control: typed commands for every rank of an instance. See docs/control.md."""

from kvbus.control.client import Client
from kvbus.control.results import Reply, Result
from kvbus.control.timeline import Timeline
from kvbus.messages.commands import (
    Abort,
    CancelRoom,
    CheckWeights,
    Command,
    Drain,
    Flush,
    Get,
    GetWeight,
    Loads,
    Query,
    ReleaseMemory,
    Resume,
    ResumeMemory,
    Set,
    SlowDown,
    StartProfile,
    StopProfile,
    Tensor,
    UpdateWeights,
)

__all__ = [
    "Abort",
    "CancelRoom",
    "CheckWeights",
    "Client",
    "Command",
    "Drain",
    "Flush",
    "Get",
    "GetWeight",
    "Loads",
    "Query",
    "ReleaseMemory",
    "Reply",
    "Result",
    "Resume",
    "ResumeMemory",
    "Set",
    "SlowDown",
    "StartProfile",
    "StopProfile",
    "Tensor",
    "Timeline",
    "UpdateWeights",
]
