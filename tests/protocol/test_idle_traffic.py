"""What the production nodes put on the bus as the cluster grows, counted in the simulator."""

import pytest
from msgspec.structs import replace

from benchmarks.growth import census
from kvbus.protocol.node import Node

FEW = census.FEWEST_RANKS
MOST_GROWTH = 1.5


def idle_growth(ranks):
    few, many = census.idle_mesh(FEW), census.idle_mesh(ranks)
    for mesh in (few, many):  # so that the quiet does not come from pairings that have ended
        assert mesh.pairings == (mesh.ranks // 2) ** 2
    return many.most / few.most


@pytest.mark.parametrize("ranks", [3 * FEW, pytest.param(8 * FEW, marks=pytest.mark.long)])
def test_an_idle_ranks_traffic_does_not_grow_with_a_full_mesh(ranks):
    assert idle_growth(ranks) <= MOST_GROWTH


def test_it_grows_among_ranks_that_list_no_features(monkeypatch):
    registration = Node.registration
    monkeypatch.setattr(Node, "registration", lambda self: replace(registration(self), features=()))
    assert idle_growth(2 * FEW) > MOST_GROWTH


def test_messages_for_each_room_and_rank_do_not_grow_with_the_cluster():
    few, many = census.take(FEW), census.take(10 * FEW)
    assert many.pairings == 10 * few.pairings
    assert few.for_a_lone_room > few.for_each_room >= 2 * census.TP  # each pair talks both ways
    assert few.each_second_in_use > 0
    assert many.for_each_room == pytest.approx(few.for_each_room, rel=0.1)
    assert many.for_a_lone_room == pytest.approx(few.for_a_lone_room, rel=0.1)
    assert many.each_second_in_use == pytest.approx(few.each_second_in_use, rel=0.1)
    assert many.each_second_for_a_rank == pytest.approx(few.each_second_for_a_rank, rel=0.1)
