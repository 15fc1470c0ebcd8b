import pytest

from covo_fsm import Agent, AssistantMessage, UserMessage
from covo_fsm.policies import CompactionHook, Summarise, Trim
from covo_fsm.providers import OpenAIChat
from tests.support import outline, record

pytestmark = pytest.mark.live

# Each of these fits the model's window of 2,048 tokens, and together they do not.
SYSTEM_PROMPT = "You are a helpful assistant who answers briefly. " * 110
HISTORY = [
    UserMessage("Which parcels arrived today?"),
    AssistantMessage("These did: " + ", ".join(str(7919 * n) for n in range(20, 170))),
    UserMessage("Thank you."),
    AssistantMessage("You are welcome."),
]
PROMPT = "What is the capital of France? Answer in one word."


@pytest.mark.parametrize("summarise", [False, True])
async def test_a_real_overflow_is_compacted_and_the_run_goes_on(local_model, summarise):
    model = OpenAIChat("local", base_url=local_model, api_key="unused")
    hook = CompactionHook(Summarise() if summarise else Trim(), keep_tokens=0)
    async with Agent(model, system_prompt=SYSTEM_PROMPT, hooks=[hook]) as agent:
        events = record(agent)
        result = await agent.run(PROMPT, history=HISTORY)
    ends = [event for event in events if event.type == "message_end"]
    assert outline(ends) == ["message_end:failed", *["message_end:completed"] * (1 + summarise)]
    assert ends[0].error.startswith("ContextOverflow")
    assert sum(event.type == "history_replace" for event in events) == 1
    assert [message.text for message in result.messages][summarise:-1] == [PROMPT]
    assert result.output if summarise else "Paris" in result.output  # its own summary confuses it
