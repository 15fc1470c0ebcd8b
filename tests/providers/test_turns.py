"""Some servers want the roles to alternate, so neighbouring prompts are sent as one."""

import json

import pytest

from covo_fsm import Agent, AssistantMessage, Image, ProviderError, RunContext, UserMessage
from tests.providers.dialects import DIALECTS, Say
from tests.providers.mocks import refuse
from tests.providers.sdk_types import CHECKS

each_protocol = pytest.mark.parametrize("name", DIALECTS)
PICTURE = Image(b"picture", "image/png")


def turns(name, mock):
    CHECKS[name](mock.bodies[-1])
    return mock.bodies[-1][DIALECTS[name].history]


@each_protocol
@pytest.mark.parametrize("first", ['say "one"', ["one", PICTURE]], ids=["text", "parts"])
async def test_the_prompts_of_failed_runs_go_with_the_next(name, first):
    mock, model = DIALECTS[name].serving(refuse(404), refuse(404), "ok")
    agent = Agent(model)
    for prompt in (first, "two"):
        with pytest.raises(ProviderError):
            await agent.run(prompt, session_id="s")
    await agent.run("three", session_id="s")
    [turn] = turns(name, mock)
    text = json.dumps(turn)
    assert 0 < text.index("one") < text.index("two") < text.index("three")
    assert len(await agent.history("s")) == 4


@pytest.mark.parametrize("name", ["openai-chat", "openai-responses"])
async def test_prompts_of_text_stay_text_at_each_place_in_a_history(name):
    mock, model = DIALECTS[name].serving("ok")
    history = [UserMessage("a summary"), UserMessage("a"), AssistantMessage("b"), UserMessage("c")]
    await Agent(model).run("d", history=history)
    assert [turn["content"] for turn in turns(name, mock)] == ["a summary\n\na", "b", "c\n\nd"]


@each_protocol
async def test_an_empty_reply_leaves_no_two_prompts_side_by_side(name):
    mock, model = DIALECTS[name].serving("ok")
    await Agent(model).run("b", history=[UserMessage("a"), AssistantMessage("")])
    sent = turns(name, mock)
    assert [turn["role"] for turn in sent] in (["user"], ["user", "assistant", "user"])
    assert all(turn.get("content") or turn.get("parts") for turn in sent)


async def test_steering_joins_the_attachments_that_follow_a_result():
    def draw(context: RunContext) -> Image:
        """Draw"""
        context.steer("in blue")
        return PICTURE

    mock, model = DIALECTS["openai-chat"].serving(Say("", (("a", "draw", {}),)), "ok")
    await Agent(model, tools=[draw]).run("hi")
    sent = turns("openai-chat", mock)
    assert [turn["role"] for turn in sent] == ["user", "assistant", "tool", "user"]
    assert sent[-1]["content"][-1] == {"type": "text", "text": "in blue"}


@each_protocol
async def test_a_finished_reply_is_followed_by_a_users_turn_then_and_later(name):
    mock, model = DIALECTS[name].serving("ok")
    agent = Agent(model)
    await agent.run("a", session_id="s")
    await agent.continue_run("s")
    continued = turns(name, mock)
    assert [turn["role"] == "user" for turn in continued] == [True, False, True]
    await agent.run("b", session_id="s")
    assert turns(name, mock)[:3] == continued
    assert [message.text for message in await agent.history("s")] == ["a", "ok", "ok", "b", "ok"]
