"""Attachments and citations."""

import base64

import pytest

from covo_fsm import Agent, AssistantMessage, Citation, Deny, File, Image, UnsupportedContent
from covo_fsm.testing import ScriptedProvider, call
from tests.integrations.agui_support import (
    Client,
    of_type,
    refusal,
    say,
    sending,
    shown,
    tab,
    user,
)


def data(content=b"png", media_type="image/png", type="image", **more):
    source = {"type": "data", "value": base64.b64encode(content).decode(), "mimeType": media_type}
    return {"type": type, "source": source, **more}


def source(type, value):
    return {"type": "image", "source": {"type": type, "value": value, "mimeType": "image/png"}}


async def test_attachments_reach_the_model_and_come_back_after_a_restart():
    model, url = ScriptedProvider(["One.", "Two.", "Three."]), "https://cdn.example/a.png"
    agent = Agent(model)
    pdf = data(b"pdf", "application/pdf", "document", metadata={"filename": "a.pdf"})
    content = [{"type": "text", "text": "See"}, data(), pdf, source("url", url)]
    await Client(agent, attachment_hosts=["cdn.example"]).run(say(content))
    files = Image(b"png", "image/png"), File(b"pdf", "application/pdf", name="a.pdf")
    assert model.requests[0].messages[0].parts == ("See", *files, Image(None, "image/png", url))
    client = Client(agent)
    assert shown(await client.connect())[0] == ("user", content)
    await client.run(sending(await tab(client), keep=1))
    assert model.requests[1].messages == model.requests[0].messages
    body = await tab(client)
    await client.run(sending(body, body["messages"][0] | {"content": [data(b"new")]}, keep=0))
    assert [m.parts for m in model.requests[2].messages] == [(Image(b"new", "image/png"),)]


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        (data(media_type="image/svg+xml"), "not among the media_types"),
        (data(media_type="audio/wav", type="audio"), "not among the media_types"),
        (data(metadata={"filename": "x" * 257}), "filename"),
        ({"type": "binary", "data": "AA=="}, "not 'binary'"),
        ({"type": "image"}, "with a source"),
        (source("file", "file-1"), "not 'file'"),
        (source("data", "é!"), "not Base64"),
        *(
            (source("url", url), "attachment_hosts")
            for url in [
                "https://other.example/a",
                "http://cdn.example/a",
                "https://cdn.example.other.example/a",
                "https://cdn.example@other.example/a",
                "https://other.example\\@cdn.example/a",
                "https://cdn.example:8443/a",
                "https://cdn.example/a\nb",
                "data:image/png;base64,AA==",
            ]
        ),
    ],
)
async def test_a_part_that_is_not_allowed_is_refused(part, cause):
    client = Client(Agent(ScriptedProvider([])), attachment_hosts=["cdn.example"])
    assert cause in await refusal(client, say([part]))


async def test_no_url_is_allowed_by_default_and_parts_are_counted():
    client = Client(Agent(ScriptedProvider([])))
    assert "attachment_hosts" in await refusal(client, say([source("url", "https://a.example/")]))
    assert "<= 32" in await refusal(client, say([data()] * 33))


async def test_a_thread_that_is_full_of_attachments_can_still_be_sent_whole():
    client = Client(Agent(ScriptedProvider(["One.", "Two."])), max_body_bytes=10_000)
    await client.run(say([data(b"x" * 5000)]))
    body = await tab(client)
    assert "413 a thread's attachments" in await refusal(client, sending(body, user([data()])))
    assert shown(await client.run(sending(body, user("More"))))[-1] == ("user", "More")


async def test_an_edit_that_the_model_cannot_take_loses_nothing():
    class Blind(ScriptedProvider):
        def accept(self, message):
            if not message.text:
                raise UnsupportedContent("no images")

    client = Client(Agent(Blind(["One."])))
    await client.run(say("Hi"))
    body = await tab(client)
    edit = sending(body, body["messages"][0] | {"content": [data()]}, keep=0)
    assert "422 the model cannot take" in await refusal(client, edit)
    assert (await tab(client))["messages"] == body["messages"]


async def test_a_file_that_a_hook_adds_is_not_shown():
    class Adds:
        def before_agent_run(self, context):
            context.prompt = [context.prompt, File(b"secret", "application/pdf")]

    events = await Client(Agent(ScriptedProvider(["ok"]), hooks=[Adds()])).run(say("Hi"))
    assert shown(events) == [("user", "[not shown]")]


async def test_the_result_of_a_front_end_tool_may_have_an_image():
    model = ScriptedProvider([call("shoot"), "Seen."])
    client = Client(Agent(model), frontend_tools=["shoot"])
    events = await client.run(say("Look", tools=[{"name": "shoot"}]))
    (id,) = events[-1]["outcome"]["pendingToolCallIds"]
    result = {"id": "r", "role": "tool", "toolCallId": id, "content": [data()]}
    events = await client.run(sending(await tab(client), result))
    assert model.requests[1].messages[-1].attachments == (Image(b"png", "image/png"),)
    assert shown(events)[-1][1][-1] == data()


async def test_citations_are_in_the_metadata_of_their_reply():
    reply = AssistantMessage("Oslo.", citations=[Citation("https://a.example/", "A")])
    client = Client(Agent(ScriptedProvider([reply])))
    for events in (await client.run(say("Capital?")), await client.connect()):
        last = of_type(events, "MESSAGES_SNAPSHOT")[-1]["messages"][-1]
        assert last["metadata"] == {"citations": [{"url": "https://a.example/", "title": "A"}]}


async def test_an_edit_that_a_guard_refuses_loses_nothing():
    class Moderator:
        def before_agent_run(self, context):
            if "rude" in context.prompt:
                raise Deny("no")

    client = Client(Agent(ScriptedProvider(["One."]), hooks=[Moderator()]))
    await client.run(say("Hi"))
    body = await tab(client)
    edit = sending(body, body["messages"][0] | {"content": "rude"}, keep=0)
    assert "403" in await refusal(client, edit)
    assert (await tab(client))["messages"] == body["messages"]
