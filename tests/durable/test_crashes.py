import pytest

from covo_fsm.runtime.tool_call import Call
from tests.durable.crashes import RECOVERIES, Crashes


@pytest.fixture
def crashes(make_store, tmp_path):
    return Crashes(make_store, tmp_path)


@pytest.mark.parametrize("recovery", RECOVERIES)
@pytest.mark.deep
def test_a_process_killed_at_any_transition_is_recovered(crashes, recovery):
    crashes.at_every_moment(recovery)
    assert crashes.seen["pending"] and crashes.seen["ran with no result"]
    assert bool(crashes.seen["ran again"]) == (recovery != "new prompt")


@pytest.mark.deep
def test_a_process_killed_at_200_random_moments_is_recovered(crashes):
    crashes.at_random(200, seed=8)
    assert crashes.seen["pending"] and crashes.seen["ran with no result"]


def test_a_process_killed_at_a_few_random_moments_is_recovered(crashes):
    crashes.at_random(10, seed=8)
    assert crashes.seen.total()


def test_the_checks_catch_an_engine_that_repeats_calls(crashes, monkeypatch):
    monkeypatch.setattr(Call, "_must_not_repeat", lambda self: False)
    with pytest.raises(AssertionError, match="the wrong calls ran"):
        crashes.at_every_moment("resume")
