"""The kit's score, at default settings, on a model-written set of components."""

import gc
import threading

import pytest

from covo_fsm import testing
from tests.testing.blind import CORRECT, FAULTY

pytestmark = pytest.mark.deep

KNOWN_MISSES = {
    "outbox": "the kit cannot tell a repeated effect from a log of calls",
    "geocoder": "an extension may count on one event loop, so the kit uses no second",
    "one_at_a_time": "it shows only with run_tools=True",
}


@pytest.fixture
def cleared_up():
    """What a faulty component leaks must be collected in its own test, where it may warn."""
    yield
    for thread in threading.enumerate():
        if "waitpid" in thread.name:
            thread.join()
    gc.collect()


def check(kind, factory, _):
    return getattr(testing, f"check_{kind}")(factory)


def marks(name):
    return (
        [pytest.mark.xfail(reason=KNOWN_MISSES[name], strict=True)] if name in KNOWN_MISSES else []
    )


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("name", [pytest.param(name, marks=marks(name)) for name in FAULTY])
def test_a_faulty_component_is_caught(name, cleared_up):
    with pytest.raises(AssertionError, match=r"^With (?!covo-fsm itself)"):
        check(*FAULTY[name])


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_component_passes(name):
    assert check(*CORRECT[name]).tools


def test_a_deadlock_between_tools_is_caught_if_they_run():
    with pytest.raises(AssertionError, match="still waiting"):
        testing.check_agent(FAULTY["one_at_a_time"][1], run_tools=True)
