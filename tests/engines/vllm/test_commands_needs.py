"""The check of the names that the agent relies on, and the plugin in a server without kvbus."""

import ast
import re
import types
from pathlib import Path

import pytest
from fastapi import FastAPI
from vllm.config import KVTransferConfig
from vllm.entrypoints.launchers import app as builder
from vllm.v1.core import kv_cache_utils
from vllm.v1.engine.core import EngineCore, EngineCoreProc

import kvbus.integrations.vllm as adapter
from kvbus import UsageError
from kvbus.integrations.vllm import needs, needs_caches, needs_reuse
from kvbus.integrations.vllm.agent import needs as agent_needs

FILES = Path(agent_needs.__file__).parent.glob("*.py")
NODES = [node for file in FILES for node in ast.walk(ast.parse(file.read_text()))]
# The names under which the agent holds vLLM's objects.
VLLMS = r"""(?x) (self\._)?(core|scheduler|engine|worker) | EngineCore | RequestStatus | request
    | parallel | pool | manager | .*\.([a-z]+_config|model_executor|scheduler|profiler)"""


def listed():
    """Every word in the connector's lists and the agent's."""
    lists = *needs.needs_of(needs.NEWEST), *needs_caches.NEEDS, *agent_needs.NEEDS
    lists += (*needs_reuse.NEEDS,)
    return set(re.findall(r"\w+", " ".join(str(vars(need)).replace("\\n", " ") for need in lists)))


def test_each_name_that_the_agent_imports_or_reads_of_vllms_objects_is_listed():
    used = set()
    for node in NODES:
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "vllm":
            used |= {alias.name for alias in node.names}
        elif isinstance(node, ast.Attribute) and re.fullmatch(VLLMS, ast.unparse(node.value)):
            used.add(node.attr)
    assert {"LinearBase", "step_fn", "sleeping_tags", "wake_up"} <= used
    assert not (unlisted := used - listed() - {"_kvbus_commands"}), unlisted


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (EngineCore, "set_weight_version"),
        (EngineCoreProc, "_send_finish_outputs_to_client"),
        (kv_cache_utils, "_gen_lora_extra_hash_keys"),
        (builder, "build_app"),
    ],
)
def test_the_connector_is_refused_if_a_name_has_gone(monkeypatch, owner, name):
    assert adapter.KVBusConnector
    monkeypatch.delattr(adapter, "KVBusConnector")  # so that the next use checks again
    monkeypatch.delattr(owner, name)
    with pytest.raises(UsageError, match=f"which lacks .*{name}"):
        assert adapter.KVBusConnector


@pytest.mark.parametrize("connector", [None, "NixlConnector", "MultiConnector", "KVBusConnector"])
def test_only_a_server_with_the_connector_gets_the_agent(connector):
    adapter.register()
    app = FastAPI()
    transfer = connector and KVTransferConfig(kv_connector=connector, kv_role="kv_producer")
    app.state.args = types.SimpleNamespace(kv_transfer_config=transfer)
    before = app.router.lifespan_context, []
    builder.attach_endpoint_plugins(app, ("generate",))
    untouched = (app.router.lifespan_context, app.user_middleware) == before
    assert untouched == (connector != "KVBusConnector")
