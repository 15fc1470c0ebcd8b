"""What a client is sent of a thread that has no run under way."""

import json

from covo_fsm import Agent, tool
from covo_fsm.policies import CompactionHook
from covo_fsm.testing import ScriptedProvider, call
from tests.integrations.agui_support import Client, answer, of_type, say, shown, text_of


class Counter:
    name = "counter"

    def init(self, agent): ...
    def dispose(self): ...

    def snapshot_events(self, context):
        return [("seen", {"messages": len(context.messages), "deps": context.deps})]


async def test_it_gets_the_snapshots_of_its_own_thread():
    client, body = Client(Agent(ScriptedProvider(["Hello."]), extensions=[Counter()])), say("Hi")
    await client.run(body)
    for events, expected in [
        (await client.connect(), {"messages": 2, "deps": "deps of u"}),
        (await client.run(body), {"messages": 2, "deps": "deps of u"}),
        (await client.connect(user="v"), {"messages": 0, "deps": "deps of v"}),
    ]:
        assert [(e["name"], e["value"]) for e in of_type(events, "CUSTOM")] == [("seen", expected)]
        assert events[-1]["type"] == "RUN_FINISHED"


async def test_a_held_call_is_shown_with_no_result_and_is_no_interrupt():
    pay = tool(lambda: "paid", name="pay", needs_approval=True, parallel=False)
    ship = tool(lambda: "shipped", name="ship", parallel=False)
    agent = Agent(ScriptedProvider([[call("pay"), call("ship")], "Done."]), tools=[pay, ship])
    client = Client(agent)
    live, stored = await client.run(say("Buy")), await client.connect()
    assert live[-1]["outcome"] == stored[-1]["outcome"] and not of_type(live, "TOOL_CALL_RESULT")
    (interrupt,) = stored[-1]["outcome"]["interrupts"]
    _, reply = of_type(stored, "MESSAGES_SNAPSHOT")[-1]["messages"]
    assert [each["function"]["name"] for each in reply["toolCalls"]] == ["pay", "ship"]
    assert interrupt["toolCallId"] == reply["toolCalls"][0]["id"]
    resumed = await client.run(answer(interrupt, approved=True))
    results = [event["toolCallId"] for event in of_type(resumed, "TOOL_CALL_RESULT")]
    assert results == [each["id"] for each in reply["toolCalls"]] and text_of(resumed) == "Done."


async def test_the_text_of_a_summary_never_reaches_it():
    script = ["word " * 100, "secret summary", "Bye."]
    hook = CompactionHook(max_tokens=60, keep_tokens=10)
    client = Client(Agent(ScriptedProvider(script), hooks=[hook]), include=["thinking", "errors"])
    await client.run(say("Talk"))
    live, stored = await client.run(say("Stop")), await client.connect()
    assert text_of(live) == "Bye." and "secret" not in json.dumps([live, stored])
    assert shown(stored) == [("user", "[not shown]"), ("user", "Stop"), ("assistant", "Bye.")]
