"""poll_and_all_reduce, with each decode rank in a process of its own."""

import pytest

import kvbus
from tests.support.fleet import Remote, grid
from tests.support.host import until

pytestmark = pytest.mark.xdist_group("group")


def together(ranks, method, *args_by_rank):
    for rank, args in zip(ranks, args_by_rank, strict=True):
        rank.child.begin(method, *args)
    return [rank.child.result(120) for rank in ranks]


def agree(ranks, *rooms):
    first, second = together(ranks, "agree", [rooms], [rooms])
    assert first == second
    return first


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    remotes = [Remote(kind="tests.support.group:GroupHost") for _ in range(2)]
    store = str(tmp_path_factory.mktemp("gloo") / "store")
    for remote in remotes:
        remote.close()
    together(remotes, "join", [0, 2, store], [1, 2, store])
    yield remotes
    for remote in remotes:
        remote.child.stop()


@pytest.fixture
def start(fleet, ranks):
    def start(**options):
        for rank, shape in zip(ranks, grid(tp=2), strict=True):
            fleet.start("decode", "d0", [shape], on=rank, **options)
            rank.open(1, "p0")
        prefills = [fleet.start("prefill", "p0", [shape], **options) for shape in grid(tp=2)]
        for prefill in prefills:
            prefill.open(1)
            fleet.callback(prefill.hold_writes, False)
        return prefills

    yield start
    for rank in ranks:
        rank.close()


def test_the_group_is_as_far_as_its_slowest_rank(start, ranks):
    prefills = start()
    ranks[0].init(1, 8)
    prefills[0].send(1, 8)
    ranks[0].reach(1, "Success")
    ranks[1].reach(1, "WaitingForInput")
    assert agree(ranks, 1) == [["WaitingForInput", False]]
    ranks[1].init(1, 8)
    prefills[1].send(1, 8)
    until(lambda: agree(ranks, 1) == [["Success", False]])
    assert agree(ranks) == []


def test_the_group_fails_only_when_every_rank_is_fenced(start, ranks):
    prefills = start(transports=["direct"])
    for rank in ranks:
        rank.init(1, 8)
        rank.reach(1, "Transferring")
    prefills[1].hold_writes(True)
    prefills[1].send(1, 8)
    prefills[1].await_held_write()
    prefills[0].abort(1, "its GPU fell over")
    ranks[0].reach(1, "Failed")
    for _ in range(3):
        assert agree(ranks, 1) == [["Transferring", True]]
    assert "its GPU fell over" in ranks[1].outcomes(1)[0]["error"]
    prefills[1].reach(1, "Failed")
    prefills[1].hold_writes(False)
    until(lambda: agree(ranks, 1) == [["Failed", False]])


def test_a_rank_that_had_succeeded_learns_why_the_group_failed(start, ranks):
    prefills = start()
    ranks[0].init(1, 8)
    prefills[0].send(1, 8)
    ranks[0].reach(1, "Success")
    ranks[1].abort(1, "too late")
    until(lambda: agree(ranks, 1) == [["Failed", False]])
    assert "too late" in ranks[0].outcomes(1)[0]["error"]


def test_ranks_that_pass_different_rooms_are_told(start, ranks):
    start()
    ranks[1].open(2, "p0")
    for rank, room in zip(ranks, (1, 2), strict=True):
        rank.child.begin("agree", [room])
    for rank in ranks:
        with pytest.raises(kvbus.KVBusError, match="same rooms in the same order"):
            rank.child.result(120)
