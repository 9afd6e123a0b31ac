"""What every rank does for the built-in commands. An engine's handlers add to it."""

from __future__ import annotations

import itertools
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from kvbus import limits
from kvbus.config.settings import Settings
from kvbus.errors import ErrorCode, KVBusError, TransferError, UsageError, hint
from kvbus.manager import health
from kvbus.manager.dispatcher import Handler, Runner, Terms, call
from kvbus.manager.recorder import Recorder
from kvbus.messages import commands
from kvbus.messages.commands import Command
from kvbus.messages.wire import HANDOFF
from kvbus.observability import timeline
from kvbus.observability.profile import Profile
from kvbus.protocol.node import Node
from kvbus.protocol.prefill import PrefillNode
from kvbus.protocol.shared_sender import SharedSender

if TYPE_CHECKING:
    from kvbus.manager.actor import Actor
    from kvbus.manager.base_manager import BaseManager

_DRAINED = "was drained by an operator"
_RELEASED = "has released its memory"


class BuiltinCommands:
    """Each method answers the command of its name, on one of the dispatcher's threads.

    They read the actor's snapshot, and change the node only through `Actor.ask`. The *engine's*
    handler is one that the inference engine gave for the same command with `on_command`. It is
    left out when the server's agent does the engine's part.
    """

    def __init__(self, manager: BaseManager, actor: Actor) -> None:
        self._manager = manager
        self._actor = actor
        self._engines: dict[type[Command], Handler] = {}
        self._profile: Profile | None = None
        handlers: dict[type[Command], Runner] = {
            commands.Loads: self.loads,
            commands.Glance: self.glance,
            commands.Get: self.get,
            commands.Why: self.why,
            commands.Set: self.set,
            commands.SetRole: self.set_role,
            commands.Drain: self.drain,
            commands.Resume: self.resume,
            commands.Abort: self.abort,
            commands.CancelRoom: self.cancel_room,
            commands.Flush: self.flush,
            commands.SlowDown: self.slow_down,
            commands.StartProfile: self.start_profile,
            commands.StopProfile: self.stop_profile,
            commands.ReleaseMemory: self.release_memory,
            commands.ResumeMemory: self.resume_memory,
        }
        for kind in commands.BUILT_IN:
            actor.dispatcher.connect(kind, handlers[kind])

    def add(self, kind: type[Command], handler: Handler) -> None:
        if kind in commands.BUILT_IN:
            self._engines[kind] = handler
        else:
            self._actor.dispatcher.connect(kind, partial(call, handler))

    def close(self) -> None:
        if self._profile:
            self._profile.stop()

    # ---- Queries ----

    def loads(self, query: commands.Loads, terms: Terms) -> dict[str, Any] | None:
        position = self._actor.snapshot.rank.id.position
        if query.dp_rank is not None:
            limits.integer("dp_rank", query.dp_rank, 0, position.dp_size - 1)
            if query.dp_rank != position.dp:
                return None
        sections = self._loads()
        if not query.sections or set(query.sections) - sections.keys():
            sections = {**(self._engine(query, terms) or {}), **sections}
        return _pick("section", query.sections, sections)

    def glance(self, query: commands.Glance, terms: Terms) -> dict[str, Any]:
        return self._loads()

    def get(self, query: commands.Get, terms: Terms) -> dict[str, Any]:
        settings = {**(self._engine(query, terms) or {}), **self._manager.settings}
        if nics := settings["rdma_devices"]:
            settings["rdma_devices"] = nics.get(None) or {str(gpu): nics[gpu] for gpu in nics}
        return _pick("setting", query.names, settings)

    def why(self, query: commands.Why, terms: Terms) -> list[timeline.RankTimeline]:
        told = self._actor.ask(partial(_timelines, query.room, self._actor.recorder))
        # An older client goes by each rank's last, and knows only hand-offs.
        return sorted(itertools.chain(*told), key=lambda each: each.kind == HANDOFF)

    # ---- Commands ----

    def set(self, command: commands.Set, terms: Terms) -> str:
        values = rank_settings(command)
        self._need_engine(command, terms, "engine")
        self._engine(command, terms)
        if "weights_version" in values:
            self._manager.weights_version = values["weights_version"]
        self._actor.change_settings(replace(self._actor.snapshot.settings, **values))
        return ", ".join(f"{name} is now {value!r}" for name, value in values.items())

    def set_role(self, command: commands.SetRole, terms: Terms) -> str:
        manager, before = self._manager, self._manager.serves
        if command.role == before:
            return f"it serves as {before} already"
        if manager.role != "both":
            raise UsageError(f"it was started with role {before}, and only role both can switch")
        self._actor.serve_as(command.role)
        try:
            self._engine(command, terms)
        except UsageError:
            self._actor.serve_as(before)
            raise
        return f"it now serves as {command.role}"

    def drain(self, command: commands.Drain, terms: Terms) -> str:
        self._need_engine(command, terms, "migrate")
        was_drained = _DRAINED in self._actor.snapshot.node.holds
        self._hold(_DRAINED, True)
        try:
            self._engine(command, terms)
        except UsageError:  # a refusal, as opposed to a wait that ran out
            self._hold(_DRAINED, was_drained)
            raise
        self._wait_for_rooms(terms)
        return "drained"

    def resume(self, command: commands.Resume, terms: Terms) -> str:
        self._engine(command, terms)
        self._hold(_DRAINED, False)
        if _RELEASED in self._actor.snapshot.node.holds:
            raise KVBusError("it is no longer drained, but its memory is still released")
        return "resumed"

    def abort(self, command: commands.Abort, terms: Terms) -> object:
        count = sum(self._actor.ask(partial(_abort_rooms, command)))
        return self._engine(command, terms) or f"aborted {count} rooms"

    def cancel_room(self, command: commands.CancelRoom, terms: Terms) -> str:
        if any(self._actor.ask(partial(_cancel_room, command.room, self._actor.recorder))):
            return "cancelled"
        return "left alone: no room of that id waits here for a decode rank"

    def flush(self, command: commands.Flush, terms: Terms) -> object:
        self._actor.recorder.forget()
        self._actor.ask(lambda node: node.flush())
        return self._engine(command, terms) or "flushed"

    def slow_down(self, command: commands.SlowDown, terms: Terms) -> str:
        self._actor.ask(lambda node: node.slow_down(command.seconds))
        self._engine(command, terms)
        return f"slowed by {command.seconds:g} s" if command.seconds else "at full speed"

    def start_profile(self, command: commands.StartProfile, terms: Terms) -> str:
        if self._profile and self._profile.running:
            raise UsageError("a profile is already running")
        self._need_engine(command, terms, *commands.TORCH_PROFILER)
        self._engine(command, terms)
        self._profile = Profile(command.seconds)
        return f"profiling for at most {command.seconds:g} s"

    def stop_profile(self, command: commands.StopProfile, terms: Terms) -> dict[str, int]:
        profile, self._profile = self._profile, None
        if profile is None:
            raise UsageError("no profile was started")
        stacks = profile.stop()
        self._engine(command, terms)
        return stacks

    def release_memory(self, command: commands.ReleaseMemory, terms: Terms) -> object:
        if not (terms.agent or type(command) in self._engines):
            raise UsageError("its engine has no handler for it, and may still need the pages")
        if not commands.covers_pool(command.tags):
            return self._engine(command, terms)
        if self._actor.snapshot.rank.one_sided:
            raise UsageError("the pool is registered with an RDMA engine, which pins it")
        was_released = _RELEASED in self._actor.snapshot.node.holds
        self._hold(_RELEASED, True)
        try:
            self._wait_for_rooms(terms)
            said = self._engine(command, terms)
        except Exception:
            self._hold(_RELEASED, was_released)
            raise
        if segment := self._manager.pool.segment:
            segment.release()
        return said or "released"

    def resume_memory(self, command: commands.ResumeMemory, terms: Terms) -> object:
        if not commands.covers_pool(command.tags):
            self._need_engine(command, terms, "tags")
            return self._engine(command, terms)
        if _RELEASED not in self._actor.snapshot.node.holds:
            return "its pool was not released"
        said = self._engine(command, terms)
        self._hold(_RELEASED, False)
        return said or "resumed"

    # ---- Steps ----

    def _engine(self, command: Command, terms: Terms) -> Any:
        handler = None if terms.agent else self._engines.get(type(command))
        return handler and call(handler, command, terms)

    def _need_engine(self, command: Command, terms: Terms, *fields: str) -> None:
        """Refuse fields that only an engine can act on, if none will."""
        if not (terms.agent or type(command) in self._engines):
            for name in commands.given(command):
                if name in fields:
                    raise UsageError(f"`{name}` is for an engine, and it has no agent or handler")

    def _loads(self) -> dict[str, Any]:
        return health.loads(self._actor.snapshot, *self._actor.recorder.totals())

    def _hold(self, reason: str, on: bool) -> None:
        self._actor.ask(lambda node: node.set_hold(reason, on, lets_migrate=reason == _DRAINED))

    def _wait_for_rooms(self, terms: Terms) -> None:
        while oldest := (snapshot := self._actor.snapshot).node.oldest_room:
            if time.monotonic() > terms.deadline or snapshot.end_error:
                count = sum(snapshot.node.rooms.values())
                raise KVBusError(f"{count} rooms are still open; the oldest is {oldest[0]}")
            time.sleep(0.01)


def rank_settings(command: commands.Set) -> dict[str, Any]:
    """The settings in it that are kvbus's own, checked."""
    if not (names := commands.given(command)):
        raise UsageError(f"set needs one of {', '.join(command.__struct_fields__)}")
    return {n: Settings.parse(n, getattr(command, n)) for n in names if n != "engine"}


# ---- On the actor's thread ----


def _abort_rooms(command: commands.Abort, node: Node) -> int:
    why = f": {command.reason[: limits.REASON_CHARS]}" if command.reason else ""
    rooms = [room for room in node.find_rooms(command.room) if room.live]
    for room in rooms:
        reason = f"an operator aborted room {room.id} on {node.name}{why}"
        room.fail(TransferError(ErrorCode.ABORTED, reason))
    return len(rooms)


def _cancel_room(room: int, recorder: Recorder, node: Node) -> bool:
    error = TransferError(ErrorCode.ABORTED, f"room {room} was cancelled before decode opened it")
    # A router can be quicker than the engine, which opens the sender a step after it has answered.
    early = not any(use.stats.kind == HANDOFF for use in recorder.ended_uses(room))
    return isinstance(node, PrefillNode) and node.cancel(room, error, early=early)


def _timelines(room: int, recorder: Recorder, node: Node) -> list[timeline.RankTimeline]:
    sends = isinstance(node, PrefillNode)
    ended = [(u.stats, u.error, None) for u in recorder.ended_uses(room) if u.stats.sends == sends]
    live = [
        (use.stats, use.error, use.held_up_by())
        for found in node.find_rooms(room)
        for use in [*(found.claims if isinstance(found, SharedSender) else ())] or [found]
    ]
    return [timeline.tell(*use, time.monotonic()) for use in (*ended, *live)]


def _pick(what: str, names: tuple[str, ...], values: Mapping[str, Any]) -> dict[str, Any]:
    for name in names:
        if name not in values:
            raise UsageError(f"there is no {what} {name!r}{hint(name, values)}")
    return {name: values[name] for name in names or values}
