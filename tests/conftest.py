import contextlib
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import hypothesis
import pytest

from kvbus.tools.local import nats_binary
from kvbus.tools.local.nats_server import NatsServer
from tests.support.fleet import Fleet, Remote
from tests.support.served import Site
from tests.support.valve import Valve

sys.path.append(str(Path(__file__).parent / "support" / "plugins"))

for name in [name for name in os.environ if name.startswith("KVBUS_")]:
    if name != nats_binary.SETTING:
        del os.environ[name]

# Triton reads this as it is imported, and torch may import it. `make test-gpu` names a real GPU.
if os.environ.get("TEST_DEVICE", "cpu").startswith("cuda"):
    os.environ.pop("TRITON_INTERPRET", None)
else:
    os.environ["TRITON_INTERPRET"] = "1"

hypothesis.settings.register_profile(
    "kvbus",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("kvbus")


@pytest.fixture(scope="session")
def server_binary():
    return nats_binary.find(print)


@pytest.fixture(scope="session")
def nats(server_binary):
    with NatsServer(server_binary) as server:
        yield server


@pytest.fixture
def fleet(nats):
    with Fleet(nats.url) as fleet:
        yield fleet


@pytest.fixture
def own_nats(server_binary):
    """A server that the test may stop, freeze or restart."""
    with NatsServer(server_binary) as server:
        yield server


@pytest.fixture(scope="module")
def two_processes():
    remotes = Remote(), Remote()
    yield remotes
    for remote in remotes:
        remote.child.stop()


@pytest.fixture
def across(fleet, two_processes):
    """Starts "p0" in one child process and "d0" in another."""

    def start(prefill=None, decode=None, **options):
        here, there = two_processes
        return (
            fleet.start("prefill", "p0", prefill, on=here, **options),
            fleet.start("decode", "d0", decode, on=there, **options),
        )

    yield start
    for remote in two_processes:
        remote.close()
        remote.collect_garbage()  # or the next test would see these pools go


@pytest.fixture(params=["shm", "tcp"])
def transport(request):
    return request.param


@pytest.fixture
def valve():
    with contextlib.closing(Valve()) as valve:
        yield valve


@pytest.fixture
def site(nats, fleet):
    """In the same cluster as `fleet`'s ranks."""
    with Site(nats.url, fleet.options["cluster"]) as site:
        yield site


@pytest.fixture
def operator(site):
    return site.control


@pytest.fixture
def threads():
    pool = ThreadPoolExecutor(32)
    yield pool
    pool.shutdown(wait=False, cancel_futures=True)
