"""Transports by name, from the `kvbus.transports` entry-point group."""

from __future__ import annotations

import importlib
from importlib.metadata import entry_points
from typing import cast

from kvbus.errors import KVBusError, UsageError, describe
from kvbus.transport.contract import Transport
from kvbus.transport.ipc import IpcTransport
from kvbus.transport.shm import ShmTransport
from kvbus.transport.tcp import TcpTransport

GROUP = "kvbus.transports"

# The candidates for automatic choice, each list best first. Any other transport must be named.
BETWEEN_GPUS = ("ipc", "xgmi")  # of one host
BUILT_IN: dict[str, type[Transport]] = {"shm": ShmTransport, "tcp": TcpTransport}
ENGINES = ("mori", "nixl", "mooncake", "ascend")


def names() -> list[str]:
    installed = sorted(entry_points(group=GROUP).names)
    return list(dict.fromkeys([*BETWEEN_GPUS, *BUILT_IN, *ENGINES, *installed]))


def find(name: str) -> type[Transport]:
    if name in BUILT_IN:
        return BUILT_IN[name]
    if name == "ipc":
        return IpcTransport
    if name in (*BETWEEN_GPUS, *ENGINES):
        module = importlib.import_module(f"kvbus.transport.engines.{name}")
        return cast(type[Transport], getattr(module, f"{name.capitalize()}Transport"))
    installed = entry_points(group=GROUP)
    if name not in installed.names:
        raise UsageError(f"unknown transport {name!r}; choose from {', '.join(names())}")
    try:
        found = installed[name].load()
    except Exception as error:
        raise KVBusError(f"transport {name!r} failed to load: {describe(error)}") from error
    if not (isinstance(found, type) and issubclass(found, Transport)):
        raise KVBusError(f"transport {name!r} is not a subclass of kvbus.transport.Transport")
    return found
