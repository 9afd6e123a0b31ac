"""A KV connector for vLLM. See docs/vllm.md.

vLLM runs `register` in each of its processes, whichever connector is chosen. So the rest of this
package is imported only once `KVBusConnector` is asked for, and after `needs.check` has passed.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvbus.integrations.vllm.connector import KVBusConnector

__all__ = ["KVBusConnector", "register"]

_NAME = "KVBusConnector"


def register() -> None:
    """The `vllm.general_plugins` entry point. It never raises: this vLLM may not use kvbus."""
    from kvbus.integrations.vllm import windows

    for step in (_add_to_vllm, windows.keep_off_by_default, _add_to_dynamo, _add_the_agent):
        try:
            step()
        except Exception as error:
            logging.getLogger("vllm.kvbus").warning("%s may not work here: %r", _NAME, error)


def _add_to_vllm() -> None:
    """Lets the connector be named without its module."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    with contextlib.suppress(ValueError):  # it has the name already
        KVConnectorFactory.register_connector(_NAME, __name__, _NAME)


def _add_to_dynamo() -> None:
    """Dynamo's worker refuses a connector that is not in its table. kvbus's requests are NIXL's."""
    if "dynamo.vllm" in sys.modules:
        from dynamo.vllm.kv_connector_protocols import KV_CONNECTOR_PROTOCOLS as protocols

        protocols.setdefault(_NAME, protocols["NixlConnector"])


def _add_the_agent() -> None:
    """vLLM's own endpoint plugins would need `VLLM_PLUGINS`. Only an API server has this module."""
    if builder := sys.modules.get("vllm.entrypoints.launchers.app"):
        _attach_with_plugins(builder)


@functools.cache
def _attach_with_plugins(builder: Any) -> None:
    from kvbus.integrations.vllm.windows import names_kvbus

    attach_plugins = builder.attach_endpoint_plugins

    @functools.wraps(attach_plugins)
    def attach_plugins_and_agent(app: Any, *args: Any, **kwargs: Any) -> None:
        attach_plugins(app, *args, **kwargs)
        transfer = getattr(getattr(app.state, "args", None), "kv_transfer_config", None)
        if transfer and names_kvbus(vars(transfer)):
            from kvbus.integrations.vllm.agent import front_end

            front_end.attach(app)

    builder.attach_endpoint_plugins = attach_plugins_and_agent


def __getattr__(name: str) -> Any:
    if name != _NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from kvbus.integrations.vllm import needs
    from kvbus.integrations.vllm.agent import needs as agent_needs

    needs.check()
    agent_needs.check()
    from kvbus.integrations.vllm.connector import KVBusConnector

    globals()[name] = KVBusConnector
    # `VLLM_PLUGINS` may have left the plugin out, and MultiConnector finds stats by name.
    register()
    return KVBusConnector
