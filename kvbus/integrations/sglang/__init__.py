"""The SGLang backend: `--disaggregation-transfer-backend kvbus`. See docs/sglang.md.

SGLang runs `register` in each of its processes, whichever backend is chosen. So the rest of this
package is imported only once kvbus is asked for.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

__all__ = ["register"]

_NAME = "kvbus"
_HOOKED = "sglang.srt.disaggregation.utils"


def register() -> None:
    """The `sglang.srt.plugins` entry point."""
    from sglang.srt.disaggregation.utils import TransferBackend
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType
    from sglang.srt.server_args import add_disagg_transfer_backend_choices

    # The enum is closed. This lets TransferBackend("kvbus") succeed, and changes nothing else.
    member = object.__new__(TransferBackend)
    member._name_, member._value_ = _NAME.upper(), _NAME
    TransferBackend._value2member_map_[_NAME] = member

    HookRegistry.register(f"{_HOOKED}.get_kv_class", _pick_class, HookType.AROUND)
    HookRegistry.register(f"{_HOOKED}.setup_state_kv_args", _show_caches, HookType.BEFORE)
    add_disagg_transfer_backend_choices([_NAME])


def _pick_class(original: Callable[..., Any], transfer_backend: Any, class_type: Any) -> Any:
    if transfer_backend.value != _NAME:
        return original(transfer_backend, class_type)
    from kvbus.integrations.sglang.backend import CLASSES

    return CLASSES[class_type]


def _show_caches(kv_args: Any, *args: Any, **kwargs: Any) -> None:
    """KVArgs lists addresses but not what lies at them. This call is where the two meet."""
    if hasattr(kv_args, "remember_caches"):
        kv_args.remember_caches(*args, **kwargs)
