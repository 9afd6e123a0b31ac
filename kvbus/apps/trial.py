"""Tries a transport between two small pools in one process, with no bus."""

from __future__ import annotations

import contextlib
from typing import Any

import kvbus
from kvbus.layout.moves import Sections
from kvbus.layout.planner import plan
from kvbus.services import startup
from kvbus.services.settings import Settings
from kvbus.transport import Link, registry


class Trial:
    def link_to_itself(self, name: str, options: dict[str, Any]) -> None:
        """Raises unless both ends start, and the probe between them passes."""
        kind, settings = registry.find(name), Settings.resolve(options)
        layout = kvbus.KVLayout.mla(layers=1, latent_dim=1024, dtype="uint8", page_size=4)
        source, target = (kvbus.KVPool.allocate(layout, pages=1) for _ in range(2))
        sections = Sections(
            source.spec, target.spec, plan({(0, 0): source.spec}, target.spec)[0, 0]
        )
        with contextlib.ExitStack() as stack:
            sender, receiver = (
                stack.enter_context(contextlib.closing(kind(context)))
                for context in (
                    startup.transport_context(source, settings, sends=True),
                    startup.transport_context(target, settings, sends=False),
                )
            )
            receiver.connect(Link(receiver.describe(), sender.describe(), sections)).close()

    def close(self) -> None:
        pass
