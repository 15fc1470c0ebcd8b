"""What goes out to a browser, and what does not."""

import json

import pytest
from attrs import evolve

from covo_fsm import Agent, AssistantMessage, BaseLifecycleHook, Deny, ToolContext, UserMessage
from covo_fsm.integrations.agui import session_id
from covo_fsm.testing import ScriptedProvider, call
from tests.integrations.agui_support import Client, of_type, say, shown, states, text_of
from tests.support import add

SECRETS = {
    "errors": {"secret-error"},
    "thinking": {"secret-thought"},
    "history": {"secret-addition"},
    "tool_data": {"secret-argument", "secret-progress", "secret-result"},
}


class AddsToThePrompt(BaseLifecycleHook):
    def before_agent_run(self, context):
        context.prompt += " secret-addition"


def fetch(context: ToolContext, key: str):
    context.state["note"] = "secret-state"
    context.update("secret-progress")
    return "secret-result"


@pytest.mark.parametrize("include", [[], *([name] for name in SECRETS)])
async def test_private_data_goes_out_only_when_included(include):
    reply = AssistantMessage("Wait.", "secret-thought", [call("fetch", key="secret-argument")])
    model = ScriptedProvider([reply, RuntimeError("secret-error")])
    agent = Agent(model, tools=[fetch], hooks=[AddsToThePrompt()], system_prompt="secret-system")
    client = Client(agent, include=include)
    events = await client.run(say("Hi"))
    assert (events[-1]["type"], events[-1]["code"]) == ("RUN_ERROR", "failed")
    sent = json.dumps([events, await client.connect()])
    every = {"secret-state", "secret-system"}.union(*SECRETS.values())
    assert {s for s in every if s in sent} == set().union(*map(SECRETS.get, include))


@pytest.mark.parametrize(
    ("include", "earlier"), [([], []), (["history"], [("assistant", None), ("tool", "")])]
)
async def test_calls_before_the_last_prompt_are_history(include, earlier):
    model = ScriptedProvider([call("add", a=1, b=2), "3", "Bye."])
    client = Client(Agent(model, tools=[add]), include=include)
    await client.run(say("Add"))
    await client.run(say("Thanks"))
    rest = [("assistant", "3"), ("user", "Thanks"), ("assistant", "Bye.")]
    assert shown(await client.connect()) == [("user", "Add"), *earlier, *rest]


async def test_a_summary_is_not_shown_and_does_not_make_a_request_new():
    agent, body = Agent(ScriptedProvider(["Hello."])), say("Hi")
    client = Client(agent)
    await client.run(body)
    summary = [UserMessage("secret summary"), AssistantMessage("Hello.")]
    await agent.replace_history(session_id("u", "t"), lambda context: summary)
    assert shown(await client.run(body)) == [("user", "[not shown]"), ("assistant", "Hello.")]


async def test_the_machine_state_and_the_public_state_are_sent_as_they_change():
    agent = Agent(ScriptedProvider([call("fetch", key="k"), "ok"]), tools=[fetch])
    client = Client(agent, public_state=sorted)
    seen = states(await client.run(say("Hi")))
    walk = "agent turn message tool tool turn_end turn message turn turn_end agent_end"
    assert [state["machine"] for state in seen] == walk.split()
    assert [state["session"] for state in seen] == [[]] * 4 + [["note"]] * 7
    assert states(await client.connect()) == [{"machine": "idle", "session": ["note"]}]


class Censor(BaseLifecycleHook):
    def before_message_persist(self, context):
        if "refuse" in context.message.text:
            raise Deny("secret")
        if "change" in context.message.text:
            context.message = evolve(context.message, text="Changed.")


@pytest.mark.parametrize(
    ("reply", "left"),
    [
        ("refuse", []),
        ("change", [("assistant", "Changed.")]),
        ("\ud83d", [("assistant", "\ufffd")]),
    ],
    ids=["refused", "changed", "mended"],
)
async def test_text_that_is_not_stored_as_streamed_is_taken_back(reply, left):
    events = await Client(Agent(ScriptedProvider([reply]), hooks=[Censor()])).run(say("Hi"))
    assert text_of(events)
    assert shown(events) == [("user", "Hi"), *left]
    assert "secret" not in json.dumps(events)


async def test_a_reply_that_a_check_rejects_is_never_sent():
    class Check(BaseLifecycleHook):
        def check_response(self, context):
            if "secret" in context.response.text:
                raise Deny("no")

    agent = Agent(ScriptedProvider(["A secret.", "Fine."]), hooks=[Check()])
    events = await Client(agent).run(say("Hi"))
    assert text_of(events) == "Fine."
    assert "secret" not in json.dumps(events)


async def test_text_cannot_forge_a_frame():
    text = 'a\n\ndata: {"type":"RUN_ERROR"}\r\n\r\n\u2028b'
    events = await Client(Agent(ScriptedProvider([text]))).run(say("Hi"))
    assert text_of(events) == text
    assert not of_type(events, "RUN_ERROR")


async def test_half_a_character_is_replaced_and_does_not_end_the_run():
    agent = Agent(ScriptedProvider(["ok"]))
    events = await Client(agent, public_state=lambda state: "cut \ud83d").run(say("Hi"))
    assert of_type(events, "STATE_SNAPSHOT")[-1]["snapshot"]["session"] == "cut \ufffd"
    assert events[-1]["outcome"] == {"type": "success"}


async def test_custom_events_pass():
    def note(context: ToolContext):
        context.emit("cart", {"items": 2})

    events = await Client(Agent(ScriptedProvider([call("note"), "ok"]), tools=[note])).run(
        say("Hi")
    )
    assert of_type(events, "CUSTOM") == [{"type": "CUSTOM", "name": "cart", "value": {"items": 2}}]
