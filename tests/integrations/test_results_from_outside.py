"""What the readers of events and of history make of deferred calls and rewinds."""

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from covo_fsm import Agent, AssistantMessage, Deferred, Reject, Result, UserMessage, call_notes
from covo_fsm.diagrams import sequence_diagram
from covo_fsm.integrations.otel import OpenTelemetryHook
from covo_fsm.policies import AuditHook, CompactionHook, Trim
from covo_fsm.policies.compaction import split
from covo_fsm.testing import ScriptedProvider, call
from tests.support import record


async def render() -> str:
    raise Deferred


async def story(*hooks):
    """A result in time, a late one, one given up, a sub-agent's, and then a rewind."""
    helper = Agent(ScriptedProvider([call("render"), "Done."]), tools=[render])
    replies = [
        [call("render")] * 3,
        "Not yet.",
        "Here.",
        "Fine.",
        call("helper", prompt="Go"),
        "OK",
    ]
    tools = [render, helper.as_tool("helper", "Helps.")]
    agent = Agent(ScriptedProvider(replies), tools=tools, hooks=hooks)
    events = record(agent)
    first, second, third = (await agent.run("Go.", session_id="s")).pending
    await agent.resume("s", {first.id: Result("one", by="farm 1")})
    await agent.run("Any news?", session_id="s")
    await agent.resume("s", {second.id: Result("two", by="farm 2")})
    await agent.resume("s", {third.id: Reject("Too slow.", by="desk")})
    (inner,) = (await agent.run("Ask the helper.", session_id="s")).pending
    await agent.resume("s", {inner.id: Result("four", by="farm 4")})
    await agent.rewind("s", before=0)
    return events


async def test_the_audit_has_each_result_with_who_gave_it_and_the_rewind():
    await story(AuditHook((records := []).append))
    stored = [each["message"] for each in records if each["phase"] == "after_message_persist"]
    given = {each["decided_by"]: each["text"] for each in stored if each.get("decided_by")}
    assert (given["farm 1"], given["farm 2"]) == ("one", "two") and "Too slow." in given["desk"]
    (decision,) = (one for each in records for one in each.get("decisions", ()))
    assert (decision["decision"], decision["by"]) == ("result", "farm 4")
    assert (records[-3]["entry"], records[-2]["messages"]) == ("rewind", [])


async def test_every_span_ends_and_none_is_an_error():
    traces, exporter = TracerProvider(), InMemorySpanExporter()
    traces.add_span_processor(SimpleSpanProcessor(exporter))
    await story(OpenTelemetryHook(tracer_provider=traces))
    spans = exporter.get_finished_spans()
    calls = [s.attributes["covo_fsm.status"] for s in spans if s.name == "execute_tool render"]
    assert calls == ["paused"] * 3
    assert all(span.status.is_ok for span in spans)
    assert spans[-1].attributes["covo_fsm.entry"] == "rewind"


async def test_the_sequence_diagram_shows_results_and_no_approver():
    text = sequence_diagram(await story()).render("mermaid").decode()
    assert "approver" not in text and "reject" not in text
    assert [text.count(f"result of render (call0000{n})") for n in (1, 2, 3)] == [1, 1, 1]
    assert "result (call00004/call00001)" in text and "agent_start rewind" in text


@pytest.mark.parametrize("size", [10, 10_000])
async def test_compaction_keeps_the_prompt_and_not_a_late_result_as_the_task(size):
    def read() -> str:
        return "x" * 4000

    model = ScriptedProvider([call("render"), "Not yet.", *[call("read")] * 4, "Done."])
    agent = Agent(model, tools=[render, read], hooks=[CompactionHook(Trim(), max_tokens=3000)])
    (job,) = (await agent.run("Render.", session_id="s")).pending
    await agent.run("Then check it.", session_id="s")
    result = await agent.resume("s", {job.id: Result("y" * size)})
    assert "y" * size in model.requests[2].messages[-1].text
    assert [each.text for each in result.messages if each.role == "user"] == ["Then check it."]


def test_compaction_drops_no_note_that_the_model_has_yet_to_see():
    notes = [call_notes.of_signal(name * 1000) for name in "ab"]
    old, prompt = [UserMessage("Hi."), AssistantMessage("Hello.")], UserMessage("And now?")
    assert split([*old, *notes, prompt], 10, prompt) == (old, [*notes, prompt])
