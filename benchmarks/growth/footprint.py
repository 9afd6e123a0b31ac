"""This process's private memory, as Linux counts it."""

from __future__ import annotations

import ctypes
import gc
from pathlib import Path


def settle() -> int:
    """Return free memory to the kernel so that it can't hide growth, and restart the peak."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return _status()["RssAnon"]


def peak() -> int:
    """The most since `settle`, provided that no shared page was first touched since then."""
    status = _status()
    return status["VmHWM"] - status["RssShmem"] - status["RssFile"]


def _status() -> dict[str, int]:
    rows = (line.split() for line in Path("/proc/self/status").read_text().splitlines())
    return {row[0].rstrip(":"): 1024 * int(row[1]) for row in rows if row[-1] == "kB"}
