"""What goes into a session comes out again."""

import json

import pytest

from covo_fsm import Agent, Approve, ProviderError, StoreError, ToolContext, UsageError, tool
from covo_fsm.testing import ScriptedProvider, call
from tests.durable.support import WatchedStore, shop

ODD_IDS = [
    *("a", "A", "a ", "a\0", "a\0b", "\0", "1", "01", "1.0", "%", "_", "../../x", "\n"),
    *("'; DROP TABLE records; --", "é", "e\u0301", "\ud800", "\ud801", "\ufffd"),
    *("\ud83d\ude00", "😀", "😀" * 1024),
]


async def test_session_ids_are_opaque_text(store):
    agent = Agent(ScriptedProvider(lambda request: "ok"), store=store)
    for session in ODD_IDS:
        await agent.run(ascii(session), session_id=session)
    assert await agent.sessions() == sorted(ODD_IDS)
    for session in ODD_IDS:
        assert [m.text for m in await agent.history(session)] == [ascii(session), "ok"]
        await agent.delete_session(session)
    assert await agent.sessions() == []


@pytest.mark.parametrize("session", ["", "x" * 1025, 5, b"s"], ids=lambda id: repr(id)[:8])
async def test_an_id_that_is_not_short_text_is_refused(store, session):
    agent = Agent(ScriptedProvider(["ok"]), store=store)
    for method in agent.history, agent.pending, agent.resume, agent.delete_session:
        with pytest.raises(UsageError, match="session id"):
            await method(session)


@pytest.mark.parametrize(("given", "kept"), [("a\0b", "a\0b"), ("a\ud800b", "a\ufffdb")], ids=ascii)
async def test_nul_and_lone_surrogates_are_stored_and_sent(store, given, kept):
    @tool(needs_approval=True)
    def echo(context: ToolContext, text: str) -> str:
        """Echo."""
        return given

    model = ScriptedProvider([call("echo", text=given), given, "ok"])
    agent = Agent(model, tools=[echo], store=store)
    (waiting,) = (await agent.run(given, session_id="s")).pending
    await agent.resume("s", {waiting.id: Approve(by=given)})
    await agent.run("Next.", session_id="s")
    prompt, reply, result, answer, _ = model.requests[-1].messages
    texts = prompt.text, reply.tool_calls[0].arguments["text"], result.text, answer.text
    assert {*texts, result.decided_by} == {kept}
    assert not any(b"\0" in record for record in await store.read("s"))


@pytest.mark.parametrize(
    ("batch", "starts"), [("charge:a charge:b charge:c", ""), ("send:a send:b charge:c", "bc")]
)
async def test_a_turn_commits_its_reply_each_result_and_each_start_that_comes_later(
    store, ledger, batch, starts
):
    commits = []
    await shop(WatchedStore(store, commits.append), ledger, batch).run("Go.", session_id="s")
    assert len(list(filter(None, commits))) == len(["prompt", "reply", *starts, *"abc", "answer"])


async def test_a_failed_request_after_a_tool_is_made_again_without_the_tool(store):
    ran = []

    def send() -> None:
        """Send."""
        ran.append(1)

    model = ScriptedProvider([call("send"), ProviderError("down", status_code=500), "done"])
    agent = Agent(model, tools=[send], store=store, max_retries=0)
    with pytest.raises(ProviderError):
        await agent.run("Go.", session_id="s")
    assert (await agent.resume("s")).output == (await agent.resume("s")).output == "done"
    assert ran == [1] and len(model.requests) == 3


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"v": 2, "kind": "message", "data": {}}, "upgrade covo-fsm"),
        ({"v": 1, "kind": "novel", "data": {}}, "'novel', is unknown"),
        ({"v": 1, "kind": "call", "data": {"id": "x", "run_id": "r"}}, "not an open call"),
        ({"v": 1, "kind": "message", "data": {"role": "tool", "call_id": "x"}}, "no open tool"),
        ([], "list"),
    ],
)
async def test_a_record_that_cannot_be_read_is_named_and_left(store, record, cause):
    agent = Agent(ScriptedProvider(["ok"]), store=store)
    await agent.run("Go.", session_id="s")
    journal = await store.open("s")
    await journal.append([json.dumps(record).encode()])
    await journal.close()
    before = await store.read("s")
    with pytest.raises(StoreError, match=f"record 3 of session 's'.*{cause}"):
        await agent.run("Next.", session_id="s")
    assert await store.read("s") == before
    await agent.delete_session("s")
    assert await agent.sessions() == []
