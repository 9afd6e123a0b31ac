"""Times one transfer, on the wall clock and on the CPU clocks of all who take part."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import TypedDict

from benchmarks import cpu_seconds


class Sample(TypedDict):
    seconds: float
    cpu_s: float


def metered(pids: Sequence[int], transfer: Callable[[], object]) -> Sample:
    cpu_before = cpu_seconds(pids)
    started = time.perf_counter()
    transfer()
    seconds = time.perf_counter() - started
    return {"seconds": seconds, "cpu_s": cpu_seconds(pids) - cpu_before}
