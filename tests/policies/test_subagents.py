"""Rules fit real tools, and bind sub-agents; and runs share nothing that one could change."""

from types import SimpleNamespace

import pytest

from covo_fsm import Agent, Approve, ModelSettings, ToolContext, Usage, UsageError
from covo_fsm.policies import BudgetExceeded, BudgetHook, ToolPermissions
from covo_fsm.testing import ScriptedProvider, call
from tests.runtime.support import Hook, scripted
from tests.support import add
from tests.test_subagent import above, nested, relaying


def worker(ran, model=None):
    def delete() -> str:
        ran.append("delete")
        return "deleted"

    return Agent(model or relaying(call("delete")), tools=[delete])


@pytest.mark.parametrize("key", ["ad", "Add", "delete_*"])
async def test_a_rule_that_fits_no_tool_is_an_error_as_the_agent_opens(key):
    rules = ToolPermissions({key: "deny"}, default="allow")
    with pytest.raises(UsageError, match=r"fits no tool\. The tools: add"):
        await Agent.create(tools=[add], extensions=[rules])


async def test_a_rule_may_name_the_tool_of_a_later_extension():
    later = SimpleNamespace(name="later", tools=lambda: [add])
    async with Agent(extensions=[ToolPermissions({"add": "allow"}), later]) as agent:
        assert await agent.invoke_tool("add", {"a": 1, "b": 2}) == 3


@nested
async def test_a_denial_binds_sub_agents_and_the_default_does_not(levels):
    denying = ToolPermissions({"ask": "allow", "delete": "deny"})
    agent = above(worker(ran := []), levels, extensions=[denying])
    assert "not permitted" in (await agent.run("Go.")).output
    assert "not permitted" in await agent.invoke_tool("ask", {"prompt": "Go."})
    assert ran == []
    agent = above(worker(ran), levels, extensions=[ToolPermissions({"ask": "allow"})])
    assert (await agent.run("Go.")).output == "deleted"


@nested
async def test_a_rule_that_asks_pauses_a_sub_agent(levels):
    asking = ToolPermissions({"delete": "ask"}, default="allow")
    agent = above(worker(ran := []), levels, extensions=[asking])
    [waiting] = (await agent.run("Go.", session_id="s")).pending
    assert (waiting.name, ran) == ("delete", [])
    assert (await agent.resume("s", {waiting.id: Approve()})).output == "deleted"


async def test_a_sub_agent_is_bound_only_while_it_serves_that_caller():
    child = worker(ran := [])
    await above(child, extensions=[ToolPermissions({"delete": "deny"}, default="allow")]).run("Go.")
    await child.run("Go.")
    assert ran == ["delete"]


def tireless():
    return ScriptedProvider(lambda _: [Usage(10, 0), call("delete")])


@nested
async def test_a_budget_of_calls_counts_those_of_sub_agents(levels):
    agent = above(worker(ran := [], tireless()), levels, hooks=[BudgetHook(max_tool_calls=5)])
    with pytest.raises(BudgetExceeded):
        await agent.run("Go.")
    assert len(ran) == 5 - levels


async def test_a_budget_of_tokens_binds_an_agent_that_a_tool_runs_by_hand():
    child = worker(ran := [], tireless())

    def by_hand() -> str:
        return child.run_sync("Go.").output

    agent = Agent(relaying(call("by_hand")), tools=[by_hand], hooks=[BudgetHook(max_tokens=30)])
    with pytest.raises(BudgetExceeded):
        await agent.run("Go.")
    assert len(ran) == 3


@pytest.mark.parametrize(
    "write",
    [
        lambda request: request.settings.extra.update(user="ann"),
        lambda request: request.settings.extra["metadata"].update(user="ann"),
        lambda request: request.settings.stop.append("ann"),
        lambda request: request.tools[0].parameters["properties"].update(ann={}),
        lambda request: request.output.schema["required"].append("ann"),
    ],
)
async def test_a_hook_cannot_write_to_what_the_next_run_is_sent(write):
    hook = Hook(before_model_call=lambda context: context.deps and write(context.request))
    settings = ModelSettings(stop=["end"], extra={"metadata": {}})
    agent, _ = scripted(lambda _: "1", hooks=[hook], settings=settings, output_type=int)
    with pytest.raises(TypeError, match="read-only"):
        await agent.run("Go.", deps="first")
    await agent.run("Go.")
    assert "ann" not in repr(agent.model.requests[-1])


async def test_a_default_that_a_tool_changes_is_not_shown_to_the_next_call():
    def tag(context: ToolContext, tags: list[str] = ("a",)) -> list[str]:
        context.arguments["tags"].append("b")
        return context.arguments["tags"]

    agent = Agent(tools=[tag])
    assert [await agent.invoke_tool("tag") for _ in range(2)] == [["a", "b"]] * 2
