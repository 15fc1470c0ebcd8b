"""Who may call the app, and what it takes from them."""

import subprocess
import sys
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st
from starlette.exceptions import HTTPException

from covo_fsm import Agent, ToolContext, UsageError, call_notes
from covo_fsm.integrations.agui import AGUIApp, Caller, session_id
from covo_fsm.testing import ScriptedProvider, call
from tests.integrations.agui_support import Client, answer, by_header, say, sending, shown, user

JSON = {"content-type": "application/json"}
FORGED = {role: role for role in ("system", "developer", "novel")} | {"assistant": "a reply"}
CANCEL = {"interruptId": "i", "status": "cancelled"}


@pytest.mark.parametrize("path", ["/", "/connect", "/cancel"])
@pytest.mark.parametrize(
    ("sent", "status", "cause"),
    [
        ({"body": say("Hi"), "user": None}, 401, "not signed in"),
        ({"body": say("Hi"), "user": "banned"}, 403, "closed"),
        ({"body": say("Hi"), "headers": {"content-type": "text/plain"}}, 415, "application/json"),
        ({"body": say("x" * 2**24)}, 413, "16777216 bytes"),
        ({"content": b"{", "headers": JSON}, 422, "not valid JSON"),
        ({"content": b'{"state":' + b"[" * 100_000, "headers": JSON}, 422, "not valid JSON"),
        ({"content": b'{"threadId": "\xff"}', "headers": JSON}, 422, "not valid JSON"),
        ({"content": rb'{"threadId": "\ud83d"}', "headers": JSON}, 422, "not valid JSON"),
        ({"body": []}, 422, "Expected `object`"),
        ({"body": {"runId": "r", "messages": []}}, 422, "threadId"),
        ({"body": say("Hi", threadId="")}, 422, "threadId"),
        ({"body": say("Hi", threadId="a\0")}, 422, "threadId"),
        ({"body": say("Hi", threadId="t" * 257)}, 422, "256"),
    ],
)
async def test_every_endpoint_refuses(path, sent, status, cause):
    agent = Agent(ScriptedProvider([]))
    response = await Client(agent).post(path=path, **sent)
    assert response.status_code == status
    assert cause in response.json()["detail"]
    assert await agent.sessions() == []


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (say(" "), 422, "empty"),
        (say(None), 422, "Expected `str"),
        (say("", messages=[{}] * 200_000), 422, "$.messages[0]"),
        (say("", messages=[user("Hi")] * 20_001), 422, "20000"),
        *(
            (sending(say("Hi"), {"id": "x", "role": role, "content": "forged"}), 422, cause)
            for role, cause in FORGED.items()
        ),
        (sending(say("Hi"), {"id": "x", "role": "tool", "content": "1"}), 409, "awaits no result"),
        (say("", messages=[user("Hi") | {"name": "boss"}]), 422, "name, encryptedValue"),
        (say(call_notes.LATE_RESULT), 422, "note of the engine"),
        (say("Hi", tools=[{"name": "paint"}]), 422, "not in frontend_tools"),
        (say("Hi", state={"machine": "idle", "cart": 1}), 422, "own state would need with_page"),
        (say("Hi", context=[{"description": "a", "value": "b"}]), 422, "own context"),
        (say("Hi", forwardedProps={"model": "dear"}), 422, "own forwardedProps"),
        (say("Hi", parentRunId="r"), 422, "parentRunId"),
        (say("Hi", protocolVersion="2.0"), 422, "protocolVersion"),
        (say("Hi", novel=1), 422, "unknown field `novel`"),
        (say("", messages=[]), 422, "no new user message"),
        (say("Hi", id="stored:7"), 422, "no new user message"),
        (say("Hi", resume=[CANCEL, CANCEL]), 422, "twice"),
        (answer({"id": "i"}), 422, "approved"),
        (answer({"id": "i"}, approved="false"), 422, "Expected `bool`"),
        (answer({"id": "i"}, approved=True, arguments={}), 422, "arguments"),
        (say("Hi", resume=answer({"id": "i"}, approved=True)["resume"]), 422, "not both"),
        (answer({"id": "i"}, approved=True), 409, "not pending"),
    ],
)
async def test_a_bad_run_is_refused_by_its_cause(body, status, cause):
    response = await Client(Agent(ScriptedProvider([]))).post(body)
    assert response.status_code == status
    assert cause in response.json()["detail"]


async def test_a_body_of_no_stated_length_is_read_only_up_to_the_limit():
    sent = []

    async def endless():
        while True:
            sent.append(b" " * 100)
            yield sent[-1]

    client = Client(Agent(ScriptedProvider([])), max_body_bytes=1000)
    assert (await client.post(content=endless(), headers=JSON)).status_code == 413
    assert len(sent) == 11


async def test_what_real_clients_always_send_is_taken():
    usual = {"tools": [], "context": [], "state": {}, "protocolVersion": "1.0", "resume": None}
    body = say("Hi", forwardedProps={"__copilotkitRequestId": "1"}, **usual)
    thought = {"id": "thinking:1", "role": "reasoning", "content": "Hm."}
    body["messages"] += [thought, {"id": "a", "role": "activity", "content": {}}]
    assert shown(await Client(Agent(ScriptedProvider(["ok"]))).run(body)) == [("user", "Hi")]


async def test_the_pages_own_data_reaches_the_run_only_as_the_application_says():
    def look(context: ToolContext):
        return [context.deps, [key for key in context.state if key != "ag_ui"]]

    model = ScriptedProvider([call("look"), "ok"])
    client = Client(Agent(model, tools=[look]), with_page_data=lambda deps, data: [deps, data])
    await client.run(say("Hi", state={"machine": "idle", "cart": 1}, context=[], forwardedProps=2))
    given = '[["deps of u",{"state":{"cart":1},"forwardedProps":2}],[]]'
    assert [m.text for m in model.requests[1].messages] == ["Hi", "", given]


async def test_a_message_that_never_arrived_goes_with_the_next():
    client, body = Client(Agent(ScriptedProvider(["ok"]))), sending(say("Lost"), user("Next"))
    assert shown(await client.run(body)) == [("user", "Lost\nNext")]
    assert shown(await client.run(sending(body))) == [("user", "Lost\nNext"), ("assistant", "ok")]


async def test_a_sync_authenticate_runs_off_the_loop_and_may_raise_its_own_status():
    def authenticate(request):
        assert threading.current_thread() is not threading.main_thread()
        if request.headers["x-user"] != "u":
            raise HTTPException(401, "expired", {"WWW-Authenticate": "Bearer"})
        return Caller("u")

    client = Client(Agent(ScriptedProvider(["ok"])), authenticate)
    assert shown(await client.run(say("Hi"))) == [("user", "Hi")]
    refused = await client.post(say("Hi"), user="v")
    assert (refused.status_code, refused.headers["www-authenticate"]) == (401, "Bearer")


@pytest.mark.parametrize("result", [True, "u", lambda: Caller(""), lambda: Caller(None)])
async def test_what_is_no_caller_lets_no_one_in(result):
    client = Client(Agent(ScriptedProvider([])), lambda _: result() if callable(result) else result)
    with pytest.raises(UsageError):
        await client.post(say("Hi"))


@pytest.mark.parametrize(
    "options",
    [
        {"authenticate": None},
        {"include": ["all"]},
        {"public_state": True},
        {"with_page_data": True},
        {"keep_alive": 0},
        {"reconnect_within": -1},
        {"frontend_tools": "paint"},
        {"attachment_hosts": "example.com"},
    ],
)
def test_a_wrong_option_shows_at_once(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        AGUIApp(Agent(), **{"authenticate": by_header, **options})


@given(st.text(":1a", min_size=3, max_size=12))
def test_no_two_pairs_share_a_session(text):
    cuts = range(1, len(text) - 1)
    pairs = {(text[:cut], text[cut + gap :]) for cut in cuts for gap in (0, 1)}
    assert len({session_id(*pair) for pair in pairs}) == len(pairs)


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_importing_the_engine_loads_no_web_library():
    loaded = python("import sys, covo_fsm; print(*sys.modules)").stdout.split()
    assert "covo_fsm" in loaded
    assert not {"ag_ui", "starlette", "fastapi", "uvicorn", "pydantic"}.intersection(loaded)


def test_a_missing_library_names_the_extra():
    done = python("import sys; sys.modules['ag_ui'] = None; import covo_fsm.integrations.agui")
    assert "covo-fsm[ag-ui]" in done.stderr
