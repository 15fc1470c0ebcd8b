"""A session's records: loaded, and then gone on from in each way."""

import pickle
import re

from covo_fsm import (
    Agent,
    Approve,
    CovoError,
    PendingCall,
    StoreError,
    ToolContext,
    ToolPaused,
    from_json,
    to_json,
    tool,
)
from covo_fsm.sessions.history import sendable
from covo_fsm.stores import MemoryStore
from covo_fsm.testing import check_trace
from tests.fuzz.mutations import labelled, parsed, unlabelled
from tests.providers.dialects import DIALECTS, Say
from tests.support import ROOT, record

CALLS = tuple((name[0], name, {"label": "x"}) for name in ("send", "refund", "delegate"))


def _agent(protocol, store, *answers):
    """An agent, its mock, and the ids of the calls that it runs which must not run twice."""
    ran = []

    async def send(context: ToolContext, label: str) -> str:
        ran.append(context.call_id)
        return label

    async def charge(label: str) -> str:
        return label

    async def delegate(context: ToolContext, label: str) -> str:
        if context.resumed is None:
            raise ToolPaused([PendingCall("i", "inner", {"n": 1}, "ask")], {"step": 1})
        return label

    refund = tool(name="refund", needs_approval=True)(send)
    mock, model = DIALECTS[protocol].serving(*answers, "ok")
    tools = [send, refund, tool(idempotent=True)(charge), delegate]
    return Agent(model, tools=tools, store=store, max_retries=0), mock, ran


async def seeds():
    """The fixture, and each protocol's own records of a pause and of its end."""
    for protocol in DIALECTS:
        yield labelled(protocol, (ROOT / "tests/fixtures/journal-v1.jsonl").read_bytes())
        agent, *_ = _agent(protocol, store := MemoryStore(), Say("On it.", CALLS, "Hm."))
        await agent.run("hi", session_id="s")
        for decisions in ({"d/i": Approve(by="desk")}, {"r": Approve({"label": "y"})}, None):
            records = b"\n".join(await store.read("s"))
            yield labelled(protocol, re.sub(rb'"[0-9a-f]{32}"', b'"run-1"', records))
            if decisions:
                await agent.resume("s", decisions)


async def check(data):
    """Gives the outcome's name."""
    protocol, body = unlabelled(data)
    records = body.splitlines()
    for way in ("resume", "continue", "prompt"):
        journal = await (store := MemoryStore()).open("s")
        await journal.append(records)
        await journal.close()
        agent, mock, ran = _agent(protocol, store)
        try:
            view = await agent.session("s")
        except StoreError:
            return "StoreError"
        assert len(view.messages) == _messages_in(records), "a message was lost"
        outcome = await _go_on(agent, view, way)
        assert len(ran) == len(set(ran))
        assert set(ran) <= _pending_in(records), "a call ran that may have run before"
        assert all(parsed(request.content) for request in mock.requests)
    return outcome


async def _go_on(agent, view, way):
    events = record(agent)
    try:
        if way == "resume":
            result = await agent.resume("s", {call.id: Approve() for call in view.pending})
        else:
            run = agent.run("hi", session_id="s") if way == "prompt" else agent.continue_run("s")
            result = await run
    except CovoError as error:
        outcome, result = type(error).__name__, pickle.loads(pickle.dumps(error)).result
    else:
        outcome = result.status
        if outcome == "completed":
            sendable(result.messages)
            assert result.output == result.messages[-1].text
    after = (await agent.session("s")).messages
    assert after[: len(view.messages)] == view.messages
    assert result is None or after == result.messages
    await (await agent.store.open("s")).close()  # it is free again
    check_trace(from_json(to_json(event)) for event in events)
    return outcome


def _messages_in(records):
    count = 0
    for each in map(parsed, records):
        count = len(each["data"]) if each["kind"] == "history" else count
        count += each["kind"] == "message"
    return count


def _pending_in(records):
    calls = {r["data"]["id"]: r["data"] for r in map(parsed, records) if r["kind"] == "call"}
    return {
        id
        for id, call in calls.items()
        if (call.get("pending") is not None or call.get("state", "started") != "started")
        and not (call.get("interrupted") or call.get("in_doubt"))
    }
