"""The tables of a `SQLiteStore`, and the migration of those that earlier releases made."""

import sqlite3
from collections.abc import Iterable, Iterator

from covo_fsm._support.sqlite import Format

# A record's key is its session's number times SPAN, plus its place within the session.
# So a session is one range of keys, and a commit touches no index.
SPAN = 2**32
SESSIONS = """CREATE TABLE sessions (
    id BLOB PRIMARY KEY,
    start INTEGER,  -- the key of its last checkpoint; NULL until it has records
    holder TEXT, host TEXT, pid INTEGER, expires REAL  -- the lease, while a run has one
) WITHOUT ROWID"""
RECORDS = "CREATE TABLE records (key INTEGER PRIMARY KEY, record BLOB NOT NULL)"


def keys_around(key: int) -> tuple[int, int]:
    """The first and last key of the session that has this one."""
    first = key - key % SPAN
    return first, first + SPAN - 1


def _join_pieces(db: sqlite3.Connection) -> None:
    """Version 1 cut a record into rows of (`key`, `piece`, `more`).

    A process that still has the file open as version 1 finds those columns gone, so its reads and
    writes of records fail.
    """
    db.execute("ALTER TABLE records RENAME TO pieces")
    db.execute(RECORDS)
    query = "SELECT key, CAST(piece AS BLOB), more FROM pieces WHERE key BETWEEN ? AND ? ORDER BY 1"
    starts = dict(db.execute("SELECT start, id FROM sessions"))
    # A session at a time, so that the next one can use the pages that this one frees.
    while (key := db.execute("SELECT min(key) FROM pieces").fetchone()[0]) is not None:
        keys = keys_around(key)
        for new_key, (old_key, record) in enumerate(_joined(db.execute(query, keys)), key):
            db.execute("INSERT INTO records VALUES (?, ?)", [new_key, record])
            if old_key in starts:
                db.execute("UPDATE sessions SET start = ? WHERE id = ?", [new_key, starts[old_key]])
        db.execute("DELETE FROM pieces WHERE key BETWEEN ? AND ?", keys)
    db.execute("DROP TABLE pieces")


def _joined(rows: Iterable[tuple[int, bytes, bool]]) -> Iterator[tuple[int, bytes]]:
    """Each record with the key of its first piece, which `sessions.start` may name."""
    pieces: dict[int, bytes] = {}
    for key, piece, more in rows:
        pieces[key] = piece
        if not more:
            yield min(pieces), b"".join(pieces.values())
            pieces.clear()


FORMAT = Format(
    "session store",
    application_id=int.from_bytes(b"CoSe"),
    version=2,
    schema=(SESSIONS, RECORDS),
    migrations=(_join_pieces,),
)
