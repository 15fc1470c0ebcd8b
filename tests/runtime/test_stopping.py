"""The stopping rule: what a stop interrupts, what it waits for, and what is left afterwards."""

import asyncio
import threading
from contextlib import suppress

import pytest

from covo_fsm import ProviderError, RunCancelled, StoreError, tool
from covo_fsm.runtime import stop
from covo_fsm.testing.scripted import call
from tests.properties.grammar import judge
from tests.runtime.support import (
    Boom,
    Gate,
    Hook,
    SlowStore,
    forever,
    of_type,
    raising,
    replayed,
    scripted,
    spin,
    texts,
)
from tests.support import add, outline

PATIENT = [
    "before_message_persist",
    "after_message_persist",
    "after_model_call",
    "after_tool_batch",
    "after_turn",
    "after_any_run",
]


@pytest.fixture
def no_grace(monkeypatch):
    monkeypatch.setattr(stop, "GRACE", 0)
    monkeypatch.setattr(stop, "LATE_GRACE", 0)


async def cancelled_at(reached, agent):
    """The task of a run whose caller was cancelled once `reached` was set."""
    task = asyncio.create_task(agent.run("go", session_id="s"))
    await reached.wait()
    task.cancel()
    await spin()
    return task


async def ends_cancelled(task, agent, events):
    with pytest.raises(asyncio.CancelledError):
        await task
    assert judge(events) == "complete"
    assert replayed([], events) == await agent.history("s")


@pytest.mark.parametrize(
    "guard", ["before_turn", "before_model_call", "check_response", "before_tool_batch"]
)
async def test_a_stop_interrupts_an_opening_guard(guard):
    agent, events = scripted(hooks=[Hook(**{guard: (gate := Gate())})])
    await ends_cancelled(await cancelled_at(gate.reached, agent), agent, events)
    assert events[-1].status == "cancelled"
    assert not of_type(events, "tool_execution_start")


async def test_a_stop_interrupts_a_retry_wait():
    failed = asyncio.Event()
    script = [ProviderError("busy", retryable=True, retry_after=100)]
    agent, events = scripted(script, hooks=[Hook(after_model_call=lambda _: failed.set())])
    await ends_cancelled(await cancelled_at(failed, agent), agent, events)
    assert outline(events)[3:] == [
        "message_end:failed",
        "turn_end:cancelled",
        "agent_end:cancelled",
    ]


@pytest.mark.parametrize("place", [*PATIENT, "store"])
async def test_the_caller_waits_through_a_second_cancel_for_what_must_finish(place):
    gate, store = Gate(), SlowStore()
    if place == "store":
        store.after = gate
    agent, events = scripted(store=store, hooks=[] if place == "store" else [Hook(**{place: gate})])
    task = await cancelled_at(gate.reached, agent)
    task.cancel()
    await spin()
    assert not task.done()
    gate.opened.set()
    await ends_cancelled(task, agent, events)
    assert gate.passed


@pytest.mark.parametrize("phase", PATIENT)
async def test_a_hook_still_running_after_the_grace_is_cancelled(phase, no_grace):
    paid = []
    hooks = [Hook(after_any_run=paid.append), Hook(**{phase: (gate := Gate())})]
    agent, events = scripted(hooks=hooks)
    await ends_cancelled(await cancelled_at(gate.reached, agent), agent, events)
    assert (gate.passed, len(paid)) == (False, 1)


async def test_a_tool_that_swallows_its_cancellation_is_cancelled_again(no_grace):
    gate = Gate()

    async def stubborn():
        with suppress(asyncio.CancelledError):
            await gate()
        await forever()

    agent, events = scripted([call("stubborn")], tools=[stubborn])
    await ends_cancelled(await cancelled_at(gate.reached, agent), agent, events)


async def test_an_outside_timeout_closes_every_scope_and_is_raised():
    async def expire(request):
        limit.reschedule(0)
        await forever()

    agent, events = scripted([expire, "hello"])
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(None) as limit:
            await agent.run("go", session_id="s")
    assert [event.status for event in events[-3:]] == ["cancelled"] * 3
    assert (await agent.run("again", session_id="s")).output == "hello"


async def test_a_finished_result_survives_a_cancel_and_a_thread_left_running_is_unknown():
    release, stored = threading.Event(), asyncio.Event()

    def stuck():
        release.wait()

    hook = Hook(after_message_persist=lambda c: c.message.role == "tool" and stored.set())
    script = [[call("stuck"), call("add", a=1, b=2)], "done"]
    agent, events = scripted(
        script, tools=[tool(each, parallel=True) for each in (stuck, add)], hooks=[hook]
    )
    await ends_cancelled(await cancelled_at(stored, agent), agent, events)
    release.set()
    await agent.run("again", session_id="s")
    *_, unknown, finished, _ = texts(agent.model.requests[1].messages)
    assert "outcome unknown" in unknown and finished == "3"


async def test_the_first_stop_wins_and_a_later_error_is_logged(caplog):
    agent, _ = scripted(hooks=[Hook(after_turn=raising(Boom("second")))])
    agent.subscribe(lambda event: event.type == "message_start" and raising(Boom("first"))(event))
    with pytest.raises(Boom, match="first"):
        await agent.run("go")
    assert "second" in caplog.text


@pytest.mark.parametrize("source", ["subscriber", "hook"])
async def test_an_error_at_the_end_reaches_the_caller_and_changes_no_status(source):
    boom = raising(Boom())
    agent, events = scripted(hooks=[Hook(after_any_run=boom)] if source == "hook" else [])
    agent.subscribe(lambda e: source == "subscriber" and e.type == "agent_end" and boom(e))
    with pytest.raises(Boom):
        await agent.run("go")
    assert outline(events)[-1] == "agent_end:completed"


async def test_after_an_after_hook_raises_the_result_is_kept_and_the_tool_ran_once():
    agent, events = scripted(tools=[tool(add, after=raising(Boom()))])
    with pytest.raises(Boom):
        await agent.run("go", session_id="s")
    assert texts((await agent.continue_run("s")).messages) == ["go", "", "3", "done"]
    assert len(of_type(events, "tool_execution_start")) == 1


async def test_a_call_whose_result_could_not_be_stored_is_not_run_again():
    async def fail_once_the_tool_has_run():
        if of_type(events, "tool_execution_end"):
            raise StoreError("disk full")

    agent, events = scripted(store=(store := SlowStore()))
    store.before = fail_once_the_tool_has_run
    with pytest.raises(StoreError):
        await agent.run("go", session_id="s")
    del store.before
    assert "outcome unknown" in (await agent.continue_run("s")).messages[2].text
    assert len(of_type(events, "tool_execution_start")) == 1


async def test_closing_the_agent_cancels_its_runs():
    agent, events = scripted([gate := Gate()])
    task = asyncio.create_task(agent.run("go"))
    await gate.reached.wait()
    await agent.aclose()
    assert outline(events)[-1] == "agent_end:cancelled"
    with pytest.raises(RunCancelled):
        await task


@pytest.mark.parametrize("steps", range(1, 12))
async def test_cancelling_every_task_as_a_closing_loop_does_frees_the_session(steps):
    async def wait():
        await forever()

    agent, events = scripted([[call("wait"), call("wait")]], tools=[wait])
    before = asyncio.all_tasks()
    caller = asyncio.create_task(agent.run("go", session_id="s"))
    await spin(steps)
    for task in asyncio.all_tasks() - before:
        task.cancel()
    await asyncio.wait([caller])
    assert caller.cancelled() and asyncio.all_tasks() == before
    assert not events or judge(events) == "complete"
    await agent.delete_session("s")
