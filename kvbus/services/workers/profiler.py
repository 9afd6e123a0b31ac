"""torch's profiler over a worker's steps. All calls belong on the model's thread."""

from __future__ import annotations

import contextlib
import fcntl
import importlib
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec

from kvbus import KVBusError, UsageError, control
from kvbus.errors import describe


class Profile:
    """One profile: it waits for its first step, records, and writes a Chrome trace.

    A worker runs one stage only, so its trace is by stage whether or not that was asked for.

    Attributes:
        outcome: Once it has ended: where the trace is, or the error that writing it met.
    """

    def __init__(self, command: control.StartProfile, role: str, name: str) -> None:
        try:
            self._torch: Any = importlib.import_module("torch.profiler")
        except ImportError:
            raise UsageError("the torch profiler's options need torch on this worker") from None
        usable = {kind.name: kind for kind in self._torch.supported_activities()}
        wanted = {each.upper().replace("GPU", "CUDA") for each in command.activities} or set(usable)
        for missing in sorted(wanted - usable.keys()):
            raise UsageError(f"this worker can't profile {missing}, only {' and '.join(usable)}")
        for stage in sorted(set(command.profile_stages) - {"prefill", "decode"}):
            raise UsageError(f"the stages are prefill and decode, not {stage!r}")
        self._profiler = self._torch.profile(
            activities=[usable[kind] for kind in wanted],
            with_stack=bool(command.with_stack),
            record_shapes=bool(command.record_shapes),
        )
        self._folder = Path(command.output_dir or tempfile.gettempdir())
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"can't make {str(self._folder)!r}: {describe(error)}") from None
        self._command, self._role, self._began = command, role, time.time()
        self._prefix = quote(command.profile_prefix or "kvbus", safe="")
        self._path = self._folder / f"{self._prefix}-{role}-{quote(name, safe='')}.trace.json"
        self._steps = 0
        self.outcome: str | KVBusError | None = None

    @contextlib.contextmanager
    def step(self, number: int) -> Iterator[None]:
        """Around the worker's step of this number."""
        command = self._command
        in_stage = self._role in (command.profile_stages or [self._role])
        if self.outcome or not in_stage or number < (command.start_step or 0):
            yield
            return
        if not self._steps:
            self._profiler.start()
        self._steps += 1
        try:
            with self._torch.record_function(f"{self._role} step {number}"):
                yield
        finally:
            if self._steps == command.num_steps:
                self.end()

    def end(self) -> None:
        if self.outcome:
            return
        if not self._steps:
            self.outcome = "torch's profiler saw no step, and wrote no trace"
            return
        self._profiler.stop()
        try:
            self._profiler.export_chrome_trace(str(self._path))
            path = self._merge() if self._command.merge_profiles else self._path
            self.outcome = f"the trace of {self._steps} steps is in {path.resolve(strict=True)}"
        except (OSError, RuntimeError) as error:
            self.outcome = KVBusError(f"can't write {self._path}: {describe(error)}")

    def _merge(self) -> Path:
        """Add this trace to those that other workers have merged since this profile began."""
        merged = self._folder / f"{self._prefix}-merged.trace.json"
        trace = msgspec.json.decode(self._path.read_bytes())
        with merged.open("ab+") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(0)
            if (earlier := file.read()) and merged.stat().st_mtime > self._began:
                trace["traceEvents"] += msgspec.json.decode(earlier)["traceEvents"]
            file.truncate(0)
            file.write(msgspec.json.encode(trace))
        return merged
