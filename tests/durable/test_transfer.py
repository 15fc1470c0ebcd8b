"""Exporting and importing sessions, and state that is stored by its changes."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from covo_fsm import Agent, Approve, InvalidFormat, SessionNotFound, UsageError, UserMessage
from covo_fsm.sessions import HistoryRecord, StateRecord, decode, encode
from covo_fsm.stores import MemoryStore
from covo_fsm.testing import ScriptedProvider, call
from tests.durable.support import shop
from tests.runtime.support import Hook, scripted


@pytest.mark.parametrize(
    "saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n")], ids=["as is", "Notepad"]
)
async def test_a_paused_session_moves_to_another_store_and_resumes(store, ledger, saved):
    mark = Hook(before_any_run=lambda context: context.state.update(note="a\u2028b"))
    source = shop(MemoryStore(), ledger, "send:a refund:b send:c", hooks=[mark])
    [waiting] = (await source.run("Go.", session_id="s", prompt_id="p")).pending
    target = shop(store, ledger, "send:a refund:b send:c")
    await target.import_session("t", saved(await source.export_session("s")))
    assert await target.session("t") == await source.session("s")
    assert (await target.resume("t", {waiting.id: Approve()})).output == "done"
    assert ledger.ran == ["a", "b", "c"]


async def test_a_session_can_be_made_of_records(store):
    agent = Agent(ScriptedProvider(["ok"]), store=store)
    await agent.import_session("s", [HistoryRecord((UserMessage("Hi."),)), StateRecord({"n": 1})])
    assert (await agent.resume("s")).output == "ok" and (await agent.session("s")).state == {"n": 1}
    assert all(encode(decode(line)) == line for line in await store.read("s"))


async def test_an_import_overwrites_nothing_and_takes_nothing_broken(store):
    agent = Agent(ScriptedProvider(["ok"]), store=store)
    await agent.run("Go.", session_id="s")
    text, before = await agent.export_session("s"), await store.read("s")
    with pytest.raises(UsageError, match="exists already"):
        await agent.import_session("s", text)
    for broken in ("", text[:-9], "[]", text.replace('"v":1', '"v":9')):
        with pytest.raises(InvalidFormat, match="record"):
            await agent.import_session("t", broken)
    with pytest.raises(SessionNotFound):
        await agent.export_session("t")
    assert (await agent.sessions(), await store.read("s")) == (["s"], before)


@pytest.mark.parametrize(
    "add",
    [
        lambda state, note: state.setdefault("notes", []).append(note),
        lambda state, note: state.setdefault("notes", []).insert(0, note),
        lambda state, note: state.setdefault("a", {}).setdefault("b", {}).update({note[:4]: note}),
        lambda state, note: state.update(text=state.get("text", "") + note),
        lambda state, note: state.update(last=[*state.get("last", []), note][-100:]),
    ],
    ids=["append", "insert", "nested", "text", "window"],
)
async def test_the_journal_grows_with_the_changes_and_not_with_the_state(add):
    hook = Hook(before_turn=lambda context: add(context.state, f"{context.turn:04}".ljust(500)))
    script = [*[call("add", a=1, b=2)] * 199, "done"]
    agent, _ = scripted(script, hooks=[hook], max_turns=200)
    await agent.run("Go.", session_id="s")
    assert sum(map(len, await agent.store.read("s"))) < 2.5 * 200 * 500
    assert "0200" in json.dumps((await agent.session("s")).state)


VALUES = st.recursive(
    st.sampled_from([None, True, False, 0, 1, 1.0, "", "a", "ab", "ba"]),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from("abc"), inner),
    max_leaves=8,
)


@given(st.lists(st.dictionaries(st.sampled_from("abc"), VALUES), min_size=1, max_size=5))
async def test_any_states_are_read_back_as_they_were(states):
    def change(context):
        context.state.clear()
        context.state.update(ballast="x" * 2000, **context.deps)

    agent, _ = scripted(lambda _: "ok", hooks=[Hook(before_turn=change)])
    for state in states:
        await agent.run("Go.", session_id="s", deps=state)
        stored = (await agent.session("s")).state
        assert json.dumps(stored) == json.dumps({"ballast": "x" * 2000, **state})


@pytest.mark.parametrize(
    "form", [str.encode, str.splitlines, lambda text: text.encode("utf-8-sig").splitlines()]
)
async def test_an_export_is_taken_as_bytes_or_by_lines(form):
    agent = Agent()
    await agent.import_session("s", [HistoryRecord((UserMessage("Hi."),))])
    await agent.import_session("t", form(await agent.export_session("s")))
    assert await agent.history("t") == [UserMessage("Hi.")]
    with pytest.raises(InvalidFormat, match="not int"):
        await agent.import_session("u", [1])


async def test_an_export_that_lost_or_gained_lines_is_refused(ledger):
    agent = shop(MemoryStore(), ledger, "send:a refund:b")
    await agent.run("Go.", session_id="s")
    lines = (await agent.export_session("s")).splitlines()
    for changed in (*(lines[:end] for end in range(1, len(lines))), lines * 2):
        with pytest.raises(InvalidFormat, match=f"had {len(lines)} lines.* has {len(changed)}"):
            await agent.import_session("t", changed)
    assert len(lines) > 2 and await agent.sessions() == ["s"]


@pytest.mark.parametrize(("name", "said"), [(Path("s.jsonl"), "text"), ("s.jsonl", "JSON Lines")])
async def test_the_name_of_a_file_is_no_export(name, said):
    with pytest.raises(InvalidFormat, match=said):
        await Agent(ScriptedProvider([])).import_session("s", name)
