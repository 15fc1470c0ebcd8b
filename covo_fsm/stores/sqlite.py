"""Sessions in a SQLite file that the processes of one machine may share."""

import os
import platform
import sqlite3
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from os import PathLike
from weakref import WeakValueDictionary

from covo_fsm._support.log import log
from covo_fsm._support.process import PerProcess
from covo_fsm._support.sqlite import Database
from covo_fsm._support.worker import Worker
from covo_fsm.errors import SessionBusy, StoreError
from covo_fsm.stores.sqlite_format import FORMAT, SPAN, keys_around

LEASE_SECONDS = 20.0
RENEW_SECONDS = 4.0

# The journals that are open, by holder. After a fork, their sessions stay with the parent.
_held = PerProcess(WeakValueDictionary[str, "_SQLiteJournal"])


def _host() -> str:
    """The space in which this process's id means something."""
    with suppress(OSError):
        return f"{platform.node()}:{os.stat('/proc/self/ns/pid').st_ino}"
    return platform.node()


def _is_held(holder: str | None, host: str, pid: int, expires: float) -> bool:
    if holder is None:
        return False
    if host == _host() and pid == os.getpid():
        return holder in _held.value
    if host == _host() and os.name == "posix":  # then a death need not be waited out
        try:
            os.kill(pid, 0)
        except ProcessLookupError:
            return False
        except PermissionError:
            pass
    return expires > time.time()


def _key(session_id: str) -> bytes:
    return session_id.encode(errors="surrogatepass")


class SQLiteStore:
    """A durable store in the file at `path`, made at first use. Its I/O has its own thread."""

    def __init__(self, path: str | PathLike[str]) -> None:
        self._database = Database(path, FORMAT)
        self._worker = Worker(self._tick, RENEW_SECONDS)
        self._log_is_clean = True  # of the sessions that were deleted
        self.path = self._database.path

    async def open(self, session_id: str, *, skip: int = 0) -> "_SQLiteJournal":
        """Hold a session."""
        journal = _SQLiteJournal(self, session_id)
        try:
            await self._worker.call(partial(journal.take, skip))
        except BaseException as error:
            if not isinstance(error, Exception):  # cancelled, and the lease may be taken even so
                await journal.close()
            raise
        return journal

    async def read(
        self, session_id: str, *, superseded: bool = False, skip: int = 0
    ) -> Sequence[bytes]:
        """A session's records."""

        def read() -> list[bytes]:
            with self._database.transaction(write=False) as db:
                query = "SELECT start FROM sessions WHERE id = ?"
                (start,) = db.execute(query, [_key(session_id)]).fetchone() or [None]
                return _records(db, keys_around(start)[0] if start and superseded else start, skip)

        return await self._worker.call(read)

    async def delete(self, session_id: str) -> None:
        """Erase a session."""

        def delete() -> None:
            with self._database.transaction() as db:
                if start := _start_if_free(db, session_id):
                    db.execute("DELETE FROM records WHERE key BETWEEN ? AND ?", keys_around(start))
                db.execute("DELETE FROM sessions WHERE id = ?", [_key(session_id)])
            self._log_is_clean = self._database.empty_log()

        await self._worker.call(delete)

    async def sessions(self) -> list[str]:
        """The ids of all sessions."""

        def sessions() -> list[str]:
            with self._database.transaction(write=False) as db:
                rows = db.execute("SELECT id FROM sessions WHERE start IS NOT NULL")
                return sorted(id.decode(errors="surrogatepass") for (id,) in rows)

        return await self._worker.call(sessions)

    async def aclose(self) -> None:
        """Close the file. It is opened again if the store is used again."""
        await self._worker.finish(self._database.close)
        self._worker.tick_now()

    def _tick(self) -> bool:
        """Returns whether the thread is still needed."""
        self._log_is_clean = self._log_is_clean or self._database.empty_log(wait=False)
        return self._renew_leases() or not self._log_is_clean

    def _renew_leases(self) -> bool:
        """Returns whether there are any."""
        journals = [ref() for ref in _held.value.valuerefs()]
        mine = [j for j in journals if j and j.store is self]
        if mine:
            try:
                with self._database.transaction() as db:
                    db.executemany(
                        "UPDATE sessions SET expires = ? WHERE id = ? AND holder = ?",
                        [(time.time() + LEASE_SECONDS, j.key, j.holder) for j in mine],
                    )
            except StoreError as error:  # a run that loses its lease learns so as it writes
                log.warning("could not renew session leases: %s", error)
        return bool(mine)


def _start_if_free(db: sqlite3.Connection, session_id: str) -> int | None:
    query = "SELECT start, holder, host, pid, expires FROM sessions WHERE id = ?"
    row = db.execute(query, [_key(session_id)]).fetchone()
    if row and _is_held(*row[1:]):
        raise SessionBusy(f"session {session_id!r} has a run in progress")
    start: int | None = row and row[0]
    return start


def _records(db: sqlite3.Connection, start: int | None, skip: int) -> list[bytes]:
    """A session's records from the key `start` on."""
    if start is None:
        return []
    query = "SELECT CAST(record AS BLOB) FROM records WHERE key BETWEEN ? AND ? ORDER BY key"
    return [record for (record,) in db.execute(query, [start + skip, keys_around(start)[1]])]


def _next_key(db: sqlite3.Connection, start: int) -> int:
    query = "SELECT max(key) FROM records WHERE key BETWEEN ? AND ?"
    (last,) = db.execute(query, [start, keys_around(start)[1]]).fetchone()
    return start if last is None else int(last) + 1


class _SQLiteJournal:
    def __init__(self, store: SQLiteStore, session_id: str) -> None:
        self.store = store
        self.session_id = session_id
        self.key = _key(session_id)
        self.holder = os.urandom(16).hex()
        self.records: Sequence[bytes] = ()
        self._next: int | None = None

    def take(self, skip: int) -> None:
        try:
            with self.store._database.transaction() as db:
                start = _start_if_free(db, self.session_id)
                lease = self.holder, _host(), os.getpid(), time.time() + LEASE_SECONDS
                db.execute(
                    "REPLACE INTO sessions VALUES (?, ?, ?, ?, ?, ?)", [self.key, start, *lease]
                )
                self.records = _records(db, start, skip)
                self._next = start and _next_key(db, start)
                _held.value[self.holder] = self
        except BaseException:
            _held.value.pop(self.holder, None)
            raise

    async def append(self, records: Sequence[bytes], *, checkpoint: bool = False) -> None:
        await self.store._worker.finish(partial(self._append, records, checkpoint))

    def _append(self, records: Sequence[bytes], checkpoint: bool) -> None:
        with self.store._database.transaction() as db:
            query = "SELECT 1 FROM sessions WHERE id = ? AND holder = ?"
            has_lease = db.execute(query, [self.key, self.holder]).fetchone()
            if not has_lease or self.holder not in _held.value:
                raise StoreError(f"session {self.session_id!r} is no longer held by this run")
            if not records:
                return
            first = self._next
            if first is None:
                (last,) = db.execute("SELECT coalesce(max(key), 0) FROM records").fetchone()
                first = last - last % SPAN + SPAN
            if checkpoint or self._next is None:
                db.execute("UPDATE sessions SET start = ? WHERE id = ?", [first, self.key])
            db.executemany("INSERT INTO records VALUES (?, ?)", enumerate(records, first))
        self._next = first + len(records)

    async def close(self) -> None:
        await self.store._worker.finish(self._release)

    def _release(self) -> None:
        if _held.value.pop(self.holder, None) is None:
            return
        # If this fails, the lease runs out by itself; the run's own outcome matters more.
        with suppress(StoreError), self.store._database.transaction() as db:
            mine = "WHERE id = ? AND holder = ?", [self.key, self.holder]
            db.execute(f"DELETE FROM sessions {mine[0]} AND start IS NULL", mine[1])
            db.execute(f"UPDATE sessions SET holder = NULL, host = NULL {mine[0]}", mine[1])
