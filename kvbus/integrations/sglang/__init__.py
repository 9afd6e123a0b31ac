"""The SGLang backend: `--disaggregation-transfer-backend kvbus`. See docs/sglang.md.

SGLang runs `register` in each of its processes, whichever backend is chosen. So the rest of this
package is imported, and SGLang's classes are hooked, only once kvbus is asked for.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from kvbus import UsageError

__all__ = ["register"]

_NAME = "kvbus"
_HOOKED = "sglang.srt.disaggregation.utils"


def register() -> None:
    """The `sglang.srt.plugins` entry point."""
    from kvbus.integrations.sglang import needs

    try:
        needs.check_plugin()
    except UsageError as error:
        # SGLang only logs a plugin's exception, and would then call kvbus an unknown backend.
        if {_NAME, f"--disaggregation-transfer-backend={_NAME}"} & {*sys.argv}:
            raise SystemExit(error) from None
        raise

    from sglang.srt.plugins.hook_registry import HookRegistry, HookType
    from sglang.srt.server_args import add_disagg_transfer_backend_choices

    HookRegistry.register(f"{_HOOKED}.TransferBackend._missing_", _find_backend, HookType.AROUND)
    HookRegistry.register(f"{_HOOKED}.get_kv_class", _pick_class, HookType.AROUND)
    add_disagg_transfer_backend_choices([_NAME])


def _find_backend(original: Callable[..., Any], value: object) -> Any:
    """The enum of backends is closed. This lets `TransferBackend("kvbus")` succeed."""
    return _start() if value == _NAME else original(value)


@functools.cache
def _start() -> Any:
    """Runs when a process first learns that kvbus is its backend. Returns the enum's member."""
    from kvbus.integrations.sglang import needs

    needs.check()  # before any module that a changed SGLang might break

    from sglang.srt.disaggregation.utils import TransferBackend

    from kvbus.integrations.sglang import agent, hooks

    hooks.install()
    agent.install()
    member = object.__new__(TransferBackend)
    member._name_, member._value_ = _NAME.upper(), _NAME
    return member


def _pick_class(original: Callable[..., Any], transfer_backend: Any, class_type: Any) -> Any:
    if transfer_backend.value != _NAME:
        return original(transfer_backend, class_type)
    from kvbus.integrations.sglang.backend import CLASSES

    return CLASSES[class_type]
