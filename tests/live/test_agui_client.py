"""The official `@ag-ui/client`, which verifies each stream, and CopilotKit, against the app."""

import json
import subprocess
import threading
from contextlib import ExitStack
from pathlib import Path

import pytest
from fastapi import FastAPI

from covo_fsm import Agent, AssistantMessage, Citation, Image, ProviderError, tool
from covo_fsm.integrations.agui import AGUIApp
from covo_fsm.policies import CompactionHook, Trim
from covo_fsm.testing import ScriptedProvider, call
from tests.integrations.agui_support import Halting, answer, by_header, serving, text_of
from tests.support import add

pytestmark = pytest.mark.live

SCRIPT = Path(__file__).with_name("agui_client.mjs")
BOTH = pytest.mark.parametrize("kind", ["plain", "kit"])


@pytest.fixture
def client_of():
    with ExitStack() as stack:

        def start(agent, kind="plain", **options):
            async def restarted(scope, receive, send):
                """Nothing but the store outlasts a request."""
                await AGUIApp(agent.evolve(), by_header, **options)(scope, receive, send)

            app = FastAPI()
            restarts = options.pop("restarts", False)
            app.mount("/agent", restarted if restarts else AGUIApp(agent, by_header, **options))
            app.post("/release")(lambda: agent.model.go.set())
            command = ["node", SCRIPT, f"{stack.enter_context(serving(app))}/agent", kind]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            node = stack.enter_context(subprocess.Popen(command, text=True, **pipes))

            def run(ends=None, **step):
                """The client resolves even on a cut stream, so `ends` checks the last event."""
                print(json.dumps(step), file=node.stdin, flush=True)
                seen = json.loads(node.stdout.readline())
                if ends:
                    assert (seen["thrown"], seen["complaints"]) == (None, [])
                    last = seen["events"][-1]
                    assert (last.get("code") or last["outcome"]["type"]) == ends
                seen["chat"] = [(m["role"], m.get("content")) for m in seen["messages"]]
                return seen

            return run

        yield start


def test_success_over_two_prompts(client_of):
    run = client_of(Agent(ScriptedProvider([["Hello", 0.05, " there."], "Bye."])), keep_alive=0.01)
    assert run("success", say="Hi")["state"]["machine"] == "agent_end"
    chat = [("user", "Hi"), ("assistant", "Hello there."), ("user", "Go"), ("assistant", "Bye.")]
    assert run("success", say="Go")["chat"] == chat
    assert run("success")["chat"] == chat  # sent again


def test_tool_use_and_thinking(client_of):
    reply = AssistantMessage("Adding.", "Easy.", [call("add", a=1, b=2), call("add", a=3, b=4)])
    agent = Agent(ScriptedProvider([reply, "3 and 7."]), tools=[add], max_parallel_tools=1)
    run = client_of(agent, include=["tool_data", "thinking"])
    seen = run("success", say="Add")
    assert seen["chat"] == [
        ("user", "Add"),
        ("reasoning", "Easy."),
        ("assistant", "Adding."),
        ("tool", "3"),
        ("tool", "7"),
        ("assistant", "3 and 7."),
    ]
    arguments = [json.loads(c["function"]["arguments"]) for c in seen["messages"][2]["toolCalls"]]
    assert arguments == [{"a": 1, "b": 2}, {"a": 3, "b": 4}]
    refreshed = run("success", tab="new", path="/connect")["messages"]
    assert refreshed == [m for m in seen["messages"] if m["role"] != "reasoning"]


def test_approval_is_for_the_first_user_alone(client_of):
    paid = []

    @tool(needs_approval=True)
    def pay(euros: int):
        paid.append(euros)

    run = client_of(Agent(ScriptedProvider([call("pay", euros=5), "Paid."]), tools=[pay]))
    (interrupt,) = run("interrupt", say="Pay")["interrupts"]
    resume = answer(interrupt, approved=True)["resume"]

    assert run("success", user="v", path="/connect")["chat"] == []
    assert "409" in run(user="v", resume=resume)["thrown"]
    assert "403" in run(user="banned", resume=resume)["thrown"]
    assert paid == []

    assert run("interrupt", tab="new", path="/connect")["interrupts"] == [interrupt]
    for tab in ("new", "u"):
        assert run("success", tab=tab, resume=resume)["chat"][-1] == ("assistant", "Paid.")
    assert paid == [5]


def test_a_retried_message_is_taken_back(client_of):
    broken = ["Wrong", call("add", a=1, b=1), ProviderError("x", retryable=True, retry_after=0)]
    seen = client_of(Agent(ScriptedProvider([broken, "Right."]), tools=[add]))("success", say="Hi")
    assert text_of(seen["events"]) == "WrongRight."
    assert seen["chat"] == [("user", "Hi"), ("assistant", "Right.")]
    assert "toolCalls" not in seen["messages"][1]


def test_failure_and_a_second_try(client_of):
    run = client_of(Agent(ScriptedProvider([["Half", ProviderError("secret")], "Whole."])))
    seen = run("failed", say="Hi")
    assert seen["chat"] == [("user", "Hi")]
    assert "secret" not in json.dumps(seen)
    assert run("success")["chat"] == [("user", "Hi"), ("assistant", "Whole.")]


def test_cancellation(client_of):
    run = client_of(Agent(Halting()))
    assert run("cancelled", say="Hi", onText="cancel")["chat"] == [("user", "Hi")]


@pytest.mark.parametrize("path", ["/", "/connect"])
def test_a_dropped_connection_is_picked_up_in_the_middle_of_a_reply(client_of, path):
    model = Halting()
    run = client_of(Agent(model))
    run(say="Hi", onText="drop")
    chat = run("success", path=path, onText="release")["chat"]
    assert chat == [("user", "Hi"), ("assistant", "First half, second half.")]
    assert model.requests == 1


def test_the_client_keeps_the_order_through_compaction(client_of):
    model = ScriptedProvider(lambda request: f"Re {request.messages[-1].text}")
    run = client_of(Agent(model, hooks=[CompactionHook(Trim(), max_tokens=100)]))
    for number in range(8):
        chat = run("success", say=f"{number} {'x' * 40}")["chat"]
        assert chat == run("success", tab=f"tab {number}", path="/connect")["chat"]
    assert 2 <= len(chat) < 16


@BOTH
def test_front_end_tools_alone_beside_an_approval_and_behind_one(client_of, kind):
    pay = tool(lambda: "paid", name="pay", needs_approval=True, parallel=False)
    one, two, three, four = (call("paint", n=n) for n in (1, 2, 3, 4))
    script = [[one, two], "Two.", [three, call("pay")], "Three.", [call("pay"), four], "Four."]
    model = ScriptedProvider(script)
    run = client_of(Agent(model, tools=[pay]), kind, frontend_tools=["paint"], restarts=True)
    seen = run("success", say="Paint", paints=True)
    assert (seen["painted"], seen["chat"][-1]) == ([{"n": 1}, {"n": 2}], ("assistant", "Two."))
    for count, reply in [(3, "Three."), (4, "Four.")]:
        seen = run("interrupt", say="Pay")
        assert len(seen["painted"]) == 3
        seen = run("success", resume=answer(*seen["interrupts"], approved=True)["resume"])
        assert (len(seen["painted"]), seen["chat"][-1]) == (count, ("assistant", reply))
    told = [m.text for m in model.requests[-1].messages if m.role == "tool"]
    assert told == ["painted"] * 3 + ["paid", "paid", "painted"]


@BOTH
def test_attachments_citations_regenerate_and_edit(client_of, kind):
    cited = AssistantMessage("r1", citations=[Citation("https://a.example/", "A")])
    model = ScriptedProvider([cited, "r2", "r3", "r4", "r5", "r6"])
    run = client_of(Agent(model), kind, restarts=True)
    image = [
        {"type": "image", "source": {"type": "data", "value": "cG5n", "mimeType": "image/png"}}
    ]

    def chat(**step):
        return [content for _, content in run("success", **step)["chat"]]

    reply = run("success", say=image)["messages"][1]
    assert reply["metadata"]["citations"] == [{"url": "https://a.example/", "title": "A"}]
    assert chat(say="b") == [image, "r1", "b", "r2"]
    assert chat(keep=3) == [image, "r1", "b", "r3"]
    assert chat(keep=3, edit="c") == [image, "r1", "c", "r4"]
    assert chat(keep=2, say="d") == [image, "r1", "d", "r5"]
    assert chat(tab="refreshed", path="/connect") == [image, "r1", "d", "r5"]
    assert chat(tab="refreshed", keep=1) == [image, "r6"]
    assert [m.parts for m in model.requests[-1].messages] == [(Image(b"png", "image/png"),)]


def test_a_stale_tab_loses_nothing(client_of):
    run = client_of(Agent(ScriptedProvider(["r1", "r2", "r3"])))
    run("success", say="a")
    for tab in ("old", "older"):
        run("success", tab=tab, path="/connect")
    run("success", say="b")
    assert "409" in run(tab="older", keep=1)["thrown"]
    chat = run("success", tab="old", say="c")["chat"]
    assert [content for _, content in chat] == ["a", "r1", "b", "r2", "c", "r3"]


@BOTH
@pytest.mark.parametrize("stoppable", [False, True])
def test_stop_keeps_the_refund_from_running_and_an_edit_may_follow(client_of, kind, stoppable):
    refunded, ended = [], threading.Event()
    refund = tool(lambda: refunded.append(80), name="refund")
    model = ScriptedProvider([["Wait.", 60 if stoppable else 1, call("refund")], "Fine."])
    agent = Agent(model, tools=[refund])
    agent.subscribe(lambda event: event.type == "agent_end" and ended.set())
    run = client_of(agent, kind, reconnect_within=60)
    run(say="Refund", onText="drop", stoppable=stoppable)
    assert ended.wait(20) and refunded == []
    chat = run("success", keep=1, edit="Never mind")["chat"]
    assert chat == [("user", "Never mind"), ("assistant", "Fine.")]
