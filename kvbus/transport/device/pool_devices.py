"""The devices that hold a pool, each with a copier that has passed its self-check."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from kvbus.errors import KVBusError, describe
from kvbus.layout.memory import in_host_memory
from kvbus.layout.pool import KVPool
from kvbus.layout.regions import regions_of
from kvbus.layout.spec import AUX
from kvbus.transport.device.accelerators import open_accelerator
from kvbus.transport.device.base import Device
from kvbus.transport.device.copier import Copier
from kvbus.transport.device.emulated import EmulatedDevice
from kvbus.transport.device.kernel_copier import KernelCopier
from kvbus.transport.device.lane import Lane
from kvbus.transport.device.self_check import SelfCheck
from kvbus.transport.device.torch_copier import TorchCopier

_COPIER_BYTES = 4 << 20  # of each device: the plan, and the self-check's scrap
_UNIT_BYTES = 2 << 20  # in which GPUs allocate
_REASON_CHARS = 300  # a compiler's complaint can run to pages


@dataclass(frozen=True, kw_only=True)
class DeviceSettings:
    """kvbus's budget of a GPU's memory and multiprocessors, named as the manager's options."""

    device_bytes: int = 256 << 20
    device_share: float = 0.25


class PoolDevices:
    """Opens every device of a pool. For a pool in host memory it holds nothing.

    Attributes:
        pages: The copier for all KV and state, if they lie on one device. Aux may be elsewhere.
        memory: The kind of memory that those lie in, or "host" if `pages` is None.
        passed_over: For "kernel" and "device staging", the reason if the pool can't use it.
    """

    def __init__(self, pool: KVPool, settings: DeviceSettings | None = None) -> None:
        self._settings = settings or DeviceSettings()
        self.passed_over: dict[str, str] = {}
        self._names = {part.spec.index: part.memory.device for part in pool.placed}
        self._copiers = {
            name: self._open(name, pool) for name in sorted(set(self._names.values()) - {"cpu"})
        }
        paged = {name for index, name in self._names.items() if index != AUX}
        if len(paged) > 1:
            self.passed_over["device staging"] = (
                f"KV and state lie on {' and '.join(sorted(paged))}"
            )
        self.pages = self._copiers.get(paged.pop()) if len(paged) == 1 else None
        self.memory = self.pages.device.kind if self.pages else "host"

    def bind(self) -> None:
        """Call this first on any kvbus thread that may touch a device or call an RDMA engine."""
        if copier := self.pages or next(iter(self._copiers.values()), None):
            copier.device.bind()

    def staging_bytes(self, transports: int) -> int:
        """What each of so many transports may take on the device of `pages`."""
        left = self._settings.device_bytes - _COPIER_BYTES * len(self._copiers)
        if (share := left // transports // _UNIT_BYTES * _UNIT_BYTES) <= 0:
            raise KVBusError(f"device_bytes is too small to give {transports} transports staging")
        return share

    def lanes(self) -> dict[str, Lane]:
        """For a new link: a lane for each index list whose buffers are on a device."""
        # Aux has its own, since another thread may move it.
        keys = {index: (name, index == AUX) for index, name in self._names.items() if name != "cpu"}
        lanes = {key: Lane(self._copiers[key[0]]) for key in keys.values()}
        return {index: lanes[key] for index, key in keys.items()}

    def _open(self, name: str, pool: KVPool) -> Copier:
        try:
            device = EmulatedDevice(name) if in_host_memory(name) else open_accelerator(name)
            device.bind()
            arrays, check = _arrays(device, pool), SelfCheck(device)
        except Exception as error:
            raise KVBusError(f"torch can't address memory on {name}: {_why(error)}") from error
        try:
            check.run(kernel := KernelCopier(device, self._settings.device_share))
        except Exception as error:
            self.passed_over["kernel"] = _why(error)
        else:
            return kernel
        try:
            check.run(TorchCopier(device, {check.pool.address: check.pool.array}))
            return TorchCopier(device, arrays)
        except Exception as error:
            reasons = f"the kernel: {self.passed_over['kernel']}; torch: {_why(error)}"
            raise KVBusError(f"nothing can copy memory on {name} ({reasons})") from error


def _arrays(device: Device, pool: KVPool) -> dict[int, Any]:
    """The pool's memory on the device. Making these proves that its pointers lie there."""
    parts = [part for part in pool.placed if part.memory.device == device.name]
    regions, numbers = regions_of(parts)
    owners = {number: part.memory.owner for part, number in zip(parts, numbers, strict=True)}
    return {region.address: device.view(region, owners[n]) for n, region in enumerate(regions)}


def _why(error: Exception) -> str:
    return " ".join(describe(error).split())[:_REASON_CHARS]
