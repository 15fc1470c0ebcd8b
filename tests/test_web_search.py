"""`WebSearch` and citations, where they meet sessions, rules, traces and the test kit."""

import pytest

from covo_fsm import Agent, AssistantMessage, Citation, Flow, UsageError, WebSearch
from covo_fsm.policies import AuditHook, JsonlSink, Redactor, ToolPermissions
from covo_fsm.rules import at_most, never
from covo_fsm.testing import ScriptedProvider
from covo_fsm.tracing import Tracer, Traces, replay
from tests.providers.mocks import Mock
from tests.support import add

SEARCH = WebSearch()


class Plain:
    async def stream(self, request):
        raise AssertionError("it was asked")
        yield


def later_stage(model):
    flow = Flow()
    flow.stage("talk")
    flow.stage("research", tools=[SEARCH], model=model)
    flow.handoff("talk", "research", "To look things up.")
    return Agent(ScriptedProvider(["ok"]), flow=flow)


@pytest.mark.parametrize("model", [Plain(), Mock().model()])
@pytest.mark.parametrize(
    "build",
    [
        lambda model: Agent(model, tools=[SEARCH]),
        lambda model: Agent([ScriptedProvider(["ok"]), model], tools=[SEARCH]),
        later_stage,
    ],
)
async def test_a_model_with_no_search_is_refused_before_anything_is_stored(build, model):
    agent = build(model)
    with pytest.raises(UsageError, match="cannot run WebSearch"):
        await agent.run("hi", session_id="s")
    assert not await agent.config.store.read("s")


@pytest.mark.parametrize("in_subagent", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"rules": [at_most(1, SEARCH)]},
        {"rules": [never(add, after="web_search")]},
        {"extensions": [ToolPermissions({"web_search": "ask"})]},
        {"extensions": [ToolPermissions({"web_*": "deny"})]},
    ],
)
async def test_nothing_may_seem_to_govern_it(options, in_subagent):
    model = ScriptedProvider(["ok"])
    search = Agent(model, tools=[SEARCH]).as_tool("ask", "Ask") if in_subagent else SEARCH
    with pytest.raises(UsageError, match="runs at the provider"):
        await Agent(model, tools=[add, search], **options).run("hi")


def test_it_takes_no_edge():
    with pytest.raises(UsageError, match="runs at the provider"):
        Flow().edge("a", "b", on=SEARCH, unknown="stay")


async def test_sources_are_masked_in_traces_and_audits_and_are_replayed(tmp_path):
    secret = "sk-ant-api03-" + "a1B2" * 12
    source = Citation(f"https://a.test/?key={secret}", f"The key {secret}")
    tracer = Tracer(tmp_path / "traces.db")
    audit = AuditHook(JsonlSink(tmp_path / "audit.jsonl"), redact=Redactor())
    model = ScriptedProvider([AssistantMessage("So.", citations=[source])])
    async with Agent(model, tools=[SEARCH], hooks=[audit]) as agent:
        agent.subscribe(tracer)
        result = await agent.run("hi")
    run = Traces(tmp_path / "traces.db").load(result.run_id)
    for kept in (repr(run.events), (tmp_path / "audit.jsonl").read_text()):
        assert "https://a.test/" in kept
        assert secret not in kept
    again = await replay(run, Agent(tools=[SEARCH]))
    again.assert_same()
    [end] = [event for event in again.events if event.type == "message_end"]
    assert len(end.message.citations) == 1
