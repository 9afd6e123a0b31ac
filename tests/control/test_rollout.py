"""The order of a rolling update, over every small fleet."""

import itertools

import pytest

from kvbus.control import rollout
from kvbus.control.census import Target


def fleet(prefills, decodes):
    """Each instance is given as its weights version."""
    return [
        rollout.State(Target(role, f"{role}{number}"), version, serving=True)
        for role, versions in (("prefill", prefills), ("decode", decodes))
        for number, version in enumerate(versions)
    ]


def versions(states, role):
    return {state.version for state in states if state.target.role == role}


@pytest.mark.parametrize(("prefills", "decodes"), list(itertools.product(range(2, 6), repeat=2)))
def test_a_pair_always_serves_also_in_a_rollout_that_follows_a_stopped_one(prefills, decodes):
    for stopped_after in range(prefills + decodes):
        states = fleet(["old"] * prefills, ["old"] * decodes)
        list(itertools.islice(rollout.order(states, "half"), stopped_after + 1))  # the last fails
        for state in rollout.order(states, "new"):
            others = [each for each in states if each is not state]
            assert versions(others, "prefill") & versions(others, "decode")
        assert {state.version for state in states} == {"new"}


def test_the_next_version_follows_the_highest():
    assert rollout.version_for(fleet(["v9", None], ["v10"]), None) == "v11"
