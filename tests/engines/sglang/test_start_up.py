"""The plugin, and what SGLang's flags and variables do at start-up."""

import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest
import sglang
from sglang.srt.disaggregation import utils
from sglang.srt.runtime_context import get_parallel

from kvbus import BusError, UsageError
from kvbus.integrations.sglang import versions
from tests.engines.servers import free_port
from tests.engines.sglang import caches
from tests.engines.sglang.ranks import KVBUS, Rank, Side


def settings(lab, flags="", **shape):
    return [rank.manager.bus.settings for rank in lab.start("prefill", Side(flags=flags, **shape))]


def test_other_backends_are_as_they_were():
    names = [backend.value for backend in utils.TransferBackend]
    assert names == ["mooncake", "mori", "nixl", "ascend", "fake"]
    with pytest.raises(ValueError, match="'kvbs' is not a valid TransferBackend"):
        utils.TransferBackend("kvbs")
    mooncake = utils.TransferBackend.MOONCAKE
    assert utils.get_kv_class(mooncake, utils.KVClassType.MANAGER).__name__ == "MooncakeKVManager"
    assert utils.get_kv_class(mooncake, utils.KVClassType.KVARGS).__name__ == "KVArgs"


def test_loading_the_entry_point_imports_nothing_that_sglang_sets_up():
    code = "import sys, kvbus.integrations.sglang; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "prometheus_client", "kvbus.integrations.sglang.backend"} & {*modules}


@pytest.mark.parametrize(
    ("variable", "value", "option", "expected"),
    [
        ("SGLANG_MORI_QP_PER_TRANSFER", "3", "mori_qp_per_transfer", 3),
        ("SGLANG_MORI_POST_BATCH_SIZE", "64", "mori_post_batch_size", 64),
        ("SGLANG_MORI_NUM_WORKERS", "5", "mori_workers", 5),
        ("SGLANG_DISAGGREGATION_HEARTBEAT_INTERVAL", "4", "peer_timeout", 8),
        ("SGLANG_DISAGGREGATION_HEARTBEAT_MAX_FAILURE", "3", "peer_timeout", 15),
        ("SGLANG_HOST_IP", "127.0.0.2", "host", "127.0.0.2"),
    ],
)
def test_a_variable_becomes_an_option(lab, monkeypatch, variable, value, option, expected):
    monkeypatch.setenv(variable, value)
    assert settings(lab)[0][option] == expected


def test_a_kvbus_variable_wins_over_sglangs(lab, monkeypatch):
    monkeypatch.setenv("SGLANG_DISAGGREGATION_WAITING_TIMEOUT", "7")
    monkeypatch.setenv("KVBUS_WAITING_TIMEOUT", "9")
    assert settings(lab)[0]["waiting_timeout"] == 9


@pytest.mark.parametrize(
    ("flag", "nics"),
    [("a,b", [("a", "b"), ("a", "b")]), ('{"0":"a","1":"b,c"}', [("a",), ("b", "c")])],
)
def test_the_ib_device_flag_picks_each_gpus_nics(lab, flag, nics):
    ranks = settings(lab, f"--disaggregation-ib-device {flag}", tp=2)
    assert [rank["rdma_devices"][None] for rank in ranks] == nics


def test_kvbus_listens_beyond_loopback_only_if_sglang_does(lab, monkeypatch):
    monkeypatch.delenv("SGLANG_HOST_IP")
    assert settings(lab)[0]["host"] == "127.0.0.1"
    (rank,) = lab.start("prefill", Side(flags="--host 0.0.0.0"))
    assert rank.manager.bus.settings["host"] == "auto"
    assert rank.manager.bus.name.startswith(f"{socket.gethostname()}:")


def test_a_node_that_serves_no_http_listens_beyond_loopback_under_the_firsts_name(lab, monkeypatch):
    monkeypatch.delenv("SGLANG_HOST_IP")
    side = Side(tp=2, flags="--nnodes 2 --node-rank 1 --dist-init-addr 127.0.0.1:1")
    server_args = lab.server_args("prefill", side)
    world = SimpleNamespace(broadcast_object=lambda own, src: ("first:8998", 30000))
    with lab.context(server_args, world_rank=1), get_parallel().override(world_group=world):
        rank = lab.adopt(Rank(server_args, side, pp=0, tp=1, dp=0))
    assert (rank.manager.bus.settings["host"], rank.manager.bus.name) == ("auto", "first:8998")
    assert rank.manager.first_token.read_port(0) == 30000


def test_sglangs_pp_loop_can_ask_whether_mla_lies_beside_state(lab):
    for cache, expected in ((caches.kimi, True), (caches.mla, False)):
        assert lab.start("prefill", Side(cache))[0].manager.is_hybrid_mla_backend is expected


@pytest.mark.parametrize("setting", versions.SHARDING)
def test_kv_that_is_sharded_over_ranks_is_refused_by_name(lab, setting):
    """SGLang takes these flags only on a GPU, hence the override."""
    with (
        lab.context(lab.server_args("prefill", Side())),
        get_parallel().override(**{setting: True}),
        pytest.raises(UsageError, match=f"sharded over ranks .--{setting.replace('_', '-')}"),
    ):
        utils.get_kv_class(KVBUS, utils.KVClassType.KVARGS)()


@pytest.mark.parametrize(
    ("role", "side", "name"),
    [
        ("prefill", Side(tp=2, flags="--dcp-size 2"), "sharded by token .--dcp-size"),
        ("prefill", Side(flags="--enable-pd-role-switch"), "role switching with a prefix cache"),
        ("decode", Side(flags="--disaggregation-decode-host-receive-threshold .5"), "host dest"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unsupported_flag_is_refused_by_name(lab, role, side, name):
    with pytest.raises(UsageError, match=f"kvbus does not support .*{name}"):
        lab.start(role, side)


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_the_memory_saver_is_refused_only_with_an_rdma_engine(lab, monkeypatch, role):
    lab.start(role, Side(flags="--enable-memory-saver"))
    monkeypatch.setenv("KVBUS_TRANSPORTS", "direct")
    with pytest.raises(UsageError, match="--enable-memory-saver with an RDMA engine"):
        lab.start(role, Side(flags="--enable-memory-saver"))


def test_mooncakes_memory_pools_are_refused_by_name(lab, monkeypatch):
    monkeypatch.setenv("SGLANG_MOONCAKE_CUSTOM_MEM_POOL", "other")
    with pytest.raises(UsageError, match="SGLANG_MOONCAKE_CUSTOM_MEM_POOL"):
        lab.start("prefill")


def test_sglang_itself_refuses_its_staging_buffer(lab, monkeypatch):
    monkeypatch.setenv("SGLANG_DISAGG_STAGING_BUFFER", "1")
    with pytest.raises(ValueError, match=r"SGLANG_DISAGG_STAGING_BUFFER requires .* 'kvbus'"):
        lab.start("prefill")


def test_an_untested_version_and_an_idle_variable_are_warned_of(lab, monkeypatch, caplog):
    lab.start("prefill")
    assert "kvbus was tested" not in caplog.text
    monkeypatch.setattr(sglang, "__version__", "9.9")
    monkeypatch.setenv("SGLANG_MORI_TRANSFER_SHARDS", "2")
    lab.start("prefill")
    assert "kvbus was tested with SGLang 0.5.23 to 1.0.1, and this is 9.9" in caplog.text
    assert "SGLANG_MORI_TRANSFER_SHARDS has no effect on kvbus" in caplog.text


def test_a_missing_nats_server_stops_the_start(lab, monkeypatch):
    port = free_port()
    monkeypatch.setenv("KVBUS_NATS", f"nats://127.0.0.1:{port}")
    with pytest.raises(BusError, match=str(port)):
        lab.start("prefill")
