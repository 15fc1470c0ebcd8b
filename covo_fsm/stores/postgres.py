"""Sessions in a PostgreSQL database that any number of machines may share."""

import asyncio
import hashlib
import os
import re
import threading
import warnings
import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any

from covo_fsm._support.callbacks import Source
from covo_fsm._support.log import log
from covo_fsm._support.process import PerProcess
from covo_fsm._support.worker import Worker
from covo_fsm.errors import SessionBusy, StoreError, UsageError
from covo_fsm.stores import postgres_tables as sql
from covo_fsm.stores.postgres_connection import Connection, Server
from covo_fsm.stores.postgres_pool import Link, Pool

LEASE_SECONDS = 20.0
RENEW_SECONDS = 4.0


def _encoded(session_id: str) -> bytes:
    return session_id.encode(errors="surrogatepass")


def _key(session_id: str) -> bytes:
    return hashlib.sha256(_encoded(session_id)).digest()


def _busy(session_id: str) -> SessionBusy:
    return SessionBusy(f"session {session_id!r} has a run in progress")


class PostgresStore:
    """A durable store for many replicas.

    `conninfo` is a URL or any other libpq connection string; or a function, sync or async, that is
    asked for one before each new connection. The tables are made in `schema` at first use. It opens
    up to `pool_size` connections, and one more to renew leases, however many sessions it holds.
    """

    def __init__(
        self, conninfo: Source[str], *, schema: str = "covo_fsm", pool_size: int = 8
    ) -> None:
        if not (isinstance(schema, str) and re.fullmatch(r"[a-z_][a-z0-9_]{0,62}", schema)):
            raise UsageError(f"schema is up to 63 of a-z, 0-9 and _, not {schema!r:.80}")
        if not isinstance(pool_size, int) or not 1 <= pool_size <= 1000:
            raise UsageError(f"pool_size is an integer from 1 to 1000, not {pool_size!r:.80}")
        self.schema = schema
        self._server = Server(conninfo, schema)
        # Their threads must not refer to the store, or it could never be collected.
        self._pool = PerProcess(partial(Pool, self._server, pool_size))
        self._leases = PerProcess(partial(_Leases, self._server))
        weakref.finalize(self, _close_dropped, self._pool, self._leases).atexit = False

    def __repr__(self) -> str:
        return f"PostgresStore({self._server.name!r}, schema={self.schema!r})"

    async def open(self, session_id: str, *, skip: int = 0) -> "_PostgresJournal":
        """Hold a session."""
        journal = _PostgresJournal(self, session_id)
        try:
            await self._pool.value.call(partial(journal.take, skip))
        except SessionBusy:
            raise
        except BaseException:  # the lease may be taken even so
            journal.has_failed = True
            await journal.close()
            raise
        return journal

    async def read(
        self, session_id: str, *, superseded: bool = False, skip: int = 0
    ) -> Sequence[bytes]:
        """A session's records."""
        return await self._pool.value.call(
            lambda db: db.run(sql.READ, key=_key(session_id), superseded=superseded, skip=skip)
        )

    async def delete(self, session_id: str) -> None:
        """Erase a session."""

        def delete(db: Connection) -> None:
            key = _key(session_id)
            if not db.run(sql.DELETE, key=key) and db.run(sql.EXISTS, key=key):
                raise _busy(session_id)

        await self._pool.value.call(delete)

    async def sessions(self) -> list[str]:
        """The ids of all sessions."""

        def sessions(db: Connection) -> list[str]:
            return sorted(id.decode(errors="surrogatepass") for id in db.run(sql.LIST))

        return await self._pool.value.call(sessions)

    async def aclose(self) -> None:
        """Close the connections. They are opened again if the store is used again."""
        await self._pool.value.aclose()
        await self._leases.value.aclose()


def _close_dropped(pool: PerProcess[Pool], leases: "PerProcess[_Leases]") -> None:
    was_open = pool.value.is_open
    pool.value.close_soon()
    leases.value.worker.tick_now()
    if was_open:
        advice = "close it, or its agent, with aclose()"
        warnings.warn(f"a PostgresStore was dropped unclosed: {advice}", ResourceWarning, 1)


class _Leases:
    """Renews a process's leases, on a connection that no queue of writes can delay."""

    def __init__(self, server: Server) -> None:
        self._link = Link(server)
        self.journals = weakref.WeakValueDictionary[bytes, _PostgresJournal]()
        self.worker = Worker(self._renew, RENEW_SECONDS)

    def keep(self, journal: "_PostgresJournal") -> None:
        self.journals[journal.holder] = journal
        self.worker.submit(lambda: None)  # which starts it

    async def aclose(self) -> None:
        await self.worker.finish(self._link.close)
        self.worker.tick_now()

    def _renew(self) -> bool:
        """Returns whether there are any."""
        journals = [journal for ref in self.journals.valuerefs() if (journal := ref())]
        if not journals:
            self._link.close()
            return False

        def renew(db: Connection) -> None:
            keys, holders = [j.key for j in journals], [j.holder for j in journals]
            db.run(sql.RENEW, keys=keys, holders=holders, lease=LEASE_SECONDS)

        try:
            self._link.run(renew, journals[-1].loop, monotonic() + RENEW_SECONDS, threading.Event())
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
        self.loop = asyncio.get_running_loop()
        self._leases = store._leases.value
        self._length = 0
        self._is_closed = False
        self._lock = threading.Lock()  # its statements may be on different threads

    @property
    def _is_over(self) -> bool:
        """After a fork, the session stays with the parent."""
        return self._is_closed or self._leases is not self.store._leases.value

    def _run(self, db: Connection, statement: str, **values: Any) -> list[Any]:
        return db.run(statement, key=self.key, holder=self.holder, lease=LEASE_SECONDS, **values)

    def take(self, skip: int, db: Connection) -> None:
        with self._lock:
            if self._is_closed:
                return
            if not (taken := self._run(db, sql.TAKE, id=_encoded(self.session_id))):
                raise _busy(self.session_id)
            self._leases.keep(self)
            (self._length,) = taken
            if self._length:  # a statement of its own sees the last holder's last write
                self.records = self._run(db, sql.READ, superseded=False, skip=skip)

    async def append(self, records: Sequence[bytes], *, checkpoint: bool = False) -> None:
        if self._is_over:
            raise self._lost()
        # That write may have been committed, and this one would then pass for a repeat of it.
        if self.has_failed:
            raise StoreError(f"an earlier write to session {self.session_id!r} failed")
        try:
            await self.store._pool.value.finish(partial(self._append, list(records), checkpoint))
        except BaseException:
            self.has_failed = True
            raise

    def _append(self, records: list[bytes], checkpoint: bool, db: Connection) -> None:
        with self._lock:
            at, end = self._length, self._length + len(records)
            start = at if checkpoint and records else 0
            if not self._run(db, sql.APPEND, at=at, end=end, start=start, records=records):
                raise self._lost()
            self._length = end

    def _lost(self) -> StoreError:
        return StoreError(f"session {self.session_id!r} is no longer held by this run")

    async def close(self) -> None:
        if self._is_over:
            return
        self._is_closed = True
        # If this fails, the lease runs out by itself; the run's own outcome matters more.
        with suppress(StoreError):
            await self.store._pool.value.finish(self._release, patient=not self.has_failed)
        self._leases.journals.pop(self.holder, None)

    def _release(self, db: Connection) -> None:
        with self._lock:
            self._run(db, sql.RELEASE)
