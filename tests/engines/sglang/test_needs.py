"""A changed SGLang is refused in one sentence, and the list of what is checked stays whole."""

import ast
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import sglang
from sglang.srt.disaggregation import prefill
from sglang.srt.disaggregation.mooncake.conn import MooncakeKVSender
from sglang.srt.mem_cache import memory_pool
from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater

from kvbus import UsageError
from kvbus.integrations.drift import Passes
from kvbus.integrations.sglang import backend, needs, rooms, versions
from tests.engines.sglang.ranks import Request

PACKAGE = Path(needs.__file__).parent
SOURCES = {path.name: ast.parse(path.read_text()) for path in PACKAGE.glob("*.py")}


def refusal():
    with pytest.raises(UsageError) as raised:
        needs.check()
    sentence = str(raised.value)
    assert sentence.startswith(f"kvbus can't run in SGLang {sglang.__version__}, which lacks ")
    assert "\n" not in sentence
    return sentence


@pytest.fixture
def edit_prefill(monkeypatch, tmp_path):
    """Puts an edited copy of SGLang's prefill module in its place."""

    def edit(old, new):
        source = inspect.getsource(prefill)
        assert old in source
        (path := tmp_path / "prefill.py").write_text(source.replace(old, new))
        module = type(prefill)(prefill.__name__)
        module.__file__ = str(path)
        monkeypatch.setitem(sys.modules, prefill.__name__, module)
        exec(compile(path.read_text(), path, "exec"), vars(module))

    return edit


def test_a_renamed_wait_event_is_refused(edit_prefill):
    edit_prefill(versions.WAIT_EVENT, "_written")
    sentence = refusal()
    assert f"the use of {versions.WAIT_EVENT}" in sentence
    assert "a sender without the new attribute _written" in sentence


def test_a_new_call_of_the_sender_is_refused(edit_prefill):
    edit_prefill("disagg_kv_sender.clear()", "disagg_kv_sender.retire()")
    assert "a sender without the new attribute retire" in refusal()


def test_all_that_has_changed_is_named_at_once(monkeypatch):
    monkeypatch.setattr(MooncakeKVSender, "send", lambda self, kv_indices, layers=None: None)
    monkeypatch.delattr(memory_pool.MambaPool, "_iter_transfer_state_entries")
    monkeypatch.delattr(WeightUpdater, "update_weights_from_disk")
    monkeypatch.delattr(memory_pool, "MLATokenToKVPoolFP4")
    monkeypatch.setitem(sys.modules, "sglang.srt.lora.lora_registry", None)
    sentence = refusal()
    for part in (
        "send without the new parameter layers",
        "MambaPool._iter_transfer_state_entries",
        "update_weights_from_disk",
        "MLATokenToKVPoolFP4",
        "the module sglang.srt.lora.lora_registry",
    ):
        assert part in sentence


def launch(change):
    """Loads the plugins and picks the backend as a server does, in a changed SGLang."""
    code = f"""
from sglang.srt import plugins, server_args
from sglang.srt.disaggregation import utils
from sglang.srt.mem_cache import memory_pool
{change}
plugins.load_plugins()
utils.TransferBackend("kvbus")
"""
    command = [sys.executable, "-c", code, "--disaggregation-transfer-backend", "kvbus"]
    env = {**os.environ, "SGLANG_USE_CPU_ENGINE": "1"}
    ended = subprocess.run(command, capture_output=True, text=True, env=env, check=False)
    assert ended.returncode == 1
    return ended.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    "name", ["server_args.add_disagg_transfer_backend_choices", "memory_pool.DSATokenToKVPool"]
)
def test_the_refusal_ends_the_process_though_the_adapter_could_not_load(real_servers, name):
    lacking = name.rpartition(".")[2]
    assert re.search(
        f"kvbus can't run in SGLang .*, which lacks .*{lacking}", launch(f"del {name}")
    )


def test_the_doctor_runs_the_check_with_no_server(real_servers, nats):
    command = [sys.executable, "-m", "kvbus", "doctor", "--engine", "sglang", "--nats", nats.url]
    ended = subprocess.run(command, capture_output=True, text=True, check=False)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert f"{sglang.__version__} has all that the adapter" in " ".join(ended.stdout.split())


def listed():
    """Each "module:name" that the list vouches for."""
    for need in needs.NEEDS:
        module, _, path = getattr(need, "target", "").partition(":")
        yield f"{module}:{path.partition('.')[0]}"
        if not path:
            yield from (f"{module}:{name}" for name in getattr(need, "members", "").split())


def test_every_import_from_sglang_is_listed():
    imported = {
        f"{node.module}:{name.name}"
        for path in PACKAGE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("sglang")
        for name in node.names
    }
    assert len(imported) > 30
    assert imported - set(listed()) == set()


def test_every_attribute_of_sglangs_objects_that_the_adapter_uses_is_listed():
    """The adapter gives SGLang's objects these names."""
    theirs = """args cache compressed config disagg draft envs index lora memory metadata
        model_runner parallel queue req scheduler serving state states StateType target unified
        updater window KVClassType"""
    words = set(re.findall(r"\w+", repr(needs.NEEDS)))
    used = {
        node.attr
        for name, tree in SOURCES.items()
        if not name.startswith(("needs", "agent"))
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in theirs.split()
    }
    assert len(used) > 80
    assert used - words == {"__name__", "items", "value", "kvbus_receiver"}  # Python's, and ours


def test_the_adapter_takes_each_parameter_that_the_list_calls_known():
    ours = {"Sender": rooms.Sender, "Receiver": rooms.Receiver, "Manager": backend.Manager}
    checked = 0
    for need in needs.NEEDS:
        found = isinstance(need, Passes) and re.search(r"KV(\w+)\.(\w+)$", need.target)
        if found and found[1] in ours:
            taken = list(inspect.signature(getattr(ours[found[1]], found[2])).parameters)
            assert taken[1:] == [name for name in need.known.split() if name != "destination"]
            checked += 1
    assert checked > 10


def test_the_adapter_has_each_attribute_that_the_list_calls_served(lab):
    request = Request(lab.start("prefill"), lab.start("decode"))
    sender, receiver = request.handles
    lacking = {
        name
        for ours, names in (
            (sender, needs.SENDER),
            (receiver, needs.RECEIVER),
            (sender.kv_mgr, needs.MANAGER),
        )
        for name in names.split()
        if not hasattr(ours, name)
    }
    assert lacking == ({"get_max_transfer_tokens"} if versions.SINCE_1_0 else set())  # 1.0 has none


@pytest.mark.parametrize(
    ("version", "tested"),
    [("0.5.22", False), ("0.5.23", True), ("1.0.1.post1+rocm", True), ("1.0.2.dev3", False)],
)
def test_which_versions_count_as_tested(version, tested):
    assert versions.is_tested(version) is tested
