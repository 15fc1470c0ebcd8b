import gc
import logging
import os
import random

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick",
    max_examples=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.register_profile("full", settings.get_profile("quick"), max_examples=100)
settings.register_profile("deep", settings.get_profile("quick"), max_examples=10_000)
settings.load_profile("quick")


def pytest_collection_finish():
    """Else each `gc.collect()` in a test walks through all that the test modules import."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def no_ambient_configuration(monkeypatch):
    """No test may use the keys, addresses or proxies of whoever runs it."""
    for name in os.environ:
        if name.upper().endswith(("_API_KEY", "_BASE_URL", "_ENDPOINT", "_PROXY")):
            monkeypatch.delenv(name)


@pytest.fixture
def quiet_log(caplog):
    """pytest keeps each logged error with its frames, which over a deep search is gigabytes."""
    caplog.set_level(logging.CRITICAL, "covo_fsm")


@pytest.fixture(params=["sample", pytest.param("whole", marks=pytest.mark.deep)])
def sample(request):
    """Makes two tests of a sweep. `sample(cases, n)` gives n of them, or in the deep test all."""

    def chosen(cases, count):
        cases = list(cases)
        if request.param == "whole" or len(cases) <= count:
            return cases
        places = random.Random(request.node.name).sample(range(len(cases)), count)
        return [cases[place] for place in sorted(places)]

    return chosen


@pytest.fixture
def sampled_checks(sample, monkeypatch):
    """The same for the scenarios that the kit's `check_*` functions play."""
    from covo_fsm.testing import search, world

    every, first = search.Search.failure, len(world.CONVERSATIONS + world.PLAIN)

    def some(self, scenarios):
        scenarios = list(scenarios)
        kept = first * (scenarios[:1] == [world.FIXED[0]])
        return every(self, scenarios[:kept] + sample(scenarios[kept:], 8))

    monkeypatch.setattr(search.Search, "failure", some)
