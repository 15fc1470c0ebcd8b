"""Chat Completions against a real server and a real, small, model."""

import subprocess
import sys

import pytest

from covo_fsm import Agent, ContextOverflow, CutReply, ModelSettings
from covo_fsm.providers import OpenAIChat
from tests.support import ADD_PROMPT, add

pytestmark = pytest.mark.live


def test_the_demo_calls_a_tool_and_answers(local_model):
    demo = [sys.executable, "-m", "covo_fsm", "demo", "--model", "local", "--base-url", local_model]
    done = subprocess.run(demo, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    _, called, rest = done.stdout.partition("tool_execution_end completed verify -> true\n")
    assert called and "message_update text: " in rest, done.stdout
    assert rest.splitlines()[-1].startswith("agent_end completed tokens=")


async def test_a_run_that_is_not_streamed_uses_the_tool_and_counts_tokens(local_model):
    model = OpenAIChat("local", base_url=local_model, stream=False)
    async with Agent(model, tools=[add], max_retries=0) as agent:
        result = await agent.run(ADD_PROMPT)
    assert result.messages[2].text == "42" and "42" in result.output
    assert result.usage.input_tokens > result.usage.output_tokens > 0


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    ("prompt", "error"),
    [("Count to twenty.", CutReply), ("word " * 3000, ContextOverflow)],
    ids=["cut", "overflow"],
)
async def test_a_limit_of_the_model_is_an_error_of_its_own(prompt, error, stream, local_model):
    model = OpenAIChat("local", base_url=local_model, stream=stream)
    async with Agent(model, settings=ModelSettings(max_tokens=2)) as agent:
        with pytest.raises(error):
            await agent.run(prompt)
