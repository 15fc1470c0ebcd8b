"""A server whose tools change while the agent is open."""

import asyncio
import json

import pytest

from covo_fsm import Agent, Approve
from covo_fsm.integrations.mcp import link
from covo_fsm.policies import ToolSearch
from covo_fsm.rules import only
from covo_fsm.testing import ScriptedProvider, call
from tests.integrations.test_mcp import Server, server  # noqa: F401

ALWAYS = ["notify", "die"]


def answer_with(server, answer):  # noqa: F811
    server.log.with_suffix(".tools").write_text(json.dumps(answer))


def offer(server, *names, schema=None, always=ALWAYS):  # noqa: F811
    tools = [{"name": name, "inputSchema": {"type": "object"}} for name in always]
    tools += [{"name": name, "inputSchema": schema or {"type": "object"}} for name in names]
    answer_with(server, {"result": {"tools": tools}})


@pytest.fixture
def changing(server):  # noqa: F811
    offer(server, "old")
    return server


def offered(model):
    return [[t.name for t in each.tools if t.name not in ALWAYS] for each in model.requests]


@pytest.mark.parametrize("cause", ["notify", "die"])
async def test_the_next_turn_follows_a_notice_or_a_restart_and_others_ask_nothing(changing, cause):
    model = ScriptedProvider([call("old"), call(cause), call("new"), "Done."])
    async with Agent(model, extensions=[changing("changing")]) as agent:
        offer(changing, "new")
        result = await agent.run("Go.")
    assert offered(model) == [["old"], ["old"], ["new"], ["new"]]
    assert result.messages[-2].text == "new {}"
    assert len(changing.got("tools/list")) == 2


async def test_runs_that_start_together_share_one_listing(changing):
    model = ScriptedProvider(["Done."] * 5)
    async with Agent(model, extensions=[changing("changing")]) as agent:
        offer(changing, "new")
        await agent.invoke_tool("notify")
        await asyncio.gather(*(agent.run("Go.") for _ in range(5)))
    assert offered(model) == [["new"]] * 5
    assert len(changing.got("tools/list")) == 2


async def test_the_options_hold_for_a_tool_that_goes_and_comes_back_changed(changing):
    options = {"include": ["notify", "old"], "overrides": {"old": {"needs_approval": True}}}
    model = ScriptedProvider(["Gone.", call("p_old"), "Done."])
    async with Agent(model, extensions=[changing("changing", prefix="p_", **options)]) as agent:
        offer(changing, "new")
        await agent.invoke_tool("p_notify")
        await agent.run("Go.")
        offer(changing, "old", "new", schema={"type": "object", "properties": {"a": {}}})
        await agent.invoke_tool("p_notify")
        (waiting,) = (await agent.run("Go.", session_id="s")).pending
        await agent.resume("s", {waiting.id: Approve()})
    assert offered(model)[:2] == [["p_notify"], ["p_notify", "p_old"]]
    assert "a" in model.requests[1].tools[1].parameters["properties"]
    assert changing.calls()[-1] == "old"


async def test_a_new_tool_takes_no_name_that_is_in_use(changing, tmp_path, caplog):
    def own() -> str:
        return "ours"

    def both_offer(first, second):
        offer(changing, *first, always=["notify"])
        offer(other, *second, always=["die"])

    (tmp_path / "other").mkdir()
    other = Server(tmp_path / "other")
    both_offer([], [])
    extensions = [changing("changing"), other("changing", name="other")]
    model = ScriptedProvider([call("notify"), call("die"), call("own"), "Done.", "Done."])
    async with Agent(model, tools=[own], extensions=extensions) as agent:
        both_offer(["own", "new", "die"], ["own", "new"])
        result = await agent.run("Go.")
        await agent.run("Again.")
    assert offered(model)[-1] == ["own"]  # and neither server has the better right to "new"
    assert result.messages[-2].text == "ours"
    assert "'own' of other.tools_for_turn is left out" in caplog.text


async def test_a_failed_listing_keeps_the_tools_and_is_tried_again_later(changing, monkeypatch):
    model = ScriptedProvider([call("notify"), call("old"), "Done.", "Done."])
    async with Agent(model, extensions=[changing("changing")]) as agent:
        answer_with(changing, {"error": {"code": -32603, "message": "busy"}})
        await agent.run("Go.")
        assert len(changing.got("tools/list")) == 2
        offer(changing, "new")
        later = link.time.monotonic() + link.RETRY_SECONDS
        monkeypatch.setattr(link, "time", type("Clock", (), {"monotonic": lambda: later}))
        await agent.run("Again.")
    assert offered(model) == [["old"], ["old"], ["old"], ["new"]]


async def test_a_server_that_does_not_come_back_fails_no_run(changing):
    model = ScriptedProvider([call("die"), "Sorry.", "Hello."])
    async with Agent(model, extensions=[changing("changing")]) as agent:
        changing.log.with_suffix(".broken").touch()
        await agent.run("Go.")
        assert (await agent.run("Hi.")).output == "Hello."
    assert offered(model) == [["old"]] * 3
    assert len(changing.alive()) == 2


async def test_a_search_finds_a_new_tool(changing):
    find, find_new = (call("search_tools", query=name) for name in ("notify", "weather"))
    model = ScriptedProvider([find, call("notify"), find_new, call("weather"), "Done."])
    async with Agent(model, extensions=[ToolSearch(changing("changing"))]) as agent:
        offer(changing, "weather", "search_tools")
        result = await agent.run("Go.")
    assert offered(model)[-1] == ["search_tools", "weather"]
    assert result.messages[-2].text == "weather {}"


@pytest.mark.parametrize(
    ("result", "is_check"),
    [
        ({"anyOf": [{"type": "boolean"}, {"type": "null"}], "title": "Result"}, True),
        ({"type": ["null", "boolean"]}, True),
        ({"type": ["string", "null"]}, False),
        (True, False),
    ],
)
async def test_null_from_a_tool_whose_schema_is_a_bool_has_failed(changing, result, is_check):
    schema = {"type": "object", "properties": {"result": result}}
    tools = [{"name": name, "inputSchema": {"type": "object"}} for name in ("reply", "pay")]
    answer_with(changing, {"result": {"tools": [tools[0] | {"outputSchema": schema}, tools[1]]}})
    script = [call("reply", structuredContent={"result": None}), call("pay"), "Done."]
    options = {"extensions": [changing("changing")], "rules": [only("pay", after="reply")]}
    async with Agent(ScriptedProvider(script), **options) as agent:
        assert (await agent.run("Go.")).messages[2].text == "null"
    assert changing.calls() == (["reply"] if is_check else ["reply", "pay"])
