"""A timeout or Ctrl-C in each phase of a run, and what closing cuts short or lets finish."""

import asyncio
import signal
import threading

import pytest

from covo_fsm import Agent, RunCancelled, tool
from covo_fsm._support.threads import WAITING_THREAD
from covo_fsm.hooks.lifecycle import PHASE_METHODS
from covo_fsm.runtime import stop
from covo_fsm.testing import call
from tests.properties.grammar import judge
from tests.runtime.support import Boom, Gate, Hook, forever, scripted, spin


def interrupted_in(phase, interrupt):
    """An agent that is interrupted the first time that it comes to this phase."""
    waiting = [interrupt]

    async def hook(context):
        if waiting:
            waiting.pop()()
            while not context._host.stop.deadline:
                await asyncio.sleep(0)

    def respond(request):
        return call("add", a=1, b=2) if request.messages[-1].text == "go" else "done"

    return scripted(respond, hooks=[Hook(**{phase: hook})])


@pytest.mark.parametrize("phase", PHASE_METHODS)
async def test_a_timeout_in_any_phase_closes_every_scope_and_the_session_goes_on(phase):
    limit = asyncio.timeout(None)
    agent, events = interrupted_in(phase, lambda: limit.reschedule(0))
    with pytest.raises(TimeoutError):
        async with limit:
            await agent.run("go", session_id="s")
    assert not events or judge(events) == "complete"
    assert (await agent.run("again", session_id="s")).output == "done"


@pytest.mark.parametrize("phase", PHASE_METHODS)
def test_ctrl_c_in_any_phase_closes_every_scope_and_the_session_goes_on(phase):
    def press():
        WAITING_THREAD.get()(lambda: signal.default_int_handler(signal.SIGINT, None))

    agent, events = interrupted_in(phase, press)
    with pytest.raises(KeyboardInterrupt):
        agent.run_sync("go", session_id="s")
    assert not events or judge(events) == "complete"
    assert agent.run_sync("again", session_id="s").output == "done"


@pytest.mark.parametrize("spent", ["GRACE", "LATE_GRACE"])
async def test_after_a_stop_an_after_hook_gets_the_longer_of_the_two_graces(spent, monkeypatch):
    monkeypatch.setattr(stop, spent, 0)
    finished = []

    async def tidy(context):
        await spin()
        finished.append(context.status)

    agent, _ = scripted(hooks=[Hook(before_turn=lambda c: c.stop(Boom()), after_any_run=tidy)])
    with pytest.raises(Boom):
        await agent.run("go")
    assert finished == ["failed"]


async def test_a_tool_that_closes_its_agent_does_not_wait_for_its_own_run():
    async def leave():
        await agent.aclose()
        closed.append(True)

    closed = []
    agent, _ = scripted([call("leave"), "done"], tools=[leave])
    with pytest.raises(RunCancelled, match="closed"):
        await agent.run("go")
    assert closed


async def test_closing_the_agent_cancels_an_invoked_tool():
    gate = Gate()
    agent = Agent(tools=[tool(lambda: gate(), name="wait")])
    invoked = asyncio.create_task(agent.invoke_tool("wait"))
    await gate.reached.wait()
    await agent.aclose()
    with pytest.raises(RunCancelled, match="closed"):
        await invoked


def test_a_task_left_on_a_temporary_loop_is_cancelled_and_seen_out():
    tasks = []

    async def leave_a_task():
        tasks.append(asyncio.create_task(forever()))

    async def nest():
        Agent(tools=[leave_a_task]).invoke_tool_sync("leave_a_task")

    Agent(tools=[nest]).invoke_tool_sync("nest")
    assert tasks[0].cancelled() and tasks[0].get_loop().is_closed()


async def test_one_who_waits_on_another_loop_is_woken_though_the_run_never_saw_to_it(monkeypatch):
    gate, asked = Gate(), threading.Event()
    run = await scripted(["ok"], hooks=[Hook(before_turn=gate)])[0].start("go", session_id="s")
    # As when the run's loop closes before it comes to the request.
    monkeypatch.setattr(run._run, "on_loop", lambda *_: asked.set())
    visitor = asyncio.create_task(
        asyncio.to_thread(asyncio.run, asyncio.wait_for(run.result(), 60))
    )
    await asyncio.to_thread(asked.wait)
    gate.opened.set()
    assert (await visitor).output == "ok"
