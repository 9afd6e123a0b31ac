"""What this host offers an RDMA engine."""

from __future__ import annotations

import resource
from pathlib import Path

_SYSFS = Path("/sys/class/infiniband")


def rdma_devices() -> dict[str, bool]:
    """Each RDMA device, and whether any of its ports is active."""
    return {
        device.name: any("ACTIVE" in state.read_text() for state in device.glob("ports/*/state"))
        for device in sorted(_SYSFS.glob("*"))
    }


def lockable_bytes() -> int | None:
    """How much memory this process may pin. None means that there is no limit."""
    status = Path("/proc/self/status").read_text()
    may_lock = int(status.split("CapEff:")[1].split()[0], 16) >> 14 & 1  # CAP_IPC_LOCK
    # A capability that is held only inside a user namespace doesn't lift the limit.
    whole_host = Path("/proc/self/uid_map").read_text().split()[2:3] == ["4294967295"]
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    return None if limit == resource.RLIM_INFINITY or (may_lock and whole_host) else limit
