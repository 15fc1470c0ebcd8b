"""A session that was read before is read on, and is right whatever others have done to it."""

import asyncio
import gc
import weakref

import pytest
from hypothesis import given
from hypothesis import strategies as st

from covo_fsm import Agent, Approve, AssistantMessage, RunContext, UserMessage, tool
from covo_fsm.sessions import loading, session
from covo_fsm.sessions.session import Session
from covo_fsm.stores import MemoryStore
from covo_fsm.testing import ScriptedProvider, call


def past(word, pairs=20):
    return [
        each
        for n in range(pairs)
        for each in (UserMessage(f"{word}{n}" + " " * 200), AssistantMessage("ok"))
    ]


def echo():
    return ScriptedProvider(lambda request: "ok")


class Elsewhere:
    """The same sessions as another process has them, through the least that a store can be."""

    def __init__(self, store):
        self.delete, self.sessions = store.delete, store.sessions
        self._store = store

    async def open(self, session_id, **options):
        assert not options
        return await self._store.open(session_id)

    async def read(self, session_id, *, superseded=False):
        return await self._store.read(session_id, superseded=superseded)


@pytest.fixture
def decoded(monkeypatch):
    lines, decode = [], session.decode
    monkeypatch.setattr(session, "decode", lambda line: lines.append(line) or decode(line))
    return lines


@pytest.mark.parametrize("wrap", [lambda store: store, Elsewhere], ids=["ours", "theirs"])
async def test_only_what_is_new_is_decoded(store, wrap, decoded):
    agent, other = Agent(echo(), store=wrap(store)), Agent(echo(), store=Elsewhere(store))
    await agent.create_session("s", messages=past("a"))
    await agent.run("one", session_id="s")
    await other.run("two", session_id="s")
    decoded.clear()
    await agent.run("three", session_id="s")
    assert len(decoded) == 4
    assert [each.text for each in (await agent.history("s"))[40::2]] == ["one", "two", "three"]
    assert len(decoded) == 6


async def test_a_store_leaves_out_what_it_is_told_to(store):
    journal = await store.open("s")
    await journal.append([b"0"])
    await journal.append([b"1", b"2", b"3"], checkpoint=True)
    await journal.close()
    assert await store.read("s", skip=2) == [b"3"]
    assert await store.read("s", skip=2, superseded=True) == [b"2", b"3"]
    journal = await store.open("s", skip=9)
    assert not journal.records
    await journal.append([b"4"])
    await journal.close()
    assert await store.read("s") == [b"1", b"2", b"3", b"4"]


async def test_a_session_that_is_made_anew_with_the_same_end_is_not_taken_for_the_old(store):
    agent, other = Agent(echo(), store=store), Agent(echo(), store=Elsewhere(store))
    for word in "ab":
        await other.delete_session("s")
        await other.create_session("s", messages=past(word))
        await other.run("the same", session_id="s")
        assert (await agent.history("s"))[0].text.strip() == f"{word}0"


async def test_what_a_run_or_a_reader_changes_in_place_stays_with_it(store):
    contexts = []

    def note(context: RunContext) -> None:
        contexts.append(context)
        context.state["notes"].append(1)

    agent = Agent(ScriptedProvider([call("note"), "ok", "ok"]), tools=[note], store=store)
    await agent.create_session("s", messages=past("a"), state={"notes": []})
    await agent.run("go", session_id="s")
    contexts[0].state["notes"].append("late")
    (await agent.session("s")).state["notes"].append("read")
    await agent.run("go", session_id="s")
    assert (await agent.session("s")).state == {"notes": [1]}
    assert len(contexts[0].messages) == 44


async def test_what_is_kept_has_a_bound_and_goes_with_its_session_or_store(monkeypatch):
    monkeypatch.setattr(loading, "MOST_WEIGHT", 110 * loading.MESSAGE_WEIGHT)
    agent, firsts = Agent(echo()), []
    for id in "abc":
        await agent.create_session(id, messages=past(id))
        firsts.append(weakref.ref((await agent.history(id))[0]))
    assert [bool(first()) for first in firsts] == [False, True, True]
    await agent.delete_session("b")
    assert [bool(first()) for first in firsts] == [False, False, True]
    del agent
    gc.collect()
    assert not firsts[2]()


@tool(needs_approval=True)
def count(context: RunContext) -> None:
    context.state["count"] = context.state.get("count", 0) + 1


async def approve(agent):
    if pending := await agent.pending("s"):
        await agent.resume("s", {pending[0].id: Approve()})


async def anew(agent):
    await agent.delete_session("s")
    await agent.create_session("s", messages=past("b"))


ACTS = {
    "prompt": lambda agent: agent.run("go", session_id="s"),
    "call": lambda agent: agent.run("call", session_id="s"),
    "approve": approve,
    "rewind": lambda agent: agent.rewind("s", before=20),
    "shorten": lambda agent: agent.replace_history(
        "s", lambda context: [*past("c", 1), *context.messages[2:]]
    ),
    "anew": anew,
}


@given(st.lists(st.tuples(st.booleans(), st.sampled_from(list(ACTS)), st.booleans()), max_size=12))
def test_it_is_always_what_all_its_records_add_up_to(steps):
    def reply(request):
        return call("count") if request.messages[-1].text == "call" else "ok"

    async def play():
        store = MemoryStore()
        ours = Agent(ScriptedProvider(reply), tools=[count], store=store)
        theirs = ours.evolve(store=Elsewhere(store))
        await anew(ours)
        for is_ours, act, looks in [*steps, (True, "prompt", True)]:
            await ACTS[act](ours if is_ours else theirs)
            if looks:
                whole = Session.of(await store.read("s"), "s")
                assert (await loading.read_session(store, "s")).records() == whole.records()

    asyncio.run(play())
