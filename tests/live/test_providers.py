"""The three protocols that llama.cpp speaks, against a real, small, model."""

from dataclasses import dataclass

import pytest

from covo_fsm import Agent, ContextOverflow, ModelSettings
from covo_fsm.providers import Anthropic, OpenAIChat, OpenAIResponses
from tests.providers.servers import closed_port
from tests.support import ADD_PROMPT, add, record

pytestmark = pytest.mark.live
each_provider = pytest.mark.parametrize("provider", [OpenAIChat, OpenAIResponses, Anthropic])
SETTINGS = ModelSettings(temperature=0, max_tokens=120)


@dataclass
class Capital:
    city: str


@each_provider
@pytest.mark.parametrize("stream", [True, False])
async def test_a_tool_round_trip(provider, stream, local_model):
    model = provider("local", base_url=local_model, stream=stream)
    async with Agent(model, tools=[add], settings=SETTINGS, max_retries=0) as agent:
        result = await agent.run(ADD_PROMPT)
    assert result.messages[2].text == "42" and "42" in result.output
    assert result.usage.input_tokens > result.usage.output_tokens > 0


@each_provider
@pytest.mark.parametrize("stream", [True, False])
async def test_a_prompt_past_the_context_is_an_overflow(provider, stream, local_model):
    async with Agent(provider("local", base_url=local_model, stream=stream)) as agent:
        with pytest.raises(ContextOverflow):
            await agent.run("word " * 3000)


@pytest.mark.parametrize("provider", [OpenAIResponses, Anthropic])
async def test_typed_output_where_llama_cpp_ignores_the_schema(provider, local_model):
    prompt = 'Which city is the capital of France? Reply in JSON, like {"city": "Rome"}.'
    model = provider("local", base_url=local_model)
    async with Agent(model, output_type=Capital, settings=SETTINGS) as agent:
        assert (await agent.run(prompt)).output in (Capital("Paris"), Capital("Rome"))


async def test_typed_output_in_schema_mode(local_model):
    model = OpenAIChat("local", base_url=local_model)
    async with Agent(model, output_type=Capital, settings=SETTINGS) as agent:
        assert (await agent.run("What is the capital of France?")).output == Capital("Paris")


async def test_a_server_that_is_down_fails_over_to_another_protocol(local_model):
    with closed_port() as port:
        down = OpenAIChat("down", base_url=f"http://127.0.0.1:{port}/v1")
        models = [down, Anthropic("local", base_url=local_model)]
        async with Agent(models, tools=[add], settings=SETTINGS, max_retries=0) as agent:
            events = record(agent)
            assert "42" in (await agent.run(ADD_PROMPT)).output
    assert [e.model for e in events if e.type == "message_start"] == ["down", "local", "local"]
