import pytest

from covo_fsm import Agent, Approve, StoreError, UsageError, UserMessage, tool
from covo_fsm.stores import MemoryStore, memory
from covo_fsm.testing import ScriptedProvider, call


async def write(store, session, *records, checkpoint=False):
    journal = await store.open(session)
    try:
        await journal.append(records, checkpoint=checkpoint)
    finally:
        await journal.close()


async def fetch() -> str:
    """Fetch a page."""
    return "x" * 5000


def fetcher(fetch=fetch, **options):
    """One run of it overfills its store."""
    model = ScriptedProvider(lambda r: call("fetch") if r.messages[-1].text == "Fetch." else "ok")
    return Agent(model, tools=[fetch], store=MemoryStore(max_bytes=2000), **options)


async def test_a_run_under_way_keeps_its_results_and_new_ones_are_refused_before_they_start():
    agent = fetcher()
    result = await agent.run("Fetch.", session_id="s")
    requests = len(agent.model.requests)
    for session in "s", "new":
        with pytest.raises(StoreError, match=r"full.*max_bytes is 2000.*delete or compact"):
            await agent.run("Hi.", session_id=session)
    assert len(agent.model.requests) == requests
    assert await agent.sessions() == ["s"]
    assert await agent.history("s") == list(result.messages)
    assert [message.text for message in result.messages[2:]] == ["x" * 5000, "ok"]


@pytest.mark.parametrize("shrink", ["replace", "delete"])
async def test_shrinking_a_full_store_makes_room(shrink):
    agent = fetcher()
    await agent.run("Fetch.", session_id="s")
    if shrink == "replace":
        await agent.replace_history("s", lambda context: [UserMessage("Summary.")])
    else:
        await agent.delete_session("s")
    assert (await agent.run("Hi.", session_id="new")).output == "ok"


@pytest.mark.parametrize("session_id", ["s", None])
async def test_a_full_store_keeps_a_pause_and_spends_no_approval(session_id):
    async def fill(context):
        if not agent.model.requests:
            await journal.append([b"x" * 2000])
        return "Be brief."

    agent = fetcher(tool(fetch, needs_approval=True), system_prompt=fill)
    journal = await agent.store.open("filler")
    await journal.append([b"1"])
    paused = await agent.run("Fetch.", session_id=session_id)
    await journal.close()
    decisions = {paused.pending[0].id: Approve()}
    with pytest.raises(StoreError, match="full"):
        await agent.resume(paused.session_id, decisions)
    assert await agent.pending(paused.session_id) == list(paused.pending)
    await agent.delete_session("filler")
    assert (await agent.resume(paused.session_id, decisions)).output == "ok"


async def test_it_warns_once_each_time_that_it_fills(caplog):
    store, warnings = MemoryStore(max_bytes=100), []
    for _ in range(2):
        for size in 79, 1, 20:
            await write(store, "s", b"x" * size)
            warnings.append(caplog.text.count("nearly full"))
        await store.delete("s")
    assert warnings == [0, 1, 1, 1, 2, 2]


async def test_what_is_superseded_is_kept_until_its_room_is_needed():
    store = MemoryStore(max_bytes=10)
    for session in "ab":
        await write(store, session, b"old")
        await write(store, session, b"1", checkpoint=True)
    with pytest.raises(StoreError, match="full"):
        await write(store, "c", b"x" * 8, b"x")
    assert await store.read("a", superseded=True) == [b"old", b"1"]
    await write(store, "c", b"xxx")
    kept = [await store.read(session, superseded=True) for session in "abc"]
    assert kept == [[b"1"], [b"old", b"1"], [b"xxx"]]


async def test_the_reserve_is_bounded_too_and_a_smaller_checkpoint_always_fits(monkeypatch):
    monkeypatch.setattr(memory, "RESERVE_BYTES", 5)
    journal = await (store := MemoryStore(max_bytes=10)).open("s")
    await journal.append([b"x" * 10])
    await journal.append([b"y" * 5])
    for records, checkpoint in ([b"z"], False), ([b"z" * 16], True):
        with pytest.raises(StoreError, match="full"):
            await journal.append(records, checkpoint=checkpoint)
    await journal.append([b"z" * 14], checkpoint=True)
    assert await store.read("s", superseded=True) == [b"z" * 14]


@pytest.mark.parametrize("max_bytes", [None, "1 MB", 0])
def test_a_bound_that_is_no_size_is_refused(max_bytes):
    with pytest.raises(UsageError, match="max_bytes"):
        MemoryStore(max_bytes)


async def test_an_empty_write_changes_nothing():
    store = MemoryStore()
    journal = await store.open("s")
    await journal.append([])
    assert await store.sessions() == []
    await journal.append([b"1"])
    await journal.append([], checkpoint=True)
    assert await store.read("s") == [b"1"]
