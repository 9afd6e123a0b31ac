"""What the connector declares to vLLM, its plugin, and its rank across a sleep. No server runs."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorLogging
from vllm.v1.attention.backends.utils import resolve_kv_cache_layout

from kvbus.integrations.vllm import config, register
from tests.engines.vllm import models
from tests.engines.vllm.deployment import KVBUS
from tests.engines.vllm.engine import Shape

PROMPT = range(100, 170)


def transfer(**options):
    return KVTransferConfig(**KVBUS, kv_role="kv_producer", kv_connector_extra_config=options)


@pytest.mark.parametrize(
    ("options", "variables", "registers"),
    [
        ({}, {}, False),
        ({"host": "127.0.0.1"}, {"KVBUS_HOST": "auto"}, False),
        ({"host": "auto"}, {}, True),
        ({}, {"KVBUS_HOST": "10.0.0.7"}, True),
        ({"host": "auto", "transports": ["ipc", "tcp"]}, {}, False),
        ({"host": "auto"}, {"KVBUS_TRANSPORTS": "xgmi, shm tcp,"}, False),
        ({"transports": "ipc,nixl"}, {"KVBUS_TRANSPORTS": "tcp"}, True),
        ({}, {"KVBUS_TRANSPORTS": "a-third-partys"}, True),
    ],
)
def test_it_declares_whether_it_may_register_the_cache(monkeypatch, options, variables, registers):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert config.may_register_cache(transfer(**options)) == registers
    if hasattr(KVConnectorBase_V1, "kv_cache_access"):
        assert transfer(**options).registers_kv_cache_memory() == registers


@pytest.mark.parametrize(
    ("model", "supported", "chosen"),
    [
        ("gqa", ["LBNHC", "LBHNC"], "LBHNC"),
        ("gqa", ["LBNHC"], "LBNHC"),
        ("mla", ["LBNHC", "LBHNC"], "LBNHC"),
    ],
)
def test_it_asks_for_heads_first_where_there_are_heads(model, supported, chosen):
    vllm_config = models.vllm_config(Shape(model=model, layout=None), "kv_producer")
    assert resolve_kv_cache_layout(vllm_config, [supported]).name == chosen


def test_the_log_line_sums_an_interval_and_leaves_prometheus_its_payload():
    first = {"rooms": [["success", "ipc", 3 << 20, 0.001, 0.5], ["peer_lost", "ipc", 9, 0.1, 5]]}
    second = {"rooms": [["success", "ipc", 1 << 20, 0.003, 0.5]]}
    lines, logging = [], KVConnectorLogging(transfer())
    logging.observe(first)
    logging.observe(second)
    logging.log(lambda text, figures: lines.append(text % figures))
    assert lines == [
        "KV Transfer metrics: succeeded=2, failed=1, MiB=4.0, MiB/s on the wire=1000, "
        "median wire ms=2.0, longest wire ms=3.0"
    ]
    assert len(first["rooms"]) == 2


LOAD_PLUGINS = """
import json, os, signal, sys, threading
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.plugins import load_general_plugins

def state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    return handlers, dict(os.environ), threading.enumerate(), os.listdir("/proc/self/fd")

before = state()
load_general_plugins()
loaded = "kvbus.integrations.vllm.connector" in sys.modules
unchanged = state() == before
found = KVConnectorFactory.get_connector_class_by_name("KVBusConnector").__module__
print(json.dumps([unchanged, loaded, found, "vllm.v1.worker.gpu_worker" in sys.modules]))
"""


def test_the_plugin_names_the_connector_and_leaves_vllm_as_it_was():
    output = subprocess.check_output([sys.executable, "-c", LOAD_PLUGINS], text=True)
    assert json.loads(output.splitlines()[-1]) == [
        True,
        False,
        "kvbus.integrations.vllm.connector",
        False,
    ]


def test_the_plugin_makes_dynamo_accept_the_connector(monkeypatch):
    from dynamo.vllm import kv_connector_protocols as dynamo

    monkeypatch.delitem(dynamo.KV_CONNECTOR_PROTOCOLS, "KVBusConnector", raising=False)
    alone = SimpleNamespace(kv_transfer_config=transfer())
    children = [{"kv_connector": "KVBusConnector"}, {"kv_connector": "OffloadingConnector"}]
    multi = KVTransferConfig(
        kv_connector="MultiConnector",
        kv_role="kv_producer",
        kv_connector_extra_config={"connectors": children},
    )
    with pytest.raises(ValueError, match="Unsupported kv_connector='KVBusConnector'"):
        dynamo.make_kv_connector_protocol(alone)
    register()
    for vllm_config in (alone, SimpleNamespace(kv_transfer_config=multi)):
        protocol = dynamo.make_kv_connector_protocol(vllm_config)
        assert protocol.prefill_request_kv_transfer_params()["do_remote_decode"]


def connectors(*engines):
    return [worker.connector for engine in engines for worker in engine.workers]


@pytest.mark.parametrize("transport", ["shm", "nixl"])
def test_a_new_rank_serves_after_each_sleep(engines, transport):
    pair = engines(transports=[transport])
    assert pair.hand_off(PROMPT) == ("length", 1)
    for turn, engine in enumerate((pair.prefill, pair.decode), 1):
        (connector,) = connectors(engine)
        old = connector._worker.manager
        old.weights_version = "v2"
        for _ in range(2):  # vLLM may repeat either call
            connector.unregister_kv_caches()
        assert not old.health().alive
        for _ in range(2):
            connector.restore_kv_caches()
        assert connector._worker.manager.weights_version == "v2"
        connector._worker.manager.weights_version = None
        assert pair.hand_off([turn, *PROMPT]) == ("length", 1)


def test_a_sleep_that_goes_round_the_scheduler_fails_open_rooms_and_frees_their_blocks(engines):
    pair = engines()
    pair.ticket(PROMPT)
    (connector,) = connectors(pair.prefill)
    pair.run_until(lambda: connector._worker.manager.health().open_rooms, "the room to open")
    connector.unregister_kv_caches()
    pair.run_until(lambda: not pair.prefill.blocks_in_use, "free blocks")
    assert [room.outcome for room in connector.get_kv_connector_stats().rooms()] == ["closed"]
