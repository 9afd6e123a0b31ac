import socket

import pytest

from kvbus.tools.local.nats_server import NatsServer
from tests.engines.servers import NATS_SERVER, Server


def pytest_addoption(parser):
    parser.addoption("--short", action="store_true", help="start servers for one case only")


def pytest_configure():
    if [name for _, name in socket.if_nameindex() if name != "lo" and _has_routes(name)]:
        raise pytest.UsageError("engines reach out to the network; use tests/engines/run")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--short"):
        long = [
            item
            for item in items
            if "real_servers" in item.fixturenames and not item.get_closest_marker("short")
        ]
        config.hook.pytest_deselected(items=long)
        items[:] = [item for item in items if item not in long]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped:
        report.outcome = "failed"
    if report.failed:
        report.sections += [(str(s.log_path), s.log_tail()) for s in Server.started[-4:]]
    return report


@pytest.fixture(scope="session")
def nats():
    with NatsServer(NATS_SERVER) as server:
        yield server


@pytest.fixture(scope="session")
def real_servers():
    """Asked for by each fixture or test that starts an engine, so that --short can tell."""


def _has_routes(interface):
    with open("/proc/net/route") as routes:
        return any(line.split()[0] == interface for line in routes)
