"""What a server's front end implements, so that its `ServerAgent` can announce and command it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any

from kvbus.control.loras import Lora, LoraTable
from kvbus.control.weights_update import WeightsUpdate
from kvbus.errors import UsageError
from kvbus.messages import commands
from kvbus.messages.commands import Command, name_of
from kvbus.messages.wire import Serves

# The feature of a server whose ranks can't change their role, so that `set_role` makes new ones.
NEW_RANKS = "new-ranks"


@dataclass(frozen=True, kw_only=True)
class ServerInfo:
    """What does not change while a server runs. Only its agent replaces `role`, for set-role.

    Attributes:
        name: What operators call it. It may be its ranks' instance name.
        engine: "sglang", "vllm", or "kvbus" for the reference workers.
        url: Where it serves HTTP. A host of 0.0.0.0 or :: is replaced by one that others can reach.
        instances: The names of its ranks' `KVManager`s.
        models: The base model's names, without LoRAs.
        bootstrap_port: On an SGLang prefill, the port that a router puts in its requests.
        secret: The key that admits a gateway to a reference worker. Engines have none.
        features: What kvbus's gateway may ask of it beyond a hand-off, such as "migration".
    """

    name: str
    role: Serves
    engine: str
    url: str
    instances: tuple[str, ...]
    models: tuple[str, ...]
    bootstrap_port: int | None = None
    secret: str | None = field(default=None, repr=False)
    features: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class ServerStatus:
    """How a server is doing.

    Attributes:
        trouble: Why it can't serve, such as "it is starting". The agent adds drains and updates.
        running: Requests that the engine is computing. A drain waits until this, `queued` and the
            agent's own count are all 0, so neither may stay stale on an idle engine.
        queued: Requests that wait in the engine.
        kv_usage: The share of the KV pool that is in use, from 0 to 1.
        paused: Its own API has paused it, so a weights update does not wait for its requests.
        loras: Those that a request may name, if the server has no `lora_table`.
        leaving: It is shutting down, so its silence will be no loss.
        stalled_s: For how long the engine has not answered the front end. Past their
            `worker_timeout`, gateways move the requests that have no token yet.
    """

    trouble: str | None = None
    running: int = 0
    queued: int = 0
    kv_usage: float | None = None
    paused: bool = False
    loras: tuple[Lora, ...] = ()
    leaving: bool = False
    stalled_s: float = 0.0


class Server(ABC):
    """An inference server, as its agent sees it. Override what the engine can do.

    The agent calls everything on the event loop where it was started, so nothing here may block.
    Commands come one at a time, but queries and `abort` come beside them. `deadline` is on the
    clock of `time.monotonic`.

    A method returns a message, a value that msgpack can hold, or None. It fails its command by
    raising: `UsageError` if nothing was changed, and otherwise `KVBusError`. One that is not
    overridden fails by the command's name, unless it says otherwise. Pass each argument that the
    engine can't honour to `refuse`.

    The agent itself does `drain` and `resume`, and the ranks do their own part of each command.

    Attributes:
        lora_table: For an engine with no registry of its own: the agent then loads and unloads
            LoRAs through it, and `ServerAgent.admit` keeps a request's LoRA loaded.
    """

    info: ServerInfo
    lora_table: LoraTable | None = None

    @abstractmethod
    def status(self) -> ServerStatus:
        """From figures that are at hand: it is called up to a hundred times a second."""

    @abstractmethod
    async def set_weights_version(self, version: str | None) -> None:
        """Set `weights_version` on every rank's `KVManager`, and in the engine if it has one.

        Return only when all have it. The rooms of requests that have ended must keep the old one.
        """

    def lacks(self, what: str) -> UsageError:
        return UsageError(f"a {self.info.engine} server has no {what}")

    def refuse(self, command: Command, *arguments: str) -> None:
        """Raise if any of these arguments was given."""
        for name in commands.given(command):
            if name in arguments:
                raise self.lacks(f"`{name}` for {name_of(type(command))}")

    # ---- The engine's part of what ranks do too ----

    async def loads(self, query: commands.Loads, deadline: float) -> dict[str, Any]:
        """The engine's own sections, by default none. It may leave out those not asked for."""
        return {}

    async def get(self, query: commands.Get, deadline: float) -> dict[str, Any]:
        """The engine's settings, without secrets. The client picks those that were asked for."""
        return {}

    async def set(self, command: commands.Set, deadline: float) -> object:
        """Change the settings in `command.engine`. It is called only if there are some."""
        raise self.lacks("settings that can be changed while it runs")

    async def abort(self, command: commands.Abort, deadline: float) -> object:
        """End the request of one room, if it runs here, or all requests. Return a message."""
        raise self.lacks("abort")

    def migrating(self) -> AbstractAsyncContextManager[object]:
        """During the block, move running requests to other servers. It admits no new ones.

        The agent leaves the block when none is left, or the command's time has run out. The block
        may give a message for the operator.
        """
        raise self.lacks("live migration, so drain it without `migrate`")

    async def set_role(
        self, command: commands.SetRole, idle: AbstractAsyncContextManager[None], deadline: float
    ) -> object:
        """The ranks have switched by now, so by default there is nothing to do.

        With the feature "new-ranks" they were not asked. It then replaces them, and `info`, inside
        `async with idle:`, which waits for running requests and admits none.
        """
        return None

    async def flush(self, command: commands.Flush, deadline: float) -> object:
        """Drop the prefix cache, or raise if running requests keep any of it."""
        raise self.lacks("flush")

    async def slow_down(self, command: commands.SlowDown, deadline: float) -> object:
        """Sleep in each step. By default only the ranks slow down, and the answer says so."""
        return "only in the hand-off" if command.seconds else None

    async def start_profile(self, command: commands.StartProfile, deadline: float) -> object:
        """Start torch's profiler. By default its options are refused, and only the ranks sample."""
        self.refuse(command, *commands.TORCH_PROFILER)
        return None

    async def stop_profile(self, command: commands.StopProfile, deadline: float) -> str | None:
        """Stop torch's profiler if it runs, and say where the traces are."""
        return None

    async def release_memory(self, command: commands.ReleaseMemory, deadline: float) -> object:
        """No request runs by now, and no rank reads the pool. With no tags, release all."""
        raise self.lacks("release-memory")

    async def resume_memory(self, command: commands.ResumeMemory, deadline: float) -> object:
        """`command.tags` are all released. With none, all memory was."""
        raise self.lacks("resume-memory")

    # ---- Weights ----

    async def update_weights(
        self, command: commands.UpdateWeights, update: WeightsUpdate
    ) -> object:
        """Fetch and check while still serving, and then write inside `async with update:`."""
        raise self.lacks("update-weights")

    async def update_weights_from_group(
        self, command: commands.UpdateWeightsFromGroup, update: WeightsUpdate
    ) -> object:
        """As `update_weights`."""
        raise self.lacks("update-weights-from-group")

    async def update_weights_from_ipc(
        self, command: commands.UpdateWeightsFromIpc, update: WeightsUpdate
    ) -> object:
        """As `update_weights`."""
        raise self.lacks("update-weights-from-ipc")

    async def init_weights_group(
        self, command: commands.InitWeightsGroup, deadline: float
    ) -> object:
        raise self.lacks("init-weights-group")

    async def destroy_weights_group(
        self, command: commands.DestroyWeightsGroup, deadline: float
    ) -> object:
        raise self.lacks("destroy-weights-group")

    def offer_weights(self, deadline: float) -> AbstractAsyncContextManager[str]:
        """For send-weights: offer the weights on the data plane during the block.

        It gives the `source` for the other server's `update_weights`. The agent leaves the block
        when that has ended or the deadline has passed, and allows no update here meanwhile.
        """
        raise self.lacks("send-weights")

    async def check_weights(self, query: commands.CheckWeights, deadline: float) -> object:
        """For the action "checksum", return it as text: the agent compares it with `expect`.

        "snapshot" keeps a copy of the weights, "reset" scrambles them, and "compare" raises if they
        differ from the copy. The agent admits no request from a reset until the next update.
        """
        raise self.lacks("check-weights")

    async def get_weight(self, query: commands.GetWeight, deadline: float) -> commands.Tensor:
        raise self.lacks("get-weight")

    # ---- LoRAs, for an engine with a registry of its own ----

    async def load_lora(self, lora: Lora, command: commands.LoadLora, deadline: float) -> object:
        """Its name is new. One that came as tensors has been written to `lora.path`."""
        raise self.lacks("load-lora")

    async def unload_lora(self, command: commands.UnloadLora, deadline: float) -> object:
        """It is among `status().loras`. Wait for its requests."""
        raise self.lacks("unload-lora")

    # ---- The rest ----

    async def open_session(self, command: commands.OpenSession, deadline: float) -> object:
        """`command.id` is set, and is the command's answer. Refuse one that is open already."""
        raise self.lacks("open-session")

    async def close_session(self, command: commands.CloseSession, deadline: float) -> object:
        raise self.lacks("close-session")

    async def attach_storage(self, command: commands.AttachStorage, deadline: float) -> object:
        raise self.lacks("attach-storage")

    async def detach_storage(self, command: commands.DetachStorage, deadline: float) -> object:
        raise self.lacks("detach-storage")

    async def clear_storage(self, command: commands.ClearStorage, deadline: float) -> object:
        raise self.lacks("clear-storage")

    async def start_expert_record(
        self, command: commands.StartExpertRecord, deadline: float
    ) -> object:
        raise self.lacks("start-expert-record")

    async def stop_expert_record(
        self, command: commands.StopExpertRecord, deadline: float
    ) -> object:
        raise self.lacks("stop-expert-record")

    async def dump_expert_record(
        self, command: commands.DumpExpertRecord, deadline: float
    ) -> object:
        raise self.lacks("dump-expert-record")

    async def dumper(self, command: commands.Dumper, deadline: float) -> object:
        raise self.lacks("dumper")
