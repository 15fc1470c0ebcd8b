"""A flow with a real, small, model."""

import pytest

from covo_fsm import Agent, Flow, ModelSettings
from covo_fsm.providers import OpenAIChat
from tests.support import ADD_PROMPT, add, record

pytestmark = pytest.mark.live


def multiply(a: int, b: int) -> int:
    """Multiply two integers"""
    return a * b


async def test_the_model_goes_through_two_stages_with_the_tools_of_each(local_model):
    flow = Flow()
    flow.stage("adding")
    flow.stage("multiplying", tools=[multiply])
    flow.edge("adding", "multiplying", on=add, unknown="stay")
    model = OpenAIChat("local", base_url=local_model)
    settings = ModelSettings(temperature=0, max_tokens=80)
    async with Agent(model, flow=flow, settings=settings, max_retries=0) as agent:
        events = record(agent)
        first = await agent.run(ADD_PROMPT, session_id="s")
        second = await agent.run("what is 6*9, use the multiply tool", session_id="s")

    assert [e.stage for e in events if e.type == "agent_start"] == ["adding", "multiplying"]
    assert [e.trigger for e in events if e.type == "stage_change"] == ["add"]
    ran = [(e.name, e.result.text) for e in events if e.type == "tool_execution_end"]
    assert ran == [("add", "42"), ("multiply", "54")]
    assert "42" in first.output and "54" in second.output
