"""One rank of the chaos soak. It frees and reuses pages the moment that the promises allow."""

from __future__ import annotations

import ctypes
import os
import re
import threading
import time
from collections import Counter, deque
from pathlib import Path
from typing import Any, Literal, NamedTuple

import kvbus
from kvbus.config.settings import Settings
from kvbus.layout.moves import Pages
from kvbus.services import devices
from kvbus.tools.bench.pattern import PatternPool

SLOTS = 512

# In peer timeouts: far beyond every timeout of the soak, and any pause in it.
_HUNG = 15
# Room ids, ports and durations, without which equal reasons can be counted together.
_NUMBER = re.compile(r"(?<![\w.])\d+(\.\d+)*")


class Job(NamedTuple):
    """One room for a soaker to open, when to open it, and when to abort it, if at all."""

    room: int
    prefill: str
    num_tokens: int
    abort_after_s: float | None
    open_after_s: float = 0.0  # from the start of the run
    timeout_s: float | None = None  # in place of the manager's


class _Active(NamedTuple):
    """A soaker's open room, with the pages and the aux slot that it holds."""

    job: Job
    pages: Pages
    slot: int
    opened_at: float


class Soaker:
    """A manager and its pool, which checks every page before and after each room."""

    def __init__(
        self,
        role: Literal["prefill", "decode"],
        name: str,
        page_size: int,
        pool_tokens: int,
        wrapped: bool,
        options: dict[str, Any],
        device: str = devices.HOST,
    ) -> None:
        layout = kvbus.KVLayout.attention(
            layers=4, kv_heads=4, head_dim=32, dtype="float16", page_size=page_size
        )
        pages = pool_tokens // page_size
        self._memory = PatternPool(
            layout, kvbus.Rank(), pages, SLOTS, wrapped=wrapped, device=devices.find(device)
        )
        self._pages, self._slots = kvbus.PageAllocator(pages), kvbus.PageAllocator(SLOTS)
        self._manager = kvbus.KVManager(role, name, self._memory.pool, **options)
        self._active: dict[kvbus.KVSender | kvbus.KVReceiver, _Active] = {}
        self._outcomes: Counter[str] = Counter()
        self._transports: Counter[str] = Counter()
        self._reasons: Counter[str] = Counter()
        self._hung_s = _HUNG * Settings.resolve(options).peer_timeout

    def run(self, jobs: list[list[Any]]) -> dict[str, int]:
        """Take each job to its end, and count how they ended."""
        waiting, self._outcomes = deque(Job(*job) for job in jobs), Counter()
        self._transports.clear()
        self._reasons.clear()
        started = time.monotonic()
        while waiting or self._active:
            due = bool(waiting) and time.monotonic() - started >= waiting[0].open_after_s
            admitted = due and self._admit(waiting[0])
            if admitted:
                waiting.popleft()
            self._abort_due()
            for handle in self._manager.completed():
                self._retire(handle)
            if self._outcomes["hung"]:
                break
            if not admitted:
                time.sleep(0.001)
        if self._manager.role == "decode" and not self._active and not self._memory.is_clean():
            self._outcomes["corrupt"] += 1
        return dict(self._outcomes)

    def run_and_hold_gil(
        self, jobs: list[list[Any]], after_s: float, hold_s: float
    ) -> dict[str, int]:
        """Like `run`, while another thread makes one long C call that keeps the GIL."""
        # Unlike CDLL, PyDLL does not release the GIL around a call.
        holder = threading.Timer(after_s, ctypes.PyDLL(None).usleep, [int(hold_s * 1e6)])
        holder.start()
        try:
            return self.run(jobs)
        finally:
            holder.join()

    def reasons(self) -> dict[str, int]:
        """Why the last run's rooms failed, but for those that the soak aborted."""
        return dict(self._reasons)

    def transports(self) -> dict[str, int]:
        """How many rooms of the last run arrived on each."""
        return dict(self._transports)

    def usage(self) -> dict[str, int]:
        status = Path("/proc/self/status").read_text()
        fields = dict(re.findall(r"(\w+):\s+(\d+)", status))
        return {
            "memory_kib": int(fields["RssAnon"]),
            "threads": int(fields["Threads"]),
            "descriptors": len(os.listdir("/proc/self/fd")),
        }

    def close(self) -> None:
        self._manager.close(0)

    def _admit(self, job: Job) -> bool:
        count = kvbus.page_count(job.num_tokens, self._memory.pool.layout.page_size)
        if not self._slots.available or (pages := self._pages.allocate(count)) is None:
            return False
        slots = self._slots.allocate(1)
        assert slots is not None
        slot = int(slots[0])
        handle: kvbus.KVSender | kvbus.KVReceiver
        if self._manager.role == "prefill":
            self._memory.fill(job.room, pages, slot, job.num_tokens)
            handle = self._manager.sender(job.room, timeout=job.timeout_s)
            handle.init(job.num_tokens, aux_index=slot)
            handle.send(pages[: count // 2])
            handle.send(pages[count // 2 :])
        else:
            if not self._memory.is_clean(pages):  # written after their last room was final
                self._outcomes["corrupt"] += 1
            handle = self._manager.receiver(job.prefill, job.room, timeout=job.timeout_s)
            handle.init(pages, job.num_tokens, aux_index=slot)
        self._active[handle] = _Active(job, pages, slot, time.monotonic())
        return True

    def _abort_due(self) -> None:
        now = time.monotonic()
        for handle, (job, _, _, opened_at) in self._active.items():
            if job.abort_after_s is not None and now - opened_at >= job.abort_after_s:
                handle.abort("the soak's choice")
            if now - opened_at > self._hung_s and handle.wait(1.0) > kvbus.KVPoll.Failed:
                self._outcomes["hung"] += handle.poll() is not kvbus.KVPoll.Success

    def _retire(self, handle: kvbus.KVSender | kvbus.KVReceiver) -> None:
        job, pages, slot, _ = self._active.pop(handle)
        outcome = handle.error.code if handle.error else "success"
        received = outcome == "success" and self._manager.role == "decode"
        if received and not self._memory.holds(job.room, pages, slot, job.num_tokens):
            outcome = "corrupt"
        if received:
            self._transports[str(handle.stats.transport)] += 1
        if handle.error and outcome != "aborted":
            self._reasons[f"{outcome}: {_NUMBER.sub('N', handle.error.message)}"] += 1
        self._outcomes[outcome] += 1
        self._memory.wipe(pages, slot)
        self._pages.free(pages)
        self._slots.free([slot])
        handle.clear()
