import asyncio
import gc
import os
import sqlite3
import threading
import time
from contextlib import closing

import pytest

from covo_fsm import Agent, SessionBusy, StoreError, UserMessage, to_json
from covo_fsm.stores import SQLiteStore, sqlite
from covo_fsm.testing import ScriptedProvider, call


@pytest.fixture
async def store(tmp_path):
    yield (store := SQLiteStore(tmp_path / "agent ?#%é.db"))
    await store.aclose()


def outsider(store):
    return closing(sqlite3.connect(store.path, isolation_level=None))


async def write(store, session, *records):
    journal = await store.open(session)
    await journal.append(records)
    await journal.close()


def until_idle(store):
    """Block until the store's thread has done all that it was given."""
    idle = threading.Event()
    store._worker.submit(idle.set)
    assert idle.wait(60)


@pytest.mark.parametrize("made_for_us", [False, True])
async def test_all_files_are_for_their_owner_alone(store, made_for_us):
    umask = os.umask(0)
    try:
        if made_for_us:
            store.path.touch()
        await write(store, "s", b"1")
    finally:
        os.umask(umask)
    modes = {file.name: file.stat().st_mode & 0o777 for file in store.path.parent.iterdir()}
    assert modes == {store.path.name + ending: 0o600 for ending in ("", "-wal", "-shm")}


async def test_a_deleted_session_is_in_no_file(store):
    await write(store, "kept", b"public")
    await write(store, "secret id", b"secret text" * 1000)
    await store.delete("secret id")
    assert [f.name for f in store.path.parent.iterdir() if b"secret" in f.read_bytes()] == []
    assert await store.read("kept") == [b"public"]


async def test_what_an_outside_reader_kept_of_a_deleted_session_goes_when_it_ends(
    store, monkeypatch
):
    def copies():
        return [f.name for f in store.path.parent.iterdir() if b"secret" in f.read_bytes()]

    monkeypatch.setattr("covo_fsm._support.sqlite.EMPTY_LOG_SECONDS", 0)
    await write(store, "s", b"secret")
    with outsider(store) as db:
        db.executescript("BEGIN; SELECT * FROM records")
        await store.delete("s")
        assert await store.sessions() == [] and copies()
    store._worker.tick_now()
    until_idle(store)
    assert copies() == []


async def test_a_dropped_store_takes_its_thread_and_its_connection_with_it(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite, "RENEW_SECONDS", 0.01)
    store = SQLiteStore(tmp_path / "agent.db")
    journal = await store.open("never closed")
    thread = await store._worker.call(threading.current_thread)
    assert (tmp_path / "agent.db-wal").exists()
    del store, journal
    await asyncio.sleep(0)
    while thread.is_alive() or (tmp_path / "agent.db-wal").exists():  # pytest's timeout ends this
        gc.collect()
        time.sleep(0.01)


async def test_records_of_any_length_come_back_whole(store):
    lengths = [n * 1024 + off for n in (1, 8, 50) for off in (-1, 0, 1)]
    records = [b"", *(("x" * (n % 3) + "€" * (n // 3)).encode() for n in lengths)]
    for record in records:
        await write(store, "s", record, record)
    assert await store.read("s") == [record for record in records for _ in range(2)]


async def test_a_locked_database_does_not_block_the_event_loop(store):
    await write(store, "s", b"1")
    journal = await store.open("held")
    with outsider(store) as db:
        db.execute("BEGIN IMMEDIATE")
        work = [store.open("new"), journal.append([b"2"]), store.delete("s"), journal.close()]
        tasks = [asyncio.create_task(each) for each in work]
        done, _ = await asyncio.wait(tasks, timeout=0.05)
        assert not done
        db.execute("COMMIT")  # only this loop can let them go on
    await (await asyncio.gather(*tasks))[0].close()
    assert await store.sessions() == ["held"]


async def test_a_database_that_stays_locked_is_an_error(store, monkeypatch):
    monkeypatch.setattr("covo_fsm._support.sqlite.BUSY_SECONDS", 0.01)
    await write(store, "s", b"1")
    with outsider(store) as db, pytest.raises(StoreError, match="locked"):
        db.execute("BEGIN IMMEDIATE")
        await store.open("s")
    await write(store, "s", b"2")


@pytest.mark.parametrize("method", ["open", "read", "delete"])
async def test_a_cancellation_that_arrives_as_the_work_ends_is_not_lost(store, method):
    task = asyncio.create_task(getattr(store, method)("s"))
    await asyncio.sleep(0)
    until_idle(store)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    await write(store, "s", b"the session is free")


async def test_a_lease_is_renewed_while_the_event_loop_is_blocked(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite, "RENEW_SECONDS", 0.01)
    store = SQLiteStore(tmp_path / "agent.db")
    journal = await store.open("s")
    with outsider(store) as db:
        db.execute("UPDATE sessions SET expires = 0, host = 'elsewhere'")
        while db.execute("SELECT expires FROM sessions").fetchall() == [(0,)]:
            until_idle(store)
    with pytest.raises(SessionBusy):
        await store.open("s")
    await journal.close()
    await store.aclose()


@pytest.mark.parametrize("size", [10, 300, 1000, 2600, 4000, 5000, 20_000])
@pytest.mark.parametrize("sessions", [1, 4])
async def test_the_file_is_at_most_about_twice_the_transcript(store, size, sessions):
    async def fetch() -> str:
        """Fetch a page."""
        return "x" * size

    turns = 300_000 // (size + 300) // sessions  # so that an empty file's 24 KB count for little
    model = ScriptedProvider(lambda r: call("fetch") if len(r.messages) < 2 * turns else "done")
    async with Agent(model, tools=[fetch], store=store, max_turns=turns + 1) as agent:
        runs = await asyncio.gather(*(agent.run("Go.", session_id=str(n)) for n in range(sessions)))
    transcript = sum(len(to_json(message)) for run in runs for message in run.messages)
    assert transcript > turns * sessions * size
    assert store.path.stat().st_size / transcript < 2.2


async def test_loading_a_compacted_session_reads_nothing_that_was_replaced(store):
    agent = Agent(ScriptedProvider(lambda request: "ok"), store=store)
    for _ in range(50):
        await agent.run("replaced " * 400, session_id="s")
    await agent.replace_history("s", lambda context: [UserMessage("Summary.")])
    await store.aclose()
    data = bytearray(store.path.read_bytes())
    pages = [at for at in range(0, len(data), 8192) if b"replaced" in data[at : at + 8192]]
    ruined = [at for at in pages if data[at] == 13 and b"Summary." not in data[at : at + 8192]]
    assert len(ruined) > 20  # 13 marks the leaves of a table
    for at in ruined:
        data[at : at + 8192] = b"\xff" * 8192
    store.path.write_bytes(data)

    result = await agent.run("Next.", session_id="s")
    assert [message.text for message in result.messages] == ["Summary.", "Next.", "ok"]
    with pytest.raises(StoreError, match="malformed"):
        await store.read("s", superseded=True)


def delete_files(store):
    for file in list(store.path.parent.iterdir()):
        file.unlink()


@pytest.mark.parametrize("is_made_anew", [False, True])
async def test_nothing_is_written_to_a_file_that_has_been_deleted(store, is_made_anew, caplog):
    agent = Agent(ScriptedProvider(lambda request: "Hi."), store=store)
    other = agent.evolve(store=SQLiteStore(store.path))
    await agent.run("Old.", session_id="s")
    delete_files(store)
    expected = ["Other.", "Hi."] * is_made_anew + ["New.", "Hi."]
    if is_made_anew:
        await other.run("Other.", session_id="s")
    result = await agent.run("New.", session_id="s")
    assert [message.text for message in result.messages] == expected
    assert [message.text for message in await other.history("s")] == expected
    assert "has been deleted" in caplog.text
    await other.store.aclose()


async def test_a_run_fails_if_its_file_is_deleted(store):
    def reset():
        delete_files(store)

    agent = Agent(ScriptedProvider([call("reset"), "Done."]), tools=[reset], store=store)
    with pytest.raises(StoreError, match="no longer held"):
        await agent.run("Go.", session_id="s")
