"""The tables of a `PostgresStore`, and the statements that it runs on them.

Every change is one statement, so a process that freezes holds no lock. Every statement is safe
to repeat, so one whose answer is lost is simply sent again.
"""

from covo_fsm.errors import StoreError
from covo_fsm.stores.postgres_connection import Connection

VERSION = 1
ARE_MADE = """
    SELECT 1 FROM pg_tables WHERE schemaname = btrim('$schema', '"') AND tablename = 'format'
"""
MAKE = f"""DO $$ BEGIN
    PERFORM pg_advisory_xact_lock({int.from_bytes(b"CoSe")});
    IF EXISTS ({ARE_MADE}) THEN RETURN; END IF;
    -- IF NOT EXISTS would ask for the right to create schemas even of a role that was given one.
    IF to_regnamespace('$schema') IS NULL THEN CREATE SCHEMA $schema; END IF;
    CREATE TABLE $schema.format (version integer NOT NULL);
    INSERT INTO $schema.format VALUES ({VERSION});
    CREATE TABLE $schema.sessions (
        key bytea PRIMARY KEY,  -- the SHA-256 of the id, which may be too long for an index
        id bytea NOT NULL,
        start bigint NOT NULL DEFAULT 0,  -- the place of its last checkpoint
        length bigint NOT NULL DEFAULT 0,
        holder bytea, expires timestamptz  -- the lease, while a run has one
    );
    CREATE TABLE $schema.records (
        key bytea REFERENCES $schema.sessions ON DELETE CASCADE,
        place bigint,
        record bytea NOT NULL,
        PRIMARY KEY (key, place)
    );
END $$"""

EXPIRY = "clock_timestamp() + make_interval(secs => $lease)"
IS_FREE = "(s.holder IS NULL OR s.expires <= clock_timestamp())"
IS_MINE = "key = $key AND holder = $holder"
TAKE = f"""
    INSERT INTO $schema.sessions AS s (key, id, holder, expires)
    VALUES ($key, $id, $holder, {EXPIRY})
    ON CONFLICT (key) DO UPDATE SET holder = excluded.holder, expires = excluded.expires
    WHERE {IS_FREE} OR s.holder = excluded.holder
    RETURNING length
"""
# `length` is already `end` if this is a repeat of a statement that was committed.
APPEND = f"""
    WITH held AS (
        UPDATE $schema.sessions
        SET length = $end, start = greatest(start, $start), expires = {EXPIRY}
        WHERE {IS_MINE} AND length IN ($at, $end)
        RETURNING key
    ), added AS (
        INSERT INTO $schema.records
        SELECT key, $at + number - 1, record
        FROM held, unnest($records::bytea[]) WITH ORDINALITY AS batch (record, number)
        ON CONFLICT DO NOTHING
    )
    SELECT 1 FROM held
"""
# A row that is locked must not hold up the rest. Its own append renews it.
RENEW = f"""
    UPDATE $schema.sessions SET expires = {EXPIRY} WHERE key IN (
        SELECT key FROM $schema.sessions
        WHERE (key, holder) IN (SELECT * FROM unnest($keys::bytea[], $holders::bytea[]))
        FOR UPDATE SKIP LOCKED
    )
"""
RELEASE = f"""
    WITH unused AS (DELETE FROM $schema.sessions WHERE {IS_MINE} AND length = 0)
    UPDATE $schema.sessions SET holder = NULL, expires = NULL WHERE {IS_MINE} AND length > 0
"""
READ = """
    SELECT record FROM $schema.records WHERE key = $key AND place >= $skip + (
        SELECT CASE WHEN $superseded THEN 0 ELSE start END
        FROM $schema.sessions WHERE key = $key
    ) ORDER BY place
"""
DELETE = f"DELETE FROM $schema.sessions AS s WHERE key = $key AND {IS_FREE} RETURNING 1"
EXISTS = "SELECT 1 FROM $schema.sessions WHERE key = $key"
LIST = "SELECT id FROM $schema.sessions WHERE length > 0"


def require_tables(db: Connection) -> None:
    """Make the tables if they are missing. Raises `StoreError` if they have another format."""
    if not db.run(ARE_MADE):
        db.run(MAKE)
    if (found := db.run("SELECT version FROM $schema.format")) != [VERSION]:
        raise StoreError(
            f"the schema {db.schema} has format {', '.join(map(str, found)) or 'none'}, and this "
            f"release reads {VERSION}; upgrade covo-fsm to use it"
        )
