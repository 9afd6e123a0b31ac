"""The check of vLLM's names: it passes, it refuses what has drifted, and its list is complete."""

import ast
import importlib
import inspect
import logging
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import vllm
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.v1.metrics import cache_hit_source
from vllm.v1.request import Request

import kvbus.integrations.vllm as adapter
from kvbus import UsageError
from kvbus.integrations.vllm import needs, needs_caches, needs_reuse
from tests.engines.servers import ends_of

Base = base.KVConnectorBase_V1
SOURCES = [ast.parse(path.read_text()) for path in Path(adapter.__file__).parent.glob("*.py")]
NODES = [node for tree in SOURCES for node in ast.walk(tree)]


def refusal():
    with pytest.raises(UsageError) as caught:
        needs.check()
    sentence = str(caught.value)
    assert sentence.startswith(f"kvbus can't run in vLLM {vllm.__version__}, which lacks ")
    assert "\n" not in sentence
    return sentence


def test_the_range_is_the_one_that_the_suites_run():
    assert ends_of("vllm") == [f"vllm-{needs.OLDEST}", f"vllm-{needs.NEWEST}"]


@pytest.mark.parametrize(
    ("version", "warns"),
    [("0.32.0", False), ("0.32.1+cu130", False), ("0.31.0", True), ("0.1.dev7", True)],
)
def test_a_version_outside_the_range_gets_a_warning(monkeypatch, log, version, warns):
    monkeypatch.setattr(vllm, "__version__", version)
    needs.check()
    warnings = [r.getMessage() for r in log.records if r.levelno == logging.WARNING]
    assert any(f"0.32.0 to 0.36.0, and this is {version}" in text for text in warnings) == warns


def test_a_newer_version_gets_a_warning(monkeypatch, log):
    monkeypatch.setattr(needs, "NEWEST", "0.31.9")
    needs.check()
    assert f"and this is {vllm.__version__}" in log.text


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (Base, "on_new_request"),
        (Base, "has_pending_push_work"),
        (base, "KVConnectorTransferResults"),
        (base, "SupportsHMA"),
        (cache_hit_source, "CacheHitSource"),
    ],
)
def test_a_name_that_has_gone_is_refused(monkeypatch, owner, name):
    monkeypatch.delattr(owner, name)
    assert name in refusal()


def test_a_renamed_field_is_refused(monkeypatch):
    source = inspect.getsource(Request).replace("self.cache_salt", "self.prefix_salt")
    module = sys.modules[Request.__module__]
    scope = dict(vars(module))
    exec(source, scope)
    monkeypatch.setattr(module, "Request", scope["Request"])
    assert "lacks Request.cache_salt;" in refusal()


def test_a_new_parameter_is_refused(monkeypatch):
    def changed(self, request, blocks, num_external_tokens, skipped_blocks=()): ...

    monkeypatch.setattr(Base, "update_state_after_alloc", changed)
    assert "update_state_after_alloc without the new parameter skipped_blocks" in refusal()


def test_a_new_abstract_method_is_refused(monkeypatch):
    monkeypatch.setattr(Base, "__abstractmethods__", Base.__abstractmethods__ | {"fence"})
    assert "the new connector method fence" in refusal()


def test_a_hook_that_vllm_no_longer_calls_is_refused(monkeypatch, tmp_path):
    spec = importlib.import_module("vllm.v1.core.sched.scheduler").__spec__
    renamed = Path(spec.origin).read_text().replace(".on_new_request(", ".on_request_added(")
    (tmp_path / "scheduler.py").write_text(renamed)
    monkeypatch.setattr(spec, "origin", str(tmp_path / "scheduler.py"))
    assert "lacks a use of on_new_request in vllm.v1.core.sched.scheduler;" in refusal()


def test_a_method_of_the_worker_that_has_gone_is_refused(monkeypatch, tmp_path):
    spec = importlib.import_module("vllm.v1.worker.gpu_worker").__spec__
    renamed = Path(spec.origin).read_text().replace("def reload_weights(", "def reload(")
    (tmp_path / "worker.py").write_text(renamed)
    monkeypatch.setattr(spec, "origin", str(tmp_path / "worker.py"))
    assert "lacks Worker.reload_weights;" in refusal()


def test_a_later_version_must_still_say_when_it_unmaps_the_cache(monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.34.0")
    monkeypatch.delattr(Base, "unregister_kv_caches", raising=False)
    assert "unregister_kv_caches" in refusal()


def test_a_vllm_that_has_none_of_it_starts_with_the_plugin_and_refuses_the_connector(tmp_path):
    (tmp_path / "vllm.py").write_text("__version__ = '9.0.0'")
    program = (
        "import kvbus.integrations.vllm as a; a.register(); print('started'); a.KVBusConnector"
    )
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    ran = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)
    assert ran.stdout == "started\n"
    assert "UsageError: kvbus can't run in vLLM 9.0.0, which lacks" in ran.stderr.splitlines()[-1]


def listed():
    """Each (module, name) and each member name that a need of either end of the range has."""
    names, members = set(), set()
    by_release = *needs_caches._WITH_MANAGER_CONFIGS, *needs_caches._WITHOUT_THEM
    for need in (*needs.needs_of(needs.NEWEST), *by_release, *needs_reuse.NEEDS):
        module, _, path = getattr(need, "target", "").partition(":")
        own = getattr(need, "members", "").split()
        names |= {(module, name) for name in ([path.split(".")[0]] if path else own)}
        names.add(tuple(module.rsplit(".", 1)))
        members |= {*own, *path.split(".")}
    return names, members


def test_each_name_that_the_adapter_imports_is_listed():
    imported = {
        (node.module, alias.name)
        for node in NODES
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "vllm"
        for alias in node.names
    }
    assert ("vllm.v1.request", "Request") in imported
    assert not (unlisted := imported - listed()[0]), unlisted


def test_each_field_that_the_adapter_reads_of_a_request_or_a_config_is_listed():
    read = {
        node.attr
        for node in NODES
        if isinstance(node, ast.Attribute)
        and re.fullmatch(r"request|.*\.[a-z_]+_config", ast.unparse(node.value))
        and not ast.unparse(node.value).endswith(
            ("extra_config", "hf_config", "hf_text_config", "manager_config")
        )
    }
    assert {"cache_salt", "engine_id"} <= read
    assert not (unlisted := read - listed()[1]), unlisted


def test_each_method_of_the_connector_is_listed_with_its_parameters():
    connector = adapter.KVBusConnector
    own = {name for name in vars(connector) if not name.startswith("_")} - {*needs.EMPTY_HOOKS}
    methods = {name: getattr(connector, name) for name in own}
    assert {hook.name: hook.parameters for hook in needs.HOOKS} == {
        name: None
        if isinstance(method, property)
        else " ".join(p for p in inspect.signature(method).parameters if p != "self")
        for name, method in methods.items()
    }
