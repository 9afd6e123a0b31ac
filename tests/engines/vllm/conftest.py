import contextlib
import logging

import pytest

from tests.engines.servers import running
from tests.engines.vllm.deployment import NO_WORKER_PROCESS, Vllm, VllmPair, with_kvbus

ROLES = ("kv_producer", "kv_consumer")


@pytest.fixture(scope="session")
def pair(real_servers, nats):
    prefill = with_kvbus(
        "prefill", "kv_producer", nats, "--enable-scale-out", env=NO_WORKER_PROCESS
    )
    # This one is found through the plugin alone.
    by_name = {"env": NO_WORKER_PROCESS, "kv_connector_module_path": None}
    decode = with_kvbus("decode", "kv_consumer", nats, "--enable-scale-out", **by_name)
    with running(prefill, decode):
        yield VllmPair(prefill, decode)


@pytest.fixture(scope="session")
def single(real_servers):
    server = Vllm("single", env=NO_WORKER_PROCESS)
    with running(server):
        yield server


@pytest.fixture
def zeroed_pair(pair, nats):
    prefill = with_kvbus(
        "zeroing",
        "kv_producer",
        nats,
        env=NO_WORKER_PROCESS,
        kv_connector="ZeroingConnector",
        kv_connector_module_path="tests.engines.vllm.zeroing",
    )
    with running(prefill):
        yield VllmPair(prefill, pair.decode)


@pytest.fixture
def engines(nats):
    """Starts a pair of engines in this process. `options` are kvbus's, for both."""
    from tests.engines.vllm.engine import Engine, EnginePair, Shape

    def start_one(kv_role, shape, options, **transfer):
        extra = {"nats": nats.url, "drain_timeout": 0, **options}
        engine = Engine(kv_role, shape or Shape(), kv_connector_extra_config=extra, **transfer)
        stack.callback(engine.close)
        return engine

    def start(prefill=None, decode=None, policy="fail", roles=ROLES, **options):
        return EnginePair(
            start_one(roles[0], prefill, options),
            start_one(roles[1], decode, options, kv_load_failure_policy=policy),
        )

    with contextlib.ExitStack() as stack:
        yield start


@pytest.fixture
def log(caplog):
    """vLLM's logger does not pass records on to the root, where pytest listens."""
    logger = logging.getLogger("vllm.kvbus")
    logger.addHandler(caplog.handler)
    caplog.set_level(logging.INFO, logger.name)
    yield caplog
    logger.removeHandler(caplog.handler)
