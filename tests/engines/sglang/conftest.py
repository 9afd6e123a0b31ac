import logging
from pathlib import Path

import pytest

from kvbus import control
from tests.engines.servers import running
from tests.engines.sglang.commanding import Operator
from tests.engines.sglang.servers import Pair, Site


@pytest.fixture(scope="session")
def site(nats, real_servers):
    return Site(nats.url, forks=False)


@pytest.fixture(scope="session")
def pair(site):
    """A running pair: `pair.prefill.url`, `pair.decode.url` and `pair.bootstrap_port`."""
    decode = site.decode(flags="--disaggregation-decode-enable-radix-cache")
    pair = Pair(site, site.prefill(), decode)
    with running(pair.prefill, pair.decode):
        yield pair


@pytest.fixture(scope="module")
def operator(nats):
    with control.Client(nats=nats.url) as client:
        yield Operator(client)


@pytest.fixture
def zeroed_pair(pair):
    with pair.site.switched_on("zero"):
        yield pair


@pytest.fixture(scope="session")
def single(real_servers, nats):
    server = Site(nats.url).single("single")
    with running(server):
        yield server


@pytest.fixture
def lab(nats, tmp_path, monkeypatch, caplog):
    from tests.engines.sglang.ranks import Lab  # importing SGLang takes seconds

    # SGLang replaces the root logger's handlers, and pytest's with them.
    monkeypatch.setattr(logging.getLogger("kvbus"), "handlers", [caplog.handler])
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "support" / "plugins")
    monkeypatch.setenv("SGLANG_USE_CPU_ENGINE", "1")
    monkeypatch.setenv("KVBUS_NATS", nats.url)
    with Lab(tmp_path) as lab:
        yield lab
