"""One rank of the chaos soak. It frees and reuses pages the moment that the promises allow."""

from __future__ import annotations

import ctypes
import os
import re
import threading
import time
from collections import Counter, defaultdict, deque
from pathlib import Path
from typing import Any, NamedTuple

import kvbus
from kvbus.config.settings import Settings
from kvbus.layout.moves import Pages
from kvbus.messages.wire import Kind, Serves
from kvbus.services import devices
from kvbus.tools.bench.pattern import PatternPool

SLOTS = 512

# In peer timeouts: far beyond every timeout of the soak, and any pause in it.
_HUNG = 15
# Room ids, ports and durations, without which equal reasons can be counted together.
_NUMBER = re.compile(r"(?<![\w.])\d+(\.\d+)*")


class Job(NamedTuple):
    """One room for a soaker to open, when to open it, and when to abort it, if at all.

    Attributes:
        source: Whom to receive it from, or None to send it.
        abort_after_s: At 0, a receiver aborts before it gives its pages.
    """

    room: int
    source: str | None
    num_tokens: int
    abort_after_s: float | None
    open_after_s: float = 0.0  # from the start of the run
    timeout_s: float | None = None  # in place of the manager's
    kind: Kind = "handoff"
    claim: int = 0
    claims: int = 1
    keep_s: float | None = None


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
        role: Serves,
        serves: Serves,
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
        self._manager = kvbus.KVManager(role, name, self._memory.pool, serves=serves, **options)
        self._active: dict[kvbus.KVSender | kvbus.KVReceiver, _Active] = {}
        self._outcomes: Counter[str] = Counter()
        self._counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._hung_s = _HUNG * Settings.resolve(options).peer_timeout

    def run(self, jobs: list[list[Any]]) -> dict[str, int]:
        """Take each job to its end, and count how they ended."""
        waiting, self._outcomes = deque(Job(*job) for job in jobs), Counter()
        self._counts.clear()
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
        if not self._active and not self._memory.is_clean():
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

    def counts(self) -> dict[str, Counter[str]]:
        """Of the last run.

        `reasons` has why rooms failed, but for those that the soak aborted. `outcomes` has how its
        receivers ended, and `transports` and `kinds` have those that succeeded.
        """
        return {name: self._counts[name] for name in ("reasons", "outcomes", "transports", "kinds")}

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
        if not self._memory.is_clean(pages):  # written after their last room was final
            self._outcomes["corrupt"] += 1
        terms: dict[str, Any] = {"timeout": job.timeout_s, "kind": job.kind}
        if job.source is None:
            self._memory.fill(job.room, pages, slot, job.num_tokens)
            handle = self._manager.sender(job.room, claims=job.claims, keep=job.keep_s, **terms)
            handle.init(job.num_tokens, aux_index=slot)
            handle.send(pages[: count // 2])
            handle.send(pages[count // 2 :])
        else:
            handle = self._manager.receiver(job.source, job.room, claim=job.claim, **terms)
            if job.abort_after_s == 0:
                handle.abort("the soak's choice")
            if prefix := job.num_tokens // 3 * (job.kind == "return"):  # as if it were cached
                self._memory.fill(job.room, pages, slot, prefix)
            handle.init(pages, job.num_tokens, aux_index=slot, prefix_tokens=prefix)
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
        # A sender's pages must be as they were too, since rooms land beside them.
        must_hold = job.source is None or outcome == "success"
        if must_hold and not self._memory.holds(job.room, pages, slot, job.num_tokens):
            outcome = "corrupt"
        if job.source is not None:
            self._counts["outcomes"][outcome] += 1
        if job.source is not None and outcome == "success":
            self._counts["transports"][str(handle.stats.transport)] += 1
            self._counts["kinds"]["claim" if job.claim else job.kind] += 1
        if handle.error and outcome != "aborted":
            self._counts["reasons"][f"{outcome}: {_NUMBER.sub('N', handle.error.message)}"] += 1
        self._outcomes[outcome] += 1
        self._memory.wipe(pages, slot)
        self._pages.free(pages)
        self._slots.free([slot])
        handle.clear()
