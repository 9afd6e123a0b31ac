"""The `--device` of the workers and the benchmarks: its names, and the work queued on one."""

from __future__ import annotations

import importlib
import re
from typing import Any

from numpy.typing import NDArray

from kvbus.errors import KVBusError, UsageError, describe
from kvbus.layout.memory import in_host_memory
from kvbus.layout.pool import KVPool

HOST = "cpu"

Array = Any  # a NumPy array in host memory, and a torch tensor on a GPU


def parse(what: str, value: Any) -> str:
    """One device as typed, under the name that a pool takes."""
    match = re.fullmatch(r"(cpu|cuda)(?::([0-9]{1,2}))?", str(value).strip().lower())
    if match is None:
        raise UsageError(f"{what} must be cpu, cuda, or numbered like cuda:1, not {value!r}")
    kind, number = match.groups()
    return HOST if (kind, number) == (HOST, None) else f"{kind}:{int(number or 0)}"


def parse_pair(what: str, value: str) -> tuple[str, str]:
    """Prefill's device and decode's: one for both, or two joined by a comma."""
    names = [parse(what, part) for part in value.split(",")]
    if len(names) > 2:
        raise UsageError(f"{what} takes one device, or prefill's and decode's, not {len(names)}")
    return names[0], names[-1]


def check(*names: str) -> None:
    """Raise unless this machine has these devices. It takes no memory on them."""
    for name in names:
        if in_host_memory(name):
            continue
        torch = _torch(name)
        if not (torch.version.cuda or torch.version.hip):
            raise KVBusError(f"can't use {name}: torch {torch.__version__} is built for CPUs only")
        if (count := torch.cuda.device_count()) <= number(name):
            seen = {0: "no GPU", 1: "only cuda:0"}.get(count, f"only cuda:0 to cuda:{count - 1}")
            raise KVBusError(f"can't use {name}: torch sees {seen}")


def number(name: str) -> int:
    return int(name.partition(":")[2] or 0)


def find(name: str) -> Device:
    """The device of that name, made current on this thread."""
    check(name)
    device = Device(name) if in_host_memory(name) else TorchDevice(name)
    device.bind()
    return device


class Device:
    """Where a process keeps its pages. This one is host memory, where work is done at once."""

    def __init__(self, name: str = HOST) -> None:
        self.name = name

    def bind(self) -> None:
        """Make it the calling thread's current device."""

    def event(self) -> Any:
        """What to give kvbus as `ready`, so that it waits for the work queued so far."""
        return None

    def synchronize(self) -> None:
        """Wait for the caller's own work, and not for kvbus's."""
        if (event := self.event()) is not None:
            event.synchronize()

    def upload(self, array: NDArray[Any]) -> Array:
        """The array on this device. In host memory that is no copy."""
        return array

    def download(self, array: Array) -> NDArray[Any]:
        on_host: NDArray[Any] = array
        return on_host

    def token_rows(self, pool: KVPool, dtype: str) -> list[Array]:
        """Views of a pool's buffers as [tokens, heads, words of `dtype`]."""
        views = [kv.view(dtype) for kv in pool.kv]
        return [view.reshape(-1, *view.shape[2:]) for view in views]


class TorchDevice(Device):
    """A GPU. Work is queued on torch's default stream, which kvbus's own never waits for."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._torch = _torch(name)
        self._module = self._torch.get_device_module(name)

    def bind(self) -> None:
        try:
            self._module.set_device(self.name)
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
            raise KVBusError(f"can't use {self.name}: {reason}") from None

    def event(self) -> Any:
        event = self._module.Event()
        event.record(self._module.current_stream(self.name))
        return event

    def upload(self, array: NDArray[Any]) -> Array:
        # The driver has read pageable memory by the time that this returns.
        return self._torch.from_numpy(array).to(self.name, non_blocking=True)

    def download(self, array: Array) -> NDArray[Any]:
        on_host: NDArray[Any] = array.cpu().numpy()
        return on_host

    def token_rows(self, pool: KVPool, dtype: str) -> list[Array]:
        return [kv.view(getattr(self._torch, dtype)).flatten(0, 1) for kv in pool.tensors()]


def _torch(name: str) -> Any:
    try:
        return importlib.import_module("torch")
    except (ImportError, OSError) as error:
        raise KVBusError(
            f"{name} needs torch, from kvbus's [cuda] extra ({describe(error)})"
        ) from None
