"""Starts and stops torch's profiler on all workers, and merges their traces."""

from __future__ import annotations

import asyncio
import secrets
import sys
import tempfile
from pathlib import Path

from kvbus import KVBusError, UsageError, control
from kvbus.integrations.vllm.agent import merge
from kvbus.integrations.vllm.agent.calls import Cores

_ACTIVITIES = {"CPU": "CPU", "GPU": "CUDA", "CUDA": "CUDA", "XPU": "XPU"}


class Traces:
    """One profile at a time. `folder` is that of --profiler-config, if any."""

    def __init__(self, cores: Cores, folder: str) -> None:
        self._cores = cores
        self._folder = folder or tempfile.gettempdir()
        self._stop_now = asyncio.Event()
        self._profile: asyncio.Task[str] | None = None

    async def start(self, command: control.StartProfile) -> str | None:
        if command == control.StartProfile(seconds=command.seconds):
            return None  # with no option of torch's, only the ranks sample
        if self._profile and not self._profile.done():
            raise UsageError("a profile is already running")
        for activity in set(command.activities) - _ACTIVITIES.keys():
            raise UsageError(f"vLLM profiles {', '.join(_ACTIVITIES)}, and not {activity!r}")
        folder = command.output_dir or self._folder
        prefix = f"{command.profile_prefix or 'kvbus'}-{secrets.token_hex(4)}"
        settings = {
            "torch_profiler_dir": folder,
            "torch_profiler_activities": [_ACTIVITIES[a] for a in command.activities] or None,
            "torch_profiler_with_stack": bool(command.with_stack),
            "torch_profiler_record_shapes": bool(command.record_shapes),
            "delay_iterations": command.start_step or 0,
            "max_iterations": command.num_steps or 0,
        }
        try:
            await self._cores.call("start_profile", prefix, settings)
        except KVBusError:
            await self._cores.call("stop_profile")
            raise
        self._stop_now = asyncio.Event()
        self._profile = asyncio.ensure_future(self._finish(command, prefix))
        return f"torch's profiler writes to {folder}"

    async def stop(self) -> str | None:
        profile, self._profile = self._profile, None
        self._stop_now.set()
        return await profile if profile else None

    async def _finish(self, command: control.StartProfile, prefix: str) -> str:
        stopped = asyncio.ensure_future(self._stop_now.wait())
        await asyncio.wait([stopped], timeout=command.seconds)
        stopped.cancel()
        files = [file for each in await self._cores.call("stop_profile") for file in each]
        if not files:
            raise KVBusError("torch's profiler wrote no trace; did the model reach `start_step`?")
        if not command.merge_profiles:
            return f"the traces are {', '.join(files)}"
        merged = str(Path(files[0]).with_name(f"{prefix}-merged.trace.json.gz"))
        # In a process of its own, because parsing would hold this one's GIL for many seconds.
        child = await asyncio.create_subprocess_exec(
            sys.executable, "-I", merge.__file__, merged, *files, stderr=asyncio.subprocess.PIPE
        )
        _, said = await child.communicate()
        if child.returncode:
            reason = said.decode(errors="replace").strip().rpartition("\n")[2]
            raise KVBusError(f"can't merge the traces {', '.join(files)}: {reason}")
        return f"the merged trace is {merged}"
