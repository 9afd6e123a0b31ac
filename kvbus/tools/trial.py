"""Tries a device, and transports between two small pools on it, in one process with no bus."""

from __future__ import annotations

import contextlib
from typing import Any

import kvbus
from kvbus.config.settings import Settings
from kvbus.layout.moves import Sections
from kvbus.layout.planner import plan
from kvbus.manager import startup
from kvbus.transport import Link, registry


class Trial:
    """What `kvbus doctor` runs in a child process. `devices` are prefill's and decode's."""

    def __init__(self, devices: list[str], options: dict[str, Any]) -> None:
        settings = Settings.resolve(options)
        layout = kvbus.KVLayout.mla(layers=1, latent_dim=1024, dtype="uint8", page_size=4)
        source, target = (kvbus.KVPool.allocate(layout, pages=1, device=name) for name in devices)
        routes = plan({(0, 0): source.spec}, target.spec)[0, 0]
        self._sections = Sections(source.spec, target.spec, routes)
        self._contexts = (
            startup.transport_context(source, settings, sends=True),
            startup.transport_context(target, settings, sends=False),
        )

    def check_kernel(self) -> None:
        """Raises unless the copy kernel has passed its self-check on the device."""
        if reason := self._contexts[0].devices.passed_over.get("kernel"):
            raise kvbus.KVBusError(f"{reason}; torch will do the copying, more slowly")

    def link_to_itself(self, name: str) -> None:
        """Raises unless both ends start, and the probe between them passes."""
        kind = registry.find(name)
        with contextlib.ExitStack() as stack:
            sender, receiver = (
                stack.enter_context(contextlib.closing(kind(context))) for context in self._contexts
            )
            receiver.connect(Link(receiver.describe(), sender.describe(), self._sections)).close()

    def close(self) -> None:
        pass
