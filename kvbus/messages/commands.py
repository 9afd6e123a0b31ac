"""What an operator can ask of an instance. A class's name, in kebab case, names it on the bus."""

from __future__ import annotations

import re
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from kvbus.errors import UsageError
from kvbus.layout.spec import Count
from kvbus.messages.wire import Id


class Command(msgspec.Struct, frozen=True, omit_defaults=True):
    """Changes state. A rank runs these one at a time, in the order of arrival, and once each."""


class Query(Command, frozen=True):
    """Changes nothing, so it waits for no command, and may be run twice."""


def name_of(kind: type[Command]) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "-", kind.__name__).lower()


class Loads(Query, frozen=True):
    """The load, in sections: health, rooms, traffic, peers, and the engine's own."""

    sections: tuple[str, ...] = ()
    dp_rank: Count | None = None


class Glance(Query, frozen=True):
    """kvbus's own sections of Loads, which no engine can hold up."""


class Why(Query, frozen=True):
    """What the rank knows of a live or recent room."""

    room: Id


class Get(Query, frozen=True):
    """The settings in force."""

    names: tuple[str, ...] = ()


class Set(Command, frozen=True):
    """Change settings until the rank stops."""

    bootstrap_timeout: float | None = None
    waiting_timeout: float | None = None
    drain_timeout: float | None = None
    failure_probability: float | None = None
    metrics_interval: float | None = None
    weights_version: str | None = None


class Drain(Command, frozen=True):
    """Refuse new rooms, and wait for the open ones."""


class Resume(Command, frozen=True):
    """Take new rooms again."""


class Abort(Command, frozen=True):
    """Fail one room, or all that are open, on both sides."""

    room: Id | None = None
    all: bool = False
    reason: str = ""

    def __post_init__(self) -> None:
        if self.all == (self.room is not None):
            raise UsageError("abort takes either room=ID or all=true")


class CancelRoom(Command, frozen=True):
    """On prefill: fail a room that no decode rank has opened, and leave any other alone."""

    room: Id


class Flush(Command, frozen=True):
    """Forget ended rooms and idle pairings, and whatever the engine caches."""


class SlowDown(Command, frozen=True):
    """Delay each chunk that a sender is given; 0 ends that."""

    seconds: Annotated[float, msgspec.Meta(ge=0, le=3600)]


class StartProfile(Command, frozen=True):
    """Sample the stacks of the rank's Python threads, for at most `seconds`."""

    seconds: Annotated[float, msgspec.Meta(gt=0, le=3600)] = 300.0


class StopProfile(Command, frozen=True):
    """End the profile, and return how often each stack was seen."""


class ReleaseMemory(Command, frozen=True):
    """Drain, and give the pool's memory back to the system."""


class ResumeMemory(Command, frozen=True):
    """Use the pool again, which is now empty."""


class Tensor(msgspec.Struct, frozen=True):
    """An array on the bus."""

    dtype: str
    shape: tuple[Count, ...]
    data: bytes

    @classmethod
    def of(cls, array: Any) -> Tensor:
        """From a NumPy array, or a CPU tensor of a type that NumPy has."""
        array = np.asarray(array.detach() if hasattr(array, "detach") else array)
        return cls(array.dtype.str, array.shape, array.tobytes())

    def numpy(self) -> NDArray[Any]:
        try:
            return np.frombuffer(self.data, self.dtype).reshape(self.shape).copy()
        except (TypeError, ValueError):
            shape = f"{self.dtype!r} array of shape {self.shape}"
            raise UsageError(f"{len(self.data)} bytes are no {shape}") from None


class UpdateWeights(Command, frozen=True):
    """Load weights once running requests have ended, and set the weights version."""

    folder: str | None = None
    tensors: dict[str, Tensor] = {}
    version: str | None = None
    abort_running: bool = False

    def __post_init__(self) -> None:
        if (self.folder is None) == (not self.tensors):
            raise UsageError("update-weights takes either a folder or tensors")


class CheckWeights(Query, frozen=True):
    """The weights' version and checksum. Fails on a NaN, or on a checksum other than `expect`."""

    expect: str | None = None


class GetWeight(Query, frozen=True):
    """One weight as a Tensor, or only its first `limit` values."""

    name: str
    limit: Count | None = None


BUILT_IN: tuple[type[Command], ...] = (
    *(Loads, Glance, Why, Get, Set, Drain, Resume, Abort, CancelRoom, Flush),
    *(SlowDown, StartProfile, StopProfile, ReleaseMemory, ResumeMemory),
)
FOR_WORKERS: tuple[type[Command], ...] = (UpdateWeights, CheckWeights, GetWeight)
