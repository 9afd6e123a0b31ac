"""Benchmarks that need more than an installed kvbus. `benchmarks/run` starts them."""

import time
from collections.abc import Iterable, Sequence

_PROCESS_CPU_CLOCK = 2


def cpu_seconds(pids: Iterable[int]) -> float:
    """User and system time of all the threads of these processes, finer than /proc's ticks."""
    # Linux's clock_getcpuclockid, which Python doesn't expose.
    return sum(time.clock_gettime(~pid << 3 | _PROCESS_CPU_CLOCK) for pid in pids)


def markdown_table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [heading, ["---"] * len(heading), *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
