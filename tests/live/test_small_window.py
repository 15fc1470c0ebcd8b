"""A real model with 2,048 tokens of context, and no compaction hook."""

import pytest

from covo_fsm import Agent, ModelSettings
from covo_fsm.providers import Anthropic, OpenAIChat, OpenAIResponses
from tests.support import record

pytestmark = pytest.mark.live

FILLER = "The harbour was quiet, and the boats came in one by one before the rain. " * 2


def left_out(events):
    return [event for event in events if getattr(event, "name", "") == "covo_fsm.left_out"]


@pytest.mark.timeout(900)  # the model reads the whole window again each time that it moves
async def test_no_prompt_in_a_chat_of_40_fails_for_lack_of_room(local_model):
    model = OpenAIChat("smollm2", base_url=local_model)
    async with Agent(model, settings=ModelSettings(stop=[",", "."])) as agent:  # or it rambles
        events = record(agent)
        for number in range(40):
            result = await agent.run(f"{FILLER}What is {number} plus 1?", session_id="s")
            assert result.output
        assert len(await agent.history("s")) == 80 and left_out(events)
    assert sum(getattr(event, "status", "") == "failed" for event in events) < 6


@pytest.mark.parametrize("provider", [OpenAIChat, OpenAIResponses, Anthropic])
async def test_a_result_of_a_megabyte_fails_neither_its_run_nor_the_next(local_model, provider):
    def add(a: int, b: int) -> str:
        """Add two integers"""
        return f"{a + b}. " + "That is the sum. " * (2**20 // 17)

    async with Agent(provider("smollm2", base_url=local_model), tools=[add]) as agent:
        events = record(agent)
        result = await agent.run("what is 17+25, use the add tool", session_id="s")
        assert len(result.messages[2].text) > 10**6 and result.output and left_out(events)
        assert (await agent.run("Say hello.", session_id="s")).output
