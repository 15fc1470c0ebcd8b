"""Deferred calls, going back, a run's own options, partial output and cost, under the kit."""

from contextlib import suppress

import pytest
from hypothesis import Phase, settings
from hypothesis.stateful import run_state_machine_as_test

from covo_fsm import Agent, Deferred, ToolContext, tool
from covo_fsm.agent.core import AgentCore
from covo_fsm.policies import BudgetHook
from covo_fsm.rules import never
from covo_fsm.runtime import handles, left_open, loop, rewinding, run, tool_call
from covo_fsm.runtime.recorder import Recorder
from covo_fsm.sessions.records import JobsRecord, UsageRecord
from covo_fsm.sessions.timeline import Timeline
from covo_fsm.testing import AgentMachine, Step, check_agent
from covo_fsm.tools.partial import PartialOutput
from tests.providers import mocks
from tests.support import add
from tests.testing.correct import DrainsAQueue


async def job_is_forgotten(run, recorder, call_id, abandon=left_open.abandon):
    await abandon(run, recorder, call_id)
    await recorder.save(news=lambda: [JobsRecord({call_id: None})])


async def note_is_lost(self, note, news, tell=Recorder.tell):
    await tell(self, None, news)


async def note_comes_twice(self, note, news, tell=Recorder.tell):
    await tell(self, note, news)
    self._run.session.inbox.append(note)


def deferred_is_forgotten(self, verdict=tool_call.Call._verdict_on_record):
    return None if self._record.state == "deferred" else verdict(self)


def state_stays(self, place, before=Timeline.records_before):
    yield from before(self, place)
    yield from self._changes


def one_message_too_few(self, before, place_of=Timeline.place_of):
    return 0 if place_of(self, before) == 1 else before


def spending_is_taken_back(self, rewound=rewinding._Past.rewound):
    return [each for each in rewound(self) if not isinstance(each, UsageRecord)]


def jobs_are_taken_back(self, rewound=rewinding._Past.rewound):
    return [each for each in rewound(self) if not isinstance(each, JobsRecord)]


def sticky(name):
    async def config_for(self, options, usual=AgentCore._config_for):
        if name in options:
            self.stuck = {name: options[name]}
        return await usual(self, getattr(self, "stuck", {}) | options)

    return AgentCore, "_config_for", config_for


async def chosen_once(self, choose=run.Run.choose_tools):
    if not self._chosen:
        await choose(self)


async def last_value_is_missing(self):
    so_far = self._partial()
    async for event in self:
        for value in so_far.after(event):
            yield value
    await self.result()


def never_afresh(self, begin=PartialOutput._begin):
    if not hasattr(self, "_pieces"):
        begin(self)


MUTANTS = {
    "a prompt drops a job": ((loop, "abandon", job_is_forgotten), "deferred call is dropped"),
    "a late result is lost": ((Recorder, "tell", note_is_lost), "taken, and never stored"),
    "a late result comes twice": ((Recorder, "tell", note_comes_twice), "is not due"),
    "a deferred call runs again": (
        (tool_call.Call, "_verdict_on_record", deferred_is_forgotten),
        "ran twice|is dropped",
    ),
    "state does not go back": ((Timeline, "records_before", state_stays), "the state before"),
    "too much goes back": ((Timeline, "place_of", one_message_too_few), "the history before"),
    "jobs go back": ((rewinding._Past, "rewound", jobs_are_taken_back), "or went alone"),
    "spending goes back": ((rewinding._Past, "rewound", spending_is_taken_back), "session's usage"),
    "tools stick": (sticky("tools"), "tools of another run"),
    "system_prompt sticks": (sticky("system_prompt"), "system_prompt of another run"),
    "output_type sticks": (sticky("output_type"), "output_type of another run|not the answer"),
    "max_turns sticks": (sticky("max_turns"), "max_turns is 50"),
    "tools are chosen once": ((run.Run, "choose_tools", chosen_once), "own tools|or turn"),
    "ends_run is ignored": ((loop, "ending_result", lambda *_: None), "asked again"),
    "no last value": (
        (handles._ReadHandle, "partial_output", last_value_is_missing),
        "last partial output",
    ),
    "a retry does not start afresh": ((PartialOutput, "_begin", never_afresh), "of no reply"),
}


@pytest.mark.deep
@pytest.mark.parametrize(("mutant", "says"), MUTANTS.values(), ids=MUTANTS)
def test_the_machine_catches_a_faulty_engine(monkeypatch, mutant, says):
    monkeypatch.setattr(*mutant)
    enough = settings(max_examples=200, stateful_step_count=25, phases=[Phase.generate])
    with pytest.raises(AssertionError, match=says):
        run_state_machine_as_test(AgentMachine, settings=enough)


async def render(scene: str) -> str:
    """Begin a long job."""
    raise Deferred({"scene": scene})


@tool(needs_approval=True)
def ask_the_user(question: str) -> str:
    """Ask, once that is approved."""
    raise Deferred(question)


@tool(ends_run=True)
def hand_in(answer: str) -> dict[str, str]:
    """End the run."""
    return {"answer": answer}


def test_tools_that_defer_or_end_the_run_pass(sampled_checks):
    def make():
        return Agent(tools=[render, ask_the_user, hand_in], hooks=[BudgetHook(max_cost=1)])

    report = check_agent(make, run_tools=True)
    assert {"render", "ask_the_user", "hand_in"} <= report.tools.keys()


def test_a_job_that_a_prompt_has_overtaken_gets_its_result():
    story = [Step(replies=["render"]), Step(), Step("approve", restart=True)]
    report = check_agent(lambda: Agent(tools=[render]), run_tools=True, scenario=story)
    assert (report.runs, report.tools) == ({"paused": 1, "completed": 3}, {"render": 1})


@pytest.mark.parametrize("is_chosen", [False, True])
def test_a_sub_agent_gets_the_kits_model_and_then_its_own_again(is_chosen):
    model = mocks.Mock()
    expert = Agent(model.model(), extensions=[DrainsAQueue()])
    tools = [expert.as_tool("expert", "Ask the expert.")]
    story = [Step(replies=["expert"]), Step(replies=["expert"], restart=True)]
    report = check_agent(
        lambda: Agent(tools=(lambda _: tools) if is_chosen else tools),
        run_tools=True,
        scenario=story,
    )
    assert report.tools == {"expert": 2}
    assert (model.requests, expert.forced_model) == ([], None)


def test_the_machine_asks_no_real_model():
    model = mocks.Mock()

    class Judge:
        async def check_response(self, context):
            await Agent(model.model()).run("Is this polite?")

    class Machine(AgentMachine):
        def options(self):
            return {"hooks": [Judge()]}

    machine = Machine()
    with pytest.raises(AssertionError, match="real model requests are forbidden"):
        machine.play(Step())
    with suppress(AssertionError):
        machine.teardown()
    assert model.requests == []


def sign_in(context: ToolContext) -> str:
    """Unlock the other tools."""
    context.state["is_known"] = True
    return "Welcome."


def test_tools_that_a_function_chooses_are_checked(sampled_checks):
    def choose(context):
        return [add] if context.state.get("is_known") else [sign_in]

    report = check_agent(lambda: Agent(tools=choose), run_tools=True)
    assert {"sign_in", "add", "kit_tool"} <= report.tools.keys()


def test_a_fault_in_a_chosen_tool_is_caught_and_hunted():
    def share(people: int) -> float:
        """Split a bill."""
        return 100 / (people - people)

    def make():
        return Agent(tools=lambda _: [share])

    with pytest.raises(AssertionError, match="ZeroDivisionError"):
        check_agent(make, run_tools=True)
    with pytest.raises(AssertionError, match=r"never\(share\) is broken"):
        check_agent(make, holds=[never(share)])
