import asyncio
import subprocess
import sys
from dataclasses import dataclass

import pydantic
import pytest

from covo_fsm import (
    Agent,
    Approve,
    BaseLifecycleHook,
    Deny,
    InvalidArguments,
    ProviderError,
    Reject,
    RunCancelled,
    ToolContext,
    Usage,
    UsageError,
    tool,
)
from covo_fsm.policies import RetryMiddleware
from covo_fsm.stores import SQLiteStore
from covo_fsm.testing import ScriptedProvider, call
from tests.support import ROOT, record


def relaying(*calls):
    """A model that makes these calls, then answers with their results. A reply costs 1 + 1."""

    def reply(request):
        results = [message.text for message in request.messages if message.role == "tool"]
        return [Usage(1, 1), *([" | ".join(results)] if results else calls)]

    return ScriptedProvider(reply)


def above(child, levels=1, *, also=(), tool_options=None, **options):
    for level in range(levels, 0, -1):
        tools = [child.as_tool("ask", "Ask.", **tool_options or {})]
        calls = [call("ask", prompt="go")]
        if level == 1:
            tools, calls = [*tools, *also], [*calls, *(call(each.name) for each in also)]
        child = Agent(relaying(*calls), tools=tools, **(options if level == 1 else {}))
    return child


def payer(paid, *amounts):
    @tool(needs_approval=lambda context: context.arguments["euros"] > 5)
    async def pay(euros: int) -> str:
        paid.append(euros)
        return f"paid {euros}"

    return Agent(relaying(*(call("pay", euros=euros) for euros in amounts)), tools=[pay])


def stuck():
    inside, left = asyncio.Event(), []

    async def wait() -> None:
        inside.set()
        try:
            await asyncio.Event().wait()
        finally:
            left.append(True)

    return Agent(relaying(call("wait")), tools=[wait]), inside, left


nested = pytest.mark.parametrize("levels", [1, 2, 3])


async def test_the_child_has_its_own_run_which_names_the_parent_and_gets_its_deps():
    def whose(context: ToolContext) -> str:
        return f"{context.deps} {len(context.messages)}"

    child = Agent(relaying(call("whose")), tools=[whose])
    parent = above(child)
    inner, outer = record(child), record(parent)
    result = await parent.run("Hello", deps="ours", session_id="s")
    assert result.output == "ours 2"
    assert inner[0].parent_run_id == result.run_id != inner[0].run_id
    assert [event.seq for event in inner] == list(range(len(inner)))
    assert {event.run_id for event in outer} == {result.run_id}
    assert await child.sessions() == []


@nested
async def test_usage_adds_up(levels):
    result = await above(payer([], 1), levels).run("Hello")
    assert result.usage == Usage(2 * levels + 2, 2 * levels + 2)


@nested
async def test_usage_is_counted_once_across_a_pause(levels):
    agent = above(payer([], 10), levels)
    paused = await agent.run("Hello")
    done = await agent.resume(paused.session_id, {paused.pending[0].id: Approve()})
    assert paused.usage == done.usage == Usage(levels + 1, levels + 1)


@nested
async def test_cancellation_passes_down_and_keeps_the_usage(levels):
    child, inside, left = stuck()
    events = record(child)
    run = await above(child, levels).start("Hello")
    await inside.wait()
    run.cancel()
    with pytest.raises(RunCancelled) as caught:
        await run.result()
    assert left and (events[-1].type, events[-1].status) == ("agent_end", "cancelled")
    assert caught.value.result.usage == Usage(levels + 1, levels + 1)


async def test_a_timeout_stops_the_child():
    child, _, left = stuck()
    result = await above(child, tool_options={"timeout": 0.2}).run("Hello")
    assert left and "outcome unknown" in result.output


@pytest.mark.parametrize("error", [ProviderError("hunter2"), RuntimeError("hunter2")])
async def test_the_parent_learns_that_the_child_failed_and_what_it_had_done(error, caplog):
    def send() -> str:
        return "sent"

    model = ScriptedProvider([[Usage(5, 0), call("send")], [Usage(7, 0), error]])
    result = await above(Agent(model, tools=[send])).run("Hello")
    assert result.output == (
        "The agent failed before it had an answer. Its calls may have taken effect: send."
    )
    assert "hunter2" in caplog.text
    assert result.usage == Usage(14, 2)


async def test_the_parent_learns_that_the_child_ran_out_of_turns():
    child = Agent(ScriptedProvider(lambda _: call("missing")), max_turns=2)
    assert (await above(child).run("Hello")).output == "The agent ran out of turns."


async def test_the_parent_learns_why_the_child_was_denied():
    class Closed(BaseLifecycleHook):
        def before_any_run(self, context):
            raise Deny("Not today.")

    parent = above(Agent(relaying(), hooks=[Closed()]))
    events = record(parent)
    assert (await parent.run("Hello")).output == "Not today."
    assert [e.status for e in events if e.type == "tool_execution_end"] == ["denied"]


@dataclass
class Plain:
    city: str


class Checked(pydantic.BaseModel):
    city: str


@pytest.mark.parametrize("kind", [Plain, Checked])
async def test_typed_output_is_a_value_for_code_and_json_for_the_model(kind):
    parent = above(Agent(ScriptedProvider(lambda _: '{"city": "Oslo"}'), output_type=kind))
    assert await parent.invoke_tool("ask", {"prompt": "Where?"}) == kind(city="Oslo")
    assert (await parent.run("Hello")).output == '{"city":"Oslo"}'


@nested
async def test_approvals_are_answered_in_parts_and_no_call_runs_twice(levels):
    agent = above(payer(paid := [], 1, 10, 20, 30), levels)
    ten, twenty, thirty = (await agent.run("Hello", session_id="s")).pending
    assert (ten.name, ten.arguments, paid) == ("pay", {"euros": 10}, [1])
    assert (await agent.resume("s")).pending == (ten, twenty, thirty)
    assert (await agent.resume("s", {thirty.id: Approve({"euros": 25})})).pending == (ten, twenty)
    with pytest.raises(UsageError, match="not pending"):
        await agent.resume("s", {thirty.id: Approve()})
    result = await agent.resume("s", {ten.id: Approve(), twenty.id: Reject("Too much.")})
    assert paid == [1, 25, 10]
    assert "Too much." in result.output and "changed the arguments" in result.output


async def test_two_children_pause_side_by_side_with_ids_of_their_own():
    tools = [payer(paid := [], 10).as_tool("ask", "Ask.")]
    agent = Agent(relaying(call("ask", prompt="a"), call("ask", prompt="b")), tools=tools)
    first, second = (await agent.run("Hello", session_id="s")).pending
    assert (await agent.resume("s", {second.id: Approve()})).pending == (first,)
    result = await agent.resume("s", {first.id: Reject("No.")})
    assert paid == [10] and result.output.endswith("No. | paid 10")


@nested
async def test_an_invalid_edit_is_raised_and_can_be_decided_again(levels):
    agent = above(payer(paid := [], 1, 10), levels)
    (waiting,) = (await agent.run("Hello", session_id="s")).pending
    with pytest.raises(InvalidArguments, match="euros"):
        await agent.resume("s", {waiting.id: Approve({"euros": "many"})})
    assert await agent.pending("s") == [waiting]
    assert (await agent.resume("s")).pending == (waiting,)
    assert (await agent.resume("s", {waiting.id: Approve()})).output == "paid 1 | paid 10"
    assert paid == [1, 10]


@nested
async def test_an_invalid_edit_is_raised_before_any_sibling_runs(levels):
    @tool(needs_approval=True)
    async def ship() -> str:
        done.append("shipped")
        return "shipped"

    agent = above(payer(done := [], 10, 20), levels, also=[ship])
    ten, twenty, outer = (await agent.run("Hello", session_id="s")).pending
    stored, rest = await agent.store.read("s"), {twenty.id: Approve(), outer.id: Approve()}
    with pytest.raises(InvalidArguments):
        await agent.resume("s", {ten.id: Approve({}), **rest})
    assert done == [] and await agent.store.read("s") == stored
    result = await agent.resume("s", {ten.id: Approve(), **rest})
    assert result.output == "paid 10 | paid 20 | shipped"


async def test_a_tool_that_needs_approval_itself_is_asked_about_once():
    agent = above(payer(paid := [], 10), tool_options={"needs_approval": True})
    result = await agent.run("Hello", session_id="s")
    for name in ("ask", "pay"):
        assert [waiting.name for waiting in result.pending] == [name]
        result = await agent.resume("s", {result.pending[0].id: Approve()})
    assert (result.output, paid) == ("paid 10", [10])


async def test_a_pause_is_not_retried_as_if_it_were_a_failure():
    options = {"tool_options": {"idempotent": True}, "middleware": [RetryMiddleware(wait=0)]}
    result = await above(payer(paid := [], 1, 10), **options).run("Hello")
    assert (result.status, paid) == ("paused", [1])


@nested
async def test_a_new_prompt_supersedes_a_paused_child(levels):
    agent = above(payer(paid := [], 1, 10), levels)
    (waiting,) = (await agent.run("Hello", session_id="s")).pending
    assert "ran in part" in (await agent.run("Never mind", session_id="s")).output
    with pytest.raises(UsageError, match="not pending"):
        await agent.resume("s", {waiting.id: Approve()})
    assert paid == [1]


APPROVER = """
import os, sys
from covo_fsm import Approve
from covo_fsm.stores import SQLiteStore
from tests.test_subagent import above, payer

class Paid:
    def append(self, euros):
        print(euros, flush=True)
        if sys.argv[2] == "crash":
            os._exit(0)

with above(payer(Paid(), 1, 10), 2, store=SQLiteStore(sys.argv[1])) as agent:
    agent.resume_sync("s", {agent.pending_sync("s")[0].id: Approve()})
"""


@pytest.mark.parametrize(("ending", "told"), [("finish", "paid 10"), ("crash", "outcome unknown")])
async def test_a_call_approved_in_another_process_runs_once(tmp_path, ending, told):
    path = tmp_path / "agent.db"
    async with above(payer(paid := [], 1, 10), 2, store=SQLiteStore(path)) as agent:
        await agent.run("Hello", session_id="s")
        command = [sys.executable, "-c", APPROVER, path, ending]
        assert subprocess.check_output(command, cwd=ROOT, text=True) == "10\n"
        assert told in (await agent.resume("s")).output
    assert paid == [1]


@pytest.mark.parametrize(("outer", "inner", "runs"), [(5, 5, 5), (1, 5, 1), (5, 2, 2)])
async def test_depth_is_bounded_by_the_lowest_limit_on_the_way(outer, inner, runs):
    class Itself:
        name = "itself"

        def tools(self):
            return [child.as_tool("ask", "Ask.", max_depth=inner)]

    child = Agent(relaying(call("ask", prompt="go")), extensions=[Itself()])
    events = record(child)
    result = await above(child, tool_options={"max_depth": outer}).run("Hello")
    assert "Do this yourself" in result.output
    assert sum(event.type == "agent_start" for event in events) == runs


@pytest.mark.parametrize("max_depth", [0, None, "3"])
def test_a_bad_max_depth_is_refused_at_once(max_depth):
    with pytest.raises(UsageError, match="max_depth"):
        Agent().as_tool("ask", "Ask.", max_depth=max_depth)
