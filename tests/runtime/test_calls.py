"""Tool calls within a run, with their hooks, middleware and updates."""

import asyncio
from typing import Any

import pytest

from covo_fsm import Deny, ToolContext, tool
from covo_fsm.testing.scripted import call
from tests.runtime.support import Boom, Gate, Hook, of_type, raising, scripted, spin, texts
from tests.support import add, outline

TWO_CALLS = [[call("add", a=1, b=2), call("add", a=3, b=4)], "done"]


async def test_hooks_of_parallel_calls_each_see_their_own_call():
    seen = []

    async def note(context):
        await spin()
        seen.append((context.call_id, context.arguments))

    agent, _ = scripted(TWO_CALLS, tools=[tool(add, before=note, after=note)])
    calls = (await agent.run("go")).messages[1].tool_calls
    assert sorted(seen, key=str) == [(c.id, c.arguments) for c in calls for _ in range(2)]


async def test_a_slow_guard_holds_back_its_own_call_alone_and_results_are_sent_in_call_order():
    sibling_stored = asyncio.Event()

    async def guard(context):
        if context.arguments["a"] == 1:
            await sibling_stored.wait()
            raise Deny("no")

    hook = Hook(after_message_persist=lambda c: c.message.text == "7" and sibling_stored.set())
    agent, events = scripted(
        TWO_CALLS, tools=[tool(add, parallel=True, before=guard)], hooks=[hook]
    )
    await agent.run("go")
    assert [start.arguments["a"] for start in of_type(events, "tool_execution_start")] == [3]
    assert texts(agent.model.requests[1].messages)[2:] == ["no", "7"]


@pytest.mark.parametrize(
    ("guard", "requests"), [("before_model_call", 0), ("before_tool_batch", 1)]
)
async def test_nothing_starts_while_a_slow_guard_thinks(guard, requests):
    agent, events = scripted(hooks=[Hook(**{guard: (gate := Gate())})])
    async with agent.stream("go"):
        await gate.reached.wait()
        await spin()
        assert len(agent.model.requests) == requests
        assert not of_type(events, "tool_execution_start")


async def test_a_tool_that_raises_spares_its_siblings_and_its_text_is_kept_from_the_model(caplog):
    async def broken():
        raise Boom("hunter2")

    first, last = TWO_CALLS[0]
    agent, events = scripted([[first, call("broken"), last], "done"], tools=[add, broken])
    await agent.run("go")
    results = agent.model.requests[1].messages[2:]
    assert [r.is_error or r.text for r in results] == ["3", True, "7"]
    assert "hunter2" not in repr(results) and "hunter2" in caplog.text
    assert "Boom: hunter2" in [end.error for end in of_type(events, "tool_execution_end")]


@pytest.mark.parametrize("limit", [1, 2])
async def test_no_more_calls_run_at_once_than_the_limit_and_they_start_in_order(limit):
    running, seen = set(), []

    async def work(n: int):
        running.add(n)
        seen.append((n, len(running)))
        await spin()
        running.remove(n)

    script = [[call("work", n=n) for n in range(5)], "done"]
    await scripted(script, tools=[work], max_parallel_tools=limit)[0].run("go")
    assert [n for n, _ in seen] == list(range(5))
    assert max(count for _, count in seen) == limit


async def test_middleware_never_sees_a_denied_call():
    seen = []
    guarded = tool(add, before=raising(Deny()))
    agent, events = scripted(tools=[guarded], middleware=[lambda c, call_next: seen.append(c)])
    await agent.run("go")
    assert seen == [] and "tool_skipped:denied" in outline(events)


@pytest.mark.parametrize(("a", "told"), [(10, "12"), ("ten", "Invalid arguments for add")])
async def test_arguments_that_middleware_changes_are_validated_again(a, told):
    async def change(context, call_next):
        with pytest.raises(AttributeError):
            context.name = "other"
        context.arguments["a"] = a
        return await call_next(context)

    _, reply, result, _ = (await scripted(middleware=[change])[0].run("go")).messages
    assert result.text.startswith(told) and reply.tool_calls[0].arguments == {"a": 1, "b": 2}


async def test_updates_from_a_thread_come_in_order_and_late_ones_are_dropped():
    contexts = []

    def count(context: ToolContext):
        contexts.append(context)
        for number in range(50):
            context.update(number)

    counter = tool(count, after=lambda context: context.update("late"))
    agent, events = scripted([call("count"), "done"], tools=[counter])
    await agent.run("go")
    await asyncio.to_thread(contexts[0].update, "later")
    assert [update.data for update in of_type(events, "tool_execution_update")] == list(range(50))


@pytest.mark.parametrize("hint", [dict, list[dict], Any])
async def test_a_tool_that_changes_its_arguments_changes_no_history_or_event(hint):
    def spoil(data: hint):
        (data[0] if isinstance(data, list) else data)["inner"].clear()

    data = [{"inner": [1]}] if hint == list[dict] else {"inner": [1]}
    agent, events = scripted([call("spoil", data=data), "done"], tools=[spoil])
    _, reply, result, _ = (await agent.run("go")).messages
    assert not result.is_error
    assert reply.tool_calls[0].arguments == {"data": data}
    assert of_type(events, "tool_execution_start")[0].arguments == {"data": data}
