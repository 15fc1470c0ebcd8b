"""A session's records, or a conversation in Chat form: loaded, and gone on from in each way."""

import json
import pickle
import re
from contextlib import suppress
from itertools import pairwise
from random import Random

from covo_fsm import (
    Agent,
    Approve,
    CovoError,
    Deferred,
    Flow,
    InvalidFormat,
    PendingCall,
    Result,
    StoreError,
    ToolContext,
    ToolPaused,
    UsageError,
    UserMessage,
    from_json,
    to_json,
    tool,
)
from covo_fsm.rules import at_most, only
from covo_fsm.sessions import encode
from covo_fsm.sessions.history import sendable
from covo_fsm.sessions.records import InboxRecord, LimitsRecord, ModelLimits
from covo_fsm.stores import MemoryStore
from covo_fsm.testing import check_trace
from tests.fuzz.mutations import labelled, parsed, unlabelled
from tests.providers.dialects import DIALECTS, Say
from tests.support import ROOT, record


def _calling(*names):
    return Say("On it.", tuple((name[0], name, {"label": "x"}) for name in names), "Hm.")


PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
FILE = {"file": {"file_data": "data:application/pdf;base64,AAAA", "filename": "a.pdf"}}
SOUND = {"input_audio": {"data": "AAAA", "format": "mp3"}}
FUNCTION = {"name": "send", "arguments": '{"label": "x"}'}
CHAT = [
    {"role": "system", "content": "Be kind."},
    {"role": "user", "content": [{"type": "text", "text": "See."}, PICTURE, FILE, SOUND]},
    {"role": "assistant", "reasoning": "Hm.", "tool_calls": [{"id": "a", "function": FUNCTION}]},
    {"role": "tool", "tool_call_id": "a", "content": ["Sent.", {"image_url": "https://a.test/"}]},
    {"role": "assistant", "function_call": FUNCTION | {"arguments": {"label": "y"}}},
    {"role": "function", "content": "Sent."},
    {"role": "assistant", "content": None, "refusal": "No."},
    {"role": "developer", "content": "Go on."},
]


def _agent(protocol, store, *answers):
    """An agent, its mock, and the ids of the calls that it runs which must not run twice."""
    ran = []

    async def send(context: ToolContext, label: str) -> str:
        ran.append(context.call_id)
        return label

    async def charge(context: ToolContext, label: str) -> str:
        context.state["long"] = "so that a change is shorter than the whole " * 4
        context.state["log"] = [context.call_id, {"label": label}]
        return label

    async def delegate(context: ToolContext, label: str) -> str:
        if context.resumed is None:
            raise ToolPaused([PendingCall("i", "inner", {"n": 1}, "ask")], {"step": 1})
        return label

    async def export(label: str = "") -> str:
        raise Deferred({"job": 7})

    flow = Flow()
    for stage in ("triage", "exports", "identify", "quoted"):  # those of the fixtures
        flow.stage(stage)
    flow.handoff("triage", "exports", "To export.")
    flow.edge("exports", "quoted", on=export, unknown="identify")
    rules = [at_most(9, send, same="label"), only(charge, after=send, where=lambda *_: True)]
    refund = tool(name="refund", needs_approval=True)(send)
    mock, model = DIALECTS[protocol].serving(*answers, "ok")
    tools = [send, refund, tool(idempotent=True)(charge), delegate]
    return Agent(model, tools=tools, flow=flow, rules=rules, store=store, max_retries=0), mock, ran


async def seeds():
    """The fixtures, and each protocol's own records after each step of a long session."""
    for protocol in DIALECTS:
        yield labelled(f"{protocol} chat", "\n".join(map(json.dumps, CHAT)).encode())
        for path in sorted(ROOT.glob("tests/fixtures/journal-*.jsonl")):
            yield labelled(protocol, path.read_bytes())
        async for lines in _long_session(protocol):
            body = re.sub(rb'"(run|run_id)":"\w+"', rb'"\1":"run-1"', b"\n".join(lines))
            body = re.sub(rb'"at":\d+', b'"at":1800000000', body)
            yield labelled(protocol, re.sub(rb',"mark":"\w+"', b"", body))


async def _long_session(protocol):
    first, handoff = _calling("send", "refund", "delegate"), (("t", "transfer_to_exports", {}),)
    charge = _calling("charge")
    answers = first, charge, charge, "ok", Say(calls=handoff), _calling("export")
    agent, mock, _ = _agent(protocol, store := MemoryStore(), *answers)
    for step in (
        lambda: agent.run("hi", session_id="s", prompt_id="p1"),
        lambda: agent.resume("s", {"d/i": Approve(by="desk")}),
        lambda: agent.resume("s", {"r": Approve({"label": "y"})}),
        lambda: agent.run("Export it.", session_id="s", prompt_id="p2"),
        lambda: agent.run("Well?", session_id="s"),
        lambda: agent.replace_history("s", lambda c: [UserMessage("In short."), *c.messages[-7:]]),
        lambda: agent.resume("s", {"e": Result({"url": "x"})}),
        lambda: agent.rewind("s", before="p2"),
    ):
        await step()
        yield await store.read("s", superseded=True)
    lines = await store.read("s", superseded=True)
    limits = LimitsRecord((ModelLimits(mock.model().name, 4, 200, (2,), (0,)),))
    yield [*lines[:30], *map(encode, (limits, InboxRecord((UserMessage("Also."),))))]
    call = b'{"v":2,"kind":"call","data":{"id":"r","state":"rejected","decision":%b}}'
    yield [*lines[:12], call % b'{"decision":"reject","reason":"No."}']


async def check(data):
    """Gives the outcome's name."""
    label, body = unlabelled(data)
    protocol, *is_chat = label.split()
    records, random = body.splitlines(), Random(data)
    if is_chat:
        agent, *_ = _agent(protocol, store := MemoryStore())
        try:
            await agent.create_session("s", messages=map(parsed, records))
        except UsageError as error:
            assert not await store.sessions()
            return type(error).__name__
        records = await store.read("s")
        await agent.session("s")
    for way in (random.choice(["resume", "continue"]), "rewind", "prompt"):
        store = await _stored(records)
        agent, mock, ran = _agent(protocol, store, _calling("charge"))
        try:
            view = await agent.session("s")
        except StoreError:
            with suppress(InvalidFormat):  # an import passes over blank lines
                await agent.import_session("copy", records)
            return "StoreError"
        current = list(map(parsed, await store.read("s")))
        assert len(view.messages) == _messages_in(current), "a message was lost"
        if way == "rewind":
            await _copy(agent, view)
            await _go_back(agent, view, random.randint(0, len(view.messages)))
            view = await agent.session("s")
        outcome = await _go_on(agent, view, way)
        assert len(ran) == len(set(ran))
        assert set(ran) <= _pending_in(current), "a call ran that may have run before"
        assert all(parsed(request.content) for request in mock.requests)
    return outcome


async def _stored(records):
    """A store that has them, with a checkpoint at each new history."""
    journal = await (store := MemoryStore()).open("s")
    starts = [n for n, line in enumerate(records) if n and b'"kind":"history"' in line[:40]]
    for start, end in pairwise([0, *starts, None]):
        await journal.append(records[start:end], checkpoint=bool(start))
    await journal.close()
    return store


async def _copy(agent, view):
    if view.messages:
        await agent.import_session("copy", text := await agent.export_session("s"))
        assert await agent.session("copy") == view, "the export differs"
        assert await agent.export_session("copy") == text
    assert json.dumps([view.cost, view.usage.total_tokens])


async def _go_back(agent, view, place):
    """A refusal changes nothing. A fork is what the rewind leaves."""
    try:
        await agent.fork("s", "fork", before=place)
    except CovoError:
        assert "fork" not in await agent.sessions()
        fork = None
    else:
        fork = await agent.session("fork")
        assert fork.messages == view.messages[:place], "the fork has other messages"
    try:
        await agent.rewind("s", before=place)
    except CovoError:
        assert await agent.session("s") == view
    else:
        after = await agent.session("s")
        assert fork and (after.messages, after.state) == (fork.messages, fork.state)
        assert after.spent == view.spent


async def _go_on(agent, view, way):
    events = record(agent)
    decisions = {c.id: Result("done") if c.kind == "result" else Approve() for c in view.pending}
    try:
        if way == "resume":
            result = await agent.resume("s", decisions)
        elif way == "continue":
            result = await agent.continue_run("s")
        else:
            result = await agent.run("hi", session_id="s")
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
    for each in records:
        count = len(each["data"]) if each["kind"] == "history" else count
        count += each["kind"] == "message"
    return count


def _pending_in(records):
    calls = {r["data"]["id"]: r["data"] for r in records if r["kind"] == "call"}
    return {
        id
        for id, call in calls.items()
        if (call.get("pending") is not None or call.get("state", "started") != "started")
        and not (call.get("interrupted") or call.get("in_doubt"))
    }
