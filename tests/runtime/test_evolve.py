"""Copies of an agent, and what an extension can see of its agent."""

import asyncio
import gc

import pytest

from covo_fsm import Agent, InvalidArguments, ModelSettings, RunCancelled, UsageError, tool
from covo_fsm.stores import MemoryStore
from covo_fsm.testing import ScriptedProvider, call
from tests.runtime.support import scripted
from tests.support import add, record


class Counting:
    def __init__(self, name="counting"):
        self.name, self.log = name, []

    def init(self, agent):
        self.log.append("init")

    def dispose(self):
        self.log.append("dispose")

    def tools(self):
        return [tool(lambda: "pong", name=f"{self.name}_ping")]

    def snapshot_events(self, context):
        return [("count", {"messages": len(context.messages), "deps": context.deps})]


async def test_a_copy_has_the_changes_and_shares_the_rest():
    agent, events = scripted(lambda _: "1", system_prompt="Old.", settings=ModelSettings(seed=1))
    copy = agent.evolve(system_prompt="New.", output_type=int, tools=[])
    assert (await copy.run("Go.", session_id="s")).output == 1
    assert events == [] and (await agent.run("Go.", session_id="s")).output == "1"
    new, old = agent.model.requests
    assert (new.system_prompt, new.tools, new.settings.seed) == ("New.", (), 1)
    assert (old.system_prompt, len(old.tools), len(old.messages)) == ("Old.", 1, 3)


@pytest.mark.parametrize(
    ("changes", "error"), [({"max_turn": 1}, TypeError), ({"max_turns": 0}, UsageError)]
)
def test_a_bad_change_is_refused(changes, error):
    with pytest.raises(error, match="max_turn"):
        Agent().evolve(**changes)


async def test_copies_share_an_open_extension_which_closes_with_the_original():
    async with Agent(extensions=[extension := Counting()]) as agent:
        kept = agent.evolve(max_turns=1)
        assert await kept.invoke_tool("counting_ping") == "pong"
        async with agent.evolve(extensions=[*agent.extensions, extra := Counting("extra")]) as more:
            assert [each.name for each in more.tools] == ["counting_ping", "extra_ping"]
        assert (extension.log, extra.log) == (["init"], ["init", "dispose"])
    assert extension.log == ["init", "dispose"]
    async with kept:
        assert await kept.invoke_tool("counting_ping") == "pong"
    assert extension.log == ["init", "dispose"] * 2


async def test_an_extension_stays_open_for_a_copy_that_is():
    agent = await Agent.create(extensions=[extension := Counting()])
    async with agent.evolve(tools=[*agent.tools, add]) as copy:
        await agent.aclose()
        del agent
        gc.collect()
        assert await copy.invoke_tool("counting_ping") == "pong" and extension.log == ["init"]
    assert extension.log == ["init", "dispose"]


async def test_an_init_sees_and_invokes_the_tools_before_it():
    class Second(Counting):
        async def init(self, agent):
            self.log += [[each.name for each in agent.tools], await agent.invoke_tool("first_ping")]
            with pytest.raises(InvalidArguments):
                await agent.invoke_tool("third_ping")

    second = Second("second")
    async with Agent(
        tools=[add], extensions=[Counting("first"), second, Counting("third")]
    ) as agent:
        assert second.log == [["add", "first_ping"], "pong"]
        assert len(agent.tools) == 4 and "third_ping" in agent.tools
        assert agent.tools["add"].description == "Add two integers"


async def test_a_session_with_no_run_has_snapshots():
    agent = Agent(ScriptedProvider(["ok"]), extensions=[Counting()])
    await agent.run("Go.", session_id="s")
    events = record(agent)
    [snapshot] = await agent.snapshots("s", deps="ann")
    assert (snapshot.name, snapshot.data) == ("count", {"messages": 2, "deps": "ann"})
    assert (snapshot.session_id, snapshot.seq, events) == ("s", None, [])


async def test_invoke_tool_takes_json_text():
    agent = Agent(tools=[add])
    assert await agent.invoke_tool("add", '{"a": 1, "b": 2}') == 3
    for text in ('{"a": 1, "b":', "[1, 2]"):
        with pytest.raises(InvalidArguments, match="JSON"):
            await agent.invoke_tool("add", text)


async def test_an_extension_never_gets_one_tenants_copy():
    class Keeping(Counting):
        def init(self, agent):
            self.log += [agent, [each.name for each in agent.tools]]

    base = Agent(extensions=[Counting(), extension := Keeping("keeping")])
    for _ in range(2):
        await base.evolve(store=MemoryStore(), tools=[add]).invoke_tool("keeping_ping")
    assert extension.log == [base, ["counting_ping"]]
    assert "keeping_ping" in base.evolve(max_turns=1).tools


async def test_two_copies_cannot_share_an_extension_that_the_original_lacks():
    base, extension = Agent(), Counting()
    async with base.evolve(extensions=[extension]):
        with pytest.raises(UsageError, match="in use"):
            await base.evolve(extensions=[extension]).invoke_tool("counting_ping")


async def test_closing_the_original_stops_a_copy_that_no_one_will_close():
    async def wait():
        started.set()
        await asyncio.Event().wait()

    started, extension = asyncio.Event(), Counting()
    base = Agent(ScriptedProvider([call("wait")]), tools=[wait], extensions=[extension])
    running = asyncio.create_task(base.evolve(max_turns=3).run("Go."))
    await started.wait()
    async with base.evolve(max_turns=4):
        pass
    assert extension.log == ["init"] and not running.done()
    await base.aclose()
    assert extension.log == ["init", "dispose"]
    with pytest.raises(RunCancelled):
        await running
