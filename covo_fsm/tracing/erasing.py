"""Taking runs out of a trace database, with all that only they have used."""

import sqlite3
from collections.abc import Collection, Sequence

from covo_fsm._support.json import dumps, well_formed
from covo_fsm._support.sqlite import Database
from covo_fsm.tracing.masking import alias
from covo_fsm.tracing.pieces import sweep

LISTED = "run_id IN (SELECT value FROM json_each(?))"
VERSION_1 = "version 1"  # stands for the owner of the `messages` table

_DROP_UNUSED_MESSAGES = """WITH RECURSIVE used(hash) AS (
    SELECT history FROM runs WHERE history IS NOT NULL
    UNION SELECT previous FROM messages JOIN used USING (hash) WHERE previous IS NOT NULL
) DELETE FROM messages WHERE hash NOT IN used"""


def family(connection: sqlite3.Connection, test: str, values: Sequence[object]) -> list[str]:
    """The runs that pass an SQL test, and all that began within them; the oldest first."""
    query = f"""WITH RECURSIVE family(run_id, started) AS (
        SELECT run_id, started FROM runs WHERE {test}
        UNION SELECT runs.run_id, runs.started
            FROM family JOIN runs ON parent_run_id = family.run_id
    ) SELECT run_id FROM family ORDER BY started"""
    return [run_id for (run_id,) in connection.execute(query, values)]


def runs_of_session(connection: sqlite3.Connection, session_id: str) -> list[str]:
    """A session's runs, and its sub-agents', also where only those were traced."""
    names = well_formed(session_id), alias(session_id)
    return family(connection, "session_id IN (?, ?) OR owner = ?", (*names, names[1]))


def drop_runs(connection: sqlite3.Connection, run_ids: Sequence[str]) -> set[str | None]:
    """Delete runs, and return the owners for `drop_unused`."""
    ids = [dumps(run_ids).decode()]
    query = f"SELECT iif(history IS NULL, owner, '{VERSION_1}') FROM runs WHERE {LISTED}"
    owners = {owner for (owner,) in connection.execute(query, ids)}
    for table in ("batches", "model_calls", "tool_calls", "runs"):
        connection.execute(f"DELETE FROM {table} WHERE {LISTED}", ids)
    return owners


def drop_unused(connection: sqlite3.Connection, owners: Collection[str | None]) -> None:
    """Delete the pieces that these owners' deleted runs were the last to use."""
    for owner in owners:
        if owner == VERSION_1:
            connection.execute(_DROP_UNUSED_MESSAGES)
        else:
            sweep(connection, owner)


def erase_session(database: Database, session_id: str) -> int:
    """Erase a session in one step, and return the number of its runs. Copies may remain."""
    with database.transaction() as connection:
        run_ids = runs_of_session(connection, session_id)
        drop_unused(connection, drop_runs(connection, run_ids))
    return len(run_ids)
