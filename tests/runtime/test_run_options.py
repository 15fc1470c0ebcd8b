"""A run's own options, tools that are chosen for each turn, and tools that end the run."""

from dataclasses import dataclass

import pytest

from covo_fsm import (
    Agent,
    Approve,
    Deferred,
    Deny,
    MaxTurnsExceeded,
    Result,
    ToolContext,
    ToolError,
    UsageError,
    tool,
)
from covo_fsm.policies import ToolPermissions, ToolSearch
from covo_fsm.rules import always, at_most
from covo_fsm.testing import call, prove
from tests.flows.support import calls, checkout, noting, replying, shop, skips
from tests.support import add, record


@dataclass
class City:
    name: str


def offered(agent, request=-1):
    return [each.name for each in agent.model.requests[request].tools]


class Extra:
    name = "extra"

    def tools(self):
        return [tool(add, name="extra")]

    def system_prompt_suffix(self):
        return "Suffix."


async def test_they_hold_for_one_run_and_leave_what_others_add():
    agent = shop(flow=checkout, more=[add], extensions=[Extra()], system_prompt="Usual.")
    agent.model.queue.append('{"name": "Oslo"}')
    own = {"tools": [tool(add, name="plus")], "system_prompt": "Own.", "output_type": City}
    assert (await agent.run("Go.", **own)).output == City("Oslo")
    assert sorted(offered(agent)) == ["extra", "plus", "verify"]
    assert agent.model.requests[-1].system_prompt == "Own.\n\nIn identify.\n\nSuffix."
    assert (await agent.run("Go.")).output == "done"
    assert sorted(offered(agent)) == ["add", "extra", "verify"]
    await agent.run("Go.", tools=[], system_prompt="")
    assert sorted(offered(agent)) == ["extra", "verify"]
    agent.model.queue += [call("add", a=1, b=2)] * 2
    with pytest.raises(MaxTurnsExceeded, match="after 2 turns"):
        await agent.run("Go.", max_turns=2)


async def test_a_runs_tools_are_no_way_round_the_flow_or_the_rules():
    agent, ran = shop(flow=checkout), []
    pay = noting(ran, "pay")
    for tools in ([pay], lambda _: [pay], [Agent(tools=[pay]).as_tool("clerk", "Pays.")]):
        with pytest.raises(UsageError, match="'pay'"):
            await agent.run("Go.", tools=tools)
    agent = shop(rules=[at_most(1, "pay", same="order")])
    agent.model.queue += calls("pay pay")
    await agent.run("Go.", tools=[pay])
    assert ran == ["pay"]
    with pytest.raises(UsageError, match="no argument 'order'"):
        await agent.run("Go.", tools=[tool(add, name="pay")])


@pytest.mark.parametrize("options", [{"max_turns": 0}, {"tools": add}, {"system_prompt": 3}])
async def test_a_bad_option_stores_nothing(options):
    with pytest.raises(UsageError):
        await (agent := shop()).run("Go.", session_id="s", **options)
    assert await agent.sessions() == []


async def test_an_approval_is_not_spent_without_the_runs_tools():
    agent, ran = shop(tools=""), []
    tools = [noting(ran, "pay", needs_approval=True)]
    agent.model.queue += calls("pay")
    (pending,) = (await agent.run("Go.", session_id="s", tools=tools)).pending
    with pytest.raises(UsageError, match="no tool 'pay'"):
        await agent.resume("s", {pending.id: Approve()})
    await agent.resume("s", {pending.id: Approve()}, tools=tools)
    assert ran == ["pay"]


def log_in(context: ToolContext):
    context.state["user"] = "ada"


async def test_tools_are_chosen_anew_for_each_turn():
    pay = noting(ran := [], "pay", needs_approval=True)

    async def choose(context):
        return [pay] if context.state.get("user") == context.deps else [log_in]

    permissions = ToolPermissions({"pay": "allow", "log_in": "allow"})
    options = {"tools": choose, "rules": [at_most(1, pay)], "extensions": [permissions]}
    agent = Agent(replying(call("pay"), call("log_in"), call("pay"), call("pay")), **options)
    agent.events = record(agent)
    (pending,) = (await agent.run("Go.", session_id="s", deps="ada")).pending
    assert [offered(agent, n) for n in range(3)] == [["log_in"], ["log_in"], ["pay"]]
    with pytest.raises(UsageError, match="no tool 'pay'"):
        await agent.resume("s", {pending.id: Approve()}, deps="eve")
    await agent.resume("s", {pending.id: Approve()}, deps="ada")
    assert ran == ["pay"]
    assert skips(agent) == [("pay", "invalid"), ("pay", "pending"), ("pay", "denied")]
    assert await agent.invoke_tool("log_in", deps="ada") is None
    prove(agent, holds=[at_most(1, pay)], reaches=[pay])


async def test_a_function_that_gives_no_list_fails_the_run():
    with pytest.raises(UsageError, match="what tools returns must be a list"):
        await Agent(replying(), tools=lambda _: None).run("Go.")


def catalogue(ran):
    things = [
        f"{size}{thing}"
        for size in ("", "big", "old")
        for thing in ("Invoice", "Ticket", "User", "Query")
    ]
    made = [
        noting(ran, f"{verb}_{thing}") for verb in ("create", "delete", "list") for thing in things
    ]
    return [*made, tool(add, description="Works out the sum of two numbers.")]


async def test_a_tool_search_offers_what_it_has_found_for_the_rest_of_the_session():
    search = ToolSearch(catalogue(ran := []), max_results=2, max_offered=3)
    agent = shop(tools="", extensions=[search], rules=[at_most(1, "delete_oldTicket")])
    found = call("search_tools", query="deleting old tickets")
    await agent.play(*calls("delete_oldTicket"), found, *calls("delete_oldTicket delete_oldTicket"))
    assert (offered(agent, 0), offered(agent)[:2]) == (
        ["search_tools"],
        ["search_tools", "delete_oldTicket"],
    )
    assert ran == ["delete_oldTicket"]
    await agent.play(call("search_tools", query="sums"), call("search_tools", query="list_Query"))
    assert offered(agent)[1:3] == ["add", "list_Query"] and len(offered(agent)) == 4
    result = await agent.play(call("search_tools", query="weather"), session_id="other")
    assert result.messages[2].is_error and offered(agent) == ["search_tools"]


@tool(ends_run=True)
def pick(name: str) -> City:
    if not name:
        raise ToolError("Give a name.")
    return City(name)


@pytest.mark.parametrize("output_type", [str, City])
async def test_a_tool_may_end_the_run_and_its_output_outlasts_a_restart(output_type):
    agent = shop(more=[pick], output_type=output_type)
    result = await agent.play(call("pick", name=""), [call("pick", name="Oslo"), *calls("pay")])
    assert (result.output, len(agent.model.requests), agent.ran) == (City("Oslo"), 2, ["pay"])
    fresh = shop(more=[pick], store=agent.store, output_type=output_type)
    assert (await fresh.resume("s")).output == City("Oslo") and not fresh.model.requests
    assert (await fresh.play(call("pick", name="Rome"))).output == City("Rome")


async def test_it_ends_the_run_only_once_the_calls_beside_it_are_settled():
    agent = shop(more=[pick], asking="pay")
    (pending,) = (await agent.play([call("pick", name="Oslo"), call("pay")])).pending
    assert (await agent.resume("s", {pending.id: Approve()})).output == City("Oslo")


async def test_its_result_may_come_from_outside():
    @tool(ends_run=True)
    def ask():
        raise Deferred

    agent = shop(more=[ask])
    (pending,) = (await agent.play(call("ask"))).pending
    assert (await agent.resume("s", {pending.id: Result({"age": 7})})).output == {"age": 7}


async def test_it_is_no_way_round_a_debt_or_the_validator():
    def not_rome(city):
        if city == City("Rome"):
            raise Deny("Not Rome.")

    agent = shop(more=[pick], rules=[always("verify", after="pay")], validate_output=not_rome)
    picks = [call("pick", name=name) for name in ("Oslo", "Rome", "Bern")]
    result = await agent.play(*calls("pay"), picks[0], *calls("verify"), *picks[1:])
    assert result.output == City("Bern")
    assert "verify must succeed" in agent.model.requests[2].messages[-1].text
    assert "Not Rome." in agent.model.requests[4].messages[-1].text
