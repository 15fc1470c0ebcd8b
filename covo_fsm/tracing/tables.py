"""The format of a trace database."""

from covo_fsm._support.sqlite import Format

DEFAULT_PATH = "traces.db"
UNFINISHED = "unfinished"

# Rows are written by position: see `rows.py`.
TRACES = Format(
    "trace database",
    application_id=int.from_bytes(b"cvTR"),
    version=1,
    synchronous="NORMAL",  # survives a killed process; a power cut may cost the last writes
    schema=(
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
        # The histories that runs began with, as chains: runs of one session share their start.
        "CREATE TABLE messages (hash BLOB PRIMARY KEY, previous BLOB, data TEXT)",
    ),
)
