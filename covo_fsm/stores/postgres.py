"""Sessions in a PostgreSQL database that any number of machines may share.

Every change is one statement, so a process that freezes holds no lock. Every statement is safe
to repeat, so one whose answer is lost is simply sent again.
"""

import hashlib
import os
import re
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any
from weakref import WeakValueDictionary

from covo_fsm._support.log import log
from covo_fsm.errors import SessionBusy, StoreError, UsageError
from covo_fsm.stores.postgres_pool import Connection, Link, Pool, Server
from covo_fsm.stores.worker import Worker

LEASE_SECONDS = 20.0
RENEW_SECONDS = 4.0

VERSION = 1
TABLES = """
    CREATE TABLE {schema}.format (version integer NOT NULL);
    CREATE TABLE {schema}.sessions (
        key bytea PRIMARY KEY,  -- the SHA-256 of the id, which may be too long for an index
        id bytea NOT NULL,
        start bigint NOT NULL DEFAULT 0,  -- the place of its last checkpoint
        length bigint NOT NULL DEFAULT 0,
        holder bytea, expires timestamptz  -- the lease, while a run has one
    );
    CREATE TABLE {schema}.records (
        key bytea REFERENCES {schema}.sessions ON DELETE CASCADE,
        place bigint,
        record bytea NOT NULL,
        PRIMARY KEY (key, place)
    )
"""
EXPIRY = "clock_timestamp() + make_interval(secs => %(lease)s)"
IS_FREE = "(s.holder IS NULL OR s.expires <= clock_timestamp())"
IS_MINE = "key = %(key)s AND holder = %(holder)s"
TAKE = f"""
    INSERT INTO {{schema}}.sessions AS s (key, id, holder, expires)
    VALUES (%(key)s, %(id)s, %(holder)s, {EXPIRY})
    ON CONFLICT (key) DO UPDATE SET holder = excluded.holder, expires = excluded.expires
    WHERE {IS_FREE} OR s.holder = excluded.holder
    RETURNING length
"""
# `length` is already `end` if this is a repeat of a statement that was committed.
APPEND = f"""
    WITH held AS (
        UPDATE {{schema}}.sessions
        SET length = %(end)s, start = greatest(start, %(start)s), expires = {EXPIRY}
        WHERE {IS_MINE} AND length IN (%(at)s, %(end)s)
        RETURNING key
    ), added AS (
        INSERT INTO {{schema}}.records
        SELECT key, %(at)s + number - 1, record
        FROM held, unnest(%(records)b::bytea[]) WITH ORDINALITY AS batch (record, number)
        ON CONFLICT DO NOTHING
    )
    SELECT 1 FROM held
"""
# A row that is locked must not hold up the rest. Its own append renews it.
RENEW = f"""
    UPDATE {{schema}}.sessions SET expires = {EXPIRY} WHERE key IN (
        SELECT key FROM {{schema}}.sessions
        WHERE (key, holder) IN (SELECT * FROM unnest(%(keys)b::bytea[], %(holders)b::bytea[]))
        FOR UPDATE SKIP LOCKED
    )
"""
RELEASE = f"""
    WITH unused AS (DELETE FROM {{schema}}.sessions WHERE {IS_MINE} AND length = 0)
    UPDATE {{schema}}.sessions SET holder = NULL, expires = NULL WHERE {IS_MINE} AND length > 0
"""
READ = """
    SELECT record FROM {schema}.records WHERE key = %(key)s AND place >= (
        SELECT CASE WHEN %(superseded)s THEN 0 ELSE start END
        FROM {schema}.sessions WHERE key = %(key)s
    ) ORDER BY place
"""
DELETE = f"DELETE FROM {{schema}}.sessions AS s WHERE key = %(key)s AND {IS_FREE} RETURNING 1"
EXISTS = "SELECT 1 FROM {schema}.sessions WHERE key = %(key)s"
LIST = "SELECT id FROM {schema}.sessions WHERE length > 0"


def _encoded(session_id: str) -> bytes:
    return session_id.encode(errors="surrogatepass")


def _key(session_id: str) -> bytes:
    return hashlib.sha256(_encoded(session_id)).digest()


def _busy(session_id: str) -> SessionBusy:
    return SessionBusy(f"session {session_id!r} has a run in progress")


class PostgresStore:
    """A durable store for many replicas. `conninfo` is a URL or any other libpq connection string.

    Its tables are made in `schema` at first use. It opens up to `pool_size` connections, and one
    more to renew leases, however many sessions it holds.
    """

    def __init__(self, conninfo: str, *, schema: str = "covo_fsm", pool_size: int = 8) -> None:
        if not (isinstance(schema, str) and re.fullmatch(r"[a-z_][a-z0-9_]{0,62}", schema)):
            raise UsageError(f"schema is up to 63 of a-z, 0-9 and _, not {schema!r:.80}")
        if not isinstance(pool_size, int) or not 1 <= pool_size <= 1000:
            raise UsageError(f"pool_size is an integer from 1 to 1000, not {pool_size!r:.80}")
        self.schema = schema
        self._quoted = f'"{schema}"'
        self._pool_size = pool_size
        self._server = Server(conninfo, self._require_tables)
        self._begin_in_this_process()

    def __repr__(self) -> str:
        return f"PostgresStore({self._server.name!r}, schema={self.schema!r})"

    def _begin_in_this_process(self) -> None:
        self._held: WeakValueDictionary[bytes, _PostgresJournal] = WeakValueDictionary()
        self._lease_link = Link(self._server)  # its own, so that no queue of writes delays it
        self._lease_worker = Worker(self._renew_leases, RENEW_SECONDS)
        self._own_pool = Pool(self._server, self._pool_size)

    @property
    def _pool(self) -> Pool:
        if self._own_pool.pid != os.getpid():  # connections and sessions stay with the parent
            self._begin_in_this_process()
        return self._own_pool

    async def open(self, session_id: str) -> "_PostgresJournal":
        """Hold a session."""
        journal = _PostgresJournal(self, session_id)
        try:
            await self._pool.call(journal.take)
        except SessionBusy:
            raise
        except BaseException:  # the lease may be taken even so
            journal.has_failed = True
            await journal.close()
            raise
        return journal

    async def read(self, session_id: str, *, superseded: bool = False) -> Sequence[bytes]:
        """A session's records."""
        return await self._pool.call(
            partial(self._column, query=READ, key=_key(session_id), superseded=superseded)
        )

    async def delete(self, session_id: str) -> None:
        """Erase a session."""

        def delete(db: Connection) -> None:
            key = _key(session_id)
            if not self._column(db, DELETE, key=key) and self._column(db, EXISTS, key=key):
                raise _busy(session_id)

        await self._pool.call(delete)

    async def sessions(self) -> list[str]:
        """The ids of all sessions."""

        def sessions(db: Connection) -> list[str]:
            return sorted(id.decode(errors="surrogatepass") for id in self._column(db, LIST))

        return await self._pool.call(sessions)

    async def aclose(self) -> None:
        """Close the connections. They are opened again if the store is used again."""

        def close() -> None:
            self._lease_link.close()
            self._lease_worker.tick_now()

        await self._pool.aclose()
        await self._lease_worker.finish(close)

    def _column(self, db: Connection, query: str, **values: Any) -> list[Any]:
        """Run a statement, and give the first column of what it returns."""
        cursor = db.execute(query.format(schema=self._quoted), values, binary=True)
        return [] if cursor.rownumber is None else [row[0] for row in cursor.fetchall()]

    def _require_tables(self, db: Connection) -> None:
        made = "SELECT 1 FROM pg_tables WHERE schemaname = %(name)s AND tablename = 'format'"
        if not self._column(db, made, name=self.schema):
            with db.transaction():
                db.execute("SELECT pg_advisory_xact_lock(%s)", [int.from_bytes(b"CoSe")])
                if not self._column(db, made, name=self.schema):
                    self._make_tables(db)
        if (found := self._column(db, "SELECT version FROM {schema}.format")) != [VERSION]:
            raise StoreError(
                f"{self!r} has format {', '.join(map(str, found)) or 'none'}, and this release "
                f"reads {VERSION}; upgrade covo-fsm to use it"
            )

    def _make_tables(self, db: Connection) -> None:
        # IF NOT EXISTS would ask for the right to create schemas even of a role that was given one.
        if not db.execute("SELECT 1 FROM pg_namespace WHERE nspname = %s", [self.schema]).rowcount:
            db.execute(f"CREATE SCHEMA {self._quoted}")
        db.execute(TABLES.format(schema=self._quoted))
        self._column(db, "INSERT INTO {schema}.format VALUES (%(version)s)", version=VERSION)

    def _renew_leases(self) -> bool:
        """Returns whether there are any."""
        journals = [journal for ref in self._held.valuerefs() if (journal := ref())]
        if not journals:
            self._lease_link.close()
            return False
        keys, holders = [j.key for j in journals], [j.holder for j in journals]
        renew = partial(self._column, query=RENEW, keys=keys, holders=holders, lease=LEASE_SECONDS)
        try:
            self._lease_link.run(renew, monotonic() + RENEW_SECONDS, threading.Event())
        except StoreError as error:  # a run that loses its lease learns so as it writes
            log.warning("could not renew session leases: %s", error)
        return True


class _PostgresJournal:
    def __init__(self, store: PostgresStore, session_id: str) -> None:
        self.store = store
        self.session_id = session_id
        self.key = _key(session_id)
        self.holder = os.urandom(16)
        self.records: Sequence[bytes] = ()
        self.has_failed = False
        self._pid = os.getpid()
        self._length = 0
        self._is_closed = False
        self._lock = threading.Lock()  # its statements may be on different threads

    def _column(self, db: Connection, query: str, **values: Any) -> list[Any]:
        lease = {"key": self.key, "holder": self.holder, "lease": LEASE_SECONDS}
        return self.store._column(db, query, **lease, **values)

    def take(self, db: Connection) -> None:
        with self._lock:
            if self._is_closed:
                return
            if not (taken := self._column(db, TAKE, id=_encoded(self.session_id))):
                raise _busy(self.session_id)
            self.store._held[self.holder] = self
            self.store._lease_worker.submit(lambda: None)  # which starts it
            (self._length,) = taken
            if self._length:  # a statement of its own sees the last holder's last write
                self.records = self._column(db, READ, superseded=False)

    async def append(self, records: Sequence[bytes], *, checkpoint: bool = False) -> None:
        if self._is_closed or self._pid != os.getpid():
            raise self._lost()
        # That write may have been committed, and this one would then pass for a repeat of it.
        if self.has_failed:
            raise StoreError(f"an earlier write to session {self.session_id!r} failed")
        try:
            await self.store._pool.finish(partial(self._append, list(records), checkpoint))
        except BaseException:
            self.has_failed = True
            raise

    def _append(self, records: list[bytes], checkpoint: bool, db: Connection) -> None:
        with self._lock:
            at, end = self._length, self._length + len(records)
            start = at if checkpoint and records else 0
            if not self._column(db, APPEND, at=at, end=end, start=start, records=records):
                raise self._lost()
            self._length = end

    def _lost(self) -> StoreError:
        return StoreError(f"session {self.session_id!r} is no longer held by this run")

    async def close(self) -> None:
        if self._is_closed or self._pid != os.getpid():
            return
        self._is_closed = True
        # If this fails, the lease runs out by itself; the run's own outcome matters more.
        with suppress(StoreError):
            await self.store._pool.finish(self._release, patient=not self.has_failed)
        self.store._held.pop(self.holder, None)

    def _release(self, db: Connection) -> None:
        with self._lock:
            self._column(db, RELEASE)
