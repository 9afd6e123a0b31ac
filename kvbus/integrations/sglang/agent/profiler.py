"""Runs torch's profiler in SGLang's schedulers."""

from __future__ import annotations

import asyncio
import contextlib
import time
from typing import Any

import msgspec
from sglang.srt.environ import envs
from sglang.srt.managers.io_struct import ProfileReq
from sglang.srt.runtime_context import get_device

from kvbus import KVBusError, UsageError, control
from kvbus.integrations.sglang.agent.calls import Ranks
from kvbus.integrations.sglang.agent.rank import Rank

_ACTIVITIES = {"cpu": ["CPU"], "cuda": ["CPU", "GPU", "MEM", "CUDA_PROFILER"]}


class Profiler:
    """It starts only if a command has one of its options, since it slows the engine severely."""

    def __init__(self, manager: Any, ranks: Ranks) -> None:
        self._manager = manager
        self._ranks = ranks
        self._stop_now = asyncio.Event()
        self._stopped: asyncio.Task[str] | None = None

    async def start(self, command: control.StartProfile) -> str | None:
        # Those that were given, which have the names of the fields of SGLang's request.
        options = msgspec.json.decode(msgspec.json.encode(command))
        options.pop("seconds", None)
        if not options:
            return None
        _check(options)
        folder = options.setdefault("output_dir", envs.SGLANG_TORCH_PROFILER_DIR.get())
        await self._ranks.call(Rank.make_folder, folder)
        # SGLang 0.5.23 would start a second one over the first.
        armed = self._stopped and not self._stopped.done()  # it may be waiting for its step
        if armed or any(await self._ranks.call(Rank.is_profiling)):
            raise UsageError("torch's profiler is already running")
        profile_id = str(time.time())
        if options.get("merge_profiles") and (prefix := options.pop("profile_prefix", None)):
            profile_id = f"{prefix}-{profile_id}"  # SGLang merges only files that start with it
        try:
            await self._manager.start_profile(ProfileReq(profile_id=profile_id, **options))
        except RuntimeError as error:
            raise KVBusError(str(error)) from None
        self._stop_now = asyncio.Event()
        self._stopped = asyncio.ensure_future(self._stop_after(command.seconds, folder, profile_id))
        return f"torch's traces go to {folder}"

    async def stop(self) -> str | None:
        stopped, self._stopped = self._stopped, None
        self._stop_now.set()
        return await stopped if stopped else None

    async def _stop_after(self, seconds: float, folder: str, profile_id: str) -> str:
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._stop_now.wait(), seconds)
        said = ""
        try:
            if any(await self._ranks.call(Rank.is_profiling)):  # `num_steps` stops it by itself
                said = (await self._manager.stop_profile()).message
        finally:
            traces = await self._ranks.call(Rank.end_profile, folder, profile_id)
        if "Merge failed" in said:  # which SGLang calls a success
            raise KVBusError(f"the traces are in {folder}, but:{said.removeprefix('Succeeded.')}")
        if not (paths := sorted(set().union(*traces))):
            return f"torch's profiler wrote no trace; any snapshot of memory is in {folder}"
        return f"torch's traces: {', '.join(paths)}"


def _check(options: dict[str, Any]) -> None:
    """SGLang would pass over these mistakes in silence, or its scheduler would die of them."""
    device = get_device().device
    known = _ACTIVITIES.get(device, ["CPU", "GPU", device.upper()])
    options["activities"] = [each.upper() for each in options.get("activities", known[:2])]
    if unknown := [each for each in options["activities"] if each not in known]:
        raise UsageError(f"on {device}, the activities are {', '.join(known)}, not {unknown[0]}")
    if options.get("profile_by_stage") and not options.get("num_steps"):
        raise UsageError("profile_by_stage needs num_steps")
    if "/" in options.get("profile_prefix", ""):
        raise UsageError("profile_prefix is the start of a file's name, and can't have a slash")
    if envs.SGLANG_PROFILE_V2.get():
        raise UsageError("kvbus does not drive the profiler of SGLANG_PROFILE_V2")
    if "profile_stages" in options:
        raise UsageError("SGLang heeds `profile_stages` only in /start_profile, with PROFILE_V2")
