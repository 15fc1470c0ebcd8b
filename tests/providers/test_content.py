"""Content that a provider cannot take is refused by name, and the session goes on."""

import pytest

from covo_fsm import Agent, File, Image, UnsupportedContent, UsageError, UserMessage
from tests.providers.dialects import DIALECTS, Say
from tests.runtime.support import Gate, Hook

each_protocol = pytest.mark.parametrize("name", DIALECTS)
SVG = Image(b"<svg/>", "image/svg+xml")


def agent_on(name, *answers, **options):
    mock, model = DIALECTS[name].serving(*answers, vendor="openai" if "chat" in name else None)
    return mock, Agent(model, **options)


@pytest.mark.parametrize(
    ("name", "vendor", "part", "says"),
    [
        *((name, None, Image(b"x", "application/pdf"), "Image of type appl") for name in DIALECTS),
        ("openai-chat", "openai", SVG, "Image of type image/svg"),
        ("openai-chat", None, File(b"x", "text/csv"), "File of type text/csv"),
        ("openai-chat", None, File(url="https://example.com/a.pdf"), "File by URL"),
        ("openai-chat", "deepseek", File(b"x", "application/pdf"), "File of type application/pdf"),
        ("openai-chat", "groq", File(url="https://example.com/a.pdf"), "takes no File"),
        ("openai-chat", "mistral", File(b"x", "audio/wav"), "File of type audio/wav"),
        ("openai-responses", None, File(b"x", "video/mp4"), "File of type video/mp4"),
        ("anthropic", None, File(b"x", "audio/wav"), "File of type audio/wav"),
        ("anthropic", None, File(b"\xff", "text/plain"), "UTF-8"),
        ("anthropic", None, Image(url="data:image/png;base64,eA=="), "no image URL but http"),
        ("gemini", None, File(b"x", "application/zip"), "File of type application/zip"),
    ],
)
async def test_a_prompt_is_refused_before_it_is_stored_or_sent(name, vendor, part, says):
    mock, model = DIALECTS[name].serving("ok", vendor=vendor)
    agent = Agent(model)
    with pytest.raises(UnsupportedContent, match=says):
        await agent.run(["Look.", part], session_id="s")
    assert mock.requests == []
    assert len((await agent.run("hi", session_id="s")).messages) == 2


@each_protocol
async def test_steering_is_refused_and_the_run_goes_on(name):
    gate = Gate()
    _, agent = agent_on(name, "ok", hooks=[Hook(before_turn=gate)])
    async with agent.stream("hi") as run:
        await anext(aiter(run))
        with pytest.raises(UnsupportedContent, match="image/svg"):
            run.steer(["Look.", SVG])
        gate.opened.set()
        assert len((await run.result()).messages) == 2


@each_protocol
async def test_a_tools_result_ends_the_run_by_name_and_keeps_its_text(name):
    def draw() -> list:
        """Draw"""
        return ["a chart", SVG]

    mock, agent = agent_on(name, Say("", (("d", "draw", {}),)), "ok", tools=[draw])
    with pytest.raises(UnsupportedContent, match=r"draw.*image/svg"):
        await agent.run("hi", session_id="s")
    assert (await agent.continue_run("s")).output == "ok"
    assert b"a chart" in mock.requests[1].content and b"not be sent" in mock.requests[1].content


def change_prompt(context):
    if "bad" in str(context.prompt):
        context.prompt = ["Look.", SVG]


def change_message(context):
    if context.message.text == "bad":
        context.message = UserMessage(["Look.", SVG])


@each_protocol
@pytest.mark.parametrize(
    "phases",
    [{"before_agent_run": change_prompt}, {"before_message_persist": change_message}],
    ids=["run hook", "persist hook"],
)
async def test_what_a_hook_attaches_is_refused_and_does_not_spoil_the_session(name, phases):
    _, agent = agent_on(name, "ok", hooks=[Hook(**phases)])
    with pytest.raises(UnsupportedContent, match="image/svg"):
        await agent.run("bad", session_id="s")
    assert (await agent.run("hi", session_id="s")).output == "ok"


@each_protocol
async def test_what_another_provider_took_is_left_out_with_a_note(name):
    mock, agent = agent_on(name, "ok")
    result = await agent.run("hi", history=[UserMessage([SVG])])
    [request] = mock.requests
    assert b"An attachment is left out here: image/svg" in request.content
    assert result.messages[0] == UserMessage([SVG])


@pytest.mark.parametrize("prompt", [" \n", [" "]])
async def test_a_blank_prompt_is_not_dropped_from_a_request_to_anthropic(prompt):
    mock, agent = agent_on("anthropic", "ok")
    with pytest.raises(UsageError, match=r"blank|empty"):
        await agent.run(prompt)
    assert mock.requests == []
