"""Files and disks that cannot be used give a clear error, and are left as they were."""

import asyncio
import os
import re
import resource
import signal
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from covo_fsm import StoreError, UsageError
from covo_fsm.stores import SQLiteStore
from tests.durable.processes import Child, die, in_child
from tests.durable.support import Ledger, WatchedStore, results, shop

NOBODY = 65534


@pytest.fixture
def path(tmp_path):
    (tmp_path / "store").mkdir()
    return tmp_path / "store" / "agent.db"


@pytest.fixture
def ledger(tmp_path):
    return Ledger(tmp_path / "ledger")


def converse(path, ledger, session="s"):
    with shop(SQLiteStore(path), ledger, "send:a") as agent:
        return agent.run_sync("Go.", session_id=session).output


def contents(path):
    """All the files beside it, but for the shared memory, which holds no data."""
    files = (file for file in path.parent.iterdir() if not file.name.endswith("-shm"))
    return {file.name: file.read_bytes() for file in files}


def execute(path, script, then=lambda: None):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)
        then()


def killed_after(path, script):
    with Child(execute, path, script, die) as child:
        child.wait_until_killed()


def ours(path):
    converse(path, Ledger(path.parent.parent / "earlier"))
    return path


FOREIGN, WAL = "CREATE TABLE t (x); INSERT INTO t VALUES (1)", "PRAGMA journal_mode = WAL;"
NEWER = "PRAGMA user_version = 3"
UNUSABLE = {
    "text": (lambda p: p.write_text("Dear diary\n" * 100), "not a database"),
    "one byte": (lambda p: p.write_text("\n"), "not a covo-fsm session store"),
    "foreign": (lambda p: execute(p, FOREIGN), "not a covo-fsm session store"),
    "foreign, WAL": (lambda p: execute(p, WAL + FOREIGN), "not a covo-fsm session store"),
    "foreign, with a log": (lambda p: killed_after(p, WAL + FOREIGN), "not a covo-fsm"),
    "newer": (lambda p: execute(ours(p), NEWER), "format 3.*upgrade"),
    "newer, with a log": (lambda p: killed_after(ours(p), NEWER), "format 3.*upgrade"),
    "cut short": (lambda p: os.truncate(ours(p), 9000), "malformed"),
    "overwritten": (
        lambda p: p.write_bytes(ours(p).read_bytes()[:-8192] + b"\xff" * 8192),
        "malformed",
    ),
}


@pytest.mark.parametrize(("make", "cause"), UNUSABLE.values(), ids=UNUSABLE)
def test_an_unusable_file_is_refused_and_left_as_it_was(path, ledger, make, cause):
    make(path)
    path.chmod(0o640)
    before = contents(path)
    with shop(SQLiteStore(path), ledger, "send:a") as agent:

        def run(session):
            agent.run_sync("Go.", session_id=session)

        for action in run, agent.resume_sync, agent.history_sync, agent.delete_session_sync:
            with pytest.raises(StoreError, match=cause) as caught:
                action("s")
            assert str(path) in str(caught.value)
    assert contents(path) == before
    assert path.stat().st_mode & 0o777 == 0o640
    assert ledger.ran == []


@pytest.mark.parametrize(
    ("locked", "exists", "cause"),
    [("folder", False, "denied"), ("folder", True, "read-?only"), ("file", True, "read-?only")],
)
def test_what_is_read_only_is_refused_and_works_once_it_is_writable(ledger, locked, exists, cause):
    def work():
        if os.getuid() == 0:  # who may write anywhere
            os.setgid(NOBODY)
            os.setuid(NOBODY)
        with tempfile.TemporaryDirectory() as folder:
            own, path = Ledger(Path(folder, "ledger")), Path(folder, "store", "agent.db")
            path.parent.mkdir()
            if exists:
                ours(path)
            target, before = path if locked == "file" else path.parent, contents(path)
            target.chmod(0o500)
            try:
                converse(path, own, "new")
            except StoreError as error:
                refusal = str(error), contents(path) == before, own.ran
            target.chmod(0o700)
            return *refusal, converse(path, own, "new")

    converse(ledger.path.with_name("warm.db"), ledger)  # imports what the child may not read
    message, *rest = in_child(work)
    assert re.search(cause, message)
    assert rest == [True, [], "done"]


def fill_the_disk(room=0):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))


@pytest.mark.parametrize("exists", [False, True])
def test_a_disk_that_is_full_from_the_start_changes_nothing(path, ledger, exists):
    before = ours(path).read_bytes() if exists else b""

    def work():
        fill_the_disk()
        converse(path, ledger, "new")

    with pytest.raises(StoreError, match="disk"):
        in_child(work)
    assert path.read_bytes() == before
    assert converse(path, ledger, "new") == "done"


@pytest.mark.parametrize(("written", "ran"), [(0, []), (1, []), (2, ["a"]), (3, ["a"])])
def test_a_disk_that_fills_during_a_run_keeps_what_was_committed(path, ledger, written, ran):
    """The writes are the prompt, the reply, the result and the answer."""
    writes = []

    def before(records):
        if records and len(writes) == written:
            fill_the_disk(room=1000)  # enough for the ledger, and for no page
        writes.extend(records)

    doomed = shop(WatchedStore(SQLiteStore(path), before), ledger, "send:a")
    with pytest.raises(StoreError, match="disk"):
        in_child(lambda: doomed.run("Go.", session_id="s"))
    assert ledger.ran == ran
    with shop(SQLiteStore(path), ledger, "send:a") as agent:
        assert len(agent.history_sync("s")) == written
        told = results(agent.run_sync("Go on.", session_id="s").messages)["a"].text
    assert ("outcome unknown" in told) == (written == 2)
    assert ledger.ran == ["a"]


@pytest.mark.parametrize("name", ["", ":memory:"])
def test_a_path_that_names_no_file_is_refused(name):
    with pytest.raises(UsageError, match="path of a file"):
        SQLiteStore(name)


def test_a_missing_folder_is_named_and_not_made(path):
    with pytest.raises(StoreError, match=r"missing.*No such file"):
        asyncio.run(SQLiteStore(path.parent / "missing" / "agent.db").sessions())
    assert contents(path) == {}
