"""The loop is run by `transitions`. Each of these fails if the library is bypassed."""

import inspect
import logging
from contextlib import contextmanager

import pytest
from transitions.core import Condition

from covo_fsm import IllegalTransition, Lifecycle, tool
from covo_fsm.hooks.lifecycle import PHASE_METHODS
from covo_fsm.machine import MACHINE, TABLE
from tests.runtime.support import Hook, scripted
from tests.support import add


@contextmanager
def added(trigger, kind, thing):
    edges = MACHINE.get_transitions(trigger)
    for edge in edges:
        getattr(edge, kind).append(thing)
    try:
        yield
    finally:
        for edge in edges:
            getattr(edge, kind).remove(thing)


async def test_each_hook_is_called_by_the_librarys_transition():
    callers = {}

    def noting(name):
        def hook(context):
            ours = [frame for frame in inspect.stack(0) if "transitions" in frame.filename]
            callers[name] = {frame.function for frame in ours}

        return hook

    hook = Hook(**{name: noting(name) for name in PHASE_METHODS})
    guarded = tool(add, before=noting("before_tool"), after=noting("after_tool"))
    await scripted(hooks=[hook], tools=[guarded])[0].run("go")
    assert callers.keys() == {name for row in TABLE for name in row.guards + row.callbacks}
    for row in TABLE:
        assert all({"execute", "_eval_conditions"} <= callers[name] for name in row.guards)
        assert all("execute" in callers[name] for name in row.callbacks)


@pytest.mark.parametrize("kind", [Condition, MACHINE.transition_cls.condition_cls])
@pytest.mark.parametrize(
    "trigger",
    ["agent_start", "turn_start", "message_start", "message_update", "tool_execution_start"],
)
async def test_a_false_condition_on_the_machine_stops_a_run(trigger, kind):
    agent, events = scripted()
    with added(trigger, "conditions", kind(lambda _: False)), pytest.raises(IllegalTransition):
        await agent.run("go")
    assert trigger not in [event.type for event in events]


async def test_a_callback_on_the_machine_sees_each_change_of_state(monkeypatch):
    states = []
    monkeypatch.setattr(MACHINE, "after_state_change", [lambda e: states.append(e.model.state)])
    await scripted(["done"])[0].run("go")
    assert list(dict.fromkeys(states)) == ["agent", "turn", "message", "turn_end", "agent_end"]


def test_a_loop_of_your_own_goes_through_the_library_too():
    refusal = pytest.raises(IllegalTransition, match="added to the machine")
    with added("agent_start", "conditions", Condition(lambda _: False)), refusal:
        Lifecycle().emit("agent_start")


async def test_the_library_keeps_no_run_and_logs_nothing_of_it(caplog):
    caplog.set_level(logging.INFO)
    await scripted()[0].run("go")
    assert (MACHINE.models, caplog.records) == ([], [])
