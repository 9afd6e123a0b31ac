"""A KV connector for vLLM. See docs/vllm.md.

vLLM runs `register` in each of its processes, whichever connector is chosen. So the rest of this
package is imported only once `KVBusConnector` is asked for.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvbus.integrations.vllm.connector import KVBusConnector

__all__ = ["KVBusConnector", "register"]


def register() -> None:
    """The `vllm.general_plugins` entry point. It lets the connector be named without its module."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    from kvbus.integrations.vllm import windows

    windows.keep_off_by_default()
    KVConnectorFactory.register_connector("KVBusConnector", __name__, "KVBusConnector")


def __getattr__(name: str) -> Any:
    if name != "KVBusConnector":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from kvbus.integrations.vllm.connector import KVBusConnector

    return KVBusConnector
