"""Transports by name, from the `kvbus.transports` entry-point group."""

from __future__ import annotations

from importlib.metadata import entry_points

from kvbus.errors import KVBusError, UsageError, describe
from kvbus.transport.contract import Transport
from kvbus.transport.shm import ShmTransport
from kvbus.transport.tcp import TcpTransport

GROUP = "kvbus.transports"

# Best first. These are the only ones chosen without being named.
BUILT_IN: dict[str, type[Transport]] = {"shm": ShmTransport, "tcp": TcpTransport}


def find(name: str) -> type[Transport]:
    if name in BUILT_IN:
        return BUILT_IN[name]
    installed = entry_points(group=GROUP)
    if name not in installed.names:
        known = ", ".join(sorted({*BUILT_IN, *installed.names}))
        raise UsageError(f"unknown transport {name!r}; choose from {known}")
    try:
        found = installed[name].load()
    except Exception as error:
        raise KVBusError(f"transport {name!r} failed to load: {describe(error)}") from error
    if not (isinstance(found, type) and issubclass(found, Transport)):
        raise KVBusError(f"transport {name!r} is not a subclass of kvbus.transport.Transport")
    return found
