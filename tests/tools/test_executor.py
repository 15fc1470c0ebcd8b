import asyncio
import contextvars
import datetime as dt
import threading
from dataclasses import dataclass

import pydantic
import pytest

from covo_fsm import (
    Agent,
    ApprovalRequired,
    BaseLifecycleHook,
    Deny,
    Image,
    InvalidArguments,
    RunDenied,
    ToolContext,
    ToolError,
    ToolTimeout,
    UsageError,
    tool,
)
from covo_fsm.testing import call
from tests.support import add, outline, record
from tests.tools.helpers import calling, told


@pytest.mark.parametrize("limit", [1, 2, 5])
async def test_calls_run_side_by_side_up_to_the_limit(limit):
    running, started, seen, full = set(), [], [], asyncio.Event()

    async def work(n: int):
        running.add(n)
        started.append(n)
        seen.append(len(running))
        if len(running) == limit:
            full.set()
        await full.wait()
        await asyncio.sleep(0)
        running.remove(n)
        return n

    calls = [call("work", n=n) for n in range(5)]
    results = await told(calling(*calls, tools=[work], max_parallel_tools=limit))
    assert max(seen) == limit and started == [int(r.text) for r in results] == [0, 1, 2, 3, 4]


async def test_sync_tools_run_in_threads_with_the_callers_context_variables():
    user, meeting = contextvars.ContextVar("user"), threading.Barrier(2, timeout=10)

    def who():
        meeting.wait()
        return user.get()

    user.set("ann")
    results = await told(calling(call("who"), call("who"), tools=[tool(who, parallel=True)]))
    assert [result.text for result in results] == ["ann", "ann"]


@pytest.mark.parametrize("is_async", [True, False])
@pytest.mark.parametrize(("own", "shared"), [(0.01, None), (None, 0.01), (0.01, 3600)])
async def test_a_timeout_is_an_unknown_outcome_and_the_run_goes_on(is_async, own, shared):
    release = threading.Event()

    async def forever():
        await asyncio.Event().wait()

    slow = tool(forever if is_async else lambda: release.wait(), name="slow", timeout=own)
    agent = calling(call("slow"), tools=[slow], tool_timeout=shared)
    [result] = await told(agent)
    with pytest.raises(ToolTimeout):
        await agent.invoke_tool("slow")
    release.set()
    assert result.is_error and result.text == "slow timed out after 0.01 s: outcome unknown."


@pytest.mark.parametrize("error", [RuntimeError, TimeoutError, StopIteration])
async def test_only_a_tool_error_speaks_to_the_model(error):
    @tool(timeout=3600)
    def broken():
        raise error("secret")

    def polite():
        raise ToolError("No such city.")

    calls = call("broken"), call("polite"), call("add", a=1, b=2)
    agent = calling(*calls, tools=[broken, polite, add])
    events = record(agent)
    texts = [result.text for result in await told(agent)]
    assert texts == ["The tool failed with an internal error.", "No such city.", "3"]
    assert any("secret" in (e.error or "") for e in events if e.type == "tool_execution_end")


async def test_updates_from_a_thread_come_in_order_and_late_ones_are_dropped():
    contexts = []

    def count(context: ToolContext):
        contexts.append(context)
        progress = {}
        for progress["n"] in range(100):
            context.update(progress)

    class Late(BaseLifecycleHook):
        async def after_tool_batch(self, context):
            contexts[0].update("late")
            await asyncio.to_thread(contexts[0].update, "late")

    agent = calling(call("count"), tools=[count], hooks=[Late()])
    events = record(agent)
    await told(agent)
    contexts[0].update("after the run")
    updates = [event.data for event in events if event.type == "tool_execution_update"]
    assert updates == [{"n": n} for n in range(100)]


@dataclass
class Point:
    x: int


class Model(pydantic.BaseModel):
    day: dt.date


class Opaque:
    def __str__(self):
        return "opaque"


def circular():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: None, "null"),
        (lambda: "", ""),
        (lambda: "a\0\ud800", "a\0\ufffd"),
        (lambda: {"a": "\ud800"}, '{"a":"\ufffd"}'),
        (lambda: [Point(1), {2}], '[{"x":1},[2]]'),
        (lambda: Model(day="2024-01-02"), '{"day":"2024-01-02"}'),
        (lambda: b"\xff", '"/w=="'),
        (lambda: {(1, 2): 3}, '{"(1, 2)":3}'),
        (lambda: 10**30, str(10**30)),
        (Opaque, '"opaque"'),
        (circular, '["[a reference to a value that holds this one]"]'),
        (lambda: ["A cat:", Image(b"x", "image/png")], "A cat:"),
    ],
)
async def test_any_value_reaches_the_model_as_text(make, text):
    agent = calling(call("make"), tools=[tool(lambda: make(), name="make")])
    [result] = await told(agent, session_id="s")
    assert (result.text, result.is_error) == (text, False)
    assert result in await agent.history("s")


async def test_a_tool_that_is_not_enabled_is_hidden_and_refused():
    agent = calling(call("add", a=1, b=2), tools=[tool(add, enabled=lambda c: c.deps == "admin")])
    assert "no tool named 'add'" in (await told(agent, deps="guest"))[0].text
    assert agent.model.requests[0].tools == ()
    with pytest.raises(InvalidArguments):
        await agent.invoke_tool("add", {"a": 1, "b": 2}, deps="guest")
    assert (await told(agent, deps="admin"))[0].text == "3"


def sync_layer(change):
    def layer(context, call_next):
        change(context)
        return call_next(context) * 10

    return layer


def async_layer(change):
    async def layer(context, call_next):
        change(context)
        return await call_next(context) * 10

    return layer


LAYERS = [sync_layer, async_layer]


@pytest.mark.parametrize("outer", LAYERS)
@pytest.mark.parametrize("inner", LAYERS)
async def test_middleware_may_change_the_arguments_and_the_result(outer, inner):
    layers = [
        outer(lambda context: context.arguments.update(a=5)),
        inner(lambda context: context.arguments.update(b=str(context.arguments["a"]))),
    ]
    agent = calling(call("add", a=1, b=2), tools=[add], middleware=layers)
    assert (await told(agent))[0].text == "1000"
    assert agent.model.requests[-1].messages[1].tool_calls[0].arguments == {"a": 1, "b": 2}


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize(
    ("change", "error"),
    [
        (lambda context: context.arguments.update(a="x"), InvalidArguments),
        (lambda context: setattr(context, "arguments", None), InvalidArguments),
        (lambda context: setattr(context, "name", "other"), AttributeError),
    ],
)
async def test_middleware_cannot_pass_bad_arguments_or_change_the_tool(layer, change, error):
    with pytest.raises(error):
        await Agent(tools=[add], middleware=[layer(change)]).invoke_tool("add", {"a": 1, "b": 2})


def sync_retry(context, call_next):
    try:
        return call_next(context)
    except ToolError:
        return call_next(context)


async def async_retry(context, call_next):
    try:
        return await call_next(context)
    except ToolError:
        return await call_next(context)


@pytest.mark.parametrize("retry", [sync_retry, async_retry])
@pytest.mark.parametrize(("idempotent", "runs", "text"), [(True, 2, "ok"), (False, 1, "busy")])
async def test_a_second_call_next_runs_only_an_idempotent_tool(retry, idempotent, runs, text):
    keys = []

    @tool(idempotent=idempotent)
    def pay(context: ToolContext):
        keys.append(context.idempotency_key)
        if len(keys) == 1:
            raise ToolError("busy")
        return "ok"

    [result] = await told(calling(call("pay"), tools=[pay], middleware=[retry]))
    assert (result.text, keys) == (text, keys[:1] * runs)


async def test_call_next_neither_races_itself_nor_outlives_its_call():
    ran, kept = [], []

    async def hedge(context, call_next):
        kept.append(lambda: call_next(context))
        return await asyncio.gather(kept[0](), kept[0](), return_exceptions=True)

    agent = Agent(tools=[tool(lambda: ran.append(1), name="pay")], middleware=[hedge])
    assert [type(value) for value in await agent.invoke_tool("pay")] == [type(None), UsageError]
    with pytest.raises(UsageError):
        await kept[0]()
    assert ran == [1]


async def test_middleware_may_cancel_the_call_and_answer_instead():
    started, ended = asyncio.Event(), []

    async def slow():
        started.set()
        try:
            await asyncio.Event().wait()
        finally:
            ended.append("tool")

    async def impatient(context, call_next):
        waiting = asyncio.create_task(call_next(context))
        await started.wait()
        waiting.cancel()
        await asyncio.wait([waiting])
        return "gave up"

    [result] = await told(calling(call("slow"), tools=[slow], middleware=[impatient]))
    assert (result.text, ended) == ("gave up", ["tool"])


async def test_a_slow_guard_holds_back_its_own_call_alone():
    sibling_ran = asyncio.Event()

    async def guard(context):
        if context.arguments["a"] == 1:
            await sibling_ran.wait()
            raise Deny("Not that.")

    guarded = tool(add, parallel=True, before=guard, after=lambda context: sibling_ran.set())
    agent = calling(call("add", a=1, b=1), call("add", a=2, b=2), tools=[guarded])
    events = record(agent)
    assert [result.text for result in await told(agent)] == ["Not that.", "4"]
    assert outline(events).count("tool_execution_start") == 1


async def test_invoke_tool_needs_no_model_and_fires_tool_hooks_alone():
    seen = []

    class Watcher:
        before_any_run = before_tool_batch = before_message_persist = seen.append

    watched = tool(
        add, before=lambda c: seen.append(c.arguments), after=lambda c: seen.append(c.result)
    )
    agent = Agent(tools=[watched], hooks=[Watcher()], middleware=[sync_layer(seen.count)])
    events = record(agent)
    assert await agent.invoke_tool("add", {"a": "1", "b": 2}) == 30
    assert seen == [{"a": 1, "b": 2}, 30] and events == []


def deny(context):
    raise Deny("no")


@pytest.mark.parametrize(
    ("options", "arguments", "error"),
    [
        ({"before": deny}, {}, RunDenied),
        ({"before": lambda context: False}, {}, UsageError),
        ({"before": lambda context: context.arguments.update(n=2)}, {}, UsageError),
        ({"needs_approval": True}, {}, ApprovalRequired),
        (
            {"needs_approval": lambda context: context.arguments["n"] > 9},
            {"n": "10"},
            ApprovalRequired,
        ),
        ({}, {"n": "a"}, InvalidArguments),
        ({}, [1], InvalidArguments),
    ],
)
def test_invoke_tool_is_no_way_round_a_guard(options, arguments, error):
    ran = []

    @tool(**options)
    def pay(n: int = 0):
        ran.append(n)

    with pytest.raises(error):
        Agent(tools=[pay]).invoke_tool_sync("pay", arguments)
    assert not ran


async def test_async_middleware_that_forgets_to_await_is_no_success():
    kept = []

    async def forgetful(context, call_next):
        kept.append(call_next(context))
        return kept[0]

    [result] = await told(calling(call("add", a=1, b=2), tools=[add], middleware=[forgetful]))
    kept[0].close()
    assert result.text == "3"


async def test_a_cancellation_passes_through_sync_middleware():
    async def gone():
        raise asyncio.CancelledError

    agent = calling(call("gone"), tools=[gone], middleware=[lambda _, call_next: call_next()])
    with pytest.raises(asyncio.CancelledError):
        await agent.run("Go.")


async def test_a_tool_does_not_outlive_the_async_middleware_that_started_it():
    started, tasks = asyncio.Event(), []

    async def slow():
        started.set()
        await asyncio.Event().wait()

    async def impatient(context, call_next):
        tasks.append(asyncio.ensure_future(call_next(context)))
        await started.wait()
        return "gave up"

    await told(calling(call("slow"), tools=[slow], middleware=[impatient]))
    left_running = tasks[0].cancel()
    assert not left_running
