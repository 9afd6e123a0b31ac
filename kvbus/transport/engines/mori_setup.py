"""What must hold before MoRI starts. It would abort, exit or loop on most of these."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import logging
import os
import re
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kvbus.errors import KVBusError, describe
from kvbus.transport.contract import EngineSettings
from kvbus.transport.engines import environment
from kvbus.transport.engines.devices import rdma_devices
from kvbus.transport.engines.engine import Region
from kvbus.transport.engines.mori_verbs import RegistrationTrial

log = logging.getLogger("kvbus")

_QUEUE_DEPTH = 4096  # fragments in flight to one peer
_SYSFS = Path("/sys/class/infiniband")
_NICS = "MORI_RDMA_DEVICES"
_SMI_LIBRARIES = ("librocm_smi64.so.1", "librocm_smi64.so", "/opt/rocm/lib/librocm_smi64.so.1")
_PCI_ADDRESS = re.compile(r"[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")


def backend_config(library: Any, settings: EngineSettings) -> Any:
    modes = {"polling": library.PollCqMode.POLLING, "event": library.PollCqMode.EVENT}
    if settings.mori_poll_mode not in modes:
        raise KVBusError(f"mori_poll_mode must be one of: {', '.join(modes)}")
    for name in ("mori_qp_per_transfer", "mori_workers"):
        if not 1 <= getattr(settings, name) <= 256:
            raise KVBusError(f"{name} must be from 1 to 256")
    if settings.mori_post_batch_size != -1 and not 0 < settings.mori_post_batch_size < 1 << 31:
        raise KVBusError("mori_post_batch_size must be positive, or -1 to leave it to MoRI")
    return library.RdmaBackendConfig(
        qp_per_transfer=settings.mori_qp_per_transfer,
        post_batch_size=settings.mori_post_batch_size,
        num_worker_threads=settings.mori_workers,
        poll_cq_mode=modes[settings.mori_poll_mode],
        enable_notification=False,  # the receiver would keep an entry for each write, for ever
    )


def queue_depth() -> int:
    setting = os.environ.get("MORI_IO_QP_MAX_SEND_WR", "")
    return min(int(setting), _QUEUE_DEPTH) if re.fullmatch("[1-9][0-9]*", setting) else _QUEUE_DEPTH


def usable_nics(named: Sequence[str]) -> tuple[list[str], bool]:
    """The NICs to use, and whether they were named, in `named` or in MoRI's own variable.

    Named NICs must all be usable. If none is named, it returns those that are.
    """
    present = rdma_devices()
    if not present:
        raise KVBusError("MoRI needs an RDMA device, and this host has none")
    offered = list(present)
    if not named:
        setting = os.environ.get(_NICS, "")
        named = setting.removeprefix("^").replace(",", " ").split()
        if setting.startswith("^"):
            offered, named = [nic for nic in present if nic not in named], []
    flaws = {nic: _flaw(nic, present) for nic in named or offered}
    return _flawless(flaws, bool(named)), bool(named)


def nics_that_register(
    library: Any, nics: list[str], regions: Sequence[Region], *, named: bool
) -> list[str]:
    """MoRI may take any of its NICs for a region, so each must be able to register them all."""
    trial = RegistrationTrial(library)
    flaws = {nic: trial.flaw(nic, regions) for nic in nics}
    usable = _flawless(flaws, named)
    for nic in nics:
        if nic not in usable:
            log.warning("MoRI leaves out the RDMA device %r, which %s", nic, flaws[nic])
    return usable


def keep_to_rails(nics: list[str], regions: Sequence[Region]) -> None:
    """On decode: answer each connection on the NIC that has the same position as prefill's.

    For host memory each side would take its NICs in turn, and some fabrics join only equal rails.
    GPU memory is left with its nearest NIC. MoRI reads this at each connection, so it stays set.
    """
    if len(nics) > 1 and any(region.on_host for region in regions):
        os.environ.setdefault("MORI_IO_RAIL_AFFINITY", "1")


def _flawless(flaws: dict[str, str | None], named: bool) -> list[str]:
    usable = [nic for nic, flaw in flaws.items() if flaw is None]
    if not usable or (named and len(usable) < len(flaws)):
        why = "; ".join(f"{nic!r} {flaw}" for nic, flaw in flaws.items() if flaw)
        raise KVBusError(f"MoRI can't use this RDMA device: {why or f'{_NICS} excludes them all'}")
    return usable


def _flaw(nic: str, present: dict[str, bool]) -> str | None:
    if nic not in present:
        return f"is not on this host, which has {', '.join(present)}"
    if not present[nic]:
        return "has no active port"
    # MoRI climbs this path until it meets a PCI address, and doesn't stop at the root.
    if not any(map(_PCI_ADDRESS.fullmatch, (_SYSFS / nic).resolve().parts)):
        return "is not a PCI device"
    for owner in Path("/sys/class/infiniband_verbs").glob("*/ibdev"):
        node = f"/dev/infiniband/{owner.parent.name}"
        if owner.read_text().strip() == nic and os.access(node, os.R_OK | os.W_OK):
            return None
    return "has no file in /dev/infiniband that this process may open"


def has_gid(nic: str) -> bool:
    """Whether the NIC has an address. A port turns active a moment before its GIDs return."""
    chosen = os.environ.get("MORI_IB_GID_INDEX", "")
    for index in [chosen] if chosen.isdigit() else map(str, itertools.count()):
        entries = [port / "gids" / index for port in (_SYSFS / nic).glob("ports/*")]
        if not any(entry.exists() for entry in entries):
            break
        for entry in entries:
            with contextlib.suppress(OSError):
                if entry.read_text().strip("0:\n"):
                    return True
    return False


def only_nics(nics: list[str]) -> contextlib.AbstractContextManager[None]:
    """Restrict MoRI to these NICs, by the variable that it reads while a backend is made."""
    if _NICS not in os.environ and nics == list(rdma_devices()):
        return contextlib.nullcontext()
    return environment.variable(_NICS, ",".join(nics))


def ipv4(host: str) -> str:
    with contextlib.suppress(OSError, ValueError, TypeError):
        if ":" not in host:
            return socket.gethostbyname(host)
    raise KVBusError(f"MoRI needs an IPv4 address, and {host!r} is not one and has none")


def bindable(host: str) -> str:
    address = ipv4(host)
    try:
        with socket.socket() as trial:
            trial.bind((address, 0))
    except OSError as error:
        raise KVBusError(f"MoRI can't listen on {host}: {describe(error)}") from None
    return address


def check_gpu_present() -> None:
    """MoRI exits unless this library reports a GPU, even when all of the memory is the host's."""
    for name in filter(None, (os.environ.get("MORI_ROCM_SMI_PATH"), *_SMI_LIBRARIES)):
        with contextlib.suppress(OSError):
            smi = ctypes.CDLL(name)
            break
    else:
        raise KVBusError("MoRI needs ROCm's librocm_smi64; name it in MORI_ROCM_SMI_PATH")
    count = ctypes.c_uint32()
    with contextlib.suppress(AttributeError):
        if smi.rsmi_init(ctypes.c_uint64(0)) == 0:
            smi.rsmi_num_monitor_devices(ctypes.byref(count))
            smi.rsmi_shut_down()
    if not count.value:
        raise KVBusError(f"MoRI needs an AMD GPU, and {name} reports none")


def check_regions(regions: Sequence[Region]) -> None:
    for region in regions:
        if region.device.partition(":")[0] not in ("cpu", "cuda"):
            raise KVBusError(f"MoRI moves host and AMD GPU memory, not that of {region.device}")
        if region.size < 1:
            raise KVBusError(f"MoRI can't register the empty region at {region.address:#x}")
