"""The adapters' start-up check of an inference engine, run with no server by `kvbus doctor`."""

from __future__ import annotations

import importlib
import importlib.util

from kvbus import UsageError

ENGINES = ("sglang", "vllm")


def is_installed(engine: str) -> bool:
    """It does not import the engine, which takes many seconds."""
    return importlib.util.find_spec(engine) is not None


class Engine:
    """An installed engine. It is made in a process of its own, since its import prints."""

    def __init__(self, name: str) -> None:
        if not is_installed(name):
            raise UsageError(f"{name} is not installed in this environment")
        self._name = name

    def check(self) -> str:
        """Its version. Raises if it lacks anything that the adapter relies on."""
        version = importlib.import_module(self._name).__version__
        importlib.import_module(f"kvbus.integrations.{self._name}.needs").check()
        return str(version)
