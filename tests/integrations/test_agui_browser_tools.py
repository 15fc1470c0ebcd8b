"""Front-end tools, and the server's tools that raise `Deferred`."""

import json

import pytest

from covo_fsm import Agent, ApprovalRequired, Deferred, Deny, Result, UsageError, tool
from covo_fsm.integrations.agui import session_id
from covo_fsm.policies import ToolPermissions
from covo_fsm.stores import MemoryStore
from covo_fsm.testing import ScriptedProvider, call
from tests.integrations.agui_support import (
    Client,
    answer,
    of_type,
    refusal,
    say,
    sending,
    shown,
    tab,
    text_of,
    user,
)
from tests.integrations.test_agui_runs import Proxy

SESSION = session_id("u", "t")
PAINT = {"name": "paint", "description": "Paint the page.", "parameters": {"type": "object"}}
pay = tool(lambda: "paid", name="pay", needs_approval=True, parallel=False)


async def render(scene: str):
    raise Deferred({"ticket": "secret"})


def result(id, content="done", **more):
    return {"id": f"own-{id}", "role": "tool", "toolCallId": id, "content": content, **more}


def asked(events):
    return [json.loads(event["delta"]) for event in of_type(events, "TOOL_CALL_ARGS")]


class Site:
    """Each `client` is a restart."""

    def __init__(self, *script, tools=(pay, render), hooks=(), **options):
        self.model, self.store = ScriptedProvider(script), MemoryStore()
        self.parts = {"tools": tools, "hooks": hooks}
        self.options = {"frontend_tools": ["paint"]} | options

    def agent(self, store=None):
        return Agent(self.model, store=store or self.store, **self.parts)

    def client(self, store=None):
        return Client(self.agent(store), **self.options)

    async def ask(self):
        events = await self.client().run(say("Go", tools=[PAINT]))
        self.body = await tab(self.client()) | {"tools": [PAINT]}
        self.ids = events[-1]["outcome"].get("pendingToolCallIds")
        return events

    def told(self):
        return [message.text for message in self.model.requests[-1].messages if message.text]


async def test_several_calls_get_their_results_once_and_one_at_a_time():
    site = Site([call("paint", colour="red"), call("paint", colour="blue")], "Painted.")
    assert asked(await site.ask()) == [{"colour": "red"}, {"colour": "blue"}]
    red, blue = site.ids
    assert (await site.client().connect())[-1]["outcome"]["pendingToolCallIds"] == site.ids
    first = sending(site.body, result(red, "is red"))
    assert (await site.client().run(first))[-1]["outcome"]["pendingToolCallIds"] == [blue]
    both = sending(first, result(blue, "", error="no blue"))
    for again in (both, both, sending(both)):
        assert (await site.client().run(again))[-1]["outcome"] == {"type": "success"}
    assert (site.told(), len(site.model.requests)) == (["Go", "is red", "no blue"], 2)
    results = [m for m in await site.agent().history(SESSION) if m.role == "tool"]
    assert [(m.is_error, m.decided_by) for m in results] == [(False, "u"), (True, "u")]
    other = sending(site.body, result(red, "is green"))
    assert await refusal(site.client(), other) == "409 this call has had its result already"


@pytest.mark.parametrize("writes", range(4))
@pytest.mark.parametrize("prompt", [[], [user("More")]])
async def test_results_sent_again_finish_what_a_lost_replica_left(writes, prompt):
    site = Site([call("paint"), call("paint")], "Painted.", "Painted.")
    await site.ask()
    body = sending(site.body, result(site.ids[0], "a"), result(site.ids[1], "b"), *prompt)
    try:
        await site.client(Proxy(site.store, writes)).post(body)
    except Exception as error:
        assert "gone" in str(error)
    assert (await site.client().run(body))[-1]["outcome"] == {"type": "success"}
    texts = [m.text for m in await site.agent().history(SESSION) if m.text]
    assert texts == ["Go", "a", "b", *["More"] * len(prompt), "Painted."]


async def test_a_new_message_takes_the_results_beside_it_and_gives_up_on_the_rest():
    site = Site([call("paint"), call("paint")], "Fine.")
    await site.ask()
    events = await site.client().run(sending(site.body, result(site.ids[0], "a"), user("Enough")))
    _, given, unanswered, prompt = site.told()
    assert (given, prompt, len(site.model.requests)) == ("a", "Enough", 2)
    assert "sent a new message instead" in unanswered
    assert (events[-1]["outcome"], await site.agent().pending(SESSION)) == ({"type": "success"}, [])
    assert ("tool", "a") in shown(events)


async def test_a_call_beside_an_approval_is_answered_with_it():
    site = Site([call("paint"), call("pay")], "Both.")
    events = await site.ask()
    (interrupt,) = events[-1]["outcome"]["interrupts"]
    paint = of_type(events, "TOOL_CALL_START")[-1]["toolCallId"]
    forged = sending(site.body, result(interrupt["toolCallId"], "paid"))
    assert "awaits no result" in await refusal(site.client(), forged)
    body = sending(site.body, result(paint), resume=answer(interrupt, approved=True)["resume"])
    assert text_of(await site.client().run(body)) == "Both."
    assert site.told() == ["Go", "done", "paid"]


class Asks:
    def before_tool_batch(self, context):
        if not context.approved:
            raise ApprovalRequired("Sure?")


@pytest.mark.parametrize(("calls", "hooks"), [([call("pay")], []), ([], [Asks()])])
async def test_a_call_that_is_held_or_needs_approval_reaches_the_browser_only_later(calls, hooks):
    site = Site([*calls, call("paint", colour="red")], hooks=hooks)
    events = await site.ask()
    assert {"colour": "red"} not in asked(events) and "red\\" not in json.dumps(site.body)
    (interrupt,) = events[-1]["outcome"]["interrupts"]
    copy = result(interrupt["toolCallId"], '{"approved":true}')  # as CopilotKit adds
    body = sending(site.body, copy, resume=answer(interrupt, approved=True)["resume"])
    assert asked(await site.client().run(body)) == [{"colour": "red"}]
    assert (await site.client().run(body))[-1]["outcome"]["pendingToolCallIds"]


async def test_nothing_of_a_call_that_a_guard_denies_is_shown():
    class Denies:
        def before_tool_batch(self, context):
            raise Deny("secret reason")

    site = Site(call("paint", colour="secret"), "No.", hooks=[Denies()])
    events = await site.ask()
    assert text_of(events) == "No." and "secret" not in json.dumps([events, site.body])


async def test_an_undeclared_tool_is_not_offered_and_the_agents_chosen_tools_stay():
    site = Site("One.", "Two.", tools=lambda context: [pay])
    await site.ask()
    await site.client().run(say("Again"))
    offered = [[spec.name for spec in request.tools] for request in site.model.requests]
    assert offered == [["pay", "paint"], ["pay"]]


async def test_no_front_end_tool_has_the_name_of_a_servers():
    with pytest.raises(UsageError, match="'pay', which is a tool of the server"):
        Site(frontend_tools=["pay"]).client()
    site = Site(call("pay"), tools=lambda context: [pay], frontend_tools=["pay"])
    assert (await site.client().run(say("Go")))[-1]["code"] == "failed"
    assert site.model.requests == []


@pytest.mark.parametrize(
    ("tools", "cause"),
    [
        ([{"name": "pay"}], "422 the tool 'pay' is not in frontend_tools"),
        ([PAINT, PAINT], "422 there are two tools"),
        ([PAINT | {"description": "x" * 16_384}], "413"),
        ([PAINT | {"parameters": []}], "422 the parameters of paint"),
        ([PAINT | {"parameters": {"type": "string"}}], "422"),
        ([PAINT | {"parameters": {"$ref": "other.json"}}], "never fetched"),
        ([PAINT | {"parameters": json.loads('{"not":' * 400 + "{}" + "}" * 400)}], "422"),
    ],
)
async def test_a_bad_declaration_is_refused(tools, cause):
    assert cause in await refusal(Site().client(), say("Go", tools=tools))


async def test_a_clients_schema_is_offered_and_never_run():
    schema = {"type": "object", "properties": {"colour": {"pattern": "^(a+)+$"}}}
    site = Site(call("paint", colour="a" * 60 + "!"))
    events = await site.client().run(say("Go", tools=[PAINT | {"parameters": schema}]))
    assert site.model.requests[0].tools[-1].parameters == schema
    assert events[-1]["outcome"]["pendingToolCallIds"]


async def test_a_job_is_no_interrupt_and_not_the_browsers_to_answer():
    site = Site(call("render", scene="secret"), "Not yet.", "Here.")
    events = await site.ask()
    assert events[-1]["outcome"] == {"type": "success"} and "secret" not in json.dumps(events)
    (job,) = await site.agent().pending(SESSION)
    assert "awaits no result" in await refusal(site.client(), sending(site.body, result(job.id)))
    await site.client().run(sending(site.body, user("News?")))
    await site.agent().resume(SESSION, {job.id: Result("harbour.png")})
    site.options["include"] = ["history", "tool_data"]
    assert shown(await site.client().connect())[1:] == [
        ("assistant", None),
        ("user", "News?"),
        ("assistant", "Not yet."),
        ("tool", "harbour.png"),
        ("assistant", "Here."),
    ]


@pytest.mark.parametrize("below", [False, True])
async def test_the_browser_answers_a_servers_tool_that_is_named(below):
    script = [call("render", scene="harbour"), "Here."]
    artist = Agent(ScriptedProvider(script), tools=[render]).as_tool("artist", "Draws.")
    site = Site(*script, answerable_tools=["render"])
    if below:
        site = Site(call("artist", prompt="Go"), "Here.", tools=[artist], **site.options)
    assert asked(await site.ask())[-1] == {"scene": "harbour"}
    body = sending(site.body, result(site.ids[0]), tools=[PAINT | {"name": "render"}])
    events = await site.client().run(body)
    assert (text_of(events), events[-1]["outcome"]) == ("Here.", {"type": "success"})
    assert "Paint the page" not in repr(site.model.requests[-1])


async def test_a_tool_that_ends_the_run_leaves_nothing_unfinished():
    site = Site(call("bye"), tools=[tool(lambda: "Bye.", name="bye", ends_run=True)])
    for events in (await site.ask(), await site.client().run(site.body)):
        assert events[-1]["outcome"] == {"type": "success"}


async def test_a_result_outlasts_the_cancellation_of_its_run():
    site = Site(call("paint"), ["Wait", 60, "."], "Painted.")
    await site.ask()
    client, body = site.client(), sending(site.body, result(site.ids[0]))
    connection = client.open(body)
    await connection.until("Wait")
    await client.post(body, "/cancel")
    await connection.events()
    assert (text_of(await site.client().run(body)), site.told()) == ("Painted.", ["Go", "done"])


async def test_permissions_bind_a_front_end_tool():
    permissions = ToolPermissions({}, default="ask")
    agent = Agent(ScriptedProvider([call("paint")]), extensions=[permissions])
    events = await Client(agent, frontend_tools=["paint"]).run(say("Go", tools=[PAINT]))
    assert events[-1]["outcome"]["type"] == "interrupt"
