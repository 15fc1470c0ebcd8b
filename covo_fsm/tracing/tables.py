"""The format of a trace database."""

import sqlite3
from itertools import chain
from typing import Any

from covo_fsm._support.sqlite import Format

DEFAULT_PATH = "traces.db"
UNFINISHED = "unfinished"
ROWS_A_STATEMENT = 500

Row = list[Any]

# Rows are written by position: see `rows.py`.
VERSION_1 = (
    """CREATE TABLE runs (
        run_id TEXT PRIMARY KEY, session_id TEXT, parent_run_id TEXT, entry TEXT,
        prompt TEXT, status TEXT, error TEXT, started REAL, duration REAL, turns INTEGER,
        input_tokens INTEGER, output_tokens INTEGER, history BLOB
    ) WITHOUT ROWID""",
    "CREATE INDEX runs_by_time ON runs (started)",
    "CREATE INDEX runs_by_session ON runs (session_id, started) WHERE session_id IS NOT NULL",
    "CREATE INDEX runs_by_status ON runs (status, started) WHERE status != 'completed'",
    """CREATE TABLE model_calls (
        run_id TEXT, seq INTEGER, turn INTEGER, model TEXT, status TEXT, error TEXT,
        started REAL, duration REAL, attempt INTEGER, first_token REAL,
        input_tokens INTEGER, output_tokens INTEGER, cached_tokens INTEGER,
        cache_write_tokens INTEGER, reasoning_tokens INTEGER,
        PRIMARY KEY (run_id, seq)
    ) WITHOUT ROWID""",
    """CREATE TABLE tool_calls (
        run_id TEXT, seq INTEGER, turn INTEGER, name TEXT, status TEXT, error TEXT,
        started REAL, duration REAL, call_id TEXT,
        PRIMARY KEY (run_id, seq)
    ) WITHOUT ROWID""",
    # A row for each event would cost more than the run that emits it.
    "CREATE TABLE batches (run_id TEXT, seq INTEGER, events TEXT, PRIMARY KEY (run_id, seq))",
    """CREATE VIEW events AS
        SELECT run_id, seq + key AS seq, json_extract(value, '$.type') AS type,
            json_extract(value, '$.timestamp') AS timestamp, value AS data
        FROM batches, json_each(batches.events)""",
    # The histories that runs of version 1 began with, as chains that end at `runs.history`.
    "CREATE TABLE messages (hash BLOB PRIMARY KEY, previous BLOB, data TEXT)",
)
# See `pieces.py`. Nothing is rewritten, so a large file is upgraded at once.
VERSION_2 = (
    "CREATE TABLE pieces (hash TEXT PRIMARY KEY, parts TEXT, data BLOB)",
    "CREATE TABLE uses (owner TEXT, hash TEXT, PRIMARY KEY (owner, hash)) WITHOUT ROWID",
    "CREATE INDEX uses_by_hash ON uses (hash)",
    "ALTER TABLE batches ADD COLUMN pieces TEXT",
    "ALTER TABLE runs ADD COLUMN owner TEXT",
    "CREATE INDEX runs_by_owner ON runs (owner) WHERE owner IS NOT NULL",
    "CREATE INDEX runs_by_parent ON runs (parent_run_id) WHERE parent_run_id IS NOT NULL",
)


def _add_pieces(connection: sqlite3.Connection) -> None:
    for statement in VERSION_2:
        connection.execute(statement)


TRACES = Format(
    "trace database",
    application_id=int.from_bytes(b"cvTR"),
    version=2,
    synchronous="NORMAL",  # survives a killed process; a power cut may cost the last writes
    schema=VERSION_1 + VERSION_2,
    migrations=(_add_pieces,),
)


def insert(connection: sqlite3.Connection, table: str, rows: list[Row], clash: str) -> None:
    """Add rows. `clash` is "IGNORE" or "REPLACE"."""
    # Not `executemany`: after each row it would wait to get the GIL back from a busy event loop.
    for start in range(0, len(rows), ROWS_A_STATEMENT):
        some = rows[start : start + ROWS_A_STATEMENT]
        places = ",".join([f"({','.join('?' * len(some[0]))})"] * len(some))
        connection.execute(
            f"INSERT OR {clash} INTO {table} VALUES {places}", list(chain.from_iterable(some))
        )
