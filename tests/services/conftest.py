import pytest

from tests.support.stand_ins import StandIns


@pytest.fixture
def start(fleet):
    """Starts a stand-in for an engine's server, given a name like "p0" and the engine."""
    with StandIns(fleet.options) as stand_ins:
        yield stand_ins
