"""The real NIXL library, over verbs in the guest or over TCP."""

import contextlib
import os
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest

from kvbus.errors import KVBusError
from kvbus.transport.engines.engine import Region
from kvbus.transport.engines.nixl import NixlEngine, NixlTransport
from tests.rdma import cases
from tests.support.fleet import begin, hand_off


class TestConformance(cases.Conformance):
    transport = NixlTransport


class TestDeviceStaging(cases.DeviceStaging):
    name = "nixl"


class TestHandOff(cases.HandOff):
    name = "nixl"


def test_a_nic_that_is_absent_is_an_error():
    with pytest.raises(KVBusError, match="rdma_devices has absent0"):
        cases.Memory(NixlEngine, True, rdma_devices=("absent0",))


def test_npu_memory_is_refused():
    with pytest.raises(KVBusError, match="not npu:1"):
        NixlEngine(cases.context(), [Region(4096, 4096, "npu:1")])


def test_memory_that_is_not_on_the_gpu_that_it_names_is_an_error():
    array = np.zeros(4096, np.uint8)
    with pytest.raises(KVBusError, match="could not register 4096 bytes of GPU memory"):
        NixlEngine(cases.context(), [Region(array.ctypes.data, array.size, "cuda:0")])


if not cases.VERBS:

    @pytest.mark.parametrize(
        ("backend", "words"),
        [
            ("pigeon", "nixl_backend is 'pigeon', and this NIXL has .*LIBFABRIC, .*UCX"),
            ("libfabric", "could not start its LIBFABRIC backend: .* may be missing"),
            ("Posix", "could not reach peers over its POSIX backend"),
        ],
    )
    def test_a_backend_that_cannot_serve_is_an_error_at_start(backend, words):
        with pytest.raises(KVBusError, match=words):
            cases.Memory(NixlEngine, True, nixl_backend=backend)

    def test_a_ucx_descriptor_is_nixls_bare_metadata():
        end = cases.Memory(NixlEngine, False, nixl_backend="ucx")
        with contextlib.closing(end.engine):
            assert end.descriptor == end.engine.agent.getLocalMD()

    def test_another_backend_carries_rooms_and_does_not_pair_with_ucx(fleet, tmp_path):
        """No other plugin loads without a GPU, so this is UCX's under a second name."""
        packages = Path(NixlEngine.load().__file__).parents[1]
        (plugin,) = packages.glob(".nixl*/plugins/libplugin_UCX.so")
        for name in ("UCX", "Other"):
            (tmp_path / f"libplugin_{name}.so").symlink_to(plugin)
        needs = f"{os.environ['LD_LIBRARY_PATH']}:{plugin.parents[1]}:{packages}/nixl_cu12.libs"

        def start(role, name, backend):
            remote = fleet.remote(
                ("env", f"NIXL_PLUGIN_DIR={tmp_path}", f"LD_LIBRARY_PATH={needs}")
            )
            options = cases.options("nixl", nixl_backend=backend)
            return fleet.start(role, name, on=remote, **options)

        prefill, decode = start("prefill", "p0", "other"), start("decode", "d0", "OTHER")
        sent, received = hand_off(prefill, decode)
        assert {result["transport"] for result in sent + received} == {"nixl"}
        decode = start("decode", "d1", "UCX")
        (result,) = decode.wait(begin(prefill, decode))
        assert result["state"] == "Failed"
        assert "nixl_backend is 'OTHER' on prefill, 'UCX' on decode" in str(result)

    def test_amds_package_comes_first(monkeypatch):
        package = ModuleType("nixl_rocm")
        package.nixl_agent = type("nixl_agent", (), {"__module__": "nixl_rocm"})
        package.nixlBind = object()
        monkeypatch.setitem(sys.modules, "nixl_rocm", package)
        assert NixlEngine.load() is package.nixlBind

    @pytest.mark.parametrize("own", [None, "inf"])
    def test_ucxs_cache_is_bounded_unless_the_user_says_otherwise(monkeypatch, own):
        monkeypatch.delenv("UCX_RCACHE_MAX_UNRELEASED", raising=False)
        if own:
            monkeypatch.setenv("UCX_RCACHE_MAX_UNRELEASED", own)
        NixlEngine.load()
        assert os.environ["UCX_RCACHE_MAX_UNRELEASED"] == (own or "1024")

    class TestAdapter(cases.Adapter):
        engine = NixlEngine

    class TestFaults(cases.Faults):
        name = "nixl"
