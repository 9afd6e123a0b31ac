from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.served import Site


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
