import pytest

pytest.register_assert_rewrite("tests.deploy.suite.stack")

from kvbus import control  # noqa: E402
from tests.deploy.suite.stack import Stack, endpoint  # noqa: E402


@pytest.fixture(scope="session")
def stack():
    with control.Client(nats=endpoint("NATS")) as operator:
        yield Stack(operator)
