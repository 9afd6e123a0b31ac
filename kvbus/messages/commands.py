"""What an operator can ask of an instance. A class's name, in kebab case, names it on the bus."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from kvbus.errors import UsageError
from kvbus.layout.spec import Count, Name
from kvbus.messages.wire import Id, Serves

MemoryTag = Literal["kv_cache", "weights", "cuda_graph"]
_GROUP = "weight_update_group"  # SGLang's default, which trainers' scripts rely on


class Command(msgspec.Struct, frozen=True, omit_defaults=True):
    """Changes state. A rank runs these one at a time, in the order of arrival, and once each."""


class Query(Command, frozen=True):
    """Changes nothing, so it waits for no command, and may be run twice."""


def name_of(kind: type[Command]) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "-", kind.__name__).lower()


def given(command: Command) -> list[str]:
    """The names of the fields that are not at their defaults."""
    return list(msgspec.to_builtins(command, builtin_types=[bytes]))


class Loads(Query, frozen=True):
    """The load, in sections: health, rooms, traffic, reuse, peers, and the engine's own."""

    sections: tuple[str, ...] = ()
    dp_rank: Count | None = None


class Glance(Query, frozen=True):
    """kvbus's own sections of Loads, which no engine can hold up."""


class Why(Query, frozen=True):
    """What the rank knows of a live or recent room."""

    room: Id


class FindRooms(Query, frozen=True):
    """The recent rooms of an engine's request, oldest first, as text. Its adapter answers this."""

    request_id: str


class Get(Query, frozen=True):
    """The settings in force."""

    names: tuple[str, ...] = ()


class Set(Command, frozen=True):
    """Change settings until the rank stops. `engine` has the engine's own, as JSON."""

    bootstrap_timeout: float | None = None
    waiting_timeout: float | None = None
    drain_timeout: float | None = None
    failure_probability: float | None = None
    metrics_interval: float | None = None
    weights_version: str | None = None
    engine: dict[str, Any] = {}


class Drain(Command, frozen=True):
    """Refuse new requests and rooms. Wait for those under way, or `migrate` them elsewhere."""

    migrate: bool = False


class SetRole(Command, frozen=True):
    """Serve as prefill, decode or both from now on. Running requests go on."""

    role: Serves


class Resume(Command, frozen=True):
    """Take new requests and rooms again."""


class Abort(Command, frozen=True):
    """Fail one room and its request, or all of them, on both sides."""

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
    """Drop the engine's prefix cache, and forget ended rooms and idle pairings."""


class SlowDown(Command, frozen=True):
    """Delay each chunk of a hand-off, and each of the engine's steps; 0 ends that."""

    seconds: Annotated[float, msgspec.Meta(ge=0, le=3600)]


class StartProfile(Command, frozen=True):
    """Sample the ranks' Python stacks for at most `seconds`. The rest is for torch's profiler."""

    seconds: Annotated[float, msgspec.Meta(gt=0, le=3600)] = 300.0
    output_dir: str | None = None
    start_step: Count | None = None
    num_steps: Count | None = None
    activities: tuple[str, ...] = ()
    with_stack: bool | None = None
    record_shapes: bool | None = None
    profile_by_stage: bool = False
    merge_profiles: bool = False
    profile_prefix: str | None = None
    profile_stages: tuple[str, ...] = ()


TORCH_PROFILER = StartProfile.__struct_fields__[1:]


class StopProfile(Command, frozen=True):
    """End the profile, and return how often each stack was seen."""


def covers_pool(tags: tuple[MemoryTag, ...]) -> bool:
    return not tags or "kv_cache" in tags


class ReleaseMemory(Command, frozen=True):
    """Drain, and give back memory: all, or the `tags` among kv_cache, weights and cuda_graph."""

    tags: tuple[MemoryTag, ...] = ()


class ResumeMemory(Command, frozen=True):
    """Take released memory back, all or by `tags`. The pool is now empty."""

    tags: tuple[MemoryTag, ...] = ()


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
    source: Name | None = None  # a sender on the weights data plane

    def __post_init__(self) -> None:
        if (self.folder is not None) + bool(self.tensors) + (self.source is not None) != 1:
            raise UsageError("update-weights takes either a folder or tensors or a source")


class CheckWeights(Query, frozen=True):
    """The weights' checksum, which must be `expect`. Or an `action`: snapshot, reset, compare."""

    expect: str | None = None
    action: Literal["checksum", "snapshot", "reset", "compare"] = "checksum"

    def __post_init__(self) -> None:
        if self.expect is not None and self.action != "checksum":
            raise UsageError(f"`expect` is for a checksum, and not for a {self.action}")


def changes_state(command: Command) -> bool:
    """CheckWeights was released as a Query, but two of its actions must run only once."""
    if isinstance(command, CheckWeights):
        return command.action in ("snapshot", "reset")
    return not isinstance(command, Query)


class GetWeight(Query, frozen=True):
    """One weight as a Tensor, or only its first `limit` values."""

    name: str
    limit: Count | None = None


class InitWeightsGroup(Command, frozen=True):
    """Join a trainer's torch.distributed group, with this instance's ranks from `rank_offset`."""

    master_address: Name
    master_port: Annotated[int, msgspec.Meta(ge=1, le=65535)]
    rank_offset: Count
    world_size: Count
    group_name: Name = _GROUP
    backend: Name = "nccl"


class DestroyWeightsGroup(Command, frozen=True):
    """Leave a trainer's group."""

    group_name: Name = _GROUP


class UpdateWeightsFromGroup(Command, frozen=True):
    """As update-weights, from tensors that the group's rank 0 broadcasts in this order."""

    names: tuple[str, ...]
    dtypes: tuple[str, ...]
    shapes: tuple[tuple[Count, ...], ...]
    group_name: Name = _GROUP
    version: str | None = None
    abort_running: bool = False

    def __post_init__(self) -> None:
        if not 0 < len(self.names) == len(self.dtypes) == len(self.shapes):
            raise UsageError("names, dtypes and shapes must each have one entry for each tensor")


class UpdateWeightsFromIpc(Command, frozen=True):
    """As update-weights, from a trainer on the same GPUs. `handles` is in the engine's form."""

    handles: dict[str, Any]
    version: str | None = None
    abort_running: bool = False


class SendWeights(Command, frozen=True):
    """Copy the weights, and their version, to the instance `to`."""

    to: Name
    abort_running: bool = False


class LoadLora(Command, frozen=True):
    """Serve a LoRA under `name`, from a peft folder or from tensors. A pinned one stays loaded."""

    name: Name
    path: str | None = None
    tensors: dict[str, Tensor] = {}
    config: dict[str, Any] = {}  # for tensors: what peft has in adapter_config.json
    pinned: bool = False
    source: Name | None = None  # a sender of the tensors on the weights data plane

    def __post_init__(self) -> None:
        forms = (self.path is not None) + bool(self.tensors) + (self.source is not None)
        if forms != 1 or bool(self.config) != (self.path is None):
            raise UsageError("load-lora takes either a path, or a config with tensors or a source")


class UnloadLora(Command, frozen=True):
    """Stop serving a LoRA, wait for its requests, and unload it."""

    name: Name


class OpenSession(Command, frozen=True):
    """Open a session, in which a request continues the last. Without an `id`, one is drawn."""

    id: Name | None = None
    capacity: Count | None = None  # in characters
    streaming: bool = False
    idle_timeout: Annotated[float, msgspec.Meta(gt=0)] | None = None


class CloseSession(Command, frozen=True):
    """Close a session, and free what it holds."""

    id: Name


class AttachStorage(Command, frozen=True):
    """Put a storage backend under the engine's prefix cache. `settings` is JSON."""

    backend: Name
    settings: dict[str, Any] = {}
    prefetch_policy: Name | None = None
    write_policy: Name | None = None


class DetachStorage(Command, frozen=True):
    """Stop using the cache's storage backend."""


class ClearStorage(Command, frozen=True):
    """Empty the cache's storage backend."""


class StartExpertRecord(Command, frozen=True):
    """Start to record which experts of a MoE model are used."""


class StopExpertRecord(Command, frozen=True):
    """Stop recording experts."""


class DumpExpertRecord(Command, frozen=True):
    """Write out the record of experts."""


class Dumper(Command, frozen=True):
    """Pass a method and a JSON body to the engine's tensor dumper, and return its replies."""

    method: Name
    body: dict[str, Any] = {}


# ---- Steps of the commands above, which the client sends to a server's agent ----


class Describe(Query, frozen=True):
    """The server's announcement, and the names of the other servers that it has heard of."""


class PrepareRelease(Command, frozen=True):
    """Refuse requests and wait for the running ones, ahead of a release of memory; or undo that."""

    undo: bool = False


class OfferWeights(Command, frozen=True):
    """Offer the weights on the data plane, and return their `source` and `version`."""


class TakeWeights(Command, frozen=True):
    """Update from another server's offer, and take its version, even if that is none."""

    source: Name
    version: str | None = None
    abort_running: bool = False


class WithdrawWeights(Command, frozen=True):
    """End an offer of weights."""

    source: Name


# Every rank has a part in these.
BUILT_IN: tuple[type[Command], ...] = (
    *(Loads, Glance, Why, Get, Set, SetRole, Drain, Resume, Abort, CancelRoom, Flush),
    *(SlowDown, StartProfile, StopProfile, ReleaseMemory, ResumeMemory),
)
# These are the server's alone.
FOR_SERVERS: tuple[type[Command], ...] = (
    *(UpdateWeights, CheckWeights, GetWeight, SendWeights),
    *(InitWeightsGroup, DestroyWeightsGroup, UpdateWeightsFromGroup, UpdateWeightsFromIpc),
    *(LoadLora, UnloadLora, OpenSession, CloseSession, AttachStorage, DetachStorage, ClearStorage),
    *(StartExpertRecord, StopExpertRecord, DumpExpertRecord, Dumper),
)
