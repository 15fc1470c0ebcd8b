"""A SQLite file of version 1 becomes one of version 2. Never write these fixtures again."""

import asyncio
import shutil
import sqlite3
from contextlib import closing

import pytest

from covo_fsm.stores import SQLiteStore
from tests.durable.processes import Child, die, in_child, race
from tests.stores.test_sqlite import write
from tests.stores.test_version_1 import FIXTURES, RECORDS

LONG = [b"", b"a" * 1024, b"b" * 1025, "€".encode() * 5000]


@pytest.fixture
def path(tmp_path):
    return shutil.copy(FIXTURES / "sessions-v1.sqlite", tmp_path / "agent.db")


def outsider(path):
    return closing(sqlite3.connect(path, isolation_level=None))


def add_in_version_1(path, sessions, records):
    pieces = [
        (record[at : at + 1024], at + 1024 < len(record))
        for record in records
        for at in range(0, len(record) or 1, 1024)
    ]
    with outsider(path) as db, db:
        db.execute("BEGIN")
        for number, session in enumerate(sessions, 10):
            start = number * 2**32
            db.execute("INSERT INTO sessions (id, start) VALUES (?, ?)", [session.encode(), start])
            rows = [(key, *piece) for key, piece in enumerate(pieces, start)]
            db.executemany("INSERT INTO records VALUES (?, ?, ?)", rows)


def version_and_rows(path):
    with outsider(path) as db:
        (version,) = db.execute("PRAGMA user_version").fetchone()
        return version, db.execute("SELECT * FROM records").fetchall()


async def everything(path):
    store = SQLiteStore(path)
    try:
        return {id: await store.read(id, superseded=True) for id in await store.sessions()}
    finally:
        await store.aclose()


@pytest.mark.parametrize("version", [1, 2])
async def test_each_version_opens_whole_and_takes_more_records(tmp_path, version):
    store = SQLiteStore(shutil.copy(FIXTURES / f"sessions-v{version}.sqlite", tmp_path))
    await write(store, "s", b"more")
    await write(store, "new", b"first")
    assert await store.sessions() == ["new", "s", "é\ud800"]
    assert await store.read("s", superseded=True) == [*RECORDS, b"more"]
    assert await store.read("s") == [*RECORDS[2:], b"more"]
    assert await store.read("new") == [b"first"]
    await store.aclose()
    assert version_and_rows(store.path)[0] == 2


async def test_it_leaves_no_second_copy_of_the_records(path):
    add_in_version_1(path, sessions := [str(n) for n in range(20)], [b"secret" * 10_000])
    size = path.stat().st_size
    await everything(path)
    assert path.stat().st_size < 1.2 * size
    store = SQLiteStore(path)
    for session in sessions:
        await store.delete(session)
    await store.aclose()
    assert b"secret" not in path.read_bytes()


def test_a_kill_at_any_statement_leaves_one_version_or_the_other_whole(path, tmp_path):
    def migrate(copy, fatal):
        def connect(*args, real=sqlite3.connect, **options):
            db = real(*args, **options)
            db.execute("PRAGMA cache_size = 1")  # so that unfinished work reaches the log
            db.set_trace_callback(count)
            return db

        def count(statement):
            statements.append(statement)
            if len(statements) == fatal:
                die()

        statements, sqlite3.connect = [], connect
        asyncio.run(SQLiteStore(copy).sessions())
        return len(statements)

    add_in_version_1(path, ["long"], LONG)
    before, versions = version_and_rows(path), set()
    total = in_child(migrate, whole := shutil.copy(path, tmp_path / "whole.db"), None)
    after, expected = version_and_rows(whole), asyncio.run(everything(whole))
    assert (expected["s"], expected["long"]) == (RECORDS, LONG)
    for fatal in range(1, total + 1):
        with Child(migrate, copy := shutil.copy(path, tmp_path / f"{fatal}.db"), fatal) as child:
            child.wait_until_killed()
        found = version_and_rows(copy)
        assert found in (before, after)
        versions.add(found[0])
        assert asyncio.run(everything(copy)) == expected
    assert versions == {1, 2}


def test_processes_that_open_it_at_once_migrate_it_once(path):
    async def add(number):
        await write(store := SQLiteStore(path), str(number), b"more")
        await store.aclose()

    add_in_version_1(path, map(str, range(100)), LONG)
    race(add)
    found = asyncio.run(everything(path))
    assert [found[str(n)] for n in range(100)] == [[*LONG, b"more"]] * 8 + [LONG] * 92


async def test_a_process_that_has_it_open_as_version_1_can_neither_read_nor_add_records(path):
    statements = [  # as release 0.1.0 runs them
        "SELECT CAST(piece AS BLOB), more FROM records",
        "INSERT INTO records VALUES (NULL, x'31', 0)",
    ]
    with outsider(path) as old:
        for statement in statements:
            old.execute(statement).fetchall()
        await (store := SQLiteStore(path)).sessions()
        await store.aclose()
        for statement in statements:
            with pytest.raises(sqlite3.OperationalError, match="column"):
                old.execute(statement)
