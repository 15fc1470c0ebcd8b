"""The kit's harness on the engine alone, under faults at any point. The grammar judges each run."""

from functools import partial
from typing import get_args

import pytest
from attrs import evolve
from hypothesis import given
from hypothesis import strategies as st

from covo_fsm.testing import Step
from covo_fsm.testing.harness import Harness
from covo_fsm.testing.scenario import KINDS, Fault, Place
from covo_fsm.testing.search import with_each_fault
from covo_fsm.testing.strategies import faults, scenarios, steps
from covo_fsm.testing.trial import Trial
from covo_fsm.testing.world import HALF_DECIDED
from covo_fsm.tools.notes import late_result_in
from tests.properties.grammar import judge


def play(scenario, **paths):
    trial = Trial(partial(Harness, dict, timeout=60, **paths), scenario, hurried=True)
    if trial.violation:
        trial.violation.add_note(f"In {scenario}")
        raise trial.violation
    for seen in trial.harness.seen:
        assert not seen.events or judge(seen.events) == "complete", scenario
    return trial.harness.seen


PATHS = {"holds_updates": st.booleans(), "wraps_tools": st.booleans()}


@given(scenario=scenarios(), **PATHS)
def test_the_laws_hold_for_generated_scenarios(scenario, **paths):
    play(scenario, **paths)


@given(
    scenario=st.lists(
        st.builds(evolve, steps(), session=st.just("a"), fault=st.lists(faults(60), max_size=8)),
        min_size=1,
        max_size=3,
    ),
    **PATHS,
)
def test_the_laws_hold_under_many_faults_in_one_session(scenario, **paths):
    play(scenario, **paths)


@given(
    scenario=st.lists(
        st.builds(evolve, steps(all_features=True), session=st.just("a")), min_size=2, max_size=6
    ),
    **PATHS,
)
def test_the_laws_hold_with_all_features(scenario, **paths):
    play(scenario, **paths)


DECISIONS = ["approve", "approve_first", "edit", "reject_first", "resume", "continue", "compact"]


@given(
    calls=st.lists(st.sampled_from(["approval", "once", "sync", "tool"]), max_size=3),
    parallel=st.sampled_from([None, 1]),
    later=st.lists(
        st.builds(evolve, steps(), session=st.just("a"), action=st.sampled_from(DECISIONS)),
        min_size=1,
        max_size=4,
    ),
    **PATHS,
)
def test_the_laws_hold_whatever_follows_a_pause(calls, parallel, later, **paths):
    pause = Step(replies=[" ".join(["approval", *calls])], parallel=parallel)
    assert play([pause, *later], **paths)[0].result.status == "paused"


# A retry, then a batch that pauses, then its resumption.
PAUSE = [Step(replies=["retryable", "text once approval"]), Step("approve")]
STORIES = {
    "streamed": PAUSE,
    "awaited": [evolve(step, stream=False) for step in PAUSE],
    "one at a time": [evolve(step, parallel=1) for step in PAUSE],
    "half decided": HALF_DECIDED,
    "under middleware": [Step(replies=["invalid once tool", "approval"])],
    "too much": [Step(replies=["huge image"]), Step(replies=["refused"]), Step()],
    "deferred": [
        Step(replies=["later later sync"]),
        Step("approve_first", restart=True),
        Step(),
        Step("approve", restart=True),
    ],
    "going back": [
        Step(replies=["once", "later"]),
        Step(replies=["once"]),
        Step("rewind", before=5, restart=True),
        Step("fork", before=3),
        Step("copy", before=3),
    ],
    "own options": [
        Step(replies=["tool", "once ends"], own="choose_tools", stream="partial"),
        Step("resume", restart=True),
        Step(replies=["retryable"], own="output_type", stream="partial"),
    ],
}


def test_a_write_that_fails_under_middleware_stops_the_run():
    fault = Fault("error", 4, "store")
    steps = [
        Step(replies=["approval cut"]),
        Step("approve", replies=["invalid once tool"], fault=fault),
    ]
    seen = play(steps, wraps_tools=True)[1]
    assert seen.error is seen.causes[0]


def test_a_late_result_that_a_rewind_takes_back_is_told_again():
    given = [Step(replies=["later"]), Step(), Step("approve", replies=["approval cut", "approval"])]
    *_, last = play([*given, Step("rewind", before=-1)])
    assert sum(bool(late_result_in(message)) for message in last.stored) == 1


def test_the_stories_go_where_they_are_meant_to():
    assert [seen.result.status for seen in play(PAUSE)] == ["paused", "completed", "completed"]
    first, second, *_ = play(HALF_DECIDED)
    skips = [event.reason for event in first.events if event.type == "tool_skipped"]
    assert skips == ["pending", "held", "pending"]
    assert {name for _, name, _ in second.arrivals} == {"kit_approval", "kit_once"}
    assert len(second.pending) == 1
    large, refused, *_ = play(STORIES["too much"])
    assert large.result.status == "completed"
    assert "left out" in large.sent[-1].request.messages[-2].text
    assert "refuses" in str(refused.error)
    assert [len(seen.pending) for seen in play(STORIES["deferred"])] == [2, 1, 1, 0, 0]
    _, _, rewound, forked, *_ = play(STORIES["going back"])
    assert (len(rewound.stored), len(rewound.pending), len(forked.before)) == (5, 1, 3)
    ended, resumed, typed, _ = play(STORIES["own options"])
    assert ended.partial_outputs == [resumed.result.output] == [ended.stored[-1].text]
    assert len(typed.partial_outputs) > 1


@pytest.mark.parametrize("kind", sorted({*KINDS} - {"subscriber"}))  # that is an error at an event
@pytest.mark.parametrize(
    "story",
    [pytest.param(name, marks=[pytest.mark.deep] * (name != "streamed")) for name in STORIES],
)
def test_the_laws_hold_with_one_fault_at_each_point_in_turn(story, kind, sample):
    wraps_tools = story in ("half decided", "under middleware")
    paths = {"holds_updates": story == "awaited", "wraps_tools": wraps_tools}
    make, everywhere = partial(Harness, dict, **paths), dict.fromkeys(get_args(Place), (kind,))
    faulty = [
        scenario
        for index in range(len(STORIES[story]))
        for scenario in with_each_fault(make, STORIES[story], everywhere, index)
    ]
    assert faulty
    for scenario in sample(faulty, 8):
        play(scenario, **paths)
